"""Copying out the files that a plugin wrote in a jail: snapshots, recordings and reports.

Nothing in the jail says where they may go. They are regular files in folders that the run's options name, or
that are plainly for snapshots, and never anything that pytest would run.
"""

import contextlib
import fnmatch
import os
import re
import stat
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import pytest

from pytest_jail.atomic import replacing
from pytest_jail.errors import JailError
from pytest_jail.plugin.compat import known
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.layers.changes import compare
from pytest_jail.sandbox.layers.jail_file import File, Vanished
from pytest_jail.sandbox.layers.written import Written, examine
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.text import format_size

#: What one run may copy where the user has asked for it, and where a plugin writes by default.
MOST_ASKED, MOST_UNASKED = 4 << 30, 64 << 20
_BLOCK = 4096
_FOR_SNAPSHOTS = re.compile(r"[^.]*(snapshot|cassette|golden|expected|baseline|regtest)[^.]*", re.IGNORECASE)
RUNNABLE = re.compile(
    r".*\.(py[cdiw]?|pth|so|egg-link)|(pytest|tox)\.(ini|toml)|setup\.cfg|pyproject\.toml|\..*"
)


class _Place(NamedTuple):
    #: The folder below which it lies, and whether a path there belongs to it.
    top: str
    holds: Callable[[str], bool]
    may_replace: bool
    is_asked: bool


class PluginFiles:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._project = os.path.realpath(config.rootpath)
        self._rows = [
            (row.files, known.given(config, row.files.updates)) for row in known.loaded(config) if row.files
        ]
        here = config.invocation_params.dir
        options = (it for files, _ in self._rows for it in known.given(config, files.folders))
        #: The folders that options name. A jail must have them, wherever they are.
        self.folders = sorted({os.path.realpath(here / config.getoption(it)) for it in options})
        self._room = {True: MOST_ASKED, False: MOST_UNASKED}
        self._jail: OpenJail | None = None
        #: What has been copied from the latest jail, with the version of each file.
        self._copied: dict[str, object] = {}

    def copied_from(self, jail: OpenJail) -> Collection[str]:
        return self._copied if jail is self._jail else ()

    def update_flag(self, item: pytest.Item) -> str | None:
        """The option by which the user has asked for this test's snapshots to be replaced, if any."""
        return next((updates[0] for files, updates in self._rows if updates and _uses(item, files)), None)

    def _places(self, item: pytest.Item | None) -> list[_Place]:
        places = [
            _Place(it, _is_in_sight(it), True, True) for it in self.folders if not within(self._project, it)
        ]
        for files, updates in self._rows:
            if files.database and (item is None or _uses(item, files)):
                places.append(_Place(self._project, _lies_below(files.database), True, False))
            elif item is not None and (updates or files.creates) and _uses(item, files):
                places.append(_Place(self._project, self._snapshots_of(item), bool(updates), bool(updates)))
        return places

    def _snapshots_of(self, item: Any) -> Callable[[str], bool]:
        test_file = os.path.realpath(item.path)
        # pytest-golden makes each of its files a parameter.
        parameter = getattr(getattr(item, "callspec", None), "params", {}).get("golden")
        golden = os.path.realpath(parameter[0]) if isinstance(parameter, tuple) else None

        def holds(path: str) -> bool:
            *folders, name = os.path.relpath(path, self._project).split("/")
            if not _is_in_sight(self._project)(path):
                return False
            is_named_so = any(map(_FOR_SNAPSHOTS.fullmatch, [*folders, name] if "." not in name else folders))
            return is_named_so or path == golden or within(path, os.path.splitext(test_file)[0])

        return holds

    def copy_out(self, jail: OpenJail, item: pytest.Item | None) -> None:
        """Without an ``item``, only what belongs to no one test. Raises JailError."""
        if jail is not self._jail:
            self._jail, self._copied = jail, {}
        if not (places := self._places(item)):
            return

        def skip(path: str) -> bool:
            return path.endswith("/__pycache__") or not any(
                within(path, it.top) or within(it.top, path) for it in places
            )

        def job(written: Written) -> tuple[dict[str, object], dict[bool, int]]:
            for change, old, new in compare(written, None, skip):
                path = change.path
                place = next((it for it in places if within(path, it.top) and it.holds(path)), None)
                version = new and (new.inode, new.status.st_size, new.status.st_ctime_ns)
                is_new = self._copied.get(path, False) != version
                if place and is_new and (place.may_replace or old is None or path in self._copied):
                    with contextlib.suppress(Vanished):
                        if self._apply(path, new, place):
                            self._copied[path] = version
            return self._copied, self._room

        self._copied, self._room = examine(jail, "copy a plugin's files out of the jail", job)

    def _apply(self, path: str, new: File | None, place: _Place) -> bool:
        """Make the host's ``path`` like the jail's. A link of the host's, or any program, is left alone."""
        if os.path.realpath(path) != path or RUNNABLE.fullmatch(os.path.basename(path)):
            return False
        if new is None:
            return self._jail is not None and _remove(path, self._jail)
        if new.kind == stat.S_IFDIR and not os.path.lexists(path):
            self._spend(0, place)
            os.makedirs(path, exist_ok=True)
        if new.kind != stat.S_IFREG or os.path.isdir(path):
            return False
        self._spend(new.status.st_size, place)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with contextlib.suppress(_IsDoctest), replacing(path) as partial, new.open() as source:
            with open(partial, "xb+") as copy:
                new.copy(source, copy.fileno())
                if self._is_collected(path) and b">>>" in os.pread(copy.fileno(), new.status.st_size, 0):
                    raise _IsDoctest
            return True
        return False

    def _is_collected(self, path: str) -> bool:
        patterns = self._config.getoption("doctestglob", None) or ["test*.txt"]
        return any(fnmatch.fnmatch(os.path.basename(path), it) for it in patterns)

    def _spend(self, size: int, place: _Place) -> None:
        self._room[place.is_asked] -= size + _BLOCK
        if self._room[place.is_asked] < 0:
            most = format_size(MOST_ASKED if place.is_asked else MOST_UNASKED)
            raise JailError(f"plugins' files in this run come to more than {most}. Fix: run with --jail-off.")


class _IsDoctest(Exception):
    """The next run would collect the file, and run what it holds."""


def _uses(item: pytest.Item, files: known.Files) -> bool:
    fixtures = getattr(item, "fixturenames", ())
    return any(item.get_closest_marker(it[1:]) if it[0] == "@" else it in fixtures for it in files.used_by)


def _is_in_sight(top: str) -> Callable[[str], bool]:
    """Not in a hidden folder, such as .git."""
    return lambda path: "/." not in path.removeprefix(top)


def _lies_below(folder: str) -> Callable[[str], bool]:
    return lambda path: f"/{folder}/" in f"{path}/"


def _remove(path: str, jail: OpenJail) -> bool:
    """What another xdist worker has just written stays."""
    if os.path.islink(path) or RUNNABLE.fullmatch(os.path.basename(path)):
        return False
    if os.path.isdir(path):
        if [_remove(os.path.join(path, name), jail) for name in os.listdir(path)].count(False) == 0:
            os.rmdir(path)
    elif not jail.predates(path):
        os.unlink(path)
    return not os.path.lexists(path)
