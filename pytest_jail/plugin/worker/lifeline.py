"""An xdist worker that holds jails: what it takes from the controller, and how it ends with it."""

import os
import signal
import threading
from typing import Any

import pytest

from pytest_jail.internals.xdist import Worker
from pytest_jail.plugin.report import header
from pytest_jail.plugin.worker import distribution
from pytest_jail.sandbox.environment import treat_as_changed

#: After Ctrl-C the controller hangs up too, and this long is left to the first interrupt.
_PATIENCE_SECONDS = 0.5


class WorkerHost:
    """A plugin. xdist lets a worker outlive its controller by five seconds, and a jail must not."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.busy = True
        treat_as_changed(config.workerinput.get(distribution.KEY, {}).get("changed", ()))
        self._lifeline = Worker(config).channel.gateway.newchannel()
        self._lifeline.setcallback(self._on_hang_up, endmarker=None)

    def _on_hang_up(self, _: object) -> None:
        if self.busy:
            timer = threading.Timer(_PATIENCE_SECONDS, self._interrupt)
            timer.daemon = True
            timer.start()

    def _interrupt(self) -> None:
        if self.busy:
            os.kill(os.getpid(), signal.SIGINT)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self.busy = False
        if self._config.option.jail_report:
            distribution.tell_controller(self._config, host=header.host_facts(self._config))

    def pytest_unconfigure(self) -> None:
        """A socket server runs one worker after another in one process."""
        from pytest_jail.sandbox.runtime import close_idle

        close_idle()
