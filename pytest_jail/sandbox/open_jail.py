"""One single-use jail. plan.py has the map of its processes."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from pytest_jail.errors import HostError, JailError
from pytest_jail.native import linux, portable, requests
from pytest_jail.native.steps import MOST_RECEIVED, Program, call
from pytest_jail.sandbox.host.failures import failure, step_failure
from pytest_jail.sandbox.limits import limits_for, require
from pytest_jail.sandbox.observing import Observed
from pytest_jail.sandbox.plan import NAME, Order, Plan
from pytest_jail.sandbox.processes import census, entry
from pytest_jail.sandbox.processes.descriptors import NOTHING_KEPT, Kept
from pytest_jail.sandbox.processes.init import PATIENCE_MILLISECONDS, is_readable
from pytest_jail.sandbox.processes.process import Process
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings
from pytest_jail.values import Service
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.monitor.orders import Duties, Monitor
lazy from pytest_jail.sandbox.network.gates import Forwarder, Gates

_EMPTY = requests.encode(requests.EMPTY)
_START_KILLING = requests.encode(requests.EMPTY, value=1)
#: In a fork: what its parent closes.
_left_behind: list[object] = []
_LOOK_MILLISECONDS = 100
_PLACEHOLDER = NAME.encode()


class Runtime(Protocol):
    """What all of this process's jails share."""

    def release(self, plan: Plan) -> None: ...
    def forwarder(self) -> Forwarder: ...
    def monitor(self) -> Monitor: ...


class OpenJail(Observed):
    """A jail with nothing in it but its init. Any thread may call its methods."""

    def __init__(self, spec: Spec, limits: Limits, plan: Plan, order: Order, runtime: Runtime) -> None:
        super().__init__(spec, plan, order)
        self._runtime = runtime
        self.hostname = spec.settings.hostname or order.name
        self.isolation = plan.spec.settings.isolation or "namespaces"
        #: Without namespaces, the folder that holds all that it writes.
        self.folder = ""
        #: Its home, and the folder that holds its ``tmp``. Any jail of its kind can be given these paths.
        self.home, self.top = plan.home, plan.folder or "/"
        self.paused = False
        self._owner = os.getpid()
        self._entry_fds = [*plan.entry.cgroup_fds]
        self._processes: list[Process] = []
        self._keeps_descriptors = False
        self._gates: Gates | None = None
        try:
            reply = self._init.reply()
            self._fds += reply.fds
            if reply.kind != requests.DONE:
                raise step_failure(order.steps, reply, "create namespaces")
            self._take_over(reply.fds)
            self._watch_memory()
            if limits != order.limits:
                self._set_limits(limits)
            if self.settings.connect or self.settings.publish:
                self.connect(self.settings.connect or ())
                self._publish()
        except BaseException:
            self.close()
            raise

    def _take_over(self, fds: tuple[int, ...]) -> None:
        """The init has built the jail, and given these back."""
        if len(fds) < 2:
            raise failure("open another jail", "", errno.EMFILE)
        self._pidfd, self._layer, *self._taps = fds
        if self.is_estimated or "pids" not in self.cgroups.fds:
            self._engage(self._runtime.monitor(), self._duties(), [self._layer])
            self._tell("root", self.pid, fds=[self._pidfd])

    def _engage(self, monitor: Monitor, duties: Duties, fds: Sequence[int]) -> None:
        super()._engage(monitor, duties, fds)
        self._entry_fds += [monitor.socket.fileno()] * self._plan.entry.asks_monitor

    def _fill_in(self, code: bytes) -> bytes:
        return code.replace(_PLACEHOLDER, self.name.encode())

    def __enter__(self) -> OpenJail:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Have the helper kill the jail and remove it. Neither is waited for."""
        with self._lock:
            if self._init.closed or os.getpid() != self._owner:
                return
            self._let_go()
            # The last process to close the jail's files pays for freeing them. Close ours first, so that the
            # helper does.
            while self._fds:
                os.close(self._fds.pop())
            requests.hang_up(self._init.socket)
            for process in self._processes:
                if process.returncode is None:
                    process.end(None)
            self.cgroups.forget(self.name)
            if self._gates:
                self._gates.close()
        self._runtime.release(self._plan)

    @property
    def is_closed(self) -> bool:
        return self._init.closed

    @property
    def address(self) -> bytes:
        """What a fork needs to know of it: nothing, or that it is monitored, and then its folder."""
        return b"!" + os.fsencode(self.folder) if self._monitor else b""

    def require_namespaces(self, wish: str) -> None:
        if self.folder:
            raise HostError(
                f'{wish} needs namespaces, and the isolation is "{self.isolation}". '
                "Fix: `pytest-jail doctor` says what would bring them back."
            )

    # Ports

    def connect(self, services: Iterable[Service]) -> None:
        """Open the way to more of the host's TCP ports. A name or a socket's path must be in the spec too."""
        if self.settings.network != "host":
            with self._lock:
                self._own_gates().connect(it for it in services if it.port)

    def disconnect(self) -> None:
        if self._gates:
            self._gates.close(at_once=True)

    def _publish(self) -> None:
        if self.settings.publish:
            namespaces = self._plan.entry.namespaces & (linux.CLONE_NEWUSER | linux.CLONE_NEWNET)
            self._own_gates().publish(self.settings.publish, self._pidfd, namespaces)

    def _own_gates(self) -> Gates:
        self._gates = self._gates or Gates(self._init.open_socket, self._runtime.forwarder)
        return self._gates

    # Starting processes

    def fork(
        self, *, env: Mapping[str, str], cwd: str, fds: Mapping[int, int], keep: Kept = NOTHING_KEPT
    ) -> Process | None:
        """Fork this process into the jail. Returns None in the child, which must end with ``os._exit``.

        ``fds`` maps numbers in the jail to descriptors here. Those in ``keep`` stay, and the spec must name
        its paths. Every other one becomes /dev/null.
        """
        from pytest_jail.sandbox.mounts import host_libraries
        from pytest_jail.sandbox.processes import forking

        process = self.invite(
            lambda request, passed: forking.fork(request, passed, env), cwd, fds, keep, None
        )
        if process is None:
            forking.move_into(self.address)
            if self.settings.rootfs:
                host_libraries.load_host_libraries()
        return process and self.admit(process)

    def invite(
        self,
        forker: Callable[[bytes, list[int]], bool | None],
        cwd: str,
        fds: Mapping[int, int],
        keep: Kept = NOTHING_KEPT,
        note: bytes | None = b"",
    ) -> Process | None:
        """Ask for a fork, which is of no use before ``admit``. ``note`` is for a fork server's Python.

        ``forker`` carries the request out, or sends it on. If it returns True, this is the fork.
        """
        self._keeps_descriptors |= bool(keep.fds)
        way = self._plan.entry
        before, after = way.for_fork(tuple(fds), keep, cwd)
        with self._lock:
            self._check_room(fds)
            ours, theirs = requests.socket_pair(with_sender=True)
            process = self._adopt(ours, 0)
            process.steps = before, after
            with contextlib.ExitStack() as passing:
                passing.callback(theirs.close)
                flags, last = self._way_in(passing, note is None)
                passed = [theirs.fileno(), *self._entry_fds, *fds.values(), ours.fileno(), *last]
                first, second, third = map(self._fill_in, (before.code, after.code, note or b""))
                if forker(requests.encode(requests.FORK, first, second, third, flags), passed):
                    _left_behind.append(passing.pop_all())  # their numbers may be other files' by now
                    return None
        return process

    def _way_in(self, passing: contextlib.ExitStack, is_direct: bool) -> tuple[int, list[int]]:
        """A request's flags and its last three descriptors, as fork.c takes them."""
        flags, last = self._plan.entry.namespaces, [self._init.socket.fileno(), self._pidfd]
        if (cgroup := self._birthplace()) is None:
            return flags, [*last, self._pidfd]
        passing.callback(os.close, cgroup)
        return flags | requests.HAS_LAST, [*last, cgroup]

    def _birthplace(self) -> int | None:
        return self.cgroups.birthplace(self.name)

    def admit(self, process: Process) -> Process:
        """Wait until an invited process is in the jail."""
        if self.hold:  # a limit may be too low to start under
            for _ in range(PATIENCE_MILLISECONDS // _LOOK_MILLISECONDS):
                if is_readable(process.fileno(), _LOOK_MILLISECONDS):
                    break
                self.hold.let_die()
        reply = self._init.reply(process.socket)
        if reply.kind == requests.FAILED:
            steps = [step for program in process.steps for step in program.steps]
            blame = "fork into the jail" if reply.step == -1 else "detach from the host's Python executable"
            raise step_failure(steps, reply, blame)
        if reply.kind == requests.EXITED:  # a limit too low to start under
            process.end(reply)
        else:
            process.pid, process.host_pid = reply.value, reply.sender
            if self.is_estimated:
                process.inherited_bytes = census.inherited_bytes(reply.sender)
            self._tell("start", process.inherited_bytes, False)
        return process

    def spawn(
        self,
        argv: Sequence[str | bytes],
        *,
        env: Mapping[str, str],
        cwd: str,
        fds: Mapping[int, int],
        umask: int | None = None,
        terminal: bool = False,
        as_init: bool = False,
    ) -> Process:
        """Start a command that has nothing of this process's. Raises OSError as subprocess would.

        ``terminal`` makes descriptor 0 its controlling terminal. ``as_init`` makes it PID 1, after which the
        jail starts nothing else and ends with it.
        """
        way = self._plan.entry
        umask = way.umask if umask is None else umask
        if as_init:
            self.require_namespaces("a command as PID 1")
        with self._lock:
            self._check_room(fds)
            program = way.for_command(
                tuple(argv), tuple(env.items()), cwd, tuple(fds), umask, terminal, as_init, not self.used
            )
            code = self._fill_in(program.code)
            self._tell("start", 0, as_init)
            ours, theirs = requests.socket_pair()
            try:
                with contextlib.ExitStack() as stack:
                    stack.callback(theirs.close)
                    passed, birthplace = [theirs.fileno(), *self._entry_fds, *fds.values()], -1
                    if not as_init and (cgroup := self._birthplace()) is not None:
                        stack.callback(os.close, cgroup)
                        passed[1], birthplace = cgroup, 1
                    self._init.send(
                        requests.encode(requests.RUN if as_init else requests.SPAWN, code, value=birthplace),
                        passed,
                    )
                self.used = True
                reply = self._init.await_exec(ours) if as_init else self._init.reply()
                if reply:
                    entry.check_start(program, reply, started=reply.kind == requests.DONE and not as_init)
            except BaseException:
                ours.close()
                raise
            if reply:
                return self._adopt(ours, reply.value)
            ours.close()
            process = self._adopt(requests.Socket(os.dup(self._init.socket.fileno())), 1)
            process.host_pid = self.pid
            return process

    def _check_room(self, fds: Mapping[int, int]) -> None:
        self._init.check_open()
        if self.paused:
            raise JailError("the jail is paused; resume it before starting a process")
        if len(fds) > MOST_RECEIVED - 16:
            raise JailError(f"cannot pass more than {MOST_RECEIVED - 16} descriptors into a jail")

    def _adopt(self, socket: requests.Socket, pid: int) -> Process:
        self.used = True
        process = Process(socket, pid, None, self._signal)
        self._processes = [*(it for it in self._processes if it.returncode is None), process]
        return process

    def open_terminal(self) -> tuple[int, int]:
        """A master and its slave from the jail's own devpts, for the caller to close."""
        with self._lock:
            master, slave = self._init.open_terminal()
        if self.settings.user and os.geteuid() == 0:
            with contextlib.suppress(OSError):  # in a user namespace it is the jail's user's already
                os.fchown(slave, self.settings.user.uid, -1)
        return master, slave

    # Controlling what runs

    def _signal(self, pid: int, number: int) -> None:
        with self._lock:
            if self._init.closed:
                return
            if self._init.replaced:
                with contextlib.suppress(ProcessLookupError):
                    portable.pidfd_send_signal(self._pidfd, number)
            else:
                with contextlib.suppress(JailError):  # the init's death has killed the process already
                    self._init.run(Program([call("kill", pid, number, tolerate=[errno.ESRCH])]))

    def kill(self) -> None:
        """Kill every process but the init, and wait until they are gone. The jail and its files live on."""
        with self._lock:
            if self._init.closed:
                return
            slowed = (self.limits.cpus or 1) < 1
            if self.paused:
                self._start_killing()
                self.resume()
            if slowed:  # dying takes CPU time too
                self._start_killing()
                self._write_limits(self.limits, self.limits._replace(cpus=None))
            self._kill_everything()
            if slowed:
                self._write_limits(self.limits._replace(cpus=None), self.limits)

    def _start_killing(self) -> None:
        if self._init.replaced:
            self._signal(1, linux.SIGKILL)
        else:
            self._init.send(_START_KILLING)
            self._init.reply()

    def _kill_everything(self) -> None:
        if self._init.replaced:
            self._signal(1, linux.SIGKILL)
            is_readable(self._pidfd, PATIENCE_MILLISECONDS)
        else:
            self._init.send(_EMPTY)
            self._init.reply()

    def dismiss(self) -> None:
        """Like ``kill``, but wait only if a dying process could still hold something of the host's.

        No code runs in the jail afterwards. Freeing a fork's memory takes a millisecond or more.
        """
        shares = self._keeps_descriptors or self._gates or self.settings.reaches_host() or self.spec.layout
        # Where usage is estimated, a process's last figures come with its end.
        if shares or self.paused or self.is_estimated:
            self.kill()
        else:
            with self._lock:
                self._start_killing()

    def pause(self) -> None:
        self._freeze(True)
        self.cgroups.wait_frozen(self.name)

    def resume(self) -> None:
        self._freeze(False)

    def _freeze(self, frozen: bool) -> None:
        require(self.cgroups, "freezer", "needed to pause a jail")
        with self._lock:
            self.cgroups.apply(self.name, self.cgroups.freezer_write(frozen))
            self.paused = frozen

    def update(self, settings: Settings) -> None:
        """Replace all the adjustable limits with those of ``settings``."""
        with self._lock:
            settings = settings.over(self.settings.fixed())
            self._set_limits(limits_for(self.spec._replace(settings=settings), self.cgroups))
            self.settings = settings

    def _set_limits(self, limits: Limits) -> None:
        self._write_limits(self.limits, limits)
        self._tell_limits(limits)
        resized, self.limits = (
            limits.disk_bytes != self.limits.disk_bytes,
            limits._replace(disk_bytes=self.limits.disk_bytes),
        )
        if resized:
            self._resize(limits)
            self.limits = limits

    def make_room(self, size: int) -> None:
        """Let a jail that is about to be killed have that much more memory than its limit."""
        self._write_limits(
            self.limits, self.limits._replace(memory_bytes=(self.limits.memory_bytes or 0) + size)
        )

    def _resize(self, limits: Limits) -> None:
        self._init.resize(self._layer, self._plan.disk_options(limits))

    def _write_limits(self, old: Limits, new: Limits) -> None:
        for write in self.cgroups.changes(old, new, holds=self._holds):
            try:
                self.cgroups.apply(self.name, write)
            except OSError as error:
                hint = "; the jail already uses more" if error.errno == errno.EBUSY else ""
                raise failure(f"set a limit to {write.value}", write.file + hint, error.errno or 0) from None
