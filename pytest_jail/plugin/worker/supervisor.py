"""A jailed worker's own process: it answers to xdist, and keeps a jail alive to do the work."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import pytest

from pytest_jail import internals, judging
from pytest_jail.errors import JailError
from pytest_jail.internals import hooks, xdist
from pytest_jail.internals.reports import own_fields
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.messages import RunTest, SessionEnded
from pytest_jail.plugin.channel.sender import serve
from pytest_jail.plugin.compat import workers
from pytest_jail.plugin.config import options
from pytest_jail.plugin.losses.endings import EndingSender
from pytest_jail.plugin.report import budgets, record
from pytest_jail.plugin.run.child import Child, flush_terminal
from pytest_jail.plugin.run.garbage import freeze_inherited
from pytest_jail.plugin.run.receiver import Sections
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.worker import distribution, jailed_session
from pytest_jail.plugin.worker.collection import Collection, Test
from pytest_jail.plugin.worker.lifeline import WorkerHost
from pytest_jail.plugin.worker.outbox import Outbox
from pytest_jail.plugin.worker.session_receiver import SessionReceiver
from pytest_jail.plugin.worker.worker_test import WorkerTest, identity_of
from pytest_jail.sandbox.runtime import close_idle
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings
from pytest_jail.text import format_size
from pytest_jail.verdicts import Outcome, Verdict
lazy from pytest_jail.plugin.interpreter import finding
lazy from pytest_jail.plugin.worker.lent_launch import launch

#: Each kill during collection costs a new collection.
_MOST_KILLED_COLLECTORS = 100
#: The node id for a failure that belongs to no test or file.
_WHOLE_WORKER = "jailed worker"


class Supervisor:
    def __init__(self, config: Any, host: WorkerHost) -> None:
        internals.verify(with_xdist=True)
        self._config = config
        self._host = host
        self._name = config.workerinput["workerid"]
        self._xdist = xdist.Worker(config)
        self._outbox = Outbox(self._xdist)
        self._run = Run(config, hooks.hook_caller(config))
        self._settings = options.run_settings(config)
        self._recorder = record.recorder_of(config)
        self._cache = xdist.open_cache(config)
        #: What xdist's loop takes for pytest's session.
        self._session = SimpleNamespace(items=[], shouldstop=False, shouldfail=False)
        self._child: Child | None = None
        #: What the present jail collected, and whether it has yet to run a test.
        self._collection: Collection
        self._is_fresh = True
        self._killed: set[str] = set()
        #: Why there can be no jail any more.
        self._obstacle: str | None = None
        self._stop = SessionEnded(0, None, {}, None)
        #: Whether the last jail's session came to its end, where plugins fill in ``workeroutput``.
        self._has_ended = False
        self._findings: dict[str, list[str]] = {"discarded": [], "leaked_processes": []}

    def run(self) -> int:
        """Take the place of pytest's session. Returns the exit status."""
        config = self._config
        workers.start_coverage(config)
        self._xdist.plugin.pytest_sessionstart(self._session)
        try:
            with contextlib.suppress(_Stopped):
                self._work()
        except KeyboardInterrupt:
            self._host.busy = self._has_ended = False
            self._stop = SessionEnded(pytest.ExitCode.INTERRUPTED.value, None, {}, None)
            if self._child:
                self._child.interrupt()
        finally:
            self._host.pytest_sessionfinish()
            self._close_jail()
            close_idle()
        workers.finish_coverage(config)
        status, usage_error, output, ending = self._stop
        config.workeroutput.update(output, exitstatus=status)
        config.workeroutput.update(shouldstop=self._session.shouldstop, shouldfail=self._session.shouldfail)
        distribution.tell_controller(config, usage_error=usage_error, ending=ending, **self._findings)
        distribution.tell_controller(config, is_cut_short=not self._has_ended)
        self._outbox.send("workerfinished", workeroutput=config.workeroutput)
        xdist.unconfigure(config)
        return status

    def _work(self) -> None:
        collection = self._open_jail(is_first=True)
        tests = self._session.items = collection.tests if collection else []
        if self._config.workerinput[distribution.KEY]["only_collect"]:
            distribution.tell_controller(self._config, ids=[test.nodeid for test in tests])
            tests = []
        groups = [test.group for test in tests] if collection and collection.has_groups else None
        ids = [test.nodeid for test in tests]
        self._outbox.send("collectionfinish", topdir=str(self._config.rootpath), ids=ids, group_names=groups)
        self._xdist.run_tests(self._session, self._test)
        if self._child is None:  # the last test was killed, and plugins still expect a session's end
            self._open_jail(is_first=False)
        self._end_session()

    # Jails

    def _spec(self) -> Spec:
        config, view = self._config, self._run.view
        here = config.invocation_params.dir
        named = [os.path.abspath(here / arg.partition("::")[0]) for arg in config.args]
        view.add_tests(Path(it) for it in named if os.path.exists(it))
        spec = view.spec(self._settings)
        if not config.option.basetemp:  # a remote worker is given none
            config.option.basetemp = os.path.join("/tmp", f"pytest-of-{self._name}", "pytest-0")
        folders = filter(None, (os.path.dirname(config.option.basetemp), self._cache))
        shown = tuple(f"{it}/" for it in spec.writable)
        more = [
            it
            for it in map(os.path.realpath, folders)
            if os.path.isdir(it) and not f"{it}/".startswith(shown)
        ]
        spec = spec._replace(writable=(*spec.writable, *more), adjustable=True)
        return finding.adapt(config, spec) if self._settings.python else spec

    def _open_jail(self, is_first: bool) -> Collection | None:
        """Start sessions until one gets through its collection. None if none can."""
        self._has_ended = False
        while self._obstacle is None:
            try:
                self._child = child = Child(
                    self._run, self._spec(), is_only_fork=is_first and not self._killed
                )
                flush_terminal()
                if self._settings.python:
                    launch(self._run, child)
                elif link := child.fork(shared=True):
                    self._be_the_session(child, link)
            except (JailError, pytest.UsageError) as error:
                self._close_jail()
                self._obstacle = str(error)
                if is_first:
                    self._report_collector(_WHOLE_WORKER, Outcome(Verdict.BROKEN, str(error)), str(error), [])
                return None
            collection = Collection(self._run, child, self._killed)
            outcome = collection.finish(last=False)
            name = collection.collector
            if outcome.verdict.fatal:
                text = judging.describe(outcome, "collection")
                self._report_collector(name or _WHOLE_WORKER, outcome, text, collection.unreported_output())
                if not name or name in self._killed or len(self._killed) >= _MOST_KILLED_COLLECTORS:
                    self._obstacle = f"the worker cannot be replaced: {text}"
                self._killed.add(name)
                self._close_jail()
                continue
            if is_first:
                self._pass_on(collection)
                for report in collection.reports:
                    self._outbox.send("collectreport", data=report)
            if collection.stop:
                self._stop_at(collection.stop, "collection")
            self._collection, self._is_fresh = collection, True
            self._recorder.start_anew(child.jail)
            return collection
        return None

    def _be_the_session(self, child: Child, link: Link) -> NoReturn:
        def work() -> None:
            freeze_inherited()
            ending = EndingSender() if options.is_one_worker_implied(self._config) else None
            parts = self._config, self._xdist, link, child.streams, self._run.withheld, ending
            jailed_session.JailedSession(*parts).run()

        serve(link, work)

    def _close_jail(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.closing(child), contextlib.suppress(JailError, OSError):
                self._run.view.plugin_files.copy_out(child.jail, None)
                self._findings["discarded"] += self._recorder.discarded(child.jail)

    def _end_session(self) -> None:
        if (child := self._child) is None:
            return
        with contextlib.suppress(JailError):  # then the last test's limits stay
            self._set_limits(child, self._settings)
        child.begin(None)
        ending = SessionReceiver(self._run, child)
        outcome = ending.finish(last=True)
        self._pass_on(ending)
        self._findings["leaked_processes"] += outcome.leaked_processes
        if outcome.verdict.fatal:
            text = judging.describe(outcome, "the end of the session")
            self._report_collector(_WHOLE_WORKER, outcome, text, ending.unreported_output())
        elif ending.stop:
            self._stop, self._has_ended = ending.stop, True
        leaks = {"leaked_processes": outcome.leaked_processes} if self._settings.strict else {}
        for text in budgets.untidiness(leaks, "the worker's tests"):
            self._report_collector(_WHOLE_WORKER, outcome, text, [])

    def _stop_at(self, stop: SessionEnded, place: str) -> None:
        """The session ended before it was told to, as ``pytest.exit`` makes it."""
        self._stop, self._has_ended = stop._replace(ending=None), True
        if not stop.usage_error:
            self._session.shouldstop = f"worker {self._name} ended its session during {place}"
        raise _Stopped

    def _pass_on(self, receiver: SessionReceiver) -> None:
        for warning in receiver.warnings or ():
            self._xdist.plugin.pytest_warning_recorded(**warning)

    def _report_collector(self, nodeid: str, outcome: Outcome, text: str, sections: Sections) -> None:
        report = {"$report_type": "CollectReport", "nodeid": nodeid, "outcome": "failed", "longrepr": text}
        report |= {"jail": self._recorder.record(nodeid, outcome, text, None)}  # type: ignore[dict-item]
        self._outbox.send("collectreport", data=report | {"result": None, "sections": sections})

    # Tests

    def _test(self, item: Test, nextitem: Test | None) -> None:
        nodeid, hook = item.nodeid, self._config.hook

        def log_start(location: object) -> None:
            self._outbox.post("logstart", nodeid=nodeid, location=location)

        try:
            child = self._jail_for(item)
        except JailError as error:
            log_start(identity_of(nodeid)["location"])
            self._log_reports(self._refusal(nodeid, error))
            return
        if hook.pytest_jail_started.get_hookimpls():
            hook.pytest_jail_started(nodeid=nodeid, item=None, limits=child.jail.limits, pid=child.jail.pid)
        self._is_fresh = False
        position = self._collection.position
        child.begin(RunTest(position(item) or 0, nextitem and position(nextitem)))
        at_import = self._collection.withheld.get(nodeid.partition("::")[0])
        test = WorkerTest(self._run, child, nodeid, at_import, log_start)
        outcome = test.finish(last=False)
        carrier = test.judge(outcome)
        child.streams.end_test()
        if hook.pytest_jail_finished.get_hookimpls():
            hook.pytest_jail_finished(nodeid=nodeid, item=None, outcome=outcome)
        if carrier:
            findings = {**test.notes.findings(), "route": "in its worker's jail"}
            record.attach(self._config, test.phases[carrier], outcome, child.jail, findings)
        if outcome.verdict.fatal and "teardown" not in test.phases:
            test.make_up("teardown")
        if not test.has_started:
            log_start(test.identity["location"])
        self._log_reports(test.reports)
        self._pass_on(test)
        self._session.shouldstop, self._session.shouldfail = (it or False for it in test.stopping)
        if outcome.verdict.fatal:
            self._close_jail()
        elif test.stop:
            self._stop_at(test.stop, nodeid)

    def _refusal(self, nodeid: str, error: JailError) -> list[pytest.TestReport]:
        """The test never began, which is an error in its setup."""
        fields: Any = identity_of(nodeid) | {"outcome": "passed", "longrepr": None}
        setup, teardown = (
            pytest.TestReport(**fields, when="setup"),
            pytest.TestReport(**fields, when="teardown"),
        )
        judging.fail(setup, error, str(error))
        record.attach(self._config, setup, Outcome(Verdict.BROKEN, str(error)), None)
        return [setup, teardown]

    def _jail_for(self, test: Test) -> Child:
        """The jail, with this test's limits. Raises JailError."""
        if self._child and not self._is_fresh and self._child.exceeds(test.settings.memory):
            self._end_session()
            self._close_jail()
        if self._child is None:
            self._open_jail(is_first=False)
        if self._child is None:
            raise JailError(self._run.explain_refusal(str(self._obstacle), test.nodeid))
        if self._collection.position(test) is None:
            raise JailError("the worker's new jail did not collect this test")
        try:
            self._set_limits(self._child, test.settings)
        except JailError:
            self._close_jail()
            raise
        return self._child

    def _set_limits(self, child: Child, settings: Settings) -> None:
        if settings is child.settings or settings == child.settings:
            return
        before = child.jail.counters()
        child.jail.update(settings)
        child.settings = settings
        if child.jail.counters().oom_kills > before.oom_kills:
            raise JailError(
                f"cannot set the memory limit: the worker already uses {format_size(before.memory_bytes)}"
            )

    def _log_reports(self, reports: list[pytest.TestReport]) -> None:
        config, origin = self._config, self._xdist.origin()
        for report in reports:
            if report.longrepr is None and type(report) is pytest.TestReport:
                data = own_fields(report) | {"nodeid": report.nodeid, "location": report.location}
                data["$report_type"] = "TestReport"
            else:
                data = config.hook.pytest_report_to_serializable(config=config, report=report)
            self._outbox.post("testreport", urgent=report.failed, data=data | origin)
        if any(it.when == "teardown" for it in reports):
            self._outbox.post("logfinish", nodeid=reports[0].nodeid, location=reports[0].location)


class _Stopped(Exception):
    """Leaves xdist's loop without marking the test as complete."""
