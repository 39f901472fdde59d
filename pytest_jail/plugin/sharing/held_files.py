"""Carrying out of a shared jail the files that its live fixtures write, such as a database or an archive.

The paths are those that the fixture opened when it was tried outside, so the jail chooses none of them.
A file is replaced whole. Where that cannot give what plain pytest would, the functions here return errors.
"""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Mapping

from pytest_jail.atomic import replacing
from pytest_jail.plugin.compat.written_files import RUNNABLE
from pytest_jail.plugin.sharing.reach import Reach
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.images import file_version
from pytest_jail.sandbox.layers.changes import compare
from pytest_jail.sandbox.layers.jail_file import File, Vanished
from pytest_jail.sandbox.layers.written import Written, examine
from pytest_jail.sandbox.open_jail import OpenJail

#: SQLite needs these to make sense of a database that was not closed.
_COMPANIONS = ("", "-wal", "-journal")
_CHUNK = 1 << 20
_CLASH = (
    "{} was changed both in a fixture's jail and outside it, as by another worker. The jail's version is "
    "in {}. Fix: use -n0, or put the worker_id fixture's value into the file's name."
)
_EMPTIED = (
    "The fixture {} was set up again, which empties {}. What earlier tests wrote is in {}. Fix: use --jail "
    "--jail-scope=auto and the same settings for all its tests, or open the file for appending."
)
_KILLED = (
    "{} lacks what earlier tests wrote, because the jail that held it open was killed. "
    "Fix: open and close it in each test, in a folder that --jail-mounts=FOLDER:rw shows."
)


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

    def carry_out(self, jail: OpenJail, wanted: Iterable[str], reach: Reach) -> list[str]:
        """The logs, and those of the other files that are wanted. Raises JailError."""
        files = {it + suffix: it for it in wanted for suffix in _COMPANIONS if it + suffix in self._files}
        paths = {*self._logs, *files}

        def job(written: Written) -> list[str]:
            changes = compare(written, None, lambda it: not any(within(path, it) for path in paths))
            # Plain pytest too lets the last of several writers win, if each has emptied the file.
            is_stale = {it: _version(it) != self._files[it] for it in files if it not in reach.emptied}
            clashes, copies = {files[it] for it in is_stale if is_stale[it]}, dict[str, str]()
            for change, old, new in changes:
                path = change.path
                if path not in paths or os.path.realpath(path) != path or (new and new.kind != stat.S_IFREG):
                    continue
                with contextlib.suppress(Vanished):
                    if path in self._logs and new:
                        _append(path, new, self._logs[path] if old else 0)
                    elif (main := files.get(path)) is None:
                        continue
                    elif main not in clashes and (old or main in reach.emptied or not _version(path)):
                        _replace(path, new)
                    elif new and main in reach.lasting:
                        copies[main] = copies.get(main) or _unused_name(main)
                        _replace(copies[main] + path.removeprefix(main), new)
            return [_CLASH.format(*it) for it in copies.items()]

        return examine(jail, "copy a fixture's files out of the jail", job) if paths else []


def keep_earlier_parts(fixture: str, sources: Mapping[str, str | None]) -> list[str]:
    """For each file that another set-up of the fixture empties, copy the earlier content beside it."""
    return [
        _EMPTIED.format(fixture, path, shutil.copyfile(source, _unused_name(path)))
        for path, source in sorted(sources.items())
        if source and os.path.isfile(source) and os.path.getsize(source)
    ]


def lost_in_a_kill(paths: Iterable[str]) -> list[str]:
    return [_KILLED.format(it) for it in sorted(paths)]


def _unused_name(path: str) -> str:
    return next(name for it in itertools.count(1) if not os.path.lexists(name := f"{path}.part{it}"))


def _replace(path: str, new: File | None) -> None:
    if new is None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    elif os.path.isdir(os.path.dirname(path)):
        with replacing(path) as partial, new.open() as source, open(partial, "xb") as copy:
            new.copy(source, copy.fileno())
            if os.path.lexists(path):
                shutil.copymode(path, partial)


def _append(path: str, new: File, start: int) -> None:
    """Others may have appended to the host's file before the jail made its copy, so pass over those lines."""
    with new.open() as source, open(path, "ab+") as log:
        log.seek(start)
        while (line := log.readline(_CHUNK)) and os.pread(source, len(line), start) == line:
            start += len(line)
        for first, end in new.extents(source):
            for at in range(max(first, start), end, _CHUNK):
                log.write(os.pread(source, min(_CHUNK, end - at), at))
