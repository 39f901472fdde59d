"""Forking from within the call hook, for tests that are nothing but a function.

Most of the pages that a fork copies are those of pytest's hooks. For a test with no marks and no fixtures of
its own, those hooks do the same up to the call whichever test it is. So the copy goes that far once, with
the first such test as a placeholder, and each fork only calls its own test's function.

If that passes in silence, there is nothing for the rest of the hooks to report. If anything else happens, the
placeholder takes on the test's identity, and the hooks that are under way finish as they would have for it.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import pytest

from pytest_jail.internals import fixtures, hooks, reports
from pytest_jail.plugin.channel.messages import Passed, RunTest
from pytest_jail.plugin.channel.sender import leave
from pytest_jail.plugin.run.jailed_test import Inside, clock

__tracebackhide__ = True

_IDLE_MARKS = ("parametrize", "jail")
_now = partial(time.time)


def is_bare(item: pytest.Item) -> bool:
    """Whether the item is an undecorated function that takes only parameters and ready, wide fixtures."""
    if type(item) is not pytest.Function or any(it.name not in _IDLE_MARKS for it in item.iter_markers()):
        return False
    attributes = getattr(item.function, "__dict__", {None: None})
    return attributes.keys() <= {"pytestmark"} and fixtures.ready_arguments(item) is not None


class InCall(Inside):
    def serve_from_call(self, item: pytest.Item, fork: Callable[[], None]) -> NoReturn:
        """Go as far as the item's call, and ``fork`` there. It returns once in each jail."""
        self._fork = fork
        self._has_stray_exceptions = reports.stray_exceptions(self._config)
        #: What pytest asked for, if that turned out not to be a call.
        self._other_work: RunTest | None = None
        self._placeholder: pytest.Item | None = item
        self.serve(None, None, True)

    def _next_command(self) -> RunTest:
        if (item := self._placeholder) is not None:
            return RunTest(self._run.position(item) or 0, None, location=item.location)
        return self._other_work or super()._next_command()

    def _run_test(self, item: pytest.Item) -> bool:
        if self._placeholder is None:
            return super()._run_test(item)
        self._placeholder = None
        self._begin(item)
        fixtures.request_of(item)
        if not hooks.run_phase(item, "setup").passed:
            leave(1)
        vars(item)["runtest"] = self._call_another
        report = hooks.run_phase(item, "call")
        if self._other_work is None:
            self._finish_after_call(report)
        return True

    def _call_another(self) -> None:
        entered = clock()
        self._fork()
        self._streams.resume_capture()
        command = self._link.command() or leave(0)
        if not command.only_calls:
            self._other_work = command
            return
        item: Any = self._take_orders(command)
        item.funcargs = fixtures.ready_arguments(item)
        hooks.announce_call(item)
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
            hooks.take_identity(self._item, item)
            self._sender.follow(self._item)
            self._head_start = entered - began

    def _has_anything_to_report(self) -> bool:
        if self._sender.needs_a_look():
            return True
        if self._records.close() or self._sender.probe.has_notes() or self._has_stray_exceptions():
            return True
        return self._garbage.collect() or bool(self._sender.copies) or not self._link.is_quiet()

    def _send_pass(self, when: str, start: float, duration: float) -> None:
        self._link.send(Passed(when, duration, start, start + duration))
