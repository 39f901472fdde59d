"""Removing a run's cgroups and directories: at its end, after its death, or once they are stale.

A run holds a lock on each directory that it made, so a directory that nobody holds is stale.
This module also runs alone after its owner was killed, so it does not import the extension.
"""

import contextlib
import errno
import fcntl
import os
import stat
import sys
import time
from collections.abc import Iterable

from pytest_jail.native import portable
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups import discovery, leaf

#: Temporary files lie below a scratch directory, and some tests split their paths at hyphens.
CGROUP_PREFIX, SCRATCH_PREFIX = "pytest-jail-", "pytest_jail_"
_PATIENCE_SECONDS = 5


def is_run_name(name: str) -> bool:
    prefix, token = name[:-8], name[-8:]
    return prefix in (CGROUP_PREFIX, SCRATCH_PREFIX) and not token.strip("0123456789abcdef")


def claim(path: str, mode: int) -> int:
    """Make a directory and return the descriptor that holds its lock."""
    while True:
        os.mkdir(path, mode)
        # Until it is locked, another run may find it stale and remove it.
        with contextlib.suppress(FileNotFoundError):
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(fd, fcntl.LOCK_SH)
            if os.path.exists(path):
                return fd
            os.close(fd)


def remove_cgroup(path: str) -> None:
    """Kill whatever is in a cgroup or below it, and remove them all."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while os.path.lexists(path):
        try:
            os.rmdir(path)
            return
        except FileNotFoundError:
            return
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        with contextlib.suppress(OSError):  # a helper may be removing the same cgroups
            _kill_members(path)
            for child in [entry.path for entry in os.scandir(path) if entry.is_dir()]:
                remove_cgroup(child)


def _kill_members(path: str) -> None:
    import select
    import signal

    members = host.read(f"{path}/cgroup.procs").split()
    with contextlib.ExitStack() as stack:
        pidfds = {}
        for pid in members[:256]:
            with contextlib.suppress(OSError):
                pidfds[pid] = portable.pidfd_open(int(pid))
                stack.callback(os.close, pidfds[pid])
        # Check membership again after opening the pidfd: the pid might have been reused by an unrelated
        # process.
        doomed = [pidfds[pid] for pid in host.read(f"{path}/cgroup.procs").split() if pid in pidfds]
        for pidfd in doomed:
            with contextlib.suppress(ProcessLookupError):
                portable.pidfd_send_signal(pidfd, signal.SIGKILL)
        with contextlib.suppress(FileNotFoundError):
            host.write(f"{path}/freezer.state", "THAWED")
        if doomed:
            waiter = select.poll()
            waiter.register(doomed[-1], select.POLLIN)
            waiter.poll(100)


def remove_directory(path: str) -> None:
    """Remove a tree of any depth and any modes, holding one descriptor and following no symlink."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        fd = os.open(path, flags)
    except FileNotFoundError:
        return
    try:
        # Each level holds the names still to be removed; the last of them is being worked on.
        levels = [os.listdir(fd)]
        while levels[0]:
            if not levels[-1]:
                levels.pop()
                fd = _step(fd, "..", flags)
                os.rmdir(levels[-1].pop(), dir_fd=fd)
            elif stat.S_ISDIR(os.lstat(name := levels[-1][-1], dir_fd=fd).st_mode):
                os.chmod(name, 0o700, dir_fd=fd)
                fd = _step(fd, name, flags)
                levels.append(os.listdir(fd))
            else:
                os.unlink(levels[-1].pop(), dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(path)


def _step(fd: int, name: str, flags: int) -> int:
    following = os.open(name, flags, dir_fd=fd)
    os.close(fd)
    return following


def remove(paths: Iterable[str]) -> None:
    """Remove a run's cgroups and directories. A failure does not spare the others."""

    def remove_one(path: str) -> None:
        parent = os.path.dirname(path)
        if os.path.exists(f"{parent}/cgroup.procs"):
            remove_cgroup(path)
            leaf.put_back(parent, is_run_name)
        else:
            remove_directory(path)

    with contextlib.ExitStack() as stack:
        for path in reversed(_freezer_first(paths)):
            stack.callback(remove_one, path)


def _freezer_first(paths: Iterable[str]) -> list[str]:
    """On cgroup v1 a frozen process does not die, and so keeps its cgroups in the other hierarchies."""
    return sorted(paths, key=lambda path: not os.path.exists(f"{path}/freezer.state"))


def remove_stale_in(parents: Iterable[str]) -> list[str]:
    runs = []
    for parent in parents:
        with contextlib.suppress(OSError):
            runs += [f"{parent}/{name}" for name in os.listdir(parent) if is_run_name(name)]
    return list(filter(_remove_if_stale, _freezer_first(runs)))


def _remove_if_stale(path: str) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Another user could swap parts of their tree while it is being walked.
        if os.fstat(fd).st_uid != os.geteuid():
            return False
        remove([path])
    except OSError:
        return False
    finally:
        os.close(fd)
    return True


def scratch_parent(*, in_memory: bool) -> str:
    wanted = "/dev/shm" if in_memory else os.environ.get("TMPDIR", "")
    return os.path.realpath(wanted if os.access(wanted, os.W_OK | os.X_OK) else "/tmp")


def remove_stale(cgroup: str | None = None) -> list[str]:
    """Remove what dead runs left below the caller's cgroup, or ``cgroup``, and in temporary directories."""
    parents = {*discovery.locate(cgroup).directories.values()}
    return remove_stale_in([*parents, scratch_parent(in_memory=False), scratch_parent(in_memory=True)])


def last_will(paths: Iterable[str]) -> list[str]:
    """The command that removes ``paths`` when this process no longer can."""
    code = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as it; it.remove(sys.argv[2:])"
    return [sys.executable, "-I", "-S", "-B", "-c", code, host.package_home(), *paths]
