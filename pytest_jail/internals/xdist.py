"""Standing in for pytest's session in an xdist worker, and for that worker's line to the controller."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest


class Worker:
    """xdist's plugin in a worker. Its module is sent as source, so its class cannot be imported."""

    def __init__(self, config: pytest.Config) -> None:
        plugins: Any = config.pluginmanager.get_plugins()
        found = [it for it in plugins if hasattr(type(it), "sendevent") and hasattr(it, "channel")]
        if not found:
            raise pytest.UsageError(
                "pytest-jail does not know this version of pytest-xdist; upgrade pytest-jail"
            )
        self._config, self.plugin = config, found[0]
        self.send_event: Callable[..., None] = self.plugin.sendevent
        self.channel = self.plugin.channel

    def divert_events(self, send: Callable[..., None]) -> None:
        """Have the worker's events go there, and its hooks see the real config again."""
        self.plugin.sendevent, self.plugin.config = send, self._config

    def watch_queue(self, count: Callable[[int], None]) -> None:
        """``count`` is told how many tests the controller has added to this worker's queue, or taken."""
        handle = self.plugin.handle_command

        def handle_command(command: Any) -> None:
            if type(command) is tuple and command[0] in ("runtests", "steal"):
                count(len(command[1]["indices"]) * (1 if command[0] == "runtests" else -1))
            handle(command)

        self.plugin.handle_command = handle_command

    def run_tests(self, session: object, run: Callable[..., None]) -> None:
        """xdist's own loop keeps the queue, and so every scheduler's commands work."""
        self.plugin.config = SimpleNamespace(hook=SimpleNamespace(pytest_runtest_protocol=run))
        try:
            self.plugin.pytest_runtestloop(session)
        finally:
            self.plugin.config = self._config

    def origin(self) -> dict[str, object]:
        """What a serialised report says of where it comes from."""
        name = self.plugin.workerid
        return {
            "item_index": self.plugin.item_index,
            "worker_id": name,
            "testrun_uid": self.plugin.testrunuid,
        }


def become_worker(config: Any, workerinput: dict[str, Any]) -> Worker:
    """In a new process: be configured as a worker is, though with no line to the controller."""
    remote: Any = importlib.import_module("xdist.remote")
    threads = importlib.import_module("execnet.gateway_base").get_execmodel("thread")
    remote.setup_config(config, config.option.basetemp)
    config.workerinput, config.workeroutput = workerinput, {}
    remote.WorkerInteractor(config, SimpleNamespace(gateway=SimpleNamespace(execmodel=threads)))
    return Worker(config)


def split_events(node: Any, split: Callable[[Any], list[Any]]) -> None:
    """In the controller: have each event from this worker stand for those that ``split`` gives."""
    process = node.process_from_remote
    node.process_from_remote = lambda event: [process(it) for it in split(event)]


def open_cache(config: Any) -> str | None:
    """For a process that is never configured. Returns the cache's folder, unless there is none."""
    if not config.pluginmanager.has_plugin("cacheprovider"):
        return None
    config.cache = pytest.Cache.for_config(config, _ispytest=True)
    return str(config.cache._cachedir)


def unconfigure(config: pytest.Config) -> None:
    config._ensure_unconfigure()
