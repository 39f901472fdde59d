"""Facts about this machine and this process that plans depend on."""

import errno
import os
import re
from typing import NamedTuple

from pytest_jail.errors import HostError
from pytest_jail.native import portable
from pytest_jail.values import CAPABILITIES

NOBODY = 65534
_FEWEST_DESCRIPTORS = 64
_ALL_IDS = range(2**32 - 1)
#: A mount on or below one of these hides nothing.
_MEANT_FOR_MOUNTS = (
    "/proc/sys/fs/binfmt_misc",
    "/proc/fs/nfsd",
    "/sys/fs/",
    "/sys/kernel/",
    "/sys/firmware/efi/",
)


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
    #: One bit for each that is in effect.
    capabilities: int = 0
    #: Docker's seccomp profile refuses pivot_root even with CAP_SYS_ADMIN.
    can_pivot: bool = True

    def has(self, capability: str) -> bool:
        return bool(self.capabilities >> CAPABILITIES.index(capability) & 1)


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


def heap_bytes() -> int:
    """What this process holds in memory, apart from files and shared memory."""
    _, resident, from_files, *_ = map(int, read("/proc/self/statm").split())
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")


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


def masked_below(top: str) -> list[str]:
    """The mounts that hide parts of /proc or /sys, as in a container."""
    points = (it.point for it in mount_table())
    return [it for it in points if it.startswith(f"{top}/") and not it.startswith(_MEANT_FOR_MOUNTS)]


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def package_home() -> str:
    """The folder from which another Python can import this package."""
    return os.path.abspath(__file__).rsplit("/", __name__.count(".") + 2)[0]


def id_ranges(file: str) -> list[range]:
    """The ids that this user namespace has, from its ``uid_map`` or ``gid_map``."""
    try:
        rows = [tuple(map(int, line.split())) for line in read(f"/proc/self/{file}").splitlines()]
    except FileNotFoundError:  # a kernel without user namespaces
        return [_ALL_IDS]
    return [range(first, first + count) for first, _, count in rows]


def check_basics() -> None:
    """Raise HostError if no kind of jail could start."""
    import resource

    if (most := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) in range(_FEWEST_DESCRIPTORS):
        raise HostError(f"cannot make jails. Cause: only {most} files may be open. Fix: `ulimit -n 1024`.")
    try:
        os.close(portable.pidfd_open(os.getpid()))
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):
            raise HostError(
                f"cannot make jails. Cause: this kernel, which calls itself {os.uname().release}, lacks "
                "pidfd_open, as gVisor and Linux before 5.3 do. Fix: run on Linux 5.10 or later, as under "
                "runc or in the second-generation environment of Cloud Run."
            ) from None


def identity() -> Identity:
    check_basics()
    uid, gid = os.geteuid(), os.getegid()
    status = fields("/proc/self/status")
    found = Identity(uid, gid, int(status.get("Umask", "22"), 8), True, True, int(status["CapEff"], 16))
    if uid == 0 and found.has("SYS_ADMIN") and any(NOBODY in it for it in id_ranges("uid_map")):
        from pytest_jail.native.steps import call_here

        can_pivot = call_here("pivot_root", 0, 0) != -errno.EPERM  # if allowed, it fails with EFAULT
        return found._replace(
            rootless=False, confined=id_ranges("uid_map") != [_ALL_IDS], can_pivot=can_pivot
        )
    return found


def check_root_is_kept_out(who: Identity) -> None:
    """A user namespace would start for root too, but its jails could read all of root's files."""
    if who.uid == 0 and who.rootless and os.stat("/etc").st_uid == 0:
        raise HostError(
            "cannot create namespaces. Cause: this process is root without CAP_SYS_ADMIN, as in a container "
            "with no privileges. Fix: start the container with `--privileged`."
        )


def in_jail() -> bool:
    if re.search(r"/pytest_jail_[0-9a-f]{8}/jail-[0-9a-f]{8}/tmp$", os.environ.get("TMPDIR", "")):
        return True
    try:
        return read("/proc/1/comm") == b"jail-init\n"
    except OSError:
        return False


def sizes(process: int | str, file: str) -> dict[str, int]:
    """The lines of a file in /proc that give a size, in bytes. Empty if the process has ended."""
    try:
        lines = map(bytes.split, read(f"/proc/{process}/{file}").split(b"\n"))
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
