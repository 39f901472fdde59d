"""Naming the processes in a jail."""

import contextlib
import os

from pytest_jail.text import printable

_MOST_NAMED = 20
_LONGEST_NAME = 200


def descendants(init: int, spared: int | None) -> list[int]:
    """For a jail with no cgroup to ask. Its own /proc usually saves a walk over all the host's processes."""
    with contextlib.suppress(OSError):
        count = sum(name.isdigit() for name in os.listdir(f"/proc/{init}/root/proc"))
        if count <= 1 + os.path.exists(f"/proc/{spared}"):
            return []
    import psutil

    try:
        return [child.pid for child in psutil.Process(init).children(recursive=True)]
    except psutil.Error, ValueError:  # the init is gone, and all else with it
        return []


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
