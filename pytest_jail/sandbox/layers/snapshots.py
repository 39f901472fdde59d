"""Snapshots: a jail's files, frozen as directories that any number of jails lay below their own layer.

Each step adds a directory of files and, below it, one of whiteouts if anything was deleted. They are apart
because whiteouts cannot be made on overlayfs, which is what /tmp is in most containers. A directory that was
replaced is a whiteout in the one and a directory in the other, so no extended attribute is needed.

The directories last as long as their Snapshot. The stored form of a snapshot is an exported layer.
"""

from __future__ import annotations

import contextlib
import os
import stat
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.images import safe_files
from pytest_jail.sandbox.layers.export import Copier
from pytest_jail.sandbox.layers.jail_file import File, Vanished
from pytest_jail.sandbox.layers.written import Entry, Written, examine, trying_to
from pytest_jail.sandbox.runtime import scratch_directory

if TYPE_CHECKING:
    from pytest_jail.sandbox.open_jail import OpenJail

#: Each layer slows lookups and lengthens the mount options, so at this many a snapshot merges them.
MOST_LAYERS = 8

#: For each path, enough of its status to tell that it was not touched; None if it was deleted.
_Listing = dict[str, tuple[int, ...] | None]


class _Layer:
    """Owns one directory."""

    def __init__(self, in_memory: bool = False) -> None:
        self.path = f"{scratch_directory(in_memory=in_memory)}/layer-{os.urandom(6).hex()}"
        os.mkdir(self.path)
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())
        self.remove.atexit = False  # the scratch directory goes as a whole


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        remove_directory(path)


class Snapshot:
    """Keep a reference to it for as long as a jail uses its ``layers``."""

    def __init__(
        self, layers: tuple[_Layer, ...], jail: OpenJail | None = None, listing: _Listing | None = None
    ):
        self._layers = layers
        self._jail = jail
        self._listing = listing or {}

    @property
    def layers(self) -> tuple[str, ...]:
        """For ``Spec.layers``."""
        return tuple(layer.path for layer in self._layers)


def take_snapshot(jail: OpenJail, base: Snapshot | None = None, previous: Snapshot | None = None) -> Snapshot:
    """Freeze a jail that was opened on ``base``.

    Files that are unchanged since its ``previous`` snapshot are shared with that, and if all are, that
    snapshot is returned itself.
    """
    jail.require_namespaces("a snapshot")
    below = base._layers if base else ()
    if tuple(jail.spec.layers) != (base.layers if base else ()):
        raise ValueError("the jail was not opened on this snapshot's layers")
    if previous and previous._jail is not jail:
        previous = None
    merge = len(below) >= MOST_LAYERS

    kept: set[str] = set()
    if previous:
        kept, unchanged = examine(jail, "compare the jail's files", lambda it: _compare(it, merge, previous))
        if unchanged:
            return previous

    with _new_layer() as files:
        last = previous.layers[-1] if previous else files.path

        def job(written: Written) -> _Listing:
            remove_directory(files.path)  # of a first attempt
            os.mkdir(files.path)
            with _opened(files.path) as fd, _opened(last) as earlier:
                listing = _Freezer(fd, earlier, kept).freeze(written.portable(layers=merge))
                # This becomes the mode and owner of a branch's root.
                top = written.root_attributes()
                top._replace(mode=top.mode | 0o700).apply(fd)
                return listing

        listing = examine(jail, "take a snapshot", job)
        if base and not listing:
            return base
        hidden = [path[1:] for path, status in listing.items() if status is None]
        return Snapshot((*(() if merge else below), *_whiteouts(hidden), files), jail, listing)


def load_layer(path: str | os.PathLike[str], base: Snapshot | None = None) -> Snapshot:
    """Unpack an exported layer, or any OCI layer, to lie over ``base`` or else over the root filesystem."""
    from pytest_jail.sandbox.images.unpack import unpack_changes

    with _new_layer() as files:
        hidden = unpack_changes(os.fspath(path), files.path)
        return Snapshot((*(base._layers if base else ()), *_whiteouts(hidden), files))


@contextlib.contextmanager
def _new_layer() -> Iterator[_Layer]:
    with trying_to("make a directory for a snapshot"):
        layer = _Layer()
    try:
        yield layer
    except BaseException:
        layer.remove()  # now, since the traceback keeps it alive
        raise


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = os.open(path, safe_files.OPEN_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


def _summary(entry: Entry) -> tuple[int, ...] | None:
    if entry.file is None:
        return None
    status = entry.file.status
    # Sharing an inherited file with another snapshot changes its ctime, and nothing else can.
    changed = 0 if entry.inherited else status.st_ctime_ns
    owner = status.st_uid, status.st_gid
    return status.st_mode, *owner, status.st_ino, status.st_size, status.st_mtime_ns, changed


def _compare(written: Written, merge: bool, previous: Snapshot) -> tuple[set[str], bool]:
    """The paths that are as ``previous`` has them, and whether that is all of both."""
    kept, total = set(), 0
    equal: dict[tuple[int, int], bool] = {}
    with _opened(previous.layers[-1]) as frozen:
        for entry in written.portable(layers=merge):
            total += 1
            path, file = entry.path, entry.file
            if previous._listing.get(path, ()) != _summary(entry):
                continue
            # Times miss a write through a shared mapping, or one within the same tick of the clock.
            if file and file.kind == stat.S_IFREG and not entry.inherited:
                if file.inode not in equal:
                    copy = File(frozen, path[1:], file.status)
                    with contextlib.suppress(Vanished):
                        equal[file.inode] = file.has_content_of(copy)
                if not equal.get(file.inode):
                    continue
            kept.add(path)
    return kept, len(kept) == total == len(previous._listing)


class _Freezer:
    """Fills a new directory. Parents come first and no path comes twice, so none leads through a symlink."""

    def __init__(self, directory: int, previous: int, kept: set[str]) -> None:
        self._fd = directory
        self._previous = previous
        self._kept = kept
        self._copier = Copier(directory)
        self._directories: list[tuple[str, safe_files.Attributes]] = []

    def freeze(self, entries: Iterator[Entry]) -> _Listing:
        listing: _Listing = {}
        for entry in entries:
            with contextlib.suppress(Vanished):
                if entry.file:
                    self._add(entry.path[1:], entry.file, entry)
                listing[entry.path] = _summary(entry)
        for path, attributes in reversed(self._directories):
            safe_files.finish_directory(self._fd, path, attributes)
        return listing

    def _add(self, path: str, file: File, entry: Entry) -> None:
        if file.kind == stat.S_IFDIR:
            attributes = file.attributes()
            with contextlib.suppress(Vanished), file.open() as fd:
                attributes = file.attributes(fd)
            os.mkdir(path, 0o700, dir_fd=self._fd)
            self._directories.append((path, attributes))
        elif file.kind == stat.S_IFREG:
            if entry.inherited and self._copier.link(file.name, file.directory, path):
                return
            if entry.path in self._kept and self._copier.link(path, self._previous, path):
                return
            self._copier.copy(file, path, 0o600, lambda source, copy: file.attributes(source).apply(copy))
        elif file.kind == stat.S_IFLNK:
            os.symlink(file.target(), path, dir_fd=self._fd)
            file.attributes().apply_by_name(path, self._fd)
        else:
            os.mkfifo(path, 0o600, dir_fd=self._fd)
            file.attributes().apply_by_name(path, self._fd)


def _whiteouts(paths: list[str]) -> tuple[_Layer, ...]:
    """A layer that hides these paths, none of which lies inside another."""
    if not paths:
        return ()

    def fill(layer: _Layer) -> tuple[_Layer]:
        made: set[str] = set()
        with _opened(layer.path) as fd:
            for path in paths:
                safe_files.make_directories(fd, path.rpartition("/")[0], made, 0o755)
                os.mknod(path, stat.S_IFCHR, 0, dir_fd=fd)
        return (layer,)

    with trying_to("record deleted files"):
        try:
            return fill(_Layer())
        except PermissionError:
            return fill(_Layer(in_memory=True))
