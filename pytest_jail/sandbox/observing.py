"""What can be seen of a jail's files and its network from outside."""

import os
import time
from typing import NamedTuple

from pytest_jail.native import linux
from pytest_jail.native.steps import Program, call
from pytest_jail.sandbox import network
from pytest_jail.sandbox.metering import Metered
from pytest_jail.sandbox.plan import Order, Plan
from pytest_jail.sandbox.processes.init import Init
from pytest_jail.sandbox.spec import Spec

#: A file's times come from a clock that lags by up to this much.
_COARSEST_TICK_NS = 20_000_000


class Overlay(NamedTuple):
    target: str
    #: A descriptor that the jail owns. Its content is hostile.
    upper: int
    #: Directories on the host, top first.
    lowers: tuple[str, ...]


class Observed(Metered):
    """The part of an open jail that changes nothing in it."""

    #: Descriptors of the file system that takes its writes, and of sockets that hear refused connections.
    _layer: int
    _taps: list[int]

    def __init__(self, spec: Spec, plan: Plan, order: Order) -> None:
        super().__init__(plan.cgroups, order.name, order.limits, holds=spec.holds_at_limit)
        self.spec, self.settings, self.image_variables = spec, spec.settings, plan.image_variables
        self._plan, self._init = plan, Init(order.socket)
        self._unroutable = 0
        self._opened_ns = time.time_ns()
        self._fds: list[int] = []
        self._root: int | None = None
        self._overlays: tuple[Overlay, ...] = ()

    def refused_ports(self) -> set[int]:
        """Since the last call. Empty unless the spec ``holds_pytest``."""
        return {port for tap in self._taps for port in network.refused_ports(tap)}

    def refused_changes(self) -> dict[str, str]:
        """Without namespaces: each file that it has tried to change since the last call, and the program."""
        return {}

    def has_served(self, port: int) -> bool:
        return network.has_served(self.pid, port)

    def went_abroad(self) -> bool:
        """Whether it has tried to reach another host since the last call, a name server included."""
        before, self._unroutable = self._unroutable, network.unroutable_packets(self.pid)
        return self._unroutable > before

    def can_read(self, path: str) -> bool:
        """Whether it could read the host's file at that real path."""
        is_open = os.stat(path).st_mode & 0o004 or (
            os.stat(path).st_uid == os.geteuid() and not self.settings.user
        )
        return bool(is_open) and self._plan.can_read(path)

    def file_bytes(self) -> int:
        space = os.fstatvfs(self._layer)
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def waiting_times(self, pid: int) -> str:
        """The path of a process's ``schedstat``."""
        return f"/proc/self/fd/{self.root()}/proc/{pid}/schedstat"

    def predates(self, path: str) -> bool:
        """Whether the host's file at ``path`` may be newer than this jail.

        A directory that the jail has made hides one that the host makes later, whose files then look deleted.
        """
        try:
            return os.lstat(path).st_ctime_ns > self._opened_ns - _COARSEST_TICK_NS
        except OSError:
            return False

    def shows(self, path: str) -> bool:
        """Whether a jail of this kind begins with something at that path."""
        return self._plan.shows(path)

    def is_disk_full(self) -> bool:
        space = os.fstatvfs(self._layer)
        return not space.f_bavail or not space.f_favail

    def root(self) -> int:
        """The jail's own view of ``/``. The jail owns the descriptor, and its content is hostile."""
        with self._lock:
            if self._root is None:
                opening = call("openat", linux.AT_FDCWD, "/", os.O_PATH | os.O_DIRECTORY, give_back=True)
                self._fds += self._init.run(Program([opening]))
                self._root = self._fds[-1]
            return self._root

    def overlays(self) -> tuple[Overlay, ...]:
        """The directories whose writes land in the jail's layer, outermost first."""
        with self._lock:
            if not self._overlays:
                staging = f"/proc/{self._plan.helper.pid}/root"
                for target, upper, lowers in self._plan.overlays:
                    self._fds.append(os.open(upper, os.O_PATH | os.O_DIRECTORY, dir_fd=self._layer))
                    paths = tuple(source or staging + staged for source, staged in lowers)
                    self._overlays += (Overlay(target, self._fds[-1], paths),)
            return self._overlays
