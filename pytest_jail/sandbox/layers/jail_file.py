"""Reading one file that a jail wrote, and may be changing.

No symlink is followed, nothing but a regular file or a directory is opened for long, and holes are skipped.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pytest_jail.sandbox.images import safe_files

_CHUNK = 1 << 18
_READ_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
#: What using a name gives once the jail has removed the file, or put another kind in its place.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL)


class Vanished(Exception):
    """A file went between being listed and being read."""


@contextlib.contextmanager
def _racing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _GONE:
            raise Vanished from None
        raise


class File(NamedTuple):
    """A name in an open directory. It can be read until the walk moves on."""

    directory: int
    name: str
    status: os.stat_result

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.status.st_mode)

    @property
    def inode(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    def target(self) -> str:
        with _racing():
            return os.readlink(self.name, dir_fd=self.directory)

    @contextlib.contextmanager
    def open(self) -> Iterator[int]:
        """Open a regular file or a directory."""
        with _racing():
            fd = os.open(self.name, _READ_FILE, dir_fd=self.directory)
        try:
            if stat.S_IFMT(os.fstat(fd).st_mode) != self.kind:
                raise Vanished
            yield fd
        finally:
            os.close(fd)

    def extents(self, fd: int) -> list[tuple[int, int]]:
        """Where each run of data starts and ends."""
        size, end = self.status.st_size, 0
        found = []
        while end < size:
            try:
                start = os.lseek(fd, end, os.SEEK_DATA)
                end = os.lseek(fd, start, os.SEEK_HOLE)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
            # A hole punched between the two calls would leave the loop standing still.
            end = end if start < end <= size else min(start + 4096, size)
            if start < end:
                found.append((start, end))
        return found

    def attributes(self, fd: int | None = None) -> safe_files.Attributes:
        """With the open file, also the extended ones."""
        extended = []
        if fd is not None:
            try:
                names = filter(safe_files.is_user_attribute, os.listxattr(fd))
                extended = [(name, os.getxattr(fd, name)) for name in names]
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENODATA):
                    raise
        status = self.status
        owner = (status.st_uid, status.st_gid) if os.geteuid() == 0 else None
        return safe_files.Attributes(status.st_mode, owner, status.st_mtime_ns, tuple(extended))

    def copy(self, fd: int, copy: int) -> None:
        """Copy the content, and leave its holes as holes."""
        for offset, data in pieces(fd, self.extents(fd)):
            safe_files.write_at(copy, data, offset)
        os.ftruncate(copy, self.status.st_size)

    def has_content_of(self, other: File) -> bool:
        """Compare two regular files of one size."""
        with self.open() as mine, other.open() as theirs:
            extents = sorted({*self.extents(mine), *other.extents(theirs)})
            return all(data == os.pread(theirs, len(data), offset) for offset, data in pieces(mine, extents))


def pieces(fd: int, extents: list[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
    """Exactly these bytes, with their offsets. What the file has lost meanwhile reads as zeros."""
    for start, end in extents:
        for offset in range(start, end, _CHUNK):
            size = min(_CHUNK, end - offset)
            yield offset, os.pread(fd, size, offset).ljust(size, b"\0")
