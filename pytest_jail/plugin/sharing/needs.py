"""Which wide fixtures a test needs: those that it names, and those that its code may ask for as it runs."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.internals.fixtures import Fixture

#: The widest first.
WIDE = ("session", "package", "module", "class")
#: pytest-asyncio builds the names of its event loops' fixtures.
_BUILT_NAMES = re.compile(r"_\w+_scoped_runner")


class Needs:
    def __init__(self) -> None:
        #: For tests that are alike, what one of them asked for with ``getfixturevalue``.
        self._implied: dict[object, dict[str, None]] = {}
        self._name_sets: set[frozenset[str]] | None = None

    def imply(self, item: pytest.Item, name: str) -> bool:
        """Returns whether that is news."""
        names = self._implied.setdefault(_likeness(item), {})
        is_new, names[name] = name not in names, None
        return is_new

    def of(self, item: pytest.Item) -> list[Fixture]:
        """In the order in which pytest would set them up."""
        named = list(fixtures.wide_fixtures(item, WIDE))
        if self._implied and (implied := self._implied.get(_likeness(item))):
            found = filter(None, (fixtures.find(item, it) for it in implied))
            named += [it for it in found if fixtures.scope_of(item, it) in WIDE]
            named.sort(key=lambda it: WIDE.index(fixtures.scope_of(item, it)))
        ordered: dict[object, Fixture] = {}
        entered: set[object] = set()

        def add(fixture: Fixture) -> None:
            if fixture.definition not in entered:
                entered.add(fixture.definition)
                for other in dependencies(item, fixture):
                    add(other)
                ordered[fixture.definition] = fixture

        for fixture in named:
            add(fixture)
        return list(ordered.values())

    def are_alike(self, item: pytest.Item, sibling: pytest.Item) -> bool:
        """Whether two tests of one collector need the same wide fixtures, with no parameters for them."""
        for it in (item, sibling):
            parameters = getattr(getattr(it, "callspec", None), "params", ())
            if any(
                fixtures.scope_of(it, found) in WIDE
                for name in parameters
                if (found := fixtures.find(it, name))
            ):
                return False
        return _likeness(item) == _likeness(sibling)

    def are_used_together(self, item: pytest.Item, ours: set[str], theirs: set[str]) -> bool:
        """Whether any test of the run names fixtures of both sets."""
        if self._name_sets is None:
            self._name_sets = {frozenset(getattr(it, "fixturenames", ())) for it in item.session.items}
        return any(not (it.isdisjoint(ours) or it.isdisjoint(theirs)) for it in self._name_sets)


def dependencies(item: pytest.Item, fixture: Fixture) -> Iterator[Fixture]:
    for name in fixture.definition.argnames:
        other = fixtures.find(item, name, fixture.depth + 1 if name == fixture.name else 0)
        if other and fixtures.scope_of(item, other) in WIDE:
            yield other


def _likeness(item: pytest.Item) -> object:
    marks = frozenset(mark.name for mark in item.iter_markers())
    return item.parent, tuple(getattr(item, "fixturenames", ())), marks, frozenset(_asked_by_test(item))


@functools.lru_cache(4096)
def _texts(code: CodeType) -> frozenset[str] | None:
    """The strings in code that calls ``getfixturevalue``, and None for any other."""
    inner = [_texts(it) for it in code.co_consts if isinstance(it, CodeType)]
    if "getfixturevalue" not in code.co_names and all(it is None for it in inner):
        return None
    constants = (it for value in code.co_consts for it in (value if type(value) is tuple else (value,)))
    return frozenset(it for it in constants if type(it) is str).union(*filter(None, inner))


def _asked_by(function: Any) -> frozenset[str] | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return _texts(code) if isinstance(code, CodeType) else None


def _asked_by_test(item: pytest.Item) -> set[str]:
    """The wide or narrow fixtures that the test's own code and parameters name."""
    names = set(_asked_by(getattr(item, "function", None)) or ())
    for value in getattr(getattr(item, "callspec", None), "params", {}).values():
        name = getattr(value, "name", None) if "lazy" in type(value).__module__ else value
        if type(name) is str and name.isidentifier():
            names.add(name)
    return {name for name in names if fixtures.find(item, name)}


def may_ask_for(item: pytest.Item) -> set[str]:
    """The names that the test's code and fixtures spell out. A jail's word is not enough to run another."""
    found: set[str] = set()
    pending = [*getattr(item, "fixturenames", ()), *_asked_by_test(item)]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            for definition in fixtures.definitions(item, name):
                pending += [*definition.argnames, *(_asked_by(definition.func) or ())]
    return found


def is_asked_openly(item: pytest.Item, name: str) -> bool:
    return bool(_BUILT_NAMES.fullmatch(name)) or name in may_ask_for(item)
