"""Applying tar archives to a directory, so that nothing can land outside it.

Nobody else writes to the directory, so this module knows every directory and symlink in it.
It follows symlinks itself, with the directory as "/", and gives the kernel only paths without any.
"""

import errno
import os
import stat
import tarfile
from collections.abc import Callable

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.images import safe_files
from pytest_jail.sandbox.images.archive import Archive, Budget
from pytest_jail.sandbox.images.safe_files import PLAIN_DIRECTORY, WHITEOUT_PREFIX, Attributes

_OPAQUE = ".wh..wh..opq"
_MOST_SYMLINKS = 40
_EXTENDED = "SCHILY.xattr."


def _join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def _clean(name: str) -> str:
    path = os.path.normpath(name.lstrip("/"))
    if path == ".." or path.startswith("../"):
        raise ImageError(f"the member {name!r} would land outside the root")
    return "" if path == "." else path


class Tree:
    """A directory to apply archives to. Paths here are relative to it, and "" is its top."""

    def __init__(self, directory: str, budget: Budget) -> None:
        self._budget = budget
        self._as_root = os.geteuid() == 0
        #: Directories get their attributes last, since a read-only one could not be filled.
        self._directories = {"": PLAIN_DIRECTORY}
        self._symlinks: dict[str, str] = {}
        self._devices: set[str] = set()
        #: What the current layer has made, which its own whiteouts do not touch.
        self._fresh: set[str] = set()
        self._fd = os.open(directory, safe_files.OPEN_DIRECTORY)

    def __enter__(self) -> Tree:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)

    def take_stock(self) -> None:
        """Unless the directory starts empty, call this first."""
        pending = [""]
        while pending:
            path = pending.pop()
            status = os.stat(path or ".", dir_fd=self._fd, follow_symlinks=False)
            if stat.S_ISLNK(status.st_mode):
                self._symlinks[path] = os.readlink(path, dir_fd=self._fd)
            elif stat.S_ISDIR(status.st_mode):
                owner = (status.st_uid, status.st_gid) if self._as_root else None
                self._directories[path] = Attributes(status.st_mode, owner, status.st_mtime_ns, ())
                os.chmod(path or ".", 0o700, dir_fd=self._fd)
                pending += (_join(path, it) for it in safe_files.list_directory(self._fd, path or "."))

    def apply(self, archive: Archive, whiteout: Callable[[str, bool], None] | None = None) -> None:
        """Unpack an archive. If it is a layer, ``whiteout`` gets each path and whether it is opaque."""
        self._fresh.clear()
        for member in archive:
            folder, _, name = _clean(member.name).rpartition("/")
            if not name or (whiteout and f"/{WHITEOUT_PREFIX}" in f"/{folder}"):
                continue
            try:
                if not whiteout or not name.startswith(WHITEOUT_PREFIX):
                    self._add(_join(self._resolve(folder, create=True), name), member, archive)
                elif name == _OPAQUE:
                    whiteout(self._resolve(folder, create=True), True)
                elif (name := name.removeprefix(WHITEOUT_PREFIX)) in ("", ".", ".."):
                    raise ImageError(f"the whiteout {member.name!r} names no file")
                else:
                    whiteout(_join(self._resolve(folder, create=False), name), False)
            except (OSError, ValueError, OverflowError) as error:
                cause = getattr(error, "strerror", error)
                raise ImageError(f"cannot create {member.name[:200]!r}: {cause}") from None

    def hide(self, path: str, opaque: bool) -> None:
        """Apply a whiteout: remove what earlier layers have at ``path``, or only inside it."""
        if path.rpartition("/")[0] not in self._directories:
            return
        if not opaque and path not in self._fresh:
            self._remove(path)
        elif path in self._directories:
            for name in safe_files.list_directory(self._fd, path or "."):
                self.hide(_join(path, name), False)

    def finish(self) -> None:
        for path in reversed(self._directories):  # a child always came after its parent
            try:
                safe_files.finish_directory(self._fd, path or ".", self._directories[path])
            except (ValueError, OverflowError) as error:
                raise ImageError(f"cannot create {path!r}: {error}") from None

    def _resolve(self, path: str, create: bool) -> str:
        """The real place of a directory. Unless ``create`` is set, nothing need be there."""
        if path in self._directories and path in self._fresh:
            return path
        real, pending, hops = "", path.split("/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                step = _join(real, name)
                if (target := self._symlinks.get(step)) is not None:
                    if (hops := hops + 1) > _MOST_SYMLINKS:
                        raise ImageError(f"{path!r} leads into a loop of symlinks")
                    self._budget.spend(len(target))
                    real = "" if target.startswith("/") else real
                    pending += target.split("/")[::-1]
                    continue
                if create:
                    self._make_directory(step, self._directories.get(step, PLAIN_DIRECTORY))
                elif len(step) > safe_files.LONGEST:
                    raise ImageError(safe_files.describe_depth(path))
                real = step
        return real

    def _admit(self, path: str) -> None:
        if safe_files.too_deep(path):
            raise ImageError(safe_files.describe_depth(path))
        # An empty file takes an inode, and its path takes memory here.
        self._budget.spend(4096 + 16 * len(path))
        self._fresh.add(path)

    def _make_directory(self, path: str, attributes: Attributes) -> None:
        if path not in self._directories:
            self._admit(path)
            self._replace(path, lambda: os.mkdir(path, 0o700, dir_fd=self._fd))
        self._fresh.add(path)
        self._directories[path] = attributes

    def _add(self, path: str, member: tarfile.TarInfo, archive: Archive) -> None:
        if member.isdir():
            self._make_directory(path, self._attributes(member, stat.S_IFDIR))
            return
        self._admit(path)
        if member.isreg():
            self._write(path, member, archive)
        elif member.issym():
            self._replace(path, lambda: os.symlink(member.linkname, path, dir_fd=self._fd))
            self._symlinks[path] = member.linkname
            self._attributes(member, stat.S_IFLNK).apply_by_name(path, self._fd)
        elif member.islnk():
            self._link(path, member.linkname)
        elif member.isfifo():
            self._replace(path, lambda: os.mkfifo(path, 0o600, dir_fd=self._fd))
            self._attributes(member, stat.S_IFIFO).apply_by_name(path, self._fd)
        elif member.isdev():
            self._remove(path)
            self._devices.add(path)
        elif member.type != b"V":  # GNU tar's label for the whole archive
            raise ImageError(f"the member {member.name!r} has the unknown type {member.type!r}")

    def _write(self, path: str, member: tarfile.TarInfo, archive: Archive) -> None:
        fd = self._replace(path, lambda: os.open(path, safe_files.CREATE_FILE, 0o600, dir_fd=self._fd))
        assert fd is not None
        try:
            for offset, data in archive.content(member):
                if member.issparse():
                    self._budget.spend(4096)  # one byte after a hole takes a whole block
                safe_files.write_at(fd, data, offset)
            if member.issparse():
                os.ftruncate(fd, member.size)
            self._attributes(member, stat.S_IFREG).apply(fd)
        finally:
            os.close(fd)

    def _link(self, path: str, linkname: str) -> None:
        folder, _, name = _clean(linkname).rpartition("/")
        folder = self._resolve(folder, create=False)
        source = _join(folder, name)
        if source == path or source in self._devices:
            return
        self._remove(path)
        if folder not in self._directories:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        os.link(source, path, src_dir_fd=self._fd, dst_dir_fd=self._fd, follow_symlinks=False)
        if source in self._symlinks:
            self._symlinks[path] = self._symlinks[source]

    def _replace(self, path: str, create: Callable[[], int | None]) -> int | None:
        self._devices.discard(path)
        try:
            return create()
        except FileExistsError:
            self._remove(path)
            return create()

    def _remove(self, path: str) -> None:
        if path in self._directories:
            for name in safe_files.list_directory(self._fd, path or "."):
                self._remove(_join(path, name))
            os.rmdir(path, dir_fd=self._fd)
            del self._directories[path]
            return
        self._symlinks.pop(path, None)
        try:
            os.unlink(path, dir_fd=self._fd)
        except FileNotFoundError:
            return

    def _attributes(self, member: tarfile.TarInfo, kind: int) -> Attributes:
        extended = tuple(
            (name, os.fsencode(value))
            for key, value in member.pax_headers.items()
            if key.startswith(_EXTENDED) and safe_files.is_user_attribute(name := key.removeprefix(_EXTENDED))
        )
        owner = (member.uid, member.gid) if self._as_root else None
        return Attributes(kind | member.mode & 0o7777, owner, round(member.mtime * 10**6) * 1000, extended)
