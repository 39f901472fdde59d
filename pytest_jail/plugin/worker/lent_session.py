"""In another interpreter: start pytest, and come to where a fork of the supervisor would be.

Without ``-n`` this is no xdist worker, since no controller has the conftest files that would do its part.
"""

from __future__ import annotations

import _socket
import inspect
import linecache
import os
import pickle
import re
import sys
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from pytest_jail import internals, own_jail
from pytest_jail.internals import hooks, xdist
from pytest_jail.internals.options import prepare_config
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.channel.sender import serve
from pytest_jail.plugin.compat import known, workers
from pytest_jail.plugin.config import options
from pytest_jail.plugin.losses.endings import EndingSender
from pytest_jail.plugin.worker.jailed_session import JailedSession
from pytest_jail.sandbox.processes import last_words
from pytest_jail.settings import Settings

_OWN = ("_pytest.", "xdist.", "pytest_jail.", "pytest_cov.")
_ON_THE_HOST = "load that hook on the host too, in a plugin that is installed there or named with -p"
_SUPERVISORS_HOOKS = ("pytest_jail_started", "pytest_jail_finished")
_CONTROLLERS_HOOKS = ("pytest_configure_node", "pytest_testnode", "pytest_xdist_")
_LAST_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_ASKS_IF_WORKER = re.compile(r"workerinput|is_xdist_|get_xdist_worker_id|PYTEST_XDIST_WORKER")


class Start(NamedTuple):
    """What the supervisor tells the interpreter. It goes only into the jail, so it may be pickled."""

    args: list[str]
    #: To put first on ``sys.path``, as ``python -m pytest`` does.
    first_paths: list[str]
    settings: Settings
    #: None unless the user asked for workers.
    workerinput: dict[str, Any] | None
    basetemp: str
    #: The modules of the plugins that the host's pytest has.
    outside: frozenset[str]
    withheld: frozenset[bytes]
    is_monitored: bool
    colours: bool
    channel: int
    pipes: dict[str, int]


class _Starter:
    """A plugin."""

    def __init__(self, start: Start) -> None:
        self._start = start

    def pytest_addoption(self, pluginmanager: Any) -> None:
        options.adopt_settings(pluginmanager.get_plugin("pytestconfig"), self._start.settings)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        # pytest-cov is to measure here, and not to wait for workers.
        vars(early_config.known_args_namespace).update(numprocesses=None, distload=False, dist="no")
        return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Refuse what would run only outside, where it is not loaded."""
        config, start = session.config, self._start
        for hook, method in hooks.all_implementations(config):
            function: Any = method.function
            if (module := str(function.__module__)) in start.outside or module.startswith(_OWN):
                continue
            place = f"{known.plugin_name(config, method)} has {hook}"
            if hook in _SUPERVISORS_HOOKS:
                raise pytest.UsageError(f"{place}, which --jail-python cannot call. Fix: {_ON_THE_HOST}.")
            source = linecache.getlines(inspect.getfile(function)) if hook in _LAST_HOOKS else ()
            is_controllers = hook.startswith(_CONTROLLERS_HOOKS) or any(map(_ASKS_IF_WORKER.search, source))
            if start.workerinput and is_controllers:
                raise pytest.UsageError(
                    f"{place} for xdist's controller, which under --jail-python does not load it. "
                    f"Fix: drop -n, or {_ON_THE_HOST}."
                )


def main(descriptor: int) -> None:
    with open(descriptor, "rb") as file:
        start: Start = pickle.load(file)
    for fd in (start.channel, *start.pipes.values()):
        os.set_inheritable(fd, False)
    own_jail.is_monitored = start.is_monitored
    last_words.prepare(start.pipes["stacks"])
    link = Link(_socket.socket(fileno=start.channel), [*start.pipes.values()], quiet=False)
    serve(link, lambda: _run(start, link))


def _run(start: Start, link: Link) -> None:
    sys.argv[:], sys.path[:0] = ["pytest", *start.args], start.first_paths
    os.environ["PYTEST_VERSION"] = pytest.__version__
    try:
        internals.verify()
        config: Any = prepare_config([*start.args], _Starter(start))
    except pytest.UsageError as error:
        text = "\n".join(map(str, error.args))
        link.send(messages.SessionEnded(pytest.ExitCode.USAGE_ERROR.value, text, {}, (None, {})))
        return
    streams = Streams(config, start.colours, start.pipes)
    for number, pipe in streams.fds.items():
        if number != pipe:
            os.dup2(pipe, number, os.get_inheritable(number))
    workers.start_coverage(config)
    # The controller writes the JUnit file.
    vars(config.option).update(jail=True, basetemp=start.basetemp, xmlpath=None)
    worker = xdist.become_worker(config, start.workerinput) if start.workerinput else None
    JailedSession(config, worker, link, streams, start.withheld, EndingSender(start.outside)).run()
