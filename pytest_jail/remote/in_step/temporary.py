"""Temporary files that a test names to an untrusted module, copied in before each call and out after it.

They are not mounted: a link or FIFO that the module left there would catch the test that opens it.
"""

import contextlib
import os
import stat
import time
from collections.abc import Collection, Iterator
from typing import Any

from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.submission_files import MAX_BYTES, MAX_FILES

__tracebackhide__ = True
#: A regular file's content, True for a directory, False for nothing, and None for anything else.
State = bytes | bool | None
#: In the order in which they can be carried out.
Changes = tuple[tuple[str, State], ...]

MAX_DEPTH = 32
#: Python could import these by accident, from the working directory or a folder on ``sys.path``.
_CODE = (".py", ".pyc", ".pyo", ".pyw", ".pth", ".so")
#: A file that changed this lately could change again without its times showing it.
_SETTLING_NS = 50_000_000
#: How far into a call's arguments paths are looked for.
_MOST_LEVELS, _MOST_ITEMS = 4, 1000
_TOO_MUCH = f"more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} temporary files cannot cross"
#: A test may patch the built-in.
_open = open


def _is_below(path: str, folders: Collection[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False


class Copies:
    """One side's files, and their state when the two sides last agreed."""

    def __init__(self) -> None:
        self.agreed: dict[str, State] = {}
        self._settled: dict[str, tuple[object, bytes]] = {}

    def state(self, path: str) -> State:
        try:
            status = os.lstat(path)
        except FileNotFoundError, NotADirectoryError:
            return False
        if not stat.S_ISREG(status.st_mode):
            return stat.S_ISDIR(status.st_mode) or None
        stamp = status.st_ino, status.st_size, status.st_ctime_ns
        known, content = self._settled.get(path, (None, b""))
        if known != stamp:
            is_settled = time.time_ns() - status.st_ctime_ns > _SETTLING_NS
            with _open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
            self._settled[path] = stamp if is_settled else None, content
        return content

    def changes(self, tops: Collection[str]) -> Changes:
        """What is new at and below these paths. It counts as agreed from now on."""
        found: dict[str, State] = {}
        pending, size = [*tops], 0
        while pending:
            if (path := pending.pop()) not in found and (state := self.state(path)) not in (False, None):
                found[path] = state
                size += _size(state)
                if size > MAX_BYTES or len(found) > MAX_FILES:
                    raise CannotCross(_TOO_MUCH)
                pending += [f"{path}/{name}" for name in os.listdir(path)] if state is True else ()
        gone = [it for it in self.agreed if it not in found and (it in tops or _is_below(it, tops))]
        changed = sorted(it for it in found if self.agreed.get(it) != found[it])
        for path in gone:
            del self.agreed[path]
        self.agreed.update(found)
        return (*((it, False) for it in sorted(gone, reverse=True)), *((it, found[it]) for it in changed))

    def apply(self, path: str, state: State) -> None:
        before = self.state(path)
        if before is not False and (state is False or type(before) is not type(state)):
            (os.rmdir if before is True else os.unlink)(path)
        if isinstance(state, bytes):
            with _open(path, "wb") as file:
                file.write(state)
        elif state:
            os.makedirs(path, exist_ok=True)
        if state is False:
            self.agreed.pop(path, None)
        else:
            self.agreed[path] = state


class TemporaryInside:
    def __init__(self) -> None:
        self._copies = Copies()
        self._folders: set[str] = set()
        self._home: str | None = None

    def take(self, tops: tuple[str, ...], cwd: str | None, changes: Changes) -> None:
        self._folders = set(map(os.path.dirname, tops))
        for folder in self._folders:
            os.makedirs(folder, exist_ok=True)
        for path, state in changes:
            with contextlib.suppress(OSError):  # the module has put something in the way
                self._copies.apply(path, state)
        if cwd or self._home:
            home = self._home or os.getcwd()
            os.chdir(cwd or home)
            self._home = cwd and home

    def give(self) -> Changes:
        return self._copies.changes(self._folders)


class TemporaryFiles:
    """Outside. Only what lies below one of ``roots`` is ever copied."""

    def __init__(self, *roots: str) -> None:
        self.roots = {*roots}
        self._copies = Copies()
        #: The paths that the test has named, and its working directory if that is one of them.
        self._tops: frozenset[str] = frozenset()
        self._cwd: str | None = None

    def save(self) -> object:
        return dict(self._copies.agreed), self._tops, self._cwd

    def restore(self, saved: Any) -> None:
        agreed, self._tops, self._cwd = saved
        self._copies = Copies()
        self._copies.agreed.update(agreed)

    def before(self, session: Peer, values: tuple[object, ...]) -> None:
        cwd = next(self._named(_working_directory(), 0), None)
        tops = self._tops.union(self._named(values, _MOST_LEVELS), [cwd] if cwd else ())
        changes = self._copies.changes(tops) if tops else ()
        if changes or (tops, cwd) != (self._tops, self._cwd):
            self._tops, self._cwd = tops, cwd
            session.exchange("take_files", tuple(sorted(tops)), cwd, changes)

    def _named(self, value: Any, levels: int) -> Iterator[str]:
        if type(value) in (list, tuple, dict, set) and levels and len(value) <= _MOST_ITEMS:
            for item in [*value, *value.values()] if type(value) is dict else value:
                yield from self._named(item, levels - 1)
        elif type(value) is str or hasattr(type(value), "__fspath__"):
            text = os.fsdecode(value)
            if len(text) < 1000 and text.startswith(tuple(self.roots)) and text.isprintable():
                path = os.path.normpath(text)
                if _is_below(path, self.roots) and os.path.realpath(path) == path:
                    yield path

    def after(self, session: Peer) -> None:
        if not self._tops:
            return
        changes = session.exchange("give_files")
        folders, agreed = set(map(os.path.dirname, self._tops)), self._copies.agreed
        size = sum(map(_size, agreed.values()))
        try:
            for path, state in _checked(changes):
                size += _size(state) - _size(agreed.get(path))
                if size > MAX_BYTES or len(agreed) > MAX_FILES:
                    raise ValueError(_TOO_MUCH)
                # Take back a change only to a file whose present content the module was given.
                is_current = self._may_write(path, folders) and self._copies.state(path) == agreed.get(
                    path, False
                )
                if is_current and (state is not False or not os.path.isdir(path) or not os.listdir(path)):
                    self._copies.apply(path, state)
        except (ValueError, OSError) as error:
            session.fail(Misbehaved(f"the untrusted module's temporary files were refused: {error}"))

    def _may_write(self, path: str, folders: Collection[str]) -> bool:
        parent = os.path.dirname(path)
        if not _is_below(path, folders) or path.endswith(_CODE):
            return False
        if path.count("/") > MAX_DEPTH:
            raise ValueError(f"they lie more than {MAX_DEPTH} folders deep")
        return os.path.isdir(parent) and os.path.realpath(parent) == parent


def _checked(changes: Any) -> Changes:
    if type(changes) is not tuple or len(changes) > 2 * MAX_FILES:
        raise ValueError("they are no list of files")
    for change in changes:
        path, state = change if type(change) is tuple else ()
        if type(path) is not str or type(state) not in (bytes, bool) or os.path.abspath(path) != path:
            raise ValueError("one is no file")
    return changes


def _size(state: State) -> int:
    return len(state) if isinstance(state, bytes) else 0


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""
