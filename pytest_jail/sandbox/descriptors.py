"""Which of its parent's descriptors a fork may keep, and in what form."""

import contextlib
import fcntl
import os
import stat
from typing import NamedTuple

from pytest_jail.native import channel


class Reader(NamedTuple):
    """A file that is open for reading. Through /proc/self/fd, it could be opened again for writing."""

    fd: int
    path: str
    offset: int


class Kept(NamedTuple):
    fds: frozenset[int] = frozenset()
    #: Those among them that are to be opened anew, where the jail shows the same file.
    readers: tuple[Reader, ...] = ()


def examine(fds: frozenset[int]) -> Kept:
    """Leave out directories, which lead to the whole of the host's tree, and the sandbox's own sockets."""
    kept, readers = [], []
    for fd in fds:
        with contextlib.suppress(OSError):  # closed, or only a path: its number may be anyone's by the fork
            status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if channel.is_ours(fd) or stat.S_ISDIR(status.st_mode) or flags & os.O_PATH:
                continue
            kept.append(fd)
            if stat.S_ISREG(status.st_mode) and status.st_nlink and flags & os.O_ACCMODE == os.O_RDONLY:
                readers.append(Reader(fd, os.readlink(f"/proc/self/fd/{fd}"), os.lseek(fd, 0, os.SEEK_CUR)))
    return Kept(frozenset(kept), tuple(readers))
