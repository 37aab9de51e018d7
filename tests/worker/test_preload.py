"""Forked attempts. Most tests run a command both ways, and a new process is the specification."""

import _socket
import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

from rollyard.schemas.spec import JobSpec
from rollyard.worker.forking.child import _remember_lookup
from rollyard.worker.forking.command import NotForkableError, parse
from tests.support.processes import eventually, is_alive

both_pythons = pytest.mark.parametrize("python", ["ours", pytest.param("3.9", marks=pytest.mark.heavy)], indirect=True)

DESCRIBE = """
import json, os, signal, sys
import tools
def is_open(number):
    try:
        return bool(os.fstat(number))
    except OSError:
        return False
print(json.dumps({
    "argv": sys.argv, "orig_argv": getattr(sys, "orig_argv", None), "path": sys.path, "flags": list(sys.flags),
    "warnings": sys.warnoptions, "cwd": os.getcwd(), "stdin": sys.stdin.read(), "tools": tools.__file__,
    "names": sorted(globals()), "name": __name__, "file": globals().get("__file__"), "package": __package__,
    "leads": os.getpid() == os.getpgid(0) == os.getsid(0), "files": list(filter(is_open, range(64))),
    "signals": [str(signal.getsignal(each)) for each in (signal.SIGCHLD, signal.SIGINT, signal.SIGPIPE)],
    "wakeup": signal.set_wakeup_fd(-1), "env": dict(os.environ),
}, sort_keys=True).replace(os.path.dirname(os.environ["ROLLYARD_RESULT_FILE"]), "SCRATCH"))
"""
ENDINGS = {
    "code": "import sys; print('out', end=''); sys.exit(259)",
    "text": "raise SystemExit('gave up')",
    "traceback": "def f():\n    raise ValueError('bad') from KeyError(1)\nf()",
    "syntax": "def f(:",
    "signal": "import os; os.kill(os.getpid(), 11)",
    "interrupt": "raise KeyboardInterrupt",
    "order": """
        import atexit, threading, time
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (time.sleep(0.02), print("thread"))).start()
        class Last:
            def __del__(self):
                print("del", time.__name__)
        last = Last()
    """,
    "daemon": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start(); exit(3)",
    "unclosed": "import os, tools; tools.file = open(os.environ['ROLLYARD_RESULT_FILE'], 'w'); tools.file.write('{}')",
    "detached": "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.detach()); print('wrapped')",
    "c_output": "import ctypes; ctypes.CDLL(None).printf(b'from C')",
}


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))

    write("tools.py", "seen = []")
    return write


@pytest.fixture
def run(scripted, worker, python):
    def run(*words, preload=("tools",), **fields):
        return scripted.report(scripted.add([python, *words], preload=preload, **fields))

    return run


@both_pythons
@pytest.mark.parametrize(
    ("words", "fields"),
    [
        (["-S", "agent.py", "-m", "é x"], {"env": {"OWN": "é"}, "model": "policy", "model_key": "key"}),
        (["-SuOW", "ignore", "-Xutf8", "-m", "package.agent", "-c"], {}),
        (["-S", "package", "x"], {}),
        (["-S", "agent.py"], {"workspace": "package"}),
    ],
    ids=["script", "module", "folder", "workspace"],
)
def test_a_fork_sees_what_a_new_process_does(run, write, words, fields):
    for name in ("agent.py", "package/agent.py", "package/__main__.py"):
        write(name, DESCRIBE)
    write("package/tools.py", "")
    forked, new = run(*words, **fields), run(*words, preload=None, **fields)
    assert forked.exit_code == 0, forked
    assert json.loads(forked.log) == json.loads(new.log)


@both_pythons
def test_a_fork_ends_as_a_new_process_does(run, write):
    for name, source in ENDINGS.items():
        write(f"end_{name}.py", source)
    for name in [*ENDINGS, "missing"]:
        forked, new = run("-S", f"end_{name}.py"), run("-S", f"end_{name}.py", preload=None)
        assert (forked.exit_code, forked.log, forked.result) == (new.exit_code, new.log, new.result), name


def test_attempts_share_one_import_and_no_state(run, write, tmp_path):
    write("tools.py", "import random; seen = []; log = open('log', 'a'); log.write('import ')")
    agent = "import tools, random; tools.seen.append(1); tools.log.write('run '); print(tools.seen, random.random())"
    logs = {run("-Sc", agent).log for _ in range(3)}
    assert len(logs) == 3
    assert all(log.startswith("[1] ") for log in logs)
    assert (tmp_path / "log").read_text() == "import run run run "


def test_an_import_sees_the_arguments_of_its_own_attempt(run, write):
    write("tools.py", "import sys; options = sys.argv[1:]")
    logs = [run("-Sc", "import tools; print(*tools.options)", option).log for option in ("--strict", "--lax")]
    assert logs == ["--strict\n", "--lax\n"]


def test_a_temporary_folder_made_at_import_outlasts_the_first_attempt(run, write):
    write("tools.py", "import tempfile; folder = tempfile.TemporaryDirectory(dir='.')")
    logs = [run("-Sc", "import os, tools; print(os.path.isdir(tools.folder.name))").log for _ in range(2)]
    assert logs == ["True\n"] * 2


@pytest.mark.parametrize(
    "maker",
    [
        "random.Random",
        pytest.param("numpy.random.default_rng", marks=pytest.mark.heavy),
        pytest.param("numpy.random.RandomState", marks=[pytest.mark.heavy, pytest.mark.long]),
    ],
)
def test_a_generator_made_at_import_differs_unless_it_was_given_a_seed(run, write, maker):
    write("tools.py", f"import {maker.partition('.')[0]}; free, seeded = {maker}(), {maker}(7)")
    agent = "from tools import free, seeded; print(free.random(), seeded.random())"
    drawn = [run("-c", agent, preload=preload).log.split() for preload in (["tools"], ["tools"], None)]
    assert len({free for free, _ in drawn}) == 3
    assert len({seeded for _, seeded in drawn}) == 1


@pytest.mark.heavy
def test_numpy_is_safe_to_fork_and_its_random_state_differs(run):
    agent = "import numpy; print(numpy.random.random(), (numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum())"
    logs = {run("-c", agent, preload=["numpy.random"]).log for _ in range(2)}
    assert [log.split()[1] for log in logs] == ["27000000.0"] * 2


@pytest.mark.heavy
def test_torch_is_safe_to_fork_and_its_random_state_differs(run):
    reports = [run("-c", "import torch; print(torch.rand(4).tolist())", preload=["torch"]) for _ in range(2)]
    assert [report.exit_code for report in reports] == [0, 0], reports
    assert reports[0].log != reports[1].log


def test_a_tls_context_that_was_made_ahead_is_given_out_once(run):
    agent = """
import ssl
first, second = ssl._create_default_https_context(), ssl._create_default_https_context()
print(first is second, first.verify_mode.name, first.check_hostname)
first.check_hostname = False
"""
    logs = [run("-Sc", agent, preload=["urllib.request"]).log for _ in range(2)]
    assert logs == ["False CERT_REQUIRED True\n"] * 2


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import absent", "tools could not be imported: ModuleNotFoundError: No module named 'absent'"),
        ("import os; os._exit(0)", "Python exited with code 0 while it imported"),
        ("import threading; threading.Timer(99, print).start()", "it leaves threads running (Thread-1)"),
        ("import os; KEY = os.getenv('OPENAI_API_KEY')", "tools reads OPENAI_API_KEY, which each attempt has its own"),
        ("import socket; pair = socket.socketpair()", "open, which every attempt would share"),
        ("rows = open(__file__)", "open, which every attempt would share"),
        ("import sys, tools; sys.modules['torch.cuda'] = tools; is_initialized = lambda: True", "initialises a GPU"),
        ("import os; os.chdir('..')", "it changes the working directory"),
        ("import subprocess; helper = subprocess.Popen(['sleep', '99'])", "it leaves a process running"),
        pytest.param(
            "import multiprocessing; lock = multiprocessing.get_context('fork').Lock()",
            "it makes shared memory",
            marks=pytest.mark.skipif(not Path("/proc/self").exists(), reason="only Linux lists shared memory"),
        ),
    ],
    ids=["missing", "exit", "thread", "variable", "socket", "file", "gpu", "folder", "process", "lock"],
)
def test_a_module_that_cannot_be_preloaded_loses_the_attempt(run, write, source, problem):
    write("tools.py", source)
    report = run("-Sc", "pass", model="policy", model_key="key")
    assert (report.ending, report.exit_code) == ("lost", None)
    assert report.message.startswith("config.preload failed: ")
    assert problem in report.message


def test_a_command_that_is_not_python_is_not_run(scripted, worker):
    report = scripted.report(scripted.add("true", preload=["json"]))
    assert report.ending == "unrunnable"
    assert "'sh' is not Python" in report.message


@pytest.mark.parametrize("words", [[], ["-"], ["-i", "a.py"], ["--version"], ["-m"], ["-W", "error"], ["a.pyc"]])
def test_a_python_command_that_cannot_be_forked_is_refused(words):
    with pytest.raises(NotForkableError):
        parse(["python3.12", *words])


@pytest.mark.parametrize(
    ("config", "verifier", "problem"),
    [({"preload": ["json"]}, {}, "config.preload needs"), ({}, {"preload": ["json"]}, "verifier.preload needs")],
)
def test_preload_needs_process_isolation(config, verifier, problem):
    program = {"command": ["python", "a.py"]}
    spec = {"tasks": {"keepOpen": True}, "config": program | config, "verifier": program | verifier}
    JobSpec.model_validate(spec | {"isolation": "Process"})
    with pytest.raises(ValueError, match=problem):
        JobSpec.model_validate(spec)


FAMILY = """
import os, sys, time
name = sys.argv[0].removesuffix(".py")
if not os.fork():
    if sys.argv[1:]:
        os.setsid()
        os.closerange(1, 3)
    with open(name + ".part", "w") as file:
        print(os.getpid(), os.getppid(), os.environ["SERVER"], file=file)
    os.rename(name + ".part", name)
time.sleep(99)
"""


@pytest.fixture
def start_family(scripted, worker, write, tmp_path):
    write("tools.py", "import os; os.environ['SERVER'] = str(os.getpid())")

    def start(name, *words):
        """The attempt, and the pids of its child, of itself and of its server."""
        write(f"{name}.py", FAMILY)
        attempt = scripted.add([sys.executable, "-S", f"{name}.py", *words], preload=["tools"], timeout_seconds=1)
        scripted.held[attempt] = 600
        eventually((tmp_path / name).exists)
        return attempt, [int(pid) for pid in (tmp_path / name).read_text().split()]

    return start


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="only Linux catches a process that leaves its group")
def test_a_timeout_kills_all_of_one_attempt_and_nothing_of_another(scripted, start_family):
    _, others = start_family("other", "leave")
    attempt, (child, leader, server) = start_family("late", "leave")
    assert server == others[-1]
    scripted.held[attempt] = 0
    assert scripted.report(attempt).ending == "timeout"
    assert not any(map(is_alive, [child, leader]))
    assert all(map(is_alive, others))


def test_a_dead_server_loses_its_attempts_and_is_replaced(scripted, start_family, run):
    attempt, pids = start_family("first")
    os.kill(pids[-1], 9)
    report = scripted.report(attempt)
    assert (report.ending, report.exit_code) == ("lost", None)
    eventually(lambda: not any(map(is_alive, pids)))
    assert run("-S", "tools.py").exit_code == 0


@pytest.mark.heavy
def test_tasks_in_many_folders_get_their_own_modules_and_leave_few_servers(run, write):
    servers = []
    for number in range(6):
        write(f"{number}/tools.py", f"import os; number, server = {number}, os.getpid()")
        write(f"{number}/agent.py", "import tools; print(tools.number, tools.server)")
        found, server = map(int, run("-S", f"{number}/agent.py").log.split())
        assert found == number
        servers.append(server)
    eventually(lambda: [is_alive(pid) for pid in servers] == [False] * 2 + [True] * 4)


def test_nothing_outlives_a_killed_worker(worker, start_family):
    _, pids = start_family("first")
    worker.kill()
    eventually(lambda: not any(map(is_alive, pids)))


def test_only_a_forks_first_lookup_of_the_server_is_answered_for_it(run, write):
    write(
        "agent.py",
        """
        import os, socket, sys, urllib.parse
        url, asked = urllib.parse.urlsplit(os.environ["ROLLYARD_URL"]), []
        sys.addaudithook(lambda event, details: event == "socket.getaddrinfo" and asked.append(details[1]))
        other, first, second = (
            socket.getaddrinfo(url.hostname, port, 0, socket.SOCK_STREAM) for port in (1, url.port, url.port)
        )
        assert repr(first) == repr(second) != repr(other)
        print(len(asked))
        """,
    )
    # The first fork may start before the worker has an answer.
    eventually(lambda: run("agent.py").log == "2\n")


def test_a_fork_does_not_use_an_expired_lookup(monkeypatch):
    monkeypatch.setattr(_socket, "getaddrinfo", lambda *_: ["new"])
    _remember_lookup(("server", 80), ["old"], 0)
    assert _socket.getaddrinfo("server", 80) == ["new"]
