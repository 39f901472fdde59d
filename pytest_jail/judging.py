"""Putting a jail's verdict on a test's reports. Every scope does it here, and so does grading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pytest

from pytest_jail.errors import JailError
from pytest_jail.internals import tracebacks
from pytest_jail.text import format_size
from pytest_jail.verdicts import Outcome, Verdict

#: In the order of ``MemoryUse``.
_KINDS_OF_MEMORY = (
    "of heap",
    "of files written",
    "of shared memory",
    "in subprocesses",
    "of pages copied from pytest",
)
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
    style: str = "short",
) -> tuple[str, Exception | None]:
    """Returns the phase that the verdict belongs to, and the error if it fails that phase.

    ``during`` is the phase in which the jail was killed, and has a report. It is None if the test had ended.
    ``style`` is the value of --tb.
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
    evidence = outcome.evidence
    notes = [*_about_memory(outcome), *_about_others(outcome), *hints]
    if evidence.threads and evidence.threads[0] and not own:
        fail(report, error, tracebacks.represent(evidence.threads[0], style, type(error).__name__, text))
        explain(report, notes)
    else:
        fail(report, error, "\n".join([text, *own, *notes]))
    if verdict is not Verdict.BROKEN and (reason := expects(error)) is not None:
        report.outcome, report.wasxfail = "skipped", reason
    return when, error


def _about_memory(outcome: Outcome) -> Iterator[str]:
    if (use := outcome.evidence.memory) is None:
        return
    parts = sorted(zip(use, _KINDS_OF_MEMORY, strict=True), reverse=True)
    yield "The memory was: " + ", ".join(
        f"{format_size(size)} {kind}" for size, kind in parts if size >= parts[0][0] / 50
    )
    more = f'memory="{2 * (outcome.limits.memory_bytes or 0) >> 20}m"'
    if max(use) == use.file_bytes:
        yield (
            f"Files in tmp_path and elsewhere count as memory. Set {more} or more, or write to a folder in "
            'mounts=["FOLDER:rw"].'
        )
    elif max(use) == use.copied_bytes:
        yield (
            "Reading objects that pytest holds, such as a wide fixture's, copies their pages. "
            f"Set {more} or more, enough for the fixture's size; --jail-usage lists that."
        )


def _about_others(outcome: Outcome) -> Iterator[str]:
    evidence = outcome.evidence
    if evidence.subprocess:
        role = "Still running" if outcome.verdict is Verdict.TIMEOUT else "Most was used by a subprocess"
        yield f"{role}: {evidence.subprocess}"
    for frames in evidence.threads[1:]:
        places = (f"{tracebacks.short_path(it.file)}:{it.line} in {it.function}" for it in frames[:-4:-1])
        yield f"Another thread: {', from '.join(places)}"


def describe(outcome: Outcome, during: str) -> str:
    return outcome.message if "\n" in outcome.message else f"{outcome.message}, during {during}"


def fail(report: pytest.TestReport, error: Exception, text: Any) -> None:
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
