"""xdist's controller: what it tells its workers, and how it learns that they jail tests."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_jail.plugin.config import options

#: The key of our entry in xdist's ``workerinput`` and ``workeroutput``.
KEY = "jail"


class Controller:
    """A plugin. ``reporter`` registers the reporter and returns it, or returns None if that was done."""

    def __init__(self, config: pytest.Config, reporter: Callable[[], Any]) -> None:
        self._config = config
        self._reporter = reporter

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if gateway.spec.popen and not gateway.spec.python and not gateway.spec.via:
            return
        from pytest_jail.plugin.worker import remote_guard

        asked = bool(options.jails_every_test(self._config) or self._config.option.jail_untrusted)
        guard = gateway.remote_exec(remote_guard)
        guard.send(asked)
        has_plugin = guard.receive()
        guard.waitclose()
        if asked and not has_plugin:
            raise pytest.UsageError(f"pytest-jail is not installed on the worker {gateway.spec}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        from pytest_jail.sandbox.environment import changed_names

        flags = {name: value for name, value in vars(self._config.option).items() if name in options.DESTS}
        node.workerinput[KEY] = {
            "flags": flags,
            "changed": changed_names() if node.gateway.spec.popen else [],
        }

    @pytest.hookimpl(optionalhook=True, wrapper=True, tryfirst=True)
    def pytest_testnodedown(self, node: Any) -> Generator[None, Any, Any]:
        output = getattr(node, "workeroutput", {})
        # What the worker passed to ``tell_controller``, for our other plugins.
        said = node.jail_said = output.get(KEY, {})
        # Plugins count on their own entries, unless the worker crashed. Then it has no output at all.
        if is_cut_short := said.get("is_cut_short"):
            del node.workeroutput
        try:
            result = yield
        finally:
            if is_cut_short:
                node.workeroutput = output
        if message := said.get("usage_error"):
            raise pytest.UsageError(message)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "jail" in vars(report) and (reporter := self._reporter()):
            reporter.pytest_runtest_logreport(report)


def adopt_flags(config: Any) -> None:
    """In a worker: a remote one never sees the controller's PYTEST_ADDOPTS, and must jail all the same."""
    for name, value in config.workerinput.get(KEY, {}).get("flags", {}).items():
        if value is not None and value is not False:
            setattr(config.option, name, value)


def tell_controller(config: Any, **facts: object) -> None:
    config.workeroutput.setdefault(KEY, {}).update(facts)
