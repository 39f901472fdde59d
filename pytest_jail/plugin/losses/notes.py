"""Outside: all that one test's jail has noted besides its reports, and what that means for the test."""

import errno
import re
from typing import TYPE_CHECKING, Any

import pytest

from pytest_jail.plugin.losses.withheld import Withheld
from pytest_jail.sandbox.channel import Garbled
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.settings import Settings

if TYPE_CHECKING:
    from pytest_jail.plugin.run.state import Run

_LONGEST_EVIDENCE = 1 << 18
_WAITED = re.compile(r"Timeout|timed out|\bEmpty\b")
_LONG_ENOUGH_TO_WAIT = 0.5
_THREADS_HINT = (
    'A wide fixture\'s threads do not run in the jail. Set scope="module" to start them inside it, '
    "or for a session fixture use --jail-scope=worker."
)


class Notes:
    def __init__(self, run: Run, jail: OpenJail, settings: Settings, item: pytest.Item | None = None) -> None:
        self._run = run
        self._item = item
        self.withheld = Withheld(jail, settings, run.withheld)
        self._lost: list[dict[str, object]] = []
        #: A failure speaks of a full disk, which the test's teardown may since have freed.
        self.no_space = False

    def take(self, notes: object) -> None:
        """Raises Garbled."""
        if type(notes) is not dict:
            raise Garbled("notes that are not a map")
        self.withheld.take(notes)
        if "lost" in notes and self._item:
            self._lost = self._run.readers.take(notes["lost"], self._item)

    def hints(self, longrepr: object, seconds: float) -> list[str]:
        """Where the jail may have caused a failure after so long, lines that name the setting to use."""
        evidence = str(longrepr)[-_LONGEST_EVIDENCE:]
        self.no_space |= f"[Errno {errno.ENOSPC}]" in evidence
        has_waited = seconds >= _LONG_ENOUGH_TO_WAIT or _WAITED.search(evidence)
        return [
            *self.withheld.hints(evidence),
            *[_THREADS_HINT] * bool(has_waited and self._run.has_fixture_threads()),
        ]

    def hints_at_timeout(self) -> list[str]:
        return [_THREADS_HINT] * self._run.has_fixture_threads()

    def objection(self, outcome: str, longrepr: object, xfail_reason: str | None) -> str | None:
        """Why a report that is no failure cannot stand, if it cannot."""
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
        return {name: it for name, it in found.items() if it}
