"""Which of its parent's descriptors a fork may keep, and in what form.

A descriptor is a way to its file's inode on the host's own mount: ``fchmod`` works on it, and /proc/self/fd
opens it again for writing. So where it was not meant to change the file, the fork opens the file anew, from
a read-only mount.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pytest_jail.native import requests

#: /dev/null, zero, full, random and urandom, of which one descriptor is as good as another.
_STATELESS_DEVICES = frozenset(os.makedev(1, minor) for minor in (3, 5, 7, 8, 9))


class Reopened(NamedTuple):
    fd: int
    path: str
    access: int
    offset: int


class Kept(NamedTuple):
    fds: frozenset[int] = frozenset()
    #: Those among them that are to be opened anew.
    reopened: tuple[Reopened, ...] = ()

    def paths(self) -> tuple[str, ...]:
        """What the jail's spec must have as ``reopened``."""
        return tuple(sorted({it.path for it in self.reopened}))


NOTHING_KEPT = Kept()


def examine(fds: Iterable[int], read_only: Collection[int] = ()) -> Kept:
    """Leave out directories, which lead to the whole of the host's tree, and the sandbox's own sockets."""
    kept, reopened = [], []
    for fd in fds:
        # Skip a descriptor that is closed or only names a path. Its number may be reused before the fork.
        with contextlib.suppress(OSError):
            status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if requests.is_ours(fd) or stat.S_ISDIR(status.st_mode) or flags & os.O_PATH:
                continue
            access = os.O_RDONLY if fd in read_only else flags & os.O_ACCMODE
            if _needs_protection(status, access) and (path := os.readlink(f"/proc/self/fd/{fd}"))[0] == "/":
                if not os.path.samestat(status, os.stat(path)):
                    continue
                reopened.append(Reopened(fd, path, access, os.lseek(fd, 0, os.SEEK_CUR)))
            kept.append(fd)
    return Kept(frozenset(kept), tuple(reopened))


def _needs_protection(status: os.stat_result, access: int) -> bool:
    if stat.S_ISCHR(status.st_mode):
        return status.st_rdev in _STATELESS_DEVICES
    return stat.S_ISREG(status.st_mode) and status.st_nlink > 0 and access == os.O_RDONLY
