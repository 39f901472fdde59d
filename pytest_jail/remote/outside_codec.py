"""The codec outside the jail. It builds plain values and proxies, and looks up and runs nothing else."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from sys import getrefcount
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from pytest_jail.remote.callers import is_mock
from pytest_jail.remote.codec import wire
from pytest_jail.remote.codec.decoder import Codec
from pytest_jail.remote.codec.plain import CODES, KINDS, base_code
from pytest_jail.remote.conduct import INDIRECT, Arrival
from pytest_jail.remote.errors import CannotCross, TracebackInJail
from pytest_jail.remote.lent import instances, mocks, open_files
from pytest_jail.remote.lent.standard_input import Input
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.mirrors import Description, is_standard, make_mirror, standard_exception
from pytest_jail.remote.proxies.modules import RemoteModule
from pytest_jail.remote.proxies.mute import Mute
from pytest_jail.remote.proxies.objects import Mirror, Proxy, is_remote
from pytest_jail.text import printable

MAX_CLASSES = 10_000
#: Functions of these modules are the same inside, where they run faster and can reach nothing of ours.
_PURE_MODULES = frozenset({"builtins", "math", "_operator"})
_set = object.__setattr__


class Saved(NamedTuple):
    objects: dict[int, Any]
    lent: list[tuple[Any, str]]
    confined: set[int]
    links: list[Any]
    ended: list[int]
    released: list[int]


class OutsideCodec(Codec):
    def __init__(self, session: Peer) -> None:
        super().__init__(inside=False)
        self._session = session
        #: Proxies, mirrors and real exception classes, by handle.
        self._objects: dict[int, Any] = {}
        self._released: list[int] = []
        self._until_sweep = 0
        self._classes = 0
        #: Mirrors that came straight from a module, so that a later jail can take them over.
        self._imported: dict[tuple[str, str], Mirror] = {}
        #: What the inside may refer to, each with its role. questions.py has what a role allows.
        self.lent: list[tuple[Any, str]] = []
        self.numbers: dict[int, int] = {}
        #: Those that came from a patch, which the test did not hand to the module itself.
        self.confined: set[int] = set()
        self._is_confining = False
        #: The lent objects, by the identity of their ``__dict__``.
        self._owners: dict[int, Any] = {}
        #: The module's objects in the last message.
        self.arrivals: list[Arrival] = []

    def save(self) -> Saved:
        links = self.shared
        lent = [*self.lent], set(self.confined)
        return Saved(dict(self._objects), *lent, links.save(), [*links.ended], [*self._released])

    def restore(self, saved: Saved) -> None:
        self._objects, self._released, self._classes = dict(saved.objects), [*saved.released], 0
        self.lent, self.confined = [*saved.lent], set(saved.confined)
        self.numbers = {id(value): number for number, (value, _) in enumerate(self.lent)}
        self._owners = {}
        for value in (value for value, role in self.lent if role == "object"):
            self._note_owner(value)
        self.busy = True  # refilling a set hashes proxies, and there is no jail to ask
        try:
            self.shared.restore(saved.links)
        finally:
            self.busy = False
        self.shared.ended |= dict.fromkeys(saved.ended)

    @contextmanager
    def confining(self, is_confining: bool) -> Iterator[None]:
        """Whatever is lent meanwhile is confined."""
        was_confining, self._is_confining = self._is_confining, is_confining
        try:
            yield
        finally:
            self._is_confining = was_confining

    def note_origin(self, value: object, module: str, name: str) -> None:
        if isinstance(value, Mirror):
            value._jail_taken, value._jail_class_origin = True, (module, name)
            self._imported[value.__module__, value.__qualname__] = value
        elif isinstance(value, Proxy):
            _set(value, "_jail_origin", (module, name))

    def news(self) -> list[Any]:
        """The handles of proxies that nobody holds any more."""
        self._until_sweep -= 1
        if self._until_sweep < 0:
            objects = self._objects
            self._until_sweep = len(objects) // 2
            for handle in [handle for handle in objects if getrefcount(objects[handle]) <= 2]:
                del objects[handle]
                self._released.append(handle)
        return self._released

    def hear(self, news: list[Any]) -> None:
        self._classes += len(news)
        if self._classes > MAX_CLASSES:
            raise CannotCross(f"objects of more than {MAX_CLASSES:,} classes cannot cross")
        for handle, (module, qualname, name), bases, *rest in news:
            is_exit = (module, qualname) == ("builtins", "SystemExit")
            cls = self._session.exit_class if is_exit else standard_exception(module, qualname)
            earlier = self._imported.get((module, qualname))
            if cls is None and earlier is not None and not self._is_live(earlier, earlier._jail_class_handle):
                cls = earlier
                cls._jail_class_handle = handle
            if cls is None:
                parents = [self.decode(base, 0) for base in bases[:100]]
                cls = make_mirror(self._session, handle, Description(module, qualname, name, parents, *rest))
            self._objects[handle] = cls

    def _is_live(self, value: object, handle: int) -> bool:
        return self._objects.get(handle) is value

    def encode_object(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if isinstance(cls, Mirror) and value._jail_handle is not None:
            node = self._reference(value, value._jail_handle, value._jail_origin)
            code = CODES.get(value._jail_base)
            if code is not None and KINDS[code].fill and node[0] == wire.HANDLE:
                link = self.shared.link_of(value)
                if link is None or link.changed():
                    node.append(link and self.encode_plain(value, code, depth))
            return node
        if isinstance(value, Mirror):
            return self._reference(value, value._jail_class_handle, value._jail_class_origin)
        if issubclass(cls, Mute):
            return self.encode(value.jail_crossing(), depth)
        if cls is Input:
            return self._lend(value, "input", depth)
        if is_mock(value):
            if hasattr(cls, "__get__"):  # a PropertyMock
                return self.encode(property(lambda instance: value()), depth)
            return self._lend(value, "mock", depth, cls.__name__, *mocks.specials_of(value))
        if cls in (staticmethod, classmethod, property):
            function = value.fget if cls is property else value.__func__
            return [wire.IMPORTED, "builtins", cls.__name__, self.encode(function, depth + 1)]
        if cls is RemoteModule and value._jail_session is self._session:
            return [wire.MODULE, value.__name__]
        if cls.__name__ == "LocalPath" and isinstance(value, os.PathLike):  # pytest's tmpdir
            value = Path(value)
        if isinstance(value, PurePath):
            if isinstance(value, Path):
                return [wire.IMPORTED, "pathlib", "Path", str(value)]
            return self.encode_plain(value, CODES[PurePosixPath], depth)
        if cls is re.Pattern:
            return [wire.IMPORTED, "re", "compile", value.pattern, int(value.flags)]
        if (code := base_code(cls)) is not None:
            if isinstance(value, tuple) and hasattr(cls, "_fields"):
                return [wire.RECORD, cls.__name__, [*cls._fields], self.encode_plain(value, code, depth)]
            return self.encode_plain(value, code, depth)
        return self._encode_callers(value, depth)

    def _reference(self, value: Any, handle: int, origin: tuple[str, str] | None) -> list[Any]:
        if value._jail_session is self._session:
            if self._is_live(value, handle):
                return [wire.HANDLE, handle]
            if origin:
                return [wire.IMPORTED, *origin]
        name = value.__name__ if isinstance(value, Mirror) else f"{type(value).__name__} object"
        raise CannotCross(
            f"this {name} belongs to another jail, so it cannot cross into this one. Each test gets a fresh "
            "jail: build what tests share at import, in setUpClass or in a fixture of a wider scope"
        )

    def _encode_callers(self, value: Any, depth: int) -> list[Any]:
        """Something of the caller's that is no plain value."""
        cls: Any = type(value)
        if isinstance(value, AssertionError):  # whose message holds the expected value
            return self._lend(value, "error", depth, type(value))
        if isinstance(value, BaseException):
            try:
                return self._lend(value, "error", depth, type(value), *value.args)
            except CannotCross:
                return self._lend(value, "error", depth, type(value))
        if isinstance(value, type) and issubclass(value, BaseException):
            if is_standard(value) or value.__module__ == "builtins":
                return [wire.IMPORTED, value.__module__, value.__qualname__]
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            return self._lend(value, "class", depth, value.__name__, *bases)
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if type(value) in (BuiltinFunctionType, type) and module in _PURE_MODULES:  # noqa: SIM102
            if getattr(sys.modules[module], name or "", None) is value:
                return [wire.IMPORTED, module, name]
        if open_files.is_file(value):
            return self._lend(value, "file", depth, open_files.is_text(value))
        if callable(value):
            doc = value.__doc__ if isinstance(value.__doc__, str) else None
            is_function = isinstance(name, str) and not isinstance(value, type)
            title = name if isinstance(name, str) else type(value).__name__
            return self._lend(value, "call", depth, title, doc if is_function else None, is_function)
        if isinstance(value, Iterator) and value is not sys.__stdin__:
            return self._lend(value, "iterator", depth)
        if members := instances.members_of(cls):
            # A class is described once in a message, and after that stands for itself as a number.
            is_new, key = id(cls) not in self.said, self.said.setdefault(id(cls), id(cls))
            shape = (cls.__name__, members, cls.__hash__ is None) if is_new else None
            hashed = hash(value) if self.keyed and "__hash__" in members[0] else None
            node = self._lend(value, "object", depth, key, shape, hashed, getattr(value, "__dict__", None))
            self._note_owner(value)
            return node
        raise CannotCross(
            f"a {type(value).__name__} object cannot cross into the jail: only plain values, callables, "
            "iterators, open files, exceptions, and objects of the module's or the tests' own classes can"
        )

    def _note_owner(self, value: object) -> None:
        if hasattr(value, "__dict__"):
            self._owners[id(vars(value))] = value

    def _lend(self, value: object, role: str, depth: int, *details: object) -> list[Any]:
        nodes = [self.encode(detail, depth + 1) for detail in details]
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.lent)
            self.lent.append((value, role))
        if self._is_confining:
            self.confined.add(self.numbers[id(value)])
        return [wire.LENT, self.numbers[id(value)], role, *nodes]

    def decode_updates(self, nodes: list[Any]) -> None:
        count = len(self.arrivals)
        super().decode_updates(nodes)
        self._came_indirectly(count)

    def _came_indirectly(self, since: int) -> None:
        self.arrivals[since:] = [(INDIRECT, value) for _, value in self.arrivals[since:]]

    def decode_plain(self, node: list[Any], depth: int, cls: Any = None, value: Any = None) -> Any:
        if node[0] == CODES[defaultdict] and type(node[2]) is list and node[2][0] == wire.OBJECT:
            count = len(self.arrivals)
            value = super().decode_plain(node, depth, cls, value)
            factory = KINDS[node[0]].parts(value)[0]  # which is no part of its value
            self.arrivals[count:] = [it for it in self.arrivals[count:] if it[1] is not factory]
            return value
        link = self.shared.by_number.get(node[1]) if self._owners else None
        if link is None or (owner := self._owners.get(id(link.value))) is None:
            return super().decode_plain(node, depth, cls, value)
        earlier = dict(vars(owner))
        try:
            return super().decode_plain(node, depth, cls, value)
        finally:
            instances.refuse_overrides(owner, earlier)

    def decode_object(self, node: list[Any], depth: int) -> Any:
        tag, key = node[0], node[1]
        if tag == wire.LENT:
            value, role = self.lent[key]
            return value.stream if role == "input" and not value.is_real else value
        if tag == wire.OBJECT:
            value = self._decode_proxy(node, depth)
        elif tag == wire.ERROR:
            value = self._decode_error(node, depth)
        elif tag == wire.MODULE:
            value = self._session.module(key)
        elif tag == wire.HANDLE and isinstance(self._objects[key], type):
            value = self._objects[key]
        else:
            raise ValueError("an unknown tag")
        if tag == wire.MODULE or is_remote(value):
            self.arrivals.append((depth, value))
        return value

    def _class(self, node: list[Any]) -> Any:
        return wire.WELL_KNOWN[node[1]] if node[0] == wire.NAMED else self._objects[node[1]]

    def _decode_proxy(self, node: list[Any], depth: int) -> Any:
        _, handle, class_node, hashed, plain = node
        cls = self._class(class_node)
        if cls is object:  # a bare sentinel
            cls = self._bare_object()
        base = cls._jail_base
        proxy = self._objects.get(handle)
        if type(proxy) is not cls:
            proxy = None
        if base is object:
            proxy = object.__new__(cls) if proxy is None else proxy
            if type(hashed) is int:
                _set(proxy, "_jail_hash", hashed)
        elif plain[0] == wire.AGAIN:
            return self.decode(plain, depth)
        elif CODES[base] not in (plain[0], ~plain[0]):
            raise TypeError("a value that does not fit its class")
        elif proxy is None or KINDS[CODES[base]].fill:
            proxy = self.decode_plain(plain, depth, cls, proxy)
        else:
            self.decode_plain(plain, depth)  # for the containers in it
        _set(proxy, "_jail_handle", int(handle))
        self._objects[handle] = proxy
        return proxy

    def _bare_object(self) -> Any:
        if 0 not in self._objects:
            description = Description("builtins", "object", "object", [], [], [], None)
            self._objects[0] = make_mirror(self._session, 0, description)
        return self._objects[0]

    def _decode_error(self, node: list[Any], depth: int) -> BaseException:
        _, handle, class_node, details = node
        cls = self._class(class_node)
        count = len(self.arrivals)
        arguments, attributes, cause, text = self.decode(details, depth + 1)
        self._came_indirectly(count)
        if not (
            isinstance(cls, type) and issubclass(cls, Exception | SystemExit) and type(arguments) is tuple
        ):
            raise TypeError("an exception that is none")
        if isinstance(cls, Mirror) and type(self._objects.get(handle)) is cls:
            return self._objects[handle]
        error = _instantiate(cls, arguments)
        if isinstance(cls, Mirror):
            _set(error, "_jail_handle", int(handle))
            self._objects[handle] = error
        else:
            self._released.append(int(handle))
            for name, value in attributes:
                if name[:1] != "_" and (not hasattr(cls, name) or (name == "name" and type(value) is str)):
                    _set(error, name, value)
        if isinstance(cause, Exception):
            error.__cause__ = cause
        if type(text) is str and text:
            error.__context__ = TracebackInJail("\n" + printable(text[:50_000]))
            if error.__cause__ is not None and isinstance(cause.__context__, TracebackInJail):
                cause.__context__.args = (cause.__context__.args[0] + "\n" + error.__context__.args[0],)
        return error


def _instantiate(cls: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Only a built-in exception's constructor gets to see the arguments."""
    builtin: Any = next(
        it for it in cls.__mro__ if it.__module__ == "builtins" and not isinstance(it, Mirror)
    )
    if issubclass(cls, SyntaxError) and len(arguments) == 2 and type(arguments[1]) is tuple:
        # A report would indent by the offset, and might read the named file out here.
        filename, line, _, text = (*arguments[1], None, None, None, None)[:4]
        name = printable(str(filename).rpartition("/")[2])
        arguments = (str(arguments[0]), (f"<{name}>", int(line or 0), None, printable(str(text or ""))))
    try:
        error: BaseException = builtin.__new__(cls, *arguments)
        builtin.__init__(error, *arguments)
    except TypeError, ValueError:
        error = builtin.__new__(cls)
        error.args = arguments
    return error
