"""Each limit and each way to die fails one test, with the right verdict, and the run goes on."""

import re
import signal
import subprocess

import pytest
from support import differential
from support.differential import run, write

EXPECTED = {
    "test_takes_300_mib": ("failed", "oom"),
    "test_after_a_kill": ("passed", "ok"),
    "test_three_subprocesses": ("failed", "oom"),
    "test_fills[tmp]": ("failed", "oom"),
    "test_fills[dev/shm]": ("failed", "oom"),
    "test_shared_mmap": ("failed", "oom"),
    "test_idle_threads": ("passed", "ok"),
    "test_throttled": ("passed", "throttled"),
    "test_throttled_fails": ("failed", "throttled"),
    "test_segfault": ("failed", "crashed"),
    "test_abort": ("failed", "crashed"),
    "test_exit_zero": ("failed", "crashed"),
    "test_loops": ("failed", "timeout"),
    "test_burns": ("failed", "cpu-time"),
    "test_prints": ("failed", "output"),
    "test_too_many_threads": ("failed", "pids"),
    "test_expects_too_many_threads": ("passed", "pids"),
    "test_fills_the_disk": ("failed", "disk"),
    "test_expected_kill": ("xfailed", "oom"),
    "test_another_kill_than_expected": ("failed", "crashed"),
    "test_expected_by_a_fixture": ("xfailed", "crashed"),
    "test_dies_in[setup]": ("error", "crashed"),
    "test_dies_in[teardown]": ("error", "crashed"),
    "test_leaves_things": ("passed", "ok"),
    "test_finds_nothing_left": ("passed", "ok"),
}


@pytest.mark.guest
def test_every_verdict(case, tmp_path):
    project = case("limits")
    (tmp_path / "temporary").mkdir()
    result = run(project, "--jail-usage=1", env={"TMPDIR": str(tmp_path / "temporary")})
    verdicts = result.verdicts()
    found = {name: (word, verdicts[name]) for name, word in result.outcomes().items()}
    for name in ("test_loops", "test_burns"):
        # A slow machine can use these short limits up before the call begins.
        if ", during setup" in result.report(name, "setup")["longrepr"]:
            found[name] = ("failed", verdicts[name])
    assert found == EXPECTED
    assert result.exit_code == 1

    killed = result.report("test_takes_300_mib")
    assert "out of memory: limit 64 MiB, peak 64 MiB, during call" in killed["longrepr"]
    assert killed["sections"][0] == ["Captured stdout call", "before the kill\n"]
    assert killed["sections"][1][1].endswith("logged before the kill")
    assert "def test_segfault(" in result.report("test_segfault")["longrepr"]
    assert "SIGABRT" in result.report("test_abort")["longrepr"]
    assert "limit 8" in result.report("test_too_many_threads")["longrepr"]
    assert len(result.report("test_prints")["sections"][0][1]) == 100 << 10
    in_teardown = result.report("test_dies_in[teardown]", "teardown")
    assert ", during teardown" in in_teardown["longrepr"]
    assert [text for _, text in in_teardown["sections"]] == ["in the setup\n", "in the teardown\n"]

    usage = result.jails["test_limits.py::test_throttled"]["usage"]
    assert usage["throttled_seconds"] > 0
    assert usage["cpu_seconds"] <= 0.2 * usage["wall_seconds"] + 0.1
    assert result.jails["test_limits.py::test_leaves_things"]["leaked_processes"] == ["sleep 100"]
    assert not (project / "left").exists()
    assert list((tmp_path / "temporary").iterdir()) == []


@pytest.mark.parametrize("capture", ["sys", "tee-sys", "no"])
def test_output_before_a_kill_is_shown(project, capture):
    write(project, test_it="import os\ndef test_it():\n print('last', 'words')\n os._exit(0)")
    result = run(project, "--jail", f"--capture={capture}")
    assert result.verdicts() == {"test_it": "crashed"}
    assert result.output.count("last words") == (2 if capture == "tee-sys" else 1)


def test_numpy_after_pytest_has_used_it(project):
    source = """
        import numpy, pytest

        def product():
            return (numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum()

        @pytest.mark.parametrize("marks", [0, pytest.param(1, marks=pytest.mark.jail(timeout=60))] * 2)
        def test_it(marks):
            assert product() == 300**3
    """
    assert list(run(write(project, test_it=source)).outcomes().values()) == ["passed"] * 4


def test_a_root_with_no_python_and_another_libc(project, busybox_root):
    source = """
        import os, subprocess, sys

        def test_it():
            assert "sqlite3" not in sys.modules
            import sqlite3, ssl
            assert sqlite3.connect(":memory:").execute("select 1 + 1").fetchone() == (2,)
            assert subprocess.check_output([sys.executable, "-c", "import sqlite3; print(1)"]) == b"1\\n"
            assert "busybox" in os.path.realpath("/bin/sh")
            subprocess.run("echo written > /etc/new", shell=True, check=True)
    """
    result = run(write(project, test_it=source), f"--jail-rootfs={busybox_root}")
    assert result.outcomes() == {"test_it": "passed"}, result.output
    assert not (busybox_root / "etc/new").exists()


def test_a_jail_that_breaks_is_an_error_that_no_xfail_absorbs(project):
    conftest = """
        import os, signal

        def pytest_jail_started(item, pid):
            global init
            init = pid

        def pytest_runtest_logreport(report):
            if report.when == "setup" and report.passed and "broken" in report.nodeid:
                os.kill(init, signal.SIGKILL)
    """
    source = """
        import pytest, time

        @pytest.mark.xfail
        def test_broken(): time.sleep(60)
        def test_next(): pass
    """
    result = run(write(project, conftest=conftest, test_it=source), "--jail")
    assert result.outcomes() == {"test_broken": "error", "test_next": "passed"}
    assert result.verdicts() == {"test_broken": "broken", "test_next": "ok"}


def test_a_host_error_is_said_once(project):
    source = """
        import pytest

        @pytest.mark.xfail
        @pytest.mark.parametrize("turn", range(3))
        def test_it(turn): open("ran", "w").close()
    """
    (project / "not-a-cgroup").mkdir()
    result = run(write(project, test_it=source), "--jail-memory=64m", "--jail-cgroup=not-a-cgroup")
    assert list(result.outcomes().values()) == ["error"] * 3
    first, *later = (result.report(f"test_it[{turn}]", "setup")["longrepr"] for turn in range(3))
    assert "not-a-cgroup" in first
    assert later == ["no jail could be made: see the error of test_it.py::test_it[0]"] * 2
    assert not (project / "ran").exists()


def test_output_streams_live_and_ctrl_c_tears_fixtures_down(project, caller):
    source = """
        import pytest, time

        @pytest.fixture(scope="session")
        def wide():
            yield
            print("wide down")

        @pytest.fixture
        def narrow():
            yield
            print("narrow down")

        def test_it(wide, narrow):
            print("running")
            time.sleep(60)
    """
    caller.own(write(project, test_it=source))
    argv = differential.command("--jail", "-sq")
    with caller.popen(
        argv, cwd=project, env=differential.environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert re.findall(r"(\w+) down", rest) == ["narrow", "wide"]


def test_ctrl_c_ends_the_run_even_if_the_jail_has_broken(project):
    conftest = """
        import select, signal
        from pytest_jail.native import portable

        def pytest_jail_started(pid):
            global init
            init = portable.pidfd_open(pid)

        def pytest_runtest_logreport(report):
            if report.when == "call":
                portable.pidfd_send_signal(init, signal.SIGKILL)
                select.select([init], [], [], 10)
                raise KeyboardInterrupt
    """
    source = """
        import time

        def test_first(subtests):
            with subtests.test(): pass
            time.sleep(60)

        def test_never(): pass
    """
    result = run(write(project, conftest=conftest, test_it=source), "--jail")
    assert result.exit_code == pytest.ExitCode.INTERRUPTED
    assert "test_never" not in result.outcomes()
