"""The open files and sockets that a jailed test shares with pytest.

They are those that conftest files and test modules opened on import, and those that wide fixtures
opened. Every other descriptor is pytest's own, or a plugin's, and stays outside.
"""

import contextlib
import io
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest

_Identity = tuple[int, int]
_KEY = pytest.StashKey["SharedFiles"]()
_CONTROLLING_TERMINAL = 5 << 8
_MOST_NAMES = 100


def shared_files(config: pytest.Config) -> SharedFiles:
    if _KEY not in config.stash:
        config.stash[_KEY] = files = SharedFiles()
        config.add_cleanup(files.temporary.stop)
    return config.stash[_KEY]


def identity(fd: int) -> _Identity | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_now() -> dict[int, _Identity]:
    try:
        numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return {}
    return {fd: found for fd in numbers if (found := identity(fd))}


class EarlyTemporaryFiles:
    """Notes the names that ``tempfile`` hands out before any test runs, for jails to show those files."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._folder = os.environ.get("TMPDIR") or "/tmp"
        self._source = tempfile._get_candidate_names()  # type: ignore[attr-defined]
        tempfile._name_sequence = self  # type: ignore[attr-defined]

    def __iter__(self) -> EarlyTemporaryFiles:
        return self

    def __next__(self) -> str:
        name: str = next(self._source)
        if len(self._names) < _MOST_NAMES:
            self._names.append(name)
            self._folder = tempfile.tempdir or self._folder
        return name

    def stop(self) -> None:
        if tempfile._name_sequence is self:  # type: ignore[attr-defined]
            tempfile._name_sequence = self._source  # type: ignore[attr-defined]

    def paths(self) -> list[str]:
        if not self._names or not os.path.isdir(self._folder):
            return []
        with os.scandir(self._folder) as entries:
            return [
                os.fsdecode(entry.path)
                for entry in entries
                if any(name in os.fsdecode(entry.name) for name in self._names)
            ]


class SharedFiles:
    def __init__(self) -> None:
        self.temporary = EarlyTemporaryFiles()
        self._shared: dict[int, _Identity] = {}
        self._writers: list[Any] | None = None
        self._offsets: dict[int, int] = {}

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Share what is opened in this block, unless it is another way to one of pytest's own files."""
        before = _open_now()
        try:
            yield
        finally:
            own = {found for fd, found in before.items() if self._shared.get(fd) != found}
            for fd, found in _open_now().items():
                if before.get(fd) != found and _may_share(fd, found in own):
                    self._shared[fd] = found
                    self._writers = None

    def descriptors(self) -> dict[int, _Identity]:
        """The shared descriptors that are still open, each with its device and inode."""
        if any(identity(fd) != found for fd, found in self._shared.items()):
            self._shared = {fd: found for fd, found in self._shared.items() if identity(fd) == found}
        return self._shared

    def withdraw(self, own: set[_Identity | None]) -> None:
        """Stop sharing the descriptors that lead to these files."""
        self._shared = {fd: found for fd, found in self._shared.items() if found not in own}

    def flush(self) -> None:
        """Write out Python's buffers, which a fork would double and a jail's end would lose."""
        if not self._shared:
            return
        if self._writers is None:
            self._writers = self._find_writers()
        for reference in self._writers:
            with contextlib.suppress(OSError, ValueError, RuntimeError, ReferenceError):
                reference.flush()

    def note_offsets(self) -> None:
        self._offsets = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in self._shared if _is_read_only_file(fd)}

    def restore_offsets(self) -> None:
        """Undo a jail's reading, whose read-ahead would leave the next test at some arbitrary place."""
        for fd, offset in self._offsets.items():
            if identity(fd) == self._shared.get(fd):
                os.lseek(fd, offset, os.SEEK_SET)
        self._offsets = {}

    def _find_writers(self) -> list[Any]:
        import gc
        import weakref

        wanted = {fd for fd in self._shared if _is_buffered_for_writing(fd)}
        kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
        writers = []
        for candidate in gc.get_objects() if wanted else ():
            if type(candidate) in kinds:
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    if candidate.fileno() in wanted:
                        writers.append(weakref.proxy(candidate))
        return writers


def _may_share(fd: int, same_inode_as_own: bool) -> bool:
    try:
        status = os.fstat(fd)
    except OSError:  # another thread closed it
        return False
    if stat.S_ISDIR(status.st_mode) or status.st_rdev == _CONTROLLING_TERMINAL:
        return False
    # Every epoll and eventfd has the same inode.
    return not same_inode_as_own or os.readlink(f"/proc/self/fd/{fd}").startswith("anon_inode:")


def _access(fd: int) -> int:
    import fcntl

    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


def _is_read_only_file(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode) and _access(fd) == os.O_RDONLY


def _is_buffered_for_writing(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)) and _access(fd) != os.O_RDONLY
