"""Naming the processes in a jail."""

import contextlib
from collections.abc import Iterable

from pytest_jail.sandbox import host
from pytest_jail.text import printable

_MOST_NAMED = 20
_LONGEST_NAME = 200


def inherited_bytes(pid: int) -> int:
    """What a new fork shares with its parent. It may have begun to allocate, so ours is the upper bound."""
    tables = [host.sizes(it, "status") for it in (pid, "self")]
    return min((it["RssAnon"] for it in tables if "RssAnon" in it), default=0)


def command_lines(pids: list[int]) -> tuple[str, ...]:
    import psutil

    names = []
    for pid in sorted(pids)[:_MOST_NAMED]:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                name = " ".join(process.cmdline()) or process.name()
                names.append(printable(" ".join(name[:_LONGEST_NAME].split())))
    return tuple(names)


def host_pid(own: int, candidates: Iterable[int]) -> int | None:
    """Which of a jail's processes has that number in the jail."""
    for pid in candidates:
        with contextlib.suppress(OSError):
            if host.fields(f"/proc/{pid}/status")["NSpid"].split()[-1] == str(own):
                return pid
    return None
