"""Exceptions and warnings from a jail, as data, and the objects that stand in for them outside.

A stand-in has the original's name and text, and is an instance of the nearest of its classes that
pytest has already imported. Nothing is imported, and no constructor of those classes runs.
"""

import functools
import linecache
import os
import sys
import warnings
from typing import Any

import pytest

from pytest_jail.plugin.plain.shapes import Either, conform

_LINEAGE = [(str, str)]
EXCEPTION = [(_LINEAGE, str)]
WARNING = (_LINEAGE, str, str, int, Either(None, str), bool)
_MOST_CAUSES = 10
_LONGEST_TEXT = 1 << 16
_OUTCOMES = (pytest.fail.Exception, pytest.skip.Exception)
#: pytest ends the run on these, so a stand-in must never be one.
_STOPS = (pytest.exit.Exception, KeyboardInterrupt, SystemExit, StopIteration)


def describe_exception(error: BaseException | None) -> list[object]:
    """The exception and its causes, in the shape ``EXCEPTION``."""
    chain: list[object] = []
    while error is not None and len(chain) < _MOST_CAUSES:
        chain.append([_lineage(type(error)), _text(error)[:_LONGEST_TEXT]])
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def rebuild_exception(data: object) -> BaseException | None:
    """A stand-in for what ``describe_exception`` described. Raises Garbled."""
    cause = None
    for lineage, text in reversed(conform(data, EXCEPTION)[:_MOST_CAUSES]):
        error = _instance(lineage, text, Exception)
        error.__cause__, cause = cause, error
    return cause


def describe_warning(record: warnings.WarningMessage) -> list[object]:
    """A recorded warning, in the shape ``WARNING``."""
    filename, lineno = str(record.filename), record.lineno or 0
    place = [filename, lineno, record.line or _line(filename, lineno)]
    return [_lineage(record.category), _text(record.message), *place, record.source is not None]


def rebuild_warning(data: object) -> warnings.WarningMessage:
    """A record like the one that ``describe_warning`` described. Raises Garbled."""
    lineage, text, filename, lineno, line, has_source = conform(data, WARNING)
    message: Any = _instance(lineage, text, Warning)
    category = _loaded(*lineage[0]) if lineage else None
    # xdist's controller imports the module of a worker's category, and dies if it cannot.
    if category is None or not issubclass(category, Warning) or "PYTEST_XDIST_WORKER" in os.environ:
        category = type(message)
    # Without a line, pytest would read one from whichever host file the jail names.
    return warnings.WarningMessage(message, category, filename, lineno, None, line or "", has_source or None)


def _lineage(cls: type) -> list[list[str]]:
    return [[str(base.__module__), base.__qualname__] for base in cls.__mro__[:-1]]


def _text(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _line(filename: str, number: int) -> str:
    try:
        return str(linecache.getline(filename, number))
    except Exception:  # the test has patched what reads files
        return ""


def _loaded(module: str, qualified_name: str) -> type | None:
    if module == "builtins" and (outcome := _PYTEST_OUTCOMES.get(qualified_name)):
        return outcome
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


#: These claim to be built in.
_PYTEST_OUTCOMES: dict[str, type] = {cls.__name__: cls for cls in _OUTCOMES}


def _instance(lineage: list[tuple[str, str]], text: str, root: Any) -> BaseException:
    name = lineage[0][1].rpartition(".")[2][:200] if lineage else root.__name__
    roots = (root, *_OUTCOMES) if root is Exception else root
    for position, (module, qualified_name) in enumerate(lineage[:64]):
        base: Any = _loaded(module, qualified_name)
        if base is not None and issubclass(base, roots) and not issubclass(base, _STOPS):
            try:
                if position == 0 and module == "builtins" and issubclass(base, Warning):
                    warning: Warning = base(text)
                    return warning
                return _new(_subclass(name, base), text)
            except Exception:  # the class cannot be subclassed, or needs its own constructor
                continue
    return _new(_subclass(name, root), text)


def _new(cls: Any, text: str) -> BaseException:
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins" and "__new__" in vars(base))
    error: BaseException = builtin.__new__(cls)
    error.args = (text,)
    if isinstance(error, _OUTCOMES):
        vars(error).update(msg=text, pytrace=False, allow_module_level=False, _use_item_location=True)
    return error


@functools.lru_cache(maxsize=1024)
def _subclass(name: str, base: Any) -> type:
    members = {
        "__module__": __name__,
        "__str__": BaseException.__str__,
        "__repr__": BaseException.__repr__,
        "__del__": lambda self: None,
    }
    return type(name if name.isidentifier() and name not in globals() else base.__name__, (base,), members)


def __getattr__(name: str) -> type:
    """xdist's controller looks up a worker's warning class by module and name."""
    if name.startswith("__"):
        raise AttributeError(name)
    return _subclass(name, Warning)
