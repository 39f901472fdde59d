"""One command in a live jail, from its start to its verdict, and then whatever it left running.

``Jail.run`` supervises in the caller's thread. ``Jail.spawn`` gives each command a thread, so that
its limits hold while nobody waits for it.
"""

import os
import signal
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pytest_jail.deadline import Deadline
from pytest_jail.errors import JailError
from pytest_jail.library.streams import Streams
from pytest_jail.sandbox.environment import minimal_environment
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.relay import counted, pump
from pytest_jail.sandbox.watch import Watch
from pytest_jail.verdicts import Outcome, Verdict

Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Arguments = Word | Sequence[Word]
#: How often to look whether the processes that a command left behind are still there.
_LINGER_SECONDS = 0.05


class Launch(NamedTuple):
    argv: tuple[str, ...]
    cwd: str
    #: None for the jail's own.
    env: dict[str, str] | None
    umask: int | None


def launch(
    args: Arguments, shell: bool, cwd: Word | None, env: Mapping[Any, Any] | None, umask: int
) -> Launch:
    """Check subprocess's arguments as it would."""
    argv = tuple(map(os.fsdecode, [args] if isinstance(args, str | bytes | os.PathLike) else args))
    if not argv:
        raise ValueError("the command is empty")
    folder = "/" if cwd is None else os.path.join("/", os.fsdecode(cwd))
    variables = None if env is None else {os.fsdecode(name): os.fsdecode(it) for name, it in env.items()}
    words = (*argv, folder, *(variables or ()), *(variables or {}).values())
    if "\0" in "".join(words):
        raise ValueError("embedded null byte")
    if variables and any("=" in name or not name for name in variables):
        raise ValueError("illegal environment variable name")
    return Launch(
        ("/bin/sh", "-c", *argv) if shell else argv, folder, variables, umask if umask >= 0 else None
    )


class Owner(Protocol):
    """The jail and all its commands, as one command needs them."""

    jail: OpenJail

    def is_busy(self) -> bool: ...
    def is_empty(self) -> bool: ...
    def stop(self, reason: Verdict) -> None: ...
    def record(self, outcome: Outcome) -> None: ...
    def forget(self, job: Job) -> None: ...


class Job:
    def __init__(self, live: Owner, what: Launch, streams: Streams) -> None:
        self.live, self.streams = live, streams
        jail = live.jail
        self.watch = Watch(jail, stop=self._limit_fired)
        streams.count = counted(self.watch)
        env = minimal_environment(jail) if what.env is None else what.env
        self.process = jail.spawn(what.argv, env=env, cwd=what.cwd, fds=streams.fds, umask=what.umask)
        streams.started()
        #: Set when the command has its outcome, and when the job no longer uses the jail.
        self.judged, self.released = threading.Event(), threading.Event()
        self.outcome = Outcome(Verdict.BROKEN, "the command's supervisor failed")
        #: The signals that the caller sent, of which dying is no crash.
        self.sent: set[int] = set()
        #: Why the whole jail was emptied: a limit's verdict, or ``ok`` if the caller asked.
        self.stopped_by: Verdict | None = None

    def send_signal(self, number: int) -> None:
        if not 0 <= number < signal.NSIG:
            raise ValueError(f"{number} is not a signal's number")
        self.sent.add(number)
        self.process.send_signal(number)

    def kill(self) -> None:
        """It leads its own session, so it cannot leave the process group."""
        self.sent.add(signal.SIGKILL)
        self.process.send_signal(signal.SIGKILL, group=True)

    def _limit_fired(self) -> None:
        # Stop the jail only once. A limit that is noticed late must not kill commands that started since.
        if self.stopped_by is None:
            self.live.stop(self.watch.fired or Verdict.BROKEN)

    def run(self, timeout: float | None) -> bool:
        """Supervise in this thread, and hand over to another only if the command leaves something running."""
        try:
            in_time = self.supervise(timeout)
            self.judged.set()
            self.flush()
            lingers = self.has_leftovers()
        except BaseException:
            self.abandon()
            raise
        if lingers:
            self.go_on_in_thread()
        else:
            self.release()
            self.streams.close()
        return in_time

    def supervise(self, timeout: float | None = None) -> bool:
        """Serve the command until it ends. Returns False if ``timeout`` passed and it was killed."""
        watch, process, streams = self.watch, self.process, self.streams
        relays = streams.inputs + streams.outputs
        deadline = Deadline(timeout)
        in_time = True
        while process.returncode is None and not watch.fired:
            if (left := deadline.left()) == 0 and process.poll() is None:
                in_time, deadline = False, Deadline()
                self.kill()
            elif pump(watch, process, relays, timeout=left):
                process.poll()  # a relay that is always ready would hide its end
        for relay in streams.inputs:
            relay.close()
        self._drain()
        self._judge(process.wait(), in_time)
        return in_time

    def _drain(self) -> None:
        for relay in self.streams.outputs:
            relay.drain()
            relay.write()

    def _judge(self, returncode: int, in_time: bool) -> None:
        stopped_by = self.stopped_by if returncode == -signal.SIGKILL else None
        expected = returncode >= 0 or -returncode in self.sent or stopped_by is not None
        outcome = self.watch.finish(self.process, completed=expected, last=False)
        if outcome.verdict is Verdict.OOM and self.stopped_by is None:
            self.live.stop(Verdict.OOM)  # now, rather than when another command's watch next looks
        self.live.record(outcome)
        if not outcome.verdict.fatal and stopped_by not in (None, Verdict.OK):
            assert stopped_by
            message = f"killed with the rest of the jail, when another command reached its {stopped_by} limit"
            outcome = outcome._replace(verdict=stopped_by, message=message)
        elif not outcome.verdict.fatal and not in_time:
            outcome = outcome._replace(verdict=Verdict.TIMEOUT)
        self.outcome = outcome

    def has_leftovers(self) -> bool:
        """Whether processes outlive the command that write to its streams or that no other job times."""
        if self.stopped_by is not None:
            return False
        limits = self.live.jail.limits
        writing = any(relay.source is not None for relay in self.streams.outputs)
        untimed = (limits.timeout_seconds or limits.cpu_seconds) and not self.live.is_busy()
        return bool(writing or untimed) and not self.live.is_empty()

    def linger(self) -> None:
        """Keep the command's limits on what it left running, and its pipes open."""
        try:
            if self.has_leftovers():
                while self.has_leftovers():
                    pump(self.watch, None, self.streams.outputs, timeout=_LINGER_SECONDS)
                if self.watch.fired:
                    self.live.record(self.watch.finish(None, completed=True, last=False))
                self._drain()
        finally:
            self.release()

    def flush(self) -> None:
        """Wait until the caller's own pipes and files have taken all the output."""
        for relay in self.streams.outputs:
            relay.write(None)

    def release(self) -> None:
        self.live.forget(self)
        self.judged.set()
        self.released.set()

    def abandon(self) -> None:
        """Its supervisor was interrupted or has failed, so the command must not run on."""
        try:
            if self.process.returncode is None:
                self.kill()
        except JailError:
            pass  # the jail has died, and the command with it
        finally:
            self.release()
            self.streams.close()

    def check(self) -> None:
        """Raise if there is no result to give, because the jail broke or output was lost."""
        if self.outcome.verdict is Verdict.BROKEN:
            raise JailError(self.outcome.message)
        for relay in (*self.streams.inputs, *self.streams.outputs):
            if relay.error:
                raise relay.error

    def go_on_in_thread(self) -> None:
        try:
            threading.Thread(target=self._go_on, name="pytest-jail", daemon=True).start()
        except RuntimeError:
            self.abandon()
            raise

    def _go_on(self) -> None:
        try:
            if not self.judged.is_set():
                self.supervise()
                self.judged.set()
            self.linger()
            self.flush()
        except (JailError, OSError) as error:
            if not self.judged.is_set():
                self.outcome = Outcome(Verdict.BROKEN, str(error))
        finally:
            self.abandon()
