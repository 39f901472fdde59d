"""A jailed worker's events on their way to the controller.

xdist sends six messages a test. Sending quick tests' events together pays for the checking.
"""

import contextlib
import threading
from typing import Any

from pytest_jail.internals.xdist import Worker
from pytest_jail.plugin.plain.encoding import encode

#: The event that holds other events, encoded.
BATCH = "jail_batch"
#: A larger event goes by xdist's own way, which has no limits.
_LARGEST_BATCHED = 1 << 16
_LONGEST_DELAY_SECONDS = 0.05
#: With fewer tests waiting, the scheduler needs to hear at once, or the worker would run dry.
_ENOUGH_WAITING = 16


class Outbox:
    """Takes over the worker's events. They stay in order."""

    def __init__(self, worker: Worker) -> None:
        self._send, self._channel = worker.send_event, worker.channel
        self._batch: list[bytes] = []
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._received = self._completed = 0
        self._is_urgent = False
        worker.divert_events(self.send)
        worker.watch_queue(self._count)

    def _count(self, tests: int) -> None:
        self._received += tests

    def send(self, name: str, **fields: Any) -> None:
        if name == "runtest_protocol_complete":
            self._completed += 1
            self.post(name, **fields)
            if self._is_urgent or self._received - self._completed < _ENOUGH_WAITING:
                self.flush()
            return
        with self._lock:
            self.flush()
            self._send(name, **fields)

    def post(self, name: str, *, urgent: bool = False, **fields: object) -> None:
        """Send this soon, or if ``urgent``, with the end of its test."""
        data = encode([name, fields])
        with self._lock:
            if len(data) > _LARGEST_BATCHED:
                self.flush()
                self._send(name, **fields)
            else:
                self._batch.append(data)
            self._is_urgent |= urgent
            if self._timer is None:
                self._timer = threading.Timer(_LONGEST_DELAY_SECONDS, self._on_time)
                self._timer.daemon = True
                self._timer.start()

    def _on_time(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the controller has gone
            self._timer = None
            self.flush()

    def flush(self) -> None:
        with self._lock:
            batch, self._batch, self._is_urgent = self._batch, [], False
            if batch:
                self._channel.send((BATCH, batch))
