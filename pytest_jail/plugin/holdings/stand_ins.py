"""What a jail has in place of the descriptors that it must not share with pytest.

The jail's entry has turned each into /dev/null, which would swallow a test's writes in silence. Here it
becomes a new one like it where that is possible, and else a stand-in that tells whether the test used it.
"""

import _socket
import contextlib
import fcntl
import os
import select
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pytest_jail.native import portable
from pytest_jail.plugin.holdings.descriptors import Descriptor, Kind, borrowed, waiting_bytes
from pytest_jail.plugin.plain.shapes import harmless

#: Those that the jail's entry turns into /dev/null, and those whose use is noticed.
_BLANKED = (Kind.RENEWED, Kind.SOCKET, Kind.STREAM)
_WATCHED = (Kind.SOCKET, Kind.STREAM, Kind.FILE)


class Replacement(NamedTuple):
    """All that a jail needs to replace one descriptor, gathered before the fork."""

    fd: int
    descriptor: Descriptor
    #: Such as "an import".
    owner: str
    flags: int
    name: str
    #: Weak proxies of the Python objects that write to it.
    writers: Sequence[Any] = ()
    #: For an epoll, each descriptor and its events. For a socket pair, its type and what waits in it.
    state: Any = None


def describe(fd: int, descriptor: Descriptor, owner: str, writers: Sequence[Any]) -> Replacement:
    name, state = os.readlink(f"/proc/self/fd/{fd}"), list[Any]()
    if name.endswith("[eventpoll]"):
        with open(f"/proc/self/fdinfo/{fd}") as info:
            state = [(int(it[1]), int(it[3], 16)) for it in map(str.split, info) if it[0] == "tfd:"]
    elif descriptor.kind is Kind.RENEWED and name.startswith("socket:"):
        with borrowed(fd) as end:
            state = [int(end.type), b""]
            if waiting_bytes(fd):
                state[1] = end.recv(1 << 16, _socket.MSG_PEEK)
    return Replacement(fd, descriptor, owner, fcntl.fcntl(fd, fcntl.F_GETFL), name, writers, state)


def explain(it: Replacement, *, was_used: bool) -> str:
    """For a test that has met the replacement: what it lacks, and the fix."""
    what = f"{it.descriptor.description}, which {it.owner} holds outside the jail"
    if " fixture " in it.owner:
        fix = "open it in a fixture of its own, which starts no program and needs nothing else of the host's"
    elif "conftest" in it.owner:
        fix = "open it in a session fixture, and not while conftest.py is imported"
    else:
        fix = "use --jail-scope=worker" + f" --jail-connect={it.descriptor.peer}" * bool(it.descriptor.peer)
    return harmless(
        f"The test {'used' if was_used else 'may have needed'} {what}. A fork cannot share that. Fix: {fix}"
    )


def _name_of(fd: int) -> str | None:
    """A library's fork hook may have closed a descriptor, and its number may be another's by now."""
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    except OSError:
        return None


def release(replacements: Sequence[Replacement]) -> None:
    """In a copy of pytest that only waits: whoever has the other ends must see pytest close its own."""
    null = os.open(os.devnull, os.O_RDWR)
    for it in replacements:
        if it.descriptor.kind in _BLANKED and _name_of(it.fd) == it.name:
            os.dup2(null, it.fd, inheritable=False)
    os.close(null)


class StandIns:
    """In a jail."""

    def __init__(self, replacements: Sequence[Replacement]) -> None:
        replacements = [
            it
            for it in replacements
            if (name := _name_of(it.fd)) and (name == os.devnull) == (it.descriptor.kind in _BLANKED)
        ]
        self._by_fd = {it.fd: it for it in replacements}
        #: For each stand-in, the descriptor through which to look at it.
        self._taps: dict[int, int] = {}
        for it in sorted(replacements, key=lambda it: it.name.endswith("[eventpoll]")):
            self._replace(it)
        self._before = self._states()

    def _put(self, new: int, fd: int) -> None:
        os.dup2(new, fd, inheritable=False)
        os.close(new)
        os.set_blocking(fd, not self._by_fd[fd].flags & os.O_NONBLOCK)

    def _replace(self, it: Replacement) -> None:
        kind = it.descriptor.kind
        if kind is Kind.RENEWED:
            self._renew(it)
        elif kind is Kind.NAMELESS:
            copy, offset = portable.memfd_create("copy"), os.lseek(it.fd, 0, os.SEEK_CUR)
            with open(f"/proc/self/fd/{it.fd}", "rb") as source, open(copy, "wb", closefd=False) as target:
                shutil.copyfileobj(source, target)
            os.lseek(copy, offset, os.SEEK_SET)
            self._put(copy, it.fd)
        elif kind is Kind.SOCKET:
            # It reads as closed by the peer, so that a pool discards it and connects anew.
            ours, theirs = _socket.socketpair()
            ours.shutdown(_socket.SHUT_WR)
            self._taps[it.fd] = ours.detach()
            self._put(theirs.detach(), it.fd)
        elif kind is Kind.STREAM:
            # Reading or writing moves its offset.
            file = portable.memfd_create("stand-in")
            os.pwrite(file, b"\n", 0)
            self._taps[it.fd] = os.dup(file)
            self._put(file, it.fd)

    def _renew(self, it: Replacement) -> None:
        other = self._by_fd.get(it.descriptor.partner or -1)
        if it.name.endswith("[eventpoll]"):
            with select.epoll() as poll:
                for fd, events in it.state:
                    with contextlib.suppress(OSError):  # a stand-in that cannot be polled
                        poll.register(fd, events)
                self._put(os.dup(poll.fileno()), it.fd)
        elif it.name.endswith("[eventfd]"):
            self._put(portable.eventfd(), it.fd)
        elif other and it.name.startswith("pipe:") and it.flags & os.O_ACCMODE == os.O_RDONLY:
            for new, fd in zip(os.pipe(), (it.fd, other.fd), strict=True):
                self._put(new, fd)
        elif other and it.name.startswith("socket:") and it.fd < other.fd:
            first, second = _socket.socketpair(_socket.AF_UNIX, it.state[0])
            for sender, receiver in ((second, it), (first, other)):
                if receiver.state[1]:
                    sender.send(receiver.state[1])
            self._put(first.detach(), it.fd)
            self._put(second.detach(), other.fd)

    def _states(self) -> Mapping[int, object]:
        return {fd: self._state(it) for fd, it in self._by_fd.items() if it.descriptor.kind in _WATCHED}

    def _state(self, it: Replacement) -> object:
        state: list[object] = []
        for writer in it.writers:
            try:
                writer.flush()
                # A compressor may hold data back, and then only its own count shows it.
                state.append(writer.tell() if it.descriptor.kind is Kind.STREAM else None)
            except ReferenceError, ValueError:
                state.append(None)
            except OSError as error:
                state.append(error.errno)
        if it.descriptor.kind is Kind.STREAM:
            state.append(os.lseek(self._taps[it.fd], 0, os.SEEK_CUR))
        return state

    def take_used(self) -> list[int]:
        """The descriptors that the test has used since the last call."""
        before, self._before = self._before, self._states()
        return [fd for fd, state in self._before.items() if state != before[fd] or self._was_written(fd)]

    def _was_written(self, fd: int) -> bool:
        if self._by_fd[fd].descriptor.kind is not Kind.SOCKET:
            return False
        os.set_blocking(self._taps[fd], False)
        try:
            data = os.read(self._taps[fd], 1 << 20)
        except BlockingIOError:
            return False
        # A pool says goodbye as it discards a connection: in five bytes to a database, or by a TLS alert.
        is_farewell = len(data) <= 5 or (len(data) <= 31 and data[0] in (0x15, 0x17))
        return bool(data) and not (is_farewell and _has_ended(self._taps[fd]))


def _has_ended(tap: int) -> bool:
    try:
        return not os.read(tap, 1)
    except BlockingIOError:
        return False
