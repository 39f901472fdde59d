"""``--same-process``, inside the jail: pytest runs the tests with the submission imported beside them."""

import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from pytest_jail.grading.running import runner
from pytest_jail.grading.running.chance import SameChances
from pytest_jail.remote.serving import server


class _TestServer(server.Server):
    def __init__(self, channel: int) -> None:
        super().__init__(channel)
        self.operations["test"] = _test

    def connect_console(self) -> None:
        """pytest is in here, and captures for itself."""


class _QuietSetUp:
    """Keeps what is printed during set-up out of the feedback: a wide fixture may serve hidden tests too."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        report.sections = [it for it in report.sections if it[0].endswith(" call")]


def _test(
    root: str, target: str, wanted: list[str] | None, left_out: tuple[str, ...], seed: int, emit: Any
) -> str:
    sys.path[0] = root = os.path.abspath(root)
    try:
        runner.run_tests(
            root,
            target,
            wanted and [wanted],
            emit,
            [SameChances(seed, each_step=True), _QuietSetUp()],
            left_out,
        )
    except runner.RunnerError as error:
        return str(error)
    return ""


def prepare() -> Callable[[], NoReturn]:
    runner.installed_plugins()
    return server.prepare(server=_TestServer)
