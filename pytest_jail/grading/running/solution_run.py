"""One solution against the tests, which stay outside its jails."""

import os
from collections.abc import Generator
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_jail.errors import JailError, SettingError, TimedOut
from pytest_jail.grading.assignment import Assignment
from pytest_jail.grading.running.chance import SameChances
from pytest_jail.grading.running.fresh_jails import FreshJails
from pytest_jail.grading.running.own_time import OwnTime
from pytest_jail.grading.running.runner import Groups, run_tests, shorten
from pytest_jail.grading.running.witness import Witness
from pytest_jail.grading.sheets import Finding, Question
from pytest_jail.remote.arranging import is_source
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.in_step import patches
from pytest_jail.remote.submission_files import Files
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import parse_settings
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

_OUTCOMES = ("passed", "failed", "error", "skipped", "missing")


class Exam(NamedTuple):
    """What all solutions share. The last three learn from the reference's run."""

    assignment: Assignment
    #: The folder with the copy of the tests.
    root: str
    spec: Spec
    #: The reference's source files, and what its build makes.
    programs: frozenset[str]
    conduct: Conduct
    chances: SameChances
    own_time: OwnTime


class SolutionRun:
    """Runs groups of tests on one solution, and keeps what happened."""

    def __init__(self, exam: Exam, files: Files) -> None:
        self.exam, self.files = exam, files
        self.collected: list[Question] = []
        self.findings: dict[str, Finding] = {}
        self.outcomes: dict[str, Outcome] = {}
        #: Why a test file could not be imported.
        self.unusable: dict[str, Finding] = {}
        self.imported: set[str] = set()
        #: The files that the tests' commands have named.
        self.started: set[str] = set()
        self.witness = Witness(exam.root, notes_uses=exam.conduct.learning)
        #: The seconds that count against the solution's total time, and those of repeated calls.
        self.spent = self.repeated = 0.0
        self._running = ""

    def run(self, groups: Groups | None) -> None:
        """Run these tests, or all. Raises JailError or RunnerError for a failure of ours."""
        exam, jails = self.exam, _TimedJails(self)
        homes = exam.root, os.path.dirname(exam.root)
        jails.remote.observer, self.witness.jails = self.witness, jails
        jails.remote.guard.homes = (*homes, jails.work)
        plugins = [jails, self.witness, exam.chances]
        try:
            with jails.remote.source.linked_into(filter(is_source, exam.programs), *homes):
                run_tests(
                    exam.root, exam.assignment.target, groups, self._hear, plugins, exam.assignment.left_out
                )
        finally:
            self.imported |= jails.remote.imported
            self.started |= jails.programs.commands.named
            jails.close()
            patches.undo()
        if jails.broken:
            raise jails.broken

    def check_time(self) -> None:
        limit = self.exam.assignment.total_time
        if self.spent > limit:
            raise TimedOut(f"the submission has used up its total time of {limit:g} s")
        if self.repeated > limit:
            raise TimedOut(f"importing the submission anew for each test has taken over {limit:g} s in all")

    def _hear(self, event: str, *details: Any) -> None:
        """Under --same-process the events come from the jail, and may be anything."""
        if event == "collected":
            self.collected = [*map(Question.of, details[0])]
        elif event == "unusable":
            self.unusable[details[0]] = Finding(cause=printable(details[1]), rulings=details[2])
        elif event == "started":
            self._running = str(details[0])
        elif event == "finished" and details[0] == self._running and details[1][0] in _OUTCOMES:
            *texts, credit, rulings = details[1]
            outcome, place, cause, output = (printable(shorten(str(it))) for it in texts)
            credit = credit if type(credit) is float and abs(credit) < 1e9 else None
            rulings = tuple(printable(shorten(str(it))) for it in rulings[:10])
            self.findings[self._running] = Finding(outcome, place, cause, output, credit, rulings)


class _TimedJails(FreshJails):
    def __init__(self, solution_run: SolutionRun) -> None:
        exam = self._exam = solution_run.exam
        given = exam.assignment
        super().__init__(
            given.modules,
            solution_run.files,
            exam.spec,
            exam.conduct,
            directory=exam.root,
            programs=exam.programs,
        )
        self._solution_run = solution_run
        self.broken: JailError | None = None

    def spec_for(self, item: pytest.Item) -> Spec:
        spec, asked = self._exam.spec, [mark.kwargs for mark in item.iter_markers("jail")]
        if mark := item.get_closest_marker("timeout"):  # pytest-timeout's
            seconds = mark.args[0] if mark.args else mark.kwargs.get("timeout")
            asked += [{"timeout": seconds}] if seconds else []
        for keywords in reversed(asked):
            try:
                settings = parse_settings(keywords, self._exam.root)._replace(on_throttle=None)
            except SettingError as error:
                raise pytest.UsageError(f"pytest.mark.jail: {error}") from None
            spec = spec._replace(settings=settings.over(spec.settings))
        return spec

    def connect(self) -> Connection:
        self._solution_run.check_time()
        return super().connect()

    def reset(self) -> None:
        if isinstance(self.remote.failure, JailError):
            self.broken = self.broken or self.remote.failure
        if (connection := self.remote.connection) is not None:
            self._solution_run.spent += connection.take_charge()
            self._solution_run.repeated += connection.repeated_seconds
        super().reset()

    def judged(self, node: Any, report: Any, outcome: Outcome) -> None:
        self._solution_run.outcomes[node.nodeid] = outcome
        if outcome.verdict is Verdict.BROKEN:
            self.broken = self.broken or JailError(outcome.message)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
        with self.importing():
            return (yield from self._bounded("conftest"))

    @pytest.hookimpl(wrapper=True, specname="pytest_make_collect_report")
    def pytest_bound_the_import(self, collector: pytest.Collector) -> Generator[None, object, object]:
        return (yield from self._bounded(collector.nodeid))

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_call")
    def pytest_bound_the_test(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._bounded(item.nodeid))

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_setup")
    def pytest_bound_its_fixtures(self) -> Generator[None, object, object]:
        # Any test may be the one to set a wide fixture up, so they share one measure.
        return (yield from self._bounded("setup"))

    def _bounded(self, step: str) -> Generator[None, object, object]:
        timeout = self.spec.settings.timeout

        def expire(seconds: float) -> NoReturn:
            self._solution_run.spent += seconds
            self.remote.failure = TimedOut(f"timed out: the test ran for {timeout:g} s on what it was given")
            raise self.remote.failure

        own_time = self._exam.own_time
        return (
            own_time.measured(step)
            if self._exam.conduct.learning
            else own_time.bounded(step, timeout, expire)
        )
