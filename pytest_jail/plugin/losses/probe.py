"""In a jail: notes the variables, paths and addresses that a test looks for. They may be withheld."""

from __future__ import annotations

import fnmatch
import genericpath
import os
import pathlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType, ModuleType
from typing import Any

import pytest

from pytest_jail import own_jail

if not own_jail.IS_LENT:
    from pytest_jail.native._native import lib

MOST_NOTED = 100
_MOST_GATHERED = 20_000
#: These only pass a question about a variable on.
_PLUMBING = ("os", "posixpath", "collections.abc", "_collections_abc", __name__)
_PYTESTS_OWN = ("_pytest", "pluggy", "pytest_jail", "xdist", "coverage")
#: Code that pytest compiles from a test file's text.
_OWN_STRINGS = ("<doctest ", "<skipif ", "<xfail ")
_NO_MODULE = re.compile(r"No module named '(\w+)")
_get_frame = sys._getframe

#: A process has one audit hook and one ``os``, so what they gather is global too.
_paths: set[Any] = set()
_modules: set[str] = set()
_addresses: set[Any] = set()
_EVENTS: dict[str, tuple[int, set[Any]]] = {
    **dict.fromkeys(("open", "os.listdir", "os.scandir", "os.chdir", "subprocess.Popen"), (0, _paths)),
    **dict.fromkeys(("os.posix_spawn", "ctypes.dlopen", "sqlite3.connect"), (0, _paths)),
    "import": (0, _modules),
    "socket.connect": (1, _addresses),
}


def _note(path: object) -> None:
    if isinstance(path, str | bytes | pathlib.PurePath) and len(_paths) < _MOST_GATHERED:
        _paths.add(path)


class _NotingOs(ModuleType):
    """``os`` as ``os.path.exists`` and its like see it. They swallow the error, and raise no audit event."""

    def __getattr__(self, name: str) -> object:
        return getattr(os, name)

    def stat(self, path: Any, **keywords: Any) -> object:
        _note(path)
        return os.stat(path, **keywords)


class _NotingAccess:
    def __init__(self, access: Callable[..., bool]) -> None:
        self.__wrapped__ = access
        self.__module__, self.__name__, self.__qualname__ = "os", "access", "access"

    def __call__(self, path: Any, *arguments: Any, **keywords: Any) -> bool:
        __tracebackhide__ = True
        _note(path)
        return self.__wrapped__(path, *arguments, **keywords)

    def __reduce__(self) -> str:
        return "access"


def _noting_stat(stat: Callable[..., object]) -> Callable[..., object]:
    def noting_stat(self: pathlib.Path, **keywords: Any) -> object:
        __tracebackhide__ = True
        _note(self)
        return stat(self, **keywords)

    return noting_stat


_NOTING_OS, _NOTING_ACCESS, _NOTING_STAT = (
    _NotingOs("os"),
    _NotingAccess(os.access),
    _noting_stat(pathlib.Path.stat),
)
_REAL_STAT = pathlib.Path.stat


def _gather(event: str, arguments: tuple[object, ...]) -> None:
    """For an interpreter that lacks native/audit.c, which costs less."""
    if event in _EVENTS:
        position, gathered = _EVENTS[event]
        value = arguments[position] if position < len(arguments) else None
        parts = value if type(value) is tuple else (value,)
        if len(gathered) < _MOST_GATHERED and all(type(it) in (str, bytes, int) for it in parts):
            gathered.add(value)


def _watch_files() -> None:
    """Whatever a wide fixture has patched is left alone."""
    if own_jail.IS_LENT:
        sys.addaudithook(_gather)
    else:
        for name, (position, gathered) in _EVENTS.items():
            lib.gather_audit_event(name.encode(), position, id(gathered), _MOST_GATHERED)
    vars(genericpath)["os"] = _NOTING_OS
    if pathlib.Path.stat is _REAL_STAT:
        pathlib.Path.stat = _NOTING_STAT  # type: ignore[assignment,method-assign]
    if os.access is _NOTING_ACCESS.__wrapped__:
        for supported in (os.supports_dir_fd, os.supports_effective_ids, os.supports_follow_symlinks):
            if os.access in supported:
                supported.add(_NOTING_ACCESS)
        os.access = _NOTING_ACCESS


class _Variables(dict[bytes, bytes]):
    """The data behind ``os.environ``."""

    probe: Probe

    def __missing__(self, name: bytes) -> bytes:
        if name in self.probe.withheld:
            self.probe.on_read(name, _get_frame(1))
        raise KeyError(name)

    def __delitem__(self, name: bytes) -> None:
        super().__delitem__(name)
        self.probe.on_removal(frozenset([name]), _get_frame(1))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the environment is plain, and does not take the probe along."""
        return dict, (dict(self),)

    def clear(self) -> None:
        super().clear()
        self.probe.on_removal(self.probe.withheld, _get_frame(1))


def _callers(frame: FrameType | None) -> tuple[set[str], FrameType | None]:
    """The names of the functions that passed a question on, and the frame that asked it."""
    names = set()
    while frame and frame.f_globals.get("__name__") in _PLUMBING:
        names.add(frame.f_code.co_name)
        frame = frame.f_back
    return names, frame


class Probe:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._all_withheld = self.withheld = frozenset[bytes]()
        #: For each variable that was read, where a test's or conftest's own code did so, if it did.
        self._reads: dict[str, str | None] = {}
        _watch_files()

    def watch_variables(self, withheld: Collection[bytes]) -> None:
        """Call this once the process has the jail's variables."""
        self._all_withheld = frozenset(withheld)
        if withheld:
            variables = _Variables(os.environ._data)  # type: ignore[attr-defined]
            variables.probe = self
            os.environ._data = os.environb._data = variables  # type: ignore[attr-defined]
        self.reset()

    def reset(self) -> None:
        self.withheld = self._all_withheld
        self._reads.clear()
        for gathered in (_paths, _modules, _addresses):
            gathered.clear()

    def has_notes(self) -> bool:
        return bool(self._reads)

    def on_read(self, name: bytes, frame: FrameType | None) -> None:
        through, frame = _callers(frame)
        module = str(frame.f_globals.get("__name__")) if frame else ""
        if "pop" in through or module == "_pytest.monkeypatch":
            self.withheld -= {name}  # it would be removed or replaced outside a jail too
        elif frame and module.partition(".")[0] not in _PYTESTS_OWN:
            file, text = frame.f_code.co_filename, name.decode(errors="replace")
            place = f"{file.rpartition('/')[2]}:{frame.f_lineno}" if self._is_own(file) else None
            self._reads[text] = self._reads.get(text) or place

    def on_removal(self, names: frozenset[bytes], frame: FrameType | None) -> None:
        _, frame = _callers(frame)
        is_undoing = frame and frame.f_back and frame.f_back.f_code.co_name == "_unpatch_dict"
        if not is_undoing:  # unittest.mock.patch.dict empties the mapping before it restores it
            self.withheld -= names

    def _is_own(self, file: str) -> bool:
        name = file.rpartition("/")[2]
        patterns = ("conftest.py", *self._config.getini("python_files"))
        return file.startswith(_OWN_STRINGS) or any(
            fnmatch.fnmatchcase(file if "/" in it else name, f"*/{it}" if "/" in it else it)
            for it in patterns
        )

    def take(self, error: BaseException | None, *, whole: bool) -> dict[str, object]:
        """The variables read since the last call, and if ``whole``, all else that was looked for."""
        notes: dict[str, object] = {}
        if self._reads:
            notes["variables"], self._reads = list(self._reads.items()), {}
        if whole:
            try:
                if missing := _missing(error):
                    notes["paths"] = missing
                if own_jail.folder:
                    named = (
                        it
                        for it in _blamed(error, PermissionError)
                        if isinstance(it, str | bytes | os.PathLike)
                    )
                    notes["refused"] = [os.path.abspath(os.fsdecode(it)) for it in named]
            except Exception:  # the test has patched os.path, or its exception's text cannot be had
                pass
            if addresses := [it[:2] for it in list(_addresses) if type(it) is tuple and type(it[1]) is int]:
                notes["addresses"] = addresses[:MOST_NOTED]
        return notes


def _missing(error: BaseException | None) -> list[str]:
    """The paths that were looked for and are not there, the likeliest causes of ``error`` first."""
    named = [
        it
        for it in (*_blamed(error, FileNotFoundError), *_addresses, *_paths)
        if isinstance(it, str | bytes | os.PathLike)
    ]
    paths = [path for path in map(os.fsdecode, named) if path and "\0" not in path]
    programs = [os.path.join(it, path) for path in paths if "/" not in path for it in os.get_exec_path()]
    unloaded = [name for name in (*_NO_MODULE.findall(str(error)), *_modules) if name not in sys.modules]
    modules = [os.path.join(it, name + end) for name in unloaded for it in sys.path for end in ("", ".py")]
    candidates = dict.fromkeys(map(os.path.abspath, (*paths, *programs, *modules)))
    # The host's socket can be seen in a folder that the jail shows, but it refuses the jail.
    sockets = [os.path.abspath(it) for it in _addresses if type(it) is str and it and "\0" not in it]
    return [*sockets, *(path for path in candidates if _is_out_of_reach(path))][: MOST_NOTED * 20]


def _is_out_of_reach(path: str) -> bool:
    """Without namespaces, a file that is kept from the jail is there, but cannot be read."""
    if own_jail.folder and os.path.isfile(path):
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            return True
    return not os.path.lexists(path)


def _blamed(error: BaseException | None, kind: type[OSError]) -> Iterator[object]:
    for _ in range(10):
        if error is None:
            return
        if isinstance(error, kind):
            yield from (error.filename, error.filename2)
        error = error.__cause__ or error.__context__
