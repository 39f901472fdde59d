"""Outside a jail of any scope: its messages during one piece of work, turned into pytest's own objects."""

import functools
import re
import time
from collections.abc import Callable
from typing import Any

import pytest

from pytest_jail import judging
from pytest_jail.errors import JailError
from pytest_jail.plugin.channel import messages, relays
from pytest_jail.plugin.channel.report_checks import rebuild_report
from pytest_jail.plugin.compat.known import OTHER_OUTCOMES
from pytest_jail.plugin.losses.notes import Notes
from pytest_jail.plugin.run.child import Child
from pytest_jail.plugin.run.state import Run
from pytest_jail.sandbox.channel import Garbled
from pytest_jail.verdicts import Outcome, Verdict

Sections = list[tuple[str, str]]


@functools.cache
def _handler_name(kind: str) -> str:
    return "on" + re.sub(r"[A-Z]", r"_\g<0>", kind).lower()


class Receiver:
    """A message such as ``ReadLine`` is taken by the method ``on_read_line``, which returns the answer."""

    #: What has ended the jail's work for good, if anything has.
    stop: object = None

    def __init__(self, run: Run, child: Child, item: pytest.Item | None = None) -> None:
        self.run = run
        self.child = child
        self.notes = Notes(run, child, item)
        #: The work has ended in the way that the protocol says.
        self.is_complete = False
        #: The error that cut the talk short.
        self.fault: Exception | None = None
        #: The log records of the phase that has not yet been reported.
        self.logged: list[str] = []
        #: The jail waits for an answer to the present message.
        self.is_asked = False

    def follow(self, until: Callable[[], object] = bool) -> None:
        """Take messages until that is true, the work is complete, or the jail can say no more."""
        try:
            # Read before looking at the clock: a message that arrived while pytest was busy elsewhere was not
            # late.
            if not (self.is_complete or self.fault):
                self.child.has_message()
            while not (self.is_complete or self.fault or until()) and (received := self.child.receive()):
                number, message = received
                if (handler := getattr(self, _handler_name(type(message).__name__), None)) is None:
                    raise Garbled("a message out of order")
                self.is_asked = bool(number)
                answer = handler(message)
                if number:
                    self.child.answer(number, answer)
        except (Garbled, JailError) as error:
            self.fault = error

    def finish(self, *, last: bool) -> Outcome:
        """``last``: the jail gets no more work."""
        self.follow()
        return self.child.finish(self.is_complete, last or bool(self.stop), self.notes.no_space, self.fault)

    def unreported_output(self, suffix: str = "") -> Sections:
        return [(f"Captured {kind}{suffix}", it) for kind, it in self.child.streams.unreported(self.logged)]

    def on_captured(self, message: messages.Captured) -> list[str]:
        return list(self.child.streams.take_captured())

    def on_notes(self, message: messages.Notes) -> None:
        self.notes.take(message.notes)

    def on_cache(self, message: messages.Cache) -> object:
        return relays.use_cache(self.run.config, message.key, message.values)

    def on_coverage(self, message: messages.Coverage) -> None:
        self.run.coverage.receive(message.data)

    def on_disconnect(self, message: messages.Disconnect) -> bool:
        """Returns whether the jail can reach the host all the same."""
        jail = self.child.jail
        jail.disconnect()
        sockets = tuple(it for it in jail.settings.connect or () if not it.port)
        return jail.settings._replace(connect=sockets).reaches_host()

    def on_broken(self, message: messages.Broken) -> None:
        raise JailError(f"pytest or a plugin failed in the jail:\n{message.traceback.rstrip()}")

    def on_logged(self, message: messages.Logged) -> None:
        if message.handler == "report":
            self.logged.append(message.text)
        else:
            self.child.watch.count(len(message.text))
            self.write_log(message.handler, message.text)

    def write_log(self, name: str, text: str) -> None:
        raise NotImplementedError


class TestReceiver(Receiver):
    """One test's reports. ``identity`` has what a report says of its test: nodeid, location and keywords."""

    def __init__(
        self, run: Run, child: Child, identity: dict[str, Any], item: pytest.Item | None = None
    ) -> None:
        super().__init__(run, child, item)
        self.identity = identity
        self.phases: dict[str, pytest.TestReport] = {}
        #: For each phase that did not pass, what stands for its exception.
        self.errors: dict[str, BaseException] = {}
        #: The phase that the jail is in, or None once it has reported them all.
        self.phase: str | None = "setup"
        self.expected: messages.Expects | None = None
        self._killed_in: str | None = None
        self._since = time.time()

    def on_expects(self, message: messages.Expects) -> None:
        self.expected = message

    def on_passed(self, message: messages.Passed) -> None:
        when, duration, start, stop = message
        self.add(self._passing(when, duration=max(duration, 0), start=start, stop=stop))

    def on_report(self, message: messages.Report) -> None:
        self.add(report := self.rebuild_phase(message.report))
        if report.failed:
            # A program that was refused a write says so only in its output.
            said = report.capstderr[-2000:] if self.child.jail.folder else ""
            judging.explain(report, self.notes.hints(f"{message.report['longrepr']}{said}", report.duration))

    def rebuild_phase(self, data: object) -> pytest.TestReport:
        report = self.rebuild(data)
        if type(report) is not pytest.TestReport or report.outcome in OTHER_OUTCOMES:
            raise Garbled("a report of the wrong kind")
        return report

    def rebuild(self, data: object) -> pytest.TestReport:
        return rebuild_report(
            self.run.config, data, self.identity, self.run.colours, self.child.streams.expand
        )

    def _passing(self, when: Any, **fields: Any) -> pytest.TestReport:
        return pytest.TestReport(**self.identity, outcome="passed", longrepr=None, when=when, **fields)

    def add(self, report: pytest.TestReport) -> None:
        when = report.when
        if when != self.phase:
            raise Garbled(f"a report out of order, where that of the {self.phase or 'next test'} was due")
        if self.is_asked and not self._killed_in:  # the jail waits for our answer, so it has got no further
            if not self.child.watch.fired:
                self.child.watch.sample()
            self._killed_in = when if self.child.watch.fired else None
        self.phases[when], self._since = report, time.time()
        self.logged.clear()
        calls = when == "setup" and report.passed and not self.run.config.option.setuponly
        self.phase = "call" if calls else None if when == "teardown" else "teardown"

    def make_up(self, when: str) -> pytest.TestReport:
        """A passing report for the phase that the jail was in when it ended, with that phase's output."""
        earlier, now = [*self.phases.values()][-1:], time.time()
        report = self._passing(when, duration=max(now - self._since, 0), start=self._since, stop=now)
        report.sections = [*(earlier[0].sections if earlier else ()), *self.unreported_output(f" {when}")]
        report.user_properties = [*earlier[0].user_properties] if earlier else []
        self.phase, self.is_asked = when, False
        self.add(report)
        return report

    def expects(self, error: Exception) -> str | None:
        return self.expected.reason if self.expected and type(error).__name__ in self.expected.kills else None

    def judge(self, outcome: Outcome) -> str | None:
        """Apply the verdict and our rules. Returns the phase that carries the verdict, if there is any."""
        during = self._killed_in or self.phase if outcome.verdict.fatal else None
        if during and during not in self.phases:
            self.make_up(during)
        if not self.phases:
            return None
        when, error = judging.apply_verdict(
            outcome,
            self.phases,
            during,
            fails_if_throttled=self.child.settings.on_throttle == "fail",
            expects=self.expects,
            hints=self.notes.hints_at_timeout() if outcome.verdict is Verdict.TIMEOUT else (),
            style=getattr(self.run.config.option, "tbstyle", "auto"),
        )
        if error is not None:
            self.errors[when] = error
        elif not any(it.failed for it in self.phases.values()):
            doubted = next((name for name, it in self.phases.items() if it.skipped), when)
            report = self.phases[doubted]
            if text := self.notes.objection(
                report.outcome, report.longrepr, getattr(report, "wasxfail", None)
            ):
                self.fail(doubted, text)
        if self.child.jail.spec.adjustable:  # as only a jail for several tests is
            self.notes.withheld.listen()  # or else they would count against the next test
        return when

    def fail(self, when: str, text: str) -> None:
        """Make a phase an error, because the jail has changed its result or has kept a plugin's data."""
        self.errors[when] = error = JailError(text)
        judging.fail(self.phases[when], error, text)
