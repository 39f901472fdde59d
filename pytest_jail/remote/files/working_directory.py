"""The tests' working directory. It is their own, so that a module's files land nowhere else.

It starts with a link to each thing in the folder that they would have run in. So they find their data, and
the module does not, since links never cross. Before a test changes such a thing, its link becomes a copy.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Container, Iterator
from functools import partial
from types import FrameType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED, module_of
from pytest_jail.remote.files.copies import CHANGING, STARTING
from pytest_jail.remote.in_step import patches
from pytest_jail.remote.listening import listening

__builtins__ = UNPATCHED
__tracebackhide__ = True
_MAKING = ("open", "os.mkdir", "sqlite3.connect")
#: pyfakefs would replace these functions themselves.
_chdir, _getcwd = partial(os.chdir), partial(os.getcwd)


def current_directory() -> str:
    try:
        return _getcwd()
    except FileNotFoundError:
        return ""


class WorkingDirectory:
    def __init__(self, path: str, source: str, is_left_out: Callable[[str], bool], *, is_kept: bool) -> None:
        """``is_kept``: what the tests write belongs in ``source``, in the end."""
        os.mkdir(path)
        self.path, self._source, self._is_left_out, self._is_kept = path, source, is_left_out, is_kept
        #: The links that are left, each with what it leads to. None until the first use.
        self._links: dict[str, str] | None = None
        self._appended: set[str] = set()
        #: The new files and folders that tests have made outside it.
        self.made_elsewhere: set[str] = set()
        #: Called before a test changes that path in it.
        self.on_change: Callable[[str], object] = bool
        #: Where the tests were last.
        self._last = path
        #: Whether a test may have changed a file in it.
        self.is_used = self._is_busy = False

    def _link(self, folder: str, source: str) -> None:
        self._links = {} if self._links is None else self._links
        for name in os.listdir(source):
            if not self._is_left_out(name):
                os.symlink(f"{source}/{name}", link := f"{folder}/{name}")
                self._links[link] = f"{source}/{name}"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Only the tests' code runs here. pytest shows paths relative to where it is."""
        before = current_directory()
        if before == self._last:
            yield
            return
        if self._links is None:
            with patches.lifted():
                self._link(self.path, self._source)
        try:
            _chdir(self._last)
        except OSError:  # a test has removed the folder that it was in
            _chdir(self.path)
        try:
            with listening((*CHANGING, *STARTING, "shutil.rmtree"), self._hear):
                yield
        finally:
            self._last = current_directory() or self.path
            _chdir(before or "/")

    def source_of(self, path: str) -> str | None:
        """What that path stands for, if it leads through one of the links."""
        rest = ""
        while path.startswith(self.path + "/"):
            if self._links and path in self._links and os.path.islink(path):
                return self._links[path] + rest
            path, _, name = path.rpartition("/")
            rest = f"/{name}{rest}"
        return None

    def own(self, path: str, *, with_content: bool, whole: bool = False) -> None:
        """Leave no link on the way to that path, or at it. A folder gets links, unless ``whole``."""
        place = self.path
        for name in path[len(self.path) + 1 :].split("/"):
            place = f"{place}/{name}"
            if self._links and (source := self._links.pop(place, None)) and os.path.islink(place):
                os.unlink(place)
                if os.path.isdir(source):
                    os.mkdir(place)
                    self._link(place, source)
                elif with_content and os.path.isfile(source):
                    shutil.copy(source, place)
        self.is_used = True
        for name in os.listdir(path) if whole and os.path.isdir(path) and not os.path.islink(path) else ():
            self.own(f"{path}/{name}", with_content=with_content, whole=True)

    def _hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if self._is_busy or (event == "open" and not arguments[2] & os.O_ACCMODE):
            return
        if module_of(frame).startswith(("pytest_jail", "importlib")):
            return
        self._is_busy = True
        try:
            with contextlib.suppress(OSError, TypeError, ValueError):
                self._before_change(event, arguments)
        finally:
            self._is_busy = False

    def _before_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in STARTING:
            self.is_used = True
            return
        for given in arguments[: 1 + (event == "os.rename")]:
            path = os.path.normpath(os.path.join(current_directory(), os.fsdecode(given)))
            if not path.startswith(self.path + "/"):
                is_emptied = event == "open" and arguments[2] & os.O_TRUNC and os.path.isfile(path)
                is_temporary = path.startswith(os.path.dirname(self.path))
                if event in _MAKING and not is_temporary and (is_emptied or not os.path.lexists(path)):
                    self.made_elsewhere.add(path)
                continue
            self.is_used, source = True, self.source_of(path)
            self.on_change(path)
            if event == "open" and arguments[2] & os.O_APPEND and self._is_kept:
                if source:  # others may append to it too
                    continue
                self._appended.update([path] * (not os.path.lexists(path)))
            if source and not (event == "os.mkdir" and os.path.lexists(path)):
                with patches.lifted():
                    self.own(path, with_content=True)

    def close(self, modules: Container[str]) -> None:
        """``modules`` has the paths that the module was the last to write."""
        for folder, folders, files in os.walk(self.path) if self._is_kept else ():
            folders[:] = [it for it in folders if not os.path.islink(f"{folder}/{it}")]
            for path in (f"{folder}/{it}" for it in files):
                if path not in modules and os.path.isfile(path) and not os.path.islink(path):
                    self._keep(path, self._source + path.removeprefix(self.path))

    def _keep(self, path: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(path, "rb") as file, open(target, "ab" if path in self._appended else "wb") as copy:
            shutil.copyfileobj(file, copy)
