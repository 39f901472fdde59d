"""Everything about a kind of jail that can be worked out once, and the helper that builds such jails.

    this process ── socket ── helper          in the plan's user and mount namespace, with the staged mounts
         │                      │ clone
         ├───────── socket ── init            PID 1 of one jail; outside the jail's cgroup
         │                      │ spawns, or adopts a fork of this process or of a zygote
         └── socket for each ─ payload        in the cgroup, without privileges; its end is reported here

The init sends back a pidfd of itself and a descriptor of the jail's tmpfs. When the init's socket is shut,
or this process dies, the helper kills the init and removes the cgroups.
"""

import contextlib
import os
import struct
from collections import deque
from typing import NamedTuple

from pytest_jail.errors import JailError
from pytest_jail.native import linux, requests
from pytest_jail.native.steps import ANYTHING, Program, Register, Step, call, received
from pytest_jail.sandbox import host, network
from pytest_jail.sandbox.cgroups.base import Cgroups, Write
from pytest_jail.sandbox.host import Identity
from pytest_jail.sandbox.host.helper import Helper, write_steps
from pytest_jail.sandbox.limits import default_memory
from pytest_jail.sandbox.mounts import mounting
from pytest_jail.sandbox.mounts.tree import Kind, Node
from pytest_jail.sandbox.mounts.view import View
from pytest_jail.sandbox.processes import privileges
from pytest_jail.sandbox.processes.entry import Entry
from pytest_jail.sandbox.processes.seccomp import profile_text
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import DEFAULT_PIDS, Settings
from pytest_jail.verdicts import Limits

#: Stands in the steps for a jail's name, which names its cgroup and, by default, its host.
NAME = "jail-" + os.urandom(4).hex()
_MOST_AHEAD = 2
_PAGE = os.sysconf("SC_PAGE_SIZE")
#: Where the helper, and each init until its jail is built, holds the run's cgroups.
_FIRST_CGROUP_FD = 40


class Order(NamedTuple):
    """A jail that the helper was asked for."""

    name: str
    socket: requests.Socket
    limits: Limits
    steps: tuple[Step, ...]


class Plan:
    def __init__(self, spec: Spec, identity: Identity, cgroups: Cgroups) -> None:
        settings = spec.settings
        self.spec, self.cgroups = spec, cgroups
        #: How many of its jails are in use.
        self.live = 0
        self._orders: deque[Order] = deque()
        self._taken = 0
        self._requests: dict[Limits, tuple[bytes, tuple[Step, ...]]] = {}

        unused = () if spec.adjustable else ("freezer", "io")
        self.controllers = [name for name in cgroups.fds if name not in unused]
        self._cgroup_fds = list(dict.fromkeys(cgroups.fds[name] for name in self.controllers))
        self._own_network = settings.network != "host"
        if not self._own_network and (ports := [it for it in settings.withhold or () if it.isdigit()]):
            raise JailError(
                f"cannot withhold port {ports[0]}: with network='host' the jail reaches every port"
            )
        self._init_steps = privileges.init_steps(identity)
        # Before the files are read, so that a change in between makes this plan out of date.
        self._versions = _versions(settings)
        user = privileges.jail_user(settings, identity)
        view = View(spec, identity, user, settings.hostname or NAME)
        self.home, self._tree = view.home, view.tree
        nodes = view.tree.nodes.values()
        self._sources = {it.source: _inode(it.source) for it in nodes if it.source and _may_change(it)}
        self._own_bytes = sum(
            len(it.content) // _PAGE * _PAGE + _PAGE for it in nodes if it.kind is Kind.OWN_FILE
        )
        self._default_size = 2 * host.physical_memory()
        fallbacks = []
        if "memory" not in cgroups.fds:
            self._default_size = default_memory(cgroups, spec.sharers)
            fallbacks.append(privileges.bounded("DATA", self._default_size))
        if "pids" not in cgroups.fds:
            fallbacks.append(privileges.bounded("NPROC", DEFAULT_PIDS))

        with contextlib.ExitStack() as undo, contextlib.ExitStack() as borrowed:
            self.helper = Helper()
            undo.callback(self.helper.close)  # enter_context imports inspect, which takes 8 ms
            fds = list(self._cgroup_fds)

            def id_map(node: Node) -> Register:
                fds.append(_swap_owners(node))
                borrowed.callback(os.close, fds[-1])
                return received(len(fds) - 1)

            self._mounts = mounting.Mounts(view.tree, identity, self._own_network, id_map)
            self.overlays = self._mounts.overlays
            self.helper.run(Program(self._helper_steps(identity, user.uid, user.gid)), fds)
            cgroup_mounts = [
                step
                for node in nodes
                if node.special and node.special.type == "cgroup"
                for step in cgroups.mount_steps(node.target, self.controllers)
            ]
            self.entry = Entry(
                spec, view.tree, identity, cgroups, self._cgroup_fds, NAME, fallbacks, cgroup_mounts
            )
            undo.pop_all()

    def _helper_steps(self, identity: Identity, uid: int, gid: int) -> list[Step]:
        steps = [call("prctl", linux.PR_SET_NAME, "jail-helper"), call("umask", 0)]
        steps += [
            call("dup3", received(it), _FIRST_CGROUP_FD + it, os.O_CLOEXEC)
            for it in range(len(self._cgroup_fds))
        ]
        if identity.rootless:
            steps.append(call("unshare", linux.CLONE_NEWUSER, to="create a user namespace"))
            maps = {
                "setgroups": "deny",
                "uid_map": f"{uid} {identity.uid} 1",
                "gid_map": f"{gid} {identity.gid} 1",
            }
            for file, value in maps.items():
                steps += write_steps(linux.AT_FDCWD, f"/proc/self/{file}", value, "create a user namespace")
        # A network namespace of its own gives the helper a sysfs that shows none of the host's interfaces.
        flags = linux.CLONE_NEWNS | (linux.CLONE_NEWNET if self._own_network else 0)
        return [*steps, call("unshare", flags, to="create namespaces"), *self._mounts.shared]

    def is_current(self) -> bool:
        """Whether the host's paths still lead to what was staged, and what was read is unchanged."""
        try:
            staged = all(_inode(path) == inode for path, inode in self._sources.items())
            return staged and _versions(self.spec.settings) == self._versions
        except OSError:
            return False

    def shows(self, path: str) -> bool:
        return self._tree.peek(self._tree.resolve(path)) is not None

    def take(self, limits: Limits) -> Order:
        """The next jail, which may have been prepared with other limits. A plan in steady use works ahead."""
        while len(self._orders) <= min(self._taken, _MOST_AHEAD):
            self._order(limits)
        self._taken += 1
        return self._orders.popleft()

    def _order(self, limits: Limits) -> None:
        if limits not in self._requests:
            if len(self._requests) > 32:
                self._requests.clear()
            self._requests[limits] = self._encode(limits)
        request, steps = self._requests[limits]
        name = "jail-" + os.urandom(4).hex()
        ours, theirs = requests.socket_pair()
        try:
            self.helper.send(request.replace(NAME.encode(), name.encode()), [theirs.fileno()])
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        self._orders.append(Order(name, ours, limits, steps))

    def _encode(self, limits: Limits) -> tuple[bytes, tuple[Step, ...]]:
        directories = range(_FIRST_CGROUP_FD, _FIRST_CGROUP_FD + len(self._cgroup_fds))
        build = [call("prctl", linux.PR_SET_NAME, "jail-init")]
        build += [call("mkdirat", fd, NAME, 0o755, to="create a cgroup") for fd in directories]
        for write in self.cgroups.writes(Limits(), limits):
            build += self._write_steps(write)
        build += self._namespace_steps()
        options = ",".join(f"{name}={value}" for name, value in self.disk_options(limits).items())
        flags = linux.MS_NOSUID | linux.MS_NODEV
        build.append(
            call("mount", "tmpfs", mounting.OWN, "tmpfs", flags, f"mode=755,{options}", to="mount tmpfs")
        )
        build += [*self._mounts.each, *self._sysctl_steps(), *self._mounts.sealing]
        build += self._init_steps
        build.append(call("pidfd_open", 1, 0, give_back=True))
        build.append(
            call("openat", linux.AT_FDCWD, mounting.OWN, os.O_RDONLY | os.O_DIRECTORY, give_back=True)
        )
        build += network.tap_steps() if self.spec.tapped and self._own_network else ()
        build += mounting.pivot_steps(read_only=bool(self.spec.layout and self.spec.layout.read_only_root))
        # A frozen process does not die, and a throttled one takes its time.
        stop = self._write_steps(self.cgroups.freezer_write(False)) if "freezer" in self.controllers else []
        if self.spec.adjustable or (limits.cpus or 1) < 1:
            for write in self.cgroups.writes(Limits(cpus=1), Limits()) if "cpu" in self.controllers else ():
                stop += self._write_steps(write)
        remove = [call("unlinkat", fd, NAME, linux.AT_REMOVEDIR, tolerate=ANYTHING) for fd in directories]
        building = Program(build)
        codes = building.code, Program(stop).code, Program(remove).code
        return requests.encode(requests.JAIL, *codes, value=linux.CLONE_NEWPID), building.steps

    def _write_steps(self, write: Write) -> list[Step]:
        directory = _FIRST_CGROUP_FD + self._cgroup_fds.index(self.cgroups.fds[write.controller])
        return write_steps(
            directory, f"{NAME}/{write.file}", str(write.value), f"set a limit to {write.value}"
        )

    def _namespace_steps(self) -> list[Step]:
        flags = linux.CLONE_NEWNS | linux.CLONE_NEWUTS | linux.CLONE_NEWIPC
        hostname = self.spec.settings.hostname or NAME
        steps = [
            call("unshare", flags | (linux.CLONE_NEWNET if self._own_network else 0), to="create namespaces"),
            call("sethostname", hostname, len(hostname), to="set the host name"),
        ]
        if self._own_network:
            socket, request = Register(1), struct.pack("16sH22x", b"lo", linux.IFF_UP)
            steps += [
                call("socket", linux.AF_INET, linux.SOCK_DGRAM, store=socket, to="bring the loopback up"),
                call("ioctl", socket, linux.SIOCSIFFLAGS, request, to="bring the loopback up"),
            ]
        return steps

    def _sysctl_steps(self) -> list[Step]:
        steps = []
        for name, value in self.spec.settings.sysctl or ():
            if name.startswith("net.") and not self._own_network:
                raise JailError(
                    f"cannot set the sysctl {name}: with network='host' it would change the machine"
                )
            path = mounting.ROOT + self._tree.resolve("/proc/sys") + "/" + name.replace(".", "/")
            if name == "kernel.domainname":  # the file is writable only for the machine's root
                steps.append(
                    call("setdomainname", value, len(os.fsencode(value)), to=f"set the sysctl {name}")
                )
            else:
                steps += write_steps(linux.AT_FDCWD, path, value, f"set the sysctl {name}")
        return steps

    def disk_options(self, limits: Limits) -> dict[str, int]:
        """An empty file costs the kernel about 1 KiB, so the limit bounds their number too."""
        size = limits.disk_bytes or self._default_size
        return {"size": size + self._own_bytes, "nr_inodes": size // 1024 + 16 * len(self._tree.nodes)}

    def close(self) -> None:
        while self._orders:
            self._orders.pop().socket.close()
        self.helper.close()


def _may_change(node: Node) -> bool:
    return node.kind in (
        Kind.FRESH,
        Kind.LAYERED,
        Kind.WRITE_THROUGH,
        Kind.FILE,
    ) and not node.target.startswith("/dev/")


def _versions(settings: Settings) -> object:
    """Differs once the seccomp profile has been edited, the root's image replaced, or a socket made."""
    root = None
    if settings.rootfs:
        from pytest_jail.sandbox.images import image_version

        root = image_version(settings.rootfs)
    sockets = [os.path.exists(it.host) for it in settings.connect or () if not it.port]
    return profile_text(settings.seccomp), root, sockets


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _swap_owners(node: Node) -> int:
    """A user namespace that exchanges the ids of a directory's owner with those that are to adopt it."""
    assert node.source and node.adopted_by
    status = os.stat(node.source)
    with Helper() as holder:
        holder.run(Program([call("unshare", linux.CLONE_NEWUSER, tolerate=ANYTHING)]))
        for file, ids in zip(
            ("uid_map", "gid_map"),
            zip((status.st_uid, status.st_gid), node.adopted_by, strict=True),
            strict=True,
        ):
            low, high = sorted(ids)
            ranges = {(0, 0, low), (low, high, 1), (low + 1, low + 1, high - low - 1), (high, low, 1)}
            ranges.add((high + 1, high + 1, 2**32 - 2 - high))
            # Without user namespaces this fails, as does the mapping of the mount, which tolerates that.
            with contextlib.suppress(PermissionError):
                host.write(
                    f"/proc/{holder.pid}/{file}",
                    "\n".join("{} {} {}".format(*it) for it in ranges if it[2] > 0),
                )
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
