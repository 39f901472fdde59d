"""What a jail uses: its cgroup's counters, or the monitor's where it has no cgroup."""

import _thread
import contextlib
from _weakref import ref
from collections.abc import Sequence
from typing import Any

from pytest_jail.errors import JailError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups.base import Cgroups, Counters, Hold
from pytest_jail.sandbox.processes import census
from pytest_jail.sandbox.processes.process import Process
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.monitor.orders import Duties, Monitor, Reading

_UNUSED = Counters()


class Metered:
    """The part of an open jail that only looks at its processes."""

    _pidfd: int

    def __init__(self, cgroups: Cgroups, name: str, limits: Limits, *, holds: bool) -> None:
        self.cgroups, self.limits, self._holds = cgroups, limits, holds
        #: The name of its cgroup, below the run's.
        self.name = name
        #: There is no cgroup to count its memory or its CPU time.
        self.is_estimated = not ("memory" in cgroups.fds and "cpuacct" in cgroups.fds)
        #: Whether anything has run in it, so that its counters may be above zero.
        self.used = False
        self._lock = _thread.RLock()
        self._monitor: Monitor | None = None
        self.hold: Hold | None = None
        self._earlier_peak = self._excesses = 0
        self._readers: list[ref[object]] = []

    @property
    def pid(self) -> int:
        """The init's pid on the host."""
        return int(host.fields(f"/proc/self/fdinfo/{self._pidfd}")["Pid"])

    # The monitor

    def _duties(self) -> Duties:
        return Duties("memory" not in self.cgroups.fds, "pids" not in self.cgroups.fds, self._holds)

    def _engage(self, monitor: Monitor, duties: Duties, fds: Sequence[int]) -> None:
        self._monitor = monitor
        self._tell("open", *duties, fds=fds)
        self._tell_limits(self.limits)

    def _tell_limits(self, limits: Limits) -> None:
        self._tell("limits", limits.memory_bytes, limits.pids, limits.disk_bytes)

    def _tell(self, verb: str, *values: object, fds: Sequence[int] = ()) -> None:
        if self._monitor:
            try:
                self._monitor.tell(self.name, verb, *values, fds=fds)
            except OSError as error:
                raise JailError(f"cannot reach the jail's monitor: {error.strerror}") from None

    def _ask(self, verb: str) -> Any:
        """Raises OSError, as reading a cgroup does."""
        assert self._monitor
        return self._monitor.ask(self.name, verb)

    def _let_go(self) -> None:
        if self.hold:
            self.hold.close()
            self.hold = None
        with contextlib.suppress(JailError):
            self._tell("close")

    def note_ended(self, peak: int) -> None:
        """A process has ended with that resident size as its highest, which the monitor may have missed."""
        if "memory" not in self.cgroups.fds:
            with contextlib.suppress(JailError):  # the verdict will say so
                self._tell("ended", min(peak, 2**62))

    def reading(self) -> Reading:
        return Reading(*self._ask("read"))

    # Counters

    def counters(self) -> Counters:
        """The peak is that of the jail's whole life."""
        counters = self.recent_counters()
        if self._earlier_peak > counters.peak_memory_bytes:
            return counters._replace(peak_memory_bytes=self._earlier_peak)
        return counters

    def recent_counters(self) -> Counters:
        """The peak is that since it was last reset."""
        with self._lock:
            if self.hold:
                self.hold.silence()
            counters = self.cgroups.counters(self.name, self.limits)
            if self.hold:
                self._excesses += self.hold.is_over(counters, self.limits.memory_bytes or 2**63)
                counters = counters._replace(excesses=self._excesses)
        if self._monitor is None:
            return counters
        seen = self.reading()
        return counters._replace(
            memory_bytes=max(counters.memory_bytes, seen.memory_bytes),
            peak_memory_bytes=max(counters.peak_memory_bytes, seen.peak_memory_bytes),
            cpu_seconds=counters.cpu_seconds if "cpuacct" in self.cgroups.fds else seen.cpu_seconds,
            oom_kills=counters.oom_kills + seen.oom_kills,
            at_memory_limit=counters.at_memory_limit or seen.oom_kills > 0,
            refused_forks=counters.refused_forks + seen.refused_forks,
        )

    def _watch_memory(self) -> None:
        if self._holds:
            self.hold = self.cgroups.hold(self.name, lambda: [*self.pids(), self.pid])

    def _reset_peak(self) -> bool:
        self._tell("reset")
        return "memory" not in self.cgroups.fds or self.cgroups.reset_peak(self.name)

    def begin_measuring(self, reader: object, *, first: bool) -> tuple[Counters, bool]:
        """The counters to start from, and whether the cgroup's peak will be that of what follows.

        The peak starts afresh only if the kernel can do that, and no earlier ``reader`` still needs it.
        """
        with self._lock:
            self._readers = [it for it in self._readers if it() is not None]
            self._readers.append(ref(reader))
            if first or not self.used:
                return _UNUSED, True
            before = self.recent_counters()
            self._earlier_peak = max(self._earlier_peak, before.peak_memory_bytes)
            return before, len(self._readers) == 1 and self._reset_peak()

    def end_measuring(self, reader: object) -> None:
        with self._lock:
            self._readers = [it for it in self._readers if it() is not reader]

    def pids(self) -> list[int]:
        """The host's pids of all its processes but the init."""
        if (members := self.cgroups.members(self.name)) is not None:
            return members
        try:
            return self.reading().pids
        except OSError:  # the verdict will say so
            return []

    def processes(self, but: Process | None = None) -> tuple[str, ...]:
        """The command lines of the first few processes, made printable."""
        others = [pid for pid in self.pids() if but is None or pid != but.host_pid]
        return census.command_lines(others) if others else ()
