"""Inside the jail: the requests that need nothing of the server's state."""

import copy
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec.plain import SCALARS

__builtins__ = UNPATCHED


def call(target: Any, keywords: Any, *args: object) -> object:
    return target(*args, **dict(keywords)) if keywords else target(*args)


def _exit_context(name: str, target: object, error: BaseException | None) -> object:
    return getattr(type(target), name)(target, None if error is None else type(error), error, None)


def _signature(target: Any) -> object:
    return tuple(
        (it.name, int(it.kind), () if it.default is it.empty else (it.default,))
        for it in inspect.signature(target).parameters.values()
    )


def _code(function: Any) -> object:
    code = function.__code__
    return code.co_flags, code.co_filename, code.co_firstlineno, code.co_name


def _public_names(module: object) -> tuple[str, ...]:
    return tuple(getattr(module, "__all__", [name for name in vars(module) if name[:1] != "_"]))


def _take(iterator: Iterator[object], most: int) -> object:
    """Some items, and the exception that ended them. One that could change before it is sent comes last."""
    items: list[object] = []
    try:
        while len(items) < most:
            items.append(item := next(iterator))
            if not SCALARS.issuperset(map(type, item if type(item) is tuple else [item])):
                break
    except BaseException as error:
        return tuple(items), error
    return tuple(items), None


def _pyplot(name: str, *rest: Any) -> object:
    if name == "close" and "matplotlib.pyplot" not in sys.modules:
        return None
    return call(getattr(importlib.import_module("matplotlib.pyplot"), name), *rest)


def _docstrings(target: Any, name: str | None, recurse: bool, exclude_empty: bool) -> object:
    import doctest

    found = doctest.DocTestFinder(recurse=recurse, exclude_empty=exclude_empty).find(target, name, globs={})
    module = target.__name__ if inspect.ismodule(target) else getattr(target, "__module__", "")
    return module, *((it.name, it.docstring, it.lineno) for it in found)


class _ExampleScope:
    """The globals of one doctest. A dict would cross."""

    def __init__(self, module: str, extra: tuple[tuple[str, object], ...]) -> None:
        self.names = vars(sys.modules[module]) | dict(extra)

    def run(self, source: str, filename: str) -> None:
        exec(compile(source, filename, "single", dont_inherit=True), self.names)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": call,
    "special": lambda name, target, *args: getattr(type(target), name)(target, *args),
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "dir": lambda target: tuple(dir(target)),
    "vars": lambda target: {name: it for name, it in vars(target).items() if name[:2] != "__"},
    "names": lambda target: tuple(vars(target)),
    "own": lambda target, name: vars(target)[name],
    "signature": _signature,
    "code": _code,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "public": _public_names,
    "exit": _exit_context,
    "take": _take,
    "pyplot": _pyplot,
    "docstrings": _docstrings,
    "example_scope": _ExampleScope,
    "example": _ExampleScope.run,
}
