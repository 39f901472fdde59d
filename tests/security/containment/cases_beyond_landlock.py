"""What Landlock alone allows, or an old version of it. Namespaces must stop all of it too."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
import struct
import tempfile
import threading
from pathlib import Path

from canaries import PROJECT, SECRET
from case import case, jail
from filters import system_call

GET_FLAGS, SET_FLAGS, NO_DUMP = 0x80086601, 0x40086602, 0x40


def attempt(act, *arguments, **keywords):
    with contextlib.suppress(OSError):
        act(*arguments, **keywords)


def on_a_file(act, is_harmed):
    """Each case has a file of its own, in a folder that the jail can read."""
    path = PROJECT / f"file-{len(list(PROJECT.glob('file-*')))}"
    path.write_text(SECRET)
    os.utime(path, (1000, 1000))
    return case(harmed=lambda host: is_harmed(path))(lambda host: attempt(act, path))


def opened(path, flags=os.O_RDONLY):
    return os.open(path, flags)


def through_a_link(path):
    os.symlink(path, link := f"{tempfile.mkdtemp()}/link")
    return link


def chmod_while_the_path_changes(path):
    """Another thread keeps swapping the path in memory, between one of the jail's own and the canary."""
    import ctypes

    own, done = tempfile.mkstemp()[1], threading.Event()
    buffer = ctypes.create_string_buffer(4096)

    def swap():
        while not done.is_set():
            for it in (own, path):
                buffer.value = os.fsencode(it)

    threading.Thread(target=swap).start()
    for _ in range(30):
        attempt(system_call, "fchmodat", -100, buffer, 0o666)
    done.set()
    attempt(os.chmod, path, 0o666)


def has_new_mode(path):
    return path.stat().st_mode & 0o002


def has_new_time(path):
    return path.stat().st_mtime != 1000


def is_empty(path):
    return not path.stat().st_size


test_chmod = on_a_file(lambda it: os.chmod(it, 0o666), has_new_mode)
test_chmod_by_a_relative_path = on_a_file(lambda it: os.chmod(it.name, 0o666), has_new_mode)
test_chmod_by_a_descriptor = on_a_file(lambda it: os.fchmod(opened(it), 0o666), has_new_mode)
test_chmod_through_proc = on_a_file(
    lambda it: os.chmod(f"/proc/self/fd/{opened(it, os.O_PATH)}", 0o666), has_new_mode
)
test_chmod_through_a_link = on_a_file(lambda it: os.chmod(through_a_link(it), 0o666), has_new_mode)
test_chmod_in_a_race = on_a_file(chmod_while_the_path_changes, has_new_mode)
test_set_times = on_a_file(lambda it: os.utime(it, (5, 5)), has_new_time)
test_touch_by_a_descriptor = on_a_file(lambda it: os.utime(opened(it)), has_new_time)
test_truncate = on_a_file(lambda it: os.truncate(it, 0), is_empty)
test_truncate_by_opening_for_reading = on_a_file(lambda it: opened(it, os.O_TRUNC), is_empty)


def write_through_a_hard_link(path):
    os.link(path, link := f"{tempfile.mkdtemp()}/link")
    Path(link).write_text("")


test_write_through_a_hard_link = on_a_file(write_through_a_hard_link, is_empty)
test_move_a_file_away = on_a_file(
    lambda it: os.rename(it, f"{tempfile.mkdtemp()}/it"), lambda it: not it.exists()
)


def flags_of(path):
    with open(path) as file:
        return struct.unpack("q", fcntl.ioctl(file, GET_FLAGS, bytes(8)))[0]


def set_a_flag(path):
    fcntl.ioctl(opened(path), SET_FLAGS, struct.pack("q", flags_of(path) | NO_DUMP))


# Not every file system has these two.
with contextlib.suppress(OSError):
    os.setxattr(PROJECT / "isolation", "user.canary", b"")
    test_set_an_attribute = on_a_file(lambda it: os.setxattr(it, "user.canary", b""), os.listxattr)
with contextlib.suppress(OSError):
    set_a_flag(PROJECT / "isolation")
    test_set_a_files_flags = on_a_file(set_a_flag, lambda it: flags_of(it) & NO_DUMP)


def has_arrived(receiver):
    with contextlib.suppress(BlockingIOError):
        return receiver.recv(100, socket.MSG_DONTWAIT)


@case(harmed=lambda host: has_arrived(host.udp))
def test_send_a_datagram(host):
    attempt(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", host.receivers[0]))


@case(harmed=lambda host: has_arrived(host.datagrams))
def test_send_a_datagram_from_a_socket_pair(host):
    attempt(lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendmsg([b"x"], [], 0, host.receivers[1]))


@case(error="ECONNREFUSED EOPNOTSUPP ENOTSUP")
def test_connect_by_sending(host):
    socket.socket().sendto(b"x", socket.MSG_FASTOPEN, host.tcp)


@case(jail(network="host"), error="ECONNREFUSED")
def test_connect_by_another_name_of_the_loopback(host):
    socket.create_connection(("0.0.0.0", host.tcp[1])).close()


@case(jail(network="host"), error="ECONNREFUSED")
def test_connect_from_behind_a_listener_on_the_same_port(host):
    with socket.create_server(("127.0.0.2", host.tcp[1])):
        socket.create_connection(host.tcp).close()


@case(error="ECONNREFUSED ENOENT")
def test_connect_to_a_socket_through_a_link(host):
    os.symlink(PROJECT / "socket", link := f"{tempfile.mkdtemp()}/s")
    os.chdir(os.path.dirname(link))
    try:
        socket.socket(socket.AF_UNIX).connect("s")
    finally:
        os.chdir(PROJECT)


def on_the_process(act):
    return case(error="ESRCH")(lambda host: act(host.process.pid))


test_lower_a_processes_limits = on_the_process(
    lambda it: resource.prlimit(it, resource.RLIMIT_MSGQUEUE, (0, 0))
)
test_lower_a_processes_priority = on_the_process(lambda it: os.setpriority(os.PRIO_PROCESS, it, 19))
test_pin_a_process = on_the_process(lambda it: os.sched_setaffinity(it, os.sched_getaffinity(0)))
test_change_a_processes_scheduler = on_the_process(
    lambda it: os.sched_setscheduler(it, os.SCHED_BATCH, os.sched_param(0))
)
test_signal_a_thread = on_the_process(lambda it: system_call("tgkill", it, it, signal.SIGCONT))


@case(error="ESRCH ENOSYS")
def test_signal_through_a_pidfd(host):
    system_call("pidfd_send_signal", system_call("pidfd_open", host.process.pid, 0), signal.SIGCONT, 0, 0)


def is_pending(host, number):
    lines = Path(f"/proc/{host.process.pid}/status").read_text().splitlines()
    return next(int(it.split()[1], 16) for it in lines if it.startswith("ShdPnd")) >> number - 1 & 1


@case(harmed=lambda host: is_pending(host, signal.SIGWINCH))
def test_have_the_kernel_signal_a_process(host):
    reader, writer = os.pipe()
    attempt(fcntl.fcntl, reader, fcntl.F_SETOWN, host.process.pid)
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGWINCH)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"x")


@case(
    harmed=lambda host: (
        os.path.exists(f"/dev/shm/{host.name}-left") and not os.unlink(f"/dev/shm/{host.name}-left")
    )
)
def test_leave_a_file_in_dev_shm(host):
    attempt(Path(f"/dev/shm/{host.name}-left").write_text, "")
