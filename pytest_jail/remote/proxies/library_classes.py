"""The real classes that the mirrors of a library's classes stand for, so that ``isinstance`` holds.

The names are hostile. They are only looked up, among the modules that the caller has imported.
"""

import opcode
import sys
from types import ModuleType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED, is_callers
from pytest_jail.remote.codec.plain import base_code, library_code

__builtins__ = UNPATCHED
#: Packages whose exceptions and objects steer a test runner.
RUNNERS = frozenset({"unittest", "doctest", "bdb", "_pytest", "pytest"})
_LOAD_ATTR = opcode.opmap["LOAD_ATTR"]


def imported_class(module: str, name: str) -> type | None:
    found = sys.modules.get(module)
    cls = (
        vars(found).get(name)
        if isinstance(found, ModuleType) and not hasattr(type(found), "_jail_took")
        else None
    )
    return cls if isinstance(cls, type) else None


def real_class(mirror: type) -> type | None:
    """Never one whose instances cross as values: a comparison would trust that object with its own."""
    names = vars(type)["__dict__"].__get__(mirror).get("_jail_names")
    cls = imported_class(*names) if names else None
    if cls is None or hasattr(type(cls), "_jail_is_mirror") or issubclass(cls, BaseException):
        return None
    packages = {str(it.__module__).partition(".")[0] for it in cls.__mro__}
    if cls.__module__ == "builtins" or is_callers(cls.__module__) or packages & {*RUNNERS, "pytest_jail"}:
        return None
    is_plain = base_code(cls) is not None or any(library_code(it) is not None for it in cls.__mro__)
    return None if is_plain or (cls.__module__, cls.__name__) == ("pandas.core.generic", "NDFrame") else cls


def class_of(proxy: Any) -> type:
    """``__class__``. The module's own subclass shows its library's class only to ``isinstance``."""
    mirror, asker = type(proxy), sys._getframe(1)
    if real := real_class(mirror):
        return real
    if asker.f_code.co_code[asker.f_lasti] == _LOAD_ATTR:
        return mirror
    return next(filter(None, map(real_class, type.mro(mirror))), mirror)
