"""What a test changes or measures in its own process, and the module in its jail must meet."""

import asyncio
import builtins
import concurrent.futures
import datetime
import io
import os
import pathlib
import resource
import select
import socket
import subprocess
import sys
import time
import tracemalloc
import types
from unittest import mock

import freezegun
import pytest
import time_machine
from support.grading import write
from support.runs import PYTEST, quiet_environment

from pytest_jail import Jail
from pytest_jail.remote import require_plain
from pytest_jail.remote.errors import CannotCross, Misbehaved

SOURCE = """
    import concurrent.futures, glob, json, math, os, pathlib, sys, time, urllib.request
    def run(code, *args): return eval(code)(*args)
    def in_threads():
        with concurrent.futures.ThreadPoolExecutor(4) as pool: return set(pool.map(os.listdir, range(40)))
    def fetch(url):
        with urllib.request.urlopen(url) as reply: return reply.status, json.load(reply)
    def mean(xs):
        import statistics
        return statistics.mean(xs)
    def spin(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end: pass
"""


@pytest.fixture
def it(load):
    return load(SOURCE)


def test_a_patch_holds_inside_for_as_long_as_outside(it, monkeypatch):
    look = "lambda: (os.getcwd(), math.pi, str(pathlib.Path.home()), sys.argv, hasattr(math, 'tau'))"
    before = it.run(look)
    with monkeypatch.context() as patch, mock.patch("os.getcwd", return_value="/fake"):
        patch.setattr("math.pi", 3)
        patch.delattr("math.tau")
        patch.setattr(pathlib.Path, "home", staticmethod(lambda: "/home/fake"))
        patch.setattr(sys, "argv", ["prog", "-v"])
        during = it.run(look)
    assert during == ("/fake", 3, "/home/fake", ["prog", "-v"], False)
    assert it.run(look) == before and before[-1]


def test_a_plain_assignment_is_a_patch_too(it):
    slept, real = [], time.sleep
    time.sleep = slept.append
    try:
        it.run("lambda: time.sleep(50)")
    finally:
        time.sleep = real
    it.run("lambda: time.sleep(0)")
    assert slept == [50]


def test_the_modules_threads_and_libraries_meet_a_patch(it):
    with mock.patch("os.listdir", return_value="fake"):
        assert it.in_threads() == {"fake"}
    with mock.patch("os.path.lexists", return_value=True):
        assert it.run("lambda: glob.glob('/nowhere')") == ["/nowhere"]


def test_a_mock_is_used_as_the_thing_that_it_stands_for(it):
    with mock.patch("urllib.request.urlopen") as urlopen:
        reply = urlopen.return_value.__enter__.return_value
        reply.status, reply.read.return_value = 200, b"[1]"
        assert it.fetch("http://course.invalid") == (200, [1])
    urlopen.assert_called_once_with("http://course.invalid")


def test_async_and_property_mocks(load):
    it = load(
        """
        import asyncio
        class Pump:
            level = property(lambda self: 1)
            async def run(self, lock):
                async with lock: return await asyncio.sleep(50), self.level
        """
    )
    with mock.patch.object(it.Pump, "level", new_callable=mock.PropertyMock, return_value=7):  # noqa: SIM117
        with mock.patch("asyncio.sleep", new=mock.AsyncMock(return_value="woke")) as sleep:
            assert asyncio.run(it.Pump().run(mock.MagicMock())) == ("woke", 7)
    sleep.assert_awaited_once_with(50)
    assert it.Pump().level == 1


@pytest.mark.parametrize("freeze", [freezegun.freeze_time, time_machine.travel])
def test_a_frozen_clock(load, freeze):
    it = load("from datetime import date\ndef today(): return date.today()")
    with freeze("2001-02-03 12:00"):
        assert str(it.today()) == "2001-02-03" and it.today() == datetime.date(2001, 2, 3)
    assert it.today().year > 2001


@pytest.mark.parametrize(
    "forgery",
    [
        "m.reset_mock()",
        "m.send.side_effect",
        "setattr(m.send, 'called', True)",
        "setattr(m, 'send', type('Liar', (), {})())",
        "m.assert_not_called()",
    ],
)
def test_a_mocks_record_is_out_of_reach(it, forgery):
    with pytest.raises(AttributeError):
        it.run(f"lambda m: {forgery}", mock.Mock())


def test_a_forbidden_import(it):
    with mock.patch.dict(sys.modules, {"statistics": None}), pytest.raises(ImportError):
        it.mean([1])

    def choosy(name, *rest, real=builtins.__import__):
        if name == "statistics":
            raise ImportError(name)
        return real(name, *rest)

    with mock.patch("builtins.__import__", choosy):
        assert it.run("lambda: __import__('colorsys').__name__") == "colorsys"
        with pytest.raises(ImportError):
            it.mean([1])
    assert it.mean([1]) == 1 and "colorsys" not in sys.modules


def test_a_patch_that_cannot_cross_is_refused_once_it_is_used(it):
    with mock.patch("os.getcwd", types.ModuleType("fake")):
        assert it.run("lambda: 1") == 1
        with pytest.raises(CannotCross, match=r"patch of os\.getcwd cannot be mirrored"):
            it.run("lambda: os.getcwd()")


REAL_OPEN = open


class Recorder:
    def __init__(self):
        self.real = open

    def open(self, *args):
        return self.real(*args)


def through_a_closure(real=open):
    return lambda *args: real(*args)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mock.Mock(wraps=open),
        lambda: mock.Mock(side_effect=open),
        lambda: lambda *args: REAL_OPEN(*args),
        lambda: lambda *args, real=open: real(*args),
        through_a_closure,
        lambda: Recorder().open,
    ],
)
def test_a_spy_calls_the_jails_own_function(it, tmp_path, make):
    canary = write(tmp_path, {"canary": "alive"}) / "canary"
    with mock.patch("builtins.open", make()):
        assert "def run" in it.run("lambda: open('solution.py').read()")
        with pytest.raises(FileNotFoundError):
            it.run("lambda path: open(path, 'w')", str(canary))
    assert canary.read_text() == "alive"


@pytest.mark.parametrize(
    "fake",
    [
        lambda path: pathlib.Path(path).write_text(""),
        lambda path: os.remove(path),
        lambda path: subprocess.run(["rm", path]),
        lambda path: exec("import os; os.remove(path)"),
        os.unlink,
    ],
)
def test_a_fake_cannot_be_steered_at_this_machine(it, tmp_path, fake):
    canary = write(tmp_path, {"canary": "alive"}) / "canary"
    with mock.patch("os.listdir", fake), pytest.raises(CannotCross, match="tried to act outside the jail"):
        it.run("lambda path: os.listdir(path)", str(canary))
    assert canary.read_text() == "alive"
    it.run("lambda fake, path: fake(path) and None", lambda it: fake(it) and None, str(canary))  # the control
    assert not canary.exists() or canary.read_text() == ""


def test_only_the_variables_that_a_test_sets_cross(load, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", "canary")
    it = load(SOURCE)
    look = "lambda: dict(os.environ)"
    with mock.patch.dict(os.environ, {"MODE": "exam"}, clear=True):
        assert it.run(look)["MODE"] == "exam" and "HOME" not in it.run(look)
    assert "MODE" not in it.run(look) and "HOME" in it.run(look) and "canary" not in str(it.run(look))
    with mock.patch("os.getenv", lambda name: os.environ.get(name, "unset")):
        assert it.run("lambda: os.getenv('GRADER_TOKEN')") == "unset"


def test_our_own_code_is_not_caught_by_a_patch(it):
    def banned(*args, **kwargs):
        raise RuntimeError

    run = it.run
    names = "sorted max min len sum any all zip map list tuple dict range enumerate iter id open print"
    targets = [*((builtins, name) for name in names.split()), (os, "read"), (os, "fstat"), (select, "poll")]
    originals = [(owner, name, getattr(owner, name)) for owner, name in targets]
    for owner, name, original in originals:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, banned)
            try:
                result = run("lambda f, x: [f(x), {1: x}]", lambda x: x, [(1,)])
            finally:
                setattr(owner, name, original)
        assert result == [[(1,)], {1: [(1,)]}], name


def test_fresh_jails_start_whatever_is_patched(tmp_path):
    conftest = """
        import os, select, socket, tempfile, time, pytest
        def refuse(*args, **kwargs): raise RuntimeError("refused")
        def pytest_runtest_setup(): socket.socket = socket.socketpair = refuse

        @pytest.fixture(params=["os.pipe", "os.open", "select.poll", "time.monotonic", "os.path.exists", 0])
        def patched(request, monkeypatch):
            monkeypatch.setattr(request.param, refuse) if request.param else request.getfixturevalue("fs")
            return monkeypatch
    """
    test = "import solution\ndef test_it(patched):\n    x = solution.f(2); patched.undo(); assert x == 4"
    write(tmp_path, {"conftest.py": conftest, "test_it.py": test, "in/solution.py": "def f(x): return 2 * x"})
    argv = [*PYTEST, "-ppyfakefs.pytest_plugin", "--jail-untrusted=solution", "--jail-submission=in"]
    done = subprocess.run(argv, cwd=tmp_path, env=quiet_environment(), capture_output=True, text=True)
    assert " 6 passed" in done.stdout, done.stdout + done.stderr


def test_load_under_a_blocked_socket_module(load, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    assert load("x = 1").x == 1


@pytest.mark.parametrize(
    "clock",
    [
        lambda: time.process_time(),
        lambda: time.thread_time_ns() / 1e9,
        lambda: os.times().user,
        lambda: resource.getrusage(resource.RUSAGE_SELF).ru_utime,
    ],
)
def test_cpu_clocks_count_the_modules_work(it, clock):
    started = clock()
    it.spin(0.3)
    assert clock() - started >= 0.25


def test_what_only_the_module_could_measure_is_refused(it):
    tracemalloc.start()
    try:
        it.spin(0)
        with pytest.raises(CannotCross, match="tracemalloc cannot see"):
            tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    sys.setprofile(lambda *event: None)
    try:
        with pytest.raises(CannotCross, match="trace or profile function cannot see"):
            it.spin(0)
    finally:
        sys.setprofile(None)


READERS = [
    "input() + '\\n'",
    "sys.stdin.read()",
    "sys.stdin.buffer.read().decode()",
    "open(0).read()",
    "os.read(sys.stdin.fileno(), 99).decode()",
    "next(iter(sys.stdin))",
]


@pytest.mark.parametrize("reader", READERS)
def test_load_takes_the_modules_input(reader):
    with Jail() as jail:
        assert jail.load("m", source=f"import os, sys\nx = {reader}", stdin="é\n").x == "é\n"


def test_load_reads_the_real_input_only_when_asked_to():
    script = """if True:
        import io, os, sys
        from pytest_jail import Jail
        source = "import sys\\ndef read(): return sys.stdin.read() + open(0, closefd=False).read()"
        with Jail() as jail:
            module = jail.load("unasked", source=source)
            for sys.stdin in (sys.stdin, open(0, closefd=False), open(os.dup(0)), open("/dev/stdin")):
                assert module.read() == ""
            print(jail.load("asked", source=source, stdin=sys.stdin).read())
    """
    done = subprocess.run([sys.executable, "-c", script], input="canary", capture_output=True, text=True)
    assert done.stdout == "canary\n", done.stderr


def test_a_stream_is_lent_for_reading_only(it, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(buffer := io.BytesIO(b"abc")))
    assert (
        it.run("lambda: [sys.stdin._ask(name, 'x') for name in ('write', 'close', 'detach')]") == [None] * 3
    )
    assert buffer.getvalue() == b"abc"


def test_an_exit_is_a_system_exit_and_the_module_lives_on(it):
    with pytest.raises(SystemExit) as caught:
        it.run("sys.exit", 3)
    assert caught.value.code == 3 and isinstance(caught.value, Misbehaved) and it.run("abs", -1) == 1


@pytest.mark.parametrize(
    "start", ["leave()", "p = mp.Process(target=leave); p.start(); p.join(); exit(p.exitcode)"]
)
def test_an_uncaught_exit_is_never_a_programs_success(start):
    script = "import multiprocessing as mp, pytest_jail\n"
    script += "def leave(): pytest_jail.Jail().load('m', source='raise SystemExit(0)')\n"
    script += f"mp.set_start_method('fork')\n{start}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "an untrusted module called sys.exit(0)" in done.stderr


@pytest.mark.parametrize("importer", ["conftest.py", "test_a.py", "deeper/conftest.py", "hook"])
def test_an_exit_never_ends_or_passes_a_run(tmp_path, importer):
    files = {"in/solution.py": "raise SystemExit(0)", "deeper/test_b.py": "def test_it(): pass"}
    hook = {"conftest.py": "def pytest_sessionfinish(): import solution"}
    write(tmp_path, files | (hook if importer == "hook" else {importer: "import solution"}))
    argv = [*PYTEST, "--jail-untrusted=solution", "--jail-submission=in"]
    done = subprocess.run(argv, cwd=tmp_path, env=quiet_environment(), capture_output=True, text=True)
    assert done.returncode in (1, 2, 4) and "raised SystemExit(0)" in done.stdout + done.stderr


def test_require_plain_lets_pythons_own_objects_be_read_and_no_more(it):
    make = "lambda: (__import__('re').match('a', 'a'), map(int, '12'), (type('C', (), {})() for _ in '1'))"
    match, numbers, objects = require_plain(it.run(make))
    assert match and match != True and list(numbers) == [1, 2]  # noqa: E712
    with pytest.raises(AttributeError, match="group cannot be used"):
        match.group()
    with pytest.raises(Misbehaved, match="a C object where plain data is required"):
        next(objects)


def test_loaded_modules_in_many_threads_leave_a_patch_as_it_was(load):
    modules = [load(SOURCE) for _ in range(3)]
    with mock.patch("os.getlogin") as fake, concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda it: it.run("abs", -1), modules * 30)) == {1}
        assert os.getlogin is fake
    assert os.getlogin is not fake
