"""Inside the jail: the processes that a test has started."""

import os
import sys
from collections.abc import Callable
from typing import Any
lazy import runpy
lazy import selectors
lazy import subprocess

from pytest_jail.deadline import Deadline
from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.files.copies import Copies
from pytest_jail.remote.lent.standard_input import descriptor_with

__builtins__ = UNPATCHED
_CHUNK = 1 << 16


class _Process:
    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self.popen = popen
        self.pipes: dict[int, Any] = {0: popen.stdin, 1: popen.stdout, 2: popen.stderr}
        self._unsent = memoryview(b"")

    def write(self, data: bytes) -> int:
        return os.write(self.pipes[0].fileno(), data)

    def read(self, number: int, size: int) -> bytes:
        return os.read(self.pipes[number].fileno(), min(size, _CHUNK))

    def close(self, number: int) -> None:
        self.pipes[number].close()

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def finish(
        self, data: bytes | None, numbers: tuple[int, ...], timeout: float | None, most: int
    ) -> tuple[int | None, bytes, bytes]:
        """Serve these pipes to their ends, and wait. No status past ``timeout`` or ``most`` bytes."""
        deadline, heard = Deadline(timeout), {1: bytearray(), 2: bytearray()}
        self._unsent = memoryview(data) if data else self._unsent
        with selectors.PollSelector() as selector:
            for number in (it for it in numbers if self.pipes[it] and not self.pipes[it].closed):
                selector.register(
                    self.pipes[number], selectors.EVENT_READ if number else selectors.EVENT_WRITE, number
                )
            while selector.get_map():
                for key, _ in selector.select(deadline.left()):
                    chunk = self.read(key.data, _CHUNK) if key.data else self._send()
                    if key.data:
                        heard[key.data] += chunk
                    if not chunk:
                        selector.unregister(key.fileobj)
                        self.close(key.data)
                if sum(map(len, heard.values())) > most or (selector.get_map() and deadline.has_passed()):
                    return None, bytes(heard[1]), bytes(heard[2])
        try:
            status = self.popen.wait(deadline.left())
        except subprocess.TimeoutExpired:
            status = None
        return status, bytes(heard[1]), bytes(heard[2])

    def _send(self) -> memoryview:
        """Returns what is left. A pipe that is ready takes 4,096 bytes without waiting."""
        try:
            self._unsent = self._unsent[self.write(bytes(self._unsent[:4096])) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        return self._unsent


class Processes:
    def __init__(self) -> None:
        self._all: list[_Process] = []
        self.operations: dict[str, Callable[..., Any]] = {
            "popen": self._start,
            "process": lambda number, act, *details: getattr(self._all[number], act)(*details),
            "run_script": _run_script,
            "build": self._build,
        }

    def _start(self, argv: tuple[str, ...], streams: tuple[Any, ...], options: Any, *named: str) -> int:
        """The input is one of subprocess's constants, its content, or the number of a process in a tuple."""
        stdin, stdout, stderr = streams
        if type(stdin) is tuple:
            stdin = self._all[stdin[0]].pipes[1]
        elif type(stdin) is bytes:
            stdin = open(descriptor_with(stdin), "rb")  # noqa: SIM115
        cwd, variables, umask = options
        # "python" is the tests' own, as it is for somebody who runs them in a virtual environment.
        env = {
            **os.environ,
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            **dict(variables),
        }
        popen = subprocess.Popen(argv, 0, None, stdin, stdout, stderr, cwd=cwd, env=env, umask=umask)
        self._all.append(_Process(popen))
        return len(self._all) - 1

    def _build(self, command: str, most: int) -> object:
        """Its status, its output, and each file that it has changed."""
        copies, here = Copies(), os.getcwd()
        copies.changes([here])
        streams = subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT
        process = self._all[self._start(("/bin/sh", "-c", command), streams, (None, (), -1))]
        status, output, _ = process.finish(None, (1,), None, most)
        changes = copies.changes([here]) if status == 0 else ()
        return (
            status,
            output,
            tuple((path[len(here) + 1 :], it) for path, it in changes if it is False or type(it) is bytes),
        )


def _run_script(function: str, name: str, argv: tuple[str, ...] | None, keywords: Any) -> object:
    before = sys.argv
    sys.argv = before if argv is None else [*argv]
    try:
        names = getattr(runpy, function)(name, **dict(keywords))
    finally:
        sys.argv = before
    return {key: it for key, it in names.items() if key[:2] != "__" or key in ("__name__", "__doc__")}
