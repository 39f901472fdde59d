"""What a jail uses, measured without a cgroup, and the limits on that.

Memory is counted as a cgroup would charge it: what the jail's processes allocate or copy, and what its
files take. The pages that a fork still shares with its parent outside are not the jail's.
"""

import _signal as signal
import contextlib
import os
import stat
import time

from pytest_jail.sandbox import host
from pytest_jail.sandbox.monitor import folders
from pytest_jail.sandbox.monitor.family import Family, Stat, listed
from pytest_jail.sandbox.monitor.orders import Duties, Reading

_PAGE, _TICKS_PER_SECOND = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
#: The next look comes before a jail that allocates this fast has reached its limit.
_FASTEST_GROWTH = (2 << 30) * (os.cpu_count() or 1)
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_FOR_FILES = 0.002, 0.02, 0.05
_LONGEST_STOP, _SLACK = 3.0, 128 << 20
_MOST_LISTED = 4096
_RESET_PEAK = 5


def _sizes(process: Stat, file: str) -> dict[str, int]:
    """A process whose first thread has ended shows its memory only under the others."""
    threads = listed(f"/proc/{process.pid}/task") if process.state == b"Z" else []
    return host.sizes(f"{process.pid}/task/{threads[-1]}" if threads else process.pid, file)


def _borrowers(members: list[Stat]) -> set[int]:
    """Between vfork and exec a child shows its parent's memory as its own, while the parent sleeps."""
    by_pid, found = {it.pid: it for it in members}, dict[int, int]()
    for child in members:
        parent = by_pid.get(child.parent)
        if parent and child.is_copy and child.shape == parent.shape and parent.pid not in found.values():  # noqa: SIM102
            if parent.state == b"D" or parent.threads > 1:
                found[parent.pid] = child.pid
    return set(found.values())


class Meter:
    """``tmpfs`` is a descriptor of the file system that takes a jail's writes, if it has namespaces."""

    def __init__(self, family: Family, duties: Duties, tmpfs: int | None) -> None:
        self._family, self._duties, self._tmpfs = family, duties, tmpfs
        self._memory_limit = self._task_limit = self._disk_limit = 2**63
        #: What its forks share with their parent outside.
        self.inherited = 0
        self.next_look = 0.0
        self._files = self._empty_tmpfs = 0
        self._empty_tmpfs = self._tmpfs_bytes()
        self._memory = self._peak = self._ticks = self._oom_kills = self._refused_forks = self._excesses = 0
        self._is_over = False
        self._next_files = self._stopped_at = 0.0
        self._members: list[Stat] = []
        self._measured: tuple[object, int, int] = None, 0, 0
        #: Each process's own time, that of the ended ones, and the most that each has mapped of files.
        self._own_ticks: dict[tuple[int, int], int] = {}
        self._ended_ticks = self._most_mapped = 0
        self._mapped: dict[tuple[int, int], int] = {}

    def set_limits(self, memory: int | None, tasks: int | None, disk: int | None) -> None:
        self._memory_limit, self._task_limit, self._disk_limit = (it or 2**63 for it in (memory, tasks, disk))
        self.look_soon()

    def look_soon(self) -> None:
        self.next_look = time.monotonic() + _SHORTEST_PAUSE

    def admits_a_task(self) -> bool:
        is_admitted = sum(it.threads for it in self._family.members()) < self._task_limit
        self._refused_forks += not is_admitted
        return is_admitted

    def read(self) -> Reading:
        self._next_files = 0.0
        self.look()
        pids = [it.pid for it in self._members[:_MOST_LISTED] if it.state != b"Z" or it.threads > 1]
        counts = self._oom_kills, self._refused_forks, self._files
        return Reading(self._memory, self._peak, self._ticks / _TICKS_PER_SECOND, *counts, pids)

    def reset_peak(self) -> None:
        with self._family.as_member():
            for process in self._family.members():
                with contextlib.suppress(OSError):
                    host.write(f"/proc/{process.pid}/clear_refs", _RESET_PEAK)
        self._peak, self._measured = 0, (None, 0, 0)

    def note_ended(self, peak: int) -> None:
        """That figure includes mapped files, which are left out if they were seen or took no faults."""
        inits, members = self._family.census()
        faults = sum(it.reaped_faults for it in (*inits, *members))
        used = min(peak - self._most_mapped, faults * _PAGE)
        if used > self._peak:
            self._oom_kills += self._peak <= self._memory_limit < used
            self._peak = used

    def look(self) -> None:
        """Measure, and kill what is over a limit."""
        started = time.monotonic()
        inits, members = self._family.census()
        self._members = members
        self._count_time(inits, members)
        if self._duties.meters_tasks:
            self._limit_tasks(members)
        if started >= self._next_files:
            self._files = self._file_bytes(members)
            self._next_files = started + max(_PAUSE_FOR_FILES, 10 * (time.monotonic() - started))
            if self._duties.folder and self._files > self._disk_limit:
                self._family.kill(members)
        peak = self._measure(members)
        if peak > self._memory_limit and len(members) > 1:  # one may have been in the middle of a vfork
            time.sleep(_SHORTEST_PAUSE / 2)
            self._measured = None, 0, 0
            peak = self._measure(members := self._family.members())
        self._peak = max(self._peak, peak)
        was_over, self._is_over = self._is_over, peak > self._memory_limit
        if self._is_over:
            self._oom_kills += not was_over or any(it.state != b"Z" for it in members)
            self._stop_or_kill(members, was_over)
        now, room = time.monotonic(), (self._memory_limit - self._memory) / _FASTEST_GROWTH
        self.next_look = now + max(min(room, _LONGEST_PAUSE), _SHORTEST_PAUSE, 2 * (now - started))

    def _stop_or_kill(self, members: list[Stat], was_over: bool) -> None:
        """Stopping shows where the jail is only if it is over the limit now, and not just was."""
        if not was_over:
            self._stopped_at = time.monotonic()
        is_in_time = time.monotonic() < self._stopped_at + _LONGEST_STOP
        can_wait = is_in_time and self._memory_limit < self._memory < 2 * self._memory_limit + _SLACK
        if not (self._duties.holds_at_limit and can_wait):
            self._family.kill(members)
        elif not was_over:
            self._family.kill(members, signal.SIGSTOP)

    def _count_time(self, inits: list[Stat], members: list[Stat]) -> None:
        """The kernel drops the time of a child whose parent ignores SIGCHLD, so what was seen counts too."""
        seen = {(it.pid, it.started): it.own_ticks for it in members}
        self._ended_ticks += sum(ticks for key, ticks in self._own_ticks.items() if key not in seen)
        self._own_ticks = seen
        self._mapped = {key: it for key, it in self._mapped.items() if key in seen}
        reaped = sum(it.reaped_ticks for it in (*inits, *members))
        self._ticks = max(self._ticks, sum(seen.values()) + max(reaped, self._ended_ticks))

    def _limit_tasks(self, members: list[Stat]) -> None:
        """New threads and vforks have asked. A plain fork has not, and is killed instead of being refused."""
        excess = sum(it.threads for it in members) - self._task_limit
        living = sorted((it for it in members if it.state != b"Z"), key=lambda it: (it.started, it.pid))
        if sum(it.threads for it in living) <= self._task_limit:
            self._excesses = 0
            self._refused_forks += excess > 0
            return
        self._refused_forks += 1
        self._excesses += 1
        self._family.kill(living if self._excesses > 3 else living[max(len(living) - excess, 1) :])

    def _tmpfs_bytes(self) -> int:
        if self._tmpfs is None:
            return 0
        space = os.fstatvfs(self._tmpfs)
        inodes = (space.f_files - space.f_ffree) * folders.BYTES_FOR_A_NAME
        return max((space.f_blocks - space.f_bfree) * space.f_frsize + inodes - self._empty_tmpfs, 0)

    def _file_bytes(self, members: list[Stat]) -> int:
        duties, nameless = self._duties, dict[int, int]()
        ours = ("/memfd:", *[duties.folder] * bool(duties.folder), *folders.PUBLIC * duties.may_litter)
        with self._family.as_member():
            for path, target in self._family.descriptors(members):
                if target.endswith(" (deleted)") and target.startswith(ours):
                    with contextlib.suppress(OSError):
                        if stat.S_ISREG((status := os.stat(path)).st_mode):
                            nameless[status.st_ino] = status.st_blocks * 512
        named = folders.size(duties) if duties.folder else self._tmpfs_bytes()
        return named + sum(nameless.values())

    def _measure(self, members: list[Stat]) -> int:
        """Sets the present use, and returns the most that it is known to have been."""
        if not self._duties.meters_memory:  # a cgroup counts a tmpfs, but not the files in a folder
            self._memory = self._files if self._duties.folder else 0
            return self._memory
        # Without a page fault, no process has grown.
        state = self._files, [(it.pid, it.faults, it.shape) for it in members]
        if state != self._measured[0]:
            borrowers = _borrowers(members)
            with self._family.as_member():
                self._measured = state, *self._sum([it for it in members if it.pid not in borrowers])
        _, self._memory, peak = self._measured
        return peak

    def _sum(self, members: list[Stat]) -> tuple[int, int]:
        private = proportional = shared = highest = 0
        pids = {it.pid for it in members}
        for process in members:
            status, rollup = _sizes(process, "status"), _sizes(process, "smaps_rollup")
            before = self.inherited * process.is_copy
            if "Pss_Anon" in rollup:
                private += max(rollup["Private_Dirty"] - rollup["Pss_Shmem"] - rollup["Pss_File"], 0)
                proportional += rollup["Pss_Anon"] + rollup["SwapPss"]
                shared += rollup["Pss_Shmem"]
            elif "RssAnon" in status:  # it has forbidden others to look into it
                proportional += status["RssAnon"] + status["VmSwap"] - before
                shared += status["RssShmem"]
            if "RssFile" in status:
                # The kernel's high-water mark shows a peak between two looks. It includes mapped files.
                key = process.pid, process.started
                mapped = self._mapped[key] = max(self._mapped.get(key, 0), status["RssFile"])
                if not process.is_copy or process.parent in pids:  # a fork of pytest has its own last look
                    self._most_mapped = max(self._most_mapped, mapped)
                highest = max(highest, min(status["VmHWM"] - mapped - before, process.faults * _PAGE))
        now = max(private, proportional - self.inherited) + max(shared, self._files)
        return now, max(now, highest)
