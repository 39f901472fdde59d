"""The soak's tests. soak.py copies this file into a scratch project, as its conftest.py too."""

import os
import signal
import subprocess
import time

import psutil
import pytest

COUNT = int(os.environ.get("SOAK_TESTS", "0"))
PLAIN = "SOAK_PLAIN" in os.environ
SAMPLES = 20
#: pytest copies a marker's name into every report, so the plain run's tests have one too.
MARKER = pytest.mark.free if PLAIN else pytest.mark.jail


def spin():
    while time.process_time() < 5:
        pass


#: Each is bounded, in case its limit fails.
KILLS = [
    ("oom", {"memory": "16m"}, lambda: b"x" * (64 << 20)),
    ("crashed", {}, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    ("timeout", {"timeout": 0.02}, lambda: time.sleep(5)),
    ("crashed", {}, lambda: os._exit(0)),
    ("output", {"output": "4k"}, lambda: os.write(1, b"x" * 8192)),
    ("cpu-time", {"cpu_time": 0.02}, spin),
]


def kill_for(number):
    return KILLS[number // 10 % len(KILLS)] if number % 10 == 9 else ("ok", {}, None)


@pytest.mark.parametrize(
    "number",
    [pytest.param(it, marks=MARKER(**kill_for(it)[1])) for it in range(COUNT)],
)
def test_one_in_ten_is_killed(number):
    if act := kill_for(number)[2]:
        if PLAIN:
            pytest.fail("killed", pytrace=False)
        act()


@pytest.mark.jail
@pytest.mark.parametrize("number", range(100))
def test_busy(number):
    """Jails come and go, and a few stay, so that a signal may find any state."""
    if number % 25 == 24:
        subprocess.Popen(["sleep", "60"], start_new_session=True)
        time.sleep(60)


def pytest_runtest_logreport(report):
    """Not --jail-report: that keeps every test's figures in memory, which plain pytest is not asked to do."""
    if hasattr(report, "jail") and "SOAK_VERDICTS" in os.environ and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["SOAK_VERDICTS"], "a") as log:
            print(report.nodeid.split("[")[1][:-1], report.jail["verdict"], report.outcome, file=log)


_finished = 0


def pytest_runtest_logfinish():
    """Note the descriptors and private memory of this process, with a worker's helpers."""
    global _finished
    _finished += 1
    if "SOAK_LOG" in os.environ and _finished % max(COUNT // 2 // SAMPLES, 1) == 0:
        name, own = os.environ.get("PYTEST_XDIST_WORKER", "controller"), psutil.Process()
        helpers = own.children() if name != "controller" else []
        memory = sum(it.memory_info().rss - it.memory_info().shared for it in (own, *helpers))
        with open(os.environ["SOAK_LOG"], "a") as log:
            print(name, _finished, own.num_fds(), sum(it.num_fds() for it in helpers), memory, file=log)
