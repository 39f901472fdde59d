"""Outside: all that one test's jail has noted besides its reports, and what that means for the test."""

import errno
import re
from typing import TYPE_CHECKING, Any

import pytest

from pytest_jail.plugin.losses.withheld import Withheld
from pytest_jail.plugin.plain.shapes import conform
from pytest_jail.sandbox.channel import Garbled
lazy from pytest_jail.plugin.holdings.stand_ins import explain
lazy from pytest_jail.plugin.interpreter.finding import interpreter_of

if TYPE_CHECKING:
    from pytest_jail.plugin.run.child import Child
    from pytest_jail.plugin.run.state import Run

_LONGEST_EVIDENCE = 1 << 18
_WAITED = re.compile(r"Timeout|timed out|\bEmpty\b")
_LONG_ENOUGH_TO_WAIT = 0.5
_COULD_NOT_USE = re.compile(r"Bad file descriptor|disk I/O error|readonly database|closed|EOF|\[Errno 22\]")


class Notes:
    def __init__(self, run: Run, child: Child, item: pytest.Item | None = None) -> None:
        self._run, self._child = run, child
        self._item = item
        self.withheld = Withheld(child.jail, child.settings, child.withheld)
        #: For a failure, beside the hints that are found here.
        self.advice: list[str] = []
        #: The descriptors whose stand-ins the test has used.
        self._used: set[int] = set()
        self._lost: list[dict[str, object]] = []
        #: A failure speaks of a full disk, which the test's teardown may since have freed.
        self.no_space = False

    def take(self, notes: object) -> None:
        """Raises Garbled."""
        if type(notes) is not dict:
            raise Garbled("notes that are not a map")
        self.withheld.take(notes)
        self._used.update(conform(notes.get("used", []), [int]))
        if peak := conform(notes.get("subprocess_peak", 0), int):
            self._child.jail.note_ended(peak)
        if "lost" in notes and self._item:
            self._lost = self._run.readers.take(notes["lost"], self._item)

    def hints(self, longrepr: object, seconds: float) -> list[str]:
        """Where the jail may have caused a failure after so long, lines that name the setting to use."""
        evidence = str(longrepr)[-_LONGEST_EVIDENCE:]
        self.no_space |= f"[Errno {errno.ENOSPC}]" in evidence
        has_waited = seconds >= _LONG_ENOUGH_TO_WAIT or _WAITED.search(evidence)
        return [
            *self.withheld.hints(evidence),
            *self._stand_ins(is_suspect=bool(_COULD_NOT_USE.search(evidence))),
            *(self.hints_at_timeout() if has_waited else ()),
            *self.hints_for_python(evidence),
            *self.advice,
        ]

    def hints_for_python(self, evidence: str) -> list[str]:
        """What another interpreter lacks."""
        settings = self._child.settings
        return interpreter_of(self._run.config).hints(settings, evidence) if settings.python else []

    def hints_at_timeout(self) -> list[str]:
        stall = self._child.stall
        if not (lost := stall.lost()) or self._child.settings.scope == "worker":
            return []
        return [
            f"Threads that were started outside the jail, such as {lost[0]}, do not run in it. {stall.fix()}"
        ]

    def _stand_ins(self, *, is_suspect: bool = False) -> list[str]:
        """``is_suspect``: the test failed as it would on a descriptor whose use does not show."""
        replacements = self._child.plan.replacements
        found = [it for it in replacements if it.fd in self._used]
        found = found or [it for it in replacements if is_suspect and it.descriptor.is_live]
        return list(dict.fromkeys(explain(it, was_used=it.fd in self._used) for it in found))[:3]

    def objection(self, outcome: str, longrepr: object, xfail_reason: str | None) -> str | None:
        """Why a report that is no failure cannot stand, if it cannot."""
        if self._used and (lines := self._stand_ins()):
            return "\n".join(lines)
        if outcome == "passed":
            return self.withheld.after_pass()
        if outcome != "skipped":
            return None
        if xfail_reason is not None:
            return self.withheld.after_giving_up("xfailed", xfail_reason)
        reason = longrepr[2] if isinstance(longrepr, tuple) else ""
        return self.withheld.after_giving_up("skipped", reason.removeprefix("Skipped: "))

    def findings(self) -> dict[str, Any]:
        """For the summary."""
        found = {"withheld": self.withheld.reads(), "offline": self.withheld.is_offline, "lost": self._lost}
        found["refused_network"] = self.withheld.refusals() if self._child.settings.strict else []
        return {name: it for name, it in found.items() if it}
