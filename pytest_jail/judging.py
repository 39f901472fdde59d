"""Putting a jail's verdict on a test's reports. Every scope does it here, and so does grading."""

from collections.abc import Callable, Mapping, Sequence

import pytest

from pytest_jail.errors import JailError
from pytest_jail.verdicts import Outcome, Verdict

#: Given a kill, the reason of the xfail mark that expects it, or None.
Expects = Callable[[Exception], str | None]


def apply_verdict(
    outcome: Outcome,
    phases: Mapping[str, pytest.TestReport],
    during: str | None,
    *,
    fails_if_throttled: bool,
    expects: Expects,
    hints: Sequence[str] = (),
) -> tuple[str, Exception | None]:
    """Returns the phase that the verdict belongs to, and the error if it fails that phase.

    ``during`` is the phase in which the jail was killed, and has a report. It is None if the test had ended.
    """
    verdict, body = outcome.verdict, "call" if "call" in phases else next(iter(phases))
    first_failed = next((when for when, it in phases.items() if it.failed), body)
    when = (during or body) if verdict.fatal else first_failed
    report = phases[when]
    if not (verdict.fatal or (verdict is Verdict.THROTTLED and fails_if_throttled and report.passed)):
        if report.failed and outcome.message:
            explain(report, [outcome.message])
        return when, None
    text = describe(outcome, when)
    error = (verdict.error or JailError)(text.partition("\n")[0])
    own = ["", report.longreprtext] if report.failed else []
    fail(report, error, "\n".join([text, *own, *hints]))
    if verdict is not Verdict.BROKEN and (reason := expects(error)) is not None:
        report.outcome, report.wasxfail = "skipped", reason
    return when, error


def describe(outcome: Outcome, during: str) -> str:
    return outcome.message if "\n" in outcome.message else f"{outcome.message}, during {during}"


def fail(report: pytest.TestReport, error: Exception, text: str) -> None:
    """Fail a phase, whatever the test and its marks say."""
    report.outcome, report.longrepr = "failed", text
    vars(report).pop("wasxfail", None)
    if isinstance(error, JailError) and report.when == "call":
        report.when = "setup"  # pytest counts a failure as an error only outside the call


def explain(report: pytest.TestReport, lines: Sequence[str]) -> None:
    """Add lines below a failure's traceback."""
    if lines and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("jail", "\n".join(lines))  # type: ignore[union-attr]
    elif lines:
        report.longrepr = "\n".join([str(report.longrepr), *lines])
