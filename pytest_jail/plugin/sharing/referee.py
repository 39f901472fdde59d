"""Answering a jail that is about to set up a wide fixture, or has done so. All that it says is hostile.

The answer is whether to go on. If not, the jail abandons the test's setup, and pytest begins it again.
"""

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.internals.fixtures import Fixture
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.holdings.observer import Trace
from pytest_jail.plugin.run.item_receiver import ItemReceiver
from pytest_jail.plugin.sharing.finder import Placement
from pytest_jail.plugin.sharing.needs import WIDE, is_asked_openly
from pytest_jail.plugin.sharing.outside import key_for
from pytest_jail.plugin.sharing.placement import Placer
from pytest_jail.plugin.sharing.reach import reach_of
from pytest_jail.plugin.sharing.shared_jails import LEAST_ALLOWANCE, Held, SharedJail
from pytest_jail.settings import Settings

_AFTER_A_KILL = "The jail of {} was killed, so its teardown never ran."
_AFTER_A_TRIAL = "The fixture {} is live, so it was set up and torn down outside before this."
_CLEAR_IT = " This set-up may have met what was left. Fix: let the fixture clear that first, or allow for it."


class Referee:
    """For one attempt at one test."""

    def __init__(self, placer: Placer, item: pytest.Item, settings: Settings) -> None:
        self._placer, self._item, self._settings = placer, item, settings
        self.placement: Placement | None = None
        self.jail: SharedJail | None = None
        self._begun: set[Fixture] = set()

    def _find(self, name: str, depth: int) -> Fixture | None:
        fixture = fixtures.find(self._item, name, depth) if depth >= 0 else None
        return fixture if fixture and fixtures.scope_of(self._item, fixture) in WIDE else None

    def _is_expected(self, fixture: Fixture) -> bool:
        return self.jail is not None and self.placement is not None and fixture in self.placement.fixtures

    def begins(self, receiver: ItemReceiver, message: messages.FixtureBegins) -> bool:
        placer, item, jail = self._placer, self._item, self.jail
        if (fixture := self._find(*message)) is None or fixture in self._begun:
            return True
        self._begun.add(fixture)
        trace = placer.outside.traces.get(key_for(item, fixture))
        if jail and self._is_expected(fixture):
            jail.allowance = max(jail.allowance, LEAST_ALLOWANCE + 10 * trace.seconds if trace else 0)
            if receiver.phase == "setup" and self._settings.scope != "module":
                receiver.child.watch.allow(jail.allowance)
            return True
        if not is_asked_openly(item, fixture.name):
            return True
        can_retry = receiver.phase == "setup" and self._settings.scope != "module" and not fixture.depth
        if can_retry and placer.needs.imply(item, fixture.name):
            return False
        placer.jails.evict(fixture.definition, but=jail)
        if placer.outside.is_live(key_for(item, fixture)):
            placer.take_from_outside(item, fixture)
        if trace:
            receiver.child.jail.connect(
                it for it in reach_of([], [trace], self._settings).services if not it.host
            )
        return True

    def ended(self, receiver: ItemReceiver, message: messages.FixtureEnded) -> bool:
        placer, item, jail = self._placer, self._item, self.jail
        receiver.child.watch.resume()
        if (fixture := self._find(message.name, message.depth)) is None or jail is None:
            return True
        key, node = key_for(item, fixture), fixtures.node_of(item, fixture)
        trace, failure = placer.outside.traces.get(key), message.failure
        can_retry = (
            receiver.phase == "setup" and self._is_expected(fixture) and self._settings.scope != "module"
        )
        if can_retry and key not in placer.tried and self._may_lack_something(receiver, message):
            if trace is None or trace.is_hearsay:
                placer.tried.add(key)
                placer.to_try = fixture
                return False
            if failure is not None and trace.holds and trace.ran_programs and not trace.has_threads:
                placer.tried.add(key)
                placer.outside.pinned.add(key)
                return False
        if failure is not None and fixture.definition in placer.killed:
            receiver.notes.advice.append(_AFTER_A_KILL.format(fixture.name) + _CLEAR_IT)
        elif failure is not None and trace and trace.holds and not trace.is_hearsay:
            receiver.notes.advice.append(_AFTER_A_TRIAL.format(fixture.name) + _CLEAR_IT)
        if trace is None and self._is_expected(fixture) and self._settings.scope != "module":
            trace = Trace(holds=message.holds[:3], is_single=message.is_single, is_hearsay=True)
            placer.outside.note(key, trace)
        emptied = trace.emptied & trace.lasting if trace and message.empties_files else ()
        placer.note_use(key, fixture.name, node, {it: it for it in emptied})  # the host's are as they were
        is_live = placer.outside.is_live(key)
        jail.held[fixture.definition] = Held(node, is_live, is_live or message.is_single)
        if is_live and self._settings.scope in (None, "auto"):
            jail.lasts_for.add(node)
        return True

    def _may_lack_something(self, receiver: ItemReceiver, message: messages.FixtureEnded) -> bool:
        """Whether the jail may have changed how the set-up went, or will keep the fixture's files."""
        withheld = receiver.notes.withheld
        if message.failure is not None:
            return message.ran_programs or bool(withheld.hints(message.failure))
        return message.holds_files or withheld.has_surely_mattered()

    def finishes(self, receiver: ItemReceiver) -> None:
        """The jail is tearing a wide fixture down, which is no part of the test's own time."""
        jail, following = self.jail, self._placer.following
        if jail and self._settings.scope != "module" and receiver.phase != "call":
            needed = following.listchain() if following and jail.stays_for(following) else []
            has_parameters = receiver.phase == "setup" and hasattr(self._item, "callspec")
            if has_parameters or any(it.node not in needed for it in jail.held.values()):
                receiver.child.watch.allow(jail.allowance)
