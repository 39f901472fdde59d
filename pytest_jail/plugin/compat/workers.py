"""Plugins whose workers talk to the controller by ways of their own, which a jail must not have."""

import sys
from types import SimpleNamespace
from typing import Any

import pytest


def silence(config: pytest.Config, plugin: object, *hooks: str) -> None:
    """Take some of a plugin's hooks away."""
    name = config.pluginmanager.get_name(plugin)
    config.pluginmanager.unregister(plugin)
    vars(plugin).update(dict.fromkeys(hooks))
    config.pluginmanager.register(plugin, name)


def start_coverage(config: pytest.Config) -> None:
    """pytest-cov's part as a worker stays outside: the controller runs the SQL that such a worker sends."""
    plugin: Any = config.pluginmanager.get_plugin("_cov")
    if plugin:
        plugin.pytest_sessionstart(SimpleNamespace(config=config, nodeid=""))
        silence(config, plugin, "pytest_sessionstart", "pytest_runtestloop")


def finish_coverage(config: pytest.Config) -> None:
    if controller := getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None):
        controller.finish()


def count_reruns_locally() -> None:
    """In a jail: pytest-rerunfailures would keep its counts in the controller, over a socket."""
    module: Any = sys.modules.get("pytest_rerunfailures")
    if hasattr(module, "ClientStatusDB"):
        module.ClientStatusDB = lambda *_: module.StatusDB()
