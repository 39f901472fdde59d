"""What a jail uses: its cgroup's counters, or estimates where it has no cgroup."""

import _thread
from _weakref import ref

from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups import estimates
from pytest_jail.sandbox.cgroups.base import Cgroups, Counters
from pytest_jail.sandbox.processes import census
from pytest_jail.sandbox.processes.process import Process
from pytest_jail.verdicts import Limits

_UNUSED = Counters()


class Metered:
    """The part of an open jail that only looks at its processes."""

    _pidfd: int

    def __init__(self, cgroups: Cgroups, name: str, limits: Limits) -> None:
        self.cgroups, self.limits = cgroups, limits
        #: The name of its cgroup, below the run's.
        self.name = name
        #: There is no cgroup to count its memory or its CPU time.
        self.is_estimated = not ("memory" in cgroups.fds and "cpuacct" in cgroups.fds)
        #: Whether anything has run in it, so that its counters may be above zero.
        self.used = False
        self._lock = _thread.RLock()
        self._processes: list[Process] = []
        self._earlier_peak = 0
        self._readers: list[ref[object]] = []

    @property
    def pid(self) -> int:
        """The init's pid on the host."""
        return int(host.fields(f"/proc/self/fdinfo/{self._pidfd}")["Pid"])

    def counters(self) -> Counters:
        """The peak is that of the jail's whole life."""
        counters = self.recent_counters()
        if self._earlier_peak > counters.peak_memory_bytes:
            return counters._replace(peak_memory_bytes=self._earlier_peak)
        return counters

    def recent_counters(self) -> Counters:
        """The peak is that since it was last reset."""
        counters = self.cgroups.counters(self.name, self.limits)
        if not self.is_estimated:
            return counters
        if "cpuacct" not in self.cgroups.fds:
            counters = counters._replace(cpu_seconds=estimates.cpu_seconds(self.pid))
        if "memory" not in self.cgroups.fds:
            memory = estimates.memory_bytes(self.pid)
            peaks = (estimates.peak_bytes(pid) - it.inherited_bytes for pid, it in self._running().items())
            counters = counters._replace(memory_bytes=memory, peak_memory_bytes=max([memory, *peaks]))
        return counters

    def _running(self) -> dict[int, Process]:
        return {it.host_pid: it for it in self._processes if it.host_pid and it.returncode is None}

    def _reset_peak(self) -> bool:
        if "memory" in self.cgroups.fds:
            return self.cgroups.reset_peak(self.name)
        for pid in self._running():
            estimates.reset_peak(pid)
        return True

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
        members = self.cgroups.members(self.name)
        return [*(census.descendants(self.pid, None) if members is None else members)]

    def processes(self, but: Process | None = None) -> tuple[str, ...]:
        """The command lines of the first few processes, made printable."""
        spared = but.host_pid if but else None
        if (pids := self.cgroups.members(self.name)) is None:
            pids = census.descendants(self.pid, spared)
        others = [pid for pid in pids if pid != spared]
        return census.command_lines(others) if others else ()
