"""The jail's side: finish the test's setup, run its call and teardown, and send the reports out.

Each page that Python touches here is copied, so the path of a passing test does as little as it can.
"""

import contextlib
import functools
import gc
import posix
import time
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_jail import errors
from pytest_jail.plugin import internals, relays, standins
from pytest_jail.plugin.checks import may_cross
from pytest_jail.plugin.compat import generators
from pytest_jail.plugin.compat.coverage import CoverageSender
from pytest_jail.plugin.internals import Methods
from pytest_jail.plugin.losses.probe import Probe
from pytest_jail.plugin.losses.records import Records
from pytest_jail.plugin.protocol import console
from pytest_jail.plugin.protocol.garbage import Garbage
from pytest_jail.plugin.protocol.link import Link
from pytest_jail.plugin.protocol.run import Run
from pytest_jail.plugin.selection import settings_for
from pytest_jail.plugin.shapes import is_plain
from pytest_jail.plugin.streams import Streams
from pytest_jail.settings import Settings

__tracebackhide__ = True

KILLS = {kind.__name__: kind for kind in errors.Killed.__subclasses__()}
_STANDARD = frozenset(("outcome", "longrepr", "when", "sections", "duration", "start", "stop"))
_IDENTITY = frozenset(("nodeid", "_id", "location", "keywords", "user_properties"))
leave = posix._exit
#: In a form that libraries which freeze time do not recognise and replace.
clock = functools.partial(time.perf_counter)


class BegunSetup(NamedTuple):
    """How a setup hook that began outside has ended in the jail."""

    started: float
    error: BaseException | None


class Inside:
    def __init__(self, run: Run, link: Link, streams: Streams, item: pytest.Item) -> None:
        # pytest's garbage is not ours to finalize, and a collection would copy every page of the heap.
        gc.freeze()
        self._run = run
        self._link = link
        self._streams = streams
        self._session = item.session
        self._config = config = run.config
        self._disowned = internals.disown_finalizers(item)
        self._call: Any = None
        self._head_start = 0.0
        self._protocols: dict[tuple[object, ...], Methods] = {}
        self._sent: pytest.TestReport | None = None
        run.in_jail = True
        run.handlers = {
            "pytest_runtest_protocol": self._protocol,
            "pytest_runtest_setup": self._without_outsiders,
            "pytest_runtest_call": self._call_test,
            "pytest_runtest_teardown": self._without_outsiders,
            "pytest_runtest_makereport": self._make_report,
            "pytest_exception_interact": self._interact,
            "pytest_runtest_logreport": self._log_subtest,
            "pytest_enter_pdb": self._enter_debugger,
            "pytest_leave_pdb": self._leave_debugger,
        }
        streams.adopt(link.captured)
        internals.move_fault_timeouts(config, streams.live_stderr)
        run.jailed_stdin.link = link
        internals.replace_real_stdin(config, run.stdin)
        relays.divert_logs(run.log_handlers, self._log)
        relays.divert_cache(config, lambda request: link.ask("cache", request))
        self._junit = internals.junit(config)
        if self._junit:
            self._earlier_properties, self._junit.global_properties = self._junit.global_properties, []
        self._coverage = CoverageSender.start(lambda data: link.send("coverage", data))
        self._garbage = Garbage(config, run.warning_filters)
        self._records = Records(run.readers.current)
        self._probe = Probe(config)
        run.adapters.start()

    def arrive(self) -> None:
        """This process is now the jail's own, and has its variables."""
        self._probe.watch_variables(self._run.withheld)

    def begin(self, item: pytest.Item) -> None:
        """Take over a test whose setup began outside."""
        self.arrive()
        self._begin(item)
        self._run.timers.start()

    def _begin(self, item: pytest.Item) -> None:
        self._item = item
        self._copies = 0
        self._keywords = len(item.keywords)
        self._marks = len(item.own_markers)
        self._sections = len(internals.sections(item))
        self._probe.reset()
        self._records.open(item, "setup")
        relays.divert_warnings(self._config, self._warn)

    def serve(self, setup: BegunSetup | None, nextitem: pytest.Item | None, stays: bool) -> NoReturn:
        """Finish the test, if one has begun. While the jail ``stays``, run the tests that pytest names."""
        try:
            self._nextitem, self._stays = nextitem, stays
            if setup:
                self._finish_test(self._report_setup(setup))
                if stays:
                    self._run.timers.stop()
                    self._run.timers.timeout = None
            while self._stays:
                self._obey(*self._next_command())
        except (KeyboardInterrupt, pytest.exit.Exception) as stop:
            self._stop(stop)
        except BaseException:
            self._link.send("broken", traceback.format_exc())
        finally:
            leave(0)

    def _next_command(self) -> list[Any]:
        return self._link.command()  # type: ignore[no-any-return]

    def _obey(self, command: str, *orders: Any) -> None:
        if command == "end":
            self._stop(None)
        item = self._take_orders(*orders)
        warnings.filters[:] = self._run.warning_filters  # type: ignore[index]
        internals.leave_for(item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=self._nextitem)

    def _take_orders(
        self,
        position: int,
        following: int | None,
        stays: bool,
        failed: int,
        location: Sequence[object],
        seeds: dict[str, bytes],
    ) -> pytest.Item:
        generators.reseed(seeds)
        items = self._session.items
        self._nextitem, self._stays = None if following is None else items[following], stays
        self._session.testsfailed = failed
        # Working this out again would touch many pages.
        vars(items[position])["location"] = tuple(location)
        return items[position]

    def _protocol(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        return self._run.call(name, self._around_the_test(methods), arguments, first)

    def _around_the_test(self, methods: Methods) -> Methods:
        if (key := tuple(methods)) not in self._protocols:
            wrappers = [it for it in self._run.casting.roles(methods).inside if it.wrapper or it.hookwrapper]
            self._protocols[key] = [internals.implementation(self._run_test), *wrappers]
        return self._protocols[key]

    def rehearse(self) -> None:
        """Before being forked many times: work out what each fork would."""
        self._around_the_test(self._config.hook.pytest_runtest_protocol.get_hookimpls())

    def _run_test(self, item: pytest.Item) -> bool:
        self._begin(item)
        internals.request_of(item)
        self._finish_test(internals.run_phase(item, "setup"))
        return True

    def _report_setup(self, setup: BegunSetup) -> pytest.TestReport:
        """Hand the end of a setup that began outside to pytest's runner, as if it had just run the hook."""

        def replay(*_: object) -> None:
            self._run.handlers["pytest_runtest_setup"] = self._without_outsiders
            if setup.error:
                raise setup.error

        self._run.handlers["pytest_runtest_setup"] = replay
        self._head_start = clock() - setup.started
        return internals.run_phase(self._item, "setup")

    def _finish_test(self, setup: pytest.TestReport) -> None:
        self._send_phase(setup)
        calls = setup.passed and not self._config.option.setuponly
        self._finish_after_call(internals.run_phase(self._item, "call") if calls else None)

    def _finish_after_call(self, call: pytest.TestReport | None) -> None:
        item, nextitem = self._item, self._nextitem
        if call:
            self._send_phase(call)
        watching = functools.partial(self._records.watching, item, "teardown")
        internals.tear_down_towards(self._session, nextitem if self._stays else None, watching)
        report = internals.run_phase(item, "teardown", nextitem=nextitem)
        internals.end_request(item)
        if not self._stays and self._link.is_mine() and self._garbage.collect():
            self._fail_for_garbage(report)
        self._note_lost_records()
        self._send_phase(report)

    def _fail_for_garbage(self, report: pytest.TestReport) -> None:
        call = pytest.CallInfo.from_call(self._garbage.complain, "teardown")
        if call.excinfo and not report.failed:
            self._call = call
            report.outcome = "failed"
            report.longrepr = pytest.TestReport.from_item_and_call(self._item, call).longrepr

    def _note_lost_records(self) -> None:
        changed, failures = self._records.take(), {}
        if not self._stays and self._records.has_checks():
            self._settle(last=True)
            self._coverage, settings = None, settings_for(self._item) or Settings()
            reaches_host = settings.network == "host" or any(it.writable for it in settings.mounts or ())
            with self._run.casting.muted():
                failures = self._records.try_checks(self._run.files.descriptors(), reaches_host)
        if changed or failures:
            lost = [[it, changed.get(it, []), failures.get(it)] for it in {*changed, *failures}]
            self._link.send("notes", {"lost": lost})

    def _send_phase(self, report: pytest.TestReport) -> None:
        item, session, call = self._item, self._session, self._call
        if report is self._sent:
            return
        self._sent = report
        extras: dict[str, object] = {}
        if call.excinfo:
            extras["exception"] = standins.describe_exception(call.excinfo.value)
        if carried := self._run.adapters.take(item, report):
            extras["carried"] = carried
        if hasattr(report.longrepr, "toterminal"):
            extras["drawn"] = True
        if added := internals.sections(item)[self._sections :]:
            self._sections += len(added)
            extras["sections"] = added
        if session.shouldstop or session.shouldfail:
            extras["stop"] = [str(session.shouldstop or ""), str(session.shouldfail or "")]
        if len(item.own_markers) != self._marks and (expectation := expected_kills(item)):
            extras["xfail"] = expectation
        if self._junit and (recorded := relays.take_junit(item)):
            extras["junit"] = recorded
        self._settle(call.when == "teardown")
        self._link.send_after_output("phase", serialize(self._config, report, self._keywords), extras)

    def _settle(self, last: bool) -> None:
        """Send or write what would be lost if the jail ended now."""
        if self._coverage:
            self._coverage.flush(subprocesses=last)
        if last:
            self._run.files.flush()
        self._streams.flush()

    def _stop(self, reason: BaseException | None) -> NoReturn:
        """Tear down this jail's fixtures, and tell pytest why the run is to end, if it does not know."""
        if capture := internals.capture_manager(self._config):
            capture.resume_global_capture()
        with contextlib.suppress(BaseException):
            internals.tear_down_all(self._session)
        self._settle(last=True)
        if isinstance(reason, pytest.exit.Exception):
            code = reason.returncode
            self._link.send_after_output("stop", str(reason.msg), None if code is None else int(code))
        else:
            self._link.send_after_output("stop", None, None)
        leave(0)

    # Hooks and streams that lead outside

    def _without_outsiders(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        return self._run.call(name, self._run.casting.roles(methods).inside, arguments, first)

    def _call_test(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._records.open(self._item, "call")
        return self._without_outsiders(name, methods, arguments, first)

    def _make_report(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        call = self._call = arguments["call"]
        if not self._link.is_mine():
            self._streams.flush()
            leave(_exit_status(call.excinfo.value if call.excinfo else None))
        if self._head_start:
            call.start, call.duration = call.start - self._head_start, call.duration + self._head_start
            self._head_start = 0.0
        internals.drop_own_frames(call)
        self._records.close()
        # Before the report is made, since pytest looks for files to make it.
        error = internals.exception_of(arguments["item"], call)
        if notes := self._probe.take(error, whole=error is not None):
            self._link.send("notes", notes)
        return self._without_outsiders(name, methods, arguments, first)

    def _interact(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        report = arguments["report"]
        if getattr(self._config.option, "usepdb", False) and type(report) is pytest.TestReport:
            # Quitting the debugger ends the run, so the report goes first. The last would end the jail.
            vars(report)["_pdbshown"] = True
            if report.when != "teardown":
                self._send_phase(report)
        return self._without_outsiders(name, methods, arguments, first)

    def _log_subtest(self, name: str, methods: Methods, arguments: Any, first: bool) -> list[object]:
        self._streams.flush()
        data = serialize(self._config, arguments["report"], self._keywords)
        failures, captured = (
            internals.failed_subtests(self._item),
            internals.is_terminal_captured(self._config),
        )
        should_fail = self._link.ask("subtest", data, failures, captured)
        if should_fail:
            self._session.shouldfail = should_fail
        return []

    def _enter_debugger(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._streams.flush()
        console.take_terminal(self._config, self._link)
        return self._run.call(name, methods, arguments, first)

    def _leave_debugger(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        # A breakpoint that was set at the prompt brings the prompt back with no hook called.
        if not getattr(arguments["pdb"], "breaks", None):
            self._streams.flush()
            self._link.ask("debugger", False)
        return self._run.call(name, methods, arguments, first)

    def _warn(self, described: object) -> None:
        self._copies += 1
        if self._copies <= relays.MOST_COPIES:
            self._link.send("warning", described)

    def _log(self, handler: str, text: str) -> None:
        if handler == "live":
            self._streams.flush()
            self._link.send_after_output("log", handler, text)
        elif handler == "file" or self._copies < relays.MOST_COPIES // 2:
            self._copies += handler == "report"
            self._link.send("log", handler, text)


def serialize(config: pytest.Config, report: pytest.TestReport, known_keywords: int) -> dict[str, object]:
    """A report as ``checked_report`` takes it, without what pytest already knows."""
    attributes = vars(report)
    if report.longrepr is not None or type(report) is not pytest.TestReport:
        attributes = config.hook.pytest_report_to_serializable(config=config, report=report)
        if type(attributes["longrepr"]) not in (dict, tuple, type(None)):
            attributes["longrepr"] = str(attributes["longrepr"])
        if context := attributes.get("_subtest.context"):
            context["kwargs"] = {
                key: it if is_plain(it) else repr(it) for key, it in context["kwargs"].items()
            }
    data = {
        name: value
        for name, value in attributes.items()
        if name in _STANDARD or (name not in _IDENTITY and may_cross(name, value))
    }
    if len(report.keywords) != known_keywords:
        data["keywords"] = dict.fromkeys(map(str, report.keywords), 1)
    if report.user_properties:
        data["user_properties"] = [
            [part if is_plain(part) else str(part) for part in pair] for pair in report.user_properties
        ]
    return data


def expected_kills(item: pytest.Item) -> list[object] | None:
    """An xfail mark that was added in the jail, as far as it concerns kills, which pytest judges outside."""
    expected = internals.expected_failure(item)
    if expected is None or not isinstance(expected.raises, type | tuple | None):
        return None
    names = [name for name, kind in KILLS.items() if issubclass(kind, expected.raises or Exception)]
    return [str(expected.reason), bool(expected.strict), names]


def _exit_status(error: BaseException | None) -> int:
    """How a process that the test forked ends, when it runs on past the test's last line."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return int(error is not None)
