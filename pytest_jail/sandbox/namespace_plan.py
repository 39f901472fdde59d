"""The plan for jails with namespaces."""

import contextlib
import os
import struct

from pytest_jail.errors import JailError
from pytest_jail.native import linux
from pytest_jail.native.steps import ANYTHING, Program, Register, Step, call, received
from pytest_jail.sandbox import host, network
from pytest_jail.sandbox.cgroups.base import Cgroups
from pytest_jail.sandbox.host import Identity
from pytest_jail.sandbox.host.helper import Helper, write_steps
from pytest_jail.sandbox.mounts import mounting
from pytest_jail.sandbox.mounts.own_cgroups import own_cgroup_steps
from pytest_jail.sandbox.mounts.tree import Kind, Node
from pytest_jail.sandbox.mounts.view import View, barrier
from pytest_jail.sandbox.plan import NAME, Plan
from pytest_jail.sandbox.processes import privileges
from pytest_jail.sandbox.processes.entry import Entry, Restraints
from pytest_jail.sandbox.spec import Spec
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.images import variables

_PAGE = os.sysconf("SC_PAGE_SIZE")
_SOCKET, _UP = Register(1), struct.pack("16sH22x", b"lo", linux.IFF_UP)
_LOOPBACK_UP = [
    call("socket", linux.AF_INET, linux.SOCK_DGRAM, store=_SOCKET, to="bring the loopback up"),
    call("ioctl", _SOCKET, linux.SIOCSIFFLAGS, _UP, to="bring the loopback up"),
]


class NamespacePlan(Plan):
    _clone_flags = linux.CLONE_NEWPID

    def __init__(self, spec: Spec, identity: Identity, cgroups: Cgroups) -> None:
        super().__init__(spec, cgroups)
        host.check_root_is_kept_out(identity)
        settings = spec.settings
        self._own_network = settings.network != "host"
        self._can_pivot = identity.can_pivot
        #: Root without CAP_NET_ADMIN cannot bring the loopback of a new network up.
        self._borrows_network = self._own_network and not (identity.rootless or identity.has("NET_ADMIN"))
        self._init_steps = privileges.init_steps(identity)
        user = privileges.jail_user(settings, identity)
        view = View(spec, identity, user, settings.hostname or NAME)
        self.home, self._tree = view.home, view.tree
        if view.rootfs and not spec.layout:  # a bundle lists its own
            self.image_variables = variables.load(view.rootfs)
        nodes = view.tree.nodes.values()
        self._sources = {it.source: _inode(it.source) for it in nodes if it.source and _may_change(it)}
        self._own_bytes = sum(
            len(it.content) // _PAGE * _PAGE + _PAGE for it in nodes if it.kind is Kind.OWN_FILE
        )
        self._default_size = 2 * host.physical_memory()

        with contextlib.ExitStack() as undo, contextlib.ExitStack() as borrowed:
            self.helper = Helper()
            undo.callback(self.helper.close)  # enter_context imports inspect, which takes 8 ms
            fds = list(self._cgroup_fds)

            def id_map(node: Node) -> Register:
                fds.append(_swap_owners(node))
                borrowed.callback(os.close, fds[-1])
                return received(len(fds) - 1)

            shown = {} if spec.layout else cgroups.shown(self.controllers)
            own_cgroups = own_cgroup_steps(
                shown, NAME, has_high=spec.holds_at_limit and "memory" in cgroups.fds
            )
            self._mounts = mounting.Mounts(view.tree, identity, self._own_network, id_map, own_cgroups)
            self.overlays = self._mounts.overlays
            self.helper.run(Program(self._staging_steps(identity, user.uid, user.gid)), fds)
            cgroup_mounts = [
                step
                for node in nodes
                if node.special and node.special.type == "cgroup"
                for step in cgroups.mount_steps(node.target, self.controllers)
            ]
            # The filter that asks the monitor kills calls of other ABIs, as only the default one does.
            restraints = Restraints(self.task_rules() if settings.seccomp in (None, "default") else ())
            joining = cgroups, self._cgroup_fds, NAME
            self.entry = Entry(
                spec, view.tree, identity, *joining, self.backstops(), cgroup_mounts, restraints
            )
            undo.pop_all()

    def _staging_steps(self, identity: Identity, uid: int, gid: int) -> list[Step]:
        steps = self._helper_steps()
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
        """Whether the host's paths still lead to what was staged, too."""
        try:
            return (
                all(_inode(path) == inode for path, inode in self._sources.items()) and super().is_current()
            )
        except OSError:
            return False

    def shows(self, path: str) -> bool:
        return self._tree.peek(self._tree.resolve(path)) is not None

    def can_read(self, path: str) -> bool:
        node = self._tree.showing(path)
        return node is not None and not (node.guarded and barrier(path))

    def _build_steps(self, limits: Limits) -> list[Step]:
        build = self._namespace_steps()
        options = ",".join(f"{name}={value}" for name, value in self.disk_options(limits).items())
        flags = linux.MS_NOSUID | linux.MS_NODEV
        build.append(
            call("mount", "tmpfs", mounting.OWN, "tmpfs", flags, f"mode=755,{options}", to="mount tmpfs")
        )
        build += [*self._mounts.each, *self._sysctl_steps(), *self._mounts.sealing]
        build += self._init_steps
        build += self._give_back_pidfd()
        build.append(
            call("openat", linux.AT_FDCWD, mounting.OWN, os.O_RDONLY | os.O_DIRECTORY, give_back=True)
        )
        build += network.tap_steps() if self.spec.holds_pytest and self._own_network else ()
        is_read_only = bool(self.spec.layout and self.spec.layout.read_only_root)
        build += mounting.pivot_steps(read_only=is_read_only, can_pivot=self._can_pivot)
        return build

    def _namespace_steps(self) -> list[Step]:
        flags = linux.CLONE_NEWNS | linux.CLONE_NEWUTS | linux.CLONE_NEWIPC
        hostname = self.spec.settings.hostname or NAME
        makes_network = self._own_network and not self._borrows_network
        return [
            call("unshare", flags | linux.CLONE_NEWNET * makes_network, to="create namespaces"),
            call("sethostname", hostname, len(hostname), to="set the host name"),
            *_LOOPBACK_UP * makes_network,
            *[call("setns", received(1), linux.CLONE_NEWNET, to="create namespaces")] * self._borrows_network,
        ]

    def _open_for_jail(self) -> tuple[int, ...]:
        """A network that belongs to a user namespace of nobody's, over which the jail has no power."""
        if not self._borrows_network:
            return ()
        own = Register(2)
        with Helper() as holder:
            steps = [
                call("openat", linux.AT_FDCWD, "/proc/self/ns", os.O_PATH, store=own),
                call("setresgid", *[host.NOBODY] * 3, to="change the group"),
                call("setresuid", *[host.NOBODY] * 3, to="change the user"),
                call("unshare", linux.CLONE_NEWUSER | linux.CLONE_NEWNET, to="create a user namespace"),
                *_LOOPBACK_UP,
                call("openat", own, "net", os.O_RDONLY, give_back=True, to="create namespaces"),
            ]
            return holder.run(Program(steps))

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


def _may_change(node: Node) -> bool:
    return node.kind in (
        Kind.FRESH,
        Kind.LAYERED,
        Kind.WRITE_THROUGH,
        Kind.FILE,
    ) and not node.target.startswith("/dev/")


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
