"""Each way of forking a test gives the same results, and a fast one is taken only beside what is known."""

import re
import subprocess

import pytest
from support import differential
from support.differential import run, write

#: For each route, a conftest file that allows no faster one.
ROUTES = {
    "forked directly": "def pytest_runtest_setup(): pass",
    "forked ahead": "def pytest_fixture_setup(): pass",
    "forked in the call hook": "def pytest_configure(): pass",
}
TURNS = "@pytest.mark.parametrize('turn', range(16))"


def on_route(project, route, source, *arguments, **options):
    result = run(write(project, conftest=ROUTES[route], test_it=source), "--jail", *arguments, **options)
    assert list(result.jails.values())[12]["route"] == route
    return result


@pytest.mark.parametrize(
    ("hook", "route"),
    [
        ("pytest_pyfunc_call", "forked ahead"),
        ("pytest_fixture_post_finalizer", "forked ahead"),
        ("pytest_report_teststatus", "forked directly"),
        ("pytest_runtest_logfinish", "forked directly"),
        ("pytest_html_results_table_row", "forked directly"),
        ("pytest_assertrepr_compare", "forked in the call hook"),
    ],
)
def test_a_hook_limits_the_route_and_verbose_says_so(project, hook, route):
    conftest = f"import pytest\n@pytest.hookimpl(optionalhook=True)\ndef {hook}(): pass"
    write(project, conftest=conftest, test_it=f"import pytest\n{TURNS}\ndef test_it(turn): pass")
    result = run(project, "--jail", "-v")
    reason = "" if "call hook" in route else f", since conftest.py has {hook}"
    assert re.search(rf"(?m)^ROUTE 1[56] tests {route}{reason}$", result.whole_output)
    assert "ROUTE" not in run(project, "--jail").whole_output


def test_a_plugin_that_replaces_parameters_is_heard(project):
    conftest = """
        import pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_fixture_setup(request):
            if request.param == 15: request.param = None
    """
    write(
        project,
        conftest=conftest,
        test_it=f"import pytest\n{TURNS}\ndef test_it(turn): assert turn is not None",
    )
    assert list(run(project, "--jail").outcomes().values()) == ["passed"] * 15 + ["failed"]


@pytest.mark.parametrize("route", ROUTES)
def test_fork_hooks_run(project, route):
    source = f"""
import os, threading, pytest

state = {{"pid": os.getpid()}}
lock = threading.Lock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
os.register_at_fork(after_in_child=lambda: state.update(pid=os.getpid()))

{TURNS}
def test_it(turn):
    assert state["pid"] == os.getpid() and not lock.locked()
"""
    assert set(on_route(project, route, source).outcomes().values()) == {"passed"}


def test_random_numbers_vary_and_do_not_depend_on_the_route(project):
    source = f"""
import random, numpy.random, pytest

def seed():
    random.seed(42)
    numpy.random.seed(42)

SEED

{TURNS}
def test_it(turn): assert (random.random(), numpy.random.random()) is None
"""

    def drawn(result):
        return re.findall(r"(?m)^E +assert \((0\.\d+), (0\.\d+)\)", result.output)

    first, *others = (drawn(on_route(project, it, source.replace("SEED", "seed()"))) for it in ROUTES)
    assert others == [first, first]
    assert [len(set(column)) for column in zip(*first, strict=True)] == [16, 16]
    assert drawn(run(project))[0] == first[0]
    unseeded = [drawn(on_route(project, "forked ahead", source.replace("SEED", ""))) for _ in range(2)]
    assert len({number for numbers in unseeded for pair in numbers for number in pair}) == 64


LEAKS = {
    "cycle": "it = [open(__file__)]; it.append(it)",
    "socket": "it = {'socket': socket.socket()}; it['self'] = it",
    "coroutine": "it = [asyncio.sleep(0)]; it.append(it)",
    "finalizer": "it = type('Broken', (), {'__del__': lambda _: 1 / 0})(); it.cycle = it",
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_leak_in_a_cycle_fails_a_strict_run(project, route):
    acts = "".join(f"    if turn == {12 + index}: {it}\n" for index, it in enumerate(LEAKS.values()))
    source = f"import asyncio, socket, pytest\n{TURNS}\ndef test_it(turn):\n{acts}"
    strict = on_route(project, route, source, "-W", "error")
    assert list(strict.outcomes().values()) == ["passed"] * 12 + ["error"] * 4
    assert "ResourceWarning: unclosed file" in strict.report("test_it[12]", "teardown")["longrepr"]
    assert on_route(project, route, source).exit_code == 0


@pytest.mark.parametrize("mode", ["", "--jail", "--jail-scope=module", "--jail-scope=worker"])
@pytest.mark.parametrize(
    ("source", "strict", "fails"),
    [
        ("@pytest.fixture\ndef file(): return open(__file__)\ndef test_it(file): pass", True, True),
        (f"def test_it(): {LEAKS['cycle']}", True, True),
        (f"@pytest.mark.filterwarnings('error')\ndef test_it(): {LEAKS['cycle']}", False, False),
        ("def test_it(): it = [open(__file__)]; it.append(it); it[0].close()", True, False),
    ],
    ids=["fixture", "cycle", "strict only in the test", "closed"],
)
def test_leaks_give_plain_pytests_exit_code(project, mode, source, strict, fails):
    write(project, test_it=f"import pytest\n{source}")
    argv = differential.command(*["-W", "error"] * strict, *mode.split(), plugins=["xdist.plugin"])
    assert bool(subprocess.run(argv, cwd=project, env=differential.environment()).returncode) == fails


def test_marked_tests_take_the_fastest_route_too(project):
    source = """
        import pytest

        @pytest.mark.jail
        @pytest.mark.parametrize("n", range(9))
        def test_it(n): pass
    """
    assert "ROUTE 8 tests forked in the call hook" in run(write(project, test_it=source), "-v").whole_output
