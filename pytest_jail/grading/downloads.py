"""Splitting a learning platform's download into one submission for each student.

    Canvas              NAME[_LATE]_USERID_FILEID_FILE, side by side
    Moodle              NAME_ID_assignsubmission_file_/FILE, or with no folder between the two
    Gradescope          submission_ID/FILE, and the names in submission_metadata.yml
    GitHub Classroom    ASSIGNMENT-submissions/ASSIGNMENT-LOGIN/, or any folder of clones

It may be the zip archive, the folder that it was unpacked to, or everything in that folder.
"""

import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

lazy import yaml

from pytest_jail.errors import SettingError
from pytest_jail.remote.submission_files import (
    Entry,
    Files,
    Unreadable,
    checked,
    is_junk,
    read_files,
    unpack,
    zip_entries,
)
from pytest_jail.text import printable

_CANVAS = re.compile(
    r"(?P<name>.+?)(?:_(?:LATE|late))?_(?P<id>\d+)_(?:(?P<key>\d+)_(?P<file>.+)|(?:text|link)\.html)"
)
_MOODLE = re.compile(r"(?P<name>.+)_(?P<id>\d+)_assignsubmission_(?:file|onlinetext)(?:_(?P<file>.*))?")
_GRADESCOPE, _METADATA = re.compile(r"submission_(\d+)"), "submission_metadata.yml"
#: Canvas numbers a file that was handed in before.
_AGAIN = re.compile(r"-\d{1,2}(?=\.\w+$)")
_ABOUT_THE_CLASS = re.compile(r"(?i).*\.(csv|html|yml|txt|md)")
_MOST_ENCLOSING, _LARGEST_METADATA = 3, 256 << 20


class Handin(NamedTuple):
    #: Where it lies. For one that is no file or folder of its own, its name below the download's path.
    path: str
    #: Raises Unreadable, or OSError.
    read: Callable[[], Files]
    label: str = ""
    guesses: tuple[str, ...] = ()


class _Item(NamedTuple):
    """A file or folder, on the disk or in a zip archive."""

    path: str
    is_folder: bool
    #: In an archive: the files at or below it, by their paths from there.
    entries: list[Entry] | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def read(self, out: str) -> Files:
        if self.entries is None:
            return read_files(self.path, out.__eq__, unzip=False)
        return unpack(((name or self.name, *rest) for name, *rest in self.entries), "the zip archive")  # type: ignore[misc]

    def content(self) -> list[_Item]:
        if self.entries is None and self.is_folder:
            paths = [f"{self.path}/{it}" for it in sorted(os.listdir(self.path)) if not is_junk(it)]
            return [_Item(it, os.path.isdir(it)) for it in paths if not os.path.islink(it)]
        if self.entries is None and self.path.lower().endswith(".zip"):
            return _Item(self.path, True, [*zip_entries(zipfile.ZipFile(self.path))]).content()
        found: dict[str, list[Entry]] = {}
        for name, size, read in self.entries or () if self.is_folder else ():
            first, _, rest = name.partition("/")
            found.setdefault(first, []).append((rest, size, read))
        return [_Item(f"{self.path}/{name}", bool(it[0][0]), it) for name, it in sorted(found.items())]


def find_handins(paths: Iterable[str], out: str, own: Collection[str] = ()) -> Iterator[Handin]:
    """``own`` has the names of the assignment's files, which may look like Canvas's: ``ex_1_2_loops.py``."""
    items = sorted((_Item(it, os.path.isdir(it)) for it in set(paths)), key=lambda it: os.path.split(it.path))
    for _, neighbours in groupby(items, lambda it: os.path.dirname(it.path)):
        students, others = _students([*neighbours], out, own)
        yield from students
        for item in others:
            yield from _inside(item, out, own) or [
                Handin(item.path, partial(read_files, item.path, out.__eq__))
            ]


def _inside(item: _Item, out: str, own: Collection[str]) -> list[Handin]:
    """The students in it, if it is a whole class's."""
    for _ in range(_MOST_ENCLOSING):
        try:
            content = [it for it in item.content() if it.path != out]
        except OSError, Unreadable, zipfile.BadZipFile, ValueError, NotImplementedError:
            return []  # reading it as one submission will say why
        students, others = _students(content, out, own)
        students = students or _clones(item, content, out)
        others = [it for it in others if not any(it.path == one.path for one in students)]
        strays = [it for it in others if not _ABOUT_THE_CLASS.fullmatch(it.name)]
        # One student's own files may have such names too, but then beside others.
        if len(students) > len(strays):
            return [*students, *(Handin(it.path, partial(it.read, out), "", (_stray(it),)) for it in strays)]
        if len(content) != 1 or not content[0].is_folder:
            break
        [item] = content
    return []


def _stray(item: _Item) -> str:
    return (
        f"{printable(item.name)} is not named as the download's other files are, so it has a row of its own."
    )


def _students(items: list[_Item], out: str, own: Collection[str]) -> tuple[list[Handin], list[_Item]]:
    """Those whose names say whose they are, and the rest."""
    names = _gradescope_names(items)
    canvas = {it.path: found for it in items if not it.is_folder and (found := _CANVAS.fullmatch(it.name))}
    keys = [it["key"] for it in canvas.values() if it["key"]]
    # A file's number is unique, unlike that in lab_1_2027_first.py and lab_1_2027_second.py.
    if len(set(keys)) < len(keys) or any(it.name in own for it in items if it.path in canvas):
        canvas = {}
    groups: dict[str, list[tuple[_Item, str]]] = {}
    others = []
    for item in items:
        if found := _MOODLE.fullmatch(item.name) or canvas.get(item.path):
            groups.setdefault(f"{found['name']}_{found['id']}", []).append((item, found["file"] or item.name))
        elif item.name in names:
            groups[names[item.name]] = [(item, item.name)]
        elif not (names and item.name == _METADATA):
            others.append(item)
    return [
        _student(label, parts, out, parts[0][0].path in canvas) for label, parts in groups.items()
    ], others


def _student(label: str, parts: list[tuple[_Item, str]], out: str, is_canvas: bool) -> Handin:
    given, guesses = [name for _, name in parts], []
    for index, (item, name) in enumerate(parts if is_canvas else ()):
        first = _AGAIN.sub("", name)
        if first != name and [_AGAIN.sub("", it) for it in given].count(first) == 1:
            parts[index] = item, first
            guesses.append(f"{printable(name)} was taken as {printable(first)}.")

    def read() -> Files:
        files: Files = {}
        for item, name in parts:
            for path, content in item.read(out).items():
                if files.setdefault(path if item.is_folder else name, content) != content:
                    raise Unreadable(
                        f"it has two different files called {name}, so it is unclear which is meant"
                    )
            files = checked(files)
        return files

    first_item = parts[0][0]
    path = first_item.path if first_item.is_folder else f"{os.path.dirname(first_item.path)}/{label}"
    return Handin(path, read, label, tuple(guesses))


def _gradescope_names(items: list[_Item]) -> dict[str, str]:
    """Each submission's folder with its authors, and its number, since two students may have one name."""
    folders = [it for it in items if it.is_folder and _GRADESCOPE.fullmatch(it.name)]
    metadata = next((it for it in items if it.name == _METADATA), None)
    if not (folders and metadata):
        return {}
    try:
        if metadata.entries:
            text = metadata.entries[0][2](_LARGEST_METADATA)
        else:
            with open(metadata.path, "rb") as file:
                text = file.read(_LARGEST_METADATA)
        # This loader makes only strings, lists and dicts.
        table = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        authors = {it.name: table.get(it.name, {}).get(":submitters", []) for it in folders}
        return {
            name: f"{' & '.join(it[':name'] for it in people) or 'submission'}_{name.partition('_')[2]}"
            for name, people in authors.items()
        }
    except Exception as error:  # yaml, zipfile and an unexpected shape raise many kinds
        raise SettingError(f"{metadata.path} is not as Gradescope writes it: {error!r}") from None


def _clones(folder: _Item, content: list[_Item], out: str) -> list[Handin]:
    prefix = folder.name.removesuffix(".zip").removesuffix("submissions")
    folders = [it.name for it in content if it.is_folder]
    is_named = prefix.endswith("-") and folder.name not in (f"{it}.zip" for it in folders)
    is_named = is_named and all(it.startswith(prefix) for it in folders)
    clones = [it for it in content if it.is_folder and (is_named or os.path.lexists(f"{it.path}/.git"))]
    if not is_named and (len(clones) < max(len(content), 2) or os.path.lexists(f"{folder.path}/.git")):
        return []
    return [Handin(it.path, partial(it.read, out), it.name.removeprefix(prefix * is_named)) for it in clones]
