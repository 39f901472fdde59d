"""Messages: Python values to MessagePack and back. Each side adds how its own objects cross.

A message is ``[verb, extras, *nodes]``. A node is a scalar, or one of:

    [code, number, *nodes]      a plain value of KINDS[code]; a mutable one has a link's number
    [~code, number, scalars]    the same, when no part needs a second look
    [tag, ...]                  one of the tags below
"""

import builtins
import struct
from collections.abc import Sequence
from typing import Any

import msgpack

from pytest_jail.remote import shared
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.plain import CODES, KINDS, MAX_INT_BITS, SCALARS, NumpyArray, Parts, numpy_code
from pytest_jail.remote.shared import Link, Shared

MAX_BYTES = 64 << 20
MAX_ITEMS = 10_000_000
MAX_DEPTH = 300
#: A value's size if each container were written out wherever it is mentioned, as repr() would.
MAX_EXPANDED_BYTES = 256 << 20
#: What precedes a message: its length.
HEADER = struct.Struct("<I")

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

WELL_KNOWN: dict[str, Any] = {
    **{it.__name__: it for it in (*CODES, *SCALARS, object) if not it.__name__.startswith("Numpy")},
    **{name: it for name, it in vars(builtins).items() if isinstance(it, type) and issubclass(it, Exception)},
    "NotImplemented": NotImplemented,
    "Ellipsis": Ellipsis,
}
WELL_KNOWN_NAMES = {id(value): name for name, value in WELL_KNOWN.items()}
_TOO_DEEP = f"a value nested more than {MAX_DEPTH} deep cannot cross"
_TOO_MANY = f"more than {MAX_ITEMS:,} items cannot cross at once"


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


def _packer() -> msgpack.Packer:
    return msgpack.Packer(default=_pack_int, strict_types=True, unicode_errors="surrogatepass")


def frame(message: list[Any]) -> bytes:
    """A message of scalars, ready to send."""
    body = _packer().pack(message)
    return HEADER.pack(len(body)) + body


def unpack(data: bytes | bytearray) -> Any:
    """A message's verb, extras and nodes. Its memory is bounded by MAX_ITEMS, not by what it claims."""
    count_items = None
    if len(data) > MAX_ITEMS // 8:
        total = 0

        def count_items(items: list[Any]) -> list[Any]:
            nonlocal total
            total += len(items)
            if total > MAX_ITEMS + 100:
                raise CannotCross(_TOO_MANY)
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


def verb_of(data: bytes | bytearray) -> object:
    reader = msgpack.Unpacker(max_buffer_size=32)
    reader.feed(data[:32])
    reader.read_array_header()
    return reader.unpack()


class Codec:
    """One side's half of a conversation. It handles one message at a time."""

    def __init__(self, *, inside: bool) -> None:
        self.shared = Shared(int(inside))
        #: Only the inside reports changes to a container that is too big to stay linked: an argument.
        self._inside = inside
        self._watch_large = inside
        #: A message is being encoded or decoded, so no other can be.
        self.busy = False
        self._packer = _packer()
        #: The containers in the current message, by identity when encoding and by number when decoding.
        self._seen: dict[int, Any] = {}
        self._links: list[Link] = []
        self._repeats: dict[int, int] = {}
        self._expanded = 0
        self._items = 0
        #: Above zero while encoding the content of a set or dict.
        self.keyed = 0

    def encode_object(self, value: Any, depth: int) -> Any:
        raise NotImplementedError

    def decode_object(self, node: list[Any], depth: int) -> Any:
        raise NotImplementedError

    def news(self) -> list[Any]:
        """What the other side must hear before it decodes the message. The list is emptied once sent."""
        raise NotImplementedError

    def hear(self, news: list[Any]) -> None:
        raise NotImplementedError

    def dumps(self, verb: str, values: Sequence[Any], *, last: bool = False) -> bytes:
        """Encode a message. ``last`` ends the outermost call, and with it the links that are not kept."""
        links = self.shared
        self._items = self.keyed = 0
        self._watch_large = self._inside and not last
        self.busy = True
        try:
            message: list[Any] = [verb, None]
            for value in values:
                message.append(value if type(value) in SCALARS else self.encode(value, 0))
            updates = self._updates(last) if links.by_number else []
            news = self.news()
            if news or updates or links.ended:
                message[1] = [news, updates, links.ended]
            body = self._packer.pack(message)
            if len(body) > MAX_BYTES:
                self._packer = _packer()
                raise CannotCross(f"more than {MAX_BYTES >> 20} MiB cannot cross at once")
            news.clear()
            links.ended.clear()
            for link in self._links:
                links.remember(link)
            if last:
                links.end_crowded()
        except RecursionError:
            raise CannotCross(_TOO_DEEP) from None
        finally:
            self.busy = False
            self._seen.clear()
            self._links.clear()
        return HEADER.pack(len(body)) + body

    def _updates(self, last: bool) -> list[Any]:
        links, updates = self.shared, []
        for link in [*(links.by_number if last else links.kept).values()]:
            if id(link.value) not in self._seen and link.changed():
                seen, pending = len(self._seen), len(self._links)
                try:
                    updates.append(self.encode(link.value, 1))
                except CannotCross:
                    if link.number not in links.kept or last:
                        raise
                    # It is no part of this message, which must not fail for it.
                    while len(self._seen) > seen:
                        self._seen.popitem()
                    del self._links[pending:]
                    links.end(link.number)
        links.end_unused()
        return updates

    def encode(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return value
        code = CODES.get(cls)
        if code is None:
            if id(value) in WELL_KNOWN_NAMES:
                return [NAMED, WELL_KNOWN_NAMES[id(value)]]
            code = numpy_code(cls)
            if code is None:
                return self.encode_object(value, depth)
        return self.encode_plain(value, code, depth)

    def encode_plain(self, value: Any, code: int, depth: int) -> list[Any]:
        if depth > MAX_DEPTH:
            raise CannotCross(_TOO_DEEP)
        kind, number = KINDS[code], None
        if kind.fill:
            if id(value) in self._seen:
                return [AGAIN, self._seen[id(value)]]
            number = self._seen[id(value)] = self.shared.number_for(value)
        unwatched = type(value) is list and len(value) > shared.MAX_ITEMS and not self._watch_large
        parts = value if unwatched else kind.parts(value)
        self._items += len(parts) + 3
        if self._items > MAX_ITEMS + 3:
            raise CannotCross(_TOO_MANY)
        flat = SCALARS.issuperset(map(type, parts))
        if flat:
            node = [~code, number, parts if type(parts) is list else [*parts]]
        else:
            node = [code, number]
            self.keyed += kind.keyed
            for part in parts:
                node.append(part if type(part) in SCALARS else self.encode(part, depth + 1))
            self.keyed -= kind.keyed
        if number is not None:
            self._links.append(Link(number, value, kind, None if unwatched else parts, flat))
        return node

    def loads(self, data: bytes | bytearray) -> tuple[Any, list[Any]]:
        """Decode a message into its verb and values, and apply its changes to linked containers."""
        verb, extras, *values = unpack(data)
        self._expanded = 0
        self.busy = True
        try:
            if extras:
                self.hear(extras[0])
            for index, node in enumerate(values):
                if type(node) is list:
                    values[index] = self.decode(node, 0)
            if extras:
                self.decode_updates(extras[1])
                for number in extras[2]:
                    self.shared.forget(number)
        except RecursionError:
            raise CannotCross(_TOO_DEEP) from None
        finally:
            self.busy = False
            self._seen.clear()
            self._repeats.clear()
        return verb, values

    def decode_updates(self, nodes: list[Any]) -> None:
        for node in nodes:
            self.decode(node, 1)

    def decode(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            return node
        tag = node[0]
        if tag < AGAIN:
            return self.decode_plain(node, depth)
        if tag == AGAIN:
            return self._again(node[1])
        return WELL_KNOWN[node[1]] if tag == NAMED else self.decode_object(node, depth)

    def decode_plain(self, node: list[Any], depth: int, cls: Any = None, value: Any = None) -> Any:
        """Build a plain value as an instance of ``cls``, or refill ``value`` or its link's container."""
        if depth > MAX_DEPTH:
            raise CannotCross(_TOO_DEEP)
        code, number = node[0], node[1]
        flat = code < 0
        kind = KINDS[~code if flat else code]
        if kind.fill:
            link = self.shared.by_number.get(number)
            if value is None and link is not None and link.kind is kind:
                value = link.value
            fresh = value is None and cls is None
            if value is None and kind.build is None:
                value = kind.type.__new__(cls or kind.type)  # type: ignore[call-overload]
            entry = self._seen[number] = [value, node, 0]
        before = self._expanded
        if flat:
            parts: Parts = node[2]
            if type(parts) is not list:
                raise TypeError("parts that are no list")
        else:
            parts = []
            for part in node[2:]:
                parts.append(self.decode(part, depth + 1) if type(part) is list else part)
        if kind.type is list and len(parts) > shared.MAX_ITEMS and flat and fresh and not self._inside:
            entry[0] = parts
            return parts
        if kind.build and (value is None or not kind.fill):
            value = kind.build(cls or kind.type, parts)
        elif kind.fill:
            kind.fill(value, parts)
        if kind.fill:
            entry[0], entry[2] = value, self._expanded - before
            if kind.keyed or kind.type is NumpyArray:  # their order or layout may differ here
                parts = kind.parts(value)
            self.shared.remember(Link(number, value, kind, parts, flat))
        return value

    def _again(self, number: int) -> Any:
        value, node, repeated = self._seen[number]
        if number not in self._repeats:
            self._repeats[number] = len(self._packer.pack(node))
        self._expanded += self._repeats[number] + repeated
        if self._expanded > MAX_EXPANDED_BYTES:
            raise CannotCross(
                f"a value that repeats itself to over {MAX_EXPANDED_BYTES >> 20} MiB cannot cross"
            )
        return value
