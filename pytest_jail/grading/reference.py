"""Judging the tests by their run on the reference solution. Those that give no true mark are refused."""

import shlex

from pytest_jail.errors import SettingError
from pytest_jail.grading.running.reach import Reach
from pytest_jail.grading.running.runner import is_named
from pytest_jail.grading.running.solution_run import SolutionRun
from pytest_jail.grading.sheets import Finding, Question

_MOST_EXPLAINED, _MOST_NAMED = 10, 200
_UNREACHED = (
    "it never uses the submission, so an empty one would earn its points. Fix: have it call the module, or "
    "mark it @pytest.mark.grade(free=True)"
)
_CHECKS_IMPORTS = (
    "it looks in sys.modules, and the submission's imports happen in its jail. Fix: forbid the import with "
    'mock.patch.dict(sys.modules, {"NAME": None}), or look in inspect.getsource(module)'
)
_OTHER_ID = (
    "its id changes from run to run, as with a parameter taken from the clock. Fix: give "
    "pytest.mark.parametrize fixed `ids`"
)
_UNSTEADY = (
    "it passes only sometimes, or only after another file's import or a hidden test. Fix: make it stand alone"
)


def questions_passed(reference: SolutionRun, remarks: list[str]) -> list[Question]:
    """The tests on which everyone is scored. Raises SettingError if any is refused."""
    assignment = reference.exam.assignment
    named = [it.nodeid for it in reference.collected] + [*reference.unusable]
    for name in assignment.left_out:
        if not any(is_named(it, name) for it in named):
            raise SettingError(f"--leave-out {name}: there is no such test; ids look like {named[:1]}")
    faults = {file: _with_hint(reference, it.feedback()) for file, it in reference.unusable.items()}
    reach = (
        None if assignment.same_process else Reach(reference.exam.root, assignment.tests, reference.witness)
    )
    questions, skipped = [], 0
    for question in reference.collected:
        finding = reference.findings.get(nodeid := question.nodeid, Finding())
        if any(is_named(nodeid, name) for name in assignment.left_out):
            continue
        if finding.outcome == "skipped":
            skipped += 1
        elif finding.outcome != "passed":
            lead = f"the reference solution must pass first (outcome: {finding.outcome})"
            lead = "it cannot be run faithfully" if "CannotCross" in finding.cause else lead
            faults[nodeid] = _with_hint(reference, f"{lead}\n{finding.feedback()}")
        elif reach and question.points and not question.free and not reach.is_reached_by(nodeid):
            faults[nodeid] = _UNREACHED
        elif reach and reach.checks_imports(nodeid):
            faults[nodeid] = _CHECKS_IMPORTS
        else:
            questions.append(question)
            if finding.credit is not None and finding.credit < question.points:
                remarks.append(
                    f"the reference earns only {finding.credit:g} of {question.points:g} on {nodeid}"
                )
    if questions and not (reference.imported or reference.witness.users or assignment.same_process):
        raise SettingError(
            f"the tests import none of the reference's modules ({', '.join(assignment.modules)})"
        )
    _refuse({it: why for it, why in faults.items() if not any(is_named(it, n) for n in assignment.left_out)})
    if not questions:
        raise SettingError(
            "every test is skipped on the reference solution"
            if skipped
            else "every test is left out"
            if reference.collected
            else "no tests were found; pytest looks in files named test_*.py or *_test.py"
        )
    if skipped:
        remarks.append(f"tests left out because the reference solution skips or xfails them: {skipped}")
    return questions


def check_repeat(again: SolutionRun, questions: list[Question]) -> None:
    """The reference, graded as a submission is, must get every point."""
    faults = {}
    for question in questions:
        finding = (
            again.findings.get(question.nodeid) or again.unusable.get(question.file) or again.unusable.get("")
        )
        if finding is None:
            faults[question.nodeid] = _OTHER_ID
        elif finding.outcome != "passed":
            lead = "the reference solution must pass within the limits" if finding.rulings else _UNSTEADY
            faults[question.nodeid] = f"{lead}\n{finding.feedback()}"
    _refuse(faults)


def _with_hint(reference: SolutionRun, text: str) -> str:
    assignment = reference.exam.assignment
    for name in assignment.tests:
        if f"No module named {name.removesuffix('.py')!r}" in text:
            return f"{text}\nA jail sees nothing of the tests' folder. To give it {name}, use --provide."
    if "FileNotFoundError" in text:
        return f"{text}\nTo give it a data file, use --provide."
    return text


def _refuse(faults: dict[str, str]) -> None:
    if not faults:
        return
    # Parameters that fail alike are explained once.
    alike: dict[str, list[str]] = {}
    for name, why in [*faults.items()][:_MOST_NAMED]:
        alike.setdefault(why, []).append(name or "conftest.py")
    parts = [f"{len(faults)} of the tests or their files cannot be used for grading"]
    for index, (why, names) in enumerate(alike.items()):
        text = why if index < _MOST_EXPLAINED else why.partition("\n")[0]
        parts.append("\n".join(names) + ":\n    " + text.rstrip().replace("\n", "\n    "))
    if "" not in faults and len(faults) <= _MOST_NAMED:
        names = [it.partition("[")[0] if why == _OTHER_ID else it for it, why in faults.items()]
        flags = " ".join(f"--leave-out {shlex.quote(it)}" for it in dict.fromkeys(names))
        parts.append(f"To grade without them, add: {flags}")
    raise SettingError("\n\n".join(parts))
