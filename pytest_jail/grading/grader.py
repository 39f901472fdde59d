"""Scoring submissions on the list of tests that the reference solution passed."""

import codecs
import os
import tempfile
import time

from pytest_jail.errors import JailError, SettingError
from pytest_jail.grading.assignment import Assignment
from pytest_jail.grading.results import Answer, Question, Sheet
from pytest_jail.grading.runner import RunnerError
from pytest_jail.grading.sitting import Finding, Sitting
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.files import Files, Unreadable, arrange, has_module
from pytest_jail.remote.loading import untrusted_spec
from pytest_jail.sandbox.runtime import scratch_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import parse_settings
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

_WITHHELD = "No details are shown, because the submission could have put a hidden test's data in them."


class Grader:
    """Runs the reference solution at once. Raises SettingError if it does not pass."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._root = _lay_out(assignment)
        settings = parse_settings(assignment.flags, assignment.base)
        private = [*assignment.private, self._root]
        self._spec = untrusted_spec(Spec(settings, cgroup=assignment.cgroup), assignment.modules, private)
        self._conduct = Conduct(self._root)
        #: For the teacher.
        self.remarks: list[str] = []
        reference = self._sitting(assignment.reference)
        try:
            reference.run(None)
        except RunnerError as error:
            raise SettingError(f"pytest cannot run the tests: {error}") from None
        self._conduct.learning = False
        self.questions = self._passed_by(reference)
        self._needed = sorted(reference.imported)

        # Files with only hidden tests form a group of their own, of which shown tests' jails learn nothing.
        shown = self._shown = {it.file for it in self.questions if not it.hidden}
        mixed = shown & {it.file for it in self.questions if it.hidden}
        self._groups = [
            group
            for in_shown_file in (True, False)
            if (group := [it.nodeid for it in self.questions if (it.file in shown) is in_shown_file])
        ]
        leaky = sorted(mixed if assignment.same_process else mixed & reference.disclosing)
        self._discreet = bool(leaky)
        if leaky:
            self.remarks.append(
                f"{leaky[0]} has both shown and hidden tests, and a submission could learn the hidden "
                "ones' data from it, so feedback gives only the line that failed; move them to their own file"
            )

    def _sitting(self, files: Files) -> Sitting:
        files = files | self._assignment.provided
        return Sitting(self._assignment, self._root, self._spec, self._conduct, files)

    def _passed_by(self, reference: Sitting) -> list[Question]:
        faults = [f"{file or 'the tests'}:\n{cause}" for file, (cause, _) in reference.unusable.items()]
        questions, skipped = [], 0
        for question in (Question(*it) for it in reference.collected):
            finding = reference.findings.get(question.nodeid, Finding())
            if finding.outcome == "passed":
                questions.append(question)
            elif finding.outcome == "skipped":
                skipped += 1
            else:
                faults.append(f"{question.nodeid} {finding.outcome}:\n{_feedback(finding)}")
        if faults:
            more = f"\n\n... and {len(faults) - 3} more" if len(faults) > 3 else ""
            for name in self._assignment.tests:
                if f"No module named {name.removesuffix('.py')!r}" in faults[0]:
                    more += f"\n\nA jail sees nothing of the tests' folder. To give it {name}, use --provide."
            if "FileNotFoundError" in faults[0] and not self._assignment.share_tmp:
                more += (
                    "\n\nTo give it a data file, use --provide. For the tests' temporary files, --share-tmp."
                )
            raise SettingError("the reference solution must pass first\n\n" + "\n\n".join(faults[:3]) + more)
        if not questions:
            raise SettingError(
                "every test is skipped on the reference solution"
                if skipped
                else "no tests were found; pytest looks in files named test_*.py or *_test.py"
            )
        if not reference.imported and not self._assignment.same_process:
            names = ", ".join(self._assignment.modules)
            raise SettingError(f"the tests import none of the reference solution's modules ({names})")
        if skipped:
            self.remarks.append(
                f"tests left out because the reference solution skips or xfails them: {skipped}"
            )
        return questions

    def unreadable(self, reason: str) -> Sheet:
        note = f"The submission cannot be read: {printable(reason)}."
        return Sheet(tuple(map(Answer, self.questions)), (note,), 0.0, self._assignment.same_process)

    def grade(self, handed_in: Files, *, script: bool = False) -> Sheet:
        started = time.monotonic()
        needed = self._needed or self._assignment.modules
        try:
            files = arrange(handed_in, needed, script=script)
        except Unreadable as error:
            return self.unreadable(str(error))
        sitting = self._sitting(files)
        notes = [note for name in needed if (note := _obstacle(files, name))]
        try:
            sitting.run(self._groups)
        except (JailError, RunnerError) as error:
            return Sheet(trouble=printable(str(error)) or type(error).__name__)
        for file, (cause, unaware) in sitting.unusable.items():
            told = cause if unaware or (file in self._shown and not self._discreet) else _WITHHELD
            notes.append(f"Some tests could not start, because importing failed:\n{told}")
        answers = tuple(self._answer(question, sitting) for question in self.questions)
        seconds = round(time.monotonic() - started, 3)
        return Sheet(answers, tuple(dict.fromkeys(notes)), seconds, self._assignment.same_process)

    def _answer(self, question: Question, sitting: Sitting) -> Answer:
        finding = sitting.findings.get(question.nodeid, Finding())
        at_import = sitting.outcomes.get(question.file, Outcome(Verdict.OK))
        outcome = sitting.outcomes.get(question.nodeid, at_import)
        feedback = ""
        if finding.outcome != "passed" and not question.hidden:
            if self._discreet:
                place = "" if self._assignment.same_process else finding.place
                finding = Finding(finding.outcome, place, _WITHHELD)
            feedback = _feedback(finding)
        return Answer(question, finding.outcome, outcome.verdict.value, outcome.usage, feedback)


def _lay_out(assignment: Assignment) -> str:
    """Write the tests to a folder of our own, so that they cannot change while the class is graded."""
    parent = os.path.realpath(tempfile.mkdtemp(prefix="tests-", dir=scratch_directory()))
    files = {f"{assignment.folder}/{name}": content for name, content in assignment.tests.items()}
    os.mkdir(os.path.join(parent, assignment.folder))
    for name, content in {**files, "pytest.ini": b""}.items():  # which ends pytest's search for settings
        os.makedirs(os.path.dirname(path := os.path.join(parent, name)), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    return os.path.join(parent, assignment.folder)


def _feedback(finding: Finding) -> str:
    output = f"It printed:\n{finding.output.rstrip()}" if finding.output.strip() else ""
    return "\n".join(part for part in (finding.place, finding.cause, output) if part)


def _obstacle(files: Files, name: str) -> str:
    """Why the module cannot be imported, where Python's own message would not say."""
    if not has_module(files, name):
        listed = ", ".join(sorted(files)[:10]) + (", ..." if len(files) > 10 else "")
        packed = any(it.lower().endswith((".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")) for it in files)
        hint = " Only a zip is unpacked, and no archive inside it." * packed
        return f"{name}.py is missing. The submission has {printable(listed) or 'no files'}.{hint}"
    if files.get(f"{name}.py", b"").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{name}.py is saved as UTF-16, which Python cannot read. Save it as UTF-8."
    return ""
