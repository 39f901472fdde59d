"""Everything about a kind of jail that can be worked out once, and the helper that builds such jails.

    this process ── socket ── helper          in the plan's user and mount namespace, with the staged mounts
         │                      │ clone
         ├───────── socket ── init            PID 1 of one jail; outside the jail's cgroup
         │                      │ spawns, or adopts a fork of this process or of a zygote
         └── socket for each ─ payload        in the cgroup, without privileges; its end is reported here

The init sends back a pidfd of itself and a descriptor of the jail's tmpfs. When the init's socket is shut,
or this process dies, the helper kills the init and removes the cgroups. namespace_plan.py builds such a
jail, and restricted/ one whose init is no PID 1.
"""

import os
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pytest_jail.errors import JailError
from pytest_jail.native import linux, requests
from pytest_jail.native.libseccomp import MASKED_EQ, NOTIFY, Comparison, Rule
from pytest_jail.native.steps import ANYTHING, Program, Register, Step, call, received
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups.base import Cgroups, Write
from pytest_jail.sandbox.host.helper import Helper, write_steps
from pytest_jail.sandbox.mounts.mounting import OverlayPlan
from pytest_jail.sandbox.processes import privileges
from pytest_jail.sandbox.processes.entry import Entry
from pytest_jail.sandbox.processes.seccomp import profile_text, rule
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import DEFAULT_PIDS, Settings
from pytest_jail.values import Rlimit
from pytest_jail.verdicts import Limits

#: Stands in the steps for a jail's name, which names its cgroup, its folder and, by default, its host.
NAME = "jail-" + os.urandom(4).hex()
#: Stands in the steps for a jail's spare uid. The kernel would read it as nobody's.
SPARE_UID = int.from_bytes(os.urandom(4)) << 32 | host.NOBODY
_MOST_AHEAD = 2
#: Where the helper, and each init until its jail is built, holds the run's cgroups.
_FIRST_CGROUP_FD = 40


class Order(NamedTuple):
    """A jail that the helper was asked for."""

    name: str
    socket: requests.Socket
    limits: Limits
    steps: tuple[Step, ...]


class Plan:
    helper: Helper
    entry: Entry
    home: str
    #: Without namespaces, a jail's own folder. Like ``home``, it may hold ``NAME``.
    folder = ""
    overlays: Sequence[OverlayPlan] = ()
    _clone_flags = 0

    def __init__(self, spec: Spec, cgroups: Cgroups) -> None:
        settings = spec.settings
        self.spec, self.cgroups = spec, cgroups
        self.image_variables: dict[str, str] = {}
        #: How many of its jails are in use.
        self.live = 0
        self._orders: deque[Order] = deque()
        self._taken = 0
        self._requests: dict[Limits, tuple[bytes, tuple[Step, ...]]] = {}

        freezes = spec.holds_at_limit and cgroups.version == "v1"  # see holding.py
        unused = () if spec.adjustable else ("io",) if freezes else ("io", "freezer")
        self.controllers = [name for name in cgroups.fds if name not in unused]
        self._cgroup_fds = list(dict.fromkeys(cgroups.fds[name] for name in self.controllers))
        if settings.network == "host" and (ports := [it for it in settings.withhold or () if it.isdigit()]):
            raise JailError(
                f"cannot withhold port {ports[0]}: with network='host' the jail reaches every port"
            )
        # Before the files are read, so that a change in between makes this plan out of date.
        self._versions = _versions(settings)

    def backstops(self) -> list[Rlimit]:
        """Behind the monitor. They cannot follow a limit that changes, so they are far above any."""
        found = []
        if "memory" not in self.cgroups.fds:
            found.append(privileges.bounded("DATA", self.cgroups.memory_ceiling))
        if "pids" not in self.cgroups.fds:
            # The kernel counts a user's tasks outside the jail too, also those in other containers.
            tasks = int(host.read("/proc/loadavg").split()[3].partition(b"/")[2])
            found.append(privileges.bounded("NPROC", tasks + 4 * DEFAULT_PIDS))
        return found

    def task_rules(self) -> tuple[Rule, ...]:
        """A new thread or a vfork asks the monitor. The C library blocks signals during those, but not during
        a plain fork, which a signal would then make fail."""
        if "pids" in self.cgroups.fds:
            return ()
        borrows = Comparison(0, MASKED_EQ, linux.CLONE_VM, linux.CLONE_VM)
        return rule("clone", NOTIFY, borrows), rule("vfork", NOTIFY)

    def _helper_steps(self) -> list[Step]:
        steps = [call("prctl", linux.PR_SET_NAME, "jail-helper"), call("umask", 0)]
        steps += [
            call("dup3", received(it), _FIRST_CGROUP_FD + it, os.O_CLOEXEC)
            for it in range(len(self._cgroup_fds))
        ]
        return steps

    def _build_steps(self, limits: Limits) -> list[Step]:
        """What the init does once the cgroups are made."""
        raise NotImplementedError

    def _open_for_jail(self) -> tuple[int, ...]:
        """Descriptors that those steps receive after the init's socket. The caller closes them."""
        return ()

    def _give_back_pidfd(self) -> list[Step]:
        own = Register(1)
        return [call("getpid", store=own), call("pidfd_open", own, 0, give_back=True)]

    def is_current(self) -> bool:
        """Whether what was read is unchanged."""
        try:
            return _versions(self.spec.settings) == self._versions
        except OSError:
            return False

    def shows(self, path: str) -> bool:
        raise NotImplementedError

    def can_read(self, path: str) -> bool:
        """Whether its jails find the host's own file at that real path, as far as modes let them."""
        return self.shows(path)

    def disk_options(self, limits: Limits) -> dict[str, int]:
        raise NotImplementedError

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
        more = self._open_for_jail()
        ours, theirs = requests.socket_pair()
        try:
            self.helper.send(request.replace(NAME.encode(), name.encode()), [theirs.fileno(), *more])
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
            for fd in more:
                os.close(fd)
        self._orders.append(Order(name, ours, limits, steps))

    def _encode(self, limits: Limits) -> tuple[bytes, tuple[Step, ...]]:
        directories = range(_FIRST_CGROUP_FD, _FIRST_CGROUP_FD + len(self._cgroup_fds))
        build = [call("prctl", linux.PR_SET_NAME, "jail-init")]
        build += [call("mkdirat", fd, NAME, 0o755, to="create a cgroup") for fd in directories]
        for write in self.cgroups.changes(Limits(), limits, holds=self.spec.holds_at_limit):
            build += self._write_steps(write)
        build += self._build_steps(limits)
        # A frozen process does not die, and a throttled one takes its time.
        stop = self._write_steps(self.cgroups.freezer_write(False)) if "freezer" in self.controllers else []
        if self.spec.adjustable or (limits.cpus or 1) < 1:
            for write in self.cgroups.changes(Limits(cpus=1), Limits()) if "cpu" in self.controllers else ():
                stop += self._write_steps(write)
        remove = [call("unlinkat", fd, NAME, linux.AT_REMOVEDIR, tolerate=ANYTHING) for fd in directories]
        building = Program(build)
        codes = building.code, Program(stop).code, Program(remove).code
        return requests.encode(requests.JAIL, *codes, value=self._clone_flags), building.steps

    def _write_steps(self, write: Write) -> list[Step]:
        directory = _FIRST_CGROUP_FD + self._cgroup_fds.index(self.cgroups.fds[write.controller])
        return write_steps(
            directory, f"{NAME}/{write.file}", str(write.value), f"set a limit to {write.value}"
        )

    def close(self) -> None:
        while self._orders:
            self._orders.pop().socket.close()
        self.helper.close()


def _versions(settings: Settings) -> object:
    """Differs once the seccomp profile has been edited, the root's image replaced, or a socket made."""
    root = None
    if settings.rootfs:
        from pytest_jail.sandbox.images import image_version

        root = image_version(settings.rootfs)
    sockets = [os.path.exists(it.host) for it in settings.connect or () if not it.port]
    return profile_text(settings.seccomp), root, sockets
