"""Mutable containers that both sides hold, so that each sees what the other changes.

A container that crosses gets a number, and each side remembers its content. Whoever speaks next
sends those that differ. The link ends once either side has no other reference to its copy, as is
so for most arguments and results.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from gc import get_referents
from operator import is_
from sys import getrefcount
from typing import Any, NamedTuple

from pytest_jail.native._native import lib
from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec.plain import Kind, Parts

__builtins__ = UNPATCHED
#: How the native scan reads each type, and how many parts come before its items. It reports any other type.
_FORMS: dict[type, tuple[int, int]] = {
    list: (lib.FORM_LIST, 0),
    dict: (lib.FORM_DICT, 0),
    Counter: (lib.FORM_DICT, 0),
    defaultdict: (lib.FORM_DICT, 1),
    set: (lib.FORM_ITERABLE, 0),
    deque: (lib.FORM_ITERABLE, 1),
}
_OTHER = lib.FORM_OTHER, 0


class Link(NamedTuple):
    """The native scan reads the first four fields."""

    value: Any
    #: The content that the other side has.
    parts: Parts
    form: int
    start: int
    number: int
    kind: Kind
    #: All its parts are scalars.
    flat: bool

    @classmethod
    def of(cls, number: int, value: Any, kind: Kind, parts: Parts, flat: bool) -> Link:
        form, start = _FORMS.get(kind.type, _OTHER)
        if form == lib.FORM_ITERABLE and type(value) is not kind.type:  # whose __iter__ is anybody's
            form, start = _OTHER
        return tuple.__new__(cls, (value, parts, form, start, number, kind, flat))

    def changed(self) -> bool:
        old = self.parts
        if self.kind.same:
            return not self.kind.same(self.value, old)
        new = self.value if type(self.value) is list else self.kind.parts(self.value)
        if len(new) != len(old):
            return True
        if self.kind.binary:
            if self.flat:
                return bool(new != old)
            # An array of objects, whose dtype and shape are new strings each time.
            return new[:2] != old[:2] or not all(map(is_, new[2:], old[2:], strict=False))
        return not all(map(is_, new, old, strict=False))


def find_changed(table: Mapping[Any, tuple[Any, ...]]) -> tuple[list[Any], list[Any]]:
    """Of entries laid out as a Link is, the keys of those that may have changed, and of the unused ones."""
    changed: list[Any] = []
    unused: list[Any] = []
    if table and lib.find_changed(id(table), id(changed), id(unused)):
        raise MemoryError
    return changed, unused


class Shared:
    def __init__(self, first_number: int) -> None:
        self._next = first_number
        self.by_number: dict[int, Link] = {}
        self._numbers: dict[int, int] = {}
        #: Ended links that the other side has yet to hear of.
        self.ended: dict[int, None] = {}

    def link_of(self, value: object) -> Link | None:
        return self.by_number.get(self._numbers.get(id(value), -1))

    def number_for(self, value: object) -> int:
        number = self._numbers.get(id(value))
        if number is not None:
            return number
        self._next += 2
        return self._next

    def remember(self, link: Link) -> None:
        self.forget(link.number)
        self.ended.pop(link.number, None)
        self.by_number[link.number] = link
        self._numbers[id(link.value)] = link.number

    def forget(self, number: int) -> None:
        link = self.by_number.pop(number, None)
        if link is not None:
            self._numbers.pop(id(link.value), None)

    def end(self, number: int) -> None:
        self.forget(number)
        self.ended[number] = None

    def end_unused(self, numbers: Iterable[int]) -> None:
        """End those of these links that nothing else refers to, and then the ones that they held."""
        pending, links = [*numbers], self.by_number
        while pending:
            number = pending.pop()
            if number in links and getrefcount(links[number].value) <= 2:
                if not links[number].flat:
                    pending += self._held_by(links[number].parts)
                self.end(number)

    def _held_by(self, parts: Parts) -> list[int]:
        """One that lies deeper, as in a tuple of tuples, ends with the next message."""
        numbers = self._numbers
        others = [it for it in parts if id(it) not in numbers]
        return [numbers[id(it)] for it in (*parts, *get_referents(*others)) if id(it) in numbers]

    def end_all(self) -> None:
        for number in [*self.by_number]:
            self.end(number)

    def save(self) -> list[tuple[Link, Parts]]:
        return [(link, link.kind.parts(link.value)) for link in self.by_number.values()]

    def restore(self, saved: list[tuple[Link, Parts]]) -> None:
        """Go back to the links, and to the content of their containers, at ``save``."""
        self.end_all()
        self.ended.clear()
        for link, parts in saved:
            assert link.kind.fill
            link.kind.fill(link.value, parts)
            self.remember(link)
