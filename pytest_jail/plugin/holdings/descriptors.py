"""Sorting the descriptors that imports, fixtures and tests have opened, by what a fork may do with each."""

import _socket
import contextlib
import fcntl
import io
import logging
import os
import stat
import struct
import termios
from collections.abc import Collection, Iterator
from enum import Enum, auto
from gc import get_objects
from typing import Any, NamedTuple

lazy import psutil

from pytest_jail.plugin.compat import pools
from pytest_jail.values import Service

_PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSORS = ("gzip", "bz2", "lzma", "compression")
_TERMINAL_MAJORS = (5, *range(136, 144))


class Kind(Enum):
    #: The kernel has all its state, as for a log that is appended to. A jail gets the descriptor itself.
    SHARED = auto()
    #: A text file that is written from front to back. It can be shared, but its writer may have state.
    TEXT = auto()
    #: This process has both of its ends, as with an event loop's. A jail makes a new one like it.
    RENEWED = auto()
    #: A file with no name. A jail gets a copy.
    NAMELESS = auto()
    #: A file that is read and written in place, such as a database. A jail may only read it.
    FILE = auto()
    #: These two get a stand-in, which notices any use: see stand_ins.py.
    SOCKET = auto()
    STREAM = auto()


class Descriptor(NamedTuple):
    kind: Kind
    #: Such as "a connection to port 5432".
    description: str = ""
    #: The file that it writes to, or the service that it is connected to.
    path: str | None = None
    peer: Service | None = None
    #: If it is renewed: its other end.
    partner: int | None = None

    @property
    def is_live(self) -> bool:
        return self.kind not in (Kind.SHARED, Kind.RENEWED)


@contextlib.contextmanager
def borrowed(fd: int) -> Iterator[_socket.socket]:
    """Not the socket module's class, which a fixture or a plugin may have replaced."""
    # With a default timeout, making the object makes the descriptor non-blocking.
    must_restore = _socket.getdefaulttimeout() is not None and os.get_blocking(fd)
    it = _socket.socket(fileno=fd)
    try:
        yield it
    finally:
        it.detach()
        if must_restore:
            os.set_blocking(fd, True)


def service_at(address: Any) -> Service | None:
    """A socket's address as ``connect`` takes it, if it can."""
    if isinstance(address, tuple) and isinstance(address[0], str) and type(address[1]) is int:
        host = address[0].removeprefix("::ffff:")
        return Service("" if host in ("127.0.0.1", "::1", "localhost", "0.0.0.0", "::") else host, address[1])
    is_path = isinstance(address, str) and address and "\0" not in address
    return Service(os.path.abspath(address)) if is_path else None


def peer_of(fd: int) -> Service | None:
    with contextlib.suppress(OSError), borrowed(fd) as it:
        return service_at(it.getpeername()) if it.type == _socket.SOCK_STREAM else None
    return None


def waiting_bytes(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


def file_objects(fds: Collection[int]) -> dict[int, list[Any]]:
    """The Python objects that write to each descriptor."""
    found: dict[int, list[Any]] = {fd: [] for fd in fds}
    writes: dict[type, bool] = {}
    for it in get_objects() if fds else ():
        if (kind := type(it)) not in writes:
            writes[kind] = kind in _PLAIN_FILES or (
                str(kind.__module__).partition(".")[0] in _COMPRESSORS and issubclass(kind, io.IOBase)
            )
        # Asking a spooled file for its descriptor would make it create one.
        if writes[kind] and type(getattr(it, "buffer", None)).__module__ != "tempfile":
            with contextlib.suppress(OSError, ValueError, AttributeError, KeyError):
                found[it.fileno()].append(it)
    return found


def classify(fds: Collection[int]) -> dict[int, Descriptor]:
    statuses = {}
    for fd in fds:
        with contextlib.suppress(OSError):  # another thread closed it
            statuses[fd] = os.fstat(fd)
    sorter, found = _Sorter(statuses), {}
    for fd in statuses:
        with contextlib.suppress(OSError):
            found[fd] = sorter.sort(fd)
    return found


def access_mode(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


class _Sorter:
    def __init__(self, statuses: dict[int, os.stat_result]) -> None:
        self._statuses = statuses
        self._helpers = pools.helper_descriptors()
        written = [fd for fd, it in statuses.items() if stat.S_ISREG(it.st_mode) and access_mode(fd)]
        self._objects = file_objects(written)
        self._in_children: dict[tuple[int, int], set[int]] | None = None

    def _numbers_in_children(self, fd: int) -> set[int]:
        """The numbers by which this process's descendants have the same file open."""
        if self._in_children is None:
            self._in_children = {}
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(OSError):
                    for name in os.listdir(folder := f"/proc/{child.pid}/fd"):
                        status = os.stat(f"{folder}/{name}")
                        self._in_children.setdefault((status.st_dev, status.st_ino), set()).add(int(name))
        return self._in_children.get((self._statuses[fd].st_dev, self._statuses[fd].st_ino), set())

    def sort(self, fd: int) -> Descriptor:
        status, name = self._statuses[fd], os.readlink(f"/proc/self/fd/{fd}")
        if fd in self._helpers or name in ("anon_inode:[eventpoll]", "anon_inode:[eventfd]"):
            return Descriptor(Kind.RENEWED)
        if name.startswith(("anon_inode:", "pidfd:")):
            what = name.partition(":")[2].strip("[]")
            return Descriptor(
                Kind.RENEWED if "pidfd" in name or "landlock" in name else Kind.STREAM,
                f"an {what} descriptor",
            )
        if stat.S_ISSOCK(status.st_mode):
            return self._socket(fd)
        if stat.S_ISFIFO(status.st_mode):
            ends = [
                it for it, other in self._statuses.items() if os.path.samestat(status, other) and it != fd
            ]
            is_pair = len(ends) == 1 and access_mode(fd) != access_mode(ends[0]) and name.startswith("pipe:")
            if is_pair and not waiting_bytes(fd) and not self._numbers_in_children(fd):
                return Descriptor(Kind.RENEWED, partner=ends[0])
            return Descriptor(Kind.STREAM, "a pipe")
        if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in _TERMINAL_MAJORS:
            return Descriptor(Kind.STREAM, "a terminal")
        return self._file(fd, name) if fd in self._objects else Descriptor(Kind.SHARED)

    def _socket(self, fd: int) -> Descriptor:
        with borrowed(fd) as it:
            own = it.getsockname()
            if it.getsockopt(_socket.SOL_SOCKET, _socket.SO_ACCEPTCONN):
                return Descriptor(Kind.SOCKET, "a listening socket")
            if it.family == _socket.AF_UNIX and not own and (partner := self._partner(fd)) is not None:
                return Descriptor(Kind.RENEWED, partner=partner)
            if it.type == _socket.SOCK_DGRAM and it.family != _socket.AF_NETLINK:
                # A sender of logs or metrics has no state. One that waits for datagrams has.
                with contextlib.suppress(OSError):
                    if not (own and own[1]) or it.getpeername():
                        return Descriptor(Kind.SHARED)
        peer = peer_of(fd)
        where = f"{'port ' * (not peer.host)}{peer}" if peer else ""
        return Descriptor(Kind.SOCKET, f"a connection to {where}" if peer else "a socket", peer=peer)

    def _partner(self, fd: int) -> int | None:
        """The other end of a socket pair. The kernel numbers the two inodes one after the other."""
        for other, status in self._statuses.items():
            if stat.S_ISSOCK(status.st_mode) and abs(status.st_ino - self._statuses[fd].st_ino) == 1:
                is_pair = _is_unnamed_pair(fd) and _is_unnamed_pair(other)
                if is_pair and not (self._numbers_in_children(fd) or self._numbers_in_children(other)):
                    return other
        return None

    def _file(self, fd: int, path: str) -> Descriptor:
        objects = self._objects[fd]
        is_plain = all(type(it) in _PLAIN_FILES for it in objects)
        appends = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
        handlers = (reference() for reference in logging._handlerList)  # type: ignore[attr-defined]
        is_log = any(getattr(handler, "stream", None) is it for handler in handlers for it in objects)
        if is_plain and (appends or is_log or self._numbers_in_children(fd) & {1, 2}):
            return Descriptor(Kind.SHARED)
        if not self._statuses[fd].st_nlink:
            return Descriptor(Kind.NAMELESS, "a temporary file")
        if is_plain and any(type(it) is io.TextIOWrapper for it in objects):
            kind = Kind.TEXT
        else:
            kind = Kind.FILE if access_mode(fd) == os.O_RDWR else Kind.STREAM
        return Descriptor(kind, f"{os.path.basename(path)} open for writing", path)


def _is_unnamed_pair(fd: int) -> bool:
    with contextlib.suppress(OSError), borrowed(fd) as it:
        return it.family == _socket.AF_UNIX and not it.getsockname() and not it.getpeername()
    return False
