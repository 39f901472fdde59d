"""A test whose item is here in pytest, as under the test and module scopes. What it left goes on the item."""

import contextlib
import functools
from typing import Any, Protocol

import pytest

from pytest_jail.internals import capture, reports
from pytest_jail.plugin.channel import messages, relays, standins
from pytest_jail.plugin.run.child import Child
from pytest_jail.plugin.run.receiver import Sections, TestReceiver
from pytest_jail.plugin.run.state import Run
from pytest_jail.sandbox.channel import Garbled


class _Drawn:
    """A failure that drew itself, as a doctest's does. pytest would put a mere string in its summary."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def toterminal(self, writer: Any) -> None:
        writer.line(self._text)


class FixtureReferee(Protocol):
    """Answers the messages about wide fixtures: see sharing/referee.py."""

    def begins(self, receiver: ItemReceiver, message: messages.FixtureBegins) -> bool: ...
    def ended(self, receiver: ItemReceiver, message: messages.FixtureEnded) -> bool: ...
    def finishes(self, receiver: ItemReceiver) -> None: ...


class ItemReceiver(TestReceiver):
    def __init__(
        self, run: Run, child: Child, item: pytest.Item, referee: FixtureReferee | None = None
    ) -> None:
        # One dict of keywords serves all the phases, since pytest keeps their reports until the run ends.
        keywords = dict.fromkeys(item.keywords, 1)
        identity = {"nodeid": reports.node_id(item), "location": item.location, "keywords": keywords}
        super().__init__(run, child, identity, item)
        self._item, self._referee = item, referee
        #: We have told the jail to abandon the test's setup, and it has done so.
        self._must_abandon = self.is_abandoned = False
        self._failed_subtests = reports.failed_subtests(item)
        #: Why some plugin's records did not come out.
        self.troubles: list[str] = []
        #: What ends the run, if the test called ``pytest.exit`` or was interrupted.
        self.stop: BaseException | None = None

    def add(self, report: pytest.TestReport) -> None:
        super().add(report)
        self.is_complete |= self.phase is None
        if self.phase == "teardown":
            # pytest logs this report only once the jail has its verdict, and what follows must come after.
            self.child.streams.deferred = []

    def on_report(self, message: messages.Report) -> None:
        super().on_report(message)
        item, report = self._item, [*self.phases.values()][-1]
        for when, kind, text in message.sections:
            item.add_report_section(when, kind, self.child.streams.expand(text))
        item.user_properties[:] = report.user_properties
        if message.junit is not None:
            relays.add_junit(item, message.junit)
        if error := standins.rebuild_exception(message.exception):
            self.errors[report.when] = error
            if report.longrepr and type(report.longrepr) is not tuple:
                self.run.warmer.after_failure(item)
        if message.carried:
            self.troubles += self.run.adapters.give(item, report, message.carried)
        if message.is_drawn and isinstance(report.longrepr, str):
            report.longrepr = _Drawn(report.longrepr)  # type: ignore[assignment]

    def unreported_output(self, suffix: str = "") -> Sections:
        sections = super().unreported_output(suffix)
        for title, text in sections:
            self._item.add_report_section(suffix.strip(), title.split()[1], text)
        return sections

    def expects(self, error: Exception) -> str | None:
        with contextlib.suppress(Exception, pytest.fail.Exception):  # a condition that cannot be evaluated
            if self.expected is None:
                return reports.xfail_reason(self._item, error)
        return super().expects(error)

    def on_subtest(self, message: messages.Subtest) -> object:
        item, streams, report = self._item, self.child.streams, self.rebuild(message.report)
        if type(report) is pytest.TestReport and (report.when, self.phase) != ("call", "call"):
            raise Garbled("a second report for one phase")
        if report.failed and message.failed_so_far > self._failed_subtests:
            self._failed_subtests = reports.failed_subtests(item, 1)
        streams.catch_up()
        with streams.capturing_terminal() if message.is_terminal_captured else contextlib.nullcontext():
            item.ihook.pytest_runtest_logreport(report=report)
        return item.session.shouldfail

    def on_fixture_begins(self, message: messages.FixtureBegins) -> bool:
        self._must_abandon |= self._referee is not None and not self._referee.begins(self, message)
        return not self._must_abandon

    def on_fixture_ended(self, message: messages.FixtureEnded) -> bool:
        self._must_abandon |= self._referee is not None and not self._referee.ended(self, message)
        return not self._must_abandon

    def on_fixture_finishes(self, message: messages.FixtureFinishes) -> None:
        if self._referee:
            self._referee.finishes(self)

    def on_abandoned(self, message: messages.Abandoned) -> None:
        if not self._must_abandon or self.phases:
            raise Garbled("a message out of order")
        self.is_abandoned = self.is_complete = True

    def on_stopping(self, message: messages.Stopping) -> None:
        session = self._item.session
        session.shouldstop = session.shouldstop or message.should_stop or False
        session.shouldfail = session.shouldfail or message.should_fail or False

    def on_interrupted(self, message: messages.Interrupted) -> None:
        self.stop = KeyboardInterrupt() if message.reason is None else pytest.exit.Exception(*message)  # type: ignore[arg-type]
        self.is_complete = True

    def on_warned(self, message: messages.Warned) -> None:
        relays.record_warning(message.warning)

    def write_log(self, name: str, text: str) -> None:
        if (handler := self.run.log_handlers.get(name)) is None:
            raise Garbled("a record for a log that is not kept")
        if name == "live":
            self.child.streams.when_shown(functools.partial(_log_live, handler, str(self.phase), text))
        else:
            relays.emit_log(handler, text)

    def on_read_line(self, message: messages.ReadLine) -> bytes:
        return self.child.read_line(min(message.longest, 1 << 16))

    def on_debugger(self, message: messages.Debugger) -> None:
        console = self.child.console()
        if message.is_starting:
            self.child.descriptor = console.begin(self.child.jail, self.child.watch)
        else:
            console.end()


def _log_live(handler: Any, when: str, text: str) -> None:
    capture.begin_live_log_phase(handler, when)
    relays.emit_log(handler, text)
