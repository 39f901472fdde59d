"""A process in a jail, as its supervisor holds it."""

import os
from collections.abc import Callable

from pytest_jail.native import linux, requests
from pytest_jail.native.steps import Program
from pytest_jail.sandbox.processes.init import is_readable


class Process:
    def __init__(
        self, socket: requests.Socket, pid: int, host_pid: int | None, signal: Callable[[int, int], None]
    ) -> None:
        #: In the jail's own numbering.
        self.pid = pid
        self.host_pid = host_pid
        #: None until it is known to have ended; negative for a signal.
        self.returncode: int | None = None
        #: It died because its jail's init did.
        self.orphaned = False
        #: What it and the children it waited for used, for hosts that give no cgroup.
        self.cpu_seconds = 0.0
        self.peak_memory_bytes = 0
        #: On such hosts, how much of a fork's memory is its parent's.
        self.inherited_bytes = 0
        self.socket = socket
        #: For a fork: the steps that lead it into the jail.
        self.steps: tuple[Program, ...] = ()
        self._signal = signal

    def fileno(self) -> int:
        """Readable once it has ended. Valid only while ``returncode`` is None."""
        return self.socket.fileno()

    def poll(self) -> int | None:
        if self.returncode is None and is_readable(self.fileno()):
            self.wait()
        return self.returncode

    def wait(self) -> int:
        """Block until it has ended, enforcing nothing: that is a Watch's job."""
        if self.returncode is None:
            self.end(requests.receive(self.socket))
        assert self.returncode is not None
        return self.returncode

    def end(self, reply: requests.Reply | None) -> None:
        if reply is None:
            self.returncode, self.orphaned = -linux.SIGKILL, True
        else:
            self.returncode = os.waitstatus_to_exitcode(reply.value)
            self.cpu_seconds = reply.cpu_microseconds / 1e6
            self.peak_memory_bytes = max((reply.peak_kibibytes << 10) - self.inherited_bytes, 0)
        self.socket.close()

    def send_signal(self, number: int, *, group: bool = False) -> None:
        """``group`` includes its descendants, unless they have left its process group."""
        if self.pid and (group or self.returncode is None):
            self._signal(-self.pid if group else self.pid, number)
