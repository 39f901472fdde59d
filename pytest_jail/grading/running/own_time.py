"""Bounding the time that a test itself spends on what a submission gave it.

``while steps(n) > 0`` or ``for _ in range(n)`` needs no more calls to go on for ever. What a test needs with
the reference solution is its own, and so is the time that it takes to explain a failure.
"""

import signal
import threading
import time
from collections.abc import Callable, Generator
from types import FrameType
from typing import NoReturn

from pytest_jail.remote.callers import UNPATCHED, module_of

__builtins__ = UNPATCHED
_TICK_SECONDS, _EXPLAINING_SECONDS = 0.1, 0.5
#: How much slower than with the reference a test may run, for a busy machine or a larger answer.
_LEEWAY = 3
_set_handler, _set_timer, _clock = signal.signal, signal.setitimer, time.clock_gettime


def _explains_a_failure(frame: FrameType | None) -> bool:
    in_diff = False
    while frame is not None:
        module, name = module_of(frame), frame.f_code.co_name
        in_diff |= module in ("difflib", "pprint")
        if name == "_call_reprcompare" or (
            in_diff and module == "unittest.case" and name.startswith("assert")
        ):
            return True
        frame = frame.f_back
    return False


class OwnTime:
    def __init__(self) -> None:
        #: The CPU time of each step with the reference solution.
        self._needed: dict[object, float] = {}

    def measured(self, step: object) -> Generator[None, object, object]:
        started = _clock(time.CLOCK_PROCESS_CPUTIME_ID)
        try:
            return (yield)
        finally:
            seconds = _clock(time.CLOCK_PROCESS_CPUTIME_ID) - started
            self._needed[step] = max(seconds, self._needed.get(step, 0.0))

    def bounded(
        self, step: object, timeout: float | None, expire: Callable[[float], NoReturn]
    ) -> Generator[None, object, object]:
        """``expire`` is given the seconds that were the submission's doing."""
        if timeout is None or threading.current_thread() is not threading.main_thread():
            return (yield)
        needed, spent, explaining = self._needed.get(step, 0.0), 0.0, 0.0
        allowed, tick = timeout + _LEEWAY * needed, min(_TICK_SECONDS, timeout / 10)

        def on_tick(number: int, frame: FrameType | None) -> None:
            # This frame is not hidden from reports. The interrupted one may have no line, which pytest needs.
            nonlocal spent, explaining
            if _explains_a_failure(frame):
                if (explaining := explaining + tick) > _EXPLAINING_SECONDS:
                    raise AssertionError("the values differ, and are too large to show how")
            elif (spent := spent + tick) >= allowed:
                _set_timer(signal.ITIMER_VIRTUAL, 0)
                expire(spent - needed)

        previous = _set_handler(signal.SIGVTALRM, on_tick)
        _set_timer(signal.ITIMER_VIRTUAL, tick, tick)
        # A loop in C runs no handler. SIGPROF then ends the worker, and xdist starts another.
        _set_timer(signal.ITIMER_PROF, 2 * allowed + 5)
        try:
            return (yield)
        finally:
            _set_timer(signal.ITIMER_VIRTUAL, 0)
            _set_timer(signal.ITIMER_PROF, 0)
            _set_handler(signal.SIGVTALRM, previous)
