"""The pytest hooks that give each test a fresh jail for the untrusted modules, and make its verdict stick."""

import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import pytest

from pytest_jail import internals, judging
from pytest_jail.errors import JailError, Killed, Throttled
from pytest_jail.grading.running.submission import Submission
from pytest_jail.internals.fixtures import move_base_temp
from pytest_jail.remote.callers import UNPATCHED, names_used
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import CannotCross, Misbehaved, traceback_in_jail
from pytest_jail.remote.files.outside import SharedFiles
from pytest_jail.remote.in_step.figures import follow_figures
from pytest_jail.remote.in_step.seeds import Seeds
from pytest_jail.remote.libraries import server_for
from pytest_jail.remote.programs.outside import Programs
from pytest_jail.remote.proxies.modules import Importer
from pytest_jail.remote.proxies.objects import is_remote
from pytest_jail.remote.proxies.undefined import refuse_undefined
from pytest_jail.remote.session import Session
from pytest_jail.sandbox.runtime import describe_host, open_jail
from pytest_jail.sandbox.spec import Spec
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: A test that collects an endless generator would otherwise fill the runner's memory.
ALLOWANCE = 512 << 20
type _Wrapper[T] = Generator[None, T, T]


class FreshJails:
    def __init__(
        self,
        names: Iterable[str],
        files: Mapping[str, bytes],
        spec: Spec,
        conduct: Conduct | None = None,
        *,
        directory: str,
        programs: Collection[str],
    ) -> None:
        """The tests would run in ``directory``. A command that names one of ``programs`` runs in the jail."""
        internals.verify()
        self._files = SharedFiles(directory, is_graded=conduct is not None)
        self.remote = Session(
            tuple(names), files, self.connect, for_tests=True, conduct=conduct, shared_files=self._files
        )
        #: The tests' working directory.
        self.work = self._files.work.path
        self.programs = Programs(self.remote, programs)
        follow_figures(self.remote)
        self._seeds = Seeds(self.remote)
        self.remote.add_synchronizer(self._seeds)
        self._entry = server_for(files, self.remote.names, conduct)
        self.spec = spec
        self._importer = Importer(self.remote)
        self._importer.install()
        #: The running test, and the wide fixtures that are being set up or torn down.
        self.item: pytest.Item | None = None
        self.fixtures: list[pytest.FixtureDef[Any]] = []
        #: Why the current phase must fail, and the verdict that its report will carry.
        self._problem: Exception | None = None
        self._outcome: Outcome | None = None
        self._phase_ended = False
        #: This test has failed for its jail, which stays dead until the test ends.
        self._blamed = False
        self._has_verdict = False

    @pytest.fixture(scope="session")
    def submission(self) -> Submission:
        """The running test's jail. ``submission.run([...])`` runs a command in the submission's folder."""
        return Submission(self.programs)

    def spec_for(self, item: pytest.Item) -> Spec:
        return self.spec

    def connect(self) -> Connection:
        return Connection(open_jail(self.spec), entry=self._entry, allowance=ALLOWANCE)

    def judged(self, node: Any, report: Any, outcome: Outcome) -> None:
        """Called with the report that carries a verdict: a test's, or a collector's for an import."""

    def reset(self) -> None:
        self.remote.reset()

    def close(self) -> None:
        self._importer.remove()
        self.reset()
        self.remote.close()
        self._files.close()

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Around the first conftest files, where pytest would let a SystemExit end the run."""
        self.remote.may_exit = True
        try:
            with self._files.work.entered() if self.remote.conduct else nullcontext():
                yield
        except SystemExit as error:
            if not traceback_in_jail(error):
                raise
            raise pytest.UsageError(_explain_exit(error)) from None
        finally:
            self.remote.may_exit = False

    def _note_place(self) -> None:
        self.remote.is_in_wide_fixture = bool(self.fixtures)
        if self.remote.conduct is not None:
            self.remote.conduct.test = self.item.nodeid if self.item and not self.fixtures else ""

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
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        is_elsewhere = session.config.option.basetemp or "PYTEST_DEBUG_TEMPROOT" in os.environ
        if is_elsewhere and describe_host(self.spec).isolation != "namespaces":
            move_base_temp(session.config, f"{self._files.root}/pytest")
        self._importer.stay_first()
        self.remote.commit()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> list[pytest.Item] | None:
        return [] if is_remote(obj) else None  # the module does not get to add tests

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> _Wrapper[pytest.CollectReport]:
        self.remote.may_exit = True
        try:
            with self._files.work.entered():
                report = yield
        except SystemExit as error:
            if not traceback_in_jail(error):
                raise
            report = pytest.CollectReport(collector.nodeid, "failed", _explain_exit(error), [])
        finally:
            self.remote.may_exit = False
        if report.passed:
            self.remote.keep_compiled()
        refusals = self.remote.refusals.take()
        failure = self.remote.failure or (CannotCross(refusals[0]) if refusals and report.passed else None)
        self._add_rulings(report, refusals if failure is None else [str(failure)])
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
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> _Wrapper[object]:
        if request.scope == "function":
            return (yield)
        sent = self.remote.sent
        # Finalizers run last to first, so these two enclose the fixture's own.
        request.addfinalizer(self._after_wide_teardown)
        self._enter(fixturedef)
        try:
            value = yield
            if isinstance(value, pytest.TempPathFactory) and not value.getbasetemp().is_relative_to(
                self._files.root
            ):
                self._files.roots.add(str(value.getbasetemp()))
            return value
        finally:
            self._leave()
            if self.remote.sent != sent:
                self.remote.commit()
            request.addfinalizer(lambda: self._before_wide_teardown(fixturedef))

    def _enter(self, fixture: pytest.FixtureDef[Any]) -> None:
        self.fixtures.append(fixture)
        self._note_place()

    def _leave(self) -> None:
        self.fixtures.pop()
        self._note_place()

    def _before_wide_teardown(self, fixture: pytest.FixtureDef[Any]) -> None:
        self._enter(fixture)
        if self.remote.changed:  # what the last test did must not outlast it
            self._judge()
            self.reset()

    def _after_wide_teardown(self) -> None:
        self._leave()
        self.remote.commit()

    def _phase(self, *, judges_a_pass: bool) -> _Wrapper[None]:
        error, remote = None, self.remote
        remote.refusals.clear()
        remote.in_test = remote.may_exit = True
        try:
            with self._files.work.entered():
                yield
        except KeyboardInterrupt, pytest.exit.Exception:
            raise
        except BaseException as raised:
            error = raised
        finally:
            remote.in_test = remote.may_exit = False
        if judges_a_pass or error is not None or remote.failure is not None:
            self._judge()
        if remote.refusals and not (self._blamed or _expects_refusals(self.item)):
            self._problem = self._problem or CannotCross(remote.refusals[0])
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
        self.item, self._blamed, self._has_verdict = item, False, False
        self._note_place()
        self.remote.rulings.clear()
        self.remote.guard.forget_files()
        # Drop the previous test's seed, from which this test's jail could work out hidden inputs.
        self._seeds.pending.clear()
        if (spec := self.spec_for(item)) != self.spec:
            self.reset()
            self.spec = spec
        return (yield from self._phase(judges_a_pass=False))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> _Wrapper[None]:
        return (yield from self._phase(judges_a_pass=True))

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_call")
    def pytest_check_what_the_test_names(self, item: Any) -> None:
        if self.remote.has_undefined:
            refuse_undefined(getattr(item, "function", None), getattr(item, "funcargs", {}))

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
            self._fail(report, call, problem, outcome, item.config.getoption("tbstyle", "auto"))
        self._add_rulings(report, [] if problem is None else [str(problem)])
        if outcome is not None:
            self._has_verdict = True
            self.judged(item, report, outcome)
        if report.when == "teardown":
            self.item = None
            self._note_place()
            self.reset()
        return report

    def _fail(self, report: Any, call: Any, problem: Exception, outcome: Outcome | None, style: str) -> None:
        """An xfail mark may expect a kill. Nothing else turns one of these into a pass or a skip."""
        if report.failed and call.excinfo and isinstance(call.excinfo.value, Misbehaved | CannotCross):
            return  # its traceback shows the call
        expected = getattr(report, "wasxfail", None) if report.skipped else None
        report.outcome, report.jail_problem = "passed", True
        if outcome is not None and outcome.verdict.error and isinstance(problem, outcome.verdict.error):
            phases, when = {report.when: report}, report.when
            judging.apply_verdict(
                outcome, phases, when, fails_if_throttled=True, expects=lambda _: expected, style=style
            )
        else:
            judging.fail(report, problem, _explain(problem, report.when))

    def _add_rulings(self, report: Any, problems: list[str]) -> None:
        """Say where our rules, and not a wrong answer, may have failed it."""
        if report.failed:
            rulings = [printable(it) for it in self.remote.rulings.take()]
            report.jail_rulings = [*dict.fromkeys([*problems, *rulings])]
            if rulings and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("jail", "\n".join(rulings))


def _expects_refusals(item: pytest.Item | None) -> bool:
    """A test that names CannotCross means to catch it. Any other might pass because of it."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    return code is not None and "CannotCross" in names_used(code)


def _explain_exit(error: SystemExit) -> str:
    code = printable(repr(error.code)[:200])
    return f"the untrusted module raised SystemExit({code}) as it was imported\n{traceback_in_jail(error)}"


def _explain(problem: Exception, when: str | None) -> str:
    return f"{problem}, during {when}\n{traceback_in_jail(problem)}".rstrip()
