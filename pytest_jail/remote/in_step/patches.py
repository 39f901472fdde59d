"""Finding what the caller has patched in other modules, and lifting the patches while our own code runs.

unittest.mock and monkeypatch tell us what they change. A plain assignment is found by comparing modules with
their earlier content: a few before each request, and the whole standard library around each jail.
"""

import builtins
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pytest_jail.native._native import lib
from pytest_jail.remote import listening
from pytest_jail.remote.callers import (
    UNPATCHED,
    first_frame_outside,
    is_callers,
    is_mock,
    module_of,
    runs_callers_code,
)
from pytest_jail.remote.codec.shared import find_changed

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: In place of a value: there was no such attribute, or it was patched before we looked.
ABSENT, UNKNOWN = object(), object()
#: The name that stands for ``sys.modules``, whose items are patched as a module's attributes are.
MODULES = "sys.modules"
PATCHERS = ("unittest.mock", "mock.mock", "_pytest.monkeypatch")
_PATCHING_PACKAGES = ("unittest", "mock", "_pytest", "pytest_mock", "contextlib")
#: These run the tests, and a patch of them is not for the module.
_RUNNERS = frozenset({"_pytest", "pytest", "pluggy", "unittest", "doctest", "pdb", "warnings", "linecache"})
#: The two sides have their own, or keep them in step by other means.
_NOT_PATCHES = {
    *(f"sys.{it}" for name in ("stdin", "stdout", "stderr") for it in (name, f"__{name}__")),
    *(f"sys.{it}hook" for it in ("except", "unraisable", "display", "breakpoint")),
    *("sys.modules", "sys.path", "sys.meta_path", "sys.path_hooks", "os.environ", "builtins._"),
}


class Patch(NamedTuple):
    #: A module, a class, an object that a module holds, or ``sys.modules``.
    target: Any
    name: str
    original: object
    #: The target's module and its path from there, if the patch is the caller's own and so is for the jail.
    address: tuple[str, str] | None

    def current(self) -> object:
        return _namespace(self.target).get(self.name, ABSENT)

    def put(self, value: object) -> None:
        if isinstance(self.target, type) and value is ABSENT:
            type.__delattr__(self.target, self.name)
        elif isinstance(self.target, type):
            type.__setattr__(self.target, self.name, value)
        elif value is ABSENT:
            _namespace(self.target).pop(self.name, None)
        else:
            _namespace(self.target)[self.name] = value


def _namespace(target: Any) -> Any:
    return target if type(target) is dict else vars(target)


Key = tuple[int, str]
#: Patches with their values, by module, path from there, and name.
Found = dict[tuple[str, str, str], tuple[Patch, object]]
#: A namespace and its earlier content as ``find_changed`` reads them, then its owner and that one's name.
_Watched = tuple[dict[str, Any], list[Any], int, int, Any, str]


class _Patches:
    def __init__(self) -> None:
        #: Each patch that is in force, lifted or not, with its value.
        self.active: dict[Key, tuple[Patch, object]] = {}
        self._known: dict[Key, Patch] = {}
        self._all: dict[str, _Watched] = {}
        self._often: dict[str, _Watched] = {}
        self._wanted = {builtins.__name__, MODULES}
        self._module_count = 0
        self._lifts = 0
        self._lock = threading.RLock()

    def watch(self, names: Iterable[str] = ()) -> None:
        """Compare these modules before each request from now on, or from when they are imported."""
        with self._lock:
            self._wanted.update(names)
            for name in self._wanted - self._often.keys() - _RUNNERS:
                module = sys.modules if name == MODULES else sys.modules.get(name)
                if type(module) in (ModuleType, dict):
                    self._often[name] = self._all.get(name) or self._look(module, name)
                    if name != MODULES and not is_callers(name):
                        self._find_earlier(module, name)

    def _find_earlier(self, module: Any, name: str) -> None:
        parts = self._all[name][1]
        for key, value in zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True):
            if callable(value) and _is_callers_own(value):
                self._known.setdefault((id(module), key), Patch(module, key, UNKNOWN, (name, "")))

    def undo(self) -> None:
        """Undo the caller's patches for good, so that the next run of the tests starts as this one did."""
        with self._lock:
            self.lift(thorough=True)
            for key in [key for key, (patch, _) in self.active.items() if patch.address]:
                del self.active[key], self._known[key]
            self.lower()
            self._all = {name: it for name, it in self._all.items() if _is_used_by_us(name)}
            self._often, self._wanted = {}, {builtins.__name__, MODULES}
            self.watch()

    def _look(self, module: Any, name: str) -> _Watched:
        content = _namespace(module)
        self._all[name] = entry = (content, [*content, *content.values()], lib.FORM_DICT, 0, module, name)
        if name in self._often:
            self._often[name] = entry
        return entry

    def _compare(self, thorough: bool) -> None:
        if thorough and len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for name, module in [*sys.modules.items()]:
                if name not in self._all and type(module) is ModuleType and _is_used_by_us(name):
                    self._look(module, name)
        for name in find_changed(self._all if thorough else self._often)[0]:
            content, parts, _, _, module, _ = self._all[name]
            before = dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True))
            for key, value in [*content.items(), *((it, ABSENT) for it in before.keys() - content.keys())]:
                old = before.get(key, ABSENT)
                if value is not old and (patch := _assignment(module, name, key, old, value)):
                    self._known.setdefault((id(module), key), patch)
            self._look(module, name)
            if name == MODULES:
                self.watch()

    def note(self, target: object, name: str, *, restores: bool, by_caller: bool) -> None:
        """A patching tool is about to change this attribute."""
        with self._lock:
            key = id(target), name
            if self._lifts:  # by another thread, which must not undo this change afterwards
                self.active.pop(key, None)
            known = self._known.get(key)
            if not restores and (known is None or (known.address is None and by_caller)):
                address = self._address(target)
                if address and ".".join(filter(None, (*address, name))) not in _NOT_PATCHES:
                    original = known.original if known else _namespace(target).get(name, ABSENT)
                    self._known[key] = Patch(target, name, original, address if by_caller else None)

    def _address(self, target: Any) -> tuple[str, str] | None:
        address = None
        if type(target) is ModuleType:
            address = str(target.__name__), ""
        elif issubclass(type(target), type):
            address = str(target.__module__), target.__qualname__
        elif not is_mock(target) and type(target).__dictoffset__ and not _is_remote(type(target)):
            holders = ((name, *it) for name, entry in self._often.items() for it in entry[0].items())
            address = next(((name, key) for name, key, it in holders if it is target), None)
        if address is None or _is_remote(type(target)) or address[0].partition(".")[0] in _RUNNERS:
            return None
        return None if ".".join(address).startswith(("sys.std", "pytest_jail")) else address

    def lift(self, *, thorough: bool = False) -> None:
        """Put the originals back until ``lower``. ``thorough`` looks at all that a new jail needs."""
        with self._lock:
            self._lifts += 1
            if self._lifts > 1 and not thorough:
                return
            if self._lifts > 1:
                self._put_all(lifted=False)
            self._compare(thorough)
            if self._known or self.active:
                self.active = {key: (it, it.current()) for key, it in self._known.items()}
                for key, (patch, value) in [*self.active.items()]:
                    if value is patch.original or (patch.original is UNKNOWN and not _is_callers_own(value)):
                        del self.active[key], self._known[key]
                self._put_all(lifted=True)

    def lower(self) -> None:
        with self._lock:
            self._lifts -= 1
            if self.active and not self._lifts:
                self._put_all(lifted=False)

    def _put_all(self, *, lifted: bool) -> None:
        for patch, value in self.active.values():
            if patch.original is not UNKNOWN:
                patch.put(patch.original if lifted else value)


def _is_remote(cls: type) -> bool:
    return any(it.__module__.startswith("pytest_jail.remote") for it in type.mro(cls))


def _is_used_by_us(name: str) -> bool:
    package = name.partition(".")[0]
    ours = name.startswith(("pytest_jail.remote", "pytest_jail.sandbox", "pytest_jail.native", "msgpack"))
    return ours or (package in sys.stdlib_module_names and package not in _RUNNERS)


def _maker(value: Any) -> object:
    """The name of the module that defined a function or class, or an object's class."""
    while type(value) in (MethodType, partial):
        value = value.func if type(value) is partial else value.__func__
    if type(value) is FunctionType:
        return dict.get(value.__globals__, "__name__")
    return (value if issubclass(type(value), type) else type(value)).__module__


def _is_callers_own(value: object) -> bool:
    return is_mock(value) or is_callers(_maker(value))


def _assignment(module: Any, name: str, key: str, old: object, new: object) -> Patch | None:
    """The patch that a changed attribute is. Most are none: caches, and what an import binds."""
    if type(key) is not str or f"{name}.{key}" in _NOT_PATCHES or listening.is_wrapper(new):
        return None
    if name == MODULES:
        is_patch = new is None or (new is not ABSENT and _is_callers_own(new))
        return Patch(module, key, old, (name, "")) if is_patch else None
    if is_callers(name):  # a helper of the tests' that the module imports too
        is_patch = old is not ABSENT and not key.startswith("__")
    else:
        is_patch = callable(old) or type(old) is ModuleType or (name, key) == ("sys", "argv")
        is_native = str(_maker(new)).partition(".")[0] in sys.stdlib_module_names and not is_mock(new)
        if type(new) is ModuleType or (is_native and getattr(new, "__name__", None) == key):
            return None  # it was patched when we first looked, and is now as it should be
        if _is_callers_own(old):
            return Patch(module, key, UNKNOWN, (name, "")) if _is_callers_own(new) else None
    if not is_patch or (new is ABSENT and type(old) is ModuleType):
        return None
    is_own = _is_callers_own(new) or _maker(new) in ("builtins", *PATCHERS)
    return Patch(module, key, old, (name, "") if is_own and not name.startswith("pytest_jail") else None)


_patches = _Patches()
lift, lower, watch, undo = _patches.lift, _patches.lower, _patches.watch, _patches.undo


@contextmanager
def lifted() -> Iterator[None]:
    """For starting, judging or ending a jail."""
    try:
        lift(thorough=True)
        yield
    finally:
        lower()


def for_the_jail(provided: Collection[str]) -> Found:
    """The caller's own patches of what a jail has too: libraries, and these modules. Call it when lifted."""
    return {
        (*patch.address, patch.name): (patch, value)
        for patch, value in _patches.active.values()
        if patch.address and (not is_callers(patch.address[0]) or patch.address[0] in provided)
    }


def _noting(change: Callable[..., None]) -> Callable[..., None]:
    def noting(target: object, name: str, *value: object) -> None:
        if not is_mock(target) and type(name) is str:
            maker = first_frame_outside(sys._getframe(1), _PATCHING_PACKAGES)
            # A decorator patches on pytest's behalf, with no frame of the test's yet.
            is_own = runs_callers_code(maker) or module_of(maker).startswith(("pluggy", "asyncio"))
            restores = sys._getframe(1).f_code.co_name in ("__exit__", "undo")
            _patches.note(target, name, restores=restores, by_caller=is_own)
        change(target, name, *value)

    return noting


@cache
def start() -> None:
    def hear_from(patcher: ModuleType) -> None:
        vars(patcher).update(setattr=_noting(setattr), delattr=_noting(delattr))

    for name in PATCHERS:
        listening.when_imported(name, hear_from)
    watch()
    lift(thorough=True)
    lower()
