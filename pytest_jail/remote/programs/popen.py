"""``subprocess.Popen``, for a process that runs in the untrusted module's jail. Its answers are hostile."""

import io
import os
import subprocess
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any, NoReturn

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec.wire import MAX_BYTES
from pytest_jail.remote.errors import Misbehaved
from pytest_jail.remote.lent.standard_input import rest_of
from pytest_jail.remote.peer import Peer

__builtins__ = UNPATCHED
__tracebackhide__ = True
_CONSTANTS = (None, PIPE, DEVNULL, STDOUT)
_FIX = "Fix: use subprocess.run, or the methods of Popen"


def output_allowed(session: Peer) -> int:
    return min(session.connected().jail.limits.output_bytes or MAX_BYTES, MAX_BYTES // 2)


class _Pipe(io.RawIOBase):
    def __init__(self, process: JailedPopen, number: int) -> None:
        self.process, self._number = process, number
        #: What ``communicate`` has read, and whether that is all.
        self.heard, self.has_ended = bytearray(), False

    def readable(self) -> bool:
        return self._number > 0

    def writable(self) -> bool:
        return self._number == 0

    def readinto(self, buffer: Any) -> int:
        if not (self.heard or self.has_ended):
            self.heard += self.process.counted(self.process.ask(bytes, "read", self._number, len(buffer)))
        size = min(len(buffer), len(self.heard))
        buffer[:size] = self.heard[:size]
        del self.heard[:size]
        return size

    def write(self, data: Any) -> int:
        return max(min(self.process.ask(int, "write", bytes(data)), len(data)), 1)

    def close(self) -> None:
        if not (self.closed or self.has_ended) and self.process.is_reachable():
            self.process.ask(type(None), "close", self._number)
        super().close()

    def __del__(self) -> None:
        """The collector may run in the middle of another request."""

    def fileno(self) -> NoReturn:
        self.process.session.refuse(f"the pipes of a program in the jail have no descriptor here. {_FIX}")


class JailedPopen(subprocess.Popen[Any]):
    _sigint_wait_secs = 0.0

    def start(self, session: Peer, argv: Sequence[str], options: object, given: dict[str, Any]) -> None:
        """``given`` has Popen's arguments by name, and the files that are ``named``."""
        self.session, self.args, self.returncode = session, given["args"], None
        self.encoding, self.errors = given.get("encoding"), given.get("errors")
        self._is_text = any(given.get(it) for it in ("text", "universal_newlines", "encoding", "errors"))
        self.stdin = self.stdout = self.stderr = None
        self._pipes: dict[int, _Pipe] = {}
        #: The descriptors that get the outputs, once the program has ended.
        self._sinks: dict[int, int] = {}
        streams = [given.get(it) for it in ("stdin", "stdout", "stderr")]
        sent = (self._input(streams[0]), *(self._output(it, streams[it]) for it in (1, 2)))
        number = session.request("popen", tuple(argv), sent, options, *given.get("named", ()))
        self._number, self._connection = self._checked(int, number), session.connection
        self._is_lasting = not session.in_test or session.is_in_wide_fixture
        files = [self._open(it) if streams[it] == PIPE else None for it in range(3)]
        self.stdin, self.stdout, self.stderr = files

    def _input(self, given: Any) -> object:
        pipe = getattr(getattr(given, "buffer", given), "raw", None)
        if isinstance(pipe, _Pipe):
            return (pipe.process._number,)
        return given if given in _CONSTANTS else rest_of(given if isinstance(given, int) else given.fileno())

    def _output(self, number: int, given: Any) -> int | None:
        if given in _CONSTANTS:
            return given  # type: ignore[no-any-return]
        self._sinks[number] = os.dup(given if isinstance(given, int) else given.fileno())
        return PIPE

    def _open(self, number: int) -> Any:
        raw = self._pipes[number] = _Pipe(self, number)
        file: Any = io.BufferedReader(raw) if number else raw  # so no input waits here for a flush
        if self._is_text:
            return io.TextIOWrapper(file, self.encoding or "utf-8", self.errors, write_through=True)
        return file

    def is_reachable(self) -> bool:
        """What an import or a wide fixture started is started again in each jail."""
        session = self.session
        is_same_jail = self._is_lasting or session.connection is self._connection
        return is_same_jail and session.failure is None and not session.codec.busy

    def ask[T](self, kind: type[T], act: str, *details: object) -> T:
        if self.session.failure is None and not self.is_reachable():
            self.session.refuse("this program ran in an earlier test's jail. Fix: start it in a wide fixture")
        return self._checked(kind, self.session.request("process", self._number, act, *details))

    def _checked[T](self, kind: type[T], answer: object) -> T:
        if type(answer) is not kind:
            self.session.fail(
                Misbehaved("the untrusted module broke the protocol: that is no program's answer")
            )
        return answer

    def counted(self, output: bytes) -> bytes:
        self.session.count_output(len(output))
        return output

    def _finish(self, data: bytes | None, numbers: Sequence[int], timeout: float | None) -> bool:
        wanted = (*numbers, *self._sinks)
        answer = self.ask(tuple, "finish", data, wanted, timeout, output_allowed(self.session))
        status, *outputs = (*answer, None, None, None)[:3]
        for number, output in enumerate((self.counted(self._checked(bytes, it)) for it in outputs), 1):
            if number in self._sinks:
                with open(self._sinks[number], "wb", closefd=False) as sink:
                    sink.write(output)
            elif number in self._pipes:
                self._pipes[number].heard += output
        if status is not None:
            self.returncode = self._checked(int, status)
            while self._sinks:
                os.close(self._sinks.popitem()[1])
        elif timeout is None:
            self.session.refuse(f"more than {MAX_BYTES >> 21} MiB of a program's output cannot cross at once")
        return status is not None

    def poll(self) -> int | None:
        if self.returncode is None:
            self._finish(None, (), 0.0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None and self.session.failure is not None:  # the call has raised already
            self.returncode = -9
        if self.returncode is None and not self._finish(None, (), timeout):
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return self.returncode

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[Any, Any]:
        if input is not None and self._is_text:
            input = input.encode(self.encoding or "utf-8", self.errors or "strict")
        if not self._finish(None if input is None else bytes(memoryview(input)), [*self._pipes], timeout):
            heard = [bytes(self._pipes[it].heard) or None if it in self._pipes else None for it in (1, 2)]
            raise subprocess.TimeoutExpired(self.args, timeout or 0, *heard)
        for pipe in self._pipes.values():
            pipe.has_ended = True
        stdout, stderr = (it and not it.closed and it.read() for it in (self.stdout, self.stderr))
        for file in filter(None, (self.stdin, self.stdout, self.stderr)):
            file.close()
        return None if stdout is False else stdout, None if stderr is False else stderr

    def send_signal(self, sig: int) -> None:
        if self.returncode is None and self.session.failure is None:
            self.ask(type(None), "signal", int(sig))

    @property
    def pid(self) -> NoReturn:  # type: ignore[override]
        """The jail could name any process of the host's, for the test to kill."""
        self.session.refuse(f"a program in the jail has no pid here. {_FIX}")
