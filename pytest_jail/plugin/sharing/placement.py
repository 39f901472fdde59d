"""Setting up a jailed test's wide fixtures outside, as far as they belong there, and finding it its jail."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.internals.fixtures import Fixture
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.needs import WIDE, Needs, dependencies, may_ask_for
from pytest_jail.plugin.sharing.origin import Arrived, Inheritance, Origin
from pytest_jail.plugin.sharing.outside import Key, Outside, key_of
from pytest_jail.plugin.sharing.reach import NOTHING, Reach, reach_of
from pytest_jail.plugin.sharing.shared_jails import SharedJail, SharedJails, fixed_settings
from pytest_jail.plugin.sharing.transcript import Transcript
from pytest_jail.settings import Settings

__tracebackhide__ = True

_ABOVE_A_MODULE = frozenset(("session", "package"))
_MOST_ORIGINS = 4
_OUTCOMES = (Exception, pytest.fail.Exception, pytest.skip.Exception)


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


class _IsLive(BaseException):
    """Unwinds the set-up of a live fixture outside, and that of any fixture which asked for it."""

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key


def key_for(item: pytest.Item, fixture: Fixture) -> Key:
    return key_of(fixture.definition, fixtures.parameter(item, fixture))


class Placer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.needs, self.outside, self.jails = Needs(), Outside(run), SharedJails(run)
        #: A fixture that failed in a jail before anybody knew what it needs. It is next tried outside.
        self.to_try: Fixture | None = None
        self.tried: set[Key] = set()
        #: The fixtures whose jails were killed, and the test after the present one.
        self.killed: set[object] = set()
        self.following: pytest.Item | None = None
        #: The newest is last.
        self._origins: list[Origin] = []
        #: The jailed test whose fixtures are being set up, unless live ones are wanted outside too.
        self._item: pytest.Item | None = None
        self._transcript: Transcript | None = None
        self._is_trying = False
        #: Of the last test in a shared jail, while nothing has changed outside.
        self._last: tuple[Placement, SharedJail] | None = None

    def set_up_outside(self, definition: Any, request: Any, call: Callable[[], object]) -> object:
        """In place of ``pytest_fixture_setup``, for a wide fixture of any test."""
        item, outside, self._last = self._item, self.outside, None
        key = key_of(definition, getattr(request, "param", None))
        try:
            if not (item and outside.is_live(key)):
                self.jails.evict(definition)
                value = outside.set_up(definition, request, call, for_a_jail=item is not None)
                if not (item and outside.is_live(key)):
                    if item is None and not self._is_trying:
                        outside.forget_backups()
                    if not self._is_trying:
                        outside.note_use(key, definition.argname, request.node)
                    return value
            raise _IsLive(definition.argname, key)
        except _IsLive:
            assert item
            outside.end_trial(item, definition, request)
            raise

    def on_finished(self, definition: object) -> None:
        """A fixture has been torn down outside."""
        self._last = None
        self.outside.on_finished(definition)

    def forget_last(self) -> None:
        self._last = None

    def is_simple(self, item: pytest.Item, settings: Settings) -> Reach | None:
        """What the test's fresh jail must reach, if all its wide fixtures are ready and none is live."""
        wide = self.needs.of(item)
        if all(fixtures.is_ready(item, it) and it.definition not in self._run.live_outside for it in wide):
            return self._reach(item, settings, wide, [])
        return None

    def rejoin(self, item: pytest.Item, settings: Settings) -> tuple[Placement, SharedJail] | None:
        """The last test's placement and jail, if this test needs just the same."""
        if self._last is None:
            return None
        last, jail = self._last
        if last.item.parent is not item.parent or last.settings != settings or jail not in self.jails:
            return None
        if self.to_try or not self.needs.are_alike(item, last.item) or not jail.child.can_take(settings):
            return None
        jail.item, jail.collectors = item, item.listchain()[:-1]
        self._last = last._replace(item=item), jail
        return self._last

    def expects_to_join(self, item: pytest.Item, settings: Settings) -> bool:
        """Whether a jail is probably waiting for this test."""
        if settings.scope == "module":
            return any(jail.item.path == item.path for jail in self.jails)
        held = {key for jail in self.jails for key, it in jail.held.items() if it.is_live}
        return bool(held) and any(
            it.definition in held and self.outside.is_live(key_for(item, it)) for it in self.needs.of(item)
        )

    def arrange(self, item: pytest.Item, settings: Settings) -> Placement:
        """Raises what a fixture's set-up does."""
        self._item, self._transcript, placement = item, None, None
        try:
            self._try_outside(item)
            while placement is None:
                try:
                    placement = self._place(item, settings)
                except _IsLive as found:
                    is_named = found.key in [key_for(item, it) for it in self.needs.of(item)]
                    # It cannot be named if the fixture that asked for it overrides it.
                    if not (is_named or self.needs.imply(item, found.name)):
                        self.outside.pinned.add(found.key)
                    self._record().drop()
        except Arrived:
            self._transcript = None
            raise
        finally:
            self._item = None
            if transcript := self._transcript:
                transcript.give_back()
                self.outside.forget_backups()
        return placement

    def _record(self) -> Transcript:
        self._transcript = self._transcript or Transcript(self._run.config, self._run.log_handlers)
        return self._transcript

    def _place(self, item: pytest.Item, settings: Settings) -> Placement:
        wide, inside = self.needs.of(item), list[Fixture]()
        live = [it for it in wide if self.outside.is_eventful and self.outside.is_live(key_for(item, it))]
        for fixture in wide:
            if fixture in live or self._follows(item, settings, fixture, inside):
                inside.append(fixture)
            elif fixtures.is_ready(item, fixture):
                fixtures.set_up(item, fixture)
            elif not self._set_up_to_stay(item, fixture, is_last_word=not live):
                inside.append(fixture)
        for fixture in reversed(live):
            self.take_from_outside(item, fixture)
        if settings.scope == "module" and not self.expects_to_join(item, settings):
            self._set_up_for_module(item)
        return Placement(item, settings, wide, inside, live, self._reach(item, settings, wide, inside))

    def _follows(
        self, item: pytest.Item, settings: Settings, fixture: Fixture, inside: list[Fixture]
    ) -> bool:
        """Whether a fixture that is not live belongs in the jail all the same."""
        is_narrow = fixtures.scope_of(item, fixture) not in _ABOVE_A_MODULE
        if is_narrow and settings.scope == "module":
            return True
        if not inside or key_for(item, fixture) in self.outside.pinned:
            return False
        if any(it in inside for it in dependencies(item, fixture)):
            return True
        # It may rely on an earlier fixture without naming it, as setUpClass does on a test database.
        return not fixtures.is_ready(item, fixture) and (
            is_narrow
            or any(map(fixtures.is_autouse, inside))
            or any(fixture.definition in jail.held for jail in self.jails)
        )

    def _set_up_to_stay(self, item: pytest.Item, fixture: Fixture, *, is_last_word: bool) -> bool:
        """Set it up outside. Beside live fixtures, one that is harmless to repeat is left to their jail."""
        key, transcript, origin = key_for(item, fixture), self._record(), None
        is_known = key in self.outside.traces
        if is_last_word and not is_known and not fixtures.is_pytests_own(fixture.definition, item):
            origin = Origin(self._run, self.outside.inheritance())
        try:
            if is_last_word or not is_known or self.outside.traces[key].is_single:
                fixtures.set_up(item, fixture)
        except _IsLive:
            if origin:
                self._keep(origin)
                origin = None
            raise
        finally:
            if origin:
                origin.close()
        if is_last_word or self.outside.traces[key].is_single:
            transcript.keep()
            return True
        if fixtures.is_ready(item, fixture):
            self.outside.end_trial(item, fixture.definition)
        transcript.drop()
        return False

    def _keep(self, origin: Origin) -> None:
        self._origins.append(origin)
        if len(self._origins) > _MOST_ORIGINS:
            self._origins.pop(0).close()

    def take_from_outside(self, item: pytest.Item, fixture: Fixture) -> None:
        """An unjailed test has had it set up."""
        if fixture.definition in self.outside.up:
            try:
                self.outside.tear_down(item, fixture.definition)
            except (*_OUTCOMES, BaseExceptionGroup) as error:
                self.jails.failures.append(fixtures.describe_failure(item, error))

    def _try_outside(self, item: pytest.Item) -> None:
        """Set up ``to_try`` and all that comes before it, live or not, to see what it needs."""
        wanted, self.to_try = self.to_try, None
        if wanted is None:
            return
        transcript, earlier, self._item = self._record(), set(self.outside.up), None
        self._is_trying = True
        with contextlib.suppress(*_OUTCOMES):
            for fixture in self.needs.of(item):
                fixtures.set_up(item, fixture)
                if fixture == wanted:
                    break
        tried = [it for it in self.outside.up if it not in earlier]
        for definition in [wanted.definition, *reversed(tried)]:
            self.outside.end_trial(item, definition, fixtures.request_of(item))
        transcript.drop()
        self._item, self._is_trying = item, False

    def _set_up_for_module(self, item: pytest.Item) -> None:
        """Set up the session fixtures of the module's later tests: its jail cannot get them afterwards."""
        first = self._run.position(item)
        following = itertools.islice(item.session.items, first + 1, None) if first is not None else ()
        for other in itertools.takewhile(lambda it: _is_in_jail_of(item, it), following):
            transcript = None
            try:
                for fixture in fixtures.wide_fixtures(other, _ABOVE_A_MODULE):
                    if fixture.definition.cached_result is None and fixtures.skip_reason(other) is None:
                        (transcript := self._record()).keep()
                        fixtures.set_up_early(other, fixture)
            except _IsLive:
                self._record().drop()
            except _OUTCOMES:
                pass  # the failure is cached, and raised again for the test that it belongs to
            if transcript:
                transcript.keep()
            fixtures.end_request(other)

    def _reach(
        self, item: pytest.Item, settings: Settings, wide: list[Fixture], inside: list[Fixture]
    ) -> Reach:
        outside = self.outside
        if not outside.is_eventful:
            return NOTHING
        used = {it.definition for it in wide} - {it.definition for it in inside}
        others = {
            definition
            for definition, it in outside.up.items()
            if definition not in used and (it.trace.services or it.trace.serves or it.trace.silent_processes)
        }
        if others := others - self._run.live_outside:
            used |= others.intersection(
                it for name in may_ask_for(item) for it in fixtures.definitions(item, name)
            )
        stay = (it.trace for definition, it in outside.up.items() if definition in used)
        return reach_of(
            stay, filter(None, (outside.traces.get(key_for(item, it)) for it in inside)), settings
        )

    # Finding the jail

    def jail_for(self, placement: Placement) -> SharedJail:
        """A shared jail that waits for this test. Raises JailError."""
        item, settings = placement.item, placement.settings
        jail = next((it for it in self.jails if self._suits(it, placement)), None)
        for other in self.jails:
            is_in_the_way = any(
                it.definition in other.held and other.held[it.definition].is_single for it in placement.inside
            )
            if other is not jail and (is_in_the_way or self._is_for_module(other, placement)):
                self.jails.end(other)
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
            is_related = any(it.definition in held for it in placement.live) or self.needs.are_used_together(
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
                trace = self.outside.traces.get(key_for(placement.item, fixture))
                if not placement.live or trace is None or trace.is_single:
                    return False
        return True

    def _new_jail(self, placement: Placement) -> SharedJail:
        run, item, settings = self._run, placement.item, placement.settings
        spec = placement.reach.shown_by(run.view.spec(placement.reach.added_to(settings)))
        spec = spec._replace(adjustable=True)
        usable = (it for it in reversed(self._origins) if self._has_all(it.inherited, placement))
        kept = next((it for it in usable if it.can_serve(spec)), None) if placement.live else None
        origin = kept or Origin(run, self.outside.inheritance())
        try:
            jail = SharedJail(origin.fork(spec), item, settings, dict(origin.inherited))
        finally:
            if not kept and placement.live:
                self._keep(origin)
            elif not kept:
                origin.close()
        jail.child.settings = settings
        self.jails.add(jail)
        # The jail must end before a fixture outside that its own may rely on.
        for fixture in placement.fixtures:
            up = self.outside.up.get(fixture.definition)
            if (
                up
                and up.trace.is_single
                and fixture not in placement.inside
                and self._outlives(placement, fixture)
            ):
                fixture.definition.addfinalizer(functools.partial(self.jails.end, jail))
        return jail

    def _outlives(self, placement: Placement, fixture: Fixture) -> bool:
        widths = (WIDE.index(fixtures.scope_of(placement.item, it)) for it in placement.live)
        return WIDE.index(fixtures.scope_of(placement.item, fixture)) <= min(widths, default=len(WIDE))

    def close(self) -> None:
        try:
            self.jails.close()
        finally:
            while self._origins:
                self._origins.pop().close()


def _is_in_jail_of(first: pytest.Item, item: pytest.Item) -> bool:
    settings = settings_for(item)
    return settings is not None and settings.scope == "module" and item.path == first.path
