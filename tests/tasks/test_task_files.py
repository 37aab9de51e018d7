import datetime
import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from rollyard import JobSpec, RollyardError
from rollyard.schemas.rows import row_fields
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


@pytest.mark.parametrize(
    "content",
    [
        *(title + CSV for title in ["My tasks\n\n", "My tasks,\n,\n", "Tasks\n", "A,\nB,\nC,\nD,\n"]),
        *(f'{title}id;q\n007;{QUOTED}\n8;"a;b"\n' for title in ["Tasks\n\n", "Tasks, from May\n", "Tasks;\n"]),
    ],
)
def test_a_title_is_skipped_with_a_warning(read, content):
    with pytest.warns(UserWarning, match="line 1 is skipped as a title"):
        assert [task.input for task in read("t.csv", content)] == ROWS


@pytest.mark.filterwarnings("ignore:.*skipped as a title")
def test_a_title_is_found_above_names_in_any_script(read):
    assert next(read("t.csv", "कार्य\nप्रश्न,उत्तर (m)\na,1\n")).input == {"प्रश्न": "a", "उत्तर (m)": "1"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
@pytest.mark.parametrize(
    "cells",
    [
        ["x = 1; y = 2"],
        ["x = 1; y = 2", "a = 3; b = 4", "c = 5; d = 6"],
        ["|x| = 2", "|y| = 3"],
        ["1;2", "3;4"],
        ["plain", "one, two", "plain too", "a\tb", "last"],
    ],
)
def test_a_header_with_one_cell_means_one_column(read, name, cells):
    tasks = read(name, "\n".join(["question", *cells]))
    assert [task.input for task in tasks] == [{"question": cell} for cell in cells]


@pytest.mark.parametrize(
    "lines",
    [
        ["question", "Hello, world", "Goodbye, moon"],
        ["question", "f(a,b)", "g(c,d)"],
        ["question", "ls|wc", "ps|sort"],
        ["question", "a\tb", "c\td"],
        ["My tasks", "", "question", "Why?"],
        ["What is 2 + 2?", "What is 3 + 3?"],
    ],
)
def test_one_column_that_could_be_read_another_way_gets_a_warning(read, lines):
    with pytest.warns(UserWarning, match="line 1.* header of one column.*if it is a title, remove it"):
        tasks = list(read("t.csv", "\n".join(lines)))
    assert [task.input for task in tasks] == [{lines[0]: cell} for cell in lines[1:] if cell]


@pytest.mark.parametrize(
    ("last", "warned"),
    [("Total,,3", True), (",GRAND TOTAL:,", True), ("Gesamt,,3", True), ("3,Total cost?,3", False), ("c,,4", False)],
)
def test_a_last_row_of_totals_is_kept_with_one_warning(tmp_path, last, warned):
    (tmp_path / "t.csv").write_text(f"id,q,points\n1,a,1\n2,b,2\n{last}\n")
    warnings = []
    assert len(list(read_tasks(tmp_path / "t.csv", spec(), warnings.append))) == 3
    assert ["t.csv: line 4 looks like a row of totals" in warning for warning in warnings] == ([True] if warned else [])


def test_a_setting_finds_its_field_in_any_letter_case():
    row = {"ID": 7, "Image": "own", "RUN": ["ls"], "Answer": 1}
    job = spec(inline=[row], idField="id", imageField="image", commandField="run", hiddenFields=["answer"])
    assert [(task.task_id, task.input) for task in inline_tasks(job)] == [("7", row)]
    assert row_fields(row, job) == ("7", "own", ["ls"])


def test_an_exact_spelling_wins_and_a_visible_twin_gets_one_warning():
    rows = [{"ID": 0, "id": number, "X": 1, "x": 2} for number in (1, 2)]
    warnings = []
    tasks = inline_tasks(spec(inline=rows, idField="id", hiddenFields=["x"]), warnings.append)
    assert [task.task_id for task in tasks] == ["1", "2"]
    (warning,) = warnings
    assert "row 1 has both 'x', which is hidden, and 'X', which the agent sees" in warning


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
        ("t.jsonl", JSONL, {"idField": "key"}, r"line 1: field 'key'.*is missing.*found 'id', 'q'"),
        ("t.csv", "ID,Id\n1,2\n", {"idField": "id"}, "line 2: 'id' in tasks.idField could mean 'ID' or 'Id'"),
        ("t.csv", "AB,Ab\n1,2\n", {"hiddenFields": ["ab"]}, "tasks.hiddenFields could mean 'AB' or 'Ab'"),
        ("t.json", json.dumps(ROWS * 2), {"idField": "id"}, "item 3: the id '007' was already used in item 1$"),
        ("t.json", '[{"a": 1}, {"a": }]', {}, "item 2: not valid JSON: Expecting value"),
        ("t.json", '[\n{"a": 1},\n{"a":\n}]', {}, r"item 2 \(line 3\): not valid JSON on line 4"),
        ("t.csv", "Tasks, May\nid,q,a\n1,x,2\n", {}, "line 2: .*remove any title above the header"),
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
@pytest.mark.heavy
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
