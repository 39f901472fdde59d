"""What a jail's end leaves on a test's report: ``report.jail``, plain data that xdist can carry."""

import pytest

from pytest_jail.verdicts import Outcome


def attach(item: pytest.Item, report: pytest.TestReport, outcome: Outcome, cell: object) -> None:
    """Put the verdict on the report that carries it. Call it while ``cell``, if any, is open.

    Set ``report.outcome`` first: a failed test's files are kept.
    """
    report.jail = {  # type: ignore[attr-defined]
        "verdict": outcome.verdict.value,
        "message": outcome.message,
        "limits": outcome.limits._asdict(),
        "usage": outcome.usage._asdict(),
        "leaked_processes": list(outcome.leaked_processes),
    }
