"""``--same-process``, inside the jail: pytest runs the tests with the submission imported beside them."""

import sys
from collections.abc import Callable
from typing import NoReturn

from pytest_jail.grading import runner
from pytest_jail.remote import server


class _TestServer(server.Server):
    def __init__(self, channel: int) -> None:
        super().__init__(channel)
        self.operations["test"] = _test

    def connect_console(self) -> None:
        """pytest is in here, and captures for itself."""


def _test(root: str, files: list[str], wanted: list[str] | None, emit: Callable[..., object]) -> str:
    sys.path[0] = root
    try:
        runner.run_tests(root, files, None if wanted is None else [wanted], emit)
    except runner.RunnerError as error:
        return str(error)
    return ""


def prepare() -> Callable[[], NoReturn]:
    runner.installed_plugins()
    return server.prepare(_TestServer)
