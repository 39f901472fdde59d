"""Hooks that conftest files and plugins can implement to follow or adjust a jail."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from collections.abc import Mapping

    from pytest_jail.settings import Settings
    from pytest_jail.verdicts import Limits, Outcome


@pytest.hookspec
def pytest_jail_settings(item: pytest.Item, settings: Settings) -> Mapping[str, object] | None:
    """Adjust a jailed test's settings. Called once for each such test, after collection.

    :param settings: What markers, flags and ini keys gave. A field is None where nobody asked.
    :returns: None, or keywords as the marker takes them, which outrank ``settings``.
        Where two implementations set one keyword, the one that pytest calls first wins.
    """


@pytest.hookspec
def pytest_jail_started(nodeid: str, item: pytest.Item | None, limits: Limits, pid: int) -> None:
    """A test is about to run in a jail. Called outside the jail.

    :param item: None under ``--jail-scope=worker``, where items exist only inside.
    :param limits: The limits in force, defaults included.
    :param pid: The jail's init, as the host numbers it.
    """


@pytest.hookspec
def pytest_jail_finished(nodeid: str, item: pytest.Item | None, outcome: Outcome) -> None:
    """A jailed test has its verdict. Called outside the jail.

    :param item: None under ``--jail-scope=worker``, where items exist only inside.
    :param outcome: The verdict, its message, the limits, the usage and the leaked processes.
    """
