"""A jail and the commands in it. A Jail has one at a time, and a new one after each reset or restore."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from pytest_jail.deadline import monotonic
from pytest_jail.errors import JailError
from pytest_jail.library.job import Job, Launch
from pytest_jail.library.results import Event, Stats
from pytest_jail.library.streams import Streams
from pytest_jail.sandbox.runtime import open_jail
from pytest_jail.sandbox.spec import Spec
from pytest_jail.text import format_size
from pytest_jail.verdicts import Outcome, Verdict

if TYPE_CHECKING:
    from pytest_jail.remote.loading import Loaded
    from pytest_jail.sandbox.layers.snapshots import Snapshot


class LiveJail:
    """Its lock is the only one that supervising threads take, and nobody waits for them while holding it."""

    def __init__(self, spec: Spec, base: Snapshot | None, events: list[Event]) -> None:
        self.jail = open_jail(spec._replace(layers=base.layers) if base else spec)
        #: Keeps the directories below the jail's layer.
        self.base = base
        self.modules: list[Loaded] = []
        #: The last snapshot, and whether anything can have been written since.
        self._snapshot = base
        self.touched = False
        self._lock = threading.RLock()
        self._jobs: set[Job] = set()
        self._clocks = ExitStack()
        self._events = events
        self._noted_kills = self._noted_periods = 0
        self._opened = monotonic()

    def start(self, what: Launch, streams: Streams) -> Job:
        with self._lock:
            self.touched = True
            job = Job(self, what, streams)
            self._jobs.add(job)
            return job

    def forget(self, job: Job) -> None:
        with self._lock:
            self._jobs.discard(job)

    def is_busy(self) -> bool:
        """Whether a command is running."""
        with self._lock:
            return any(job.process.returncode is None for job in self._jobs)

    def is_in_use(self) -> bool:
        return bool(self.modules or self._jobs)

    def is_empty(self) -> bool:
        return not self.jail.pids()

    def stop(self, reason: Verdict) -> None:
        """Kill every process. The jail's counters cannot tell one command's share, so a limit ends all."""
        with self._lock:
            for job in self._jobs:
                job.stopped_by = job.stopped_by or reason
            self.jail.kill()
            self._clocks.close()

    def kill(self) -> None:
        while self.modules:
            self.modules.pop().close()
        jobs = self._jobs.copy()
        with suppress(JailError):  # its init has died, and the commands with it
            self.stop(Verdict.OK)
        for job in jobs:
            job.released.wait()

    def close(self) -> None:
        try:
            if self.is_in_use() or self.jail.paused or self._can_affect_host():
                self.kill()
        finally:
            self.jail.close()

    def _can_affect_host(self) -> bool:
        """Then nothing may outlive ``close``, which otherwise leaves the killing to the helper."""
        return self.jail.settings.reaches_host() or bool(self.jail.settings.publish)

    def pause(self) -> None:
        with self._lock:
            if not self.jail.paused:
                self.jail.pause()
                for job in self._jobs:
                    self._clocks.enter_context(job.watch.deadline)

    def resume(self) -> None:
        with self._lock:
            if self.jail.paused:
                self._clocks.close()
                self.jail.resume()

    @contextmanager
    def still(self) -> Iterator[None]:
        """Pause whatever runs, where the host allows it, so that the files are those of one moment."""
        must_pause = not self.jail.paused and "freezer" in self.jail.cgroups.fds and not self.is_empty()
        try:
            if must_pause:
                self.pause()
            yield
        finally:
            if must_pause:
                self.resume()

    def take_snapshot(self) -> Snapshot:
        from pytest_jail.sandbox.layers.snapshots import take_snapshot

        if self.touched or self._snapshot is None:
            can_change = not self.is_empty()
            with self.still():
                self._snapshot = take_snapshot(self.jail, self.base, self._snapshot)
            self.touched = can_change
        return self._snapshot

    def stats(self) -> Stats:
        jail = self.jail
        counters = jail.counters()
        return Stats(
            counters.memory_bytes,
            counters.peak_memory_bytes,
            counters.cpu_seconds,
            monotonic() - self._opened,
            counters.throttled_seconds,
            counters.throttled_periods,
            counters.oom_kills,
            len(jail.pids()),
            jail.limits,
        )

    def record(self, outcome: Outcome) -> None:
        """Turn a command's verdict into an event. What counters show is told once, whoever saw it."""
        if outcome.verdict in (Verdict.OOM, Verdict.THROTTLED):
            self.note_counters()
        elif outcome.verdict is not Verdict.OK:
            self._events.append(Event(outcome.verdict, outcome.message, time.time()))

    def note_counters(self) -> None:
        with self._lock:
            counters, limits = self.jail.counters(), self.jail.limits
            if (periods := counters.throttled_periods - self._noted_periods) >= 2:
                self._noted_periods = counters.throttled_periods
                message = f"throttled: held back in {periods} periods"
                self._events.append(Event(Verdict.THROTTLED, message, time.time()))
            if counters.oom_kills > self._noted_kills and counters.at_memory_limit:
                self._noted_kills = counters.oom_kills
                message = f"out of memory: limit {format_size(limits.memory_bytes or 0)}"
                self._events.append(Event(Verdict.OOM, message, time.time()))
