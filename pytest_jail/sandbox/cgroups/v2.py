"""Cgroup v2: one hierarchy for all controllers."""

import contextlib
import os
import select
from collections.abc import Callable, Collection

from pytest_jail.errors import JailError
from pytest_jail.native import linux
from pytest_jail.native.steps import Step, call
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups import discovery, leaf
from pytest_jail.sandbox.cgroups.base import (
    PERIOD_MICROSECONDS,
    Cgroups,
    Counters,
    Hold,
    Write,
    disks,
    value_of,
)
from pytest_jail.sandbox.host import cleanup
from pytest_jail.sandbox.host.owned_directories import OwnedDirectories
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.cgroups.holding import V2Hold


class V2(Cgroups):
    version = "v2"

    def __init__(self, directory: str, owned: OwnedDirectories) -> None:
        super().__init__()
        self.memory_ceiling = memory_ceiling(directory)
        # The kernel resets a peak only for the descriptor that asked.
        self._peaks: dict[str, int] = {}
        cleanup.remove_stale_in([directory])
        offered = host.read(f"{directory}/cgroup.controllers").decode().split()
        controllers = [name for name in ("memory", "pids", "cpu", "io") if name in offered]
        [path] = owned.declare([directory])
        fd = owned.claim(path, 0o755)
        with leaf.locked(directory):
            leaf.enable(directory, controllers)
        if controllers:
            host.write("cgroup.subtree_control", " ".join(f"+{name}" for name in controllers), fd)
        self.fds = dict.fromkeys([*controllers, "cpuacct", "freezer"], fd)
        for controller, file in (("cpu", "cpu.max"), ("io", "io.max")):
            if not self._has(controller, file):
                self.fds.pop(controller, None)
        self._counts_swap = self._has("memory", "memory.swap.max")
        self._has_peak = self._has("memory", "memory.peak")
        if self._counts_swap:
            self.apply(".", Write("memory", "memory.swap.max", 0))
        elif host.fields("/proc/meminfo")["SwapTotal"] != "0 kB":  # a jail could outgrow its limit there
            self.fds.pop("memory", None)

    def writes(self, old: Limits, new: Limits) -> list[Write]:
        writes = []
        if new.memory_bytes != old.memory_bytes:
            writes.append(Write("memory", "memory.max", new.memory_bytes or "max"))
            if self._counts_swap and not old.memory_bytes:
                writes.append(Write("memory", "memory.swap.max", 0))
        if new.pids != old.pids:
            writes.append(Write("pids", "pids.max", new.pids or "max"))
        if new.cpus != old.cpus:
            quota = round(new.cpus * PERIOD_MICROSECONDS) if new.cpus else "max"
            writes.append(Write("cpu", "cpu.max", f"{quota} {PERIOD_MICROSECONDS}"))
        if new.io_bytes_per_second != old.io_bytes_per_second:
            rate = new.io_bytes_per_second or "max"
            writes += [Write("io", "io.max", f"{disk} rbps={rate} wbps={rate}") for disk in disks()]
        return writes

    def holding(self, writes: list[Write], limit: int) -> list[Write]:
        """Past memory.high the kernel slows a jail down to a crawl, long before it gets to memory.max."""
        most = limit + max(limit // 8, 8 << 20)
        raised = [it._replace(value=most) if it.file == "memory.max" else it for it in writes]
        return [*raised, Write("memory", "memory.high", limit)]

    def hold(self, name: str, pids: Callable[[], list[int]]) -> Hold | None:
        return V2Hold(self, name) if "memory" in self.fds else None

    def shown(self, controllers: Collection[str]) -> dict[str, str]:
        return {"": self._path("cpuacct")}

    def freezer_write(self, frozen: bool) -> Write:
        return Write("freezer", "cgroup.freeze", int(frozen))

    def wait_frozen(self, name: str) -> None:
        fd = os.open(f"{name}/cgroup.events", os.O_RDONLY, dir_fd=self.fds["freezer"])
        try:
            change = select.poll()
            change.register(fd, select.POLLPRI)
            while not value_of(b"frozen", os.pread(fd, 400, 0)):
                if not change.poll(10_000):
                    raise JailError("cannot pause the jail: a process is stuck in the kernel")
        finally:
            os.close(fd)

    def birthplace(self, name: str) -> int | None:
        return os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.fds["cpuacct"])

    def mount_steps(self, target: str, controllers: Collection[str]) -> list[Step]:
        flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
        return [
            call("mount", "cgroup", target, "cgroup2", flags, to="mount cgroups", on=target),
            call("mount", 0, target, 0, flags | linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY),
        ]

    def counters(self, name: str, limits: Limits) -> Counters:
        current = peak = kills = full = periods = held = cache = names = 0
        if "memory" in self.fds:
            peak = current = int(self.read("memory", f"{name}/memory.current"))
            if name in self._peaks:
                peak = int(os.pread(self._peaks[name], 32, 0))
            elif self._has_peak:
                peak = int(self.read("memory", f"{name}/memory.peak"))
            events = self.read("memory", f"{name}/memory.events")
            kills, full = value_of(b"oom_kill", events), value_of(b"oom", events)
            statistics = self.read("memory", f"{name}/memory.stat")
            cache = max(value_of(b"file", statistics) - value_of(b"shmem", statistics), 0)
            names = value_of(b"slab_reclaimable", statistics)
        table = self.read("cpuacct", f"{name}/cpu.stat")
        if limits.cpus:
            periods, held = value_of(b"nr_throttled", table), value_of(b"throttled_usec", table)
        cpu = value_of(b"usage_usec", table) / 1e6
        counts = periods, kills, full > 0, self._refused_forks(name)
        return Counters(current, peak, cpu, held / 1e6, *counts, cache, name_bytes=names)

    def reset_peak(self, name: str) -> bool:
        try:
            if name not in self._peaks:
                self._peaks[name] = os.open(f"{name}/memory.peak", os.O_RDWR, dir_fd=self.fds["cpuacct"])
            os.write(self._peaks[name], b"0")
        except OSError:  # before Linux 6.12
            return False
        return True

    def forget(self, name: str) -> None:
        if name in self._peaks:
            os.close(self._peaks.pop(name))


def memory_ceiling(directory: str) -> int:
    ceiling = host.physical_memory()
    for cgroup in discovery.lineage(directory):
        with contextlib.suppress(FileNotFoundError, ValueError):  # no such controller, or "max"
            ceiling = min(ceiling, int(host.read(f"{cgroup}/memory.max")))
    return ceiling
