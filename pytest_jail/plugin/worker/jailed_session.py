"""The jail's side: an ordinary worker's session, whose events go to the supervisor as plain data."""

import io
import os
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from pytest_jail.internals import capture
from pytest_jail.internals.xdist import Worker
from pytest_jail.own_jail import IS_LENT
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.channel.sender import Sender, leave
from pytest_jail.plugin.compat import workers
from pytest_jail.plugin.compat.known import OTHER_OUTCOMES
from pytest_jail.plugin.config import options, selection
from pytest_jail.plugin.losses.endings import EndingSender
from pytest_jail.plugin.plain.shapes import is_plain
from pytest_jail.plugin.worker import distribution
from pytest_jail.sandbox.processes import last_words
from pytest_jail.settings import DEFINITIONS

_IDS_AT_ONCE = 2000
#: xdist keeps the hooks that shape the collection and the worker's output.
_TAKEN_OVER = (
    *("pytest_runtestloop", "pytest_runtest_logstart", "pytest_runtest_logreport"),
    *("pytest_runtest_logfinish", "pytest_collectreport", "pytest_warning_recorded"),
    "pytest_internalerror",
)


class _Terminal(io.StringIO):
    """Nobody sees a worker's terminal, so only what lands in a test's captured output is written."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._file = capture.swap_terminal_file(config, self)

    def write(self, text: str) -> int:
        if 1 in capture.capture_layout(self._config, 1).captured:
            self._file.write(text)
            self._file.flush()
        return len(text)


class _HeldReports:
    """A plugin. pytest-rerunfailures logs no phase before the last, and a kill must still find its phase."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._report: pytest.TestReport | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        self._report = report if type(report) is pytest.TestReport else None
        return report

    def pytest_runtest_logreport(self) -> None:
        self._report = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        if report := self._report:
            self._report = None
            self._sender.streams.flush()
            self._sender.link.ask(messages.Unlogged(self._sender.serialize(report)))
        return (yield)

    pytest_runtest_teardown = pytest_runtest_call


class JailedSession:
    """A plugin."""

    def __init__(
        self,
        config: Any,
        worker: Worker | None,
        link: Link,
        streams: Streams,
        withheld: frozenset[bytes],
        ending: EndingSender | None,
    ) -> None:
        """``worker`` is None for a session that knows nothing of xdist."""
        self._config = config
        self._link = link
        #: What xdist would have sent.
        self._events: dict[str, dict[str, Any]] = {}
        self._collectors = [""]
        self._killed: set[str] = set()
        self._sender = Sender(config, link, streams)
        self._sender.arrive(withheld)
        self._ending = ending
        if ending:
            config.pluginmanager.register(ending)
        if worker:
            workers.count_reruns_locally()
            workers.silence(config, worker.plugin, *_TAKEN_OVER)
            worker.divert_events(self._on_event)
        config.pluginmanager.unregister(name="jail-worker-host")
        # Registering replays the warnings so far. Those of a fork, the supervisor has sent already.
        self._is_live = IS_LENT
        config.pluginmanager.register(self)
        self._is_live = True

    @pytest.hookimpl(tryfirst=True, specname="pytest_sessionstart")
    def pytest_take_crashes_back(self) -> None:
        """pytest's own faulthandler plugin has been configured since."""
        last_words.prepare(self._sender.streams.stacks_out)

    def run(self) -> None:
        config = self._config
        if config.option.basetemp:
            os.makedirs(os.path.dirname(config.option.basetemp), exist_ok=True)
        usage_error = None
        try:
            status = int(config.hook.pytest_cmdline_main(config=config))
        except pytest.UsageError as error:
            status, usage_error = pytest.ExitCode.USAGE_ERROR.value, "\n".join(map(str, error.args))
        self._sender.settle(last=True)
        output = getattr(config, "workeroutput", {})
        said = {name: value for name, value in output.items() if is_plain({name: value})}
        usage_error = usage_error or said.get(distribution.KEY, {}).get("usage_error")
        ending = self._ending.ending if self._ending else (None, {})
        self._link.send_after_output(messages.SessionEnded(status, usage_error, said, ending))

    def _on_event(self, name: str, **fields: Any) -> None:
        self._events[name] = fields

    def pytest_internalerror(self, excrepr: object) -> None:
        self._link.send(messages.Broken(str(excrepr)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self._config
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            _Terminal(config)
            capture.hide_progress(terminal)
        self._sender.divert({name: it for name, it in capture.log_handlers(config).items() if name != "live"})
        fault, captured = capture.fault_descriptor(config), capture.capture_layout(config, 2).captured
        if fault is not None and captured:
            os.dup2(captured[-1], fault)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str, location: object
    ) -> None:
        if self._is_live:
            self._sender.warn(warning_message, when, nodeid, location)

    # Collection

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._sender.send_notes(None, whole=False)
        self._collectors.append(collector.nodeid)
        if self._link.ask(messages.Collecting(collector.nodeid)):
            self._killed.add(collector.nodeid)
        self._sender.probe.reset()
        try:
            report = yield
            if isinstance(collector, pytest.File | pytest.Directory):
                raised = report.call.excinfo if hasattr(report, "call") else None
                self._sender.send_notes(raised and raised.value, whole=True)
            return report
        finally:
            self._collectors.pop()
            self._settle()
            self._link.ask(messages.Collecting(self._collectors[-1]))

    def _settle(self) -> None:
        if not self._link.is_mine():  # a process that an import or a hook forked has run on
            leave(0)
        self._sender.settle(last=True)

    @pytest.hookimpl(specname="pytest_make_collect_report", tryfirst=True)
    def pytest_pass_over_killed(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if collector.nodeid in self._killed:
            return pytest.CollectReport(collector.nodeid, "failed", "its collection was killed", [])
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and report.nodeid not in self._killed:
            data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            self._link.send(messages.CollectorEnded(report.nodeid, data))

    def _send_items(self, items: list[pytest.Item]) -> None:
        groups = self._events.get("collectionfinish", {}).get("group_names")
        rows = [[it.nodeid, groups and groups[at], self._own_limits(it)] for at, it in enumerate(items)]
        for first in range(0, len(rows), _IDS_AT_ONCE):
            self._link.send(messages.Items(rows[first : first + _IDS_AT_ONCE]))
        self._link.send_after_output(messages.Collected(groups is not None))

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
        protocols = self._config.hook.pytest_runtest_protocol.get_hookimpls()
        if sum(not (it.wrapper or it.hookwrapper) for it in protocols) > 1:
            self._config.pluginmanager.register(_HeldReports(self._sender))
        while orders := link.command():
            item = items[orders.position or 0]
            self._sender.begin(item)
            following = None if orders.following is None else items[orders.following]
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            self._sender.item = None
            self._settle()
            if session.shouldstop or session.shouldfail:
                self._sender.send_stopping(session)
            link.send_after_output(messages.Finished())
        return True

    def pytest_runtest_logstart(self, location: tuple[str, int | None, str]) -> None:
        if item := self._sender.item:
            self._sender.follow(item)
            self._link.send(messages.Started(location, [*map(str, item.keywords)]))
            if item.get_closest_marker("xfail"):
                self._sender.send_expectation(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        self._sender.before_report(item, call)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if type(report) is pytest.TestReport and report.outcome not in OTHER_OUTCOMES:
            self._sender.send_report(report)
        else:
            self._link.send(messages.Subtest(self._sender.serialize(report), 0, False))
