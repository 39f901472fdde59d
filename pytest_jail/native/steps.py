"""System calls as data, for a process that has no Python to run. steps.h reads this format."""

import os
import struct
from collections.abc import Iterable, Sequence

from pytest_jail.native._native import lib

_HEAD = struct.Struct("IIiHHQ6Q")
_FIXUP = struct.Struct("IHH")
_WORD = struct.Struct("Q")
_ADDRESS, _REGISTER_64, _REGISTER_32 = range(3)
_BUILT_IN = {"copy": -1, "blank": -2}
_NOWHERE = 0xFFFF
_FIRST_RECEIVED = 32
MOST_RECEIVED = 224
#: For ``tolerate``: every errno.
ANYTHING = range(64)


class Register(int):
    """Stands for what an earlier step returned. Numbers 1 to 31 are free to use."""


#: The socket on which the steps' result is reported.
REPLY = Register(0)


def received(index: int) -> Register:
    """The register that holds a descriptor sent with the steps."""
    return Register(_FIRST_RECEIVED + index)


class Low(int):
    """A register as a 32-bit field of a ``Record``."""


class Record(tuple["Field", ...]):
    """A C structure or array. An int, a register or a pointer takes 8 bytes; ``Inline`` bytes stand as is."""


class Inline(bytes):
    pass


#: Text, bytes and records are passed by address.
Field = int | str | bytes | Record


class Step:
    """One encoded call, and the words for it if it fails."""

    __slots__ = ("code", "operation", "subject")

    def __init__(self, code: bytes, operation: str, subject: str) -> None:
        self.code = code
        self.operation = operation
        self.subject = subject


def call(
    name: str,
    *arguments: Field,
    store: int = _NOWHERE,
    give_back: bool = False,
    tolerate: Iterable[int] = (),
    to: str = "",
    on: str = "",
) -> Step:
    """Encode a system call, ``copy(to, from, size)`` or ``blank(with_fd, spared_fds, count)``.

    ``give_back`` sends the descriptor that it opens with the reply. ``to`` and ``on`` say what it is for.
    """
    body = bytearray(_HEAD.size)
    fixups: list[tuple[int, int, int]] = []
    _place(body, fixups, _HEAD.size - 48, arguments)
    body += bytes(-len(body) % 8)
    # The fixups stand between the head and the data, so every offset into the data moves by their size.
    shift = _FIXUP.size * len(fixups)
    table = bytearray()
    for offset, kind, source in fixups:
        if kind == _ADDRESS:
            _WORD.pack_into(body, offset, _WORD.unpack_from(body, offset)[0] + shift)
        table += _FIXUP.pack(offset if offset < _HEAD.size else offset + shift, kind, source)
    number = _BUILT_IN.get(name) or getattr(lib, "SYS_" + name)
    tolerated = 2**64 - 1 if tolerate is ANYTHING else sum(1 << error for error in tolerate)
    struct.pack_into("IIiHHQ", body, 0, len(body) + shift, len(fixups), number, store, give_back, tolerated)
    body[_HEAD.size : _HEAD.size] = table
    return Step(bytes(body), to or f"call {name}", on)


def _width(field: Field) -> int:
    return len(field) if type(field) is Inline else 4 if type(field) is Low else 8


def _place(body: bytearray, fixups: list[tuple[int, int, int]], at: int, fields: Sequence[Field]) -> None:
    for field in fields:
        if type(field) is Register:
            fixups.append((at, _REGISTER_64, field))
        elif type(field) is Low:
            fixups.append((at, _REGISTER_32, field))
        elif isinstance(field, int):
            _WORD.pack_into(body, at, field % 2**64)
        elif type(field) is Inline:
            body[at : at + len(field)] = field
        else:
            body += bytes(-len(body) % 8)
            start = len(body)
            _WORD.pack_into(body, at, start)
            fixups.append((at, _ADDRESS, 0))
            if isinstance(field, Record):
                body += bytes(sum(map(_width, field)))
                _place(body, fixups, start, field)
            else:
                body += os.fsencode(field) + b"\0"
        at += _width(field)


def call_here(name: str, *arguments: int) -> int:
    """Make a call with up to three numbers in this process. A failure is a negative errno."""
    return int(lib.call_directly(getattr(lib, "SYS_" + name), *(*arguments, 0, 0, 0)[:3]))


class Program:
    """Steps, joined once so that they can be sent many times."""

    __slots__ = ("code", "steps")

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = tuple(steps)
        self.code = b"".join([step.code for step in self.steps])
