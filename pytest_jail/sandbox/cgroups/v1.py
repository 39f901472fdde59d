"""Cgroup v1, and hybrid hosts: one hierarchy for each controller or group of them."""

import functools
import os
import time
from collections.abc import Callable, Collection

from pytest_jail.errors import HostError, JailError
from pytest_jail.native import linux
from pytest_jail.native.steps import Step, call
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups import discovery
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
from pytest_jail.sandbox.host.helper import write_steps
from pytest_jail.sandbox.host.owned_directories import OwnedDirectories
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.cgroups.holding import V1Hold

#: Version 1 keeps a separate account of socket buffers, and only for a cgroup where this was written.
_SOCKET_LIMIT = "memory.kmem.tcp.limit_in_bytes"


class V1(Cgroups):
    version = "v1"

    def __init__(self, directories: dict[str, str], owned: OwnedDirectories) -> None:
        super().__init__()
        self._directories = directories
        parents = list(dict.fromkeys(directories.values()))
        cleanup.remove_stale_in(parents)
        for parent, path in zip(parents, owned.declare(parents), strict=True):
            try:
                fd = owned.claim(path, 0o755)
            except OSError as error:
                self.obstacle = error.errno or 0
            else:
                self.fds.update({name: fd for name, it in directories.items() if it == parent})
        for controller, file in (("cpu", "cpu.cfs_quota_us"), ("io", "blkio.throttle.read_bps_device")):
            if not self._has(controller, file):
                self.fds.pop(controller, None)
        self._counts_swap = self._has("memory", "memory.memsw.limit_in_bytes")
        self._counts_sockets = self._has("memory", _SOCKET_LIMIT)
        self._meter = "memory.memsw" if self._counts_swap else "memory"
        if "memory" in directories:
            statistics = host.read(f"{directories['memory']}/memory.stat")
            self.memory_ceiling = min(self.memory_ceiling, value_of(b"hierarchical_memory_limit", statistics))
        if "memory" in self.fds:
            # Jails inherit these two from the run's cgroup.
            if value_of(b"oom_kill_disable", self.read("memory", "memory.oom_control")):
                self.apply(".", Write("memory", "memory.oom_control", 0))
            if not self._counts_swap:
                self.apply(".", Write("memory", "memory.swappiness", 0))
            if self._counts_sockets:  # or else the kernel patches its own code as each jail comes and goes
                self.apply(".", Write("memory", _SOCKET_LIMIT, -1))

    @functools.cached_property
    def _has_alarms(self) -> bool:
        """A real-time kernel has none. Without them a jail is killed at its limit, and leaves no stack."""
        try:
            V1Hold(self, ".", list).close()
        except OSError, KeyError:
            return False
        return True

    def check(self, limits: Limits, *, writes_to_host: bool) -> None:
        if limits.io_bytes_per_second and writes_to_host:
            raise HostError(
                "cannot limit io to a :rw mount: cgroup v1 does not hold back buffered writes. "
                "Fix: boot with systemd.unified_cgroup_hierarchy=1, or mount it read-only."
            )

    def writes(self, old: Limits, new: Limits) -> list[Write]:
        writes = []
        if new.memory_bytes != old.memory_bytes:
            files = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"][: 1 + self._counts_swap]
            # Order the two writes so that the limit on memory plus swap is never below that on memory.
            if old.memory_bytes and (new.memory_bytes or 2**63) > old.memory_bytes:
                files.reverse()
            files += [_SOCKET_LIMIT] * self._counts_sockets
            writes += [Write("memory", file, new.memory_bytes or -1) for file in files]
        if new.pids != old.pids:
            writes.append(Write("pids", "pids.max", new.pids or "max"))
        if new.cpus != old.cpus:
            writes.append(Write("cpu", "cpu.cfs_quota_us", self._quota(new.cpus) if new.cpus else -1))
        if new.io_bytes_per_second != old.io_bytes_per_second:
            writes += [
                Write("io", f"blkio.throttle.{way}_bps_device", f"{disk} {new.io_bytes_per_second or 0}")
                for disk in disks()
                for way in ("read", "write")
            ]
        return writes

    def holding(self, writes: list[Write], limit: int) -> list[Write]:
        return [*writes, Write("memory", "memory.oom_control", 1)] if self._has_alarms else writes

    def hold(self, name: str, pids: Callable[[], list[int]]) -> Hold | None:
        return V1Hold(self, name, pids) if self._has_alarms else None

    def shown(self, controllers: Collection[str]) -> dict[str, str]:
        wanted = [it for it in ("memory", "cpu", "cpuacct", "pids") if it in controllers]
        return {it: self._path(it) for it in wanted}

    def _quota(self, cpus: float) -> int:
        """The kernel refuses a quota above that of an enclosing cgroup, which applies anyway."""
        for directory in discovery.lineage(self._directories["cpu"]):
            if (quota := int(host.read(f"{directory}/cpu.cfs_quota_us"))) > 0:
                cpus = min(cpus, quota / int(host.read(f"{directory}/cpu.cfs_period_us")))
        return int(cpus * PERIOD_MICROSECONDS + 1e-6)

    def freezer_write(self, frozen: bool) -> Write:
        return Write("freezer", "freezer.state", "FROZEN" if frozen else "THAWED")

    def wait_frozen(self, name: str) -> None:
        # Version 1 has no event for this.
        deadline = time.monotonic() + 10
        while self.read("freezer", f"{name}/freezer.state") != b"FROZEN\n":
            if time.monotonic() > deadline:
                raise JailError("cannot pause the jail: a process is stuck in the kernel")
            os.sched_yield()

    def join_steps(self, name: str, directories: Collection[int]) -> list[Step]:
        # Not cgroup.procs: moving a whole process takes a global lock that costs milliseconds.
        return [step for fd in directories for step in write_steps(fd, f"{name}/tasks", "0", "join a cgroup")]

    def mount_steps(self, target: str, controllers: Collection[str]) -> list[Step]:
        flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
        wanted = {discovery.V1_CONTROLLERS[name] for name in controllers}
        steps = [call("mount", "tmpfs", target, "tmpfs", flags, "mode=755", to="mount cgroups", on=target)]
        for line in host.read("/proc/self/cgroup").decode().splitlines():
            names = line.split(":")[1]
            if wanted.intersection(names.split(",")):
                path = f"{target}/{names}"
                steps += [
                    call("mkdirat", linux.AT_FDCWD, path, 0o755),
                    call("mount", "cgroup", path, "cgroup", flags, names, to="mount cgroups", on=path),
                    call("mount", 0, path, 0, flags | linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY),
                ]
                if "," in names:
                    steps += [
                        call("symlinkat", names, linux.AT_FDCWD, f"{target}/{it}") for it in names.split(",")
                    ]
        return [
            *steps,
            call("mount", 0, target, 0, flags | linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY),
        ]

    def counters(self, name: str, limits: Limits) -> Counters:
        current = peak = kills = periods = held = cache = dirty = waits = 0
        if "memory" in self.fds:
            current = int(self.read("memory", f"{name}/{self._meter}.usage_in_bytes"))
            peak = int(self.read("memory", f"{name}/{self._meter}.max_usage_in_bytes"))
            control = self.read("memory", f"{name}/memory.oom_control")
            kills, waits = value_of(b"oom_kill", control), value_of(b"under_oom", control)
            statistics = self.read("memory", f"{name}/memory.stat")
            cache = max(value_of(b"cache", statistics) - value_of(b"shmem", statistics), 0)
            dirty = value_of(b"dirty", statistics) + value_of(b"writeback", statistics)
        if limits.cpus:
            table = self.read("cpu", f"{name}/cpu.stat")
            periods, held = value_of(b"nr_throttled", table), value_of(b"throttled_time", table)
        # With swap accounting the kernel does not count failed charges, so compare the peak with the limit.
        full = limits.memory_bytes is not None and peak >= limits.memory_bytes * 0.95
        cpu = int(self.read("cpuacct", f"{name}/cpuacct.usage")) / 1e9 if "cpuacct" in self.fds else 0.0
        counts = periods, kills, full, self._refused_forks(name), cache
        return Counters(current, peak, cpu, held / 1e9, *counts, dirty, is_waiting=waits > 0)

    def reset_peak(self, name: str) -> bool:
        if "memory" in self.fds:
            self.apply(name, Write("memory", f"{self._meter}.max_usage_in_bytes", 0))
        return True
