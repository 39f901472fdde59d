"""The copy of a module's files that ``__file__`` and ``inspect.getsource`` lead to."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fcntl import F_DUPFD_CLOEXEC, fcntl
from functools import cache
from types import CodeType
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.in_step import patches
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.objects import Mirror
from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.runtime import scratch_directory
from pytest_jail.text import lines_up_to
from pytest_jail.verdicts import Frame

__tracebackhide__ = True
#: Above what a new process opens for itself.
_HIGH_DESCRIPTOR = 200


class SourceCopy:
    def __init__(self, session: Peer, files: Mapping[str, bytes], inside: str) -> None:
        self._session = session
        self.files = files
        self._inside = f"/{inside}/"
        #: Where the copy is, with a final slash, once somebody has asked.
        self.folder = ""
        #: The files that lie among the tests, under the names that the tests know them by.
        self.originals: dict[str, str] = {}
        self._written: set[str] = set()
        self._compiled: dict[str, list[CodeType]] = {}
        _start()

    def path_of_module(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        name = next((it for it in (f"{stem}/__init__.py", f"{stem}.py") if it in self.files), None)
        return None if name is None else self._path(name)

    def translate(self, path: str) -> str:
        """A path in the jail that names one of the module's Python files, as it is here."""
        name = path.partition(self._inside)[2]
        return self._path(name) if name in self.files and name.endswith(".py") else path

    def own_frames(self, frames: list[Frame]) -> list[Frame]:
        """Those of a killed jail's frames that lie in the module's files. The source is our copy's."""
        named = (it._replace(file=it.file.partition(self._inside)[2]) for it in frames)
        own = [it for it in named if it.file in self.files and it.file.endswith(".py")]
        texts = {it.file: self.files[it.file].decode("utf-8-sig", "replace").split("\n") for it in own}
        return [it._replace(source=lines_up_to(texts[it.file], it.line, it.function)) for it in own]

    def name_of(self, path: str) -> str | None:
        """Which of the files a real path here is, if any."""
        if self.folder and path.startswith(self.folder):
            return path[len(self.folder) :]
        return next((name for name, it in self.originals.items() if it == path), None)

    def _path(self, name: str) -> str:
        if name in self.originals:
            return self.originals[name]
        self._write(self.files)
        return self.folder + name

    def _write(self, names: Mapping[str, bytes] | list[str]) -> None:
        if missing := [name for name in names if name not in self._written]:
            with patches.lifted():
                if not self.folder:
                    folder = os.path.realpath(tempfile.mkdtemp(prefix="source-", dir=scratch_directory()))
                    self._session.undo.callback(remove_directory, folder)
                    self.folder = folder + "/"
                for name in missing:
                    os.makedirs(os.path.dirname(self.folder + name), exist_ok=True)
                    with open(self.folder + name, "wb") as file:
                        file.write(self.files[name])
            self._written.update(missing)

    @contextmanager
    def linked_into(self, wanted: Iterable[str], *folders: str) -> Iterator[None]:
        """Let ``open("solution.py")`` work there. In a new process, which could run it, it is missing."""
        names = [it for it in wanted if it in self.files and "/" not in it]
        self._write(names)
        with ExitStack() as undo:
            for name in names:
                low = os.open(self.folder + name, os.O_PATH)
                undo.callback(os.close, fd := fcntl(low, F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR))
                os.close(low)
                for link in (f"{folder}/{name}" for folder in folders):
                    if not os.path.lexists(link):
                        os.symlink(f"/proc/self/fd/{fd}", link)
                        undo.callback(os.unlink, link)
            yield

    def code(self, path: str, line: int, name: str) -> CodeType | None:
        """A function's real code, for a test that looks at ``co_names`` or uses ``dis``."""
        file = self.name_of(path)
        if file is not None and file not in self._compiled:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = self._compiled[file] = [compile(self.files[file], path, "exec", dont_inherit=True)]
            self._session.guard.show(self.files[file])
            for code in found:
                found += [it for it in code.co_consts if isinstance(it, CodeType)]
        candidates = self._compiled.get(file or "", ())
        return next((it for it in candidates if (it.co_firstlineno, it.co_name) == (line, name)), None)


def _file_of(getfile: Any, value: Any) -> object:
    """``inspect`` looks for a class's module in ``sys.modules``, where one from ``Jail.load`` is not."""
    if isinstance(value, Mirror) and (path := value._jail_session.source.path_of_module(value.__module__)):
        value._jail_session.note_use()
        return path
    return getfile(value)


@cache
def _start() -> None:
    listening.when_imported("inspect", lambda module: listening.wrap(module, "getfile", _file_of))
