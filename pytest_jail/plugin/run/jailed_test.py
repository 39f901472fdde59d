"""The jail's side: finish the test's setup, run its call and teardown, and send the reports out.

Each page that Python touches here is copied, so the path of a passing test does as little as it can.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_jail.internals import capture, fixtures, hooks, reports
from pytest_jail.internals.hooks import Methods
from pytest_jail.plugin.channel import keyboard, messages, relays, standins
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.channel.sender import Sender, leave, serve
from pytest_jail.plugin.compat import generators
from pytest_jail.plugin.losses.changed_records import Records
from pytest_jail.plugin.run.garbage import Garbage, freeze_inherited
from pytest_jail.plugin.run.state import Run

__tracebackhide__ = True

#: In a form that libraries which freeze time do not recognise and replace.
clock = functools.partial(time.perf_counter)


class BegunSetup(NamedTuple):
    """How a setup hook that began outside has ended in the jail."""

    started: float
    error: BaseException | None


class _Abandoning(pytest.skip.Exception):  # type: ignore[name-defined,misc]
    """Ends a setup that pytest will begin again, once it has set a wide fixture up outside."""


class Inside:
    def __init__(self, run: Run, link: Link, streams: Streams, item: pytest.Item) -> None:
        freeze_inherited()
        self._run = run
        self._link = link
        self._streams = streams
        self._session = item.session
        self._config = config = run.config
        self._disowned = fixtures.disown_finalizers(item)
        for definition in run.live_outside:  # a test that asks for one while it runs must not get this copy
            fixtures.forget(definition, self._disowned)
        self._is_abandoned = False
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
            "pytest_fixture_setup": self._set_up_fixture,
            "pytest_exception_interact": self._interact,
            "pytest_runtest_logreport": self._log_subtest,
            "pytest_enter_pdb": self._enter_debugger,
            "pytest_leave_pdb": self._leave_debugger,
        }
        self._sender = Sender(config, link, streams)
        capture.move_fault_timeouts(config, streams.live_stderr)
        run.jailed_stdin.link = link
        capture.replace_real_stdin(config, run.stdin)
        self._sender.divert(run.log_handlers)
        self._junit = reports.junit(config)
        if self._junit:
            self._earlier_properties, self._junit.global_properties = self._junit.global_properties, []
        self._garbage = Garbage(config, run.warning_filters)
        self._records = Records(run.readers.current)
        run.adapters.start()

    def arrive(self) -> None:
        """This process is now the jail's own, and has its variables."""
        self._sender.arrive(self._run.withheld)

    def begin(self, item: pytest.Item) -> None:
        """Take over a test whose setup began outside."""
        self._begin(item)
        self.arrive()
        self._run.timers.start()

    def _begin(self, item: pytest.Item) -> None:
        self._item, self._is_abandoned = item, False
        self._sender.begin(item)
        self._sections = len(reports.sections(item))
        self._records.open(item, "setup")
        relays.divert_warnings(self._config, self._sender.warn)

    def serve(self, setup: BegunSetup | None, nextitem: pytest.Item | None, stays: bool) -> NoReturn:
        """Finish the test, if one has begun. While the jail ``stays``, run the tests that pytest names."""
        self._nextitem, self._stays = nextitem, stays
        serve(self._link, functools.partial(self._work, setup))

    def _work(self, setup: BegunSetup | None) -> None:
        try:
            if setup:
                self._finish_test(self._report_setup(setup))
            while self._stays:
                self._carry_out(self._next_command())
        except (KeyboardInterrupt, pytest.exit.Exception) as stop:
            self._stop(stop)

    def _carry_out(self, orders: messages.RunTest) -> None:
        item = self._take_orders(orders)
        warnings.filters[:] = self._run.warning_filters  # type: ignore[index]
        fixtures.leave_for(self._session, item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=self._nextitem)

    def _next_command(self) -> messages.RunTest:
        return self._link.command() or self._stop(None)

    def _take_orders(self, orders: messages.RunTest) -> pytest.Item:
        generators.reseed(orders.seeds or {})
        items = self._session.items
        self._nextitem = None if orders.following is None else items[orders.following]
        self._stays, self._session.testsfailed = orders.stays, orders.failed_so_far
        # Working this out again would touch many pages.
        vars(item := items[orders.position or 0])["location"] = tuple(orders.location)
        return item

    def _protocol(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        return self._run.call(name, self._around_the_test(methods), arguments, first)

    def _around_the_test(self, methods: Methods) -> Methods:
        if (key := tuple(methods)) not in self._protocols:
            wrappers = [it for it in self._run.hook_roles.of(methods).inside if it.wrapper or it.hookwrapper]
            self._protocols[key] = [hooks.implementation(self._run_test), *wrappers]
        return self._protocols[key]

    def rehearse(self) -> None:
        """Before being forked many times: work out what each fork would."""
        self._around_the_test(self._config.hook.pytest_runtest_protocol.get_hookimpls())

    def _run_test(self, item: pytest.Item) -> bool:
        self._begin(item)
        fixtures.request_of(item)
        self._finish_test(hooks.run_phase(item, "setup"))
        return True

    def _report_setup(self, setup: BegunSetup) -> pytest.TestReport:
        """Hand the end of a setup that began outside to pytest's runner, as if it had just run the hook."""

        def replay(*_: object) -> None:
            self._run.handlers["pytest_runtest_setup"] = self._without_outsiders
            if setup.error:
                raise setup.error

        self._run.handlers["pytest_runtest_setup"] = replay
        self._head_start = clock() - setup.started
        return hooks.run_phase(self._item, "setup")

    def _finish_test(self, setup: pytest.TestReport) -> None:
        if self._is_abandoned:
            self._abandon()
            return
        self._send_phase(setup)
        calls = setup.passed and not self._config.option.setuponly
        self._finish_after_call(hooks.run_phase(self._item, "call") if calls else None)

    def _abandon(self) -> None:
        item = self._item
        fixtures.tear_down_towards(self._session, item.parent, contextlib.nullcontext)
        hooks.run_phase(item, "teardown", nextitem=self._nextitem)
        fixtures.end_request(item)
        reports.sections(item).clear()
        self._settle(last=True)
        self._link.send_after_output(messages.Abandoned())
        self._stays = True  # until pytest closes the jail, if it has no more use for it

    def _finish_after_call(self, call: pytest.TestReport | None) -> None:
        item, nextitem = self._item, self._nextitem
        if call:
            self._send_phase(call)
        watching = functools.partial(self._records.watching, item, "teardown")
        fixtures.tear_down_towards(self._session, nextitem if self._stays else None, watching)
        report = hooks.run_phase(item, "teardown", nextitem=nextitem)
        fixtures.end_request(item)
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
            self._sender.coverage = None
            reaches_host = self._link.ask(messages.Disconnect())
            with self._run.hook_roles.muted():
                failures = self._records.try_checks(self._run.files.descriptors(), reaches_host)
        if changed or failures:
            lost = [[it, changed.get(it, []), failures.get(it)] for it in {*changed, *failures}]
            self._link.send(messages.Notes({"lost": lost}))

    def _send_phase(self, report: pytest.TestReport) -> None:
        item, call = self._item, self._call
        if report is self._sent:
            return
        self._sent = report
        left: dict[str, object] = {}
        if call.excinfo:
            left["exception"] = standins.describe_exception(call.excinfo.value)
        if carried := self._run.adapters.take(item, report):
            left["carried"] = carried
        if added := reports.sections(item)[self._sections :]:
            self._sections += len(added)
            left["sections"] = added
        if self._junit and (recorded := relays.take_junit(item)):
            left["junit"] = recorded
        self._settle(call.when == "teardown")
        self._sender.send_report(report, **left)

    def _settle(self, last: bool) -> None:
        if last:
            self._run.files.flush()
        self._sender.settle(last)

    def _stop(self, reason: BaseException | None) -> NoReturn:
        """Tear down this jail's fixtures, and tell pytest why the run is to end, if it does not know."""
        if manager := capture.capture_manager(self._config):
            manager.resume_global_capture()
        with contextlib.suppress(BaseException):
            fixtures.leave_for(self._session, None)
        self._settle(last=True)
        message = messages.Interrupted(None, None)
        if isinstance(reason, pytest.exit.Exception):
            message = messages.Interrupted(str(reason.msg), reason.returncode and int(reason.returncode))
        self._link.send_after_output(message)
        leave(0)

    # Hooks and streams that lead outside

    def _without_outsiders(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        return self._run.call(name, self._run.hook_roles.of(methods).inside, arguments, first)

    def _set_up_fixture(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        definition, request = arguments["fixturedef"], arguments["request"]
        if not fixtures.is_wide(request) or not self._link.is_mine():
            return self._run.call(name, methods, arguments, first)
        try:
            depth = fixtures.depth_of(self._item, definition)
            self._ask_to_go_on(messages.FixtureBegins(definition.argname, depth))
            return self._set_up_wide(
                definition, request, lambda: self._run.call(name, methods, arguments, first)
            )
        except BaseException:
            if self._is_abandoned:
                with contextlib.suppress(Exception):
                    fixtures.undo(definition, request)
            raise

    def _set_up_wide(self, definition: Any, request: Any, call: Callable[[], object]) -> object:
        return call()

    def _ask_to_go_on(self, message: Any) -> None:
        if not self._link.ask(message):
            self._is_abandoned = True
            raise _Abandoning("pytest-jail sets this test up again")

    def _call_test(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._records.open(self._item, "call")
        return self._without_outsiders(name, methods, arguments, first)

    def _make_report(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        call = self._call = arguments["call"]
        if self._head_start:
            call.start, call.duration = call.start - self._head_start, call.duration + self._head_start
            self._head_start = 0.0
        self._records.close()
        self._sender.before_report(arguments["item"], call)
        return self._without_outsiders(name, methods, arguments, first)

    def _interact(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        report = arguments["report"]
        if getattr(self._config.option, "usepdb", False) and type(report) is pytest.TestReport:
            # Quitting the debugger ends the run, so send the report first. Not the teardown's: pytest ends
            # the jail when that arrives.
            reports.mark_as_shown(report)
            if report.when != "teardown":
                self._send_phase(report)
        return self._without_outsiders(name, methods, arguments, first)

    def _log_subtest(self, name: str, methods: Methods, arguments: Any, first: bool) -> list[object]:
        self._streams.flush()
        data, failures = self._sender.serialize(arguments["report"]), reports.failed_subtests(self._item)
        message = messages.Subtest(data, failures, capture.is_terminal_captured(self._config))
        if should_fail := self._link.ask(message):
            self._session.shouldfail = should_fail
        return []

    def _enter_debugger(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._streams.flush()
        keyboard.take_terminal(self._config, self._link)
        return self._run.call(name, methods, arguments, first)

    def _leave_debugger(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        # A breakpoint that was set at the prompt brings the prompt back with no hook called.
        if not getattr(arguments["pdb"], "breaks", None):
            self._streams.flush()
            self._link.ask(messages.Debugger(False))
        return self._run.call(name, methods, arguments, first)
