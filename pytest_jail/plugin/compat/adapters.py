"""Adapters carry a plugin's records out of a jail as checked data. Here are their base and driver."""

import importlib
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_jail.plugin.compat import known
from pytest_jail.plugin.plain.encoding import fits
from pytest_jail.plugin.plain.shapes import Either, conform
from pytest_jail.sandbox.channel import Garbled

_KEY = pytest.StashKey["Adapters"]()
#: The plugin's name, its data, and why that could not be taken.
_MESSAGE = (str, Either(list, None), Either(None, str))


class CannotCarry(Exception):
    """What a test did with a plugin cannot come out of its jail. The text says why."""


class Adapter:
    """Each process has one for each such plugin: pytest, its forks in jails, and xdist's controller."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def start(self) -> None:
        """In a jail, before its first test."""

    def take(self, item: Any, report: Any) -> list[Any] | None:
        """In a jail, after each phase: plain data for ``give``, if there is anything new."""
        return None

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        """Outside, before the phase's report is logged. The data is hostile: raise Garbled or CannotCarry."""

    def end_test(self, item: Any, is_whole: bool) -> None:
        """Outside, after the last report is made. Unless ``is_whole``, records may be missing."""

    def end_session(self, session: pytest.Session) -> None:
        """Outside, before the plugin's own ``pytest_sessionfinish``."""

    def checked_output(self, output: dict[str, Any]) -> dict[str, object]:
        """Of a jailed worker's ``workeroutput``, the trusted entries, made safe. Raises Garbled."""
        return {}

    def before_summary(self, terminal: pytest.TerminalReporter) -> None:
        """Where the terminal is, before the plugin's own ``pytest_terminal_summary``."""


def adapters_of(config: pytest.Config) -> Adapters:
    if _KEY not in config.stash:
        config.stash[_KEY] = Adapters(config)
    return config.stash[_KEY]


class Adapters:
    """Adapters use their plugins' private names. If one has moved, the test is an error."""

    def __init__(self, config: pytest.Config) -> None:
        self._by_name: dict[str, Adapter] = {}
        self._unstarted: dict[str, str] = {}
        for row in known.loaded(config):
            if row.adapter:
                module, _, name = row.adapter.partition(".")
                self._by_name[row.name] = getattr(importlib.import_module(f"{__package__}.{module}"), name)(
                    config
                )

    def __iter__(self) -> Iterator[Adapter]:
        return iter(self._by_name.values())

    def start(self) -> None:
        for name, adapter in self._by_name.items():
            try:
                adapter.start()
            except Exception as error:
                self._unstarted[name] = _explain(error)

    def take(self, item: pytest.Item, report: pytest.TestReport) -> list[object]:
        messages: list[object] = []
        for name, adapter in self._by_name.items():
            try:
                data, trouble = adapter.take(item, report), self._unstarted.get(name)
                if data and not fits(data):
                    raise CannotCarry("they are too large")
            except Exception as error:
                data, trouble = None, _explain(error)
            if data or trouble:
                messages.append([name, data, trouble])
        return messages

    def give(self, item: pytest.Item, report: pytest.TestReport, messages: object) -> list[str]:
        """Returns what went wrong. Raises Garbled."""
        troubles = []
        for name, data, trouble in conform(messages, [_MESSAGE]):
            if name not in self._by_name:
                raise Garbled("records for a plugin that is not loaded")
            try:
                if data:
                    self._by_name[name].give(item, report, data)
            except Garbled:
                raise
            except Exception as error:
                trouble = _explain(error)
            if trouble:
                troubles.append(
                    f"{name}'s records cannot leave the jail: {trouble}. Fix: run with --jail-off."
                )
        return troubles


def _explain(error: Exception) -> str:
    if isinstance(error, CannotCarry):
        return str(error)
    return f"pytest-jail does not know this version of it ({type(error).__name__}: {error})"
