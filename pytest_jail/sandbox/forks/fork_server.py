"""A child of this process that sits in ``forking.serve``, and forks itself into jails on request."""

import _socket
import contextlib
import marshal
import os
import warnings
from collections.abc import Mapping
from typing import Any

from pytest_jail.errors import JailError
from pytest_jail.native import requests
from pytest_jail.sandbox.channel import frame
from pytest_jail.sandbox.mounts.host_libraries import load_host_libraries
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.processes import forking
from pytest_jail.sandbox.processes.descriptors import NOTHING_KEPT, Kept
from pytest_jail.sandbox.processes.init import is_readable
from pytest_jail.sandbox.processes.process import Process


class ForkServer:
    def __init__(self, pid: int, socket: requests.Socket) -> None:
        self._pid = pid
        self._socket = socket

    def invite(
        self, jail: OpenJail, cwd: str, fds: Mapping[int, int], note: bytes = b"", keep: Kept = NOTHING_KEPT
    ) -> Process:
        """Does not wait: pass the process to ``jail.admit``. The usual note is the jail's address."""
        try:
            process = jail.invite(self._send, cwd, fds, keep, note or jail.address)
        except ConnectionError:
            raise JailError(f"the helper process (pid {self._pid}) was killed") from None
        assert process
        return process

    def _send(self, request: bytes, fds: list[int]) -> None:
        requests.send(self._socket, request, fds)

    def send_note(self, note: Any) -> None:
        """For a replica that waits to be told something before it serves."""
        with contextlib.suppress(ConnectionError):  # the next invitation reports it
            requests.send(self._socket, frame(marshal.dumps(note)))

    def is_dead(self) -> bool:
        return is_readable(self._socket.fileno())

    def close(self) -> None:
        requests.hang_up(self._socket)
        with contextlib.suppress(ChildProcessError):  # someone's os.wait() came first
            os.waitpid(self._pid, 0)


class Replica:
    """The other side, when the server is a copy of this process. It runs no jailed code."""

    def __init__(self, socket: requests.Socket) -> None:
        self._socket = socket

    @classmethod
    def fork(cls) -> ForkServer | Replica:
        """Returns the server here, and the replica in the copy, which must go on to ``serve``."""
        ours, theirs = requests.socket_pair()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the caller has weighed
            pid = os.fork()
        if pid:
            theirs.close()
            return ForkServer(pid, ours)
        ours.close()
        return cls(theirs)

    def await_note(self) -> Any:
        """It reads no further than the note's end, where the requests begin."""
        size = int.from_bytes(self._socket.recv(4, _socket.MSG_WAITALL))
        return marshal.loads(self._socket.recv(size, _socket.MSG_WAITALL))

    def serve(self, env: Mapping[str, str], has_rootfs: bool) -> None:
        """Returns only in a jail."""
        forking.move_into(forking.serve(self._socket.fileno(), env, hooks=True))
        if has_rootfs:
            load_host_libraries()
