"""A jailed worker's start and collection, seen from outside. Each file has the run's limits to itself."""

from collections.abc import Container
from typing import Any, NamedTuple

from pytest_jail.errors import SettingError
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.channel.report_checks import checked_report
from pytest_jail.plugin.config import options
from pytest_jail.plugin.losses.notes import Notes
from pytest_jail.plugin.losses.withheld import Withheld
from pytest_jail.plugin.run.child import Child
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.worker.session_receiver import SessionReceiver
from pytest_jail.sandbox.channel import Garbled
from pytest_jail.settings import DEFINITIONS, Settings, parse_settings


class Test(NamedTuple):
    position: int
    nodeid: str
    #: Its ``xdist_group``.
    group: str | None
    settings: Settings


class Collection(SessionReceiver):
    def __init__(self, run: Run, child: Child, killed: Container[str]) -> None:
        super().__init__(run, child)
        self._killed = killed
        self._settings = options.run_settings(run.config)
        #: The file, directory or class being collected, or "" for the session.
        self.collector = ""
        self.tests: list[Test] = []
        self.has_groups = False
        #: For each collector, what its imports looked for.
        self.withheld: dict[str, Withheld] = {}
        self._positions: dict[str, int] = {}
        #: Those that failed or were skipped, serialised.
        self.reports: list[dict[str, Any]] = []

    def on_collecting(self, message: messages.Collecting) -> bool:
        self.child.watch.sample()
        if self.child.watch.fired:
            self.is_complete = True
        else:
            self._end_notes()
            self.collector = message.nodeid
            self.child.count_anew()
        return message.nodeid in self._killed

    def _end_notes(self) -> None:
        """Keep what was looked for while the last collector ran, and start anew."""
        withheld, name = self.notes.withheld, self.collector
        withheld.listen()
        if text := withheld.after_pass():
            self._add_report(name, {"outcome": "failed", "longrepr": text})
        self.withheld.setdefault(name, withheld).include(withheld)
        self.notes = Notes(self.run, self.child)

    def _add_report(self, nodeid: str, fields: dict[str, Any]) -> None:
        self.reports.append({"$report_type": "CollectReport", "nodeid": nodeid, "result": None} | fields)

    def on_collector_ended(self, message: messages.CollectorEnded) -> None:
        report = checked_report(message.report, self.run.colours)
        if report.get("$report_type") != "CollectReport" or report["outcome"] not in ("failed", "skipped"):
            raise Garbled("a report of the wrong kind")
        name, outcome, longrepr = message.nodeid, report["outcome"], report["longrepr"]
        notes = Notes(self.run, self.child)
        if name in self.withheld:
            notes.withheld.include(self.withheld[name])
        if text := notes.objection(outcome, longrepr, None):
            outcome, longrepr = "failed", text
        sections = [(title, self.child.streams.expand(text)) for title, text in report.get("sections", ())]
        if outcome == "failed":
            sections += [("pytest-jail", it) for it in notes.hints_for_python(str(longrepr))]
        self._add_report(name, {"outcome": outcome, "longrepr": longrepr, "sections": sections})

    def on_items(self, message: messages.Items) -> None:
        for nodeid, group, limits in message.rows:
            settings = self._with(limits) if limits else self._settings
            self.tests.append(Test(len(self.tests), nodeid, group, settings))

    def _with(self, limits: dict[str, object]) -> Settings:
        try:
            if all(name in DEFINITIONS and DEFINITIONS[name].adjustable for name in limits):
                return parse_settings(limits, in_pytest=True).over(self._settings)
        except SettingError:
            pass
        raise Garbled("limits that no marker could set")

    def on_collected(self, message: messages.Collected) -> None:
        self.has_groups, self.is_complete = message.has_groups, True
        self._positions = {test.nodeid: test.position for test in self.tests}

    def position(self, test: Test) -> int | None:
        """Where this collection has a test of the first one, whose order it need not share."""
        if test.position < len(self.tests) and self.tests[test.position].nodeid == test.nodeid:
            return test.position
        return self._positions.get(test.nodeid)
