"""Finding the mutable objects that a piece of code will read, and telling later whether they have changed.

The search goes by name. From a function it follows the globals and cells that the function loads, and from an
object the attributes and methods that any function on the way loads. It is bounded, so it can miss a record.
"""

import collections
import contextlib
import dataclasses
import dis
import functools
import io
import itertools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pytest

from pytest_jail.plugin.compat.known import package_of

_MOST_OBJECTS, _MOST_ITEMS, _NEWEST_ITEMS, _DEEPEST = 400, 2000, 10, 8
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_NEVER_ENTERED = frozenset(("_pytest", "pytest", "pluggy", "pytest_jail", "logging", "threading", "pathlib"))
_LIBRARIES = (os.path.dirname(os.__file__), "<frozen")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_CHECKING = re.compile(r"AssertionError|fail|exit|(assert|verify|check)\w*")
_LOADS_A_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_GLOBAL", "STORE_FAST_LOAD_FAST")
#: Python calls these without naming them.
_IMPLICIT = ("__len__", "__bool__", "__iter__", "__getitem__", "__str__", "__repr__", "__exit__")


class Reads(NamedTuple):
    variables: frozenset[str]
    attributes: frozenset[str]
    #: Whether the code can fail the run on what it reads.
    checks: bool


@functools.cache
def reads_of(code: types.CodeType, after: int = -1) -> Reads:
    """What the instructions past that offset load, and those of the functions that the code defines."""
    variables, attributes, checks = set[str](), set[str](), False
    for it, following in itertools.pairwise(dis.get_instructions(code)):
        if it.offset <= after:
            continue
        if it.opname.startswith(_LOADS_A_VARIABLE) and following.argval != "clear":
            variables.update(it.argval if isinstance(it.argval, tuple) else [it.argval])
        elif it.opname == "LOAD_ATTR" or (it.opname == "LOAD_CONST" and type(it.argval) is str):
            attributes.add(it.argval)  # a string may be a name for getattr
        elif isinstance(it.argval, types.CodeType):
            inner = reads_of(it.argval)
            variables |= inner.variables
            attributes |= inner.attributes
            checks |= inner.checks
        checks |= following.opname == "RAISE_VARARGS" and bool(following.arg)
        checks |= it.opname == "STORE_ATTR" and it.argval == "exitstatus"
        checks |= it.opname == "LOAD_ATTR" and bool(_CHECKING.fullmatch(it.argval))
    return Reads(frozenset(variables), frozenset(attributes), checks)


class Search:
    """Where to start, and what earlier snapshots have learned of the code."""

    def __init__(self, roots: Iterable[tuple[str, object]], package: str, holders: Iterable[Any]) -> None:
        """``package`` counts as the code's own wherever it is installed. ``holders`` are pytest's objects."""
        self.roots = list(roots)
        self.package = package
        self.holders = list(holders)
        self.attributes = set(_IMPLICIT)
        self.checks = False

    def is_own(self, thing: object) -> bool:
        """Whether a frame, function, class or module is the project's, and not a library's."""
        if isinstance(thing, types.FrameType):
            name, file = str(thing.f_globals.get("__name__")), thing.f_code.co_filename
        elif isinstance(thing, types.FunctionType):
            name, file = str(thing.__globals__.get("__name__")), thing.__code__.co_filename
        else:
            name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
            # A module with no file is built in. A test file need not be among the modules at all.
            file = (
                getattr(sys.modules[name], "__file__", None) or _LIBRARIES[0] if name in sys.modules else ""
            )
        package = name.partition(".")[0]
        if package in _NEVER_ENTERED or package == self.package:
            return package not in _NEVER_ENTERED
        return not file.startswith(_LIBRARIES) and not _INSTALLED.search(file)


class _Entry(NamedTuple):
    label: str
    read: Callable[[], list[object]]
    before: list[object]


class Snapshot:
    """Shallow copies of what a search finds. They keep old values alive, so identity tells of a change."""

    def __init__(self, search: Search, *more_holders: Any) -> None:
        self._search = search
        self._entries: list[_Entry] = []
        self._seen: set[int] = set()
        self._holders = [*search.holders, *more_holders]
        #: Each with its label and depth, and whether all of its attributes count.
        self._queue = collections.deque((label, it, 0, False) for label, it in search.roots)
        self._drain()
        for holder in self._holders:
            self._add_names(vars(holder), search.attributes - _standard_names(holder.__class__), "", 0, False)
        self._drain()

    def changed(self) -> list[str]:
        """The labels of what has changed."""
        labels = []
        for label, read, before in self._entries:
            with contextlib.suppress(RuntimeError):  # another thread is changing it
                if len(now := read()) != len(before) or not all(map(_is_same, before, now)):
                    labels.append(label or _changed_name(before, now))
        return list(dict.fromkeys(labels))

    def __len__(self) -> int:
        return len(self._entries)

    def _drain(self) -> None:
        while self._queue and len(self._seen) < _MOST_OBJECTS:
            label, value, depth, whole = self._queue.popleft()
            if type(value) not in _SCALARS and depth <= _DEEPEST and id(value) not in self._seen:
                self._seen.add(id(value))
                with contextlib.suppress(Exception):  # a proxy or a metaclass may run any code
                    self._visit(label, value, depth + 1, whole)

    def _add(self, label: str, read: Callable[[], list[object]], depth: int, whole: bool) -> None:
        self._entries.append(entry := _Entry(label, read, read()))
        self._queue += ((label, it, depth, whole) for it in entry.before[-2 * _NEWEST_ITEMS :])

    def _add_names(
        self,
        namespace: Mapping[str, object],
        names: Iterable[str] | None,
        label: str,
        depth: int,
        whole: bool,
    ) -> None:
        """``names`` of None stands for all. Without a ``label``, each value goes by its own name."""
        wanted = None if names is None else frozenset(names)

        def read() -> list[object]:
            found = sorted(namespace.keys() if wanted is None else namespace.keys() & wanted)
            return [part for name in found for part in (name, namespace[name])]

        self._entries.append(entry := _Entry(label, read, read()))
        pairs = zip(entry.before[::2], entry.before[1::2], strict=True)
        self._queue += ((label or str(name), value, depth, whole) for name, value in pairs)

    def _visit(self, label: str, value: Any, depth: int, whole: bool) -> None:
        search, kind = self._search, type(value)
        if issubclass(kind, dict | list | set | tuple | collections.deque | bytearray):
            self._add(label, functools.partial(_items, value), depth, True)
        elif issubclass(kind, io.StringIO | io.BytesIO):
            self._add(label, lambda: [value.closed or value.tell()], depth, False)
        elif kind is types.GeneratorType or kind is types.AsyncGeneratorType:
            self._visit_generator(value, depth)
        elif kind is types.FunctionType:
            self._visit_function(value, depth)
        elif kind is types.CellType:
            self._add(label, lambda: _contents(value), depth, whole)
        elif kind is pytest.StashKey:
            for stash in (holder.stash for holder in self._holders):
                self._add(label, functools.partial(_stashed, stash, value), depth, whole)
        elif kind is functools.partial:
            self._queue += (
                (label, it, depth, whole) for it in (value.func, *value.args, *value.keywords.values())
            )
        elif kind is types.MethodType:
            search.attributes.add(value.__name__)
            self._queue += ((label, it, depth, whole) for it in (value.__func__, value.__self__))
        elif issubclass(kind, classmethod | staticmethod | property):
            self._queue.append((label, getattr(value, "__func__", None) or value.fget, depth, whole))
        elif issubclass(kind, type | types.ModuleType):
            for owner in filter(search.is_own, getattr(value, "__mro__", [value])):
                self._add_names(vars(owner), search.attributes, "", depth, False)
        elif package_of(kind) not in _NEVER_ENTERED:
            self._visit_instance(label, value, depth, whole)

    def _note(self, reads: Reads, namespace: Mapping[str, object], depth: int) -> None:
        self._search.attributes |= reads.attributes
        self._search.checks |= reads.checks
        self._add_names(namespace, reads.variables, "", depth, False)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if self._search.is_own(function):
            self._note(reads := reads_of(function.__code__), function.__globals__, depth)
            self._queue += ((name, cells[name], depth, False) for name in cells.keys() & reads.variables)
        else:  # a decorator, or a plugin's way to finish an asynchronous fixture
            inner = (types.FunctionType, types.AsyncGeneratorType, types.GeneratorType)
            contents = (it for cell in cells.values() for it in _contents(cell))
            self._queue += (("", it, depth, False) for it in contents if type(it) in inner)

    def _visit_generator(self, generator: Any, depth: int) -> None:
        import gc

        frame = getattr(generator, "gi_frame", None) or getattr(generator, "ag_frame", None)
        if frame is None:
            return
        reads, variables = reads_of(frame.f_code, frame.f_lasti), dict(frame.f_locals)
        stack = [*gc.get_referents(generator), *gc.get_referents(frame)]
        cells = {id(it): cell for cell in stack if type(cell) is types.CellType for it in _contents(cell)}
        found = [
            (name, cells.get(id(variables[name]), variables[name]))
            for name in variables.keys() & reads.variables
        ]
        if self._search.is_own(frame):
            self._note(reads, frame.f_globals, depth)
        else:  # such as pytest's own fixture around tearDownClass
            found = [(name, it) for name, it in found if callable(it) or type(it) is types.CellType]
        # An open ``with`` block has left its manager's __exit__ on the stack, and then the manager.
        for function, manager in itertools.pairwise(stack):
            if type(function) is types.FunctionType and function.__name__ == "__exit__":
                found.append((type(manager).__name__, types.MethodType(function, manager)))
        self._queue += ((name, it, depth, False) for name, it in found)

    def _visit_instance(self, label: str, value: Any, depth: int, whole: bool) -> None:
        search, kind = self._search, type(value)
        if is_own := search.is_own(kind):
            self._queue.append((label, kind, depth - 1, False))
        members = [
            vars(base)[name] for base in kind.__mro__ for name in vars(base).keys() & search.attributes
        ]
        if not is_own and any(_asserts(kind, it) for it in members):
            search.checks = whole = True
        elif isinstance(value, contextlib._GeneratorContextManager):
            self._queue.append((label, value.gen, depth, False))
        is_data = (
            dataclasses.is_dataclass(kind) or kind is types.SimpleNamespace or package_of(kind) == "queue"
        )
        has_property = not is_own and package_of(kind) == "unittest"  # a mock's counts are properties
        whole = is_data or has_property or (whole and (is_own or search.checks))
        if hasattr(value, "__dict__"):
            self._add_names(vars(value), None if whole else search.attributes, label, depth, whole)
        if slots := [it for it in members if type(it) is types.MemberDescriptorType]:
            self._add(label, lambda: [getattr(value, it.__name__, None) for it in slots], depth, whole)


def _asserts(kind: type, member: object, depth: int = 2) -> bool:
    """Whether a library's method raises AssertionError on purpose, itself or through its neighbours."""
    names = getattr(getattr(member, "__code__", None), "co_names", ())
    if "AssertionError" in names or getattr(member, "__name__", "").startswith(("assert", "verify")):
        return True
    return bool(depth) and any(_asserts(kind, getattr(kind, name, None), depth - 1) for name in names)


@functools.cache
def _standard_names(kind: type) -> frozenset[str]:
    """The attributes that pytest itself gives to such an object."""
    methods = (it for base in kind.__mro__ for it in vars(base).values() if type(it) is types.FunctionType)
    return frozenset(dir(kind)).union(*(it.__code__.co_names for it in methods))


def _items(container: Any) -> list[object]:
    """The length and the newest items. A subclass's own methods may do anything, so they are passed over."""
    base: Any = next(it for it in type(container).__mro__ if it.__module__ in ("builtins", "collections"))
    newest: Iterator[object]
    if isinstance(container, dict):
        newest = itertools.chain.from_iterable(reversed(dict.items(container)))
    else:
        newest = base.__iter__(container) if isinstance(container, set) else reversed(container)
    return [base.__len__(container), *list(itertools.islice(newest, _MOST_ITEMS))[::-1]]


def _contents(cell: types.CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _stashed(stash: pytest.Stash, key: pytest.StashKey[object]) -> list[object]:
    return [stash.get(key, None)]


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _SCALARS and old == new)


def _changed_name(before: list[object], now: list[object]) -> str:
    old, new = (dict(zip(it[::2], it[1::2], strict=True)) for it in (before, now))
    return next(str(name) for name in {**old, **new} if not _is_same(old.get(name, old), new.get(name, new)))
