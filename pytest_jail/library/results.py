"""What a Jail gives back: finished commands, their exceptions, counters and events."""

import subprocess
from functools import cache
from typing import Any, NamedTuple

from pytest_jail.errors import TimedOut
from pytest_jail.verdicts import Limits, Outcome, Usage, Verdict


class Stats(NamedTuple):
    """The kernel's counters for a jail, since it started or was last reset or restored."""

    memory_bytes: int
    peak_memory_bytes: int
    cpu_seconds: float
    wall_seconds: float
    throttled_seconds: float
    throttled_periods: int
    oom_kills: int
    processes: int
    limits: Limits


class Event(NamedTuple):
    """A limit was reached."""

    kind: Verdict
    message: str
    #: When it was noticed, as from ``time.time()``.
    time: float


class Completed(subprocess.CompletedProcess[Any]):
    """A finished command, with the jail's verdict on it."""

    def __init__(self, args: Any, returncode: int, stdout: Any, stderr: Any, outcome: Outcome, failed: bool):
        super().__init__(args, returncode, stdout, stderr)
        self.verdict: Verdict = outcome.verdict
        #: Such as ``out of memory: limit 64 MiB, peak 64 MiB``. Empty when the verdict is ``ok``.
        self.message: str = outcome.message
        self.usage: Usage = outcome.usage
        self._failed = failed

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, verdict={str(self.verdict)!r})"

    def check_returncode(self) -> None:
        """Raise CalledProcessError. If a limit is to blame, it is that verdict's exception as well."""
        if self.returncode or self._failed:
            kind = _failure(self.verdict if self._failed else Verdict.OK)
            error = kind(self.returncode, self.args, self.stdout, self.stderr)
            error.verdict, error.message, error.usage = self.verdict, self.message, self.usage
            raise error


class CommandFailed(subprocess.CalledProcessError):
    verdict = Verdict.OK
    message = ""
    usage = Usage()

    def __str__(self) -> str:
        if self.verdict.fatal or not self.returncode:
            return f"Command {self.cmd!r}: {self.message}"
        return f"{super().__str__()} {self.message}".rstrip()


class CommandTimedOut(subprocess.TimeoutExpired, TimedOut):
    """The ``timeout`` of one call to ``Jail.run`` has passed."""

    verdict = Verdict.TIMEOUT


@cache
def _failure(verdict: Verdict) -> type[CommandFailed]:
    cause = verdict.error
    return type(cause.__name__, (CommandFailed, cause), {"__module__": __name__}) if cause else CommandFailed
