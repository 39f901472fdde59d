"""The controller's side of jailed workers."""

from typing import Any

import pytest

from pytest_jail import internals
from pytest_jail.internals import capture, hooks, xdist
from pytest_jail.plugin.compat.known import package_of
from pytest_jail.plugin.config import options
from pytest_jail.plugin.losses.endings import EndingReceiver
from pytest_jail.plugin.plain.encoding import decode
from pytest_jail.plugin.worker.distribution import KEY
from pytest_jail.plugin.worker.outbox import BATCH
lazy from pytest_jail.plugin.interpreter.finding import interpreter_of

_HAVE_THEIR_PART_OUTSIDE = ("xdist", "pytest_jail", "pytest_cov")


class JailedWorkers:
    """A plugin. Make it before xdist reads its options."""

    def __init__(self, config: pytest.Config, *, is_implied: bool) -> None:
        """``is_implied`` says that the user asked for no workers, and gets one all the same."""
        internals.verify(with_xdist=True)
        option = config.option
        if getattr(option, "usepdb", False) or getattr(option, "trace", False):
            raise pytest.UsageError(
                "a jailed worker has no terminal for --pdb or --trace; use --jail-scope=test"
            )
        self._config = config
        self._is_implied = is_implied
        self._ending = EndingReceiver()
        self._has_own_python = bool(options.run_settings(config).python)
        if is_implied or self._has_own_python:
            config.pluginmanager.register(self._ending)
        self._session: pytest.Session | None = None
        # xdist would leave the collecting to this process, which has no jail.
        self._only_collects, option.collectonly = option.collectonly, False
        if self._only_collects and not option.tx:
            option.numprocesses = 1

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        if self._has_own_python:
            self._expect_no_output()

    def _expect_no_output(self) -> None:
        """A plugin that has no part in a worker would look in vain for what that part leaves."""
        manager = self._config.pluginmanager
        absent = {package_of(manager.get_plugin(it)) for it in interpreter_of(self._config).absent.values()}
        for method in self._config.hook.pytest_testnodedown.get_hookimpls():
            package = package_of(method.plugin)
            if package not in _HAVE_THEIR_PART_OUTSIDE and (self._is_implied or package in absent):
                hooks.disable(method)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self) -> None:
        raise pytest.UsageError(
            "these options would import the tests outside the workers' jails; drop --jail-scope=worker"
        )

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[KEY].update(only_collect=self._only_collects, is_implied=self._is_implied)
        spec = node.gateway.spec
        if self._has_own_python and spec.popen and not (spec.via or spec.python):
            node.workerinput[KEY]["interpreter"] = interpreter_of(self._config)._asdict()
        xdist.split_events(
            node, lambda it: [*map(decode, it[1])] if type(it) is tuple and it[0] == BATCH else [it]
        )

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_testnodeready(self, node: Any) -> None:
        """pytest heads each failure with this."""
        if self._has_own_python:
            python = interpreter_of(self._config)
            version = tuple(map(int, python.version.split(".")))
            node.workerinfo.update(version=python.version, version_info=version, executable=python.executable)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        said = node.jail_said
        if said.get("ending"):
            self._ending.take(*said["ending"])
        ids = said.get("ids")
        if ids is None or self._session is None or self._config.option.collectonly:
            return
        self._config.option.collectonly = True
        self._session.testscollected = len(ids)
        terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal:
            capture.set_collected_count(terminal, len(ids))
            terminal.write_line("\n".join(ids))
