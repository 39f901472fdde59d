"""Making code cheap to run in a fork.

Using an object changes its reference count, and so makes a fork copy the page that it lies on. An immortal
object has no count to change.
"""

import sys
from collections.abc import Collection
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pytest_jail.native._native import lib


def pin_packages(packages: Collection[str]) -> None:
    """Make the modules, classes and functions that these packages have loaded immortal."""
    pending: list[Any] = [it for name, it in sys.modules.copy().items() if name.partition(".")[0] in packages]
    pinned, seen = list[object](), set[int]()
    while pending:
        it = pending.pop()
        kind = type(it)
        if kind is FunctionType:
            pinned.append(it)
            pending.append(it.__code__)
        elif kind is CodeType:
            pinned += it, it.co_consts
            pending += [constant for constant in it.co_consts if type(constant) is CodeType]
        elif kind is property:
            pinned.append(it)
            pending.append(it.fget)
        elif (kind is ModuleType or issubclass(kind, type)) and id(it) not in seen:
            seen.add(id(it))
            if _package(it.__name__ if kind is ModuleType else it.__module__) in packages:
                pinned += (it, vars(it)) if kind is ModuleType else (it,)
                pending += [member for member in vars(it).values() if _is_own(member, packages)]
    lib.pin_objects(id(pinned))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_own(member: Any, packages: Collection[str]) -> bool:
    """A project's function may have been patched into the package, and its count may matter to a test."""
    return type(member) is not FunctionType or _package(member.__module__) in packages
