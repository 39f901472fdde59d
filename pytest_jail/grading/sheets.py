"""What grading finds, as plain data."""

import json
import math
from typing import Any, NamedTuple

from pytest_jail.verdicts import Usage

VERSION = 1
FORGEABLE = "Tests and submission ran in one process, so this score could be forged."


class Question(NamedTuple):
    """A test that the reference solution passed."""

    nodeid: str
    points: float
    hidden: bool
    #: It may earn its points without using the submission.
    free: bool = False
    #: From gradescope-utils' decorators. ``error_text`` takes the place of the feedback.
    visibility: str = ""
    number: str = ""
    tags: tuple[str, ...] = ()
    error_text: str = ""
    description: str = ""

    @classmethod
    def of(cls, fields: Any) -> Question:
        question = cls(*fields)
        return question._replace(tags=tuple(question.tags))

    @property
    def file(self) -> str:
        return self.nodeid.partition("::")[0]


class Answer(NamedTuple):
    """How a submission did on one test."""

    question: Question
    #: passed, failed, error, skipped or missing.
    outcome: str = "missing"
    verdict: str = "ok"
    usage: Usage = Usage()
    #: For the author. Always empty for a hidden test.
    feedback: str = ""
    #: Partial credit, which counts whatever the outcome.
    credit: float | None = None
    #: For the teacher: the rules of ours that may have cost these points.
    rulings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.outcome == "passed" and self.score >= self.question.points

    @property
    def score(self) -> float:
        if self.credit is not None:
            return total([self.credit])
        return self.question.points if self.outcome == "passed" else 0

    @property
    def word(self) -> str:
        """The limit that failed it, or else its outcome."""
        if self.outcome == "passed" and not self.passed:
            return "partial" if self.score > 0 else "failed"
        return self.outcome if self.passed or self.verdict in ("ok", "throttled") else self.verdict


class Sheet(NamedTuple):
    """One submission's results."""

    answers: tuple[Answer, ...] = ()
    #: For the author: what went wrong before any test ran.
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    forgeable: bool = False
    #: Our own failure, if there was one. There is then no score.
    trouble: str = ""
    #: Where the submission lay.
    path: str = ""
    #: For the teacher: guesses about its files, and why the result may be out of date.
    remarks: tuple[str, ...] = ()

    @property
    def score(self) -> float:
        return total([answer.score for answer in self.answers])

    @property
    def max_score(self) -> float:
        return total([answer.question.points for answer in self.answers])

    @property
    def status(self) -> str:
        if self.trouble:
            return "not graded"
        return "graded (could be forged)" if self.forgeable else "graded"

    def titles(self) -> list[str]:
        """What the author may call each test. A hidden test's id can hold its inputs."""
        hidden = iter(range(1, len(self.answers) + 1))
        return [f"hidden test {next(hidden)}" if it.hidden else it.nodeid for it, *_ in self.answers]

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> Sheet:
        """Fields are only ever added at the end, with a default, so every release's sheets load."""
        sheet = cls(*json.loads(text))
        answers = [Answer(*it) for it in sheet.answers]
        return sheet._replace(
            answers=tuple(
                it._replace(question=Question.of(it.question), usage=Usage(*it.usage), rulings=(*it.rulings,))
                for it in answers
            ),
            notes=tuple(sheet.notes),
            remarks=tuple(sheet.remarks),
        )


class Finding(NamedTuple):
    """How one test ended."""

    outcome: str = "missing"
    #: The test's line that failed, the exception, and what was printed.
    place: str = ""
    cause: str = ""
    output: str = ""
    credit: float | None = None
    rulings: tuple[str, ...] = ()

    def feedback(self) -> str:
        output = f"It printed:\n{self.output.rstrip()}" if self.output.strip() else ""
        rulings = [f"Note: {it}." for it in self.rulings if it not in self.cause]
        return "\n".join(part for part in (self.place, self.cause, *rulings, output) if part)


def total(points: list[float]) -> float:
    """A sum that reads as people expect: 3, not 3.0, and 0.3, not 0.30000000000000004."""
    exact = round(math.fsum(points), 9)
    return int(exact) if exact.is_integer() else exact
