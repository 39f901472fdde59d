"""One attempt at a jailed test, outside the jail: from the fork to the verdict and the reports."""

import contextlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin import internals, record
from pytest_jail.plugin.channel import Garbled
from pytest_jail.plugin.compat import generators
from pytest_jail.plugin.compat.known import Route
from pytest_jail.plugin.internals import Methods
from pytest_jail.plugin.losses.notes import THREADS_HINT
from pytest_jail.plugin.protocol import sharing
from pytest_jail.plugin.protocol.inside import Inside
from pytest_jail.plugin.protocol.run import Run
from pytest_jail.plugin.protocol.tenant import Tenant
from pytest_jail.plugin.protocol.transcript import Phase, Transcript, explain
from pytest_jail.plugin.protocol.understudy import CALL
from pytest_jail.plugin.selection import settings_for
from pytest_jail.settings import Settings
from pytest_jail.verdicts import Outcome, Verdict

__tracebackhide__ = True

#: So many forks pay for making them cheaper.
_MANY_TESTS = 30
When = Literal["setup", "call", "teardown"]


class Failure(NamedTuple):
    """A phase that fails by the jail's verdict or rules, whatever the test itself said."""

    error: Exception
    text: str


class Attempt:
    """``tenant`` is a jail that is already running, if there is one to join."""

    def __init__(
        self,
        run: Run,
        item: pytest.Item,
        settings: Settings,
        nextitem: pytest.Item | None,
        tenant: Tenant | None,
    ) -> None:
        self._run = run
        self._settings = settings
        self._nextitem = nextitem
        self.item = item
        self.tenant = tenant
        #: Set only in the jail.
        self.inside: Inside | None = None
        #: The jail goes on after this test.
        self.stays = False
        self.called = False
        self.transcript: Transcript | None = None
        self.outcome: Outcome | None = None
        self.failures: dict[str, Failure] = {}
        #: The phase whose report gets the outcome.
        self._carrier: str | None = None
        self._out_of_memory_in_call = False
        #: For the report that gets the outcome.
        self._findings: dict[str, object] = {}

    def enter(self, why_direct: Callable[[], str]) -> None:
        """Set up the wide fixtures and fork. Returns twice, and ``inside`` tells which side this is."""
        run, item, settings = self._run, self.item, self._settings
        for fixture in internals.wide_fixtures(item, sharing.outside_scopes(settings)):
            internals.set_up(item, fixture)
        later = sharing.later_in_module(item, run.position(item)) if settings.scope == "module" else []
        sharing.set_up_ahead(later)
        if type(os) is not ModuleType:
            raise JailError(
                "cannot make a jail while a wide fixture fakes the file system in pytest itself. "
                'Fix: set scope="module" or use --jail-scope=worker, so that the fixture runs in the jail.'
            )
        if settings.scope != "module" and run.tests_to_jail >= _MANY_TESTS:
            run.heap.gather()
        spec = run.view.spec(settings)
        if any(settings_for(other) != settings for other in later):
            spec = spec._replace(adjustable=True)
        self.tenant = tenant = Tenant(run, spec, item)
        tenant.reason = why_direct()
        self.stays = bool(later) and self._next_can_join()
        self._announce(tenant)
        run.timers.stop()
        if link := tenant.fork(shared=self.stays):
            self.inside = Inside(run, link, tenant.streams, item)
            self.inside.begin(item)
        else:
            self.transcript = Transcript(run, tenant, item, settings)

    def join(self, tenant: Tenant) -> None:
        """Run the test in a jail that waits for it: its module's, or one from the nursery."""
        run, item = self._run, self.item
        if self._settings != tenant.settings:
            tenant.cell.update(self._settings)
            tenant.settings = self._settings
        self.stays = self._next_can_join()
        self._announce(tenant)
        run.timers.stop()
        self.transcript = Transcript(run, tenant, item, self._settings)
        tenant.begin(
            [
                CALL if tenant.route is Route.IN_CALL else "run",
                run.position(item),
                run.position(self._nextitem),
                self.stays,
                item.session.testsfailed,
                item.location,
                {} if tenant.route is Route.DIRECT else run.seeds,
            ]
        )
        if tenant.route is not Route.DIRECT:
            run.seeds = generators.move_on()

    def _next_can_join(self) -> bool:
        return self._run.position(self._nextitem) is not None and sharing.can_join(self.item, self._nextitem)

    def _announce(self, tenant: Tenant) -> None:
        if self._run.config.hook.pytest_jail_started.get_hookimpls():
            item, cell = self.item, tenant.cell
            item.ihook.pytest_jail_started(nodeid=item.nodeid, item=item, limits=cell.limits, pid=cell.pid)

    def replay(self, when: When) -> None:
        """Wait for the jail to get through a phase, and raise here what stands for its exception."""
        self.wait_for(when)
        if failure := self.failures.get(when):
            raise failure.error
        if (phase := self.phase(when)) and phase.error:
            raise phase.error

    def phase(self, when: str) -> Phase | None:
        return self.transcript.phases.get(when) if self.transcript else None

    def stands_in(self, call: pytest.CallInfo[None]) -> bool:
        """Whether the call's exception only stands for what happened in the jail."""
        ending = self.failures.get(call.when) or self.phase(call.when)
        return bool(ending and call.excinfo and call.excinfo.value is ending.error)

    def wait_for(self, when: When) -> None:
        """The last report before the teardown carries the verdict, so for that one, wait until the end."""
        transcript, tenant = self.transcript, self.tenant
        if transcript is None:
            return
        if tenant is not None and self.outcome is None:
            try:
                # What is already here was done in time, however long pytest has been busy elsewhere.
                tenant.has_message()
                if transcript.follow(when) and transcript.phase == "call":
                    return
                if "call" in transcript.phases and not tenant.has_message():
                    tenant.watch.sample()
                    self._out_of_memory_in_call = tenant.watch.fired is Verdict.OOM
                completed = transcript.follow("teardown") or transcript.stop is not None
                self._conclude(transcript, tenant, completed)
            except (Garbled, JailError) as error:
                self._conclude(transcript, tenant, False, error)
            except KeyboardInterrupt:
                self.stays = False
                # The interrupt may have cut a talk with the jail short, and no error of that may replace it.
                with contextlib.suppress(Exception), contextlib.closing(self):
                    tenant.wind_up(interrupt=True)
                raise
        if transcript.stop and when not in transcript.phases:
            stop, transcript.stop = transcript.stop, None
            raise stop

    def _conclude(
        self, transcript: Transcript, tenant: Tenant, completed: bool, fault: Exception | None = None
    ) -> None:
        self.stays = self.stays and completed and transcript.stop is None
        self.outcome = outcome = tenant.finish(completed, not self.stays, transcript.notes.no_space, fault)
        self.stays = self.stays and not outcome.verdict.fatal
        self._carrier = when = self._choose_carrier(transcript, outcome)
        phase = transcript.phases.get(when)
        fails_throttled = self._settings.on_throttle == "fail" and phase and phase.report.passed
        if outcome.verdict.fatal or (outcome.verdict is Verdict.THROTTLED and fails_throttled):
            if transcript.phase:
                transcript.add_unreported_output()
            self._fail(when, outcome, phase)
        elif phase and phase.report.failed and outcome.message:
            explain(phase.report, [outcome.message])
        if not outcome.verdict.fatal:
            self._apply_rules(transcript, tenant)
        if self._settings.scope == "module":
            tenant.cell.refused_ports()  # or else they would count against the next test
            self._findings = {"route": "in its module's jail", **transcript.notes.findings()}
        else:
            self._findings = {
                "route": str(tenant.route),
                "reason": tenant.reason,
                **transcript.notes.findings(),
            }
        if not outcome.verdict.fatal and not any(it.report.failed for it in transcript.phases.values()):
            self._run.timers.start()
        if self._run.config.hook.pytest_jail_finished.get_hookimpls():
            self.item.ihook.pytest_jail_finished(nodeid=self.item.nodeid, item=self.item, outcome=outcome)

    def _apply_rules(self, transcript: Transcript, tenant: Tenant) -> None:
        """Make the test an error if its jail has changed its result, or has kept a plugin's data."""
        reports = [phase.report for phase in transcript.phases.values()]
        if reports and not self.failures and not any(it.failed for it in reports):
            report = next((it for it in reports if it.skipped), reports[-2:][0])
            xfail_reason = getattr(report, "wasxfail", None)
            if text := transcript.notes.objection(report.outcome, report.longrepr, xfail_reason):
                self.failures[str(report.when)] = Failure(JailError(text), text)
        try:
            self._run.view.plugin_files.copy_out(tenant.cell, self.item)
            record.check_update(self.item, tenant.cell)
        except JailError as error:
            transcript.troubles.append(str(error))
        if text := "\n".join(dict.fromkeys(transcript.troubles)):
            self.failures.setdefault("teardown", Failure(JailError(text), text))

    def _choose_carrier(self, transcript: Transcript, outcome: Outcome) -> str:
        """The phase that the verdict belongs to."""
        # The jail runs ahead, so it may be into its teardown by the time that a subprocess's kill is seen.
        if transcript.phase and not (outcome.verdict is Verdict.OOM and self._out_of_memory_in_call):
            return transcript.phase
        body = "call" if "call" in transcript.phases else "setup"
        teardown = transcript.phases.get("teardown")
        only_teardown_failed = (
            teardown and teardown.report.failed and not transcript.phases[body].report.failed
        )
        return "teardown" if only_teardown_failed and not outcome.verdict.fatal else body

    def _fail(self, when: str, outcome: Outcome, phase: Phase | None) -> None:
        headline, newline, details = outcome.message.partition("\n")
        text = headline if newline else f"{headline}, during {when}"
        error = (outcome.verdict.error or JailError)(text)
        lines = [text + newline + details]
        if phase and phase.report.failed:
            lines += ["", str(phase.report.longrepr)]
        if outcome.verdict is Verdict.TIMEOUT and self._run.has_fixture_threads():
            lines.append(THREADS_HINT)
        self.failures[when] = Failure(error, "\n".join(lines))

    def refuse(self, error: JailError) -> None:
        """There is no jail to be had, which is an error in the test's setup."""
        self.stays, self._carrier = False, "setup"
        first = self._run.refusals.setdefault(str(error), self.item.nodeid)
        text = str(error) if first == self.item.nodeid else f"no jail could be made: see the error of {first}"
        self.outcome = Outcome(Verdict.BROKEN, text)
        self.failures["setup"] = Failure(error, text)

    def make_report(self, name: str, methods: Methods, arguments: Any) -> pytest.TestReport:
        """In place of ``pytest_runtest_makereport``."""
        call: pytest.CallInfo[None] = arguments["call"]
        report: pytest.TestReport
        run, roles = self._run, self._run.casting.roles(methods)
        failure, phase = self.failures.get(call.when), self.phase(call.when)
        if self.transcript is None and failure is None:
            return run.call(name, methods, arguments, True)  # type: ignore[no-any-return]
        raised = call.excinfo.value if call.excinfo else None
        from_jail = phase is not None and failure is None and raised is phase.error
        if failure and raised is failure.error:
            report = run.call(name, _giving(self._failed(call, failure), roles.builtin), arguments, True)
        elif phase and from_jail:
            report = phase.report
            if call.when == "teardown":
                report.duration += call.duration
        else:
            report = run.call(name, roles.builtin, arguments, True)
            if earlier := failure.text if failure else phase and phase.report.longrepr:
                explain(report, [f"The teardown in the jail had failed too:\n{earlier}"])
        if call.when == "teardown":
            report.sections = _with_outside_sections(report.sections, internals.sections(self.item))
        if roles.echoes:
            own = {
                key: value for key, value in vars(report).items() if key not in ("nodeid", "_id", "location")
            }
            if from_jail:
                vars(report).update({key: list(it) for key, it in own.items() if type(it) is list})
            run.call(name, _giving(report, roles.echoes), arguments, True)
            if from_jail:
                vars(report).update(own)
        if failure and isinstance(failure.error, JailError):
            # pytest counts a failure as an error only outside the call.
            report.outcome, report.when = "failed", "teardown" if call.when == "teardown" else "setup"
            vars(report).pop("wasxfail", None)
        if roles.outside_only:
            report = run.call(name, _giving(report, roles.outside_only), arguments, True)
        if call.when == self._carrier and self.outcome:
            self._carrier = None
            cell = self.tenant.cell if self.tenant else None
            record.attach(self.item, report, self.outcome, cell, self._findings)
        if call.when == "teardown":
            is_whole = self.phase("teardown") is not None and not self.failures
            for adapter in run.adapters:
                adapter.end_test(self.item, is_whole)
        return report

    def _failed(self, call: pytest.CallInfo[None], failure: Failure) -> pytest.TestReport:
        report = pytest.TestReport.from_item_and_call(
            self.item, pytest.CallInfo.from_call(lambda: None, call.when)
        )
        report.outcome, report.longrepr = "failed", failure.text
        report.start, report.stop, report.duration = call.start, call.stop, call.duration
        return report

    def end_output(self) -> None:
        if self.tenant:
            self.tenant.streams.end_test()

    def close(self) -> Tenant | None:
        """End the attempt. Returns the jail if it lives on for the module's next test."""
        tenant, self.tenant = self.tenant, None
        if tenant is None:
            return None
        with contextlib.ExitStack() as closing:
            closing.callback(tenant.close)
            if self.transcript:
                tenant.streams.end_test()
            if self.stays and self.outcome:
                closing.pop_all()
                return tenant
        return None


def _giving(report: pytest.TestReport, methods: Methods) -> Methods:
    """These implementations of ``pytest_runtest_makereport``, around one that gives ``report``."""
    others = [method for method in methods if method.plugin_name != "runner"]
    return [internals.with_function(_NO_ARGUMENTS, lambda: report), *others]


def _with_outside_sections(
    shown: list[tuple[str, str]], known: list[internals.Section]
) -> list[tuple[str, str]]:
    """A teardown's sections, with what wide fixtures printed joined to what the jail's did."""
    joined: dict[str, str] = {}
    for when, kind, text in known:
        if when == "teardown":
            title = f"Captured {kind} teardown"
            joined[title] = joined.get(title, "") + ("\n" if kind == "log" and title in joined else "") + text
    if not joined:
        return shown
    rest = [section for section in shown if section[0] not in joined]
    captured = sum(title.startswith("Captured ") for title, _ in rest)
    order = {"stdout": 0, "stderr": 1, "log": 2}
    return [
        *rest[:captured],
        *sorted(joined.items(), key=lambda it: order.get(it[0].split()[1], 3)),
        *rest[captured:],
    ]


_NO_ARGUMENTS = internals.implementation(lambda: None)
