"""Mutable containers that both sides hold, so that each sees what the other changes.

A container that crosses gets a number, and each side remembers its content. Whoever speaks next
sends those that differ. The link ends once either side has no other reference to its copy, as is
so for most arguments and results, or once newer containers crowd it out.
"""

from operator import is_
from sys import getrefcount
from typing import Any

from pytest_jail.remote.plain import Kind, Parts

#: What stays linked between calls. It bounds what a call spends on looking for changes.
MAX_CONTAINERS = 256
MAX_ITEMS = 10_000
#: A longer run of scalars is compared with ``==``, which is 25 times as fast but takes 1.0 for 1.
_COMPARED_BY_VALUE = 100_000


class Link:
    __slots__ = ("flat", "kind", "number", "parts", "value", "weight")

    def __init__(self, number: int, value: Any, kind: Kind, parts: Parts | None, flat: bool) -> None:
        self.number = number
        self.value = value
        self.kind = kind
        #: The content that the other side has. None if it is not worth a copy.
        self.parts = parts
        self.flat = flat
        self.weight = MAX_ITEMS + 1
        if kind.build is None and type(value) is not kind.type:
            self.weight = 0  # a subclass: its methods run inside, and its content is read outside
        elif parts is not None:
            self.weight = len(parts) + (len(parts[-1]) // 8 if kind.binary else 0)

    def changed(self) -> bool:
        old = self.parts
        if old is None:
            return False
        new = self.value if type(self.value) is list else self.kind.parts(self.value)
        if len(new) != len(old):
            return True
        if self.flat and (self.kind.binary or len(old) > _COMPARED_BY_VALUE):
            try:
                return bool(new != old)
            except Exception:
                return True
        if self.kind.binary:  # an array of objects, whose dtype and shape are new strings each time
            return new[:2] != old[:2] or not all(map(is_, new[2:], old[2:]))
        return not all(map(is_, new, old))


class Shared:
    def __init__(self, first_number: int) -> None:
        self._next = first_number
        self.by_number: dict[int, Link] = {}
        self.by_identity: dict[int, Link] = {}
        #: Oldest first. The other links are checked only when the outermost call returns, and end then.
        self.kept: dict[int, Link] = {}
        self._weight = 0
        #: Ended links that the other side has yet to hear of.
        self.ended: list[int] = []

    def number_for(self, value: object) -> int:
        link = self.by_identity.get(id(value))
        if link is not None:
            return link.number
        self._next += 2
        return self._next

    def remember(self, link: Link) -> None:
        self.forget(link.number)
        self.by_number[link.number] = self.by_identity[id(link.value)] = link
        if link.weight <= MAX_ITEMS:
            self.kept[link.number] = link
            self._weight += link.weight
            while self._weight > MAX_ITEMS or len(self.kept) > MAX_CONTAINERS:
                self._weight -= self.kept.pop(next(iter(self.kept))).weight

    def forget(self, number: int) -> None:
        link = self.by_number.pop(number, None)
        if link is not None:
            self.by_identity.pop(id(link.value), None)
            if self.kept.pop(number, None):
                self._weight -= link.weight

    def end(self, number: int) -> None:
        self.forget(number)
        self.ended.append(number)

    def end_unused(self) -> None:
        # Newest first: a container is remembered after its content, and must let go of that first.
        for number in [*reversed(self.kept)]:
            if getrefcount(self.kept[number].value) <= 2:
                self.end(number)

    def end_crowded(self) -> None:
        if len(self.by_number) > len(self.kept):
            for number in self.by_number.keys() - self.kept.keys():
                self.end(number)

    def end_all(self) -> None:
        for number in [*self.by_number]:
            self.end(number)

    def save(self) -> list[tuple[Link, Parts]]:
        return [(link, link.kind.parts(link.value)) for link in self.kept.values()]

    def restore(self, saved: list[tuple[Link, Parts]]) -> None:
        """Go back to the links, and to the content of their containers, at ``save``."""
        self.end_all()
        self.ended.clear()
        for link, parts in saved:
            assert link.kind.fill
            link.kind.fill(link.value, parts)
            self.remember(link)
