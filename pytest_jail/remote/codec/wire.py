"""The format of messages, in MessagePack, and its limits.

A message is ``[verb, extras, *nodes]``. A node is a scalar, or one of:

    [code, number, *nodes]      a plain value of KINDS[code]; a mutable one has a link's number
    [~code, number, scalars]    the same, when no part needs a second look
    [tag, ...]                  one of the tags below

``extras`` is None, or ``[news, later, updates, ended]``. Nodes nest only so far: a container that lies deeper
is a LATER, and its content follows in ``later``. So a chain of any length crosses without recursion.
"""

import builtins
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from pytest_jail.remote.codec.plain import (
    CODES,
    MAX_INT_BITS,
    SCALARS,
)
from pytest_jail.remote.errors import CannotCross

MAX_BYTES = 64 << 20
MAX_ITEMS = 10_000_000
#: Lists, dicts and tuples from this depth on are sent apart.
CUT = 32
#: For what cannot be sent apart, such as frozen sets in frozen sets.
MAX_DEPTH = 300
#: Hashing a tuple recurses in C, unchecked. At 170,000 levels that overruns a stack of 8 MiB.
MAX_TUPLE_DEPTH = 110_000
#: A value's size if each container were written out wherever it is mentioned, as repr() would.
MAX_EXPANDED_BYTES = 256 << 20
#: How ``["notice", [subject, *details]]`` starts. It is answered by ``[bool]``, and the codecs see neither.
NOTICE = b"\x92\xa6notice"

# Tags.
AGAIN = 100  # number: a container that this message has mentioned before
NAMED = 101  # name: one of WELL_KNOWN
MODULE = 102  # name: an untrusted module
HANDLE = 103  # handle[, content]: an object or class of the inside's that the outside has seen
OBJECT = 104  # handle, class, hash or None, plain value or None: an object that stays inside
ERROR = 105  # an exception
LENT = 106  # number, ...: a callable, iterator, exception or object that stays outside
IMPORTED = 107  # module, name: something that the inside can look up itself
RECORD = 108  # name, fields, values: a named tuple on its way in
LATER = 109  # code, number: a container that is empty for now
NESTED = 110  # *nodes: tuples that hold each other, innermost first; the last is the value
PART = 111  # index: one of those, counted through the message

WELL_KNOWN: dict[str, Any] = {
    **{
        it.__name__: it
        for it in (*CODES, *SCALARS, object)
        if not it.__name__.startswith(("Numpy", "Pandas"))
    },
    **{name: it for name, it in vars(builtins).items() if isinstance(it, type) and issubclass(it, Exception)},
    "NotImplemented": NotImplemented,
    "Ellipsis": Ellipsis,
}
WELL_KNOWN_NAMES = {id(value): name for name, value in WELL_KNOWN.items()}
TOO_DEEP = f"a value of this type cannot cross if it is nested more than {MAX_DEPTH} deep"
TOO_MANY = f"more than {MAX_ITEMS:,} items cannot cross at once"


def _pack_int(value: object) -> msgpack.ExtType:
    if type(value) is not int:
        raise CannotCross("a container changed while it was crossing")
    if value.bit_length() > MAX_INT_BITS:
        raise CannotCross(f"an int of more than {MAX_INT_BITS:,} bits cannot cross")
    return msgpack.ExtType(0, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def _unpack_int(code: int, data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _refuse_map(pairs: object) -> None:
    raise ValueError("a map")


def new_packer() -> msgpack.Packer:
    return msgpack.Packer(default=_pack_int, strict_types=True, unicode_errors="surrogatepass")


def pack(message: list[Any]) -> bytes:
    """A message of scalars, ready to send."""
    return new_packer().pack(message)


def unpack(data: bytes | bytearray) -> Any:
    """A message's verb, extras and nodes. Its memory is bounded by MAX_ITEMS, not by what it claims."""
    count_items = None
    if len(data) > MAX_ITEMS // 8:
        total = 0

        def count_items(items: list[Any]) -> list[Any]:
            nonlocal total
            total += len(items)
            if total > MAX_ITEMS + 100:
                raise CannotCross(TOO_MANY)
            return items

    return msgpack.unpackb(
        data,
        ext_hook=_unpack_int,
        list_hook=count_items,
        object_hook=_refuse_map,
        timestamp=2,
        unicode_errors="surrogatepass",
        max_ext_len=MAX_INT_BITS // 8 + 1,
    )


def has_verb(data: bytes | bytearray, verb: str) -> bool:
    """Without decoding the rest. The verb follows the array's header, whose first byte gives its length."""
    start = 1 if data[:1] < b"\xdc" else 3 if data[:1] == b"\xdc" else 5
    return data.startswith(msgpack.packb(verb), start)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Making many containers sets off the garbage collector again and again, and none of them is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
