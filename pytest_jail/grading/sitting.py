"""One solution against the tests: with the tests outside the jail, or with both in it."""

import signal
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_jail.errors import JailError, Killed, SettingError, TimedOut
from pytest_jail.grading.assignment import CONFIGURATION, Assignment, is_test_file
from pytest_jail.grading.fresh_jails import ALLOWANCE, FreshJails
from pytest_jail.grading.runner import Groups, RunnerError, run_tests, shorten
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.files import Files
from pytest_jail.remote.session import FOLDER, Commit, Session
from pytest_jail.sandbox.runtime import open_cell
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import parse_settings
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

_SAME_PROCESS = "pytest_jail.grading.same_process:prepare"
_OUTCOMES = ("passed", "failed", "error", "skipped", "missing")


class Finding(NamedTuple):
    outcome: str = "missing"
    #: The test's line that failed, the exception, and what was printed.
    place: str = ""
    cause: str = ""
    output: str = ""


class Sitting:
    """Runs groups of tests on one solution, and keeps what happened."""

    def __init__(self, assignment: Assignment, root: str, spec: Spec, conduct: Conduct, files: Files) -> None:
        self.assignment, self.root, self.spec, self.conduct, self.files = (
            assignment,
            root,
            spec,
            conduct,
            files,
        )
        self.collected: list[Any] = []
        self.findings: dict[str, Finding] = {}
        self.outcomes: dict[str, Outcome] = {}
        #: Why a test file could not be imported, and whether the solution had been handed nothing by then.
        self.unusable: dict[str, tuple[str, bool]] = {}
        #: The test files that hand the solution values as they are imported.
        self.disclosing: set[str] = set()
        self.imported: set[str] = set()
        #: The seconds that count against the solution's total time.
        self.spent = 0.0
        self._session: Session | None = None
        self._running = ""
        self._group = [""]

    def run(self, groups: Groups | None) -> None:
        """Run these tests, or all. No jail of the first group is told what a later group's files send in.

        Raises JailError or RunnerError for a failure of ours.
        """
        files = [[*dict.fromkeys(it.partition("::")[0] for it in group)] for group in groups or ()]
        files = files or [[self.assignment.target]]
        if self.assignment.same_process:
            for index, group_files in enumerate(files):
                self._group = group_files
                self._run_inside(group_files, groups[index] if groups else None)
            return
        jails = _TimedJails(self, {file for group in files[1:] for file in group})
        self._session = jails.remote
        try:
            run_tests(self.root, [file for group in files for file in group], groups, self._hear, [jails])
        finally:
            self.imported |= jails.remote.imported
            jails.close()
        if jails.broken:
            raise jails.broken

    def check_time(self) -> None:
        if self.spent > self.assignment.total_time:
            raise TimedOut(f"the submission has used up its total time of {self.assignment.total_time:g} s")

    def _hear(self, event: str, *details: Any) -> None:
        """Under --same-process the events come from the jail, and may be anything."""
        assert self._session is not None
        if event == "collected":
            self.collected = details[0]
        elif event == "unusable":
            if self.assignment.same_process:
                self._spoil(str(details[1]))
            else:
                self.unusable[details[0]] = printable(details[1]), not self._session.disclosures
        elif event == "started":
            self._running = str(details[0])
        elif event == "finished" and details[0] == self._running and details[1] in _OUTCOMES:
            self.findings[self._running] = Finding(*(printable(shorten(str(it))) for it in details[1:5]))

    def _spoil(self, cause: str) -> None:
        """The jail is not believed as to which file failed: that decides whether the cause may be shown."""
        self.unusable[self._group[0]] = printable(shorten(cause)), False

    def _run_inside(self, files: Sequence[str], wanted: Sequence[str] | None) -> None:
        tests = self.assignment.tests
        own = {
            name: content
            for name, content in self.files.items()
            if not is_test_file(name) and name not in CONFIGURATION
            if name.rpartition("/")[2] not in CONFIGURATION - {"__init__.py"}
        }
        # A test file that this group does not run may be a hidden one.
        given = {it: tests[it] for it in tests if wanted is None or it in files or not _holds_tests(it)}
        folder = self.assignment.folder
        content = {f"{folder}/{name}": it for name, it in (own | given).items()} | {"pytest.ini": b""}
        while True:
            self._running = ""
            self._one_jail(content, f"{FOLDER}/{folder}", files, wanted)
            if wanted is None or self._running not in wanted:
                return
            # After a kill, the tests that remain get a fresh jail.
            if not (wanted := wanted[wanted.index(self._running) + 1 :]):
                return

    def _one_jail(
        self, content: Files, root: str, files: Sequence[str], wanted: Sequence[str] | None
    ) -> None:
        def connect() -> Connection:
            self.check_time()
            return Connection(open_cell(self.spec), entry=_SAME_PROCESS, allowance=ALLOWANCE)

        def judge() -> Outcome | None:
            if session.connection is not None:
                self.spent += session.connection.take_charge()
            outcome = session.judge()
            if outcome is not None and self._running:
                self.outcomes[self._running] = outcome
            return outcome

        def hear(event: str, *details: Any) -> None:
            if event == "started" and wanted is not None and details[0] not in wanted:
                return
            self._hear(event, *details)
            if event == "finished":  # the limits apply to each test
                if (outcome := judge()) and outcome.verdict.fatal:
                    if outcome.verdict is Verdict.BROKEN:
                        session.failure = JailError(outcome.message)
                    self.findings[self._running] = Finding("failed", cause=outcome.message)
                try:
                    self.check_time()
                except TimedOut as error:
                    session.failure = session.failure or error
                if session.failure:
                    raise session.failure

        session = self._session = Session(self.assignment.modules, content, connect)
        try:
            if complaint := session.request("test", root, [*files], wanted and [*wanted], hear):
                if wanted is None:
                    raise RunnerError(printable(str(complaint)))
                self._spoil(str(complaint))
            self._running = ""
        except JailError:
            raise
        except Exception as error:
            cause = (
                printable(shorten(str(error))) if isinstance(error, Killed | Misbehaved | CannotCross) else ""
            )
            if self._running and self._running not in self.findings:
                judge()
                self.findings[self._running] = Finding("failed", cause=cause)
            else:
                self._spoil(cause or "the tests were cut short")
        finally:
            session.close()


def _holds_tests(path: str) -> bool:
    return is_test_file(path) and not path.endswith("conftest.py")


class _TimedJails(FreshJails):
    def __init__(self, sitting: Sitting, apart: set[str]) -> None:
        given = sitting.assignment
        super().__init__(
            given.modules, sitting.files, sitting.spec, sitting.conduct, share_tmp=given.share_tmp
        )
        self._sitting = sitting
        self.broken: JailError | None = None
        #: The files that are collected last, and what a jail repeats before and after they are.
        self._apart = apart
        self._without: Commit | None = None
        self._with: Commit | None = None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if collector.nodeid in self._apart:
            self._without = self._without or self.remote.committed
            self.keeps_compiled = False

    def pytest_collection_finish(self) -> None:
        if self._without:
            self._with = self.remote.committed
            self.reset(self._without)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._with and nodeid.partition("::")[0] in self._apart:
            self.reset(self._with)
            self._with = None

    def spec_for(self, item: pytest.Item) -> Spec:
        spec = self._sitting.spec
        for mark in reversed([*item.iter_markers("jail")]):
            try:
                settings = parse_settings(mark.kwargs, self._sitting.root)._replace(on_throttle=None)
            except SettingError as error:
                raise pytest.UsageError(f"pytest.mark.jail: {error}") from None
            spec = spec._replace(settings=settings.over(spec.settings))
        return spec

    def connect(self) -> Connection:
        self._sitting.check_time()
        return super().connect()

    def reset(self, to: Commit | None = None) -> None:
        if isinstance(self.remote.failure, JailError):
            self.broken = self.broken or self.remote.failure
        if self.remote.connection is not None:
            self._sitting.spent += self.remote.connection.take_charge()
        super().reset(to)

    def judged(self, node: Any, report: Any, outcome: Outcome) -> None:
        self._sitting.outcomes[node.nodeid] = outcome
        if outcome.verdict is Verdict.BROKEN:
            self.broken = self.broken or JailError(outcome.message)

    @pytest.hookimpl(wrapper=True, specname="pytest_make_collect_report")
    def pytest_note_disclosures(self, collector: pytest.Collector) -> Generator[None, object, object]:
        before = self.remote.disclosures
        report = yield from self._bounded()
        if self.remote.disclosures != before:
            self._sitting.disclosing.add(collector.nodeid.partition("::")[0])
        return report

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_call")
    def pytest_bound_the_test(self) -> Generator[None, object, object]:
        return (yield from self._bounded())

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_setup")
    def pytest_bound_its_fixtures(self) -> Generator[None, object, object]:
        return (yield from self._bounded())

    def _bounded(self) -> Generator[None, object, object]:
        """A value can keep the test itself busy: ``while steps(n) > 0`` needs no more calls to go on."""
        seconds = None if self._sitting.conduct.learning else self.spec.settings.timeout
        if seconds is None or threading.current_thread() is not threading.main_thread():
            return (yield)

        def expire(number: int, frame: object) -> NoReturn:
            self._sitting.spent += time.process_time() - started
            self.remote.failure = TimedOut(f"timed out: the test ran for {seconds:g} s on what it was given")
            raise self.remote.failure

        started = time.process_time()
        previous = signal.signal(signal.SIGVTALRM, expire)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        # A loop in C runs no handler. SIGPROF then ends the worker, and xdist starts another.
        signal.setitimer(signal.ITIMER_PROF, 2 * seconds + 5)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGVTALRM, previous)
