"""The pytest hooks that give each test a fresh jail for the untrusted modules, and make its verdict stick."""

import os
import tempfile
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import pytest

from pytest_jail.errors import JailError, Killed, Throttled
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import Misbehaved, traceback_in_jail
from pytest_jail.remote.importer import Importer
from pytest_jail.remote.proxies import is_remote
from pytest_jail.remote.seeds import Seeds
from pytest_jail.remote.session import Commit, Escort, Session
from pytest_jail.remote.temporary import TemporaryFiles
from pytest_jail.sandbox.cleanup import remove_directory
from pytest_jail.sandbox.runtime import open_cell, scratch_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

__tracebackhide__ = True
#: A test that collects an endless generator would otherwise fill the runner's memory.
ALLOWANCE = 512 << 20
_T = TypeVar("_T")
_Wrapper = Generator[None, _T, _T]


class FreshJails:
    def __init__(
        self,
        names: Iterable[str],
        files: Mapping[str, bytes],
        spec: Spec,
        conduct: Conduct | None = None,
        *,
        share_tmp: bool,
    ) -> None:
        self._undo = ExitStack()
        self._seeds = self._undo.enter_context(closing(Seeds()))
        self._temporary = TemporaryFiles(self._move_tempfile()) if share_tmp else None
        escorts: list[Escort] = [self._seeds, self._temporary] if self._temporary else [self._seeds]
        self.remote = Session(
            tuple(names), files, self.connect, replays=True, conduct=conduct, escorts=escorts
        )
        self.spec = spec
        self._importer = Importer(self.remote)
        self._importer.install()
        #: False once collection reaches files of which some tests' jails must learn nothing.
        self.keeps_compiled = True
        self._nodeid = ""
        #: Why the current phase must fail, and the verdict that its report will carry.
        self._problem: Exception | None = None
        self._outcome: Outcome | None = None
        self._phase_ended = False
        #: This test has failed for its jail, which stays dead until the test ends.
        self._blamed = False
        self._has_verdict = False

    def _move_tempfile(self) -> str:
        """The machine's own temporary directory holds much that is not the tests'."""
        folder = os.path.realpath(tempfile.mkdtemp(prefix="tmp-", dir=scratch_directory()))
        self._undo.callback(remove_directory, folder)
        self._undo.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = folder
        return folder

    def spec_for(self, item: pytest.Item) -> Spec:
        return self.spec

    def connect(self) -> Connection:
        return Connection(open_cell(self.spec), allowance=ALLOWANCE)

    def judged(self, node: Any, report: Any, outcome: Outcome) -> None:
        """Called with the report that carries a verdict: a test's, or a collector's for an import."""

    def reset(self, to: Commit | None = None) -> None:
        self.remote.reset(to)

    def close(self) -> None:
        self._importer.remove()
        self.reset()
        self.remote.close()
        self._undo.close()

    def _shared(self, shared: bool) -> None:
        if self.remote.conduct is not None:
            self.remote.conduct.test = "" if shared else self._nodeid

    def _judge(self) -> None:
        outcome, problem = self.remote.judge(), self.remote.failure
        if outcome is not None and outcome.verdict.fatal and outcome.verdict.error:
            problem = problem or outcome.verdict.error(outcome.message)
        elif outcome and outcome.verdict is Verdict.THROTTLED and self.spec.settings.on_throttle == "fail":
            problem = problem or Throttled(outcome.message)
        if problem is not None and not (outcome and outcome.verdict.fatal):  # it did not come from a watch
            kinds = [it for it in Verdict if it.error and isinstance(problem, it.error)]
            for verdict in kinds:
                outcome = (outcome or Outcome(verdict))._replace(verdict=verdict, message=str(problem))
        if not self._blamed:
            self._problem = self._problem or problem
            if outcome is not None and (problem is not None or not (self._has_verdict or self._outcome)):
                self._outcome = outcome

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._importer.stay_first()
        self.remote.commit()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> list[pytest.Item] | None:
        return [] if is_remote(obj) else None  # the module does not get to add tests

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> _Wrapper[pytest.CollectReport]:
        report = yield
        if report.passed and self.keeps_compiled:
            self.remote.keep_compiled()
        failure = self.remote.failure
        if failure is not None:
            report.outcome, report.result = "failed", []
            report.longrepr = _explain(failure, "collection")
            if (outcome := self.remote.judge()) and outcome.verdict.fatal:
                self.judged(collector, report, outcome)
        if report.passed:
            self.remote.commit()
        elif self.remote.changed:
            self.reset()
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> _Wrapper[object]:
        if request.scope == "function":
            return (yield)
        sent = self.remote.sent
        # Finalizers run last to first, so these two enclose the fixture's own.
        request.addfinalizer(self._after_wide_teardown)
        self._shared(True)
        try:
            value = yield
            if self._temporary and isinstance(value, pytest.TempPathFactory):
                self._temporary.roots.add(str(value.getbasetemp()))
            return value
        finally:
            self._shared(False)
            if self.remote.sent != sent:
                self.remote.commit()
            request.addfinalizer(self._before_wide_teardown)

    def _before_wide_teardown(self) -> None:
        if self.remote.changed:  # what the last test did must not outlast it
            self._judge()
            self.reset()
        self._shared(True)

    def _after_wide_teardown(self) -> None:
        self._shared(False)
        self.remote.commit()

    def _phase(self, *, judges_a_pass: bool) -> _Wrapper[None]:
        error = None
        try:
            yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as raised:
            error = raised
        if judges_a_pass or error is not None or self.remote.failure is not None:
            self._judge()
        self._phase_ended = True
        if self._blamed and isinstance(error, Killed | Misbehaved | JailError):
            return  # a fixture's teardown met the dead jail
        try:
            if self._problem is not None and type(error) is not type(self._problem):
                raise self._problem
            if error is not None:
                raise error
        finally:
            del error

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper[None]:
        self._nodeid, self._blamed, self._has_verdict = item.nodeid, False, False
        self._shared(False)
        self._seeds.forget()
        if (spec := self.spec_for(item)) != self.spec:
            self.reset()
            self.spec = spec
        return (yield from self._phase(judges_a_pass=False))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> _Wrapper[None]:
        return (yield from self._phase(judges_a_pass=True))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> _Wrapper[None]:
        return (yield from self._phase(judges_a_pass=True))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> _Wrapper[pytest.TestReport]:
        report = yield
        report.sections = [(title, printable(text)) for title, text in report.sections]
        if report.failed and (text := str(report.longrepr)) != printable(text):
            report.longrepr = printable(text)
        if not self._phase_ended:  # a subtest's report
            return report
        problem, outcome = self._problem, self._outcome
        self._problem, self._outcome, self._phase_ended = None, None, False
        if problem is not None:
            self._blamed = True
            # An xfail may expect a kill. Nothing else turns one of these into a pass or a skip.
            if not (isinstance(problem, Killed) and hasattr(report, "wasxfail") and report.skipped):
                raised = call.excinfo is not None and isinstance(call.excinfo.value, Misbehaved)
                if not (report.failed and raised):
                    report.longrepr = _explain(problem, report.when)
                    report.jail_problem = True  # type: ignore[attr-defined]
                report.outcome = "failed"
                vars(report).pop("wasxfail", None)
        if outcome is not None:
            self._has_verdict = True
            self.judged(item, report, outcome)
        if report.when == "teardown":
            self._nodeid = ""
            self.reset()
        return report


def _explain(problem: Exception, when: str | None) -> str:
    return f"{problem}, during {when}\n{traceback_in_jail(problem)}".rstrip()
