"""Stand-ins for the objects and classes that stay in the jail.

Each class inside gets a mirror: a real class with the mirrors of its bases, whose instances pass
operations on. So ``isinstance`` and ``except`` are decided outside. The mirror of a subclass of a
plain type, or of an exception, really is one, and its instances hold the plain value.

A proxy's own state is in attributes named ``_jail_*``, which never cross.
"""

import sys
from abc import ABCMeta
from collections import UserDict, UserList
from collections.abc import Callable, Generator, Mapping, Set
from typing import Any, NoReturn

from pytest_jail.errors import JailError, Killed
from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec import specials
from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.library_classes import real_class
from pytest_jail.remote.proxies.namespaces import Namespace, wants_namespace
from pytest_jail.text import printable

__builtins__ = UNPATCHED
__tracebackhide__ = True
_own_namespace = vars(type)["__dict__"].__get__
_GONE = (Killed, JailError, Misbehaved, CannotCross)


def stays_outside(name: str) -> bool:
    """Whether an attribute is ours, pytest's or Python's, so that the module gets no say in it."""
    if name.startswith("__") and name.endswith("__"):
        return name not in specials.ATTRIBUTES
    return name.startswith(("_jail_", "_abc_", "_pytest", "pytest"))


def is_remote(value: object) -> bool:
    return isinstance(type(value), Mirror) or isinstance(value, Mirror)


def get_attribute(target: Any, name: str) -> Any:
    if stays_outside(name):
        raise AttributeError(name)
    value = target._jail_session.request("getattr", target, name)
    if name == "__doc__" and type(value) is str:
        target._jail_session.guard.show(value)
    return value


def signature_of(target: Any) -> object:
    from inspect import Parameter, Signature

    try:
        return Signature(
            [
                Parameter(name, kind, default=default[0] if default else Parameter.empty)
                for name, kind, default in target._jail_session.request("signature", target)
            ]
        )
    except TypeError, ValueError:
        raise AttributeError("__signature__") from None


class Mirror(ABCMeta):
    """The type of every mirror."""

    _jail_session: Peer
    _jail_class_handle: int
    #: The test took the class from the module itself.
    _jail_taken: bool
    #: The module and name that it came from, if so.
    _jail_class_origin: tuple[str, str] | None

    _jail_is_mirror = True

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Mirror:
        if "_jail_class_handle" not in namespace:
            next(it for it in bases if isinstance(it, Mirror))._jail_session.refuse(
                f"class {name} cannot extend a class of the untrusted module, whose code stays in the jail; "
                "`pytest-jail grade --same-process` runs such tests"
            )
        return super().__new__(mcs, name, bases, namespace)

    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

    def __eq__(cls, other: object) -> bool:
        """So that ``type(axes) == Axes``."""
        return cls is other or (isinstance(other, type) and real_class(cls) is other)

    __hash__ = type.__hash__

    def __call__(cls, /, *args: object, **kwargs: object) -> Any:
        return cls._jail_session.call(cls, args, kwargs)

    def __getattr__(cls, name: str) -> Any:
        value = signature_of(cls) if name == "__signature__" else get_attribute(cls, name)
        if isinstance(value, Mirror) and cls._jail_taken:
            value._jail_taken = True
        return value

    def __setattr__(cls, name: str, value: object) -> None:
        if stays_outside(name):
            super().__setattr__(name, value)
        else:
            cls._jail_session.request("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        cls._jail_session.request("delattr", cls, name)

    def __dir__(cls) -> list[str]:
        return names_in(cls)

    @property  # type: ignore[misc]
    def __dict__(cls) -> Any:  # type: ignore[override]
        return Namespace(cls) if wants_namespace(sys._getframe(1)) else _own_namespace(cls)


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: object) -> Any:
        return self._jail_session.request("special", name, self, *args)

    return method


class MirrorWithMembers(Mirror):
    """The type of an enum's mirror."""

    __iter__ = _passed_on("__iter__")
    __reversed__ = _passed_on("__reversed__")
    __len__ = _passed_on("__len__")
    __getitem__ = _passed_on("__getitem__")
    __contains__ = _passed_on("__contains__")

    def __bool__(cls) -> bool:
        return True


def names_in(target: Any) -> list[str]:
    return [name for name in target._jail_session.request("dir", target) if type(name) is str]


class Proxy:
    """The last base of every mirror."""

    _jail_session: Peer
    _jail_taken: bool
    #: The plain type or real exception that it extends, else ``object``.
    _jail_base: Any
    #: None for a value that the plain type's own code made out here.
    _jail_handle: int | None = None
    _jail_hash: int | None = None
    #: The module and name that it came from, if straight from one.
    _jail_origin: tuple[str, str] | None = None
    #: It is an exception that would end or skip a run.
    _jail_exits = False

    def __getattr__(self, name: str) -> Any:
        if self._jail_handle is None:
            raise AttributeError(name)
        return signature_of(self) if name == "__signature__" else get_attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._jail_handle is None or stays_outside(name):
            object.__setattr__(self, name, value)
        else:
            self._jail_session.request("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._jail_session.request("delattr", self, name)

    def __dir__(self) -> list[str]:
        return names_in(self)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        try:
            return self._jail_session.request("vars", self)
        except TypeError:
            raise AttributeError("__dict__") from None

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise CannotCross(f"a {type(self).__name__} stays in the jail, so it cannot be pickled outside")


class Attribute:
    """An attribute that the mirror would otherwise find in its own bases."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any) -> Any:
        if self._name == "__doc__":
            try:
                return get_attribute(owner if instance is None else instance, "__doc__")
            except _GONE:
                return None
        if instance is None:
            return get_attribute(owner, self._name)
        # A method such as startswith() is handed the expected value, as an operator is.
        if self._name in specials.CONTAINER_METHODS or _taken(instance):
            return get_attribute(instance, self._name)
        return getattr(instance._jail_base, self._name).__get__(instance, owner)


def _taken(value: Any) -> bool:
    return bool(type(value)._jail_taken)


def may_mix(value: Any) -> bool:
    """Whether this object's code may be handed a plain operand, here and now."""
    # Record this use for the reference even if it does not need it: a submission of another design may.
    return bool(value._jail_session.permits("mix")) and _taken(value)


def _same_jail(self: Any, other: Any) -> bool:
    return is_remote(other) and other._jail_session is self._jail_session


def _refuse_mixing(self: Any, other: object) -> NoReturn:
    name = type(self).__name__
    why = (
        "the reference solution needs no such thing here"
        if _taken(self)
        else f"the test did not import {name}"
    )
    ruling = (
        f"the untrusted module's {name} object cannot be combined or compared with a plain "
        f"{type(other).__name__}: {why}"
    )
    self._jail_session.rulings.add(ruling)
    raise TypeError(ruling)


def as_collection(value: Any, convert: Callable[[Any], Any] = lambda items: items) -> object:
    """The items of what Python compares by its items, so that this can be done out here."""
    if isinstance(value, Mapping):
        return UserDict(convert({key: value[key] for key in value}))
    if isinstance(value, Set):
        return dict.fromkeys(convert([*value])).keys()
    is_list = any((it.__module__, it.__name__) == ("collections", "UserList") for it in type.mro(type(value)))
    return UserList(convert([*value])) if is_list else None


def _equality(name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        base = self._jail_base
        if self._jail_session.codec.busy:  # two keys of a set or dict that is arriving
            return getattr(base, name)(self, other)
        if _same_jail(self, other) and (base is object or may_mix(self)):
            return self._jail_session.request("special", name, self, other)
        if base is object and not is_remote(other) and (items := as_collection(self)) is not None:
            return getattr(items, name)(other)
        if base is object and other is not None:
            self._jail_session.rulings.add(
                f"the untrusted module's {type(self).__name__} object has no say in whether it equals a "
                f"plain {type(other).__name__}"
            )
        return NotImplemented if base is object else getattr(base, name)(self, other)

    return method


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any, /, *more: object) -> Any:
        base, own = self._jail_base, _same_jail(self, other)
        if base is object or issubclass(base, BaseException):
            if not own and not may_mix(self):
                _refuse_mixing(self, other)
        elif not own and (name in specials.ORDER or not may_mix(self)):
            plain = getattr(base, name, None)
            return NotImplemented if plain is None else plain(self, other, *more)
        return self._jail_session.request("special", name, self, other, *more)

    return method


def _text(name: str) -> Callable[..., Any]:
    def method(self: Any) -> Any:
        try:
            if not self._jail_session.codec.busy:
                text = self._jail_session.request("special", name, self)
                self._jail_session.guard.show(text)  # for eval(repr(value))
                return printable(text) if name == "__repr__" else text
        except _GONE:  # reports describe objects after their jail has ended
            pass
        if self._jail_base is object:
            return f"<{type(self).__name__} object in a jail that has ended>"
        return getattr(self._jail_base, name)(self)

    return method


def contains(defined: bool) -> Callable[..., Any]:
    def method(self: Any, item: object) -> Any:
        if (_same_jail(self, item) or may_mix(self)) and defined:
            return self._jail_session.request("special", "__contains__", self, item)
        if hasattr(self._jail_base, "__contains__"):
            return self._jail_base.__contains__(self, item)
        if not hasattr(type(self), "__iter__") and not hasattr(type(self), "__getitem__"):
            _refuse_mixing(self, item)
        return any(member is item or member == item for member in self)

    return method


def _call(self: Any, /, *args: object, **kwargs: object) -> Any:
    return self._jail_session.call(self, args, kwargs)


def _hash(self: Any) -> Any:
    if self._jail_session.codec.busy:
        return id(self) if self._jail_hash is None else self._jail_hash
    return self._jail_session.request("special", "__hash__", self)


def _suppresses(self: Any, error: BaseException | None, wish: object) -> bool:
    """A context manager cannot swallow the test's own failure."""
    if not isinstance(error, Exception) or isinstance(error, (AssertionError, *_GONE)):
        return False
    return bool(wish) and bool(self._jail_session.permits("suppress"))


def _exit(self: Any, kind: object, error: BaseException | None, traceback: object) -> bool:
    return _suppresses(self, error, self._jail_session.request("exit", "__exit__", self, error))


async def _async_exit(self: Any, kind: object, error: BaseException | None, traceback: object) -> bool:
    return _suppresses(self, error, await self._jail_session.request("exit", "__aexit__", self, error))


def _await(self: Any) -> Generator[None, None, Any]:
    while (result := self._jail_session.request("await", self)) is None:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            self._jail_session.request("cancel", self)
            raise
    return result[0]


def _step(self: Any, value: object) -> None:
    """A coroutine's ``send``: an event loop takes what it yields at its word, so that is always None."""
    if (result := self._jail_session.request("await", self)) is not None:
        raise StopIteration(result[0])


def _throw(self: Any, error: BaseException) -> NoReturn:
    self._jail_session.request("cancel", self)
    raise error


METHODS: dict[str, Callable[..., Any]] = {
    **{name: _passed_on(name) for name in specials.HARMLESS},
    **{name: _equality(name) for name in specials.EQUALITY},
    **{name: _operator(name) for name in specials.OPERATORS},
    **{name: _text(name) for name in specials.TEXT},
    "__call__": _call,
    "__hash__": _hash,
    "__contains__": contains(defined=True),
    "__exit__": _exit,
    "__aexit__": _async_exit,
    "__await__": _await,
}
COROUTINE: dict[str, Callable[..., Any]] = {
    "send": _step,
    "throw": _throw,
    "close": lambda self: self._jail_session.request("cancel", self),
}
COPYING: dict[str, Callable[..., Any]] = {
    "__copy__": lambda self: self._jail_session.request("copy", self),
    "__deepcopy__": lambda self, memo: self._jail_session.request("deepcopy", self),
}
