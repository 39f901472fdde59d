"""The files that a wide fixture writes outside, as they were before, so that a set-up can be undone."""

import contextlib
import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable, Container
lazy import sqlite3

from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.runtime import scratch_directory

_LARGEST, _LARGEST_LOG = 1 << 30, 16 << 20


def has_tables(database: str) -> bool:
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(database, timeout=0)) as it:
        return bool(it.execute("select 1 from sqlite_master").fetchone())
    return True


class Backups:
    def __init__(self, is_temporary: Callable[[str], bool]) -> None:
        self._is_temporary = is_temporary
        #: For each file that it wrote and folder that it made, a copy from before, or None if it is new.
        self._copies: dict[str, str | None] = {}
        #: Names that ``tempfile`` chose. They cannot clash, and a library may have kept one for later.
        self.made_up: list[str] = []

    def add(self, path: str, *, appends: bool) -> None:
        if path in self._copies:
            return
        if not os.path.exists(path):
            self._copies[path] = None
        elif os.path.isfile(path) and os.path.getsize(path) <= (_LARGEST_LOG if appends else _LARGEST):
            fd, copy = tempfile.mkstemp(dir=scratch_directory())
            os.close(fd)
            self._copies[path] = shutil.copyfile(path, copy)

    def copy_of(self, path: str) -> str | None:
        return self._copies.get(path)

    def restore(self, others: Container[str]) -> None:
        """Put back the temporary files, and those others."""
        for path, copy in reversed(self._copies.items()):
            with contextlib.suppress(OSError):
                if any(within(path, it) for it in self.made_up):
                    continue
                if not self._is_temporary(path) and path not in others:
                    continue
                if copy:
                    if not (os.path.exists(path) and filecmp.cmp(copy, path, shallow=False)):
                        shutil.copyfile(copy, path)
                elif os.path.isdir(path):
                    shutil.rmtree(path)
                else:
                    os.unlink(path)

    def close(self) -> None:
        for copy in filter(None, self._copies.values()):
            os.unlink(copy)
        self._copies.clear()
