"""Telling the caller's own code, such as tests and their helpers, from libraries and from ours."""

import builtins
import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

#: A module that runs while a test has patched built-ins takes these as its ``__builtins__``.
UNPATCHED: Any = dict(vars(builtins))
__builtins__ = UNPATCHED
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"


@lru_cache(4096)
def is_callers_file(path: str) -> bool:
    if not path.endswith(".py") or path.startswith((_STANDARD_LIBRARY, _OURS)):
        return False
    installed = [it for it in sys.path if str(it).endswith(("/site-packages", "/dist-packages"))]
    return not path.startswith(tuple(f"{it}/" for it in installed))


def is_callers(module: object) -> bool:
    """Whether the module of this name is the caller's own code."""
    found = sys.modules.get(module) if type(module) is str else None
    path = vars(found).get("__file__") if type(found) is type(sys) else None
    return module == "__main__" or (type(path) is str and is_callers_file(path))


def runs_callers_code(frame: FrameType | None) -> bool:
    if frame is None:
        return False
    file = frame.f_code.co_filename
    return is_callers_file(file) or file.startswith("<doctest ") or is_callers(module_of(frame))


def module_of(frame: FrameType | None) -> str:
    return str(dict.get(frame.f_globals, "__name__", "")) if frame else ""


def first_frame_outside(frame: FrameType | None, packages: tuple[str, ...]) -> FrameType | None:
    """The nearest frame, from this one up, whose module is in none of the packages."""
    while frame and module_of(frame).partition(".")[0] in packages:
        frame = frame.f_back
    return frame


def is_mock(value: object) -> bool:
    return any(
        it.__name__ == "NonCallableMock" and it.__module__ in ("unittest.mock", "mock.mock")
        for it in type.mro(type(value))
    )


def names_used(code: CodeType) -> Iterator[str]:
    """The globals and attributes that some code, or a function defined in it, names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_used(constant)
