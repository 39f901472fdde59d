"""The descriptors that imports, wide fixtures and unjailed tests have opened, and what a fork gets of each.

Every other descriptor is pytest's own, or a plugin's, and stays outside.
"""

from __future__ import annotations

# Every run of pytest loads this module, and most have no jail.
__lazy_modules__ = [
    "fcntl",
    "pytest_jail.native.requests",
    "pytest_jail.plugin.compat",
    "pytest_jail.plugin.holdings.descriptors",
    "pytest_jail.plugin.holdings.stand_ins",
    "pytest_jail.sandbox.processes.descriptors",
]

import contextlib
import os
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pytest

from pytest_jail import own_jail

if not own_jail.IS_LENT:
    import fcntl

    from pytest_jail.native.requests import is_ours
    from pytest_jail.plugin.compat import pools
    from pytest_jail.plugin.holdings.descriptors import Descriptor, Kind, access_mode, classify, file_objects
    from pytest_jail.plugin.holdings.stand_ins import describe
    from pytest_jail.sandbox.processes.descriptors import Kept, examine

CONFTEST = "a conftest file's import"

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


class ForkPlan(NamedTuple):
    """What becomes of pytest's descriptors and pools in a fork."""

    kept: Any
    replacements: Sequence[Any] = ()
    thread_pools: Sequence[Any] = ()


class SharedFiles:
    def __init__(self) -> None:
        self.temporary = EarlyTemporaryFiles()
        #: The threads that are pytest's or xdist's own, and those that ran after the first conftest files.
        self.own_threads = self.conftest_threads = _thread_ids()
        self._shared: dict[int, _Identity] = {}
        self._owners: dict[int, str] = {}
        self._kinds: dict[int, Descriptor] = {}
        self._writers: dict[int, list[Any]] | None = None
        self._offsets: dict[int, int] = {}
        #: In a jail, the plan of its own fork.
        self.last_plan: ForkPlan | None = None

    @contextlib.contextmanager
    def opening(self, owner: str) -> Iterator[Callable[[], list[int]]]:
        """Note what is opened in this block. Gives a function that lists it so far."""
        before = _open_now()
        own = {found for fd, found in before.items() if self._shared.get(fd) != found}

        def opened() -> list[int]:
            """Without any that is another way to one of pytest's own files."""
            new = [
                (fd, it)
                for fd, it in _open_now().items()
                if before.get(fd) != it and _may_share(fd, it in own) and not is_ours(fd)
            ]
            for fd, found in new:
                if self._shared.get(fd) != found:
                    self._shared[fd], self._owners[fd], self._writers = found, owner, None
                    self._kinds.pop(fd, None)
            return [fd for fd, _ in new]

        try:
            yield opened
        finally:
            opened()
            if owner == CONFTEST:
                self.conftest_threads = _thread_ids()

    def descriptors(self) -> dict[int, _Identity]:
        """The noted descriptors that are still open, each with its device and inode."""
        if any(identity(fd) != found for fd, found in self._shared.items()):
            self._shared = {fd: found for fd, found in self._shared.items() if identity(fd) == found}
        return self._shared

    def sort(self, fds: list[int]) -> dict[int, Descriptor]:
        found = classify([fd for fd in fds if not is_ours(fd)]) if fds else {}
        self._kinds |= found
        return found

    def withdraw(self, own: set[_Identity | None]) -> None:
        """Stop sharing the descriptors that lead to these files."""
        self._shared = {fd: found for fd, found in self._shared.items() if found not in own}

    def plan(self, *, may_drop_pools: bool, gives_sockets: bool = False) -> ForkPlan:
        """``gives_sockets``: the fork is the only one that will ever use them."""
        if unsorted := [fd for fd in self.descriptors() if fd not in self._kinds]:
            self.sort(unsorted)
        kinds = {fd: self._kinds[fd] for fd in self._shared if fd in self._kinds}
        if may_drop_pools and self._writers is None and any(it.is_live for it in kinds.values()):
            pools.drop_idle_connections(with_django=True)
            kinds = {fd: it for fd, it in kinds.items() if fd in self.descriptors()}
        self.flush()
        if not kinds:
            self.last_plan = ForkPlan(Kept(), (), pools.executors())
            return self.last_plan
        as_they_are = {Kind.SHARED, Kind.TEXT, *[Kind.SOCKET] * gives_sockets}
        read_only = {fd for fd, it in kinds.items() if it.kind is Kind.FILE}
        kept = [fd for fd, it in kinds.items() if it.kind in (*as_they_are, Kind.FILE, Kind.NAMELESS)]
        replacements = [
            describe(fd, it, self._owners[fd], (self._writers or {}).get(fd, ()))
            for fd, it in kinds.items()
            if it.kind not in as_they_are
        ]
        self.last_plan = ForkPlan(examine(kept, read_only), replacements, pools.executors())
        return self.last_plan

    def flush(self) -> None:
        """Write out Python's buffers, which a fork would double and a jail's end would lose."""
        if not self._shared:
            return
        if self._writers is None:
            wanted = [fd for fd in self.descriptors() if _is_buffered_for_writing(fd)]
            self._writers = {fd: [*map(weakref.proxy, it)] for fd, it in file_objects(wanted).items()}
        for fd, writers in self._writers.items():
            if fd not in self._kinds or self._kinds[fd].kind in (Kind.SHARED, Kind.TEXT, Kind.NAMELESS):
                for writer in writers:
                    with contextlib.suppress(OSError, ValueError, RuntimeError, ReferenceError):
                        writer.flush()

    def note_offsets(self) -> None:
        self._offsets = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in self._shared if _is_read_only_file(fd)}

    def restore_offsets(self) -> None:
        """Undo a jail's reading, whose read-ahead would leave the next test at some arbitrary place."""
        for fd, offset in self._offsets.items():
            if identity(fd) == self._shared.get(fd):
                os.lseek(fd, offset, os.SEEK_SET)
        self._offsets = {}


def _thread_ids() -> frozenset[int]:
    try:
        return frozenset(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return frozenset()


def _may_share(fd: int, same_inode_as_own: bool) -> bool:
    try:
        status, names_a_path = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH
    except OSError:  # another thread closed it
        return False
    if names_a_path or stat.S_ISDIR(status.st_mode) or status.st_rdev == _CONTROLLING_TERMINAL:
        return False
    # Every epoll and eventfd has the same inode.
    return not same_inode_as_own or os.readlink(f"/proc/self/fd/{fd}").startswith("anon_inode:")


def _is_read_only_file(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode) and access_mode(fd) == os.O_RDONLY


def _is_buffered_for_writing(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)) and access_mode(fd) != os.O_RDONLY
