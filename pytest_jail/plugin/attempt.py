"""One attempt at a jailed test, outside the jail: from the fork to the verdict and the reports."""

import contextlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import pytest

from pytest_jail import judging
from pytest_jail.errors import JailError
from pytest_jail.internals import hooks, reports
from pytest_jail.internals.hooks import Methods
from pytest_jail.plugin.channel.messages import RunTest
from pytest_jail.plugin.compat import generators
from pytest_jail.plugin.compat.known import ATTEMPT_COUNTERS, Route
from pytest_jail.plugin.report import record
from pytest_jail.plugin.run.child import Child
from pytest_jail.plugin.run.item_receiver import ItemReceiver
from pytest_jail.plugin.run.jailed_test import Inside
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.outside import key_for
from pytest_jail.plugin.sharing.placement import Placer
from pytest_jail.plugin.sharing.referee import Referee
from pytest_jail.plugin.sharing.shared_jails import SharedJail
from pytest_jail.sandbox.host.failures import failure
from pytest_jail.settings import Settings
from pytest_jail.verdicts import Outcome, Verdict

__tracebackhide__ = True

#: So many forks pay for making them cheaper.
_MANY_TESTS = 30
#: What a verdict or a rule of ours fails a phase with. A jail's own exceptions arrive as subclasses.
_OUR_ERRORS = frozenset(it.error for it in Verdict if it.error)
When = Literal["setup", "call", "teardown"]


class Attempt:
    """``child`` is a jail that was forked ahead for this test, if there is one."""

    def __init__(
        self,
        run: Run,
        item: pytest.Item,
        settings: Settings,
        nextitem: pytest.Item | None,
        child: Child | None,
        placer: Placer,
    ) -> None:
        self._run, self._placer = run, placer
        self._referee = Referee(placer, item, settings)
        #: The jail that it has joined, if that serves other tests too or holds live fixtures.
        self._shared: SharedJail | None = None
        self._logged = ""
        self._settings = settings
        self._nextitem = nextitem
        self.item = item
        self.child = child
        #: Set only in the jail.
        self.inside: Inside | None = None
        #: The jail goes on after this test.
        self.stays = False
        self.called = False
        #: The plugins' setup hooks have run outside in earnest, and not as echoes.
        self.hooks_have_begun = False
        self.receiver: ItemReceiver | None = None
        self.outcome: Outcome | None = None
        #: Why there is no jail, if so.
        self._refusal: JailError | None = None
        #: The phase whose report gets the outcome.
        self._carrier: str | None = None
        #: For the report that gets the outcome.
        self._findings: dict[str, object] = {}

    def enter(self, why_direct: Callable[[], str]) -> None:
        """Set up the wide fixtures and fork. Returns twice, and ``inside`` tells which side this is."""
        run, item, settings = self._run, self.item, self._settings
        self._referee.placement = placement = self._placer.arrange(item, settings)
        if type(os) is not ModuleType:
            raise JailError(
                "cannot make a jail while an unjailed test's wide fixture fakes the file system. "
                "Fix: jail that test too, as with --jail."
            )
        if placement.is_shared:
            self._shared = self._referee.jail = self._placer.finder.jail_for(placement)
            self.child = self._shared.child
            self.child.streams.take_over_capture()
            self._logged = log.stream.getvalue() if (log := run.log_handlers.get("report")) else ""
            return
        if run.tests_to_jail >= _MANY_TESTS:
            run.make_forks_cheap()
        try:
            self.child = child = Child(run, run.view.spec(placement.reach.added_to(settings)))
            child.settings, child.reason = settings, why_direct()
            self._announce(child)
            run.timers.stop()
            link = child.fork()
        except OSError as error:
            raise failure("fork pytest", "", error.errno or 0) from error
        if link:
            self.inside = Inside(run, link, child.streams, item)
            self.inside.begin(item)
        else:
            self.receiver = ItemReceiver(run, child, item, self._referee)

    def rejoin(self) -> bool:
        """Take the last test's shared jail, if nothing need be arranged first. ``join`` follows."""
        if found := self._placer.finder.rejoin(self.item, self._settings):
            self._referee.placement, self._shared = found
            self._referee.jail, self.child = self._shared, self._shared.child
        return found is not None

    def join(self, child: Child) -> None:
        """Run the test in a jail that waits for it: a shared one, or one that was forked ahead."""
        run, item, shared = self._run, self.item, self._shared
        if self._settings != child.settings:
            child.jail.update(self._settings._replace(connect=None, pass_env=None))
            child.settings = self._settings
        following = run.position(self._nextitem)
        self.stays = shared is not None and following is not None and shared.stays_for(self._nextitem)
        self._announce(child)
        run.timers.stop()
        self.receiver = ItemReceiver(run, child, item, self._referee)
        seeds, child.seeds = child.seeds if shared else run.seeds, {}
        facts = item.session.testsfailed, item.location, seeds, child.route is Route.IN_CALL, self._logged
        counters = {name: getattr(item, name) for name in ATTEMPT_COUNTERS if hasattr(item, name)}
        position = run.position(item) or 0
        child.begin(RunTest(position, following, self.stays, *facts, self.hooks_have_begun, counters))
        if not shared:
            run.seeds = generators.move_on()

    def is_abandoned(self) -> bool:
        """Wait for the jail's setup. True if the jail has undone it, for pytest to begin again."""
        self.wait_for("setup")
        if not (self.receiver and self.receiver.is_abandoned and self.child):
            return False
        self.child.watch.finish(None, completed=True, last=False)
        self.child.streams.take_captured()
        self.stays = self._shared is not None
        return True

    def _announce(self, child: Child) -> None:
        if self._run.config.hook.pytest_jail_started.get_hookimpls():
            item, jail = self.item, child.jail
            item.ihook.pytest_jail_started(nodeid=item.nodeid, item=item, limits=jail.limits, pid=jail.pid)

    def replay(self, when: When) -> None:
        """Wait for the jail to get through a phase, and raise here what stands for its exception."""
        self.wait_for(when)
        if error := self._error(when):
            raise error

    def _error(self, when: str) -> BaseException | None:
        if self._refusal and when == "setup":
            return self._refusal
        return self.receiver.errors.get(when) if self.receiver else None

    def stands_in(self, call: pytest.CallInfo[None]) -> bool:
        """Whether the call's exception only stands for what happened in the jail."""
        return call.excinfo is not None and call.excinfo.value is self._error(call.when)

    def wait_for(self, when: When) -> None:
        """The last report before the teardown carries the verdict, so for that one, wait until the end."""
        receiver, child = self.receiver, self.child
        if receiver is None:
            return
        if child is not None and self.outcome is None:
            try:
                receiver.follow(lambda: when in receiver.phases)
                is_over = when != "setup" or receiver.phase != "call" or child.watch.fired
                if is_over and not receiver.is_abandoned:
                    self._conclude(receiver, child)
            except KeyboardInterrupt:
                self.stays = False
                # Ctrl-C may have cut a message in half. An error from that must not replace the
                # KeyboardInterrupt.
                with contextlib.suppress(Exception), contextlib.closing(self):
                    child.interrupt()
                raise
        if receiver.stop and when not in receiver.phases:
            stop, receiver.stop = receiver.stop, None
            raise stop

    def _conclude(self, receiver: ItemReceiver, child: Child) -> None:
        receiver.follow()
        self.stays = self.stays and receiver.is_complete and not (receiver.stop or receiver.fault)
        self.outcome = outcome = receiver.finish(last=not self.stays)
        self.stays = self.stays and not outcome.verdict.fatal
        self._carrier = receiver.judge(outcome)
        self._carry_files_out(receiver, child, is_whole=not outcome.verdict.fatal)
        self._findings = {**self._route(child), **receiver.notes.findings()}
        if self._shared:
            self._shared.tests += 1
        if not outcome.verdict.fatal and not any(it.failed for it in receiver.phases.values()):
            self._run.timers.start()
        if self._run.config.hook.pytest_jail_finished.get_hookimpls():
            self.item.ihook.pytest_jail_finished(nodeid=self.item.nodeid, item=self.item, outcome=outcome)

    def _route(self, child: Child) -> dict[str, object]:
        shared, placement = self._shared, self._referee.placement
        if shared is None or placement is None:
            return {"route": str(child.route), "reason": child.reason}
        if self._settings.scope in ("module", "test"):
            is_module = self._settings.scope == "module"
            return {
                "route": "in its module's jail" if is_module else "in a fresh jail with its live fixtures"
            }
        holds = self._placer.outside.traces[key_for(self.item, placement.live[0])].holds
        found = {
            "shared": placement.live[0].name,
            "holds": " and ".join(holds[:2]),
            "is_first": not shared.tests,
        }
        return {"route": "in a live fixture's jail", **found}

    def _carry_files_out(self, receiver: ItemReceiver, child: Child, *, is_whole: bool) -> None:
        try:
            if (shared := self._shared) and self.stays:
                shared.move_towards(self._nextitem)
            elif shared:
                self._placer.killed.update(() if is_whole else shared.held)
                self._placer.jails.retire(shared, is_whole=is_whole, is_killed=not is_whole)
            if is_whole:
                self._run.view.plugin_files.copy_out(child.jail, self.item)
                record.check_update(self.item, child.jail)
        except JailError as error:
            receiver.troubles.append(str(error))
        if receiver.troubles and "teardown" in receiver.phases:
            receiver.fail("teardown", "\n".join(dict.fromkeys(receiver.troubles)))

    def refuse(self, error: JailError) -> None:
        """There is no jail to be had, which is an error in the test's setup."""
        self.stays, self._carrier, self._refusal = False, "setup", error
        self.outcome = Outcome(Verdict.BROKEN, self._run.explain_refusal(str(error), self.item.nodeid))

    def make_report(self, name: str, methods: Methods, arguments: Any) -> pytest.TestReport:
        """In place of ``pytest_runtest_makereport``."""
        call: pytest.CallInfo[None] = arguments["call"]
        run, roles, error = self._run, self._run.hook_roles.of(methods), self._error(call.when)
        if self.receiver is None and error is None:
            return run.call(name, methods, arguments, True)  # type: ignore[no-any-return]
        report = from_jail = self.receiver.phases.get(call.when) if self.receiver else None
        if report is None or (call.excinfo.value if call.excinfo else None) is not error:
            report = run.call(name, roles.builtin, arguments, True)
            if self._refusal and self.outcome and call.when == "setup":
                judging.fail(report, self._refusal, self.outcome.message)
            elif from_jail and from_jail.longrepr:
                judging.explain(report, [f"The teardown in the jail had failed too:\n{from_jail.longrepr}"])
        elif call.when == "teardown":
            report.duration += call.duration
        if call.when == "teardown":
            report.sections = _with_outside_sections(report.sections, reports.sections(self.item))
        if roles.echoes:
            # The plugins already changed this report in the jail, so undo what their second call changes. A
            # report that we made or changed is new to them, and their changes stay.
            is_theirs = report is from_jail and type(error) not in _OUR_ERRORS
            own = reports.own_fields(report) if is_theirs else {}
            vars(report).update({key: list(it) for key, it in own.items() if type(it) is list})
            run.call(name, _giving(report, roles.echoes), arguments, True)
            vars(report).update(own)
        if roles.outside_only:
            report = run.call(name, _giving(report, roles.outside_only), arguments, True)
        if call.when == self._carrier and self.outcome:
            self._carrier = None
            jail = self.child.jail if self.child else None
            record.attach(run.config, report, self.outcome, jail, self._findings)
        if call.when == "teardown":
            errors = self.receiver.errors.values() if self.receiver else ()
            is_whole = from_jail is not None and not any(type(it) in _OUR_ERRORS for it in errors)
            for adapter in run.adapters:
                adapter.end_test(self.item, is_whole)
        return report

    def end_output(self) -> None:
        if self.child:
            self.child.streams.end_test()

    def close(self) -> None:
        """End the attempt, and its jail unless that waits for another test."""
        child, self.child = self.child, None
        if child is None:
            return
        with contextlib.ExitStack() as closing:
            closing.callback(child.close)
            if self.receiver:
                child.streams.end_test()
            if self.stays and self.receiver and (self.outcome or self.receiver.is_abandoned):
                closing.pop_all()
            elif self._shared:
                self._placer.jails.retire(self._shared, is_whole=False)


def _giving(report: pytest.TestReport, methods: Methods) -> Methods:
    """These implementations of ``pytest_runtest_makereport``, around one that gives ``report``."""
    others = [method for method in methods if method.plugin_name != "runner"]
    return [hooks.with_function(_NO_ARGUMENTS, lambda: report), *others]


def _with_outside_sections(
    shown: list[tuple[str, str]], known: list[reports.Section]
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


_NO_ARGUMENTS = hooks.implementation(lambda: None)
