import datetime
import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from rollyard import JobSpec, RollyardError
from rollyard.tasks.files import read_tasks
from rollyard.tasks.rows import inline_tasks

MIB = 1 << 20
ROWS = [{"id": "007", "q": 'Say "é", 🙂\nthen $(HOME)'}, {"id": "8", "q": "a;b"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUOTED = '"Say ""é"", 🙂\nthen $(HOME)"'
CSV = f"id,q\n007,{QUOTED}\n8,a;b\n"


def spec(**tasks):
    source = {} if "inline" in tasks else {"file": "tasks"}
    return JobSpec.model_validate({"config": {"command": ["true"]}, "tasks": source | tasks})


@pytest.fixture
def read(tmp_path):
    def read(name, content, **tasks):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tasks(tmp_path / name, spec(**tasks))

    return read


def parquet(rows):
    file = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue().to_pybytes()


FORMS = {
    "windows.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "indented.JSON": json.dumps(ROWS, indent=2),
    "plain.csv": CSV,
    "excel.csv": f'\ufeffsep=;\r\nid;q;\r\n007;{QUOTED};\r\n;;\r\n8;"a;b";\r\n',
    "typed.csv": f"id, q\n007, {QUOTED}\n8, a;b",
    "utf16.tsv": f"id\tq\n007\t{QUOTED}\n8\ta;b\n".encode("utf-16"),
    "big-endian.json": ("\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")).encode("utf-16-be"),
    "blank-lines.csv": f"\nid,q\n\n007,{QUOTED}\n \n8,a;b\n\n",
    "semicolons.csv": f'\ufeffid;q\r\n007;{QUOTED}\r\n8;"a;b"\r\n',
    "packed.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "plain.parquet": parquet(ROWS),
    "packed.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_tasks_of_a_clean_file(read, name):
    tasks = list(read(name, FORMS[name], idField="id"))
    assert [(task.task_id, task.input) for task in tasks] == [(row["id"], row) for row in ROWS]
    assert tasks == list(inline_tasks(spec(inline=ROWS, idField="id")))


@pytest.mark.parametrize("title", ["My tasks\n\n", "My tasks,\n,\n"])
def test_a_title_is_skipped_with_a_warning(read, title):
    with pytest.warns(UserWarning, match="line 1 .* title"):
        assert [task.input for task in read("t.csv", title + CSV)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("t.jsonl", JSONL + '{"id": 3,}\n', {"limit": 1}, "line 3: not valid JSON"),
        ("t.jsonl", JSONL + '{"id": "cut', {}, "line 3: not valid JSON"),
        ("t.jsonl", JSONL + "7\n", {}, "line 3: a task must be an object"),
        ("t.jsonl", JSONL + '{"a": NaN}\n', {}, "line 3: .*field 'a' holds NaN"),
        ("t.jsonl", JSONL + '{"a": "\\ud83d"}\n', {}, "line 3: .*surrogate"),
        ("t.jsonl", '{"a": 1, "a": 2}', {}, "line 1: the key 'a' appears twice"),
        ("t.jsonl", JSONL * 2, {"idField": "id"}, "line 3: the id '007' was already used in line 1"),
        ("t.jsonl", JSONL, {"idField": "ID"}, r"line 1: field 'ID'.*is missing.*found 'id', 'q'"),
        ("t.jsonl", JSONL, {"hiddenFields": ["answer"]}, "no row has the field 'answer'"),
        ("t.jsonl", "\n", {}, "holds no tasks"),
        ("t.json", json.dumps({"data": ROWS}), {}, "one object, not a list"),
        ("t.json", json.dumps(ROWS)[:-1], {}, "cut off"),
        ("t.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], {}, "damaged or cut off"),
        ("t.csv", "q\nfine\ncafé\n".encode("cp1252"), {}, "line 3: .*save the file as UTF-8"),
        ("t.csv", CSV + "9,a,b\n", {}, "line 5: the header has 2 columns and this row has 3"),
        ("t.csv", CSV + '9,"open\n', {}, "line 5: bad quoting"),
        ("t.csv", CSV + "007,again\n", {"idField": "id"}, "line 5: the id '007' was already used in line 2"),
        ("t.csv", "q,q\n1,2\n", {}, "2 columns named 'q'"),
        ("t.csv", "Task,,Score\nid,q,a\n1,x,2\n", {}, "column 2 has no name"),
        ("t.parquet", JSONL, {}, "cannot be read as Parquet"),
        ("t.xlsx", "", {}, "must end in one of"),
    ],
)
def test_a_bad_file_yields_nothing_and_names_the_cause(read, name, content, settings, message):
    with pytest.raises(RollyardError, match=f"{name}: .*{message}"):
        next(read(name, content, **settings))


@pytest.mark.parametrize(
    ("name", "write", "place"),
    [
        ("t.jsonl", lambda text: f'{{"q": "a"}}\n{{"q": "{text}"}}\n', "line 2"),
        ("t.csv", lambda text: f"q\na\n{text}\n", "line 3"),
        ("t.parquet", lambda text: parquet([{"q": "a"}, {"q": text}]), "row 2"),
    ],
)
def test_a_row_at_the_size_limit_and_past_it(read, name, write, place):
    text = "x" * (16 * MIB - len('{"q":""}'))
    assert [len(task.input["q"]) for task in read(name, write(text))] == [1, len(text)]
    with pytest.raises(RollyardError, match=f"{place}: the row is over the limit of 16 MiB"):
        next(read(name, write(text + "x")))


def test_an_open_quote_does_not_swallow_a_large_file(read):
    with pytest.raises(RollyardError, match=r"line 2: .*16 MiB, or a quote is left open"):
        next(read("t.csv", 'id,q\n1,"open\n' + f"2,{'x' * 1000}\n" * 17_000))


@pytest.mark.parametrize("name", ["t.jsonl.gz", "t.csv.gz"])
def test_an_endless_row_is_refused_before_its_end_is_read(read, name):
    content = gzip.compress(b'{"q": "') + gzip.compress(b"x" * MIB) * 300 + b"not gzip"
    with pytest.raises(RollyardError, match="line 1: the row is over the limit of 16 MiB"):
        next(read(name, content))


@pytest.mark.parametrize("levels", [91, 220, 300, 100_000])
def test_a_row_at_the_nesting_limit_and_past_it(read, levels):
    deepest, too_deep = ('{"a":' * count + "1" + "}" * count + "\n" for count in (90, levels))
    assert next(read("t.jsonl", deepest)).input == json.loads(deepest)
    with pytest.raises(RollyardError, match=r"line 2: .*limit of 90 levels"):
        next(read("t.jsonl", deepest + too_deep))


def test_large_integers_survive_as_ids(read):
    for name, content in [("t.csv", f"id,q\n{2**80 + 1},x\n"), ("t.json", f'[{{"id": {2**80 + 1}}}]')]:
        assert next(read(name, content, idField="id")).task_id == str(2**80 + 1)


def test_equal_rows_are_separate_groups_and_limit_takes_the_first(read):
    tasks = list(read("t.jsonl", f'{{"n": {2**80 + 1}}}\n' * 3, limit=2))
    assert [(task.task_id, task.input["n"]) for task in tasks] == [("0", 2**80 + 1), ("1", 2**80 + 1)]
    assert tasks[0].group_id != tasks[1].group_id


def test_parquet_keeps_types(tmp_path):
    row = {"id": 2**62 + 1, "day": datetime.date(2024, 2, 1), "turns": [{"role": "user"}], "note": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "t.parquet")
    (task,) = read_tasks(tmp_path / "t.parquet", spec(idField="id"))
    assert (task.task_id, task.input) == (str(2**62 + 1), row | {"day": "2024-02-01"})


def test_a_list_on_one_line_is_not_held_whole(read):
    row = {"text": "x" * 300_001, "flag": False}
    tasks = read("t.json", json.dumps([row] * 100))
    tracemalloc.start()
    try:
        assert sum(task.input == row for task in tasks) == 100
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()
