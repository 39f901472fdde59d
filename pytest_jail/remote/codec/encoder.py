"""Python values to messages. Each side adds how its own objects cross."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from pytest_jail.remote.codec.plain import (
    CODES,
    KINDS,
    SCALARS,
    innermost_first,
    library_code,
)
from pytest_jail.remote.codec.shared import Link, Shared, find_changed
from pytest_jail.remote.codec.wire import (
    AGAIN,
    CUT,
    LATER,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_ITEMS,
    NAMED,
    NESTED,
    PART,
    TOO_DEEP,
    TOO_MANY,
    WELL_KNOWN_NAMES,
    new_packer,
    without_collecting,
)
from pytest_jail.remote.errors import CannotCross


class Encoder:
    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        #: A message is being encoded or decoded, so no other can be.
        self.busy = False
        #: Above zero while encoding the content of a set or dict.
        self.keyed = 0
        #: How many messages have carried a change to a container.
        self.updated = 0
        #: What this message has said once and need not say again, by identity.
        self.said: dict[int, int] = {}
        self._packer = new_packer()
        self._links: list[Link] = []
        self._later: deque[tuple[Any, int, int]] = deque()
        self._tuples: dict[int, list[int]] = {}
        self._items = self._tuple_count = 0
        #: The links that the last message made or renewed.
        self._renewed: list[int] = []

    def encode_object(self, value: Any, depth: int) -> Any:
        raise NotImplementedError

    def news(self) -> list[Any]:
        """What the other side must hear before it decodes the message. The list is emptied once sent."""
        raise NotImplementedError

    def dumps(self, verb: str, values: Sequence[Any]) -> bytes:
        links = self.shared
        self._items = self._tuple_count = self.keyed = 0
        self.busy = True
        try:
            message: list[Any] = [verb, None]
            for value in values:
                message.append(value if type(value) in SCALARS else self.encode(value, 0))
            later = [*self._encode_later()] if self._later else []
            updates = self._updates() if links.by_number else []
            news = self.news()
            if news or later or updates or links.ended:
                message[1] = [news, later, updates, [*links.ended]]
            body = self._packer.pack(message)
            if len(body) > MAX_BYTES:
                self._packer = new_packer()
                raise CannotCross(f"more than {MAX_BYTES >> 20} MiB cannot cross at once")
            news.clear()
            links.ended.clear()
            self.updated += bool(updates)
            self._renewed = [link.number for link in self._links]
            for link in self._links:
                links.remember(link)
        except RecursionError:
            raise CannotCross(TOO_DEEP) from None
        finally:
            self.busy = False
            if self.said or self._tuples:
                for scratch in (self.said, self._links, self._later, self._tuples):
                    scratch.clear()
        return body

    def release_sent(self) -> None:
        """Free what only the last message's links still hold, such as a large result."""
        self.shared.end_unused(self._renewed)

    def _updates(self) -> list[Any]:
        links, updates = self.shared, []
        suspects, unused = find_changed(links.by_number)
        for number in suspects:
            if id(links.by_number[number].value) not in self.said and links.by_number[number].changed():
                try:
                    updates.append(self.encode(links.by_number[number].value, 1))
                    updates += self._encode_later()
                except CannotCross as error:
                    links.end(number)  # or no later message could be sent
                    raise CannotCross(f"{error}, and a container that both sides hold has it now") from None
        links.end_unused(unused)
        return updates

    def encode(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return value
        code = CODES.get(cls)
        if depth >= CUT:
            if code is not None and KINDS[code].build is None and id(value) not in self.said:
                number = self.said[id(value)] = self.shared.number_for(value)
                self._later.append((value, code, number))
                return [LATER, code, number]
            if issubclass(cls, tuple):
                return self._encode_nested(value, depth)
        return self._encode_whole(value, code, depth)

    def _encode_whole(self, value: Any, code: int | None, depth: int) -> Any:
        if code is None:
            if id(value) in WELL_KNOWN_NAMES:
                return [NAMED, WELL_KNOWN_NAMES[id(value)]]
            code = library_code(type(value))
            if code is None:
                return self.encode_object(value, depth)
        return self.encode_plain(value, code, depth)

    def _encode_later(self) -> Iterator[list[Any]]:
        with without_collecting() if self._later else nullcontext():
            while self._later:
                yield self._encode_parts(*self._later.popleft(), CUT)

    def _encode_nested(self, value: tuple[Any, ...], depth: int) -> list[Any]:
        if indexes := self._tuples.get(id(value)):
            return [PART, indexes.pop()]
        node: list[Any] = [NESTED]
        for inner in innermost_first(value, MAX_ITEMS // 3):
            node.append(self._encode_whole(inner, CODES.get(type(inner)), depth))
            if inner is not value:
                self._tuples.setdefault(id(inner), []).append(self._tuple_count)
                self._tuple_count += 1
        return node if len(node) > 2 else node[1]

    def encode_plain(self, value: Any, code: int, depth: int) -> list[Any]:
        if depth > MAX_DEPTH:
            raise CannotCross(TOO_DEEP)
        number = None
        if KINDS[code].fill:
            if id(value) in self.said:
                return [AGAIN, self.said[id(value)]]
            number = self.said[id(value)] = self.shared.number_for(value)
        return self._encode_parts(value, code, number, depth)

    def _encode_parts(self, value: Any, code: int, number: int | None, depth: int) -> list[Any]:
        kind = KINDS[code]
        parts = kind.parts(value)
        self._items += len(parts) + 3
        if self._items > MAX_ITEMS + 3:
            raise CannotCross(TOO_MANY)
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
            self._links.append(Link.of(number, value, kind, parts, flat))
        return node
