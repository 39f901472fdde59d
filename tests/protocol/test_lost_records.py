"""What a test changes for later code outside its jail: the loss is named, and no check passes by it."""

import re
import subprocess

import pytest
from support.differential import command, environment, write

#: A wide fixture that checks at teardown, and a statement that makes the check fail.
CHECKS = {
    "list": ("seen = []; yield seen; assert not seen", "wide.append('bug')"),
    "nested": ("seen = {'a': []}; yield seen; assert not seen['a']", "wide['a'].append(1)"),
    "global": ("yield; assert COUNT == 0", "globals()['COUNT'] += 1"),
    "object": ("it = Ledger(); yield it; it.close()", "wide.balance -= 1"),
    "with": ("with Ledger() as it: yield it", "wide.balance -= 1"),
    "finalizer": (
        "seen = set(); request.addfinalizer(lambda: seen and pytest.fail('x')); return seen",
        "wide.add(1)",
    ),
    "mock": ("it = mock.Mock(); yield it; it.send.assert_not_called()", "wide.send()"),
    "queue": ("it = queue.Queue(); yield it; assert it.empty()", "wide.put(1)"),
    "nonlocal": (
        "n = 0\n    def bump():\n        nonlocal n; n += 1\n    yield bump; assert not n",
        "wide()",
    ),
    "large": ("seen = list(range(50_000)); yield seen; assert len(seen) == 50_000", "wide.append(1)"),
}
HEAD = """
import queue, unittest, pytest
from unittest import mock

COUNT = 0

class Ledger:
    balance = 0
    def close(self):
        if self.balance: raise ValueError("unbalanced")
    def __enter__(self): return self
    def __exit__(self, *_): self.close()
"""


def pytest_run(project, *arguments, runner=subprocess.run):
    argv = command(*arguments, plugins=["xdist.plugin"])
    return runner(argv, cwd=project, env=environment(COLUMNS="300"), capture_output=True, text=True)


def lost(done):
    return re.findall("(?m)^LOST .*", done.stdout)


def suite(fixture, act, scope="module", turns=1):
    argument = "request" * ("request" in fixture)
    return (
        f"{HEAD}\n@pytest.fixture(scope={scope!r})\ndef wide({argument}):\n    {fixture}\n"
        f"@pytest.mark.parametrize('turn', range({turns}))\n"
        f"def test_it(wide, turn):\n    if turn == {turns - 1}: {act}\n"
    )


@pytest.mark.parametrize("mode", ["--jail", "--jail -n1"])
def test_a_check_at_teardown_still_fails(project, caller, mode):
    write(project, **{f"test_{name}": suite(*it) for name, it in CHECKS.items()})
    (project / "test_xunit.py").write_text(
        f"{HEAD}\nclass TestIt(unittest.TestCase):\n    errors = []\n"
        "    def test_it(self): self.errors.append(1)\n"
        "    @classmethod\n    def tearDownClass(cls): assert not cls.errors\n"
    )
    caller.own(project)
    ending = f"{len(CHECKS) + 1} passed, {len(CHECKS) + 1} errors"
    assert ending in pytest_run(project, runner=caller.run).stdout
    done = pytest_run(project, *mode.split(), runner=caller.run)
    assert (
        ending in done.stdout and len({*re.findall(r"checks what (\S+)::", done.stdout)}) == len(CHECKS) + 1
    )
    fixed = pytest_run(project, "--jail-scope=module", runner=caller.run)
    assert ending in fixed.stdout and not lost(fixed)


@pytest.mark.parametrize(("mode", "turns"), [("--jail", 1), ("--jail", 20), ("--jail-scope=module", 3)])
def test_a_session_fixture_on_every_route(project, mode, turns):
    write(project, test_it=suite(*CHECKS["list"], scope="session", turns=turns))
    done = pytest_run(project, mode, "-v")
    assert f"{turns} passed, 1 error" in done.stdout and "assert not ['bug']" in done.stdout
    assert ("forked in the call hook" in done.stdout) == (turns == 20)
    [line] = lost(done)
    assert (
        "changes to seen did not reach the teardown of the session fixture wide. --jail-scope=worker" in line
    )
    assert f"{turns} passed, 1 error" in pytest_run(project, "--jail-scope=worker").stdout


def test_a_teardown_that_only_looks_is_named_and_one_that_does_not_is_not(project):
    quiet = {
        "unused": ("seen = []; yield seen; print('bye')", "wide.append(1)"),
        "cleared": ("seen = []; yield seen; seen.clear()", "wide.append(1)"),
        "untouched": ("seen = []; yield seen; assert not seen", "len(wide)"),
        "other": ("it = Ledger(); yield it; it.close()", "wide.visits = 1"),
        "library": (
            "import io; it = io.TextIOWrapper(io.BytesIO()); yield it; it.close()",
            "wide.write('x')",
        ),
    }
    named = {
        "prints": ("seen = []; yield seen; print(seen)", "wide.append(1)"),
        "holds": ("seen = []; yield seen; assert all(seen)", "wide.append(1)"),
    }
    for name, parts in (quiet | named).items():
        write(project, **{f"test_{name}": suite(*parts).replace("wide", f"wide_{name}")})
    done = pytest_run(project, "--jail")
    assert done.returncode == 0
    assert sorted(re.findall(r"fixture wide_(\w+)", "".join(lost(done)))) == sorted(named)


def test_a_trial_of_the_teardown_never_reaches_the_host(project, tmp_path):
    fixture = (
        "seen = []; log = open('log', 'a'); yield seen; log.write('down'); log.close(); assert all(seen)"
    )
    write(project, test_it=suite(fixture, "wide.append(1)"))
    assert pytest_run(project, "--jail").returncode == 0
    assert (project / "log").read_text() == "down"
    done = pytest_run(project, f"--jail-mounts={project}:rw")
    assert "it cannot be tried" in done.stdout and done.returncode == 1
    assert (project / "log").read_text() == "downdown"


#: How a conftest file keeps its records, and how its last hooks read them.
KEEPING = {
    "global": ("CALLS = []", "CALLS.append(1)", "len(CALLS)"),
    "counter": ("COUNT = 0", "globals()['COUNT'] += 1", "COUNT"),
    "config": ("", "request.config.calls = 1", "getattr(config, 'calls', 0)"),
    "stash": ("KEY = pytest.StashKey()", "request.config.stash[KEY] = 1", "config.stash.get(KEY, 0)"),
    "helper": ("import metrics", "metrics.add()", "metrics.total()"),
}
METRICS = "_seen = []\ndef add(): _seen.append(1)\ndef total(): return len(_seen)"


@pytest.mark.parametrize("kind", KEEPING)
def test_a_conftest_files_records(project, kind):
    head, change, total = KEEPING[kind]
    conftest = f"""
        import pytest
        {head}

        @pytest.fixture
        def count(request): {change}

        def pytest_terminal_summary(terminalreporter, config): terminalreporter.line(f"counted {{{total}}}")
    """
    write(
        project, conftest=conftest, metrics=METRICS, test_it="def test_it(count): pass\ndef test_idle(): pass"
    )
    done = pytest_run(project, "--jail")
    [line] = lost(done)
    assert line.startswith("LOST test_it.py::test_it - ") and "conftest.py. --jail-scope=worker keeps" in line
    assert done.returncode == 0
    assert re.findall(r"counted \d", pytest_run(project, "--jail-scope=worker").stdout) == ["counted 1"]


@pytest.mark.parametrize("mode", ["", "--jail", "--jail-scope=module", "--jail-scope=worker"])
@pytest.mark.parametrize("slow", [0, 1])
def test_a_plugins_gate_still_fails_the_run(project, mode, slow):
    conftest = """
        import pytest

        class Gate:
            def __init__(self): self.times = []

            @pytest.fixture
            def note(self): return self.times.append

            def pytest_sessionfinish(self, session):
                if any(self.times): session.exitstatus = 3

        def pytest_configure(config): config.pluginmanager.register(Gate())
    """
    write(project, conftest=conftest, test_it=f"def test_it(note): note({slow})")
    assert bool(pytest_run(project, *mode.split()).returncode) == slow


@pytest.mark.parametrize("mode", ["--jail", "--jail-scope=module", "--jail-scope=worker"])
def test_books_that_hooks_keep_are_not_lost(project, mode):
    conftest = """
        import pytest

        SEEN = []

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_setup(item):
            yield
            SEEN.append("setup")

        def pytest_runtest_teardown(): SEEN.append("teardown")
        def pytest_runtest_makereport(item): SEEN.append("report"); item.reported = True
        def pytest_terminal_summary(terminalreporter): terminalreporter.line(f"seen {len(SEEN)}")
    """
    done = pytest_run(write(project, conftest=conftest, test_it="def test_a(): 0\ndef test_b(): 0"), mode)
    assert (re.findall(r"seen \d+", done.stdout), lost(done)) == (["seen 10"], [])
