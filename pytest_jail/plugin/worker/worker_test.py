"""One test in a jailed worker. Its whole protocol runs in the jail, so it may be tried several times."""

from collections.abc import Callable

import pytest

from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.losses.withheld import Withheld
from pytest_jail.plugin.run.child import Child
from pytest_jail.plugin.run.receiver import TestReceiver
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.worker.session_receiver import SessionReceiver
from pytest_jail.sandbox.channel import Garbled
from pytest_jail.verdicts import Outcome


def identity_of(nodeid: str) -> dict[str, object]:
    """What is known of a test until its jail says more."""
    path, _, name = nodeid.partition("::")
    return {"nodeid": nodeid, "location": (path, None, name or path), "keywords": {}}


class WorkerTest(SessionReceiver, TestReceiver):
    def __init__(
        self,
        run: Run,
        child: Child,
        nodeid: str,
        at_import: Withheld | None,
        on_start: Callable[[object], None],
    ) -> None:
        """``at_import`` is what the test's file looked for, as the condition of a ``skipif`` may have."""
        super().__init__(run, child, identity_of(nodeid))
        self._at_import = at_import
        self._on_start = on_start
        self.has_started = False
        #: In order, with those of subtests and earlier attempts.
        self.reports: list[pytest.TestReport] = []
        #: Those of the present attempt that are held back. They count only if it is killed.
        self._unlogged: dict[str, pytest.TestReport] = {}
        self.stopping = messages.Stopping("", "")

    def on_started(self, message: messages.Started) -> None:
        self.identity["keywords"] = dict.fromkeys(message.keywords, 1)
        self.phase = "setup"
        if not self.has_started:
            self.identity["location"], self.has_started = message.location, True
            self._on_start(message.location)

    def add(self, report: pytest.TestReport) -> None:
        self._advance(report)
        self.reports.append(report)
        self._unlogged.clear()

    def on_unlogged(self, message: messages.Unlogged) -> None:
        self._advance(report := self.rebuild_phase(message.report))
        self._unlogged[report.when] = report

    def _advance(self, report: pytest.TestReport) -> None:
        if report.when == "setup":  # of the first attempt, or a later one
            self.phases, self.phase = {}, "setup"
            if self._at_import and report.skipped and {"skipif", "xfail"} & report.keywords.keys():
                self.notes.withheld.include(self._at_import)
        elif self.phases:  # a plugin that tries again may log the phases as it likes
            self.phase = report.when
        super().add(report)

    def on_subtest(self, message: messages.Subtest) -> None:
        self.reports.append(report := self.rebuild(message.report))
        if str(report.outcome) == "rerun":
            self.phase = "setup"

    def judge(self, outcome: Outcome) -> str | None:
        if self.phase == "setup":  # any reports so far are those of an earlier attempt
            self.phases = {}
        elif outcome.verdict.fatal:
            self.reports += self._unlogged.values()
        return super().judge(outcome)

    def on_stopping(self, message: messages.Stopping) -> None:
        self.stopping = message

    def on_finished(self, message: messages.Finished) -> None:
        if self.phase in ("setup", "call"):
            raise Garbled("the end of a test that had no result")
        self.is_complete = True
