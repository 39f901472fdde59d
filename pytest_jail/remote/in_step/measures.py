"""A test's measurements of its own process, which would miss the module's work.

CPU clocks and peak memory include the jail's, as the kernel counts them. What only the module's own
interpreter could report, and so could forge, is refused.
"""

import _tracemalloc
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.callers import is_callers, module_of, runs_callers_code
from pytest_jail.remote.peer import Peer

__tracebackhide__ = True
_is_tracing = _tracemalloc.is_tracing
_measured: list[Measures] = []
#: What jails have added to the clocks. Nothing is counted until somebody has read one.
_added: list[float] = []


class Measures:
    def __init__(self, session: Peer) -> None:
        self._session = session
        self._was_traced = False
        self._profiler = _profiler()
        _start()
        _measured.append(self)
        session.undo.callback(_measured.remove, self)

    def save(self) -> object:
        return None

    def restore(self, saved: Any) -> None:
        self._was_traced = False

    def before(self, session: Peer, values: tuple[object, ...]) -> None:
        self._was_traced = _is_tracing()
        hook = sys.gettrace() or sys.getprofile()
        is_tests = type(hook) in (FunctionType, MethodType) and is_callers(hook.__module__)
        if is_tests or (session.in_test and _profiler() != self._profiler):
            session.refuse(
                "a trace or profile function cannot see the calls that an untrusted module makes. "
                "Fix: patch the function that you want to count, or inspect its source"
            )

    def after(self, session: Peer, result: object) -> None:
        pass

    def count(self) -> int:
        """Add what the jail has used since it was last asked. Returns its peak memory."""
        if not _added or self._session.connection is None:
            return 0
        seconds, peak = self._session.connection.take_usage()
        _added[0] += seconds
        return peak

    def read(self) -> int:
        session = self._session
        if session.in_test and session.failure is None and session.imported:
            session.connected()  # or the jail's start would count as the next call's work
        return self.count()

    def check_tracing(self) -> None:
        if self._was_traced:
            self._session.refuse(
                "tracemalloc cannot see what an untrusted module allocates in its jail. Fix: limit the jail "
                'instead, as with @pytest.mark.jail(memory="32m")'
            )


def _profiler() -> object:
    return sys.monitoring.get_tool(sys.monitoring.PROFILER_ID) or sys.getprofile()


def _jails() -> tuple[float, int]:
    """The CPU time that jails have used, and their peak memory."""
    if not _measured or module_of(sys._getframe(3)).startswith("pytest_jail"):
        return _added[0] if _added else 0.0, 0
    _added[:] = _added or [0.0]
    peak = sum(it.read() for it in _measured[:])
    return _added[0], peak


def _clock(unit: int, clock: Callable[[], float]) -> float:
    added = _jails()[0] * unit
    return clock() + (added if unit == 1 else int(added))


def _times(times: Callable[[], os.times_result]) -> os.times_result:
    added, own = _jails()[0], times()
    return type(own)((own[0] + added, *own[1:]))


def _usage(getrusage: Callable[[int], Any], who: int) -> object:
    seconds, peak = _jails() if who == resource.RUSAGE_SELF else (0.0, 0)
    own = getrusage(who)
    return type(own)((own[0] + seconds, own[1], own[2] + peak // 1024, *own[3:]))


def _traced(read: Callable[[], object]) -> object:
    if runs_callers_code(sys._getframe(2)):
        for it in _measured[:]:
            it.check_tracing()
    return read()


@cache
def _start() -> None:
    for name in ("process_time", "thread_time"):
        listening.wrap(time, name, partial(_clock, 1))
        listening.wrap(time, f"{name}_ns", partial(_clock, 10**9))
    listening.wrap(os, "times", _times)
    listening.wrap(resource, "getrusage", _usage)
    for name in ("get_traced_memory", "take_snapshot"):
        listening.when_imported("tracemalloc", partial(listening.wrap, name=name, wrapper=_traced))
