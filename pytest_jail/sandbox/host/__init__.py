"""Facts about this machine and this process that plans depend on."""

import os
import re
from typing import NamedTuple

from pytest_jail.errors import HostError
from pytest_jail.values import CAPABILITIES

NOBODY = 65534


class HostMount(NamedTuple):
    #: The directory of the file system that is seen at ``point``.
    root: str
    point: str
    type: str
    options: tuple[str, ...]


class Identity(NamedTuple):
    uid: int
    gid: int
    umask: int
    #: Jails need a user namespace of their own.
    rootless: bool
    #: Mounts are made outside the first user namespace, where the kernel allows overlayfs less.
    confined: bool


def read(path: str, dir_fd: int | None = None) -> bytes:
    """A whole file, at a third of ``open``'s cost."""
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        chunks = []
        while chunk := os.read(fd, 16384):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        os.close(fd)


def write(path: str, value: object, dir_fd: int | None = None) -> None:
    """Write to one of the kernel's control files."""
    fd = os.open(path, os.O_WRONLY, dir_fd=dir_fd)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def fields(path: str) -> dict[str, str]:
    """A file of ``Name: value`` lines, such as /proc/meminfo."""
    lines = (line.partition(":") for line in os.fsdecode(read(path)).split("\n"))
    return {name: value.strip() for name, _, value in lines}


def within(path: str, directory: str) -> bool:
    return directory == "/" or path == directory or path.startswith(directory + "/")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field


def mount_table() -> list[HostMount]:
    """The topmost mount at each point."""
    table = {}
    for line in os.fsdecode(read("/proc/self/mountinfo")).split("\n")[:-1]:
        words = line.split(" ")
        mount = HostMount(_unescape(words[3]), _unescape(words[4]), words[-3], tuple(words[-1].split(",")))
        table[mount.point] = mount
    return list(table.values())


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def identity() -> Identity:
    uid, gid = os.geteuid(), os.getegid()
    status = fields("/proc/self/status")
    umask = int(status["Umask"], 8)
    if uid != 0:
        return Identity(uid, gid, umask, rootless=True, confined=True)
    try:
        ranges = [tuple(map(int, line.split())) for line in read("/proc/self/uid_map").splitlines()]
    except FileNotFoundError:  # a kernel without user namespaces
        ranges = [(0, 0, 2**32 - 1)]
    has_nobody = any(first <= NOBODY < first + count for first, _, count in ranges)
    if has_nobody and int(status["CapEff"], 16) >> CAPABILITIES.index("SYS_ADMIN") & 1:
        return Identity(uid, gid, umask, rootless=False, confined=ranges != [(0, 0, 2**32 - 1)])
    if os.stat("/etc").st_uid == 0:
        # A user namespace would start, but its jails could read all of root's files.
        raise HostError(
            "cannot create namespaces: this process is root without CAP_SYS_ADMIN, as in an unprivileged "
            "container, so it cannot keep root's files from a jail. "
            "Fix: start the container with `docker run --privileged`, or run as an ordinary user."
        )
    return Identity(uid, gid, umask, rootless=True, confined=True)


def in_jail() -> bool:
    try:
        return read("/proc/1/comm") == b"jail-init\n"
    except OSError:
        return False
