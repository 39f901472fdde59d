"""Setting up a jailed test's wide fixtures outside, as far as they belong there."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.internals.fixtures import Fixture
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.finder import Finder, Placement
from pytest_jail.plugin.sharing.held_files import keep_earlier_parts
from pytest_jail.plugin.sharing.needs import Needs, dependencies, may_ask_for
from pytest_jail.plugin.sharing.origin import Arrived, Origin
from pytest_jail.plugin.sharing.outside import FAILURES, Key, Outside, key_for, key_of
from pytest_jail.plugin.sharing.reach import NOTHING, Reach, reach_of
from pytest_jail.plugin.sharing.shared_jails import SharedJails
from pytest_jail.plugin.sharing.transcript import Transcript
from pytest_jail.settings import Settings

__tracebackhide__ = True

_ABOVE_A_MODULE = frozenset(("session", "package"))


class _IsLive(BaseException):
    """Unwinds the set-up of a live fixture outside, and that of any fixture which asked for it."""

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key


class Placer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.needs, self.outside, self.jails = Needs(), Outside(run), SharedJails(run)
        self.finder = Finder(run, self.needs, self.outside, self.jails)
        #: A fixture that failed in a jail before anybody knew what it needs. It is next tried outside.
        self.to_try: Fixture | None = None
        self.tried: set[Key] = set()
        #: For each fixture that tests have used, the node with which it ends.
        self.in_use_until: dict[Key, object] = {}
        #: The fixtures whose jails were killed, and the test after the present one.
        self.killed: set[object] = set()
        self.following: pytest.Item | None = None
        #: The jailed test whose fixtures are being set up, unless live ones are wanted outside too.
        self._item: pytest.Item | None = None
        self._transcript: Transcript | None = None
        self._is_trying = False

    def set_up_outside(self, definition: Any, request: Any, call: Callable[[], object]) -> object:
        """In place of ``pytest_fixture_setup``, for a wide fixture of any test."""
        item, outside = self._item, self.outside
        self.finder.forget_last()
        key = key_of(definition, getattr(request, "param", None))
        try:
            if not (item and outside.is_live(key)):
                self.jails.evict(definition)
                earlier = outside.traces.get(key)
                value = outside.set_up(definition, request, call, for_a_jail=item is not None)
                if not (item and outside.is_live(key)):
                    if not self._is_trying and (observer := outside.up[definition].observer):
                        emptied = observer.trace.emptied & earlier.lasting if earlier else ()
                        parts = {it: observer.backups.copy_of(it) for it in emptied}
                        self.note_use(key, definition.argname, request.node, parts)
                    if item is None and not self._is_trying:
                        outside.forget_backups()
                    return value
            raise _IsLive(definition.argname, key)
        except _IsLive:
            assert item
            outside.end_trial(item, definition, request)
            raise

    def note_use(self, key: Key, name: str, node: object, emptied: Mapping[str, str | None]) -> None:
        """A copy of the fixture serves until that node ends. ``emptied``: where its files' old content is."""
        if self.in_use_until.get(key) is node and key[0] not in self.killed:
            self.jails.failures += keep_earlier_parts(name, emptied)
        self.in_use_until[key] = node

    def is_simple(self, item: pytest.Item, settings: Settings) -> Reach | None:
        """What the test's fresh jail must reach, if all its wide fixtures are ready and none is live."""
        wide = self.needs.of(item)
        if all(fixtures.is_ready(item, it) and it.definition not in self._run.live_outside for it in wide):
            return self._reach(item, settings, wide, [])
        return None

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
        if settings.scope == "module" and not self.finder.expects_to_join(item, settings):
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
                self.finder.keep(origin)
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

    def take_from_outside(self, item: pytest.Item, fixture: Fixture) -> None:
        """An unjailed test has had it set up."""
        if fixture.definition in self.outside.up:
            try:
                self.outside.tear_down(item, fixture.definition)
            except (*FAILURES, BaseExceptionGroup) as error:
                self.jails.failures.append(fixtures.describe_failure(item, error))

    def _try_outside(self, item: pytest.Item) -> None:
        """Set up ``to_try`` and all that comes before it, live or not, to see what it needs."""
        wanted, self.to_try = self.to_try, None
        if wanted is None:
            return
        transcript, earlier, self._item = self._record(), set(self.outside.up), None
        self._is_trying = True
        with contextlib.suppress(*FAILURES):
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
            except FAILURES:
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


def _is_in_jail_of(first: pytest.Item, item: pytest.Item) -> bool:
    settings = settings_for(item)
    return settings is not None and settings.scope == "module" and item.path == first.path
