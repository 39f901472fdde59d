"""One test in a jailed worker, seen from outside: its reports, checked, and its verdict put on them."""

import copy
import time
from collections.abc import Callable
from typing import Any

from pytest_jail.plugin.channel import Garbled
from pytest_jail.plugin.checks import checked_report
from pytest_jail.plugin.losses.withheld import Withheld
from pytest_jail.plugin.protocol.inside import KILLS
from pytest_jail.plugin.protocol.run import Run
from pytest_jail.plugin.protocol.tenant import Tenant
from pytest_jail.plugin.shapes import Either, conform
from pytest_jail.plugin.worker.collection import Test
from pytest_jail.plugin.worker.conversation import Conversation, Sections, failure_text
from pytest_jail.verdicts import Outcome, Verdict

Report = dict[str, Any]
_LOCATION = (str, Either(None, int), str)
_EXPECTED = Either(None, (str, bool, [frozenset(KILLS)]))
_PASS = (frozenset(("setup", "call", "teardown")), float, float, float)


class Reports:
    """A test's reports, serialised. ``on_start`` is called with its location, once."""

    def __init__(self, test: Test, on_start: Callable[[object], None]) -> None:
        self.test = test
        self.all: list[Report] = []
        #: The latest attempt's own reports, without its subtests'.
        self.phases: dict[str, Report] = {}
        self.location: object = None
        self.keywords: dict[str, int] = {}
        self._on_start = on_start
        self._since = time.time()

    def start(self, location: object = None) -> None:
        if self.location is None:
            path, _, name = self.test.nodeid.partition("::")
            self.location = location or (path, None, name or path)
            self._on_start(self.location)

    def add(self, report: Report) -> Report:
        self.start()
        report["nodeid"], report["location"] = self.test.nodeid, self.location
        if "_report_type" not in report:
            report["$report_type"] = "TestReport"
            if report["when"] == "setup":
                self.phases = {}
            elif not self.phases:
                raise Garbled("a report out of order, where that of the setup was due")
            self.phases[report["when"]] = report
            self._since = time.time()
        self.all.append(report)
        return report

    def unfinished_phase(self) -> str | None:
        if not self.phases or self.all[-1]["outcome"] == "rerun":
            return "setup"
        if "teardown" in self.phases:
            return None
        return (
            "call"
            if "call" not in self.phases and self.phases["setup"]["outcome"] == "passed"
            else "teardown"
        )

    def add_pass(self, when: str, duration: float, start: float, stop: float) -> Report:
        report = {"when": when, "outcome": "passed", "longrepr": None, "keywords": self.keywords}
        return self.add(report | {"duration": duration, "start": start, "stop": stop})

    def make_up(self, when: str, sections: Sections) -> Report:
        """A passing report for a phase that the jail never reported."""
        earlier: Report = self.all[-1] if self.all and when != "setup" else {}
        now = time.time()
        report = self.add_pass(when, max(now - self._since, 0), self._since, now)
        report["sections"] = [*earlier.get("sections", ()), *sections]
        report["user_properties"] = earlier.get("user_properties", [])
        return report

    def refuse(self, text: str) -> Report:
        """The test never began: an error in its setup."""
        report = self.make_up("setup", [])
        report.update(outcome="failed", longrepr=text)
        self.make_up("teardown", [])
        return report


class Case(Conversation):
    def __init__(self, run: Run, tenant: Tenant, reports: Reports, at_import: Withheld | None) -> None:
        """``at_import`` is what the test's file looked for, as the condition of a ``skipif`` may have."""
        super().__init__(run, tenant)
        self._at_import = at_import
        self._reports = reports
        #: The reason of the test's xfail mark, whether it is strict, and the kills that it expects.
        self._expected: tuple[str, bool, list[str]] | None = None
        self.should_stop = self.should_fail = ""

    def on_start(self, location: object, keywords: object, expected: object) -> None:
        self._reports.keywords = dict.fromkeys(conform(keywords, [str]), 1)
        self._reports.start(conform(location, _LOCATION))
        self._expected = expected and conform(expected, _EXPECTED)  # type: ignore[assignment]

    def on_passed(self, when: object, duration: object, start: object, stop: object) -> None:
        phase, seconds, began, ended = conform((when, duration, start, stop), _PASS)
        self._reports.add_pass(phase, max(seconds, 0), began, ended)
        self.logged.clear()

    def on_report(self, data: object, expected: object) -> None:
        report = checked_report(data, self.run.colours)
        if "when" not in report:
            raise Garbled("a report of the wrong kind")
        if "_report_type" in report and self._read(report | {"nodeid": "", "location": ("", 0, "")}) is None:
            raise Garbled("a report of no known kind")
        if report.get("sections"):
            report["sections"] = self.expanded(report["sections"])
        if report["outcome"] == "failed":
            _explain(report, self.notes.hints(report["longrepr"], 0))
        if expected:
            self._expected = conform(expected, _EXPECTED)
        self._reports.add(report)
        self.logged.clear()

    def on_done(self, should_stop: object, should_fail: object) -> None:
        if self._reports.unfinished_phase() in ("setup", "call") and not self.run.config.option.setuponly:
            raise Garbled("the end of a test that had no result")
        self.should_stop, self.should_fail = conform([should_stop, should_fail], (str, str))
        self.is_complete = True

    def judge(self, outcome: Outcome) -> Report | None:
        """Apply the verdict. Returns the report that carries it, unless the session stopped before any."""
        reports, verdict = self._reports, outcome.verdict
        body = reports.phases.get("call") or reports.phases.get("setup")
        if not verdict.fatal:
            must_fail = verdict is Verdict.THROTTLED and reports.test.settings.on_throttle == "fail"
            if body and must_fail and body["outcome"] == "passed":
                self._fail(body, outcome)
            failed = next((it for it in reports.phases.values() if it["outcome"] == "failed"), None)
            if failed and outcome.message and not must_fail:
                _explain(failed, [outcome.message])
            if body and not failed:
                self._apply_rules(body)
            self.notes.withheld.listen()  # or else refused connections would count against the next test
            return failed or body
        when = reports.unfinished_phase()
        if verdict is Verdict.BROKEN and when != "setup":
            # pytest counts a failure as an error only outside the call.
            carrier = reports.phases.get("teardown") or self._make_up("teardown", when or "teardown")
        else:
            carrier = self._make_up(when, when) if when or not body else body
        self._fail(carrier, outcome)
        if "teardown" not in reports.phases:
            reports.make_up("teardown", [])
        return carrier

    def _apply_rules(self, body: Report) -> None:
        """Make the test an error if its jail has changed its result."""
        if (
            self._at_import
            and body["when"] == "setup"
            and {"skipif", "xfail"} & self._reports.keywords.keys()
        ):
            self.notes.withheld.include(self._at_import)
        if text := self.notes.objection(body["outcome"], body["longrepr"], body.get("wasxfail")):
            body.pop("wasxfail", None)
            # pytest counts a failure as an error only outside the call.
            body.update(outcome="failed", longrepr=text, when="setup")

    def _read(self, report: Report) -> Any:
        config = self.run.config
        # pytest takes a serialised report apart as it reads it.
        return config.hook.pytest_report_from_serializable(config=config, data=copy.deepcopy(report))

    def _make_up(self, when: str | None, printed_in: str | None) -> Report:
        return self._reports.make_up(when or "setup", self.unreported_output(f" {printed_in}"))

    def _fail(self, report: Report, outcome: Outcome) -> None:
        text = failure_text(outcome, report["when"])
        if report["outcome"] == "failed":
            text += f"\n\n{self._read(report).longreprtext}"
        report.pop("wasxfail", None)
        report.update(outcome="failed", longrepr=text)
        error = outcome.verdict.error
        if self._expected and error and error.__name__ in self._expected[2]:
            report.update(outcome="skipped", wasxfail=self._expected[0])


def _explain(report: Report, lines: list[str]) -> None:
    if lines and type(report["longrepr"]) is dict:
        report["longrepr"]["sections"].append(("jail", "\n".join(lines), "-"))
    elif lines:
        report["longrepr"] = "\n".join([str(report["longrepr"]), *lines])
