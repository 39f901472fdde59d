"""The jails that wait for their next test, with the wide fixtures that are set up in each."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest

from pytest_jail.errors import JailError
from pytest_jail.internals import reports
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.report import budgets
from pytest_jail.plugin.run.child import Child
from pytest_jail.plugin.run.item_receiver import ItemReceiver
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.held_files import HeldFiles, lost_in_a_kill
from pytest_jail.plugin.sharing.origin import Inheritance
from pytest_jail.plugin.sharing.reach import NOTHING, Reach
from pytest_jail.settings import Settings

__tracebackhide__ = True

#: How long wide fixtures may take in a shared jail during one test, beside that test's own time limits.
LEAST_ALLOWANCE = 60.0


class Held(NamedTuple):
    """A wide fixture that is set up in a jail."""

    node: object
    is_live: bool
    is_single: bool


class SharedJail:
    def __init__(
        self, child: Child, item: pytest.Item, settings: Settings, inherited: dict[Any, Inheritance]
    ) -> None:
        self.child = child
        #: What its tests asked for, as far as it cannot change.
        self.settings = fixed_settings(settings)
        self.inherited = inherited
        self.held: dict[Any, Held] = {}
        self.reach, self.files = NOTHING, HeldFiles()
        #: The last test that ran in it, and those of that test's collectors that it has not yet left.
        self.item = item
        self.collectors: list[Any] = []
        #: It lasts as long as one of these collectors does.
        self.lasts_for: set[object] = set()
        #: How many tests it has run to their end.
        self.tests, self.is_evicted = 0, False
        self.allowance = LEAST_ALLOWANCE

    def extend(self, reach: Reach, run: Run) -> None:
        if reach is not NOTHING and (wider := self.reach | reach) != self.reach:
            self.child.jail.connect(wider.services - self.reach.services)
            run.view.carried_files |= self.files.add(wider.files, wider.logs)
            self.reach = wider

    def has_only_copy(self, definition: object) -> bool:
        """Whether it holds this fixture, and a second copy would do harm."""
        return definition in self.held and self.held[definition].is_single

    def stays_for(self, following: pytest.Item | None) -> bool:
        return following is not None and not self.lasts_for.isdisjoint(following.listchain())

    def move_towards(self, following: pytest.Item | None) -> None:
        """The jail has torn down all that the next test is not part of."""
        needed = following.listchain() if following else []
        self.collectors = [it for it in self.collectors if it in needed]
        self.held = {key: it for key, it in self.held.items() if it.node in needed}
        self.inherited = {key: it for key, it in self.inherited.items() if it.node in needed}


def fixed_settings(settings: Settings) -> Settings:
    return settings.fixed()._replace(
        scope=settings.scope or "auto",
        network=settings.network or "none",
        seccomp=settings.seccomp or "default",
    )


class _Leaving(ItemReceiver):
    """A jail's talk while it tears wide fixtures down between two tests."""

    failure: str | None = None

    def on_left(self, message: messages.Left) -> None:
        self.failure, self.is_complete = message.failure, True


class SharedJails:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._jails: list[SharedJail] = []
        #: How wide fixtures' teardowns have failed and what they have printed, for the present test's report.
        self.failures: list[str] = []
        self._output: list[tuple[str, str]] = []

    def __iter__(self) -> Iterator[SharedJail]:
        return iter(self._jails[:])

    def __bool__(self) -> bool:
        return bool(self._jails or self.failures or self._output)

    def report_on(self, item: pytest.Item) -> list[str]:
        """After the item's teardown: add what jails' teardowns have printed, and return how they failed."""
        while self._output:
            reports.add_before(item, "teardown", *self._output.pop())
        failures, self.failures = self.failures, []
        return failures

    def add(self, jail: SharedJail) -> None:
        self._jails.append(jail)

    def evict(self, definition: object, but: SharedJail | None = None) -> None:
        """End the jail that has this fixture, unless a second copy of it would do no harm."""
        for jail in self:
            if jail is not but and jail.has_only_copy(definition):
                self.end(jail)

    def end(self, jail: SharedJail) -> None:
        if jail in self._jails:
            jail.is_evicted = True
            self._leave(jail, None)

    def before_teardown(self, following: pytest.Item | None) -> None:
        """Fixtures in jails may depend on those outside, so they go first."""
        needed = following.listchain() if following else []
        for jail in self:
            if not jail.stays_for(following) or self._run.position(following) is None:
                self._leave(jail, None)
            elif any(it not in needed for it in jail.collectors):
                self._leave(jail, following)

    def _leave(self, jail: SharedJail, following: pytest.Item | None) -> None:
        child, is_whole, is_killed = jail.child, False, False
        stays = following is not None
        receiver = _Leaving(self._run, child, jail.item)
        try:
            position = self._run.position(following)
            child.begin(messages.RunTest(None, position, stays))
            child.watch.allow(jail.allowance)
            outcome = receiver.finish(last=not stays)
            self._output += child.streams.unreported(receiver.logged)
            child.streams.end_test()
            is_whole, is_killed = not outcome.verdict.fatal, outcome.verdict.fatal
            if not is_whole:
                names = ", ".join(it.argname for it in jail.held)
                self.failures.append(f"{outcome.message}, in the jail of the wide fixtures {names}")
            elif receiver.failure:
                self.failures.append(receiver.failure)
            if child.settings.strict:
                self.failures += budgets.untidiness(
                    {"leaked_processes": outcome.leaked_processes}, "a shared jail"
                )
            jail.move_towards(following)
        finally:
            if not (stays and is_whole):
                try:
                    self.retire(jail, is_whole=is_whole, is_killed=is_killed)
                except JailError as error:
                    self.failures.append(str(error))
                finally:
                    child.close()

    def retire(self, jail: SharedJail, *, is_whole: bool, is_killed: bool = False) -> None:
        """The jail gets no more work. ``is_whole``: it has torn its fixtures down. Raises JailError."""
        if jail not in self._jails:
            return
        self._jails.remove(jail)
        reach, wanted = jail.reach, set[str]()
        if is_whole:
            # A fixture that is going to be set up again expects its temporary files to be new.
            is_final = jail.lasts_for and not jail.is_evicted
            wanted = {it for it in reach.files if is_final or not self._run.view.is_temporary(it)}
        elif is_killed and jail.tests:
            wanted = set(reach.lasting & reach.databases)  # SQLite recovers what was committed
            self.failures += lost_in_a_kill(reach.lasting - wanted)
        self.failures += jail.files.carry_out(jail.child.jail, wanted, reach)

    def close(self) -> None:
        """The run was interrupted, or there would be none left."""
        with contextlib.ExitStack() as ending:
            for jail in self:
                ending.callback(self.end, jail)
