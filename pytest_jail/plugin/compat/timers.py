"""The watchdogs of pytest-timeout and ``faulthandler_timeout``, which follow a test into its jail.

A fork inherits neither timers nor threads. Left running outside, they would end the whole run.
"""

import faulthandler
import os
import sys
import threading
from typing import Any

import pytest

from pytest_jail.internals import capture
from pytest_jail.sandbox.processes.forking import has_native_threads


class Timers:
    def __init__(self, config: pytest.Config) -> None:
        self._hook = config.hook
        self._config = config
        self._fault_seconds = 0.0
        self._fault_exits = False
        if config.pluginmanager.has_plugin("faulthandler"):
            self._fault_seconds = float(config.getini("faulthandler_timeout") or 0)
            self._fault_exits = config.getini("faulthandler_exit_on_timeout")
        #: The arguments with which pytest-timeout set its timer for the current test, if it did.
        self.timeout: dict[str, Any] | None = None

    @property
    def in_use(self) -> bool:
        """Whether a test without marks gets a watchdog."""
        has_timeouts = hasattr(self._hook, "pytest_timeout_set_timer")
        return self._fault_seconds > 0 or bool(has_timeouts and getattr(self._config, "_env_timeout", True))

    def may_leave_a_watchdog(self) -> bool:
        """Whether a fork could inherit a watchdog that a conftest file armed, and ``stop`` has not ended."""
        return not self._fault_seconds and has_native_threads()

    def stop(self) -> None:
        if self._fault_seconds > 0:
            faulthandler.cancel_dump_traceback_later()
        if self.timeout:
            self._hook.pytest_timeout_cancel_timer(item=self.timeout["item"])

    def start(self) -> None:
        if self._fault_seconds > 0:
            file = capture.fault_descriptor(self._config)
            faulthandler.dump_traceback_later(self._fault_seconds, file=file or 2, exit=self._fault_exits)
        if self.timeout:
            self._hook.pytest_timeout_set_timer(**self.timeout)


class SpareWatchdog:
    """Takes the place of faulthandler's in a fork, which would wait for ever on its lost thread."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()

    def install(self) -> None:
        vars(faulthandler).update(dump_traceback_later=self._arm, cancel_dump_traceback_later=self._cancel)

    def _cancel(self) -> None:
        self._cancelled.set()

    def _arm(
        self, timeout: float, repeat: bool = False, file: Any = None, exit: bool = False, **options: Any
    ) -> None:
        self._cancel()
        self._cancelled = cancelled = threading.Event()
        file = sys.stderr if file is None else file

        def watch() -> None:
            while not cancelled.wait(timeout):
                faulthandler.dump_traceback(file, **options)
                if exit:
                    os._exit(1)
                if not repeat:
                    return

        threading.Thread(target=watch, daemon=True).start()
