"""What a test is worth and who may see it: from ``pytest.mark.grade``, or gradescope-utils' decorators."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_jail.grading.sheets import Question
from pytest_jail.values import suggest

#: Ours, and those of the plugins that grading does without.
MARKS = "grade jail nojail timeout flaky xdist_group no_cover forked isolate random_order hypothesis".split()  # noqa: SIM905
_VISIBILITIES = ("visible", "hidden", "after_due_date", "after_published")


def questions(config: pytest.Config, items: Sequence[pytest.Item]) -> list[Question]:
    _refuse_unknown_marks(config, items)
    # On Gradescope, a test without a weight earns nothing.
    is_weighted = any(_decoration(item, "weight") is not None for item in items)
    return [_question(item, is_weighted) for item in items]


def _refuse_unknown_marks(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    """A misspelt mark would publish a hidden test."""
    known = {line.partition(":")[0].partition("(")[0].strip() for line in config.getini("markers")}
    unknown = {
        mark.name: item for item in items[::-1] for mark in item.iter_markers() if mark.name not in known
    }
    if unknown:
        lines = [f"  pytest.mark.{name}, on {item.nodeid}" for name, item in sorted(unknown.items())]
        raise pytest.UsageError(
            "the tests have unknown marks:\n" + "\n".join(lines) + "\nFix: write "
            "@pytest.mark.grade(points=3, hidden=True) to weigh or hide a test, and list marks of your "
            "own under `markers` in a pytest.ini in the tests' folder"
        )


def _decoration(item: pytest.Item, name: str) -> Any:
    value = getattr(getattr(item, "function", None), f"__{name}__", None)
    return (
        getattr(getattr(item, "cls", None), "__visibility__", None)
        if (value, name) == (None, "visibility")
        else value
    )


def _is_points(value: object) -> bool:
    return (
        isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value) and value >= 0
    )


def _question(item: pytest.Item, is_weighted: bool) -> Question:
    weight, visibility = _decoration(item, "weight"), _decoration(item, "visibility") or ""
    if visibility and visibility not in _VISIBILITIES:
        raise pytest.UsageError(
            f"{item.nodeid}: there is no visibility {visibility!r}; {suggest(str(visibility), _VISIBILITIES)}"
        )
    is_unweighted = is_weighted or _decoration(item, "leaderboard_column")
    given: dict[str, Any] = {
        "points": (0 if is_unweighted else 1) if weight is None else weight,
        "hidden": visibility not in ("", "visible"),
        "free": False,
    }
    marks = [*item.iter_markers("grade")]
    nearest = [mark for mark in getattr(getattr(item, "callspec", None), "marks", ()) if mark in marks]
    for mark in reversed([*nearest, *marks]):
        if mark.args:
            raise pytest.UsageError(f"{item.nodeid}: pytest.mark.grade takes keywords, such as points=3")
        for name in mark.kwargs.keys() - given.keys():
            raise pytest.UsageError(f"{item.nodeid}: pytest.mark.grade has no {name}; {suggest(name, given)}")
        given.update(mark.kwargs)
    if not _is_points(points := given["points"]):
        raise pytest.UsageError(f"{item.nodeid}: points={points!r} must be a number, zero or more")
    for name in ("hidden", "free"):
        if type(given[name]) is not bool:
            raise pytest.UsageError(f"{item.nodeid}: {name}={given[name]!r} must be True or False")
    if item.get_closest_marker("hidden") and not given["hidden"]:
        raise pytest.UsageError(f"{item.nodeid}: pytest.mark.hidden hides nothing. Fix: grade(hidden=True)")
    description = inspect.getdoc(getattr(item, "function", None)) if is_weighted else None
    return Question(
        item.nodeid,
        points if type(points) is int else float(points),
        given["hidden"],
        given["free"],
        visibility=visibility if given["hidden"] is (visibility != "visible") else "",
        number=str(_decoration(item, "number") or ""),
        tags=tuple(map(str, _decoration(item, "tags") or ())),
        error_text=str(_decoration(item, "hide_errors") or ""),
        description=(description or "").partition("\n")[0],
    )


def take_partial_credit(item: pytest.Item) -> float | None:
    """What the test gave to ``set_score``. It is kept on a function that other tests may share."""
    function, score = getattr(item, "function", None), None
    while inspect.isfunction(function := getattr(function, "__func__", function)):
        score = vars(function).pop("__score__", score)
        function = getattr(function, "__wrapped__", None)
    if score is None:
        return None
    try:
        # Accept only a real number. An object of the submission's could choose the score through __float__.
        is_number = not hasattr(type(score), "_jail_session") and not hasattr(score, "jail_crossing")
        return float(score) if is_number and math.isfinite(score) else 0.0
    except TypeError, OverflowError:
        return 0.0
