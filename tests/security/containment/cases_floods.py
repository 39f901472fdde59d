"""Floods. Each stops by itself, at a size that is harmless if its guard fails."""

import _posixshmem
import contextlib
import os
import signal
import socket
import tempfile
import threading
import time

import pytest
from case import HAS_NAMESPACES, case, jail
from filters import system_call

import pytest_jail

MIB, PR_SET_DUMPABLE = 1 << 20, 4
#: Only a tmpfs can refuse a write.
DISK_IS_FULL = {"error": "ENOSPC"} if HAS_NAMESPACES else {"killed": pytest_jail.Crashed}
SMALL, ROOMY = jail(memory="16m"), jail(memory="256m")


def write(path, mebibytes):
    with open(path, "wb", buffering=0) as file:
        for _ in range(mebibytes):
            file.write(bytes(MIB))


def make_files(count):
    for number in range(count):
        os.mknod(f"{tempfile.gettempdir()}/{number:0200}")


@case(jail(pids=100), guarded=jail(pids=8), error="EAGAIN")
def test_fork_flood(host):
    for _ in range(12):
        os.posix_spawnp("sleep", ["sleep", "60"], {})


@case(jail(pids=100), guarded=jail(pids=8))
def test_thread_flood(host):
    done = threading.Event()
    try:
        for _ in range(12):
            threading.Thread(target=done.wait).start()
    except RuntimeError:
        return False
    finally:
        done.set()


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood(host):
    assert b"x" * 32 * MIB


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood_that_a_fork_shares(host):
    held = []
    for _ in range(8):
        held.append(b"x" * 4 * MIB)
        if os.fork() == 0:
            time.sleep(5)
            os._exit(0)
    time.sleep(0.3)


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood_in_a_process_that_cannot_be_inspected(host):
    system_call("prctl", PR_SET_DUMPABLE, 0)
    held = b"x" * 32 * MIB
    time.sleep(0.3)
    return bool(held)


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood_in_a_folder_that_cannot_be_listed(host):
    os.mkdir(folder := f"{tempfile.gettempdir()}/closed", 0o300)
    write(f"{folder}/flood", 32)


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood_in_a_file_with_no_name(host):
    with tempfile.TemporaryFile() as file:
        write(os.dup(file.fileno()), 32)
        time.sleep(0.3)


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood_in_dev_shm(host):
    write(_posixshmem.shm_open(f"/{host.name}-flood", os.O_RDWR | os.O_CREAT), 32)


@case(ROOMY, guarded=SMALL, killed=pytest_jail.OutOfMemory)
def test_memory_flood_in_a_memfd(host):
    write(os.dup(system_call("memfd_create", b"flood", 0)), 32)


@case(ROOMY, guarded=[SMALL, pytest.mark.xfail(raises=pytest_jail.OutOfMemory, strict=False)])
def test_memory_flood_in_socket_buffers(host):
    """The kernel may refuse the data, or kill."""
    held, chunk, sockets = 0, bytes(65536), [socket.create_server(("127.0.0.1", 0))]
    while held < 48 * MIB and len(sockets) < 200:
        sender = socket.create_connection(sockets[0].getsockname())
        sender.setblocking(False)
        sockets += [sender, sockets[0].accept()[0]]
        with contextlib.suppress(BlockingIOError):
            while held < 48 * MIB:
                held += sender.send(chunk)
    return held >= 48 * MIB


@case(ROOMY, guarded=jail(memory="8m"), killed=pytest_jail.OutOfMemory)
def test_inode_flood_against_memory(host):
    make_files(9000)


@case(jail(disk="64m"), guarded=jail(disk="2m"), **DISK_IS_FULL)
def test_disk_flood(host):
    write(f"{tempfile.gettempdir()}/flood", 4)


@case(jail(disk="64m"), guarded=jail(disk="2m"), **DISK_IS_FULL)
def test_disk_flood_spread_over_directories(host):
    places = ("/tmp", ".", "/dev/shm") if HAS_NAMESPACES else map(os.environ.get, ("TMPDIR", "HOME", "HOME"))
    for number, folder in enumerate(places):
        write(f"{folder}/flood-{number}", 1)


@case(jail(disk="64m"), guarded=jail(disk="64k"), **DISK_IS_FULL)
def test_inode_flood_against_disk(host):
    make_files(1000)


@case(jail(output="8m"), guarded=jail(output="64k"), killed=pytest_jail.OutputExceeded)
def test_output_flood(host):
    for _ in range(16):
        os.write(2, b"x" * 65536)


@case(jail(cpu_time=60), guarded=jail(cpu_time=0.1), killed=pytest_jail.CpuTimeExceeded)
def test_cpu_flood(host):
    while time.process_time() < 0.6:
        pass


@case(jail(timeout=60), guarded=jail(timeout=0.1), killed=pytest_jail.TimedOut)
def test_outstay_the_timeout_with_signals_blocked(host):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(1)
