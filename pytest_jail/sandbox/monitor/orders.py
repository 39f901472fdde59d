"""The owner's line to the monitor, and what is said on it. server.py is the other end."""

import _socket
import _thread
import contextlib
import errno
import marshal
import os
import select
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import _cffi_backend

from pytest_jail.native import portable, requests
from pytest_jail.sandbox.host import package_home
from pytest_jail.sandbox.host.owned_directories import loader_environment
from pytest_jail.sandbox.processes.init import PATIENCE_MILLISECONDS, is_readable

LARGEST_MESSAGE = 128 << 10
_START = "import sys; sys.path += sys.argv[1:]; from pytest_jail.sandbox.monitor.server import serve; serve()"


class Duties(NamedTuple):
    """What the monitor is to do for one jail."""

    #: No cgroup counts these.
    meters_memory: bool
    meters_tasks: bool
    #: At its memory limit it is first stopped, and killed only if its supervisor does not do that.
    holds_at_limit: bool
    #: Without namespaces: the jail's own folder, and its uid if that is a spare one.
    folder: str = ""
    spare_uid: int | None = None
    #: The host's paths that it may change.
    writable: tuple[str, ...] = ()
    is_online: bool = False
    #: Nothing keeps it from the folders that everybody may write to.
    may_litter: bool = False
    #: What it is to find in /etc/hosts, if not the host's.
    hosts: bytes = b""
    #: Its supervisor will ask which changes to files it was refused.
    notes_refusals: bool = False
    by_products: tuple[str, ...] = ()


class Reading(NamedTuple):
    memory_bytes: int
    peak_memory_bytes: int
    cpu_seconds: float
    oom_kills: int
    refused_forks: int
    #: What its files take.
    file_bytes: int
    pids: list[int]


def encode(name: str, verb: str, *values: Any) -> bytes:
    # From version 3 on, equal messages can differ, and so a jail's name could not be filled in afterwards.
    return marshal.dumps((name, verb, values), 2)


class Monitor:
    def __init__(self) -> None:
        self.socket, theirs = requests.socket_pair(kind=_socket.SOCK_SEQPACKET)
        self._lock, self._asked = _thread.RLock(), 0
        places = [package_home(), os.path.dirname(str(_cffi_backend.__file__))]
        actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        with contextlib.closing(theirs):
            self._pid = portable.spawn_apart(
                sys.executable,
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, *places],
                loader_environment(),
                file_actions=actions,
                setsigmask=(),
            )

    def tell(self, name: str, verb: str, *values: object, fds: Sequence[int] = ()) -> None:
        """Raises OSError if the monitor has died."""
        requests.send(self.socket, encode(name, verb, *values), fds)

    def ask(self, name: str, verb: str, *values: object) -> Any:
        with self._lock:
            self._asked += 1
            self.tell(name, "ask", self._asked, verb, *values)
            while is_readable(self.socket.fileno(), PATIENCE_MILLISECONDS) and (
                data := self.socket.recv(LARGEST_MESSAGE)
            ):
                number, is_open, answer = marshal.loads(data)
                if number == self._asked:  # an interrupted question leaves its answer behind
                    if not is_open:
                        raise FileNotFoundError(errno.ENOENT, "the jail is closed")
                    return answer
        raise OSError(errno.EPIPE, f"the monitor (pid {self._pid}) has died or does not answer")

    def is_dead(self) -> bool:
        """Its end of the socket closes before it can be waited for."""
        waiter = select.poll()
        waiter.register(self.socket, select.POLLHUP)
        return bool(waiter.poll(0))

    def close(self) -> None:
        """Waits until its jails' folders are gone."""
        requests.hang_up(self.socket)
        with contextlib.suppress(ChildProcessError):  # someone's os.wait() came first
            os.waitpid(self._pid, 0)
