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

from pytest_jail.deadline import monotonic
from pytest_jail.errors import JailError
from pytest_jail.remote.codec.wire import MAX_BYTES
from pytest_jail.remote.errors import Misbehaved
from pytest_jail.sandbox.channel import Channel, Garbled
from pytest_jail.sandbox.environment import minimal_environment
from pytest_jail.sandbox.forks.zygote import Zygote
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.watch import Watch
from pytest_jail.sandbox.witness import Selector, Witness
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Usage

__tracebackhide__ = True
SERVER = "pytest_jail.remote.serving.server:prepare"
_CHANNEL, _STACKS = 3, 4
#: A replay that is quiet and shorter than this is not worth a verdict of its own.
_NEGLIGIBLE_SECONDS = 0.05
#: Each of these libraries' threads would count against ``pids``.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@cache
def _zygote(entry: str, owner: int) -> Zygote:
    return Zygote(entry, _ONE_THREAD)


def _queued_seconds(path: str) -> float:
    """How long a task has been ready to run without a core."""
    try:
        with FileIO(path) as file:  # not open(), which a test may have patched
            return int(file.read(100).split()[1]) / 1e9
    except OSError, ValueError, IndexError:
        return 0.0


class Connection:
    def __init__(
        self, jail: OpenJail, *, owns_jail: bool = True, entry: str = SERVER, allowance: int | None = None
    ) -> None:
        """``allowance`` bounds the bytes that the jail may answer with in all."""
        self.jail = jail
        #: Drop what is printed, as when calls are repeated.
        self.quiet = False
        #: The seconds that repeated calls have taken. They count against no test.
        self.repeated_seconds = 0.0
        self._has_printed = False
        #: The seconds of earlier watches that have yet to be charged, less those of this one that have been.
        self._uncharged = 0.0
        self._cpu_taken = self._queued = 0.0
        self._is_resting = False
        self._allowance = allowance
        self._received = 0
        self._watch: Watch | None = None
        self._ended: Outcome | None = None
        #: A path out here, and what stands for it in the jail.
        self._alias: tuple[bytes, bytes] | None = None
        with ExitStack() as ours, ExitStack() as theirs:
            if owns_jail:
                ours.enter_context(jail)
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
            stacks, fds[_STACKS] = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            ours.callback(os.close, stacks)
            theirs.callback(os.close, fds[_STACKS])
            #: Chooses the frames that a kill shows.
            self.select: Selector = lambda frames: []
            self._witness = Witness(jail, stacks, lambda frames: self.select(frames), is_our_fork=False)
            self.variables = _ONE_THREAD | minimal_environment(jail, runs_our_python=True)
            self._process = _zygote(entry, os.getpid()).fork(jail, env=self.variables, cwd=jail.top, fds=fds)
            self._witness.process = self._process
            self._socket.setblocking(False)
            self._channel, self._fd = Channel(self._socket, MAX_BYTES), [self._socket.fileno()]
            self._resources = ours.pop_all()

    def share(self, folder: str) -> None:
        """Without namespaces the jail cannot have that path. So it gets one of the same length, which can be
        exchanged in a message, a file or an output without a look at its structure.
        """
        if self.jail.folder:
            outer = os.fsencode(folder)
            self._alias = outer, os.fsencode(f"{self.jail.folder}/tmp/").ljust(len(outer), b"_")
            if len(self._alias[1]) != len(outer):
                raise JailError(f"cannot share files with a jail in {self.jail.folder}: its path is too long")

    def _sink(self, name: str) -> Callable[[bytes], None]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def write(data: bytes) -> None:
            stream, self._has_printed = getattr(sys, name), True
            if not self.quiet and stream is not None:
                text = decoder.decode(data.replace(*self._alias[::-1]) if self._alias else data)
                # What a test captures must be exact; what may reach a terminal must be harmless.
                stream.write(printable(text) if stream is getattr(sys, f"__{name}__") else text)

        return write

    def _watching(self) -> Watch:
        """The watch, with its clock running."""
        if self._watch is None:
            self._watch, self._is_resting = Watch(self.jail, excused=self._waited_for_a_core), False
            self._watch.witness = self._witness
            for reader, sink in self._pipes.items():
                self._watch.capture(reader, sink)
            self._queued = _queued_seconds("/proc/thread-self/schedstat")
        elif self._is_resting:
            self._watch.deadline.release()
            self._is_resting = False
        return self._watch

    def _waited_for_a_core(self) -> float:
        queued = _queued_seconds("/proc/thread-self/schedstat")
        queued += _queued_seconds(self.jail.waiting_times(self._process.pid))
        seconds, self._queued = queued - self._queued, queued
        return seconds

    def _wait(self, readable: list[int], writable: list[int]) -> bool:
        if not self._watching().wait(self._process, readable=readable, writable=writable):
            self._die()
        return True

    def rest(self) -> None:
        """The outermost call has ended, so its clock stops."""
        if self._watch is not None and not self._is_resting:
            self._watch.deadline.hold()
            self._is_resting = True

    def count_output(self, size: int) -> None:
        if self._watching().count(size) < size:
            self._die()
        self.rest()

    def usage(self) -> Usage:
        """The jail's peak and CPU time so far, and the clock."""
        counters = self.jail.counters()
        return Usage(counters.peak_memory_bytes, counters.cpu_seconds, monotonic())

    def take_charge(self) -> float:
        """The seconds that have counted against ``timeout`` since this was last asked."""
        self.rest()
        present = self._watch.deadline.spent() if self._watch else 0.0
        seconds, self._uncharged = self._uncharged + present, -present
        return seconds

    def take_usage(self) -> tuple[float, int]:
        """The jail's CPU time since this was last asked, and its peak memory."""
        try:
            counters = self.jail.counters()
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
            seconds, self.quiet = self.take_charge(), False
            self._uncharged += charged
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

    def _die(self) -> NoReturn:
        self._ended = outcome = self._finish(completed=False)
        raise (outcome.verdict.error or JailError)(outcome.message)

    def _finish(self, *, completed: bool) -> Outcome:
        watch = self._watch or self._watching()
        self._uncharged += watch.deadline.spent()
        self._watch = None
        watch.drain()
        return watch.finish(self._process, completed=completed, last=False)

    def judge(self) -> Outcome | None:
        """The verdict on the calls since the last one, if there were any. The limits then count anew."""
        outcome, self._ended = self._ended, None
        if outcome is None and self._watch is not None:
            outcome = self._finish(completed=True)
        return outcome

    def send(self, body: bytes) -> None:
        self._watching()
        if self._alias:
            body = body.replace(*self._alias)
        try:
            self._channel.send(body, lambda: self._wait([], self._fd))
        except ConnectionError:
            self._wait([], [])  # until the verdict

    def exchange(self, body: bytes) -> bytearray:
        """Send a message and return the next one. Raises the verdict's exception if the jail dies."""
        self.send(body)
        try:
            while (message := self._channel.next()) is None:
                if self._wait(self._fd, []) and self._channel.read() is None:
                    self._wait([], [])  # until the verdict
            if self._channel.has_data():
                raise Garbled("a message out of turn")
        except Garbled as error:
            raise Misbehaved(f"the untrusted module broke the protocol ({error})") from None
        self._received += len(message)
        if self._allowance is not None and self._received > self._allowance:
            raise Misbehaved(f"the untrusted module sent more than {self._allowance >> 20} MiB in one test")
        watch = self._watching()
        watch.drain()
        if watch.fired:
            self._die()
        return message.replace(*self._alias[::-1]) if self._alias else message

    def close(self) -> None:
        self._resources.close()
