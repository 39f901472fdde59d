"""What a jail uses, estimated from /proc where there is no cgroup to count it."""

import contextlib
import os
from collections.abc import Iterator

from pytest_jail.sandbox import host

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_RESET_PEAK = 5


def _bytes(path: str, field: str) -> int:
    """A size from one of a process's files, or 0 if the process has ended or is out of reach."""
    try:
        return int(host.fields(path).get(field, "0").split()[0]) << 10
    except OSError:
        return 0


def _processes(init: int) -> Iterator[str]:
    """Each process's directory in the jail's own /proc, the init's first."""
    with contextlib.suppress(OSError):
        proc = f"/proc/{init}/root/proc"
        yield from (f"{proc}/{pid}" for pid in sorted(map(int, filter(str.isdigit, os.listdir(proc)))))


def memory_bytes(init: int) -> int:
    """The pages that the jail's processes have written, and share with nobody."""
    return sum(_bytes(f"{it}/smaps_rollup", "Private_Dirty") for it in _processes(init))


def cpu_seconds(init: int) -> float:
    """The time of the jail's processes, those that have ended too, in steps of a clock tick."""
    ticks = 0
    for directory in _processes(init):
        with contextlib.suppress(OSError):
            after_name = host.read(f"{directory}/stat").rpartition(b")")[2].split()
            user, system, *children = map(int, after_name[11:15])
            ticks += sum(children) + (0 if directory.endswith("/1") else user + system)
    return ticks / _TICKS_PER_SECOND


def inherited_bytes(pid: int) -> int:
    """What a new fork shares with its parent. It may have begun to allocate, so ours is the upper bound."""
    sizes = (_bytes(f"/proc/{it}/status", "RssAnon") for it in (pid, "self"))
    return min(filter(None, sizes), default=0)


def peak_bytes(pid: int) -> int:
    """The most that one process has held in memory, shared pages included."""
    return _bytes(f"/proc/{pid}/status", "VmHWM")


def reset_peak(pid: int) -> None:
    with contextlib.suppress(OSError):
        host.write(f"/proc/{pid}/clear_refs", _RESET_PEAK)
