"""What a jail added, modified and deleted, since it started or since a mark."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from pytest_jail.sandbox.layers.jail_file import File, Vanished, pieces
from pytest_jail.sandbox.layers.written import PathTest, Written, examine

if TYPE_CHECKING:
    from pytest_jail.sandbox.open_jail import OpenJail

Kind = Literal["added", "modified", "deleted"]

#: The most text that is kept of one file, and of all the files in one mark or diff.
LARGEST_TEXT = 1 << 20
ALL_TEXT = 64 << 20
_EMPTY_PAGE = bytes(4096)


class Change(NamedTuple):
    #: Absolute, in the jail. The jail chose it, so pass it through ``text.printable`` to show it.
    path: str
    kind: Kind


class Difference(NamedTuple):
    """A change, with the sizes of regular files and the content of those that are UTF-8 text."""

    path: str
    kind: Kind
    old_size: int | None
    new_size: int | None
    old_text: str | None
    new_text: str | None

    @property
    def patch(self) -> str:
        """A unified diff. It is empty unless each side is text or does not exist."""
        import difflib
        import io

        old = "" if self.kind == "added" else self.old_text
        new = "" if self.kind == "deleted" else self.new_text
        if old is None or new is None:
            return ""
        lines = difflib.unified_diff(
            io.StringIO(old).readlines(),
            io.StringIO(new).readlines(),
            "/dev/null" if self.kind == "added" else f"a{self.path}",
            "/dev/null" if self.kind == "deleted" else f"b{self.path}",
        )
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
        )


class _Shape(NamedTuple):
    """What can be compared without reading. A directory's size and time only echo its contents."""

    mode: int
    owner: tuple[int, int]
    size: int
    mtime_ns: int


class _Recorded(NamedTuple):
    shape: _Shape
    digest: bytes
    text: str | None


class Mark:
    """The state of a jail's files at one moment."""

    def __init__(self, jail: OpenJail, files: dict[str, _Recorded | None]) -> None:
        self._jail = jail
        #: None for a file that had been deleted.
        self._files = files


def _shape(file: File | _Recorded) -> _Shape:
    if isinstance(file, _Recorded):
        return file.shape
    status = file.status
    size, mtime = (0, 0) if file.kind == stat.S_IFDIR else (status.st_size, status.st_mtime_ns)
    return _Shape(status.st_mode, (status.st_uid, status.st_gid), size, mtime)


def _is_directory(file: File | _Recorded | None) -> bool:
    return file is not None and stat.S_ISDIR(_shape(file).mode)


class _Reader:
    """Reads content for one operation: once however many names a file has, and only so much text."""

    def __init__(self) -> None:
        self._digests: dict[tuple[int, int], bytes] = {}
        self._texts: dict[tuple[int, int], str | None] = {}
        self._allowance = ALL_TEXT

    def same(self, old: File | _Recorded, new: File) -> bool:
        # Equal times prove nothing: they are coarse, can be set, and miss writes through a shared mapping.
        if _shape(old) != _shape(new):
            return False
        return self.digest(new) == (old.digest if isinstance(old, _Recorded) else self.digest(old))

    def digest(self, file: File) -> bytes:
        if file.kind != stat.S_IFREG:
            return os.fsencode(file.target()) if file.kind == stat.S_IFLNK else b""
        if file.inode not in self._digests:
            import hashlib

            state, position = hashlib.sha256(), 0
            with file.open() as fd:
                for offset, data in _without_zeros(pieces(fd, file.extents(fd))):
                    if offset != position:
                        state.update(b"%d %d" % (position, offset))
                    state.update(data)
                    position = offset + len(data)
            self._digests[file.inode] = state.digest()
        return self._digests[file.inode]

    def text(self, file: File | _Recorded | None) -> str | None:
        if not isinstance(file, File):
            return file.text if file else None
        if file.inode in self._texts:
            return self._texts[file.inode]
        size, text = file.status.st_size, None
        if file.kind == stat.S_IFREG and size <= min(LARGEST_TEXT, self._allowance):
            try:
                with file.open() as fd:
                    if file.extents(fd) == [(0, size)] or not size:  # a hole is zeros, and no text has any
                        data = os.pread(fd, size, 0)
                        text = None if b"\0" in data else data.decode()
            except Vanished, UnicodeDecodeError:
                pass
            except PermissionError:
                if file.status.st_uid == os.geteuid():
                    raise
        self._allowance -= 0 if text is None else size
        self._texts[file.inode] = text
        return text


def _without_zeros(chunks: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Leave out empty pages, so that a digest does not depend on which of them are holes."""
    page = len(_EMPTY_PAGE)
    for offset, data in chunks:
        if _EMPTY_PAGE not in data and data[-1]:
            yield offset, data
            continue
        for start in range(0, len(data), page):
            if not _EMPTY_PAGE.startswith(part := data[start : start + page]):
                yield offset + start, part


def _ignore(path: str) -> None:
    """A jail must not be able to spoil its report by nesting directories. The last one in reach is listed."""


def compare(
    written: Written, since: Mark | None, skip: PathTest | None, too_deep: Callable[[str], object] = _ignore
) -> Iterator[tuple[Change, File | _Recorded | None, File | None]]:
    """Each change with the old and the new file. Files that came and went around a mark come last."""
    if since and since._jail is not written.jail:
        raise ValueError("this mark belongs to another jail, or to this one before a reset or restore")
    marked = since._files if since else {}
    reader = _Reader()
    seen: set[str] = set()
    #: Of the directories there now, whether what lies below the jail's layer showed in them at the mark.
    transparent = {"": True}
    for path, new, below, _ in written.walk(skip=skip, too_deep=too_deep):
        old: File | _Recorded | None = below
        if since:
            seen.add(path)
            old = marked.get(path, below if transparent[path.rpartition("/")[0]] else None)
            if _is_directory(new):
                transparent[path] = _is_directory(old)
        with contextlib.suppress(Vanished):
            if old is None:
                if new is not None:
                    yield Change(path, "added"), None, new
            elif new is None:
                yield Change(path, "deleted"), old, None
            elif not reader.same(old, new):
                yield Change(path, "modified"), old, new
    # An overlay that is empty again was not walked, nor were the directories that lead to it.
    directories, ways = {*transparent}, set[str]()
    for target in written.overlays:
        way = [target[:end] for end, letter in enumerate(f"{target}/") if letter == "/" and end]
        ways.update(way)
        if not (skip and any(map(skip, way))):
            directories.add(target)
    for path, old in marked.items():
        gone = path not in seen and path not in ways and path.rpartition("/")[0] in directories
        if old and gone and not (skip and skip(path)):
            yield Change(path, "deleted"), old, None


def _order(change: Change | Difference) -> list[str]:
    return change.path.split("/")


def changes(
    jail: OpenJail, since: Mark | None = None, limit: int | None = None, skip: PathTest | None = None
) -> list[Change]:
    """In order of path. A directory is listed if it came, went, or changed mode or owner.

    A path for which ``skip`` is true is neither listed nor entered.
    """

    def job(written: Written) -> list[Change]:
        return [change for change, _, _ in itertools.islice(compare(written, since, skip), limit)]

    return sorted(examine(jail, "list the jail's changes", job), key=_order)


def diff(jail: OpenJail, since: Mark | None = None) -> list[Difference]:
    def size(file: File | _Recorded | None) -> int | None:
        return _shape(file).size if file and stat.S_ISREG(_shape(file).mode) else None

    def job(written: Written) -> list[Difference]:
        reader = _Reader()
        return [
            Difference(*change, size(old), size(new), reader.text(old), reader.text(new))
            for change, old, new in compare(written, since, None)
        ]

    return sorted(examine(jail, "compare the jail's files", job), key=_order)


def mark(jail: OpenJail, skip: PathTest | None = None) -> Mark:
    def job(written: Written) -> dict[str, _Recorded | None]:
        reader = _Reader()
        files: dict[str, _Recorded | None] = {}
        for path, file, _, _ in written.walk(skip=skip, too_deep=_ignore):
            with contextlib.suppress(Vanished):
                files[path] = file and _Recorded(_shape(file), reader.digest(file), reader.text(file))
        return files

    return Mark(jail, examine(jail, "record the jail's files", job))
