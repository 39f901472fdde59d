"""The supervisor's loop, and the verdict that it reaches from the kernel's counters and its own clock."""

import os
import select
from collections.abc import Callable, Sequence

from pytest_jail.deadline import Deadline, monotonic
from pytest_jail.errors import JailError
from pytest_jail.sandbox.cgroups.base import Counters
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.processes.process import Process
from pytest_jail.text import format_size
from pytest_jail.verdicts import Evidence, Outcome, Usage, Verdict
lazy from pytest_jail.sandbox.witness import Witness

#: How often counters are read while a jail runs. A payload may wait for ever on a child that was killed.
_TICK_SECONDS = 0.1
_CHUNK, _MUCH_CACHE = 1 << 16, 1 << 20
_CORES = os.cpu_count() or 1


class Watch:
    """Times one piece of work in a jail. Several may share a jail, each used by one thread."""

    def __init__(
        self,
        jail: OpenJail,
        stop: Callable[[], None] | None = None,
        *,
        first: bool = False,
        excused: Callable[[], float] | None = None,
    ) -> None:
        """``stop`` ends the work when a limit fires. By default it kills all the jail's processes.

        ``first`` counts what the jail has used so far as part of this work. ``excused`` gives the seconds
        since it was last asked that are not to count against the timeout.
        """
        self.jail = jail
        #: The limit that ended the work, if one has.
        self.fired: Verdict | None = None
        self._stop = stop or jail.kill
        self._sinks: dict[int, Callable[[bytes], object]] = {}
        self._output = 0
        self._disk_was_full = self._was_held = False
        self._broken = ""
        self._before, self._peak_is_own = jail.begin_measuring(self, first=first)
        self._sampled_memory = self._most_cache = 0
        #: Asked before a kill and after a crash.
        self.witness: Witness | None = None
        self._evidence = Evidence()
        self._waiter, self._pipes = select.poll(), select.poll()
        self._interest: object = None
        self._alarm = jail.hold.alarm if jail.hold else -1
        #: The timeout's clock. The other limits go on applying while it is held.
        self.deadline = Deadline()
        self._excused = excused
        #: Asked at each look at the counters. If it gives a reason, the work ends as broken.
        self.stalled: Callable[[], str | None] | None = None
        #: While the time limits are lifted: how long they may be, and the CPU time at their lifting.
        self._lifted: tuple[Deadline, float] | None = None
        self._lifted_seconds = 0.0
        self._started = monotonic()
        self._next_sample = self._started + self._sample_interval(0.0)

    def capture(self, fd: int, sink: Callable[[bytes], object]) -> None:
        """Feed what arrives on a pipe to ``sink``, counting it as output. The caller closes ``fd``."""
        os.set_blocking(fd, False)
        self._sinks[fd] = sink
        self._pipes.register(fd, select.POLLIN)
        self._interest = None

    def count(self, size: int) -> int:
        """Count bytes as output, and return how many of them are within the limit."""
        room = max((self.jail.limits.output_bytes or size + self._output) - self._output, 0)
        self._output += size
        if size > room:
            self._fire(Verdict.OUTPUT)
        return min(size, room)

    def allow(self, seconds: float) -> None:
        """Until ``resume``, count no time as this work's. That can last for ``seconds`` in all."""
        if self._lifted is None:
            self._lifted = Deadline(seconds - self._lifted_seconds), self._counters().cpu_seconds
            self.deadline.hold()

    def resume(self) -> None:
        if self._lifted:
            (allowance, cpu_before), self._lifted = self._lifted, None
            self.deadline.release()
            self._lifted_seconds += allowance.spent()
            self._started += allowance.spent()
            used = self._counters().cpu_seconds - cpu_before
            self._before = self._before._replace(cpu_seconds=self._before.cpu_seconds + used)

    def wait(
        self,
        process: Process | None,
        readable: Sequence[int] = (),
        writable: Sequence[int] = (),
        timeout: float | None = None,
    ) -> list[int]:
        """Return the descriptors that are ready, before any captured pipe is read.

        The list is empty once the process has ended, a limit has fired or ``timeout`` has passed.
        """
        now = monotonic()
        give_up = None if timeout is None else now + timeout
        while True:
            due = self._enforce(now)
            if self.fired:
                return []
            end_fd = process.fileno() if process and process.returncode is None else -1
            has_ended = process is not None and end_fd < 0
            if (interest := (end_fd, *readable, None, *writable)) != self._interest:
                self._listen(end_fd, readable, writable)
                self._interest = interest
            if give_up is not None:
                due = min(due, give_up)
            events = self._waiter.poll(0 if has_ended else max(due - now, 0) * 1000)
            if self._alarm in dict(events):
                events, self._next_sample = [it for it in events if it[0] != self._alarm], 0.0
                self._enforce(monotonic())
            if ready := [fd for fd, _ in events if fd != end_fd and fd not in self._sinks]:
                return ready
            for fd, _ in events:
                if fd != end_fd:
                    self._read(fd)
                elif process:
                    process.wait()
            now = monotonic()
            if has_ended or (give_up is not None and now >= give_up):
                return []

    def _listen(self, end_fd: int, readable: Sequence[int], writable: Sequence[int]) -> None:
        self._waiter = select.poll()
        for fd in (*readable, *self._sinks, end_fd):
            if fd >= 0:
                self._waiter.register(fd, select.POLLIN)
        if self.jail.hold:
            self._waiter.register(self._alarm, self.jail.hold.event)
        for fd in writable:
            self._waiter.register(fd, select.POLLOUT | (select.POLLIN if fd in readable else 0))

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal says that it has ended
            data = b""
        if not data:
            del self._sinks[fd]
            self._pipes.unregister(fd)
            self._interest = None
        elif allowed := self.count(len(data)):
            self._sinks[fd](data[:allowed])
        return len(data)

    def drain(self) -> None:
        """Read what the captured pipes hold now."""
        for fd, _ in self._pipes.poll(0):
            # No pipe holds more than this, so the rest comes from a writer that is still at work.
            for _ in range((1 << 20) // 4096):
                if not self._read(fd):
                    break

    def _enforce(self, now: float) -> float:
        """Fire any limit that is due, and return when to look again."""
        if now >= self._next_sample and not self.fired:
            if self._lifted and self._lifted[0].has_passed():
                self.resume()
            self.sample()
            if self.stalled and not self.fired and (reason := self.stalled()):
                self._broken = reason
                self._fire(Verdict.BROKEN)
        self.deadline.seconds = self.jail.limits.timeout_seconds
        if self._excused and self.deadline.has_passed():
            self.deadline.excuse(self._excused())
        left = self.deadline.left()
        if left == 0:
            self._fire(Verdict.TIMEOUT)
        return self._next_sample if left is None else min(now + left, self._next_sample)

    def sample(self) -> None:
        """Look at the counters now, for instance before a teardown frees the disk that a test filled."""
        if self._excused:
            self.deadline.excuse(self._excused())
        counters = self._counters()
        used = 0.0 if self._lifted else counters.cpu_seconds - self._before.cpu_seconds
        self._next_sample = monotonic() + self._sample_interval(used)
        if self._was_held or counters.oom_kills > self._before.oom_kills:
            self._fire(Verdict.OOM)
        elif self._disk_was_full and self.jail.folder:
            self._fire(Verdict.CRASHED)
        elif used >= (self.jail.limits.cpu_seconds or float("inf")):
            self._fire(Verdict.CPU_TIME)

    def _sample_interval(self, used: float) -> float:
        limit = self.jail.limits.cpu_seconds
        return _TICK_SECONDS if limit is None else min(max((limit - used) / _CORES, 0.005), _TICK_SECONDS)

    def _counters(self) -> Counters:
        jail = self.jail
        try:
            counters = jail.recent_counters()
            self._disk_was_full |= jail.limits.disk_bytes is not None and jail.is_disk_full()
        except OSError as error:
            self._broken = f"cannot read the jail's counters: {error}"
            self._fire(Verdict.BROKEN)
            return self._before
        if self.fired is None:
            self._was_held |= counters.excesses > self._before.excesses or self._was_refused(counters)
        self._most_cache = max(self._most_cache, counters.cache_bytes)
        held = counters.memory_bytes - counters.cache_bytes
        if self.witness and counters.cache_bytes > self._before.cache_bytes + _MUCH_CACHE:
            # The cgroup's peak may be that of the cache, and hide an earlier one of the payload's.
            held = min(
                held + self.witness.freed_bytes(), counters.peak_memory_bytes - self._before.cache_bytes
            )
        self._sampled_memory = max(self._sampled_memory, held)
        return counters

    def _was_refused(self, counters: Counters) -> bool:
        """The payload says that a system call has failed, and the jail has been full."""
        limit = self.jail.limits.memory_bytes or 2**63
        is_full = self._before.peak_memory_bytes < limit <= counters.peak_memory_bytes
        can_be_refused = is_full and self.jail.cgroups.version == "v1"
        return can_be_refused and self.witness is not None and self.witness.has_complained()

    def _fire(self, verdict: Verdict) -> None:
        if not self.fired:
            self.fired = verdict
            if self.witness:
                self._evidence = self.witness.before_kill(verdict)
            self._end(self._stop)

    def _end(self, stop: Callable[[], None]) -> None:
        try:
            stop()
        except JailError as error:
            self._broken = str(error)

    def finish(
        self, process: Process | None, *, completed: bool, last: bool = True, no_space: bool = False
    ) -> Outcome:
        """Reach the verdict. Callers apply ``on_throttle``, and ignore ``pids`` and ``disk`` for a pass.

        ``completed``: the payload gave its result, so its end is no crash. ``last``: name and kill what is
        still running. ``no_space``: the payload says that it failed with ENOSPC.
        """
        self.resume()
        wall = monotonic() - self._started
        leaked: tuple[str, ...] = ()
        if last and not self.fired:
            leaked = self.jail.processes(but=process)
            self._end(self.jail.dismiss if completed and not leaked else self.jail.kill)
        if process and process.returncode is None and (last or not completed):
            process.poll()
        if process and process.peak_memory_bytes and not process.inherited_bytes:
            self.jail.note_ended(process.peak_memory_bytes)
        self.drain()
        self._disk_was_full |= no_space and self.jail.limits.disk_bytes is not None
        now, before = self._counters(), self._before
        self.jail.end_measuring(self)
        peak = now.peak_memory_bytes - self._most_cache
        if not self._peak_is_own and now.peak_memory_bytes <= before.peak_memory_bytes:
            peak = before.memory_bytes - before.cache_bytes
        cpu = now.cpu_seconds - before.cpu_seconds
        if self.jail.is_estimated and process:
            peak, cpu = (
                max(peak, process.peak_memory_bytes),
                max(cpu, process.cpu_seconds - before.cpu_seconds),
            )
        usage = Usage(
            max(peak, self._sampled_memory),
            cpu,
            wall,
            max(now.throttled_seconds - before.throttled_seconds, 0.0),
            max(now.throttled_periods - before.throttled_periods, 0),
        )
        verdict, message = self._judge(now, usage, None if completed else process, completed)
        if verdict is Verdict.OOM:
            usage = usage._replace(peak_memory_bytes=self.jail.limits.memory_bytes or 0)
        elif verdict is Verdict.CRASHED and self.witness and not self.fired:
            self._evidence = self.witness.after_crash()
        return Outcome(verdict, message, self.jail.limits, usage, leaked, self._evidence)

    def _judge(
        self, now: Counters, usage: Usage, ended: Process | None, completed: bool
    ) -> tuple[Verdict, str]:
        limits = self.jail.limits
        was_killed = now.oom_kills > self._before.oom_kills
        if was_killed and not (now.at_memory_limit or self._was_held):
            peak = format_size(usage.peak_memory_bytes)
            return (
                Verdict.BROKEN,
                f"the machine or an enclosing cgroup ran out of memory; the jail's peak was {peak}",
            )
        if was_killed or self._was_held:
            limit = format_size(limits.memory_bytes or 0)
            return Verdict.OOM, f"out of memory: limit {limit}, peak {limit}"
        if self.fired is Verdict.TIMEOUT:
            return Verdict.TIMEOUT, f"timed out: limit {limits.timeout_seconds:g} s"
        if limits.cpu_seconds and usage.cpu_seconds >= limits.cpu_seconds:
            return (
                Verdict.CPU_TIME,
                f"out of CPU time: limit {limits.cpu_seconds:g} s, used {usage.cpu_seconds:.2f} s",
            )
        if self.fired is Verdict.OUTPUT:
            return Verdict.OUTPUT, f"too much output: limit {format_size(limits.output_bytes or 0)}"
        if self._broken or (ended and ended.orphaned):
            return Verdict.BROKEN, self._broken or "the jail's init has died"
        cause: tuple[Verdict, str] | None = None
        if now.refused_forks > self._before.refused_forks:
            cause = Verdict.PIDS, f"too many processes and threads: limit {limits.pids}"
        elif self._disk_was_full:
            cause = Verdict.DISK, f"out of disk space: limit {format_size(limits.disk_bytes or 0)}"
            if self.jail.folder:  # no write could be refused, so the monitor has killed it
                return Verdict.CRASHED, f"crashed: killed ({cause[1]})"
        if not completed:
            return Verdict.CRASHED, f"crashed: {_ending(ended)}" + (f" ({cause[1]})" if cause else "")
        throttled = usage.throttled_periods >= 2 and usage.throttled_seconds >= 0.05 * usage.wall_seconds
        if throttled and (not cause or self.jail.settings.on_throttle == "fail"):
            held = f"held back {usage.throttled_seconds:.2f} s in {usage.throttled_periods} periods"
            return Verdict.THROTTLED, f"throttled: limit {limits.cpus:g} cpus, {held}"
        return cause or (Verdict.OK, "")


def _ending(process: Process | None) -> str:
    import signal

    if process is None or process.returncode is None:
        return "it gave no result"
    if process.returncode >= 0:
        return f"exited with status {process.returncode} and no result"
    names = {int(it): it.name for it in signal.Signals}
    return f"killed by {names.get(-process.returncode, f'signal {-process.returncode}')}"
