"""The plugin that turns ``report.jail`` into letters, words, JUnit properties, a summary and JSON.

It runs where the terminal is, and sees only reports, so it works alike with and without xdist.
"""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from pytest_jail.plugin.compat.adapters import adapters_of
from pytest_jail.plugin.config import options
from pytest_jail.plugin.report import header, json_report, record, summary
from pytest_jail.plugin.report.summary import Result
from pytest_jail.verdicts import Verdict

_Status = tuple[str, str, str | tuple[str, dict[str, bool]]]


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._path = options.flag_path(config, "report")
        self._hungriest = options.usage_count(config)
        self._junit = options.has_junit_properties(config)
        self._announced = False
        #: By node id and worker: ``--dist=each`` runs one test on several workers at once.
        self._running: dict[tuple[str, object], Result] = {}
        #: Every result if a report or ranking needs them, else only those that the summary names.
        self._results: list[Result] = []
        self._verdicts: Counter[str] = Counter()
        self._routes: Counter[tuple[str, str]] = Counter()
        #: By live fixture and what it holds: how many tests shared its jail, and how many jails it had.
        self._shared: dict[tuple[str, str], list[int]] = {}
        #: What xdist's workers said of themselves as they ended.
        self._workers: dict[str, dict[str, Any]] = {}
        self._report_note = ""
        record.recorder_of(config)  # which reads --jail-compare's report before this one can replace it
        if self._path:
            json_report.prepare(self._path)

    def pytest_report_header(self) -> str | None:
        wanted = options.jails_every_test(self._config) or self._config.option.jail_untrusted
        return self._announce() if wanted else None

    def pytest_report_collectionfinish(self) -> str | None:
        return self._announce() if self._config.pluginmanager.has_plugin("jail-tests") else None

    def _announce(self) -> str | None:
        if self._announced or self._config.get_verbosity() < 0 or self._config.option.no_header:
            return None
        self._announced = True
        return header.describe(self._config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        key = report.nodeid, getattr(report, "node", None)
        if report.when == "setup" or key not in self._running:
            self._running[key] = Result(report.nodeid)
        result = self._running[key]
        result.outcome = _combined(result.outcome, report)
        if hasattr(report, "jail"):
            result.record = vars(report)["jail"] = record.compact(report.jail)
        # JUnit takes a test's properties from its teardown, or from its call if both failed.
        if self._junit and result.record and (report.failed or report.when == "teardown"):
            usage = result.record["usage"]
            report.user_properties = [
                *report.user_properties,
                ("jail.verdict", result.record["verdict"]),
                ("jail.peak_memory_bytes", usage["peak_memory_bytes"]),
                ("jail.cpu_seconds", round(usage["cpu_seconds"], 6)),
            ]
        if report.when == "teardown":
            self._conclude(self._running.pop(key))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if hasattr(report, "jail"):
            self._conclude(Result(report.nodeid, "error", report.jail))

    def _conclude(self, result: Result) -> None:
        if result.record and result.outcome != "rerun":
            self._verdicts[result.record["verdict"]] += 1
            if "route" in result.record:
                self._routes[result.record["route"], result.record.get("reason", "")] += 1
            if "shared" in result.record:
                counts = self._shared.setdefault((result.record["shared"], result.record["holds"]), [0, 0])
                counts[:] = counts[0] + 1, counts[1] + result.record["is_first"]
            if self._path or self._hungriest is not None or summary.is_notable(result.record):
                self._results.append(result)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, _Status, _Status]:
        status = yield
        ending = getattr(report, "jail", None)
        if ending is None or not ending.get("decisive") or status is None:
            return status
        verdict = Verdict(ending["verdict"])
        if status[0] == "passed":
            return "passed", verdict.letter, (verdict.word, {"yellow": True})
        return (status[0], verdict.letter, verdict.word) if status[0] in ("failed", "error") else status

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if said := getattr(node, "jail_said", None):
            self._workers[node.gateway.id] = said

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        while self._running:  # the run was interrupted before their teardown
            self._conclude(self._running.popitem()[1])
        if summary.has_failed_check(self._results):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if self._path:
            hosts = [said["host"] for said in self._workers.values() if "host" in said]
            tests = ((it.nodeid, it.outcome, it.record) for it in self._results)
            try:
                json_report.write(self._path, hosts[0] if hosts else header.host_facts(self._config), tests)
                self._report_note = f"jail report: {self._path}"
            except OSError as error:
                self._report_note = f"cannot write the jail report {self._path}: {error.strerror}"
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    @pytest.hookimpl(specname="pytest_terminal_summary", tryfirst=True)
    def pytest_prepare_summaries(self, terminalreporter: pytest.TerminalReporter) -> None:
        for adapter in adapters_of(self._config):
            adapter.before_summary(terminalreporter)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        # xdist's controller does not collect, so it learns of marked tests after the header.
        late = self._announce() if self._verdicts else None
        workers = [Result(f"worker {name}", record=said) for name, said in sorted(self._workers.items())]
        results = [*self._results, *workers]
        summary.write_findings(terminalreporter, results, self._verdicts, self._routes, self._shared)
        if self._hungriest is not None:
            summary.write_hungriest(terminalreporter, self._results, self._hungriest)
        if late:
            terminalreporter.write_line(late)
        if self._report_note:
            terminalreporter.write_sep("-", self._report_note)


def _combined(so_far: str, report: pytest.TestReport) -> str:
    """One word for a test's phases and subtests: its first failure, else how its call or setup ended."""
    if report.outcome not in ("passed", "failed", "skipped"):  # such as "rerun"
        return report.outcome
    if so_far in ("failed", "error") or (so_far == "rerun" and not report.failed):
        return so_far
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if report.passed and report.when != "call":
        return so_far
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return report.outcome
