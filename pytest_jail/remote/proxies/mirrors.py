"""Turning the inside's description of a class, which is hostile, into a class out here."""

import abc
import collections.abc
import sys
import types
from functools import cache
from typing import Any, NamedTuple

from pytest_jail.remote.callers import UNPATCHED, module_of, runs_callers_code
from pytest_jail.remote.codec.plain import KINDS, base_code
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies import objects
from pytest_jail.remote.proxies.library_classes import RUNNERS, class_of, imported_class
from pytest_jail.remote.proxies.objects import Attribute, Mirror, MirrorWithMembers, Proxy
from pytest_jail.text import printable

__builtins__ = UNPATCHED
#: Beside the standard library, those whose exceptions are known to steer no test runner.
_LIBRARIES = frozenset(
    "numpy pandas scipy sklearn matplotlib statsmodels sympy networkx PIL requests urllib3 yaml bs4 lxml "  # noqa: SIM905
    "dateutil pytz sqlalchemy cryptography jsonschema openpyxl werkzeug".split()
)
#: ``inspect.isgenerator`` and its like ask ``__class__``.
_LOOKS = {
    it.__name__: it
    for it in (
        *(types.GeneratorType, types.AsyncGeneratorType, types.MethodType, types.ModuleType),
        *(map, filter, zip, enumerate, property, staticmethod, classmethod),
    )
}
_ABSTRACT = frozenset(
    {"ABC", "Sequence", "MutableSequence", "Mapping", "MutableMapping", "Set", "MutableSet"}
)
_EVERY_OBJECT_HAS = ("__repr__", "__str__")
_SEARCHES = objects.contains(defined=False)


class Description(NamedTuple):
    module: str
    qualname: str
    name: str
    bases: list[Any]
    overrides: list[str]
    traits: list[str]
    #: For a dataclass: whether it is frozen, then its fields' names.
    fields: list[Any] | None


def is_standard(cls: type) -> bool:
    """Whether this exception class is the standard library's or a well-known one's, and steers no runner."""
    package = cls.__module__.partition(".")[0]
    trusted = (package in sys.stdlib_module_names or package in _LIBRARIES) and package not in RUNNERS
    return trusted and not isinstance(cls, Mirror) and issubclass(cls, Exception)


def standard_exception(module: str, name: str) -> type | None:
    """The real class of that name, if the caller has imported it already."""
    cls = imported_class(module, name)
    return cls if cls and is_standard(cls) else None


class _DataclassAttribute:
    """Lets ``dataclasses.fields``, ``asdict`` and ``replace`` work on a mirror."""

    def __init__(self, attribute: str, frozen: bool, names: tuple[str, ...]) -> None:
        self._attribute, self._frozen, self._names = attribute, frozen, names

    def __get__(self, instance: object, owner: type) -> object:
        return getattr(_dataclass(self._frozen, self._names), self._attribute)


@cache
def _dataclass(frozen: bool, names: tuple[str, ...]) -> type:
    import dataclasses

    # With no methods to generate, no name reaches the code that dataclasses compiles.
    cls = type("Fields", (), {"__annotations__": dict.fromkeys(names, object), "__doc__": "Fields"})
    dataclasses.dataclass(cls, init=False, repr=False, eq=False, match_args=False)
    cls.__dataclass_params__.frozen = frozen  # type: ignore[attr-defined]
    return cls


def _code(function: Any) -> types.CodeType:
    """The real code for a test that looks into it. ``inspect`` needs only its kind and its place."""
    import inspect

    session, asker = function._jail_session, sys._getframe(1)
    flags, filename, line, name = session.request("code", function)
    is_test = runs_callers_code(asker) or module_of(asker) == "dis"
    path = "<a jail>"
    # Any other name could lead a test to quote one of its own files.
    if is_test or asker.f_code.co_name in ("getfile", "findsource"):
        path = it if (it := session.source.translate(str(filename))) != filename else path
    if is_test and (real := session.source.code(path, line, name)):
        return real  # type: ignore[no-any-return]
    kinds = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    code = (lambda: None).__code__
    flags = code.co_flags | int(flags) & kinds
    return code.replace(co_flags=flags, co_filename=path, co_firstlineno=min(max(int(line), 1), 1 << 30))


class _ModuleOfFunction(str):
    """``__module__`` in the mirror of the type of functions: the type's, or else each function's own."""

    def __get__(self, function: Any, owner: type) -> object:
        if function is None or not (
            runs_callers_code(asker := sys._getframe(1)) or module_of(asker) == "inspect"
        ):
            return self
        return function._jail_session.request("getattr", function, "__module__")


def make_mirror(session: Peer, handle: int, it: Description) -> Mirror:
    bases = [base for base in it.bases if isinstance(base, type) and base is not object]
    real = [base._jail_base if isinstance(base, Mirror) else base for base in bases]
    exits = "exits" in it.traits or it.module.partition(".")[0] in RUNNERS
    base: type = object
    for candidate in real:
        if not issubclass(candidate, BaseException) and candidate is not object:
            code = base_code(candidate)
            if code is None or KINDS[code].type is not candidate:
                raise TypeError("a base that is no plain type")
        if issubclass(candidate, base):
            base = candidate
    if base is object and not {"exits", "raisable"}.isdisjoint(it.traits):
        base = Exception
        bases.insert(0, base)
    if not any(isinstance(parent, Mirror) for parent in bases):
        bases.append(Proxy)

    namespace: dict[str, Any] = {
        "_jail_session": session,
        "_jail_class_handle": handle,
        "_jail_base": base,
        "_jail_taken": False,
        "_jail_names": (it.module, it.qualname),
        "_jail_class_origin": None,
        "__module__": printable(it.module[:200]),
        "__qualname__": printable(it.qualname[:200]),
        "__doc__": Attribute("__doc__"),
        **objects.COPYING,
    }
    if exits:
        namespace["_jail_exits"] = True
    _add_methods(namespace, base, it)
    if it.fields is not None:
        names = tuple(name for name in it.fields[1:1000] if name.isidentifier() and name[:2] != "__")
        for attribute in ("__dataclass_fields__", "__dataclass_params__"):
            namespace[attribute] = _DataclassAttribute(attribute, bool(it.fields[0]), names)
    meta = MirrorWithMembers if "members" in it.traits else Mirror
    if any(isinstance(parent, MirrorWithMembers) for parent in bases):
        meta = MirrorWithMembers
    mirror = meta(printable(it.name[:200]), tuple(bases), namespace)
    for name in _ABSTRACT.intersection(it.traits):
        getattr(abc if name == "ABC" else collections.abc, name).register(mirror)
    if "abstract" in it.traits:
        mirror.__abstractmethods__ = frozenset({"_jail_abstract"})
    return mirror


def _add_methods(namespace: dict[str, Any], base: type, it: Description) -> None:
    for name in [*it.overrides, *(_EVERY_OBJECT_HAS if base is object else ())]:
        if name in objects.METHODS:
            namespace[name] = objects.METHODS[name]
        elif name[:1] != "_" and hasattr(base, name) and not issubclass(base, BaseException):
            namespace[name] = Attribute(name)
    if base is not object:
        # It equals its plain value, so it must hash as that does.
        namespace["__hash__"] = base.__hash__
    elif "unhashable" in it.traits:
        namespace["__hash__"] = None
    else:
        namespace.setdefault("__hash__", object.__hash__)
    if "__contains__" not in namespace and (hasattr(base, "__contains__") or "__iter__" in namespace):
        namespace["__contains__"] = _SEARCHES
    if it.module != "builtins" and base is object:
        namespace["__class__"] = property(class_of)
    elif base is object:
        if it.name in _LOOKS:
            namespace["__class__"] = property(lambda self: _LOOKS[it.name])
        elif it.name == "function":
            namespace.update(__class__=property(lambda self: types.FunctionType), __code__=property(_code))
            namespace["__module__"] = _ModuleOfFunction("builtins")
        elif it.name == "coroutine":
            namespace.update(objects.COROUTINE)
