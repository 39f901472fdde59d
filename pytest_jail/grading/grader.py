"""Scoring submissions on the list of tests that the reference solution passed."""

import codecs
import os
import re
import tempfile
import time

from pytest_jail.errors import JailError, SettingError
from pytest_jail.grading.assignment import Assignment, sources_of
from pytest_jail.grading.reference import check_repeat, questions_passed
from pytest_jail.grading.running.building import BuildFailed, BuildKilled, build
from pytest_jail.grading.running.chance import SameChances
from pytest_jail.grading.running.own_time import OwnTime
from pytest_jail.grading.running.runner import RunnerError, shorten
from pytest_jail.grading.running.same_process import SameProcess
from pytest_jail.grading.running.solution_run import Exam, SolutionRun
from pytest_jail.grading.running.witness import Shared
from pytest_jail.grading.sheets import Answer, Finding, Question, Sheet
from pytest_jail.remote.arranging import arrange, is_there
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.files.outside import shared_root
from pytest_jail.remote.libraries import server_for
from pytest_jail.remote.loading import untrusted_spec
from pytest_jail.remote.notebooks import is_notebook
from pytest_jail.remote.session import Session
from pytest_jail.remote.submission_files import Files, Unreadable
from pytest_jail.sandbox.runtime import open_jail
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import parse_settings
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

_WITHHELD = "No details are shown, because the submission could have put a hidden test's data in them."
_MISSING = re.compile(r"No such file or directory: '(?:\./)?([^']+)'|No module named '(\w+)'")
_DENIED = re.compile(
    r"Network is unreachable|failure in name resolution|Read-only file system|Operation not permitted"
    r"|Permission denied"
)
_INPUT_AT_IMPORT = "input() was called at import; put such code under `if __name__ == '__main__':`"


class Grader:
    """Runs the reference solution at once. Raises SettingError if a test cannot be used."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        root = _lay_out(assignment)
        settings = parse_settings(assignment.flags, assignment.base)
        private = [*assignment.private, root]
        spec = untrusted_spec(
            Spec(settings, holds_at_limit=True, cgroup=assignment.cgroup), assignment.modules, private
        )
        self._solution = self._built_reference(spec)
        #: A stale copy of what the build makes could make it do nothing.
        self._products = self._solution.keys() - assignment.reference.keys() - assignment.provided.keys()
        programs = frozenset({*sources_of(assignment.reference), *self._products})
        self._exam = Exam(
            assignment, root, spec, programs, Conduct(root), SameChances(assignment.seed()), OwnTime()
        )
        #: For the teacher.
        self.remarks: list[str] = []
        #: The data files that every submission finds beside it, unless it has its own.
        self._data: Files = {}
        self._reference = self._run_reference(None)
        self._exam.conduct.learning = False
        self.questions = questions_passed(self._reference, self.remarks)
        self._needed = self._needed_files()
        self._share_data()

        # Files with only hidden tests form a group of their own, of which shown tests' jails learn nothing.
        shown = self._shown = {it.file for it in self.questions if not it.hidden}
        self._groups = [
            group
            for in_shown_file in (True, False)
            if (group := [it.nodeid for it in self.questions if (it.file in shown) is in_shown_file])
        ]
        self._secrets: dict[Shared, bool] = {}
        again = self._run_reference(self._groups)
        check_repeat(again, self.questions)
        if leaks := [it for q in self.questions if not q.hidden for it in self._leaks(again, q.nodeid)]:
            self.remarks.append(_explain_leak(leaks[0]))

    def _built_reference(self, spec: Spec) -> Files:
        given = self._assignment
        try:
            return (
                build(given.build, given.reference | given.provided, spec) if given.build else given.reference
            )
        except BuildFailed as error:
            raise SettingError(f"the reference solution must build first. {error}") from None

    def _needed_files(self) -> list[str]:
        """Those that the tests or the build name. A solution may be divided otherwise than the reference."""
        given, run = self._assignment, self._reference
        sources = sources_of(given.reference)
        named = {*(f"{it}.py" for it in run.imported), *run.started.intersection(sources)}
        named.update(set(re.findall(r"[\w./+-]+", given.build)).intersection(sources))
        modules = [f"{it}.py" for it in given.modules]
        return sorted(named) or modules or [it for it in sources if not it.endswith((".h", ".hpp"))]

    def _solution_run(self, files: Files) -> SolutionRun:
        kind = SameProcess if self._assignment.same_process else SolutionRun
        return kind(self._exam, self._data | files | self._assignment.provided)

    def _run_reference(self, groups: list[list[str]] | None) -> SolutionRun:
        reference = self._solution_run(self._solution)
        try:
            reference.run(groups)
        except RunnerError as error:
            raise SettingError(f"pytest cannot run the tests: {error}") from None
        return reference

    def _share_data(self) -> None:
        """A file beside the tests is the course's. One that only the reference has may be an answer."""
        given = self._assignment
        for name in sorted(self._exam.conduct.opened & given.reference.keys() - self._exam.programs):
            if given.tests.get(name) == given.reference[name]:
                self._data[name] = given.reference[name]
            else:
                self.remarks.append(
                    f"the reference solution reads {name}, so a submission without that file may fail. "
                    "Unless students hand it in, give it to all with --provide"
                )

    def _leaks(self, solution_run: SolutionRun, step: str) -> list[Shared]:
        """What had handed the solution values for a hidden test when this test or file ended."""
        hidden = [it for it in self.questions if it.hidden]
        if self._assignment.same_process:  # where it can read whatever files it was given
            return [Shared(it.file) for it in hidden if it.file in self._shown]
        files, witness = {it.file for it in self._reference.collected}, solution_run.witness
        tellers = witness.tellers[: witness.told_by.get(step)]
        for teller in set(tellers) - self._secrets.keys():
            self._secrets[teller] = any(
                self._reference.witness.serves(teller, it.nodeid, files) for it in hidden
            )
        return [it for it in tellers if self._secrets[it]]

    def unreadable(self, reason: str) -> Sheet:
        note = f"The submission cannot be read: {printable(reason)}."
        return self._without_points((note,), (note,))

    def _without_points(self, notes: tuple[str, ...], remarks: tuple[str, ...]) -> Sheet:
        answers = tuple(map(Answer, self.questions))
        return Sheet(answers, notes, 0.0, self._assignment.same_process, remarks=remarks)

    def grade(self, handed_in: Files) -> Sheet:
        started, given = time.monotonic(), self._assignment
        try:
            files, guesses = arrange(handed_in, self._needed)
        except Unreadable as error:
            return self.unreadable(str(error))
        notes = [note for name in self._needed if (note := _obstacle(files, name))]
        remarks = (*map(printable, guesses), *notes)
        try:
            if given.build:
                own = {name: it for name, it in files.items() if name not in self._products}
                files = build(given.build, self._data | own | given.provided, self._exam.spec)
                # The reference's files are only one way to divide a program.
                notes, remarks = [], tuple(map(printable, guesses))
            solution_run = self._solution_run(files)
            solution_run.run(self._groups)
            notes += self._failed_cells(solution_run)
        except BuildFailed as error:
            return self._without_points(
                (*notes, str(error)), (*remarks, *[str(error)] * isinstance(error, BuildKilled))
            )
        except (JailError, RunnerError) as error:
            return Sheet(trouble=printable(str(error)) or type(error).__name__)
        for file, finding in solution_run.unusable.items():
            is_secret = self._leaks(solution_run, file) or (
                self._assignment.same_process and file not in self._shown
            )
            told = _WITHHELD if is_secret else finding.feedback()
            told += f"\n{_INPUT_AT_IMPORT}" * ("reading from stdin while output is captured" in told)
            notes.append(f"Some tests could not start, because importing failed:\n{told}")
        answers = tuple(self._answer(question, solution_run) for question in self.questions)
        seconds = round(time.monotonic() - started, 3)
        return Sheet(
            answers, (*dict.fromkeys(notes),), seconds, self._assignment.same_process, remarks=remarks
        )

    def _failed_cells(self, solution_run: SolutionRun) -> list[str]:
        """From a jail that knows nothing of the tests."""
        files = solution_run.files
        names = tuple(it for it in self._assignment.modules if is_notebook(files.get(f"{it}.py")))
        if not names or all(it.outcome == "passed" for it in solution_run.findings.values()):
            return []
        entry = server_for(files, names, self._exam.conduct)
        session = Session(names, files, lambda: Connection(open_jail(self._exam.spec), entry=entry))
        try:
            session.connected().quiet = True
            for name in names:
                session.request("import", name)
            return [shorten(printable(it)) for it in session.request("failed_cells")[:10] if type(it) is str]
        except JailError:
            raise
        except Exception:  # the tests have met the same, and say so
            return []
        finally:
            session.close()

    def _answer(self, question: Question, solution_run: SolutionRun) -> Answer:
        finding = solution_run.findings.get(question.nodeid, Finding())
        at_import = solution_run.outcomes.get(question.file, Outcome(Verdict.OK))
        outcome = solution_run.outcomes.get(question.nodeid, at_import)
        credit = None if outcome.verdict.fatal else finding.credit
        answer = Answer(question, finding.outcome, outcome.verdict.value, outcome.usage, credit=credit)
        if answer.passed:
            return answer
        if question.hidden or question.error_text:
            feedback = "" if question.hidden else question.error_text
        elif self._leaks(solution_run, question.nodeid):
            feedback = Finding(
                place="" if self._assignment.same_process else finding.place, cause=_WITHHELD
            ).feedback()
        else:
            feedback = finding.feedback()
        return answer._replace(feedback=feedback, rulings=self._rulings(question, solution_run, outcome))

    def _rulings(self, question: Question, solution_run: SolutionRun, outcome: Outcome) -> tuple[str, ...]:
        """Why a lost mark may be the doing of the jail, and not of a wrong answer."""
        failed_import = next(
            (it for file, it in solution_run.unusable.items() if question.file.startswith(file)), None
        )
        finding = solution_run.findings.get(question.nodeid) or failed_import
        if finding is None:
            return ("the test did not run: with this submission, its id or a file's tests are different",)
        rulings = [*finding.rulings, *[outcome.message] * (outcome.verdict in (Verdict.PIDS, Verdict.DISK))]
        rulings += [f"the jail refused something: {it}" for it in _DENIED.findall(finding.cause)]
        for file, module in _MISSING.findall(finding.cause):
            name, given = file or f"{module}.py", self._assignment
            is_teachers = name in given.tests or name in given.reference
            if is_teachers and name not in solution_run.files and f"{module}.py" not in self._needed:
                rulings.append(f"it needs {name}, which it lacks and you have; --provide gives it to all")
            elif file.startswith("/") and os.path.exists(file):
                rulings.append(f"it needs {file}, which a jail does not show")
        return (*dict.fromkeys(rulings),)


def _lay_out(assignment: Assignment) -> str:
    """Write the tests to a folder of our own, so that they cannot change while the class is graded."""
    parent = os.path.realpath(tempfile.mkdtemp(prefix="tests-", dir=shared_root()))
    files = {f"{assignment.folder}/{name}": content for name, content in assignment.tests.items()}
    os.mkdir(os.path.join(parent, assignment.folder))
    for name, content in {**files, "pytest.ini": b""}.items():  # which ends pytest's search for settings
        os.makedirs(os.path.dirname(path := os.path.join(parent, name)), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    return os.path.join(parent, assignment.folder)


def _explain_leak(shared: Shared) -> str:
    if not shared.fixture:
        cause = f"{shared.place or 'a hook'} has both shown and hidden tests or serves both"
        fix = "move what is for the hidden tests to a file of their own"
    else:
        name = re.sub(r"^_(unittest|xunit)_(\w+?)_fixture_", r"\2 of ", shared.fixture)
        cause = f"{name} calls the submission for both shown and hidden tests"
        fix = "give the hidden tests a file and fixtures of their own, or set up anew for each test"
    return (
        f"{cause}. A submission could repeat the hidden tests' data in a shown one, so feedback gives only "
        f"the line that failed. Fix: {fix}"
    )


def _obstacle(files: Files, name: str) -> str:
    """Why the file cannot be used, where Python's or a compiler's own message would not say."""
    if not is_there(files, name):
        listed = ", ".join(sorted(files)[:10]) + (", ..." if len(files) > 10 else "")
        packed = any(it.lower().endswith((".gz", ".xz", ".bz2", ".rar", ".7z")) for it in files)
        hint = " Only zip, tar and tar.gz archives are unpacked." * packed
        return f"{name} is missing. The submission has {printable(listed) or 'no files'}.{hint}"
    if files.get(name, b"").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        reader = "Python" if name.endswith(".py") else "a compiler"
        return f"{name} is saved as UTF-16, which {reader} cannot read. Save it as UTF-8."
    return ""
