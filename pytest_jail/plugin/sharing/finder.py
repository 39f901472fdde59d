"""Finding the shared jail for a test: one that is waiting and suits it, or else a new one."""

import functools
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.internals.fixtures import Fixture
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.needs import WIDE, Needs
from pytest_jail.plugin.sharing.origin import Inheritance, Origin
from pytest_jail.plugin.sharing.outside import Outside, key_for
from pytest_jail.plugin.sharing.reach import Reach
from pytest_jail.plugin.sharing.shared_jails import SharedJail, SharedJails, fixed_settings
from pytest_jail.settings import Settings

__tracebackhide__ = True

_MOST_ORIGINS = 4


class Placement(NamedTuple):
    item: pytest.Item
    settings: Settings
    #: All its wide fixtures, those that belong in the jail, and those of them that are live.
    fixtures: list[Fixture]
    inside: list[Fixture]
    live: list[Fixture]
    reach: Reach

    @property
    def is_shared(self) -> bool:
        return bool(self.live) or self.settings.scope == "module"


class Finder:
    def __init__(self, run: Run, needs: Needs, outside: Outside, jails: SharedJails) -> None:
        self._run, self._needs, self._outside, self._jails = run, needs, outside, jails
        #: The newest is last.
        self._origins: list[Origin] = []
        #: Of the last test in a shared jail, while nothing has changed outside.
        self._last: tuple[Placement, SharedJail] | None = None

    def rejoin(self, item: pytest.Item, settings: Settings) -> tuple[Placement, SharedJail] | None:
        """The last test's placement and jail, if this test needs just the same."""
        if self._last is None:
            return None
        last, jail = self._last
        if last.item.parent is not item.parent or last.settings != settings or jail not in self._jails:
            return None
        if not self._needs.are_alike(item, last.item) or not jail.child.can_take(settings):
            return None
        jail.item, jail.collectors = item, item.listchain()[:-1]
        self._last = last._replace(item=item), jail
        return self._last

    def forget_last(self) -> None:
        """Something has changed outside."""
        self._last = None

    def expects_to_join(self, item: pytest.Item, settings: Settings) -> bool:
        """Whether a jail is probably waiting for this test."""
        if settings.scope == "module":
            return any(jail.item.path == item.path for jail in self._jails)
        held = {key for jail in self._jails for key, it in jail.held.items() if it.is_live}
        return bool(held) and any(
            it.definition in held and self._outside.is_live(key_for(item, it)) for it in self._needs.of(item)
        )

    def keep(self, origin: Origin) -> None:
        """It was made before a live fixture's trial, and so has nothing that the trial left."""
        self._origins.append(origin)
        if len(self._origins) > _MOST_ORIGINS:
            self._origins.pop(0).close()

    def jail_for(self, placement: Placement) -> SharedJail:
        """A shared jail that waits for this test. Raises JailError."""
        item, settings = placement.item, placement.settings
        jail = next((it for it in self._jails if self._suits(it, placement)), None)
        for other in self._jails:
            is_in_the_way = any(other.has_only_copy(it.definition) for it in placement.inside)
            if other is not jail and (is_in_the_way or self._is_for_module(other, placement)):
                self._jails.end(other)
        jail = jail or self._new_jail(placement)
        self._last = placement, jail
        jail.extend(placement.reach, self._run)
        jail.item, jail.collectors = item, item.listchain()[:-1]
        if settings.scope == "module":
            jail.lasts_for = {item.getparent(pytest.File)}  # type: ignore[type-abstract]
        elif settings.scope != "test":
            jail.lasts_for |= {fixtures.node_of(item, it) for it in placement.live}
        return jail

    def _is_for_module(self, jail: SharedJail, placement: Placement) -> bool:
        return (
            jail.settings.scope == placement.settings.scope == "module"
            and jail.item.path == placement.item.path
        )

    def _suits(self, jail: SharedJail, placement: Placement) -> bool:
        item, settings, held = placement.item, placement.settings, jail.held
        if jail.settings != fixed_settings(settings) or not jail.reach.can_grow_to(placement.reach):
            return False
        if settings.scope == "module":
            is_related = self._is_for_module(jail, placement)
        else:
            is_related = any(it.definition in held for it in placement.live) or self._needs.are_used_together(
                item,
                {it.name for it in placement.live},
                {key.argname for key, it in held.items() if it.is_live},
            )
        return is_related and self._has_all(jail.inherited, placement, held) and jail.child.can_take(settings)

    def _has_all(self, inherited: Any, placement: Placement, held: Any = ()) -> bool:
        """Whether a fork has the fixtures that the test needs from outside, or can safely repeat them."""
        for fixture in placement.fixtures:
            definition = fixture.definition
            found: Inheritance | None = inherited.get(definition)
            # The jail sets up a fixture of its own anew, unless it has inherited one.
            wanted = None if fixture in placement.inside else definition.cached_result
            if definition not in held and (found and found.cached) is not wanted:
                trace = self._outside.traces.get(key_for(placement.item, fixture))
                if not placement.live or trace is None or trace.is_single:
                    return False
        return True

    def _new_jail(self, placement: Placement) -> SharedJail:
        run, item, settings = self._run, placement.item, placement.settings
        spec = placement.reach.shown_by(run.view.spec(placement.reach.added_to(settings)))
        spec = spec._replace(adjustable=True)
        usable = (it for it in reversed(self._origins) if self._has_all(it.inherited, placement))
        kept = next((it for it in usable if it.can_serve(spec)), None) if placement.live else None
        origin = kept or Origin(run, self._outside.inheritance())
        try:
            jail = SharedJail(origin.fork(spec), item, settings, dict(origin.inherited))
        finally:
            if not kept and placement.live:
                self.keep(origin)
            elif not kept:
                origin.close()
        jail.child.settings = settings
        self._jails.add(jail)
        # The jail must end before a fixture outside that its own may rely on.
        for fixture in placement.fixtures:
            up = self._outside.up.get(fixture.definition)
            if (
                up
                and up.trace.is_single
                and fixture not in placement.inside
                and self._outlives(placement, fixture)
            ):
                fixture.definition.addfinalizer(functools.partial(self._jails.end, jail))
        return jail

    def _outlives(self, placement: Placement, fixture: Fixture) -> bool:
        widths = (WIDE.index(fixtures.scope_of(placement.item, it)) for it in placement.live)
        return WIDE.index(fixtures.scope_of(placement.item, fixture)) <= min(widths, default=len(WIDE))

    def close(self) -> None:
        try:
            self._jails.close()
        finally:
            while self._origins:
                self._origins.pop().close()
