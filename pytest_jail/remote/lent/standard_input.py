"""The stream that a test has put in place of ``sys.stdin``. It stays outside, and is lent for reading."""

import io
import os
import select
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_jail.native import portable
from pytest_jail.remote.callers import UNPATCHED, is_callers, is_mock
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.submission_files import MAX_BYTES

__builtins__ = UNPATCHED
_METHODS = frozenset({"read", "read1", "readline", "readlines", "peek", "seek", "seekable", "tell", "isatty"})
_ATTRIBUTES = frozenset({"encoding", "errors"})


class Input(NamedTuple):
    stream: Any
    #: Only what the test has patched on it may be used: the rest would read the runner's own input.
    is_real: bool = False

    @property
    def is_pytests(self) -> bool:
        return type(self.stream).__name__ == "DontReadFromInput" and not _is_patched(self.stream)

    def use(self, name: str, *arguments: object) -> object:
        """Outside: do what the stand-in asks for, which is hostile."""
        stream = self.stream
        if self.is_real and name not in vars(stream):
            return getattr(io.TextIOWrapper(io.BytesIO()), name)(*arguments) if name in _METHODS else None
        if name in _METHODS:
            return getattr(stream, name)(*arguments)
        if name == "buffer":
            return Input(stream.buffer)
        if name == "fileno":
            return None if self.is_pytests else rest_of(stream.fileno())
        return getattr(stream, name) if name in _ATTRIBUTES else None


def _is_patched(stream: object) -> bool:
    return not _METHODS.isdisjoint(getattr(stream, "__dict__", ()))


def input_for_the_jail(stream: Any, is_supplied: Callable[[int], bool]) -> object:
    """What stands for ``sys.stdin`` inside. None if this is the runner's own input, however it is wrapped."""
    cls = type(stream)
    if cls is io.StringIO or is_mock(stream):
        return stream
    if is_callers(cls.__module__):
        return Input(stream) if isinstance(stream, io.IOBase) else stream
    if cls.__name__ == "DontReadFromInput" or isinstance(getattr(stream, "buffer", stream), io.BytesIO):
        return Input(stream)
    with suppress(AttributeError, OSError, ValueError):
        if stream is not sys.__stdin__ and is_supplied(stream.fileno()):
            return Input(stream)
    return Input(stream, is_real=True) if _is_patched(stream) else None


def rest_of(fd: int) -> bytes:
    """What can be read from a file or pipe now."""
    if stat.S_ISREG(os.fstat(fd).st_mode):
        data = os.pread(fd, MAX_BYTES + 1, os.lseek(fd, 0, os.SEEK_CUR))
    else:
        data = os.read(fd, MAX_BYTES + 1) if select.select([fd], [], [], 0)[0] else b""
    if len(data) > MAX_BYTES:
        raise CannotCross(f"more than {MAX_BYTES >> 20} MiB of input cannot cross")
    return data


def descriptor_with(data: bytes) -> int:
    """Inside: a file that holds this, open at its start."""
    fd = portable.memfd_create("input")
    with io.FileIO(fd, "w", closefd=False) as file:
        file.write(data)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


class BorrowedInput(io.IOBase):
    """Inside: the stand-in. ``ask`` takes the arguments of ``Input.use``."""

    name, mode = "<stdin>", "r"

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask
        self._fd: int | None = None
        vars(self).update({name: self._method(name) for name in _METHODS})

    def _method(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: self._ask(name, *arguments)

    def __getattr__(self, name: str) -> object:
        if name not in _ATTRIBUTES and name != "buffer":
            raise AttributeError(f"the test's input has no attribute {name!r}")
        vars(self)[name] = value = self._ask(name)
        return value

    def readable(self) -> bool:
        return True

    def reconfigure(self, **ignored: object) -> None:
        self.buffer  # noqa: B018 - only a stream that has one can be reconfigured

    def fileno(self) -> int:
        if self._fd is None:
            data = self._ask("fileno")
            self._fd = 0 if data is None else descriptor_with(data)
        return self._fd
