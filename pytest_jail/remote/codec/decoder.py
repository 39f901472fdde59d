"""Messages, which may be hostile, to Python values."""

from collections.abc import Iterator
from typing import Any

from pytest_jail.remote.codec.encoder import Encoder
from pytest_jail.remote.codec.plain import (
    KINDS,
    NumpyArray,
    Parts,
)
from pytest_jail.remote.codec.shared import Link, Shared
from pytest_jail.remote.codec.wire import (
    AGAIN,
    CUT,
    LATER,
    MAX_DEPTH,
    MAX_EXPANDED_BYTES,
    MAX_TUPLE_DEPTH,
    NAMED,
    NESTED,
    PART,
    TOO_DEEP,
    WELL_KNOWN,
    unpack,
    without_collecting,
)
from pytest_jail.remote.errors import CannotCross

_LARGE_BYTES = 1 << 16
_TUPLES_TOO_DEEP = f"tuples nested more than {MAX_TUPLE_DEPTH:,} deep cannot cross"


class Codec(Encoder):
    """One side's half of a conversation: messages to values too."""

    def __init__(self, *, inside: bool) -> None:
        super().__init__(Shared(int(inside)))
        #: By number, this message's containers: [value, node, where its mentions start, and end].
        self._seen: dict[int, list[Any]] = {}
        #: The number in each AGAIN and LATER, in order. One that leads back to an enclosing container is not.
        self._mentions: list[int] = []
        self._repeats = False
        #: Each NESTED tuple until a PART takes it, with how deep it is nested.
        self._parts: list[tuple[Any, int] | None] = []
        self._deepest = 0

    def decode_object(self, node: list[Any], depth: int) -> Any:
        raise NotImplementedError

    def hear(self, news: list[Any]) -> None:
        raise NotImplementedError

    def loads(self, data: bytes | bytearray) -> tuple[Any, list[Any]]:
        """Decode a message into its verb and values, and apply its changes to linked containers."""
        if len(data) < _LARGE_BYTES:
            return self._loads(data)
        with without_collecting():
            return self._loads(data)

    def _loads(self, data: bytes | bytearray) -> tuple[Any, list[Any]]:
        verb, extras, *values = unpack(data)
        news, later, updates, ended = extras or ([], [], [], [])
        self.busy = True
        try:
            if news:
                self.hear(news)
            for index, node in enumerate(values):
                if type(node) is list:
                    values[index] = self.decode(node, 0)
            if extras or self._repeats:
                of_values = len(self._mentions)
                for node in later:
                    self.decode_plain(node, CUT)
                of_later = len(self._mentions)
                self.decode_updates(updates)
                if self._repeats:
                    self._bound_repeats(self._mentions[:of_values] + self._mentions[of_later:])
            for number in ended:
                self.shared.forget(number)
        except RecursionError:
            raise CannotCross(TOO_DEEP) from None
        finally:
            self.busy = self._repeats = False
            if self._seen or self._parts:
                for scratch in (self._seen, self._mentions, self._parts):
                    scratch.clear()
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
            value, _, _, end = self._seen[node[1]]
            if end is not None:
                self._mentions.append(node[1])
                self._repeats = True
            return value
        if tag < LATER:
            return WELL_KNOWN[node[1]] if tag == NAMED else self.decode_object(node, depth)
        if tag == LATER:
            return self._decode_later(*node[1:])
        return self._decode_nested(node, depth)

    def _decode_later(self, code: int, number: int) -> Any:
        kind, link = KINDS[code], self.shared.by_number.get(number)
        if kind.build is not None:
            raise TypeError("a container that cannot be filled later")
        if link is None or link.kind is not kind:
            value = kind.type()
            self.shared.remember(link := Link.of(number, value, kind, kind.parts(value), True))
        self._repeats |= number in self._seen
        self._seen.setdefault(number, [link.value, None, 0, 0])
        self._mentions.append(number)
        return link.value

    def _decode_nested(self, node: list[Any], depth: int) -> Any:
        if node[0] == PART:
            (value, height), self._parts[node[1]] = self._parts[node[1]], None
            self._deepest = max(self._deepest, depth + height)
            return value
        if node[0] != NESTED:
            raise ValueError("an unknown tag")
        outer = self._deepest
        for inner in node[1:]:
            self._deepest = depth
            value = self.decode(inner, depth)
            if self._deepest > MAX_TUPLE_DEPTH:
                raise CannotCross(_TUPLES_TOO_DEEP)
            if inner is not node[-1]:
                self._parts.append((value, self._deepest - depth))
        self._deepest = max(outer, self._deepest)
        return value

    def decode_plain(self, node: list[Any], depth: int, cls: Any = None, value: Any = None) -> Any:
        """Build a plain value as an instance of ``cls``, or refill ``value`` or its link's container."""
        if depth > self._deepest:
            self._deepest = depth
        if depth > MAX_DEPTH:
            raise CannotCross(TOO_DEEP)
        code, number = node[0], node[1]
        flat = code < 0
        kind = KINDS[~code if flat else code]
        if kind.fill:
            link = self.shared.by_number.get(number)
            if value is None and link is not None and link.kind is kind:
                value = link.value
            if value is None and kind.build is None:
                value = kind.type.__new__(cls or kind.type)  # type: ignore[call-overload]
            entry = self._seen[number] = [value, node, len(self._mentions), None]
        if flat:
            parts: Parts = node[2]
            if type(parts) is not list:
                raise TypeError("parts that are no list")
        else:
            parts = []
            for part in node[2:]:
                parts.append(self.decode(part, depth + 1) if type(part) is list else part)
        if kind.build and (value is None or not kind.fill):
            value = kind.build(cls or kind.type, parts)
        elif kind.fill:
            kind.fill(value, parts)
        if kind.fill:
            entry[0], entry[3] = value, len(self._mentions)
            if kind.keyed or kind.type is NumpyArray:  # their order or layout may differ here
                parts = kind.parts(value)
            self.shared.remember(Link.of(number, value, kind, parts, flat))
        return value

    def _bound_repeats(self, mentions: list[int]) -> None:
        """Add up the sizes of the containers, each once for every mention, without recursion."""
        sizes: dict[int | None, int] = {None: 0}
        done: set[int | None] = set()
        stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(mentions))]
        while stack:
            parent, rest = stack[-1]
            for number in rest:
                if number not in sizes:
                    _, node, start, end = self._seen[number]
                    sizes[number] = len(self._packer.pack(node))
                    stack.append((number, iter(self._mentions[start:end])))
                    break
                sizes[parent] += sizes[number] if number in done else 0
            else:
                done.add(stack.pop()[0])
                if sizes[parent] > MAX_EXPANDED_BYTES:
                    self._empty_all()
                    raise CannotCross(
                        f"a value that repeats itself to over {MAX_EXPANDED_BYTES >> 20} MiB cannot cross"
                    )
                if stack:
                    sizes[stack[-1][0]] += sizes[parent]

    def _empty_all(self) -> None:
        """The test may hold some of the containers, and its report would try to show them."""
        for number, (value, *_) in self._seen.items():
            kind: Any = self.shared.by_number[number].kind
            if kind.build is None:
                kind.type.clear(value)
