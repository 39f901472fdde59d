"""Carrying out of a shared jail the files that its live fixtures write, such as a database or an archive.

The paths are those that the fixture opened when it was tried outside, so the jail chooses none of them.
A file is replaced whole, after the fixture has closed it, and so a kill leaves the host's copy intact.
"""

import contextlib
import os
import shutil
import stat
import warnings
from collections.abc import Callable, Iterable

import pytest

from pytest_jail.atomic import replacing
from pytest_jail.plugin.compat.written_files import RUNNABLE
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.images import file_version
from pytest_jail.sandbox.layers.changes import compare
from pytest_jail.sandbox.layers.jail_file import File, Vanished
from pytest_jail.sandbox.layers.written import Written, examine
from pytest_jail.sandbox.open_jail import OpenJail

#: SQLite needs these to make sense of a database that was not closed.
_COMPANIONS = ("", "-wal", "-journal")
_CHUNK = 1 << 20


def _version(path: str) -> str | None:
    return file_version(os.lstat(path)) if os.path.lexists(path) else None


class HeldFiles:
    def __init__(self) -> None:
        #: Each file as the host had it when the jail came to need it, and each log's size then.
        self._files: dict[str, str | None] = {}
        self._logs: dict[str, int] = {}

    def add(self, files: Iterable[str], logs: Iterable[str]) -> set[str]:
        """Returns all the paths that will be carried out, or need not be."""
        for path in (it + suffix for it in files for suffix in _COMPANIONS):
            if path not in self._files and not RUNNABLE.fullmatch(os.path.basename(path).lstrip(".")):
                self._files[path] = _version(path)
        for path in logs:
            if (
                path not in self._logs
                and os.path.isfile(path)
                and not RUNNABLE.fullmatch(os.path.basename(path))
            ):
                self._logs[path] = os.path.getsize(path)
        return {*self._files, *self._logs, *(f"{it}-shm" for it in files)}

    def carry_out(self, jail: OpenJail, is_wanted: Callable[[str], object]) -> None:
        """The logs, and those of the other files that are wanted. Raises JailError."""
        paths = {*self._logs, *filter(is_wanted, self._files)}

        def job(written: Written) -> list[str]:
            kept = []
            for change, old, new in compare(
                written, None, lambda it: not any(within(path, it) for path in paths)
            ):
                path = change.path
                if path in paths and os.path.realpath(path) == path and (not new or new.kind == stat.S_IFREG):
                    with contextlib.suppress(Vanished):
                        if path in self._logs and new:
                            _append(path, new, self._logs[path] if old else 0)
                        elif path in self._files and not self._replace(path, new, was_shown=old is not None):
                            kept.append(path)
            return kept

        for path in examine(jail, "copy a fixture's files out of the jail", job) if paths else ():
            text = f"{path} was changed both in a fixture's jail and outside. The jail's changes are lost."
            warnings.warn(pytest.PytestWarning(text), stacklevel=1)

    def _replace(self, path: str, new: File | None, *, was_shown: bool) -> bool:
        version = _version(path)
        if version != self._files[path] or (version and not was_shown):
            return False
        if new is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        elif os.path.isdir(os.path.dirname(path)):
            with replacing(path) as partial, new.open() as source, open(partial, "xb") as copy:
                new.copy(source, copy.fileno())
                if version:
                    shutil.copymode(path, partial)
        return True


def _append(path: str, new: File, start: int) -> None:
    """Others may have appended to the host's file before the jail made its copy, so pass over those lines."""
    with new.open() as source, open(path, "ab+") as log:
        log.seek(start)
        while (line := log.readline(_CHUNK)) and os.pread(source, len(line), start) == line:
            start += len(line)
        for first, end in new.extents(source):
            for at in range(max(first, start), end, _CHUNK):
                log.write(os.pread(source, min(_CHUNK, end - at), at))
