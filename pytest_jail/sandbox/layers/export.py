"""Carrying a jail's files out: as an OCI layer, or as plain files to look at.

Neither holds a device, a socket or a set-id program.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_jail.atomic import replacing
from pytest_jail.errors import JailError
from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.images import safe_files
from pytest_jail.sandbox.layers.changes import Mark, compare
from pytest_jail.sandbox.layers.jail_file import File, Vanished
from pytest_jail.sandbox.layers.written import PathTest, Written, examine

if TYPE_CHECKING:
    from pytest_jail.sandbox.open_jail import OpenJail


def export_layer(jail: OpenJail, path: str | os.PathLike[str]) -> None:
    """Write all that differs from the root filesystem, the spec's layers included, as a tar layer.

    It is compressed if its name ends in .gz, .tgz, .xz, .zst or .bz2. It appears whole or not at all.
    """
    from pytest_jail.sandbox.images.archive import compressed
    from pytest_jail.sandbox.layers.writer import LayerWriter

    jail.require_namespaces("exporting a layer")
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise JailError(f"cannot export to {os.fspath(path)}: it is not a regular file")
    if not os.access(f"{(folder := os.path.dirname(target))}/", os.W_OK):
        raise JailError(f"cannot export to {os.fspath(path)}: {folder} is missing or not writable")

    def job(written: Written) -> None:
        with open(partial, "wb") as file:
            with compressed(file, os.fspath(path)) as stream:
                writer = LayerWriter(stream)
                for entry in written.portable(layers=True):
                    with contextlib.suppress(Vanished):
                        writer.add(entry.path, entry.file)
                writer.finish()
            file.flush()
            os.fsync(file.fileno())

    with replacing(target) as partial:
        examine(jail, f"export to {os.fspath(path)}", job)


class Copier:
    """Copies regular files to below a directory. Names that shared a file go on sharing it."""

    def __init__(self, directory: int) -> None:
        self._directory = directory
        self._copies: dict[tuple[int, int], str] = {}

    def link(self, name: str, source: int, path: str) -> bool:
        """Make ``path`` another name of a file, unless that has as many as the filesystem allows."""
        try:
            os.link(name, path, src_dir_fd=source, dst_dir_fd=self._directory, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.EMLINK:
                raise
            return False
        return True

    def copy(self, file: File, path: str, mode: int, finish: Callable[[int, int], object]) -> None:
        """``finish`` gets the original and the copy, both open."""
        if file.inode in self._copies and self.link(self._copies[file.inode], self._directory, path):
            return
        with file.open() as source:
            copy = os.open(path, safe_files.CREATE_FILE, mode, dir_fd=self._directory)
            try:
                file.copy(source, copy)
                finish(source, copy)
            finally:
                os.close(copy)
        if file.status.st_nlink > 1:
            self._copies[file.inode] = path


def copy_changes(
    jail: OpenJail, directory: str | os.PathLike[str], since: Mark | None = None, skip: PathTest | None = None
) -> list[str]:
    """Copy what the jail added or modified to the same paths below a new or empty directory.

    Only directories and the caller's own readable files are made, since people and artifact uploaders will
    open them: a symlink becomes a line of text. Returns the paths that were left out.
    """
    folder = os.fspath(directory)
    if os.path.lexists(folder) and not (os.path.isdir(folder) and not os.listdir(folder)):
        raise JailError(f"cannot copy the jail's files to {folder}: it exists and is not an empty directory")

    def job(written: Written) -> list[str]:
        omitted: list[str] = []
        with contextlib.ExitStack() as stack:
            helper = None
            for change, _, file in compare(written, since, skip, omitted.append):
                if file is not None:
                    helper = helper or _Helper(folder, stack)
                    if not helper.keep(change.path[1:], file):
                        omitted.append(change.path)
        return omitted

    return examine(jail, f"copy the jail's files to {folder}", job)


class _Helper:
    def __init__(self, folder: str, stack: contextlib.ExitStack) -> None:
        os.makedirs(folder, exist_ok=True)
        self._fd = os.open(os.path.realpath(folder), safe_files.OPEN_DIRECTORY)
        stack.callback(os.close, self._fd)
        for name in os.listdir(self._fd):  # from a first attempt
            path = os.path.join(folder, name)
            (remove_directory if os.path.isdir(path) else os.unlink)(path)
        self._made: set[str] = set()
        self._copier = Copier(self._fd)

    def keep(self, path: str, file: File) -> bool:
        if file.kind not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
            return False
        directory = path if file.kind == stat.S_IFDIR else path.rpartition("/")[0]
        safe_files.make_directories(self._fd, directory, self._made, 0o777)
        times = (file.status.st_mtime_ns,) * 2
        try:
            if file.kind == stat.S_IFREG:
                mode = 0o777 if file.status.st_mode & 0o100 else 0o666
                self._copier.copy(file, path, mode, lambda _, copy: os.utime(copy, ns=times))
            elif file.kind == stat.S_IFLNK:
                line = f"symbolic link to {file.target()!r}\n"
                with open(os.open(path, safe_files.CREATE_FILE, 0o666, dir_fd=self._fd), "wb") as note:
                    note.write(line.encode())
        except Vanished:
            return False
        except OSError as error:
            if error.errno != errno.EFBIG:  # a hole that is longer than this filesystem allows
                raise
            os.unlink(path, dir_fd=self._fd)
            return False
        return True
