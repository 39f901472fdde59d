"""An open file that a test passes. It stays outside, and the module can use it as a file and no more."""

import io
import sys
from collections.abc import Callable
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.errors import CannotCross
from pytest_jail.text import printable

__builtins__ = UNPATCHED
_METHODS = frozenset(
    "read readline readlines write seek tell truncate flush close readable writable seekable isatty".split()  # noqa: SIM905
)
_ATTRIBUTES = ("name", "mode", "encoding", "errors", "newlines", "closed")
#: A file with a hole this large could fill the memory of the test that reads it.
_FARTHEST = 1 << 30


def is_file(value: object) -> bool:
    cls = type(value)
    is_wrapped = (cls.__module__, cls.__name__) == ("tempfile", "_TemporaryFileWrapper")
    return is_wrapped or (issubclass(cls, io.IOBase) and value is not sys.__stdin__)


def is_text(file: Any) -> bool:
    return isinstance(getattr(file, "file", file), io.TextIOBase)


def use(file: Any, name: str, *arguments: Any) -> object:
    """Outside: do what the stand-in asks for, which is hostile."""
    if name in _ATTRIBUTES:
        return getattr(file, name)
    if name not in _METHODS or any(type(it) not in (int, str, bytes, type(None)) for it in arguments):
        raise AttributeError("that was not lent")
    if name == "write" and type(arguments[0]) is str and file in (sys.__stdout__, sys.__stderr__):
        file.write(printable(arguments[0]))  # it may be a terminal
        return len(arguments[0])
    if name.startswith("read") and arguments and type(arguments[0]) is int:
        arguments = (min(arguments[0], _FARTHEST),)
    if name in ("seek", "truncate") and arguments and file.writable():
        start = file.tell() if name == "seek" and arguments[1:] not in ((), (0,)) else 0
        if start + (arguments[0] or 0) > _FARTHEST:
            raise CannotCross(f"a place beyond {_FARTHEST >> 30} GiB in the test's file cannot be reached")
    return getattr(file, name)(*arguments)


def stand_in(is_text: bool, ask: Callable[..., Any]) -> object:
    """Inside."""

    def method(name: str) -> Callable[..., Any]:
        return lambda self, *given: ask(
            name, *(bytes(it) if isinstance(it, memoryview | bytearray) else it for it in given)
        )

    def attribute(name: str) -> property:
        return property(lambda self: ask(name))

    namespace: dict[str, Any] = {it: method(it) for it in _METHODS} | {
        it: attribute(it) for it in _ATTRIBUTES
    }
    namespace |= {"__del__": lambda self: None, "__module__": "caller"}
    if not is_text:
        namespace["read1"] = namespace["read"]
    return type("File", (io.TextIOBase if is_text else io.BufferedIOBase,), namespace)()
