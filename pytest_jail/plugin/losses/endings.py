"""Under ``--jail-scope=worker`` without ``-n``: plugins' last words, as they would be without xdist.

xdist ignores the exit status that a worker's hooks set, and never shows its summary. The user did not ask for
xdist, so both come out of the jail.
"""

import contextlib
import io
from collections.abc import Collection, Generator
from typing import Any

import pytest

from pytest_jail.internals import capture, hooks
from pytest_jail.plugin.compat import known
from pytest_jail.plugin.losses.object_search import Snapshot
from pytest_jail.plugin.losses.readers import Readers

_SUMMARY = "pytest_terminal_summary"


class _Summaries:
    """Notes which plugins' summaries have other records than they had when this was made."""

    def __init__(self, session: pytest.Session) -> None:
        readers = Readers(session.config)
        readers.add_plugins(session, [_SUMMARY])
        self._snapshots = {it.name: Snapshot(it.search) for it in readers.current.values()}

    def changed(self) -> set[str]:
        return {name for name, snapshot in self._snapshots.items() if snapshot.changed()}


def _methods(config: pytest.Config, name: str) -> list[Any]:
    return [
        it for it in getattr(config.hook, _SUMMARY).get_hookimpls() if known.plugin_name(config, it) == name
    ]


class EndingSender:
    """A plugin in the jail."""

    def __init__(self, outside: Collection[str] | None = None) -> None:
        """``outside`` has the modules whose hooks the controller runs too, unless it runs all."""
        self._outside = outside
        self._summaries: _Summaries | None = None
        self.ending: tuple[int | None, dict[str, str]] = (None, {})

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._summaries = _Summaries(session)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        yield
        config, texts = session.config, {}
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        for name in self._own_summaries(config) if terminal else ():
            previous = capture.swap_terminal_file(config, printed := io.StringIO())
            with contextlib.redirect_stdout(printed):
                arguments = {"terminalreporter": terminal, "exitstatus": exitstatus, "config": config}
                hooks.call_alone(config, _SUMMARY, _methods(config, name), arguments)
            capture.swap_terminal_file(config, previous)
            texts[name] = printed.getvalue()
        self.ending = (None if session.exitstatus == exitstatus else int(session.exitstatus), texts)

    def _own_summaries(self, config: pytest.Config) -> list[str]:
        names = self._summaries.changed() if self._summaries else set()
        if self._outside is not None:
            methods = getattr(config.hook, _SUMMARY).get_hookimpls()
            only_here = (it for it in methods if it.function.__module__ not in self._outside)
            names.update(known.plugin_name(config, it) for it in only_here)
        return sorted(names)


class EndingReceiver:
    """A plugin in the controller. ``take`` gets each checked ending."""

    def __init__(self) -> None:
        self._status: int | None = None
        self._texts: dict[str, str] = {}

    def take(self, status: int | None, texts: dict[str, str]) -> None:
        self._status = self._status or status
        for name, text in texts.items():
            self._texts[name] = self._texts.get(name, "") + text

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._summaries = _Summaries(session)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A jail's exit status can turn a pass into a failure, and never the reverse.
        if self._status and not session.exitstatus:
            session.exitstatus = self._status if 0 < self._status < 256 else pytest.ExitCode.TESTS_FAILED
        # A plugin that keeps its books from reports has them here too, also those of a jail that was killed.
        for name in self._summaries.changed():
            self._texts.pop(name, None)
        for name in self._texts:
            for method in _methods(session.config, name):
                hooks.disable(method)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for text in self._texts.values():
            terminalreporter.write(text)
