"""The side of a shared jail: it runs one test after another, and keeps wide fixtures between them."""

import gc
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from pytest_jail.internals import capture, fixtures, reports
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.channel.sender import leave
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.holdings.observer import Observer, Trace
from pytest_jail.plugin.run.jailed_test import Inside
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.origin import Arrived
from pytest_jail.plugin.sharing.outside import FAILURES
from pytest_jail.sandbox.host import within
from pytest_jail.settings import Settings

__tracebackhide__ = True


def serve_shared(run: Run, arrived: Arrived, item: pytest.Item) -> NoReturn:
    """``item`` is the test in whose setup hook the origin was made."""
    inherited = fixtures.inherited_fixtures(item)
    inside = _SharedInside(run, arrived.link, arrived.streams, item)
    fixtures.forget_with_their_nodes(inherited)
    fixtures.abandon_item(item)
    reports.sections(item).clear()
    run.timers.timeout = None
    inside.arrive()
    inside.serve(None, None, True)


class _SharedInside(Inside):
    _logged, _is_leaving, _set_ups = "", False, 0

    def _carry_out(self, orders: messages.RunTest) -> None:
        if orders.position is not None:
            self._logged = orders.logged
            vars(self._session.items[orders.position]).update(orders.counters or {})
            handler = self._set_up_again if orders.hooks_have_begun else self._without_outsiders
            self._run.handlers["pytest_runtest_setup"] = handler
            super()._carry_out(orders)
            return
        following = None if orders.following is None else self._session.items[orders.following]
        manager, failure = capture.capture_manager(self._config), None
        self._is_leaving = True
        if manager:
            manager.resume_global_capture()
        try:
            with capture.recording_logs(self._config):
                fixtures.leave_for(self._session, following)
        except BaseException as error:
            failure = fixtures.describe_failure(self._item, error)
        if manager:
            manager.suspend_global_capture()
        self._is_leaving, self._stays = False, orders.stays
        if not orders.stays:
            gc.collect()  # which closes the files of a fixture that has no teardown
            self._note_lost_records()
        self._settle(last=True)
        self._link.send_after_output(messages.Left(failure))
        if not orders.stays:
            leave(0)

    def _set_up_again(self, name: str, methods: Any, arguments: Any, first: bool) -> Any:
        roles = self._run.hook_roles
        return self._run.call(name, roles.heard_in_part(roles.of(methods).inside), arguments, first)

    def _set_up_wide(self, definition: Any, request: Any, call: Callable[[], object]) -> object:
        """Tell pytest what the fixture turned out to be."""
        run, error = self._run, None
        if (settings_for(self._item) or Settings()).scope == "module":
            return call()
        self._set_ups = number = self._set_ups + 1
        with run.files.opening("a fixture") as opened:
            observer = Observer(opened, run.files.sort, self._is_temporary)
            with observer.watching(is_outside=False):
                try:
                    value = call()
                except FAILURES as raised:
                    error = raised
        trace = observer.trace
        if self._set_ups != number:  # it asked for another wide fixture, which has answered for itself
            trace = Trace(is_single=trace.is_single)
        if not self._is_abandoned:
            self._sender.send_notes(error, whole=True)
            failure = f"{type(error).__name__}: {error}"[:10_000] if error else None
            facts = (
                trace.holds,
                trace.is_single,
                trace.ran_programs,
                not all(map(self._is_temporary, trace.files | trace.logs)),
                bool(trace.emptied),
            )
            depth = fixtures.depth_of(self._item, definition)
            self._ask_to_go_on(messages.FixtureEnded(definition.argname, depth, failure, *facts))
        if error:
            raise error
        definition.addfinalizer(self._announce_teardown)
        return value

    def _is_temporary(self, path: str) -> bool:
        """The jail's /tmp is its own."""
        is_private = within(path, tempfile.gettempdir()) and not self._run.view.shows(path)
        return is_private or self._run.view.is_temporary(path)

    def _announce_teardown(self) -> None:
        if not self._is_leaving:
            self._link.ask(messages.FixtureFinishes())

    def _make_report(self, name: str, methods: Any, arguments: Any, first: bool) -> Any:
        if logged := self._logged.strip():
            self._logged = ""
            reports.add_before(self._item, "setup", "log", logged)
        return super()._make_report(name, methods, arguments, first)
