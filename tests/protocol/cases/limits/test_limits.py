import contextlib
import ctypes
import logging
import mmap
import os
import subprocess
import sys
import threading
import time

import pytest

import pytest_jail

jail = pytest.mark.jail
MIB = 1 << 20


def fill(path):
    with open(path, "wb") as file:
        for _ in range(300):
            file.write(bytes(MIB))


def spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


@jail(memory="64m")
def test_takes_300_mib():
    print("before the kill")
    logging.error("logged before the kill")
    b"x" * (300 * MIB)


@jail(memory="64m")
def test_after_a_kill():
    assert os.getpid() < 10


@jail(memory="64m")
def test_three_subprocesses():
    hold = "head -c 30000000 /dev/zero | tr '\\0' x | sort | sleep 2"
    for process in [subprocess.Popen(hold, shell=True) for _ in range(3)]:
        process.wait()


@jail(memory="64m")
@pytest.mark.parametrize("folder", ["tmp", "dev/shm"])
def test_fills(folder):
    fill(f"/{folder}/filled")


@jail(memory="64m")
def test_shared_mmap():
    shared = mmap.mmap(-1, 300 * MIB)
    for _ in range(300):
        shared.write(bytes(MIB))


@jail(memory="200m")
def test_idle_threads():
    done = threading.Event()
    for _ in range(40):
        threading.Thread(target=done.wait).start()
    done.set()


@jail(cpus=0.2)
def test_throttled():
    while time.process_time() < 0.25:
        pass


@jail(cpus=0.2, on_throttle="fail")
def test_throttled_fails():
    while time.process_time() < 0.15:
        pass


@jail
def test_segfault():
    ctypes.string_at(0)


@jail
def test_abort():
    os.abort()


@jail
def test_exit_zero():
    os._exit(0)


@jail(timeout=0.5)
def test_loops():
    spin(60)


@jail(cpu_time=0.2)
def test_burns():
    spin(60)


@jail(output="100k")
def test_prints():
    for _ in range(100_000):
        print("y" * 99)


@jail(pids=8)
def test_too_many_threads():
    for _ in range(20):
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()


@jail(pids=8)
def test_expects_too_many_threads():
    with pytest.raises(RuntimeError):
        test_too_many_threads()


@jail(disk="4m")
def test_fills_the_disk():
    try:
        fill("/tmp/filled")
    finally:
        os.unlink("/tmp/filled")


@jail(memory="64m")
@pytest.mark.xfail(raises=pytest_jail.OutOfMemory, strict=True)
def test_expected_kill():
    b"x" * (300 * MIB)


@jail
@pytest.mark.xfail(raises=pytest_jail.OutOfMemory)
def test_another_kill_than_expected():
    os._exit(1)


@pytest.fixture
def expects_a_crash(request):
    request.applymarker(pytest.mark.xfail(raises=pytest_jail.Crashed))


@jail
def test_expected_by_a_fixture(expects_a_crash):
    os._exit(1)


@pytest.fixture
def dies_in(request):
    for phase in ("setup", "teardown"):
        print(f"in the {phase}")
        if phase == request.param:
            os._exit(2)
        with contextlib.suppress(GeneratorExit):
            yield


@jail
@pytest.mark.parametrize("dies_in", ["setup", "teardown"], indirect=True)
def test_dies_in(dies_in):
    pass


@jail
def test_leaves_things(request):
    subprocess.Popen(["sleep", "100"], start_new_session=True)
    for path in ("/tmp/left", "/dev/shm/left", request.config.rootpath / "left"):
        open(path, "w").close()
    sys.modules["left"] = os


@jail
def test_finds_nothing_left(request):
    assert not any(map(os.path.exists, ["/tmp/left", "/dev/shm/left", request.config.rootpath / "left"]))
    assert "left" not in sys.modules
    assert len([name for name in os.listdir("/proc") if name.isdigit()]) == 2
