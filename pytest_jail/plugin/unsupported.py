"""Where there is no Linux, a jailed test is an error and never runs."""

import sys
from collections.abc import Generator

import pytest

from pytest_jail import judging
from pytest_jail.errors import HostError
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.report.record import attach
from pytest_jail.verdicts import Outcome, Verdict


def refusal() -> str:
    return f"pytest-jail needs Linux, and this is {sys.platform}; run the tests in a Linux virtual machine"


class Unsupported:
    """A plugin. pytest's skip marks come before its refusal, and every fixture after."""

    @pytest.hookimpl
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if settings_for(item) is not None:
            raise HostError(refusal())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and isinstance(call.excinfo.value, HostError):
            judging.fail(report, call.excinfo.value, str(call.excinfo.value))
            attach(item.config, report, Outcome(Verdict.BROKEN, str(call.excinfo.value)), None)
        return report
