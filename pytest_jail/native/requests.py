"""Requests to a helper or an init, and their replies. requests.h is the other end."""

import _socket
import os
import struct
from _weakref import ref
from collections.abc import Sequence
from typing import NamedTuple

from pytest_jail.native import linux, portable
from pytest_jail.native._native import ffi, lib


class Socket(_socket.socket):
    """Not the socket module's: importing that takes longer than building a jail."""

    def __init__(self, fd: int) -> None:
        super().__init__(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
        # socket.setdefaulttimeout() would have made it non-blocking.
        if _socket.getdefaulttimeout() is not None:
            self.setblocking(True)
        _sockets[fd] = ref(self)


_sockets: dict[int, ref[Socket]] = {}


def is_ours(fd: int) -> bool:
    """Whether a descriptor is one of these sockets. Whoever holds one commands a privileged process."""
    socket = _sockets[fd]() if fd in _sockets else None
    return socket is not None and socket.fileno() == fd


RUN, SPAWN, TRACK, EMPTY, JAIL, WILL, FORK, LINE = range(8)
#: In a FORK request, beside the namespaces: its last descriptor is a cgroup, or the keeper's program.
HAS_LAST = 1
DONE, FAILED, EXITED = range(3)

_REQUEST = struct.Struct("IIIIq")
_REPLY = struct.Struct("iiiiQqq")
_ROOM = _socket.CMSG_SPACE(8 * 4) + _socket.CMSG_SPACE(12)


class Reply(NamedTuple):
    kind: int
    #: The index of the step that failed, or -1 if no process could be made to run the steps.
    step: int
    errno: int
    #: A pid, or a wait status.
    value: int
    #: One bit for each errno that was tolerated.
    tolerated: int
    cpu_microseconds: int
    peak_kibibytes: int
    fds: tuple[int, ...]
    #: The sender's pid, on a socket that asked for it.
    sender: int


def socket_pair(*, with_sender: bool = False, kind: int = _socket.SOCK_STREAM) -> tuple[Socket, Socket]:
    ours, theirs = (Socket(end.detach()) for end in _socket.socketpair(_socket.AF_UNIX, kind))
    if with_sender:
        ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    return ours, theirs


def send(socket: Socket, data: bytes, fds: Sequence[int] = ()) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    sent = socket.sendmsg([data], rights, _socket.MSG_NOSIGNAL)
    if sent < len(data):
        socket.sendall(data[sent:], _socket.MSG_NOSIGNAL)


def encode(kind: int, first: bytes = b"", second: bytes = b"", third: bytes = b"", value: int = 0) -> bytes:
    return b"".join((_REQUEST.pack(kind, len(first), len(second), len(third), value), first, second, third))


def receive(socket: Socket) -> Reply | None:
    """Block for the next reply. None means that the other end is gone."""
    try:
        data, extras, _, _ = socket.recvmsg(_REPLY.size, _ROOM, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        return None
    if len(data) != _REPLY.size:
        return None
    fds: tuple[int, ...] = ()
    sender = 0
    for _, kind, extra in extras:
        numbers = struct.unpack(f"{len(extra) // 4}i", extra)
        if kind == _socket.SCM_RIGHTS:
            fds = numbers
        else:
            sender = numbers[0]
    return Reply._make((*_REPLY.unpack(data), fds, sender))


def peek_kind(socket: Socket) -> int:
    """The kind of the reply that is waiting. A closed socket counts as an exit."""
    data = socket.recv(4, _socket.MSG_PEEK)
    return int.from_bytes(data, "little") if data else EXITED


def hang_up(socket: Socket) -> None:
    """Closing is not enough, because this process's forks hold the socket too."""
    socket.shutdown(_socket.SHUT_RDWR)
    socket.close()


def init_program() -> bytes:
    return bytes(ffi.buffer(lib.init_program))


def open_init_program() -> int:
    """init.c runs from memory, so that no jail can reach a host file through /proc/self/exe."""
    import fcntl

    image = portable.memfd_create("pytest-jail", executable=True)
    try:
        os.write(image, init_program())
        fcntl.fcntl(image, linux.F_ADD_SEALS, linux.F_SEAL_WRITE | linux.F_SEAL_GROW | linux.F_SEAL_SHRINK)
    except BaseException:
        os.close(image)
        raise
    return image


def start_helper() -> tuple[int, Socket]:
    import _signal

    image = open_init_program()
    ours, theirs = socket_pair()
    try:
        pid = portable.spawn_apart(
            f"/proc/self/fd/{image}",
            ["pytest-jail"],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
            setsigdef=_signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP},
        )
    except BaseException:
        ours.close()
        raise
    finally:
        os.close(image)
        theirs.close()
    return pid, ours
