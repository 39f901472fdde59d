"""The codec inside the jail: the module's objects stay here, and go out as handles."""

import abc
import collections
import collections.abc
import dataclasses
import importlib
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial, reduce
from pathlib import PosixPath, PurePosixPath
from types import ModuleType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec import specials, wire
from pytest_jail.remote.codec.decoder import Codec
from pytest_jail.remote.codec.plain import CODES, KINDS, base_code
from pytest_jail.remote.codec.shared import Link
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.lent import mocks, open_files
from pytest_jail.remote.lent.instances import StandIns
from pytest_jail.remote.lent.standard_input import BorrowedInput

__builtins__ = UNPATCHED
_HERE = os.path.dirname(os.path.dirname(__file__))
_TRACEBACK_FRAMES = 30
_TRACEBACK_CHARACTERS = 20_000
#: Content that no container has.
_UNSEEN = [object()] * 2
_ABSTRACT_BASES = ("Sequence", "MutableSequence", "Mapping", "MutableMapping", "Set", "MutableSet")


def is_ours(filename: str) -> bool:
    return filename.startswith((_HERE, "<frozen importlib")) or filename == importlib.__file__


def format_traceback(error: BaseException) -> str:
    """The exception as Python would print it, without the server's frames. Empty if there are no others."""
    frames = [it for it in traceback.walk_tb(error.__traceback__) if not is_ours(it[0].f_code.co_filename)]
    if not frames and not isinstance(error, SyntaxError):
        return ""
    lines = traceback.StackSummary.extract(iter(frames[-_TRACEBACK_FRAMES:])).format()
    lines += traceback.format_exception_only(error)
    return "Traceback (most recent call last):\n" + "".join(lines)[:_TRACEBACK_CHARACTERS].rstrip()


class InsideCodec(Codec):
    def __init__(self, ask: Callable[..., Any]) -> None:
        super().__init__(inside=True)
        self._ask = ask
        #: The top-level names of the untrusted modules.
        self.modules: Collection[str] = ()
        #: Rewrites a traceback's places in a notebook.
        self.by_cell: Callable[[str], str] = str
        self._objects: dict[int, Any] = {}
        self._handles: dict[int, int] = {}
        self._count = 0
        self._descriptions: list[Any] = []
        #: Stand-ins for what the caller lent, and their numbers by identity.
        self._borrowed: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        #: The stand-ins for objects are held weakly, so that the links to their attributes can end.
        self._lent_objects: dict[int, weakref.ref[Any]] = {}
        self._shapes: dict[int, Any] = {}
        self._stand_ins = StandIns(self._use, lambda: self.busy)

    def describe(self, error: BaseException) -> str:
        return self.by_cell(format_traceback(error))

    def news(self) -> list[Any]:
        return self._descriptions

    def hear(self, news: list[Any]) -> None:
        for handle in news:
            self._handles.pop(id(self._objects.pop(handle, None)), None)

    def _handle(self, value: object) -> int:
        handle = self._handles.get(id(value))
        if handle is None:
            handle = self._handles[id(value)] = self._count = self._count + 1
            self._objects[handle] = value
        return handle

    def encode_object(self, value: Any, depth: int) -> Any:
        cls: Any = type(value)
        if id(value) in self._numbers:
            return [wire.LENT, self._numbers[id(value)]]
        if issubclass(cls, type):
            if id(value) not in self._handles:
                self._descriptions.append(self._describe(value))
            return [wire.HANDLE, self._handles[id(value)]]
        if issubclass(cls, BaseException):
            return self._encode_error(value, depth)
        if cls is ModuleType and value.__name__.partition(".")[0] in self.modules:
            return [wire.MODULE, value.__name__]
        if cls is PosixPath:
            return self.encode_plain(value, CODES[PurePosixPath], depth)
        code, hashed = base_code(cls), None
        if code is None and self.keyed and cls.__hash__ not in (None, object.__hash__):
            try:
                hashed = hash(value)
            except Exception:
                hashed = None
        node = [wire.OBJECT, self._handle(value), self.encode(cls, depth), hashed, None]
        if code is not None:
            node[4] = self.encode_plain(value, code, depth)
        return node

    def _describe(self, cls: type) -> list[Any]:
        bases = [self.encode(base, 0) for base in cls.__bases__ if base not in (object, BaseException)]
        code = base_code(cls)
        base = object if code is None else KINDS[code].type
        if issubclass(cls, BaseException):
            base = next(it for it in cls.__mro__ if it.__module__ == "builtins")
        defined: dict[str, object] = {}
        for it in reversed(cls.__mro__):
            if it not in base.__mro__:
                defined.update(vars(it))
        if "__missing__" in defined:
            defined.setdefault("__getitem__", True)
        # What the mirror must not take from its own bases: special methods, and a plain type's other ones.
        overrides = [
            name
            for name, it in defined.items()
            if it is not None and (name in specials.METHODS or (name[:1] != "_" and hasattr(base, name)))
        ]
        fields = None
        if dataclasses.is_dataclass(cls):
            frozen = cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
            fields = [bool(frozen), *(field.name for field in dataclasses.fields(cls))]
        traits = [name for name in _ABSTRACT_BASES if getattr(collections.abc, name) in cls.__mro__]
        traits += ["unhashable"] * (cls.__hash__ is None) + ["members"] * hasattr(type(cls), "__iter__")
        if issubclass(cls, BaseException) and not issubclass(cls, Exception | SystemExit):
            packages = {it.__module__.partition(".")[0] for it in cls.__mro__[:-2]}
            traits.append("raisable" if packages and packages.issubset(self.modules) else "exits")
        traits += ["ABC"] * (abc.ABC in cls.__mro__) + ["abstract"] * inspect.isabstract(cls)
        names = [str(cls.__module__), cls.__qualname__, cls.__name__]
        return [self._handle(cls), names, bases, overrides, traits, fields]

    def _encode_error(self, error: BaseException, depth: int) -> list[Any]:
        cls, arguments = type(error), error.args
        if isinstance(error, OSError) and error.filename is not None and len(arguments) == 2:
            arguments = (*arguments, error.filename)
        attributes = {}
        if cls.__module__.partition(".")[0] not in self.modules:
            attributes = {name: it for name, it in vars(error).items() if name[:1] != "_"}
        if isinstance(error, ImportError):
            attributes["name"] = error.name
        cause = error.__cause__ if depth < 8 else None
        details = (arguments, tuple(attributes.items()), cause, self.describe(error))
        return [wire.ERROR, self._handle(error), self.encode(cls, depth), self.encode(details, depth + 1)]

    def decode_object(self, node: list[Any], depth: int) -> Any:
        tag, key = node[0], node[1]
        if tag == wire.HANDLE:
            value = self._objects[key]
            # A subclass of a mutable plain type brings the content that it has outside, or asks for ours.
            if node[2:] == [None]:
                kind = KINDS[base_code(type(value)) or 0]
                self.shared.remember(Link.of(self.shared.number_for(value), value, kind, _UNSEEN, False))
            elif node[2:] and node[2][0] != wire.AGAIN:
                self.decode_plain(node[2], depth, value=value)
            return value
        if tag == wire.MODULE:
            return sys.modules.get(key) or importlib.import_module(key)
        if tag == wire.IMPORTED:
            found: Any = reduce(getattr, node[2].split("."), importlib.import_module(key))
            return found(*[self.decode(it, depth + 1) for it in node[3:]]) if node[3:] else found
        if tag == wire.RECORD:
            return _record(key, tuple(node[2]))(*self.decode(node[3], depth))
        if node[2] == "object":
            return self._decode_lent_object(key, depth, *node[3:])
        details = [self.decode(part, depth + 1) for part in node[3:]]
        if key not in self._borrowed:
            stand_in = self._borrowed[key] = self._borrow(key, node[2], details)
            self._numbers[id(stand_in)] = key
        return self._borrowed[key]

    def _decode_lent_object(self, key: int, depth: int, cls: int, shape: Any, hashed: Any, state: Any) -> Any:
        if shape is not None:
            self._shapes[cls] = self.decode(shape, depth + 1)
        stand_in = self._lent_objects[key]() if key in self._lent_objects else None
        if stand_in is None:  # it comes before its state, which may lead back to it
            stand_in = self._stand_ins.make(*self._shapes[cls])
            self._lent_objects[key] = weakref.ref(stand_in, partial(self._forget, key, id(stand_in)))
            self._numbers[id(stand_in)] = key
        if hashed is not None:
            self._stand_ins.hashes[id(stand_in)] = hashed
        if state is not None:
            stand_in.__dict__ = self.decode(state, depth + 1)
        return stand_in

    def _forget(self, key: int, identity: int, reference: object) -> None:
        del self._lent_objects[key], self._numbers[identity]
        self._stand_ins.hashes.pop(identity, None)

    def _use(self, stand_in: object, *request: object) -> Any:
        if id(stand_in) not in self._numbers:
            raise CannotCross(f"the methods of the test's {type(stand_in).__name__} cannot cross to a copy")
        return self._ask("use", self._numbers[id(stand_in)], *request)

    def _borrow(self, number: int, role: str, details: list[Any]) -> object:
        ask = self._ask
        if role == "class":
            return type(details[0], tuple(details[1:]) or (Exception,), {"__module__": "caller"})
        if role == "error":
            cls, *arguments = details
            error = cls.__new__(cls, *arguments)
            try:
                next(it for it in cls.__mro__ if it.__module__ == "builtins").__init__(error, *arguments)
            except Exception:
                error.args = tuple(arguments)
            return error
        if role == "mock":
            return mocks.stand_in(details[0], details[1], details[2], partial(ask, "use", number))
        if role == "file":
            return open_files.stand_in(details[0], partial(ask, "use", number))
        if role == "input":
            return BorrowedInput(partial(ask, "use", number))
        if role == "iterator":
            return _BorrowedIterator(lambda: ask("next", number))

        def callback(*args: object, **kwargs: object) -> object:
            return ask("call", number, tuple(kwargs.items()) or None, *args)

        callback.__name__ = callback.__qualname__ = details[0]
        callback.__doc__ = details[1]
        return callback if details[2] else _BorrowedCallable(callback, partial(ask, "use", number))


class _BorrowedCallable:
    def __init__(self, callback: Callable[..., object], get: Callable[[str], object]) -> None:
        self.__callback, self.__get, self.__name__ = callback, get, callback.__name__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.__callback(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.__get(name)


class _BorrowedIterator(Iterator[object]):
    def __init__(self, advance: Callable[[], object]) -> None:
        self._advance = advance

    def __next__(self) -> object:
        return self._advance()


_RECORDS: dict[tuple[str, tuple[str, ...]], Any] = {}


def _record(name: str, fields: tuple[str, ...]) -> Any:
    if (name, fields) not in _RECORDS:
        _RECORDS[name, fields] = collections.namedtuple(name, fields, rename=True)
    return _RECORDS[name, fields]
