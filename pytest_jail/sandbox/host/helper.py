"""A helper: the small process that runs steps for this one, and outlives it to clean up."""

import contextlib
import os
from collections.abc import Sequence

from pytest_jail.errors import JailError
from pytest_jail.native import requests
from pytest_jail.native.steps import Program, Register, Step, call
from pytest_jail.sandbox.host import check_basics
from pytest_jail.sandbox.host.failures import failure, step_failure

_FILE = Register(1)


def write_steps(
    directory: int, path: str, value: str | bytes, to: str, flags: int = 0, mode: int = 0
) -> list[Step]:
    data = os.fsencode(value)
    return [
        call(
            "openat", directory, path, os.O_WRONLY | os.O_CLOEXEC | flags, mode, store=_FILE, to=to, on=path
        ),
        *([call("write", _FILE, data, len(data), to=to, on=path)] if data else []),
        call("close", _FILE),
    ]


class Helper:
    def __init__(self) -> None:
        check_basics()
        try:
            self.pid, self._socket = requests.start_helper()
        except OSError as error:
            raise failure("start the helper process", "", error.errno or 0) from None

    def __enter__(self) -> Helper:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, request: bytes, fds: Sequence[int] = ()) -> None:
        try:
            requests.send(self._socket, request, fds)
        except ConnectionError:
            raise JailError(f"the helper process (pid {self.pid}) was killed") from None

    def run(self, program: Program, fds: Sequence[int] = ()) -> tuple[int, ...]:
        """Returns the descriptors that the steps give back."""
        self.send(requests.encode(requests.RUN, program.code), fds)
        reply = requests.receive(self._socket)
        if reply is None:
            raise JailError(
                f"the helper process (pid {self.pid}) died; pytest-jail needs Linux 5.10 or newer"
            )
        if reply.kind != requests.DONE:
            raise step_failure(program.steps, reply, "run the helper process")
        return reply.fds

    def revoke_will(self) -> None:
        with contextlib.suppress(JailError):  # a dead helper executes no will
            self.send(requests.encode(requests.WILL))

    def close(self) -> None:
        """Kill and remove the helper's jails, and wait until that is done."""
        requests.hang_up(self._socket)
        with contextlib.suppress(ChildProcessError):  # someone's os.wait() came first
            os.waitpid(self.pid, 0)
