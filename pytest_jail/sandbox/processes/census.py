"""Naming the processes in a jail."""

import contextlib

from pytest_jail.sandbox import host
from pytest_jail.text import printable

_MOST_NAMED = 20
_LONGEST_NAME = 200


def inherited_bytes(pid: int) -> int:
    """What a new fork shares with its parent. It may have begun to allocate, so ours is the upper bound."""
    tables = [sizes(it, "status") for it in (pid, "self")]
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


def sizes(process: int | str, file: str) -> dict[str, int]:
    """The lines of a file in /proc that give a size, in bytes. Empty if the process has ended."""
    try:
        lines = map(bytes.split, host.read(f"/proc/{process}/{file}").split(b"\n"))
    except OSError:
        return {}
    return {
        it[0][:-1].decode(): int(it[1]) << 10
        for it in lines
        if len(it) == 3 and it[2] == b"kB" and it[1].isdigit()
    }


def freed_bytes(pid: int) -> int:
    """How far a process is below the most that it has held."""
    status = sizes(pid, "status")
    return status.get("VmHWM", 0) - status.get("VmRSS", 0)
