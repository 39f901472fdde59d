"""A jailed worker's own process: it answers to xdist, and keeps a jail alive to do the work."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin import distribution, internals, options
from pytest_jail.plugin.compat import workers
from pytest_jail.plugin.protocol.run import Run
from pytest_jail.plugin.protocol.tenant import Tenant, flush_terminal
from pytest_jail.plugin.record import Recorder
from pytest_jail.plugin.worker import inside
from pytest_jail.plugin.worker.case import Case, Report, Reports
from pytest_jail.plugin.worker.collection import Collection, Test
from pytest_jail.plugin.worker.conversation import Conversation, Sections, Stop, failure_text
from pytest_jail.plugin.worker.outbox import Outbox
from pytest_jail.plugin.worker_host import WorkerHost, find_interactor
from pytest_jail.sandbox.runtime import close_idle
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings
from pytest_jail.text import format_size
from pytest_jail.verdicts import Outcome, Verdict

#: Each kill during collection costs a new collection.
_MOST_KILLED_COLLECTORS = 100
#: The node id for a failure that belongs to no test or file.
_WHOLE_WORKER = "jailed worker"


class Supervisor:
    def __init__(self, config: Any, host: WorkerHost) -> None:
        internals.verify()
        self._config = config
        self._host = host
        self._name = config.workerinput["workerid"]
        self._xdist = find_interactor(config)
        self._outbox = Outbox(self._xdist)
        self._run = Run(config, internals.hook_caller(config))
        self._settings = options.run_settings(config)
        self._recorder = Recorder(config)
        #: What xdist's loop takes for pytest's session.
        self._session = SimpleNamespace(items=[], shouldstop=False, shouldfail=False)
        self._tenant: Tenant | None = None
        #: What the present jail collected, and whether it has yet to run a test.
        self._collection: Collection
        self._is_fresh = True
        self._killed: set[str] = set()
        #: Why there can be no jail any more.
        self._obstacle: str | None = None
        self._stop = Stop(0, None, {})
        self._findings: dict[str, list[str]] = {"discarded": [], "leaked_processes": []}

    def run(self) -> int:
        """Take the place of pytest's session. Returns the exit status."""
        config = self._config
        if config.pluginmanager.has_plugin("cacheprovider"):
            config.cache = pytest.Cache.for_config(config, _ispytest=True)
        workers.start_coverage(config)
        self._xdist.pytest_sessionstart(self._session)
        try:
            with contextlib.suppress(_Stopped):
                self._work()
        except KeyboardInterrupt:
            self._host.busy = False
            self._stop = Stop(pytest.ExitCode.INTERRUPTED.value, None, {})
            if self._tenant:
                self._tenant.wind_up(interrupt=True)
        finally:
            self._host.pytest_sessionfinish()
            self._close_jail()
            close_idle()
        workers.finish_coverage(config)
        status, usage_error, output = self._stop
        config.workeroutput.update(output, exitstatus=status)
        config.workeroutput.update(shouldstop=self._session.shouldstop, shouldfail=self._session.shouldfail)
        distribution.tell_controller(config, usage_error=usage_error, **self._findings)
        self._outbox.send("workerfinished", workeroutput=config.workeroutput)
        config._ensure_unconfigure()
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
        # xdist's own loop keeps the queue, and so every scheduler's commands work.
        real = self._xdist.config
        self._xdist.config = SimpleNamespace(hook=SimpleNamespace(pytest_runtest_protocol=self._test))
        try:
            self._xdist.pytest_runtestloop(self._session)
        finally:
            self._xdist.config = real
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
        folders = [os.path.dirname(config.option.basetemp)]
        if hasattr(config, "cache"):
            folders.append(str(config.cache._cachedir))
        shown = tuple(f"{it}/" for it in spec.writable)
        more = [
            it
            for it in map(os.path.realpath, folders)
            if os.path.isdir(it) and not f"{it}/".startswith(shown)
        ]
        return spec._replace(writable=(*spec.writable, *more), adjustable=True)

    def _open_jail(self, is_first: bool) -> Collection | None:
        """Start sessions until one gets through its collection. None if none can."""
        while self._obstacle is None:
            try:
                self._tenant = tenant = Tenant(self._run, self._spec())
                flush_terminal()
                link = tenant.fork(shared=True)
            except JailError as error:
                self._close_jail()
                self._obstacle = str(error)
                if is_first:
                    self._report_collector(_WHOLE_WORKER, Outcome(Verdict.BROKEN, str(error)), str(error), [])
                return None
            if link:
                self._xdist.config = self._config
                inside.serve(self._config, self._xdist, link, tenant.streams, self._run.withheld)
            collection = Collection(self._run, tenant, self._killed)
            outcome = collection.follow()
            name = collection.collector
            if outcome.verdict.fatal:
                text = failure_text(outcome, "collection")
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
            self._recorder.start_anew(tenant.cell)
            return collection
        return None

    def _close_jail(self) -> None:
        tenant, self._tenant = self._tenant, None
        if tenant:
            with contextlib.closing(tenant), contextlib.suppress(JailError, OSError):
                self._run.view.plugin_files.copy_out(tenant.cell, None)
                self._findings["discarded"] += self._recorder.discarded(tenant.cell)

    def _end_session(self) -> None:
        if (tenant := self._tenant) is None:
            return
        with contextlib.suppress(JailError):  # then the last test's limits stay
            self._set_limits(tenant, self._settings)
        tenant.begin(["end"])
        ending = Conversation(self._run, tenant)
        outcome = ending.follow(last=True)
        self._pass_on(ending)
        self._findings["leaked_processes"] += outcome.leaked_processes
        if outcome.verdict.fatal:
            text = failure_text(outcome, "the end of the session")
            self._report_collector(_WHOLE_WORKER, outcome, text, ending.unreported_output())
        elif ending.stop:
            self._stop = ending.stop
            distribution.tell_controller(self._config, ending=ending.ending)

    def _stop_at(self, stop: Stop, place: str) -> None:
        """The session ended before it was told to, as ``pytest.exit`` makes it."""
        self._stop = stop
        if not stop.usage_error:
            self._session.shouldstop = f"worker {self._name} ended its session during {place}"
        raise _Stopped

    def _pass_on(self, conversation: Conversation) -> None:
        for warning in conversation.warnings:
            self._xdist.pytest_warning_recorded(**warning)

    def _report_collector(self, nodeid: str, outcome: Outcome, text: str, sections: Sections) -> None:
        report = {"$report_type": "CollectReport", "nodeid": nodeid, "outcome": "failed", "longrepr": text}
        record = self._recorder.record(nodeid, outcome, text, None)
        self._outbox.send(
            "collectreport", data=report | {"result": None, "sections": sections, "jail": record}
        )

    # Tests

    def _test(self, item: Test, nextitem: Test | None) -> None:
        nodeid, hook = item.nodeid, self._config.hook
        reports = Reports(
            item, lambda location: self._outbox.post("logstart", nodeid=nodeid, location=location)
        )
        case = None
        try:
            tenant = self._jail_for(item)
        except JailError as error:
            outcome = Outcome(Verdict.BROKEN, str(error))
            carrier: Report | None = reports.refuse(str(error))
        else:
            if hook.pytest_jail_started.get_hookimpls():
                hook.pytest_jail_started(
                    nodeid=nodeid, item=None, limits=tenant.cell.limits, pid=tenant.cell.pid
                )
            self._is_fresh = False
            position = self._collection.position
            tenant.begin(["run", position(item), nextitem and position(nextitem)])
            case = Case(self._run, tenant, reports, self._collection.withheld.get(nodeid.partition("::")[0]))
            outcome = case.follow()
            carrier = case.judge(outcome)
            tenant.streams.end_test()
            if hook.pytest_jail_finished.get_hookimpls():
                hook.pytest_jail_finished(nodeid=nodeid, item=None, outcome=outcome)
        if carrier:
            failure = str(carrier["longrepr"]) if carrier["outcome"] == "failed" else None
            cell, findings = (case.tenant.cell, case.notes.findings()) if case else (None, {})
            findings["route"] = "in its worker's jail"
            carrier["jail"] = self._recorder.record(nodeid, outcome, failure, cell, findings)
        self._log_reports(reports)
        if case:
            self._pass_on(case)
            self._session.shouldstop = case.should_stop or False
            self._session.shouldfail = case.should_fail or False
            if outcome.verdict.fatal:
                self._close_jail()
            elif case.stop:
                self._stop_at(case.stop, nodeid)

    def _jail_for(self, test: Test) -> Tenant:
        """The jail, with this test's limits. Raises JailError."""
        if self._tenant and not self._is_fresh and _exceeds(self._tenant, test.settings.memory):
            self._end_session()
            self._close_jail()
        if self._tenant is None:
            self._open_jail(is_first=False)
        if self._tenant is None:
            first = self._run.refusals.setdefault(str(self._obstacle), test.nodeid)
            raise JailError(self._obstacle if first == test.nodeid else f"no jail could be made: see {first}")
        if self._collection.position(test) is None:
            raise JailError("the worker's new jail did not collect this test")
        try:
            self._set_limits(self._tenant, test.settings)
        except JailError:
            self._close_jail()
            raise
        return self._tenant

    def _set_limits(self, tenant: Tenant, settings: Settings) -> None:
        if settings is tenant.settings or settings == tenant.settings:
            return
        before = tenant.cell.counters()
        tenant.cell.update(settings)
        tenant.settings = settings
        if tenant.cell.counters().oom_kills > before.oom_kills:
            raise JailError(
                f"cannot set the memory limit: the worker already uses {format_size(before.memory_bytes)}"
            )

    def _log_reports(self, reports: Reports) -> None:
        identity = {
            "item_index": self._xdist.item_index,
            "worker_id": self._name,
            "testrun_uid": self._xdist.testrunuid,
        }
        for report in reports.all:
            self._outbox.post("testreport", urgent=report["outcome"] == "failed", data=report | identity)
        if "teardown" in reports.phases:
            self._outbox.post("logfinish", nodeid=reports.test.nodeid, location=reports.location)


def _exceeds(tenant: Tenant, memory: int | None) -> bool:
    """Whether earlier tests have left more in the jail than a lower memory limit would allow."""
    cell = tenant.cell
    return (
        memory is not None
        and memory < (cell.limits.memory_bytes or 0)
        and memory < cell.counters().memory_bytes
    )


class _Stopped(Exception):
    """Leaves xdist's loop without marking the test as complete."""
