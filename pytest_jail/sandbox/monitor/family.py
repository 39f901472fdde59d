"""A jail's processes, found from its inits through /proc."""

import _socket
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from pytest_jail.native import linux, requests
from pytest_jail.native.steps import ANYTHING, Program, call, call_here
from pytest_jail.sandbox import host
from pytest_jail.sandbox.processes.init import is_readable

_NOT_EXECUTED = 0x40
_START_MILLISECONDS = 2000


class Stat(NamedTuple):
    """From /proc/PID/stat."""

    pid: int
    state: bytes
    parent: int
    group: int
    #: It is a fork that has executed nothing since.
    is_copy: bool
    faults: int
    reaped_faults: int
    own_ticks: int
    reaped_ticks: int
    threads: int
    started: int
    #: Its sizes and its stack's place, which a process that has borrowed its parent's memory shares.
    shape: tuple[bytes, ...]


def stat_of(pid: int) -> Stat | None:
    try:
        at = [b"", b"", b"", *host.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()]
        ticks = int(at[14]) + int(at[15]), int(at[16]) + int(at[17])
        facts = int(at[4]), int(at[5]), bool(int(at[9]) & _NOT_EXECUTED), int(at[10]) + int(at[12])
        return Stat(
            pid, at[3], *facts, int(at[11]), *ticks, int(at[20]), int(at[22]), (at[23], at[24], at[28])
        )
    except OSError, IndexError:
        return None


def listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _children(process: Stat) -> Iterator[int]:
    tasks = f"/proc/{process.pid}/task"
    for thread in listed(tasks) if process.threads > 1 else [process.pid]:
        with contextlib.suppress(OSError):
            yield from map(int, host.read(f"{tasks}/{thread}/children").split())


class Root:
    """An init or a keeper. Its descriptor is a line to it or a pidfd, and is readable once it has ended."""

    def __init__(self, fd: int, pid: int | None) -> None:
        self.fd, self.pid = fd, pid
        self.line = requests.Socket(fd) if pid is None else None

    def has_ended(self, milliseconds: int = 0) -> bool:
        """The first thing that comes on a line is the pid."""
        if self.line and self.pid is None and is_readable(self.fd, milliseconds):
            reply = requests.receive(self.line)
            self.pid = reply.value if reply else 0
        return self.pid is not None and is_readable(self.fd)

    def dismiss(self) -> None:
        if self.line:
            self.line.shutdown(_socket.SHUT_WR)

    def close(self) -> None:
        self.line.close() if self.line else os.close(self.fd)


class Family:
    def __init__(self, spare_uid: int | None) -> None:
        self.roots: list[Root] = []
        self._spare_uid = spare_uid
        self._may_open_memory = spare_uid is None
        #: A command has taken the init's place.
        self.has_no_init = False

    @contextlib.contextmanager
    def as_member(self) -> Iterator[None]:
        """Open files with the jail's uid. Root in a container lacks the right to look into other users'."""
        if self._spare_uid is None:
            yield
            return
        call_here("setfsgid", self._spare_uid)
        call_here("setfsuid", self._spare_uid)
        try:
            yield
        finally:
            call_here("setfsuid", os.geteuid())
            call_here("setfsgid", os.getegid())

    def census(self) -> tuple[list[Stat], list[Stat]]:
        """The inits, and the jail's own processes, each after its parent."""
        living = [it.pid for it in self.roots if not it.has_ended() and it.pid]
        everyone = [it for it in map(stat_of, living) if it]
        inits, seen = 0 if self.has_no_init else len(everyone), set(living)
        for process in everyone:
            for pid in _children(process):
                if pid not in seen and (child := stat_of(pid)):
                    seen.add(pid)
                    everyone.append(child)
        return everyone[:inits], everyone[inits:]

    def members(self) -> list[Stat]:
        return self.census()[1]

    def root_of(self, pid: int) -> Root | None:
        """None unless that process or thread is one of the jail's own."""
        # A process may run before its keeper has spoken.
        roots = {it.pid: it for it in self.roots if not it.has_ended(_START_MILLISECONDS)}
        for _ in range(3):  # an ancestor may end while the line is followed
            process = stat_of(pid)
            while process and process.parent not in roots:
                process = stat_of(process.parent)
            if process:
                return roots[process.parent]
        return None

    def open_memory(self, thread: int) -> int:
        """Under Yama only an ancestor may open it, and then the init does. Raises PermissionError."""
        flags = os.O_RDONLY | os.O_CLOEXEC
        if self._may_open_memory:
            try:
                return os.open(f"/proc/{thread}/mem", flags)
            except PermissionError:
                self._may_open_memory = False
        root, uid = self.root_of(thread), self._spare_uid
        steps = [
            call("openat", linux.AT_FDCWD, f"/proc/{thread}/mem", flags, give_back=True, tolerate=ANYTHING)
        ]
        if uid is not None:
            back = [call("setfsuid", os.geteuid()), call("setfsgid", os.getegid())]
            steps = [call("setfsgid", uid), call("setfsuid", uid), *steps, *back]
        if root and root.line:
            requests.send(root.line, requests.encode(requests.RUN, Program(steps).code))
            if (reply := requests.receive(root.line)) and reply.fds:
                return reply.fds[0]
        raise PermissionError(1, "its memory cannot be read")

    def descriptors(self, members: list[Stat]) -> Iterator[tuple[str, str]]:
        """The path in /proc of each open descriptor, and where it leads. Call it ``as_member``."""
        for process in members:
            for name in listed(folder := f"/proc/{process.pid}/fd"):
                with contextlib.suppress(OSError):
                    yield f"{folder}/{name}", os.readlink(f"{folder}/{name}")

    def kill(self, members: list[Stat], number: int = linux.SIGKILL) -> None:
        for process in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)
