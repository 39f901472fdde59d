"""Instances of the test's own classes, such as a linked list's nodes, which stay outside and are lent.

The stand-in inside has the instance's ``__dict__``, linked like any other dict. For what its class defines,
the stand-in asks the outside. A library's class is never lent: its methods would be a way to act out there.
"""

from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED, is_callers
from pytest_jail.remote.codec import specials
from pytest_jail.remote.errors import CannotCross

__builtins__ = UNPATCHED
#: A class's methods, the attributes that it computes, and its constants, by name.
Members = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]
_EMPTY_BASES = frozenset({"builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol"})
_SPECIALS = specials.METHODS - {"__await__", "__exit__", "__aexit__", "__enter__", "__aenter__"}


@lru_cache(256)
def members_of(cls: type) -> Members | None:
    """What the inside may use of an instance's class. None if the class is not wholly the caller's own."""
    bases = [it for it in cls.__mro__ if f"{it.__module__}.{it.__name__}" not in _EMPTY_BASES]
    if not bases or not all(is_callers(str(it.__module__)) for it in bases):
        return None
    defined = {name: it for base in reversed(bases) for name, it in vars(base).items()}
    if cls.__name__.startswith("Test") and any(name.startswith("test") for name in defined):
        return None  # the module could run a hidden test from within a shown one
    methods: list[str] = []
    computed: list[str] = []
    constants: list[str] = []
    for name, it in defined.items():
        if isinstance(it, FunctionType | staticmethod | classmethod):
            if name in _SPECIALS or not name.startswith("_"):
                methods.append(name)
        elif not name.startswith("_"):
            (computed if hasattr(it, "__set__") else constants).append(name)
    return tuple(methods), tuple(computed), tuple(constants)


def use(value: Any, act: str, name: str, keywords: Any, *arguments: Any) -> object:
    """Outside: do what a stand-in asks for, which is hostile."""
    cls: Any = type(value)
    methods, computed, constants = members_of(cls) or ((), (), ())
    if act == "call" and name in methods:
        return getattr(value, name)(*arguments, **dict(keywords or ()))
    if act == "get" and name in (*computed, *constants):
        return getattr(value, name)
    if act == "set" and name in computed:
        setattr(value, name, *arguments)
        return None
    raise AttributeError("that was not lent")


def use_class(value: Any, name: str) -> object:
    """Outside: a class method of a class that stands in for another, as ``today`` of a frozen date."""
    if isinstance(value, type) and not name.startswith(("_", "test")):
        owner = next((it for it in value.__mro__ if name in vars(it)), object)
        if is_callers(owner.__module__) and isinstance(vars(owner)[name], classmethod | staticmethod):
            return getattr(value, name)
    raise AttributeError(f"{name!r} cannot cross into the jail: what a test passes in can only be called")


def refuse_overrides(value: Any, earlier: dict[Any, Any]) -> None:
    """Outside: a module that could replace ``tree.is_sorted`` would answer the test's own question."""
    state = vars(value)
    for name in [it for it in state if it not in earlier or earlier[it] is not state[it]]:
        if type(name) is not str or name.startswith("__") or hasattr(_defined(type(value), name), "__get__"):
            state.clear()
            state.update(earlier)
            raise CannotCross(f"it replaced a method of the test's {type(value).__name__} object")


def _defined(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


class StandIns:
    """Inside: makes the stand-ins. ``ask`` takes a stand-in, then the other arguments of ``use``."""

    def __init__(self, ask: Callable[..., Any], is_busy: Callable[[], bool]) -> None:
        self._ask, self._is_busy = ask, is_busy
        self._classes: dict[object, Any] = {}
        #: By identity, the hashes of those that came as keys.
        self.hashes: dict[int, int] = {}

    def make(self, name: str, members: Members, unhashable: bool) -> Any:
        key = name, members, unhashable
        if key not in self._classes:
            methods, computed, constants = members
            namespace: dict[str, Any] = {it: self._method(it) for it in methods}
            namespace |= {it: property(self._getter(it), self._setter(it)) for it in computed}
            namespace |= {it: _Constant(self._getter(it)) for it in constants}
            if "__hash__" not in namespace:
                namespace["__hash__"] = None if unhashable else object.__hash__
            self._classes[key] = type(name, (), namespace | {"__module__": "caller"})
        return self._classes[key]()

    def _method(self, name: str) -> Callable[..., Any]:
        def method(target: Any, /, *args: object, **kwargs: object) -> Any:
            if not self._is_busy():
                return self._ask(target, "call", name, tuple(kwargs.items()) or None, *args)
            # A message is half built or half read, so no question can be sent now.
            if name == "__hash__":
                return self.hashes.get(id(target), id(target))
            return getattr(object, name)(target, *args)

        return method

    def _getter(self, name: str) -> Callable[[Any], Any]:
        return lambda target: self._ask(target, "get", name, None)

    def _setter(self, name: str) -> Callable[[Any, Any], None]:
        return lambda target, value: self._ask(target, "set", name, None, value)


class _Constant:
    """A class's attribute, which an instance's own hides."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self._get(instance)
