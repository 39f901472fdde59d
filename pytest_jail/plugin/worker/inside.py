"""The jail's side: an ordinary worker's session, whose events go to the supervisor as plain data."""

import contextlib
import gc
import io
import os
import posix
import traceback
import warnings
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from pytest_jail.plugin import distribution, internals, options, relays, selection, standins
from pytest_jail.plugin.compat import workers
from pytest_jail.plugin.compat.coverage import CoverageSender
from pytest_jail.plugin.losses.endings import EndingSender
from pytest_jail.plugin.losses.probe import Probe
from pytest_jail.plugin.protocol.inside import expected_kills, serialize
from pytest_jail.plugin.protocol.link import Link
from pytest_jail.plugin.shapes import is_plain
from pytest_jail.plugin.streams import Streams
from pytest_jail.settings import DEFINITIONS

_IDS_AT_ONCE = 2000
_ALL_KEYWORDS = -1
#: xdist keeps the hooks that shape the collection and the worker's output.
_TAKEN_OVER = (
    *("pytest_runtestloop", "pytest_runtest_logstart", "pytest_runtest_logreport"),
    *("pytest_runtest_logfinish", "pytest_collectreport", "pytest_warning_recorded"),
)
_USUAL_ATTRIBUTES = vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")).keys()
_exit = posix._exit


def serve(config: Any, interactor: Any, link: Link, streams: Streams, withheld: frozenset[bytes]) -> NoReturn:
    """Run the session, and end the process."""
    try:
        # The supervisor's garbage is not ours to finalize.
        gc.freeze()
        JailedSession(config, interactor, link, streams, withheld).run()
    except BaseException:
        link.send("broken", traceback.format_exc())
    finally:
        _exit(0)


class _Terminal(io.StringIO):
    """Nobody sees a worker's terminal, so only what lands in a test's captured output is written."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._file = internals.swap_terminal_file(config, self)

    def write(self, text: str) -> int:
        if 1 in internals.capture_layout(self._config, 1).captured:
            self._file.write(text)
            self._file.flush()
        return len(text)


class JailedSession:
    """A plugin."""

    def __init__(
        self, config: Any, interactor: Any, link: Link, streams: Streams, withheld: frozenset[bytes]
    ) -> None:
        self._config = config
        self._link = link
        self._streams = streams
        #: What xdist would have sent.
        self._events: dict[str, dict[str, Any]] = {}
        self._collectors = [""]
        self._killed: set[str] = set()
        self._item: pytest.Item | None = None
        self._copies = self._keywords = 0
        self._coverage = CoverageSender.start(lambda data: link.send("coverage", data))
        self._probe = Probe(config)
        self._probe.watch_variables(withheld)
        self._ending = EndingSender()
        if config.workerinput[distribution.KEY]["is_implied"]:
            config.pluginmanager.register(self._ending)
        streams.adopt(link.captured)
        workers.count_reruns_locally()
        workers.silence(config, interactor, *_TAKEN_OVER)
        interactor.sendevent = self._on_event
        config.pluginmanager.unregister(name="jail-worker-host")
        # Registering replays the warnings so far, which the supervisor has sent already.
        self._is_live = False
        config.pluginmanager.register(self)
        self._is_live = True

    def run(self) -> None:
        config = self._config
        if config.option.basetemp:
            os.makedirs(os.path.dirname(config.option.basetemp), exist_ok=True)
        try:
            status = int(config.hook.pytest_cmdline_main(config=config))
        except pytest.UsageError as error:
            status = pytest.ExitCode.USAGE_ERROR.value
            distribution.tell_controller(config, usage_error="\n".join(map(str, error.args)))
        self._settle()
        output = {name: value for name, value in config.workeroutput.items() if is_plain({name: value})}
        usage_error = output.get(distribution.KEY, {}).get("usage_error")
        self._link.send("ending", self._ending.ending)
        self._link.send_after_output("stop", status, usage_error, output)

    def _on_event(self, name: str, **fields: Any) -> None:
        self._events[name] = fields
        if name == "internal_error":
            self._link.send("broken", fields["formatted_error"])

    def _settle(self) -> None:
        """Send what would be lost if the jail ended now."""
        if not self._link.is_mine():
            _exit(0)
        if self._coverage:
            self._coverage.flush(subprocesses=True)
        self._streams.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self._config
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            _Terminal(config)
            terminal.showfspath = terminal._show_progress_info = False
        relays.divert_cache(config, lambda request: self._link.ask("cache", request))
        handlers = internals.log_handlers(config)
        handlers.pop("live", None)
        relays.divert_logs(handlers, self._log)
        fault, captured = internals.fault_descriptor(config), internals.capture_layout(config, 2).captured
        if fault is not None and captured:
            os.dup2(captured[-1], fault)

    def _send_notes(self, error: BaseException | None, *, whole: bool) -> None:
        if notes := self._probe.take(error, whole=whole):
            self._link.send("notes", notes)

    def _log(self, handler: str, text: str) -> None:
        self._copies += handler == "report"
        if handler == "file" or (self._item and self._copies < relays.MOST_COPIES):
            self._link.send("log", handler, text)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str, location: object
    ) -> None:
        if self._is_live:
            self._link.send("warning", standins.describe_warning(warning_message), when, nodeid, location)

    # Collection

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._send_notes(None, whole=False)
        self._collectors.append(collector.nodeid)
        if self._link.ask("collecting", collector.nodeid):
            self._killed.add(collector.nodeid)
        self._probe.reset()
        try:
            report = yield
            if isinstance(collector, pytest.File | pytest.Directory):
                raised = report.call.excinfo if hasattr(report, "call") else None
                self._send_notes(raised and raised.value, whole=True)
            return report
        finally:
            self._collectors.pop()
            self._settle()
            self._link.ask("collecting", self._collectors[-1])

    @pytest.hookimpl(specname="pytest_make_collect_report", tryfirst=True)
    def pytest_pass_over_killed(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if collector.nodeid in self._killed:
            return pytest.CollectReport(collector.nodeid, "failed", "its collection was killed", [])
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and report.nodeid not in self._killed:
            data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            self._link.send("collectreport", report.nodeid, data)

    def _send_items(self, items: list[pytest.Item]) -> None:
        groups = self._events["collectionfinish"].get("group_names")
        for start in range(0, len(items), _IDS_AT_ONCE):
            rows = [
                [item.nodeid, groups and groups[index], self._own_limits(item)]
                for index, item in enumerate(items[start : start + _IDS_AT_ONCE], start)
            ]
            self._link.send("items", rows)
        self._link.send_after_output("collected", groups is not None)

    def _own_limits(self, item: pytest.Item) -> dict[str, object] | None:
        settings = selection.requested_settings(item)
        if settings is options.run_settings(self._config):
            return None
        return {name: getattr(settings, name) for name, it in DEFINITIONS.items() if it.adjustable}

    # Tests

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items, link = session.items, self._link
        self._send_items(items)
        while (command := link.command())[0] == "run":
            item, following = items[command[1]], None if command[2] is None else items[command[2]]
            self._item, self._copies = item, 0
            self._probe.reset()
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            self._item = None
            self._settle()
            link.send_after_output("done", str(session.shouldstop or ""), str(session.shouldfail or ""))
        return True

    def pytest_runtest_logstart(self, location: tuple[object, ...]) -> None:
        keywords = list(map(str, self._item.keywords)) if self._item else []
        self._keywords = len(keywords)
        self._link.send("start", list(location), keywords, self._expected_kills())

    def _expected_kills(self) -> object:
        if self._item and self._item.get_closest_marker("xfail") and not self._config.option.runxfail:
            # A condition that cannot be evaluated is reported by the test's setup.
            with contextlib.suppress(Exception, pytest.fail.Exception):
                return expected_kills(self._item)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        internals.drop_own_frames(call)
        error = internals.exception_of(item, call)
        self._send_notes(error, whole=error is not None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._link.is_mine():  # a process that the test forked has run on past its last line
            self._streams.flush()
            _exit(int(report.failed))
        if self._is_bare_pass(report):
            self._link.send("passed", report.when, report.duration, report.start, report.stop)
            return
        expected = self._expected_kills() if report.when == "setup" else None
        self._link.send("report", serialize(self._config, report, _ALL_KEYWORDS), expected)

    def _is_bare_pass(self, report: pytest.TestReport) -> bool:
        """Most reports say no more than this, and cost far less to send and check in short."""
        return (
            type(report) is pytest.TestReport
            and report.outcome == "passed"
            and not (report.longrepr or report.sections or report.user_properties)
            and vars(report).keys() <= _USUAL_ATTRIBUTES
            and len(report.keywords) == self._keywords
        )
