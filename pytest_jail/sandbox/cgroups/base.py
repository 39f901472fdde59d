"""The interface to a run's cgroups. As it stands, it is a host that gives none.

A run has one cgroup below the caller's, in each hierarchy, and each jail has one below that.
"""

import os
from collections.abc import Callable, Collection
from typing import NamedTuple

from pytest_jail.errors import HostError
from pytest_jail.native.steps import Step
from pytest_jail.sandbox import host
from pytest_jail.verdicts import Limits

PERIOD_MICROSECONDS = 100_000


class Counters(NamedTuple):
    memory_bytes: int = 0
    #: Since the peak was last reset.
    peak_memory_bytes: int = 0
    cpu_seconds: float = 0.0
    throttled_seconds: float = 0.0
    throttled_periods: int = 0
    #: Processes that the kernel killed for memory, whoever's limit was reached.
    oom_kills: int = 0
    #: Whether the jail's own memory limit was reached.
    at_memory_limit: bool = False
    refused_forks: int = 0
    #: The part of its memory that the kernel can drop and read again.
    cache_bytes: int = 0
    #: Of that, what must be written first. Only version 1 says.
    dirty_bytes: int = 0
    #: What the kernel's cache of file names takes. Only version 2 says.
    name_bytes: int = 0
    #: A process stands still for want of memory. Only version 1 says.
    is_waiting: bool = False
    #: At how many looks it had reached its memory limit without being killed.
    excesses: int = 0


class Write(NamedTuple):
    controller: str
    file: str
    value: object


class Hold:
    """Watches one jail that stands still at its memory limit. See holding.py."""

    #: A descriptor, and the poll event by which it asks for a look.
    alarm: int
    event: int

    def let_die(self) -> None:
        """If it stands still at its limit, have the kernel kill it."""

    def silence(self) -> None:
        """Call this before reading the counters for ``is_over``, so that no ring comes between the two."""
        raise NotImplementedError

    def is_over(self, now: Counters, limit: int) -> bool:
        """Whether the jail is at its limit with nothing to drop, or has been since the last call."""
        raise NotImplementedError

    def close(self) -> None:
        os.close(self.alarm)


class Cgroups:
    version: str | None = None

    def __init__(self) -> None:
        #: The run's cgroup for each usable controller: memory, pids, cpu, cpuacct, freezer and io.
        self.fds: dict[str, int] = {}
        #: Why the other controllers are missing, as an errno or 0.
        self.obstacle = 0
        #: The most memory that the caller may use.
        self.memory_ceiling = host.physical_memory()

    def check(self, limits: Limits, *, writes_to_host: bool) -> None:
        """Raise if limits that were asked for would not hold, though their controllers are there."""

    def changes(self, old: Limits, new: Limits, *, holds: bool = False) -> list[Write]:
        """What takes a jail's cgroup from one set of limits to another, as far as it has the controllers."""
        writes = self.writes(old, new)
        if holds and new.memory_bytes and new.memory_bytes != old.memory_bytes:
            writes = self.holding(writes, new.memory_bytes)
        return [it for it in writes if it.controller in self.fds]

    def holding(self, writes: list[Write], limit: int) -> list[Write]:
        """Those writes, changed so that the jail stands still at its memory limit."""
        return writes

    def hold(self, name: str, pids: Callable[[], list[int]]) -> Hold | None:
        """``pids`` gives the jail's processes, its init included."""
        return None

    def shown(self, controllers: Collection[str]) -> dict[str, str]:
        """For each place below a jail's /sys/fs/cgroup, the run's cgroup that is to be seen there."""
        return {}

    def _path(self, controller: str) -> str:
        return os.readlink(f"/proc/self/fd/{self.fds[controller]}")

    def writes(self, old: Limits, new: Limits) -> list[Write]:
        return []

    def freezer_write(self, frozen: bool) -> Write:
        raise NotImplementedError

    def wait_frozen(self, name: str) -> None:
        raise NotImplementedError

    def join_steps(self, name: str, directories: Collection[int]) -> list[Step]:
        """What a new process does to enter the jail's cgroups, unless it was born there."""
        return []

    def birthplace(self, name: str) -> int | None:
        """A descriptor, for the caller to close, of the cgroup that new processes are born in."""
        return None

    def mount_steps(self, target: str, controllers: Collection[str]) -> list[Step]:
        """Show a process its own cgroups, read-only."""
        return []

    def counters(self, name: str, limits: Limits) -> Counters:
        return Counters()

    def reset_peak(self, name: str) -> bool:
        return False

    def forget(self, name: str) -> None:
        """Close whatever is held open for a jail."""

    def members(self, name: str) -> list[int] | None:
        """The host pids in a jail, or None without a cgroup to ask."""
        if "pids" not in self.fds:
            return None
        # The kernel may list a process twice.
        return list({*map(int, host.read(f"{name}/cgroup.procs", self.fds["pids"]).split())})

    def apply(self, name: str, write: Write) -> None:
        host.write(f"{name}/{write.file}", write.value, self.fds[write.controller])

    def read(self, controller: str, path: str) -> bytes:
        fd = os.open(path, os.O_RDONLY, dir_fd=self.fds[controller])
        try:
            return os.read(fd, 4096)
        finally:
            os.close(fd)

    def _refused_forks(self, name: str) -> int:
        return value_of(b"max", self.read("pids", f"{name}/pids.events")) if "pids" in self.fds else 0

    def _has(self, controller: str, file: str) -> bool:
        return controller in self.fds and os.access(file, os.F_OK, dir_fd=self.fds[controller])


def value_of(key: bytes, table: bytes) -> int:
    words = table.split()
    return int(words[words.index(key) + 1])


def disks() -> list[str]:
    """Every disk, as ``major:minor``."""
    found = [
        host.read(f"/sys/block/{name}/dev").decode().strip()
        for name in os.listdir("/sys/block")
        if not name.startswith(("ram", "zram"))
        and os.path.exists(f"/sys/block/{name}/dev")
        and int(host.read(f"/sys/block/{name}/size"))
    ]
    if not found:
        raise HostError("cannot limit io: this host shows no disk in /sys/block. Fix: leave io unset.")
    return found
