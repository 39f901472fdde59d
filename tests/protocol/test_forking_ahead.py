"""A stretch of like tests comes from an idle copy of pytest, which ends once it could be out of date."""

import re
import signal
import subprocess

import pytest
from support import differential
from support.differential import compare, run, write

COUNTING = """
    import os

    forks = []
    os.register_at_fork(before=lambda: forks.append(1))

    def pytest_terminal_summary(terminalreporter):
        terminalreporter.section(os.environ.get("PYTEST_LABEL", "jail:") + f" {len(forks)} forks")
"""
STRETCH = """
    import os, random, socket, pytest

    @pytest.mark.parametrize("turn", range(12))
    def test_it(turn, record_property):
        assert not os.path.exists("/tmp/earlier") and not hasattr(os, "earlier")
        os.earlier = open("/tmp/earlier", "w").close()
        record_property(socket.gethostname(), random.random())
"""


def forks(project, *arguments, **options):
    result = run(project, "--jail", *arguments, env={"PYTEST_LABEL": "made"}, **options)
    return int(re.search(r"made (\d+) forks", result.output)[1]), result


@pytest.mark.guest
def test_a_stretch_costs_two_forks_and_each_test_starts_afresh(project):
    count, result = forks(write(project, conftest=COUNTING, test_it=STRETCH))
    assert (count, result.exit_code) == (2, 0)
    names, numbers = zip(*(it["properties"][0] for it in result.reports if it["when"] == "call"), strict=True)
    assert len(set(names)) == len(set(numbers)) == 12


@pytest.mark.parametrize(
    ("addition", "expected"),
    [
        ("def pytest_runtest_logreport(): pass", 12),
        ("def pytest_runtest_logreport(): pass\n    pytest_jail_stateless = True", 2),
        ("shared = open(__file__)", 12),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", 12),
    ],
    ids=["hook", "stateless hook", "shared file", "thread"],
)
def test_what_could_change_pytest_rules_it_out(project, addition, expected):
    count, result = forks(write(project, conftest=f"{COUNTING}\n    {addition}\n", test_it=STRETCH))
    assert (count, result.exit_code) == (expected, 0)


def test_later_tests_see_every_change_made_outside(project):
    source = """
        import os, subprocess, pytest

        STATE = []
        six = pytest.mark.parametrize("turn", range(6))

        @six
        def test_before(turn): assert STATE == []

        @pytest.fixture(scope="class")
        def wide():
            STATE.append("wide")
            yield
            STATE.clear()

        class TestWide:
            @six
            def test_within(self, wide, turn): assert STATE == ["wide"]

            @six
            def test_not_asking(self, turn): assert STATE == ["wide"]

        @six
        def test_after(turn): assert STATE == []

        @pytest.mark.nojail
        def test_unjailed(): os.environ["SET_OUTSIDE"] = "1"

        @six
        def test_after_unjailed(turn): assert os.environ["SET_OUTSIDE"]

        @pytest.mark.skipif("'WITHHELD' in os.environ")
        def test_condition(): pass

        @six
        def test_before_a_server(turn): pass

        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen("cat", stdin=subprocess.PIPE) as process:
                yield
            print("the server saw its input end")

        @six
        def test_with_a_server(server, turn): pass
    """
    write(project, conftest=COUNTING, test_it=source)
    plain = compare(project, "-rA", modes=["--jail"], env={"WITHHELD": "1"})
    assert "43 passed, 1 skipped" in plain.output
    assert forks(project)[0] < 30


def test_kills_watchdogs_and_stopping_amid_a_stretch(project):
    source = """
        import os, time, pytest, pytest_jail

        @pytest.fixture(scope="module", autouse=True)
        def wide():
            yield
            print("wide", "down")

        expected = pytest.param("expected", marks=pytest.mark.xfail(raises=pytest_jail.Crashed, strict=True))

        @pytest.mark.parametrize("act", [1, 2, expected, "slow", 3, "crash", 4, 5])
        def test_it(act):
            if act in ("expected", "crash"):
                os._exit(0)
            time.sleep(1.2 * (act == "slow"))
    """
    count, result = forks(
        write(project, conftest=COUNTING, test_it=source), "-x", "-o", "faulthandler_timeout=1"
    )
    assert list(result.outcomes().values()) == ["passed", "passed", "xfailed", "passed", "passed", "failed"]
    # The third is made in case the wide fixture turns out to be live.
    assert count == 3
    assert "wide down" in result.output
    assert "Timeout (0:00:01)!" in result.output


def test_ctrl_c_amid_a_stretch(project, caller):
    source = """
        import time, pytest

        @pytest.fixture(scope="module")
        def wide():
            yield
            print("wide down")

        @pytest.mark.parametrize("turn", range(8))
        def test_it(wide, turn):
            if turn == 3:
                print("running")
                time.sleep(60)
    """
    caller.own(write(project, test_it=source))
    argv, env = differential.command("--jail", "-sq"), differential.environment()
    with caller.popen(argv, cwd=project, env=env, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "...running\n"
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "wide down" in rest and "3 passed" in rest


BARE = """
    import logging, os, sys, threading, time, warnings, pytest

    @pytest.fixture(scope="module")
    def wide(): return "wide"

    @pytest.mark.parametrize("turn", range(6))
    def test_first(turn, wide):
        assert wide == "wide" and os.environ["PYTEST_CURRENT_TEST"].endswith(f"test_first[{turn}] (call)")

    def test_prints(): print("out", flush=True); print("err", file=sys.stderr)
    def test_writes(): os.write(1, b"one\\n"); os.system("echo two >&2")
    def test_logs(): logging.warning("logged")
    def test_warns(): warnings.warn("careful")
    def test_returns(): return 1
    def test_skips(): pytest.skip("not today")
    def test_xfails(): pytest.xfail("known")
    def test_fixture(capsys): print("x"); assert capsys.readouterr().out == "x\\n"
    def test_sleeps(): time.sleep(0.05)

    def test_thread():
        class Failing(threading.Thread):
            def __repr__(self): return "failing"
            def run(self): 1 / 0
        (thread := Failing(name="T")).start()
        thread.join()

    def test_unraisable():
        class Broken:
            def __del__(self): 1 / 0
        Broken()

    class TestClass:
        def test_one(self): self.seen = True
        def test_two(self): assert not hasattr(self, "seen")

    @pytest.mark.parametrize("turn", range(24))
    def test_fails(turn, wide):
        if turn % 8 == 7:
            print("before"); logging.error("it")
            assert [turn, wide] == [turn, "narrow"]
"""


@pytest.mark.parametrize("flags", [[], ["-s"], ["-Werror"], ["-l", "--maxfail=2"]], ids=" ".join)
def test_bare_tests_give_plain_results(project, flags):
    compare(write(project, test_it=BARE), "-rA", *flags, modes=["--jail"])


def test_a_bare_test_is_called_in_the_call_hook_and_keeps_its_own_time(project):
    source = """
        import os, time, traceback, pytest

        @pytest.mark.parametrize("turn", range(6))
        def test_it(turn):
            time.sleep(0.1)
            if turn == 4:
                assert not any("forking_in_call" in it.filename for it in traceback.extract_stack())
            if turn == 5:
                os.abort()
    """
    conftest = """
        def pytest_terminal_summary(terminalreporter):
            [failed] = (it for it in terminalreporter.stats["failed"] if it.nodeid.endswith("[4]"))
            earlier = terminalreporter.stats["passed"][-1]
            assert earlier.duration >= 0.1 and failed.duration >= 0.1 and failed.start >= earlier.stop
    """
    result = run(write(project, test_it=source, conftest=conftest), "--jail")
    assert list(result.outcomes().values()) == ["passed"] * 4 + ["failed"] * 2
    assert result.verdicts()["test_it[5]"] == "crashed"
    assert "2 failed, 4 passed" in result.output
