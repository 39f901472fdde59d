"""Keeps a remote worker that lacks pytest-jail from running jailed tests unjailed.

xdist's controller sends this file's source to the worker, so it imports nothing of the package's.
"""

import importlib.util
import os
import sys
import types
from typing import Any

_NAME = "pytest_jail_remote_guard"


def install(jails_every_test: bool) -> None:
    """Have the next run of pytest in this process load the guard as a plugin."""
    others = os.environ.get("PYTEST_PLUGINS")

    def pytest_addoption() -> None:
        del os.environ["PYTEST_PLUGINS"]
        if others is not None:
            os.environ["PYTEST_PLUGINS"] = others

    def pytest_runtest_setup(item: Any) -> None:
        __tracebackhide__ = True
        if not hasattr(item.config.option, "jail") and (jails_every_test or item.get_closest_marker("jail")):
            raise RuntimeError("this test needs a jail, and pytest-jail is not loaded on its worker")

    plugin = sys.modules[_NAME] = types.ModuleType(_NAME, "PYTEST_DONT_REWRITE")
    vars(plugin).update(pytest_addoption=pytest_addoption, pytest_runtest_setup=pytest_runtest_setup)
    os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, (others, _NAME)))


if __name__ == "__channelexec__":
    controller = globals()["channel"]
    install(controller.receive())
    controller.send(importlib.util.find_spec("pytest_jail") is not None)
