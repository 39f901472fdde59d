"""Telling that a jail has reached its memory limit, where the kernel has been asked not to kill it there.

Such a jail stands still, so that it can say where it is. But it may also get away: on version 1 a system
call fails instead of waiting, and on version 2 the jail is only slowed down. So the kernel rings an alarm
at the limit, and the supervisor looks at once, before the memory is freed again.
"""

import contextlib
import functools
import os
import select
import time
from collections.abc import Callable, Iterator

from pytest_jail.deadline import Deadline
from pytest_jail.native import portable
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups.base import Cgroups, Counters, Hold, Write, value_of

#: The kernel's own count is no more exact: it charges in batches, and caches files in large pages.
_ROUGHNESS = 2 << 20
#: How late the alarm may ring, and how long after a name is dropped its memory may be freed.
_ALARM_MILLISECONDS, _FREEING_SECONDS = 20, 0.3


class V1Hold(Hold):
    """The alarm rings when the kernel finds next to nothing to drop, as it does before any refusal."""

    event = select.POLLIN

    def __init__(self, cgroups: Cgroups, name: str, pids: Callable[[], list[int]]) -> None:
        self._cgroups, self._name, self._pids = cgroups, name, pids
        self._peak, self._written_when_clean, self._has_rung = 0, 0, False
        self.alarm = portable.eventfd()
        os.set_inheritable(self.alarm, False)
        os.set_blocking(self.alarm, False)
        try:
            level = os.open(f"{name}/memory.pressure_level", os.O_RDONLY, dir_fd=cgroups.fds["memory"])
            try:
                self._write("cgroup.event_control", f"{self.alarm} {level} critical")
            finally:
                os.close(level)
        except BaseException:
            self.close()
            raise

    def _write(self, file: str, value: object) -> None:
        self._cgroups.apply(self._name, Write("memory", file, value))

    def _read(self, file: str) -> bytes:
        return self._cgroups.read("memory", f"{self._name}/{file}")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._has_rung = any(os.read(self.alarm, 8))

    def let_die(self) -> None:
        if self._is_waiting():
            self._write("memory.oom_control", 0)

    def is_over(self, now: Counters, limit: int) -> bool:
        slack = max(limit // 32, min(limit // 8, _ROUGHNESS))
        is_squeezed = now.peak_memory_bytes >= limit and now.cache_bytes < slack
        has_rung, self._has_rung = self._has_rung, False
        is_new, self._peak = self._peak < limit, now.peak_memory_bytes
        if now.is_waiting:
            return True
        if is_squeezed and is_new and not has_rung:
            waiter = select.poll()
            waiter.register(self.alarm, self.event)
            has_rung = bool(waiter.poll(_ALARM_MILLISECONDS))
        if has_rung and is_squeezed:
            # A cache that waits to be written rings too, and is gone at once if its file is deleted.
            is_full = now.memory_bytes + self._freed_bytes() >= limit - slack
            if is_full or self._written_bytes() - self._written_when_clean < slack:
                return not self._can_drop_names(slack) or self._is_waiting()
        if now.dirty_bytes < slack <= now.peak_memory_bytes - now.memory_bytes + now.cache_bytes:
            self._written_when_clean = self._written_bytes()
        return False

    def _written_bytes(self) -> int:
        """What its processes have written to files on a disk. An ended one counts for its parent."""
        total = 0
        for pid in self._pids():
            with contextlib.suppress(OSError):
                total += int(host.fields(f"/proc/{pid}/io")["write_bytes"])
        return total

    def _freed_bytes(self) -> int:
        return max(map(host.freed_bytes, self._pids()), default=0)

    def _is_waiting(self) -> bool:
        return value_of(b"under_oom", self._read("memory.oom_control")) > 0

    def _can_drop_names(self, slack: int) -> bool:
        """Version 1 does not say how much of the kernel's memory is a cache of names, so have it try."""
        before, processes = self._kernel_bytes(), self._pids()
        if before < slack:
            return False
        with self._frozen():  # or what the jail frees by itself would count
            if len(self._pids()) < len(processes):  # an ending process cannot be frozen
                before = self._kernel_bytes()
            if before < slack or self._is_waiting():
                return False
            deadline = Deadline(_FREEING_SECONDS)
            self._write("memory.force_empty", 1)
            while before - self._kernel_bytes() < slack / 2:
                if deadline.has_passed():
                    return False
                time.sleep(0.002)
            self._cgroups.reset_peak(self._name)  # the trial has rung the alarm too
        return True

    def _kernel_bytes(self) -> int:
        return int(self._read("memory.kmem.usage_in_bytes"))

    @contextlib.contextmanager
    def _frozen(self) -> Iterator[None]:
        cgroups, name, deadline = self._cgroups, self._name, Deadline(_FREEING_SECONDS)
        state = functools.partial(cgroups.read, "freezer", f"{name}/freezer.state")
        if "freezer" not in cgroups.fds or state() != b"THAWED\n":
            yield
            return
        cgroups.apply(name, cgroups.freezer_write(True))
        try:
            while state() != b"FROZEN\n" and not (self._is_waiting() or deadline.has_passed()):
                time.sleep(0.001)
            yield
        finally:
            cgroups.apply(name, cgroups.freezer_write(False))


class V2Hold(Hold):
    """The limit is memory.high. The kernel drops what it can there, so only the rest takes a jail past it."""

    event = select.POLLPRI

    def __init__(self, cgroups: Cgroups, name: str) -> None:
        self._cgroups, self._name, self._last = cgroups, name, Counters()
        self.alarm = os.open(f"{name}/memory.events", os.O_RDONLY, dir_fd=cgroups.fds["memory"])

    def silence(self) -> None:
        os.pread(self.alarm, 1, 0)

    def is_over(self, now: Counters, limit: int) -> bool:
        last, self._last = self._last, now
        droppable = max(it.cache_bytes + it.name_bytes for it in (last, now))
        if now.peak_memory_bytes > max(last.peak_memory_bytes, limit + droppable + _ROUGHNESS / 2):
            return True
        held = now.memory_bytes - now.cache_bytes
        return held > limit and (held - now.name_bytes > limit or self._stays_above(limit, now.cache_bytes))

    def _stays_above(self, limit: int, cache: int) -> bool:
        """The kernel calls the names of files in memory reclaimable too. Writing memory.high has it try."""
        for _ in range(3):
            self._cgroups.apply(self._name, Write("memory", "memory.high", limit))
            if int(self._cgroups.read("memory", f"{self._name}/memory.current")) - cache <= limit:
                return False
        return True
