"""One server process in one jail: its socket, its output, and the clock on its calls.

    caller                          jail
    socket  <------------------>  3   messages, one at a time, each way in turn
    pipes   <-------------------  1, 2   copied to sys.stdout and sys.stderr before each answer is used

``timeout`` counts the time that calls take, less the time that they spend waiting for a core.
So neither a busy machine, nor throttling, nor a debugger between calls, can use it up.
"""

import _socket
import codecs
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from io import FileIO
from typing import NoReturn

from pytest_jail.errors import JailError
from pytest_jail.remote.codec.wire import HEADER, MAX_BYTES
from pytest_jail.remote.errors import Misbehaved
from pytest_jail.sandbox.cell import Cell
from pytest_jail.sandbox.environment import minimal_environment
from pytest_jail.sandbox.watch import Watch, monotonic
from pytest_jail.sandbox.zygote import Zygote
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

__tracebackhide__ = True
SERVER = "pytest_jail.remote.serving.server:prepare"
_CHANNEL = 3
_FIRST_READ = 1 << 16
#: How often a long call's wait for a core is read.
_SAMPLE_SECONDS = 0.1
#: A replay that is quiet and shorter than this is not worth a verdict of its own.
_NEGLIGIBLE_SECONDS = 0.05
#: Each of these libraries' threads would count against ``pids``.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@cache
def _zygote(entry: str, owner: int) -> Zygote:
    return Zygote(entry)


def _queued_seconds(path: str) -> float:
    """How long a task has been ready to run without a core."""
    try:
        with FileIO(path) as file:  # not open(), which a test may have patched
            return int(file.read(100).split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


class Connection:
    def __init__(
        self, cell: Cell, *, owns_cell: bool = True, entry: str = SERVER, allowance: int | None = None
    ) -> None:
        """``allowance`` bounds the bytes that the jail may answer with in all."""
        self.cell = cell
        #: Drop what is printed, as when calls are repeated.
        self.quiet = False
        #: The seconds that repeated calls have taken. They count against no test.
        self.repeated_seconds = 0.0
        self._has_printed = False
        self._charged = self._cpu_taken = 0.0
        self._allowance = allowance
        self._received = 0
        self._watch: Watch | None = None
        self._held = ExitStack()
        self._ended: Outcome | None = None
        self._started: float | None = None
        self._spent = self._sampled = self._queued = 0.0
        with ExitStack() as ours, ExitStack() as theirs:
            if owns_cell:
                ours.enter_context(cell)
            self._socket, peer = _socket.socketpair()  # the socket module may be patched to refuse
            ours.callback(self._socket.close)
            theirs.callback(peer.close)
            peer.setblocking(True)
            fds = {_CHANNEL: peer.fileno()}
            self._pipes: dict[int, Callable[[bytes], None]] = {}
            for number, stream in ((1, "stdout"), (2, "stderr")):
                reader, fds[number] = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, fds[number])
                self._pipes[reader] = self._sink(stream)
            self.variables = _ONE_THREAD | minimal_environment(cell)
            self._process = _zygote(entry, os.getpid()).fork(cell, env=self.variables, cwd="/", fds=fds)
            self._socket.setblocking(False)
            self._fd = [self._socket.fileno()]
            self._resources = ours.pop_all()

    def _sink(self, name: str) -> Callable[[bytes], None]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def write(data: bytes) -> None:
            stream, self._has_printed = getattr(sys, name), True
            if not self.quiet and stream is not None:
                text = decoder.decode(data)
                # What a test captures must be exact; what may reach a terminal must be harmless.
                stream.write(printable(text) if stream is getattr(sys, f"__{name}__") else text)

        return write

    def _watching(self) -> Watch:
        if self._watch is None:
            self._watch = Watch(self.cell)
            self._held.enter_context(self._watch.held())
            for reader, sink in self._pipes.items():
                self._watch.capture(reader, sink)
            self._spent = 0.0
            self._sampled = monotonic()
            self._queued = _queued_seconds("/proc/thread-self/schedstat")
        return self._watch

    def _wait(self, readable: list[int], writable: list[int]) -> None:
        watch = self._watching()
        if self._started is None:
            self._started = monotonic()
        while True:
            ready = watch.wait(self._process, readable=readable, writable=writable, timeout=_SAMPLE_SECONDS)
            if monotonic() - self._sampled >= _SAMPLE_SECONDS and not watch.fired:
                self._check_time()
            if ready:
                return
            if watch.fired or self._process.returncode is not None:
                self._die()

    def _check_time(self) -> None:
        assert self._started is not None
        now = self._sampled = monotonic()
        queued = _queued_seconds("/proc/thread-self/schedstat")
        queued += _queued_seconds(f"/proc/self/fd/{self.cell.root()}/proc/{self._process.pid}/schedstat")
        spent = max(0.0, self._spent + now - self._started - max(0.0, queued - self._queued))
        self._charged += spent - self._spent
        self._spent, self._started, self._queued = spent, now, queued
        limit = self.cell.limits.timeout_seconds
        if limit is not None and spent > limit:
            self.cell.kill()
            self._die(f"timed out: limit {limit:g} s")

    def rest(self) -> None:
        """The outermost call has ended, so its clock stops."""
        if self._started is not None:
            seconds = monotonic() - self._started
            self._spent += seconds
            self._charged += seconds
            self._started = None

    def take_charge(self) -> float:
        """The seconds that have counted against ``timeout`` since this was last asked."""
        self.rest()
        seconds, self._charged = self._charged, 0.0
        return seconds

    def take_usage(self) -> tuple[float, int]:
        """The jail's CPU time since this was last asked, and its peak memory."""
        try:
            counters = self.cell.counters()
        except OSError:
            return 0.0, 0
        seconds, self._cpu_taken = counters.cpu_seconds - self._cpu_taken, counters.cpu_seconds
        return max(seconds, 0.0), counters.peak_memory_bytes

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """For calls that were made before, in another jail. They print nothing, and the limits count anew."""
        charged, self.quiet, self._has_printed = self.take_charge(), True, False
        try:
            yield
        finally:
            seconds, self._charged, self.quiet = self.take_charge(), charged, False
            self.repeated_seconds += seconds
        if self._has_printed or seconds > _NEGLIGIBLE_SECONDS:
            outcome = self._finish(completed=True)
            if outcome.verdict.fatal:
                self._ended = outcome
                raise (outcome.verdict.error or JailError)(outcome.message)

    @property
    def has_worked(self) -> bool:
        """Whether there is anything to judge."""
        return self._ended is not None or self._watch is not None

    def _die(self, timed_out: str = "") -> NoReturn:
        outcome = self._finish(completed=bool(timed_out))
        if timed_out and not outcome.verdict.fatal:
            outcome = outcome._replace(verdict=Verdict.TIMEOUT, message=timed_out)
        self._ended = outcome
        raise (outcome.verdict.error or JailError)(outcome.message)

    def _finish(self, *, completed: bool) -> Outcome:
        watch = self._watching()
        self._held.close()
        self._watch = None
        watch.drain()
        return watch.finish(self._process, completed=completed, last=False)

    def judge(self) -> Outcome | None:
        """The verdict on the calls since the last one, if there were any. The limits then count anew."""
        outcome, self._ended = self._ended, None
        if outcome is None and self._watch is not None:
            outcome = self._finish(completed=True)
        return outcome

    def send(self, data: bytes) -> None:
        self._watching()
        rest: bytes | memoryview = data
        while True:
            try:
                sent = self._socket.send(rest, _socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            except ConnectionError:
                self._wait([], [])
            if sent == len(rest):
                return
            rest = memoryview(rest)[sent:]
            self._wait([], self._fd)

    def _read_into(self, view: memoryview) -> int:
        try:
            count = self._socket.recv_into(view)
        except BlockingIOError:
            self._wait(self._fd, [])
            return 0
        except ConnectionError:
            count = 0
        if not count:
            self._wait([], [])  # which only a verdict ends
        return count

    def exchange(self, data: bytes) -> bytes | bytearray:
        """Send a message and return the next one. Raises the verdict's exception if the jail dies."""
        self.send(data)
        self._wait(self._fd, [])
        try:
            first = self._socket.recv(_FIRST_READ)
        except ConnectionError:
            first = b""
        message: bytes | bytearray = first[HEADER.size :]
        if len(first) < HEADER.size or HEADER.unpack_from(first)[0] != len(message):
            message = self._read_rest(first)
        self._received += len(message)
        if self._allowance is not None and self._received > self._allowance:
            raise Misbehaved(f"the untrusted module sent more than {self._allowance >> 20} MiB in one test")
        watch = self._watching()
        watch.drain()
        if watch.fired:
            self._die()
        return message

    def _read_rest(self, first: bytes) -> bytearray:
        header, have = bytearray(first[: HEADER.size].ljust(HEADER.size)), len(first)
        while have < HEADER.size:
            have += self._read_into(memoryview(header)[have:])
        size, have = HEADER.unpack(header)[0], have - HEADER.size
        if size > MAX_BYTES or have > size:
            raise Misbehaved("the untrusted module broke the protocol (a message of the wrong length)")
        message = bytearray(size)
        message[:have] = first[HEADER.size :]
        with memoryview(message) as view:
            while have < size:
                have += self._read_into(view[have:])
        return message

    def close(self) -> None:
        self._held.close()
        self._resources.close()
