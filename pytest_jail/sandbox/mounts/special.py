"""The parts of a jail's tree that are not the host's: /proc, /sys, /dev, and the files that name things."""

import os
import pwd
import stat

from pytest_jail.errors import JailError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.host import Identity
from pytest_jail.sandbox.mounts.tree import Kind, Node, Tree
from pytest_jail.sandbox.spec import Filesystem, Layout, Spec
from pytest_jail.values import User
lazy from pytest_jail.sandbox.network.gates import address_of

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_INERT = ("nosuid", "nodev", "noexec")
_USUAL = Layout(
    filesystems=(
        Filesystem("proc", "/proc", _INERT),
        Filesystem("sysfs", "/sys", (*_INERT, "ro")),
        Filesystem(
            "devpts", "/dev/pts", ("nosuid", "noexec", "newinstance", "ptmxmode=666", "mode=620", "max=256")
        ),
    ),
    masked=(
        *(
            "/proc/acpi",
            "/proc/asound",
            "/proc/interrupts",
            "/proc/kcore",
            "/proc/keys",
            "/proc/latency_stats",
        ),
        *("/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats"),
        *("/sys/firmware", "/sys/devices/virtual/powercap"),
    ),
    read_only=("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"),
)
_LARGEST_TABLE = 16 << 20


def add_filesystems(tree: Tree, spec: Spec, identity: Identity) -> None:
    layout = spec.layout or _USUAL
    wanted = sorted(layout.filesystems, key=lambda it: it.target.count("/"))
    if not any(it.target == "/dev" for it in wanted):
        tree.mount(tree.resolve("/dev"), Node(Kind.EMPTY))
    for filesystem in wanted:
        source = {"proc": "/proc", "sysfs": "/sys"}.get(filesystem.type)
        tree.mount(tree.resolve(filesystem.target), Node(Kind.SPECIAL, source, special=filesystem))
    if not spec.layout:
        tree.mount(tree.resolve("/dev/shm"), Node(Kind.OWN_DIRECTORY))
    for name in _DEVICES:
        tree.mount(tree.resolve(f"/dev/{name}"), Node(Kind.FILE, f"/dev/{name}"), directory=False)
    for name, target in _DEVICE_LINKS.items():
        tree.make(f"/dev/{name}", tree.directory._replace(mode=stat.S_IFLNK | 0o777, content=target.encode()))
    tree.masked += layout.masked
    tree.read_only += layout.read_only
    if not spec.layout and not identity.rootless:
        _keep_root_out_of_proc(tree, spec)


def _keep_root_out_of_proc(tree: Tree, spec: Spec) -> None:
    """Uid 0 owns the kernel's files in /proc. It needs no capability to chmod them for the whole machine."""
    for name in os.listdir("/proc"):
        if not name.isdigit():
            mode = os.lstat(path := f"/proc/{name}").st_mode
            if not stat.S_ISLNK(mode) and path not in (*tree.masked, *tree.read_only):
                (tree.read_only if mode & stat.S_IROTH else tree.masked).append(path)
    tree.masked += ("/proc/tty/driver", "/sys/devices/virtual/dmi", "/sys/kernel/slab")
    if spec.settings.network == "host":  # then the files in each /proc/PID/net are the machine's too
        tree.read_only[:] = ["/proc"]


def add_identity_files(tree: Tree, spec: Spec, user: User, home: str, hostname: str, root: str) -> None:
    """Make the host name, ``localhost`` and the user resolve, and DNS too on the host's network."""
    online = spec.settings.network == "host"
    mounted = {mount.target for mount in spec.settings.mounts or ()}

    def own_file(path: str, content: bytes) -> None:
        if not mounted.intersection((path, "/etc")):
            target = f"{tree.resolve('/etc')}/{os.path.basename(path)}"
            tree.mount(target, Node(Kind.OWN_FILE, content=content), directory=False)

    def made_file(path: str, content: bytes) -> None:
        tree.make(path, tree.directory._replace(mode=stat.S_IFREG | 0o644, content=content), replace=True)

    services = [it for it in spec.settings.connect or () if it.host and it.port and not online]
    named = "".join(f"{address_of(it)}\t{it.host}\n" for it in services)
    hosts = _table("/" if online else root, "/etc/hosts")
    own_file(
        "/etc/hosts",
        f"127.0.0.1\tlocalhost\n{named}127.0.1.1\t{hostname}\n".encode() + (hosts or b"::1\tlocalhost\n"),
    )
    own_file("/etc/hostname", f"{hostname}\n".encode())
    if online and not mounted.intersection(("/etc/resolv.conf", "/etc")):
        made_file("/etc/resolv.conf", _table("/", "/etc/resolv.conf"))
    if "/etc" not in mounted:
        # The user may be unknown to this root, or known only to a service that the jail cannot reach.
        for path, number, rest in (
            ("/etc/passwd", user.uid, f"{user.gid}::{home}:/bin/sh"),
            ("/etc/group", user.gid, ""),
        ):
            lines = _table(root, path).splitlines()
            if not any(line.split(b":")[2:3] == [b"%d" % number] for line in lines):
                made_file(path, b"\n".join([*lines, os.fsencode(f"{_name(user)}:x:{number}:{rest}\n")]))


def _name(user: User) -> str:
    try:
        return pwd.getpwuid(user.uid).pw_name
    except KeyError:
        return "jail"


def _table(root: str, path: str) -> bytes:
    """A file of a root that may be hostile, or nothing."""
    if root != "/":
        alone = Tree(0, 0)
        alone.mount("/", Node(Kind.LAYERED, root))
        path = root + alone.resolve(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    if os.path.getsize(path) > _LARGEST_TABLE:
        raise JailError(f"{path} is larger than {_LARGEST_TABLE >> 20} MiB")
    return host.read(path)
