"""What grading finds, as plain data."""

import json
import math
from typing import NamedTuple

from pytest_jail.verdicts import Usage

VERSION = 1
FORGEABLE = "Tests and submission ran in one process, so this score could be forged."


class Question(NamedTuple):
    """A test that the reference solution passed."""

    nodeid: str
    points: float
    hidden: bool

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

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def score(self) -> float:
        return self.question.points if self.passed else 0

    @property
    def word(self) -> str:
        """The limit that failed it, or else its outcome."""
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
    def from_json(cls, text: str) -> "Sheet":
        answers, notes, *rest = json.loads(text)
        return cls(
            tuple(
                Answer(Question(*question), outcome, verdict, Usage(*usage), feedback)
                for question, outcome, verdict, usage, feedback in answers
            ),
            tuple(notes),
            *rest,
        )


def total(points: list[float]) -> float:
    """A sum that reads as people expect: 3, not 3.0, and 0.3, not 0.30000000000000004."""
    exact = round(math.fsum(points), 9)
    return int(exact) if exact.is_integer() else exact
