"""Forking from within the call hook, for tests that are nothing but a function.

Most of the pages that a fork copies are those of pytest's hooks. For a test with no marks and no fixtures of
its own, those hooks do the same up to the call whichever test it is. So the nursery goes that far once, with
the first such test as an understudy, and each fork only calls its own test's function.

If that passes in silence, there is nothing for the rest of the hooks to report. If anything else happens, the
understudy takes on the test's identity, and the hooks that are under way finish as they would have for it.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import pytest

from pytest_jail.plugin import internals
from pytest_jail.plugin.protocol.inside import Inside, clock, leave

__tracebackhide__ = True

#: The command for a test that a fork of the understudy can just call.
CALL = "call"
_IDLE_MARKS = ("parametrize", "jail")
_now = partial(time.time)


def is_bare(item: pytest.Item) -> bool:
    """Whether the item is an undecorated function that takes only parameters and ready, wide fixtures."""
    if type(item) is not pytest.Function or any(it.name not in _IDLE_MARKS for it in item.iter_markers()):
        return False
    attributes = getattr(item.function, "__dict__", {None: None})
    return attributes.keys() <= {"pytestmark"} and internals.ready_arguments(item) is not None


class Understudy(Inside):
    def serve_from_call(self, item: pytest.Item, fork: Callable[[], None]) -> NoReturn:
        """Go as far as the item's call, and ``fork`` there. It returns once in each jail."""
        self._fork = fork
        self._has_stray_exceptions = internals.stray_exceptions(self._config)
        #: What pytest asked for, if that turned out not to be a call.
        self._other_work: list[Any] | None = None
        self._understudy: pytest.Item | None = item
        self.serve(None, None, True)

    def _next_command(self) -> list[Any]:
        if self._understudy is not None:
            return ["run", self._run.position(self._understudy), None, True, 0, self._understudy.location, {}]
        return self._other_work or super()._next_command()

    def _run_test(self, item: pytest.Item) -> bool:
        if self._understudy is None:
            return super()._run_test(item)
        self._understudy = None
        self._begin(item)
        internals.request_of(item)
        if not internals.run_phase(item, "setup").passed:
            leave(1)
        vars(item)["runtest"] = self._call_another
        report = internals.run_phase(item, "call")
        if self._other_work is None:
            self._finish_after_call(report)
        return True

    def _call_another(self) -> None:
        entered = clock()
        self._fork()
        self._streams.resume_capture()
        command = self._link.command()
        if command[0] != CALL:
            self._other_work = command
            return
        item: Any = self._take_orders(*command[1:])
        item.funcargs = internals.ready_arguments(item)
        internals.announce_call(item)
        self._send_pass("setup", _now(), 0.0)
        start, began = _now(), clock()
        try:
            type(item).runtest(item)
            duration = clock() - began
            self._streams.flush()
            if self._link.is_mine() and not self._has_anything_to_report():
                self._send_pass("call", start, duration)
                self._send_pass("teardown", start + duration, 0.0)
                leave(0)
        finally:
            internals.take_identity(self._item, item)
            self._keywords, self._marks = len(item.keywords), len(item.own_markers)
            self._head_start = entered - began

    def _has_anything_to_report(self) -> bool:
        if self._records.close() or self._probe.has_reads() or self._has_stray_exceptions():
            return True
        return self._garbage.collect() or bool(self._copies) or not self._link.is_quiet()

    def _send_pass(self, when: str, start: float, duration: float) -> None:
        times = {"start": start, "stop": start + duration, "duration": duration}
        self._link.send("phase", {"when": when, "outcome": "passed", "longrepr": None, **times}, {})
