"""Walking what a jail wrote, from outside, by the rules of overlayfs.

The jail may change its files during the walk, so every step is one name below a descriptor.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pytest_jail.errors import JailError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.images import safe_files
from pytest_jail.sandbox.layers.jail_file import File, Vanished

if TYPE_CHECKING:
    from pytest_jail.sandbox.observing import Overlay
    from pytest_jail.sandbox.open_jail import OpenJail

PathTest = Callable[[str], bool]


class Entry(NamedTuple):
    #: Absolute, as the jail sees it.
    path: str
    #: None if it was deleted.
    file: File | None
    #: What was there before.
    old: File | None
    #: The file belongs to one of the spec's layers.
    inherited: bool = False


@contextlib.contextmanager
def trying_to(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JailError(f"cannot {action}: {error}") from None


def examine[T](jail: OpenJail, action: str, job: Callable[[Written], T]) -> T:
    """Do a job on a jail's files. If a mode such as 000 stops it, do it again with their owner's full rights.

    So the job must be able to start over, and return plain data.
    """
    with trying_to(action), contextlib.closing(Written(jail)) as written:
        try:
            return job(written)
        except PermissionError:
            if os.geteuid() == 0:
                raise
        from pytest_jail.sandbox.layers.owner import as_owner

        written.open_all()
        return as_owner(lambda: job(written))


def _refuse(path: str) -> None:
    raise JailError(safe_files.describe_depth(path))


class Written:
    """A jail's overlays. Their lower layers are opened only when they are needed."""

    def __init__(self, jail: OpenJail) -> None:
        self.jail = jail
        #: By target, with "" for the root.
        self.overlays = {overlay.target.rstrip("/"): overlay for overlay in jail.overlays()}
        self._lowers: dict[str, int] = {}

    @functools.cached_property
    def confined(self) -> bool:
        return host.identity().confined

    def lower(self, path: str) -> int:
        if path not in self._lowers:
            self._lowers[path] = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC)
        return self._lowers[path]

    def open_all(self) -> None:
        """Some are reached through /proc, which another user namespace cannot do."""
        for overlay in self.overlays.values():
            for path in overlay.lowers:
                self.lower(path)

    def root_attributes(self) -> safe_files.Attributes:
        if "" not in self.overlays:
            return safe_files.PLAIN_DIRECTORY
        return _itself(self.overlays[""].upper).attributes()

    def close(self) -> None:
        while self._lowers:
            os.close(self._lowers.popitem()[1])

    def walk(
        self,
        *,
        layers: bool = False,
        skip: PathTest | None = None,
        too_deep: Callable[[str], object] = _refuse,
    ) -> Iterator[Entry]:
        """Every file that was written or deleted, and the directories that lead to them, in order of name.

        With ``layers``, what the spec's layers hold counts as written too. A deleted directory stands for
        its contents. One that was replaced or renamed is spelled out as additions and deletions.
        """
        return _Walk(self, self.jail.spec.layers if layers else (), skip, too_deep).everything()

    def portable(self, *, layers: bool) -> Iterator[Entry]:
        """The same without sockets and devices. What one of them replaced stays deleted."""
        for entry in self.walk(layers=layers):
            if not entry.file or entry.file.kind not in (stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK):
                yield entry
            elif entry.old:
                yield Entry(entry.path, None, entry.old)


class _Place(NamedTuple):
    """A directory of the jail, as its descriptors in each layer that has it."""

    path: str
    #: In the layers that are being reported, and in those below them. Both are top first.
    top: list[int]
    base: list[int]
    #: top[0] is in the jail's own layer.
    own: bool = False
    #: Nothing of base shows through.
    opaque: bool = False
    #: top[0] is the overlay itself, not one of its layers.
    merged: bool = False


def _find(directories: Sequence[int], name: str) -> File | None:
    """The topmost file of that name, which may be a whiteout."""
    for directory in directories:
        try:
            return File(directory, name, os.lstat(name, dir_fd=directory))
        except FileNotFoundError:
            continue
    return None


def _visible(file: File | None) -> File | None:
    return None if file is None or (file.kind == stat.S_IFCHR and file.status.st_rdev == 0) else file


def _is_directory(file: File | None) -> bool:
    return file is not None and file.kind == stat.S_IFDIR


def _itself(directory: int) -> File:
    return File(directory, ".", os.fstat(directory))


def _enter(stack: contextlib.ExitStack, directories: list[int], name: str) -> tuple[list[int], bool]:
    """Open a name in each layer, down to one where it is no directory. Say if there was such a one."""
    opened: list[int] = []
    for directory in directories:
        try:
            opened.append(os.open(name, os.O_PATH | safe_files.OPEN_DIRECTORY, dir_fd=directory))
        except FileNotFoundError:
            continue
        except NotADirectoryError:
            return opened, True
        stack.callback(os.close, opened[-1])
    return opened, False


class _Walk:
    def __init__(
        self,
        written: Written,
        layers: tuple[str, ...],
        skip: PathTest | None,
        too_deep: Callable[[str], object],
    ) -> None:
        self._written, self._skip, self._too_deep = written, skip, too_deep
        self._layers = tuple(f"{os.path.realpath(layer)}/" for layer in layers)
        self._touched = {path for path, overlay in written.overlays.items() if self._is_touched(overlay)}
        #: For each directory on the way to a touched overlay, the names that lead on.
        self._ways: dict[str, set[str]] = {}
        for path in self._touched:
            while path:
                path, _, name = path.rpartition("/")
                self._ways.setdefault(path, set()).add(name)

    def _is_reported(self, lower: str) -> bool:
        return f"{lower}/".startswith(self._layers)

    def _is_touched(self, overlay: Overlay) -> bool:
        return any(map(self._is_reported, overlay.lowers)) or bool(safe_files.list_directory(overlay.upper))

    def everything(self) -> Iterator[Entry]:
        return self._overlay("") if "" in self._written.overlays else self._directory(_Place("", [], []))

    def _overlay(self, path: str) -> Iterator[Entry]:
        if path not in self._ways and path not in self._touched:
            return
        overlay = self._written.overlays[path]
        place = _Place(path, [overlay.upper], [], own=True)
        for lower in overlay.lowers:
            (place.top if self._is_reported(lower) else place.base).append(self._written.lower(lower))
        if path:
            yield Entry(path, _itself(overlay.upper), _itself(overlay.upper))
        yield from self._directory(place)

    def _directory(self, place: _Place) -> Iterator[Entry]:
        ways = self._ways.get(place.path, set())
        listed = place.top + place.base if place.opaque else place.top
        for name in sorted(ways.union(*map(safe_files.list_directory, listed))):
            path = f"{place.path}/{name}"
            if self._skip and self._skip(path):
                continue
            if path in self._written.overlays:
                yield from self._overlay(path)
                continue
            if safe_files.too_deep(path):
                self._too_deep(path)
                continue
            found = _find(place.top, name)
            file, old = _visible(found), _visible(_find(place.base, name))
            if name in ways and not _is_directory(file):
                yield from self._way(place, name, old)
            elif file:
                own = place.own and file.directory == place.top[0]
                yield Entry(path, file, old, inherited=not own)
                if file.kind == stat.S_IFDIR:
                    with contextlib.ExitStack() as stack, contextlib.suppress(Vanished):
                        yield from self._directory(self._inside(stack, place, file, own))
            elif old and (found or place.opaque):
                yield Entry(path, None, old)

    def _inside(self, stack: contextlib.ExitStack, place: _Place, file: File, own: bool) -> _Place:
        path = f"{place.path}/{file.name}"
        base, _ = _enter(stack, place.base, file.name)
        top, replaced = _enter(stack, place.top, file.name)
        if not top:
            raise Vanished
        if place.merged:
            is_mount_point = os.fstat(top[0]).st_dev != os.fstat(place.top[0]).st_dev
            return _Place(path, [] if is_mount_point else top, base, not is_mount_point, True, True)
        markers = self._markers(top[0]) if own else {}
        if "redirect" in markers:
            return _Place(path, [self._through_overlay(stack, path)], base, True, True, True)
        if markers.get("opaque") == b"y":
            return _Place(path, top[:1], base, True, True)
        return _Place(path, top, base, own, place.opaque or replaced)

    def _markers(self, directory: int) -> dict[str, bytes]:
        prefix = "user.overlay." if self._written.confined else "trusted.overlay."
        found = {}
        with _itself(directory).open() as fd:
            # Only a mount in the first user namespace follows redirects.
            for name in ("opaque",) if self._written.confined else ("opaque", "redirect"):
                try:
                    found[name] = os.getxattr(fd, prefix + name)
                except OSError as error:
                    if error.errno not in (errno.ENODATA, errno.ENOTSUP):
                        raise
        return found

    def _through_overlay(self, stack: contextlib.ExitStack, path: str) -> int:
        """A renamed directory, as the jail sees it.

        In the jail's layer it only points to its old place. Looking there in the lower layers would find
        what mounts hide from the jail.
        """
        opened = [self._written.jail.root()]
        for name in path[1:].split("/"):
            opened, _ = _enter(stack, opened, name)
        if not opened:
            raise Vanished
        return opened[0]

    def _way(self, place: _Place, name: str, old: File | None) -> Iterator[Entry]:
        """A directory that the jail did not write, with an overlay somewhere below it."""
        path = f"{place.path}/{name}"
        # Inside a read-only mount no layer has this directory, so use the mode and owner from the overlay
        # below.
        target = next(it for it in sorted(self._touched) if it.startswith(f"{path}/"))
        directory = old if _is_directory(old) else _itself(self._written.overlays[target].upper)
        yield Entry(path, directory, directory)
        with contextlib.ExitStack() as stack:
            yield from self._directory(_Place(path, [], _enter(stack, place.base, name)[0]))
