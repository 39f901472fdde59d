"""A fork of pytest in a jail, seen from outside: its jail, its channel, its output and its clock."""

import _socket
import contextlib
import functools
import os
import signal
import sys

from pytest_jail.deadline import Deadline
from pytest_jail.errors import JailError
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.channel.keyboard import Console
from pytest_jail.plugin.channel.link import READING, Link
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.compat import generators, pools
from pytest_jail.plugin.compat.known import Route
from pytest_jail.plugin.files.open_files import ForkPlan
from pytest_jail.plugin.holdings.threads import Stall
from pytest_jail.plugin.plain.encoding import MAX_MESSAGE_BYTES, decode, encode
from pytest_jail.plugin.run import frames
from pytest_jail.plugin.run.inherited import Inherited
from pytest_jail.plugin.run.state import CURRENT_TEST, Run
from pytest_jail.sandbox.channel import Channel, Garbled
from pytest_jail.sandbox.forks.fork_server import ForkServer
from pytest_jail.sandbox.processes import census
from pytest_jail.sandbox.runtime import open_jail
from pytest_jail.sandbox.spec import Spec
from pytest_jail.sandbox.watch import Watch
from pytest_jail.sandbox.witness import Witness
from pytest_jail.settings import Settings
from pytest_jail.verdicts import Outcome, Verdict

#: What one test may send in all. pytest keeps most of it until the run ends.
MAX_MESSAGES = 1_000_000
MAX_BYTES = 256 << 20
#: How long function fixtures get to tear down after Ctrl-C.
_GRACE_SECONDS = 1.0


class Child:
    """Owns the jail from ``__init__`` until ``close``."""

    def __init__(
        self, run: Run, spec: Spec, plan: ForkPlan | None = None, *, is_only_fork: bool = False
    ) -> None:
        """``plan`` is that of the copy of pytest which is to fork, if it has one."""
        self._run = run
        with contextlib.ExitStack() as owned:
            self.streams = Streams(run.config, run.colours)
            owned.callback(self.streams.close)
            # Both ends stay open here, so the channel never hangs up: only the watch says that a jail ended.
            self._connection, self._inner = _socket.socketpair()
            owned.callback(self._connection.close)
            owned.callback(self._inner.close)
            self._connection.setblocking(False)
            # This must follow Streams(), which stops sharing any file that is really pytest's terminal.
            self.plan = plan or run.plan_fork(is_only_fork=is_only_fork)
            self._shared = self.plan.kept
            if self._shared.reopened:
                spec = spec._replace(reopened=self._shared.paths())
            self.jail = owned.enter_context(open_jail(spec))
            self._owned = owned.pop_all()
        self._channel = Channel(self._connection, MAX_MESSAGE_BYTES)
        #: To go with the next answer.
        self.descriptor: int | None = None
        self._console: Console | None = None
        self._reading = False
        self._ended = self._is_new = False
        self._messages = self._bytes = 0
        #: The variables that it lacks, and the seeds for its first test if it needs any.
        self.withheld = run.withheld
        self.seeds: dict[str, bytes] = {}
        select = functools.partial(frames.select, self.jail)
        self._witness = Witness(self.jail, self.streams.stacks_in, select, is_our_fork=True)
        self.stall = Stall(self.jail, run.files.own_threads, run.files.conftest_threads)
        #: How its process came about, and what ruled out a faster way.
        self.route, self.reason = Route.DIRECT, ""
        #: The settings in force, which a module's later tests can change.
        self.settings = spec.settings

    def invite(self, server: ForkServer, cwd: str, pipes: dict[int, int], channel: int) -> None:
        """Have a copy of pytest fork. It expects each pipe, by index, and the channel at these numbers."""
        fds = {number: self.streams.write_ends[index] for number, index in pipes.items()}
        fds[channel] = self._inner.fileno()
        self._process = self._witness.process = server.invite(self.jail, cwd, fds, keep=self._shared)
        self._is_new = True

    def admit(self) -> None:
        self.jail.admit(self._process)

    def fork(self, shared: bool = False) -> Link | None:
        """Returns None in pytest, and the way back to pytest in the jail."""
        run, streams, inner = self._run, self.streams, self._inner
        run.prepare()
        streams.take_over_capture()
        keep = self._shared._replace(fds=self._shared.fds | {inner.fileno()})
        run.files.note_offsets()
        self._owned.callback(run.files.restore_offsets)
        quiet = not shared and not streams.has_captured()
        inherited = Inherited(run.timers)
        environment, current_test = run.environment(self.jail), os.environ.get(CURRENT_TEST)
        self.withheld = run.withheld
        self._watch_anew()
        process = self.jail.fork(env=environment, cwd=working_directory(), fds=streams.fds, keep=keep)
        if process is None:
            if current_test:
                os.environ[CURRENT_TEST] = current_test
            inherited.restore_inside()
            return Link(inner, streams.write_ends, quiet)
        self._process = self._witness.process = process
        run.seeds = generators.move_on()
        if not quiet:
            self._start_reading()
        return None

    @property
    def inner_channel(self) -> int:
        return self._inner.fileno()

    def spawn(self, argv: list[str], env: dict[str, str], cwd: str, fds: dict[int, int]) -> None:
        """In place of ``fork``. The program finds the channel and the pipes at the numbers they have here."""
        pipes = self.streams.pipes
        fds = fds | {it: it for it in (self.inner_channel, *pipes.values())}
        fds |= {1: pipes["stdout"], 2: pipes.get("stderr", pipes["stdout"])}
        self.withheld = self._run.withheld
        self._witness.is_our_fork = False
        self._watch_anew()
        try:
            process = self.jail.spawn(argv, env=env, cwd=cwd, fds=fds)
        except OSError as error:
            raise JailError(f"cannot start {argv[0]} in the jail: {error.strerror}") from None
        process.host_pid = census.host_pid(process.pid, self.jail.pids())
        self._process = self._witness.process = process
        self._start_reading()

    def begin(self, command: messages.RunTest | None) -> None:
        """Give a waiting jail its next piece of work, under a new watch."""
        self._watch_anew(first=self._is_new)
        self._is_new = False
        self._messages = self._bytes = 0
        self._reading = False
        quiet = not (self._console or self.streams.has_captured())
        if not quiet:
            self._start_reading()
        if self._console:
            self._console.follow(self.watch)
        self.answer(0, [quiet, command and [*command]])

    def count_anew(self) -> None:
        """Give the limits a fresh start within the present piece of work."""
        self._watch_anew()
        self._reading = False
        self._start_reading()

    def _watch_anew(self, *, first: bool = False) -> None:
        self.watch = Watch(self.jail, first=first)
        if not first:
            self._witness.forget()
        self.watch.stalled, self.watch.witness = self.stall, self._witness

    def exceeds(self, memory: int | None) -> bool:
        """Whether earlier tests have left more in the jail than a lower memory limit would allow."""
        is_lower = memory is not None and memory < (self.jail.limits.memory_bytes or 0)
        return is_lower and (memory or 0) < self.jail.counters().memory_bytes

    def can_take(self, settings: Settings) -> bool:
        """Whether this waiting jail can run a test with these limits."""
        return self._process.poll() is None and not self.exceeds(settings.memory)

    def _start_reading(self) -> None:
        if not self._reading:
            self._reading = True
            for fd, sink in self.streams.sinks.items():
                self.watch.capture(fd, sink)

    def receive(self, timeout: float | None = None) -> tuple[int, object] | None:
        """The next message after its number. None if the process has ended or a limit has fired."""
        channel = self._connection.fileno()
        while (body := self._channel.next()) is None:
            if self._ended:
                if not self._read():
                    return None
                continue
            readable = [channel] if self._reading else [channel, *self.streams.sinks]
            if self._console and self._console.relaying:
                readable.append(self._console.stdin)
            ready = self.watch.wait(self._process, readable=readable, timeout=timeout)
            if channel in ready:
                self._read()
            elif not ready:
                self._ended = True
            elif not self._reading:
                self.answer(0, READING)
                self._start_reading()
            elif self._console:
                self._console.relay()
        self._messages += 1
        if self._messages > MAX_MESSAGES:
            raise Garbled(f"more than {MAX_MESSAGES} messages")
        number, message = messages.parse(decode(body), self._run.colours)
        if number:
            self._start_reading()
            self.watch.drain()
        return number, message

    def has_message(self) -> bool:
        return self._channel.has_data() or self._read()

    def _read(self) -> bool:
        size = self._channel.read()
        if size is None and not self._ended:
            raise Garbled("nothing more, having shut its channel down")
        self._bytes += size or 0
        if self._bytes > MAX_BYTES:
            raise Garbled(f"more than {MAX_BYTES} bytes of messages")
        return bool(size)

    def answer(self, number: int, value: object) -> None:
        descriptor, self.descriptor = self.descriptor, None
        try:
            if not self._ended:
                self._channel.send(encode([number, value]), self._wait_for_room, descriptor)
        except OSError:
            raise Garbled("a question, having shut its channel down") from None

    def _wait_for_room(self) -> bool:
        self._ended = not self.watch.wait(self._process, writable=[self._connection.fileno()])
        return not self._ended

    def console(self) -> Console:
        if self._console is None:
            self._console = Console(self._run.config)
            self._owned.callback(self._console.close)
        self.streams.catch_up()
        return self._console

    def read_line(self, longest: int) -> bytes:
        """A line of pytest's stdin. It is read bytewise, so that what follows is left for later tests."""
        console, line = self.console(), b""
        with self.watch.deadline if console.may_hold_clock else contextlib.nullcontext():
            while len(line) < longest and not line.endswith(b"\n"):
                if not self.watch.wait(self._process, readable=[console.stdin]):
                    break
                try:
                    byte = os.read(console.stdin, 1)
                except OSError:
                    break
                if not byte:
                    break
                line += byte
        return line

    def finish(self, completed: bool, last: bool, no_space: bool, fault: Exception | None) -> Outcome:
        """``fault`` is the Garbled or JailError that cut the talk short. A fatal verdict outranks it."""
        try:
            if self._console:
                self._console.end()
            if not (completed or fault):
                self._start_reading()
            outcome = self.watch.finish(
                self._process, completed=completed or bool(fault), last=last or bool(fault), no_space=no_space
            )
        except JailError as error:
            return Outcome(Verdict.BROKEN, str(error))
        if leaked := outcome.leaked_processes:
            outcome = outcome._replace(leaked_processes=tuple(it for it in leaked if not pools.is_helper(it)))
        if fault is None or outcome.verdict.fatal:
            return outcome
        if isinstance(fault, Garbled):
            sender = "worker" if self.settings.scope == "worker" else "test"
            return outcome._replace(
                verdict=Verdict.CRASHED, message=f"crashed: the {sender} sent pytest {fault}"
            )
        return outcome._replace(verdict=Verdict.BROKEN, message=str(fault))

    def interrupt(self) -> None:
        """After Ctrl-C: let the jail tear its fixtures down."""
        grace = Deadline(_GRACE_SECONDS)
        with contextlib.suppress(Garbled, ProcessLookupError):
            self._process.send_signal(signal.SIGINT)
            while not grace.has_passed() and (received := self.receive(grace.left())):
                number, message = received
                if isinstance(message, messages.Interrupted | messages.SessionEnded):
                    break
                if isinstance(message, messages.Coverage):
                    self._run.coverage.receive(message.data)
                elif number:
                    self.answer(number, None)

    def close(self) -> None:
        self._owned.close()


def flush_terminal() -> None:
    """Empty Python's buffers before capturing starts, or a fork would write them out a second time."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError, ValueError, AttributeError:
            continue


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"
