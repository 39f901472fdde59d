"""An open jail without namespaces. Each fork in it has a keeper, which is one more init."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Mapping

from pytest_jail.errors import JailError
from pytest_jail.native import linux, requests
from pytest_jail.sandbox.host.failures import failure
from pytest_jail.sandbox.monitor import folders
from pytest_jail.sandbox.monitor.orders import Duties
from pytest_jail.sandbox.observing import Overlay
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.plan import NAME, SPARE_UID
from pytest_jail.sandbox.processes.init import Init
from pytest_jail.sandbox.restricted import spare_uids
from pytest_jail.sandbox.restricted.restricted_plan import RestrictedPlan
from pytest_jail.values import Service
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.network.gates import address_of


class RestrictedJail(OpenJail):
    _plan: RestrictedPlan

    def _take_over(self, fds: tuple[int, ...]) -> None:
        plan = self._plan
        self._keepers: list[Init] = []
        #: The keepers that are this process's own children.
        self._own_keepers: set[Init] = set()
        self._has_sockets = False
        self._uid, self.folder = os.geteuid(), plan.folder.replace(NAME, self.name)
        if len(fds) < 1 + plan.has_landlock:
            raise failure("open another jail", "", errno.EMFILE)
        self._pidfd, *ruleset = fds
        with contextlib.ExitStack() as stack:
            locks = []
            if plan.has_spare_uid:
                self._uid, lock = spare_uids.claim()
                stack.callback(lock.close)
                locks.append(lock.fileno())
                for part in folders.PARTS:
                    os.chown(f"{self.folder}/{part}", self._uid, self._uid)
            is_online, spare = self.settings.network == "host", self._uid if plan.has_spare_uid else None
            own = self.folder, spare, plan.writable, is_online, not plan.has_landlock, plan.hosts
            duties = Duties._make((*self._duties()[:3], *own, self.spec.holds_pytest, self.spec.by_products))
            self._engage(self._runtime.monitor(), duties, locks)
        self._entry_fds += (*plan.shared_rulesets, *ruleset)
        self._add_line(self._init)

    def _add_line(self, init: Init) -> None:
        for_monitor, for_init = requests.socket_pair()
        with contextlib.closing(for_monitor), contextlib.closing(for_init):
            init.send(requests.encode(requests.LINE), [for_init.fileno()])
            self._tell("root", None, fds=[for_monitor.fileno()])

    def _fill_in(self, code: bytes) -> bytes:
        return (
            super()._fill_in(code).replace(SPARE_UID.to_bytes(8, "little"), self._uid.to_bytes(8, "little"))
        )

    def _check_room(self, fds: Mapping[int, int]) -> None:
        super()._check_room(fds)
        for fd in fds.values() if self._plan.has_spare_uid else ():
            # /dev/stdout opens a pipe anew, by its mode.
            if os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:") and os.fstat(fd).st_uid == os.geteuid():
                os.fchmod(fd, stat.S_IMODE(os.fstat(fd).st_mode) | stat.S_IROTH | stat.S_IWOTH)

    def _way_in(self, passing: contextlib.ExitStack, is_direct: bool) -> tuple[int, list[int]]:
        ours, theirs = requests.socket_pair()
        passing.callback(theirs.close)
        self._keepers.append(keeper := Init(ours))
        if is_direct:
            self._own_keepers.add(keeper)
        self._add_line(keeper)
        passing.callback(os.close, program := requests.open_init_program())
        return requests.HAS_LAST, [ours.fileno(), theirs.fileno(), program]

    def _birthplace(self) -> int | None:
        return None

    def _kill_everything(self) -> None:
        for init in (self._init, *self._keepers):
            init.send(requests.encode(requests.EMPTY))
        for init in (self._init, *self._keepers):
            init.pid = init.reply().value

    def _start_killing(self) -> None:
        """The inits wait for the dead, so a jail that is frozen or slowed is first killed from here."""
        for pid in self.pids():
            self._signal(pid, linux.SIGKILL)

    def _signal(self, pid: int, number: int) -> None:
        if not self.is_closed and abs(pid) > 1:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def dismiss(self) -> None:
        self.kill()

    def _let_go(self) -> None:
        """Nothing else ends its processes at once, and until then they share the host's ports and files."""
        keepers = getattr(self, "_keepers", [])
        if self.paused or (self.limits.cpus or 1) < 1:
            with contextlib.suppress(JailError, OSError):
                self.kill()
        for keeper in keepers:
            with contextlib.suppress(JailError):
                if keeper in self._own_keepers and keeper.pid is None:
                    keeper.send(requests.encode(requests.EMPTY))
                    keeper.pid = keeper.reply().value
            requests.hang_up(keeper.socket)
            if keeper in self._own_keepers and keeper.pid:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(keeper.pid, 0)
        if self._monitor and (
            self.settings.reaches_host() or self._has_sockets or not self._plan.has_landlock
        ):
            with contextlib.suppress(OSError):
                self._monitor.ask(self.name, "close")
        super()._let_go()

    # Ports

    def connect(self, services: Iterable[Service]) -> None:
        addresses: list[tuple[str, int]] = []
        for it in services:
            names = (
                [address_of(it)] if it.host and it.port else [os.path.realpath(it.host)] if it.host else []
            )
            addresses += [(name, it.port) for name in names or ("127.0.0.1", "::1")]
        self._has_sockets = True
        self._tell("services", addresses)

    def disconnect(self) -> None:
        self._tell("services", None)

    def refused_ports(self) -> set[int]:
        with contextlib.suppress(OSError):  # the verdict will say so
            return set(self._ask("refused_ports"))
        return set()

    def has_served(self, port: int) -> bool:
        """The monitor forgets a refusal once the jail listens on that port."""
        return False

    def went_abroad(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._ask("went_abroad"))
        return False

    # Files

    def refused_changes(self) -> dict[str, str]:
        with contextlib.suppress(OSError):  # the verdict will say so
            return dict(self._ask("refused_changes"))
        return {}

    def open_terminal(self) -> tuple[int, int]:
        master, slave = os.openpty()
        os.fchown(slave, self._uid, -1)
        return master, slave

    def _resize(self, limits: Limits) -> None:
        """The monitor has been told."""

    def is_disk_full(self) -> bool:
        return self.file_bytes() > (self.limits.disk_bytes or 2**63)

    def file_bytes(self) -> int:
        return self.reading().file_bytes

    def waiting_times(self, pid: int) -> str:
        return f"/proc/{pid}/schedstat"

    def overlays(self) -> tuple[Overlay, ...]:
        with self._lock:
            for path in () if self._overlays else (f"{self.folder}/{it}" for it in sorted(folders.PARTS)):
                self._fds.append(os.open(path, os.O_PATH | os.O_DIRECTORY))
                self._overlays += (Overlay(path, self._fds[-1], ()),)
            return self._overlays
