"""The adapters of a few lines each."""

import pathlib
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from pytest_jail.plugin.compat.adapters import Adapter
from pytest_jail.plugin.plain.shapes import Either, Names, conform

_TEXT = Either(None, str)
_STEP = {"name": str, "type": str, "keyword": str, "line_number": int, "failed": bool, "duration": float}
_HEADING = {"keyword": str, "name": _TEXT, "line_number": int, "description": _TEXT, "tags": [str]}


def _require(data: Any, shapes: Mapping[str, object]) -> None:
    """Check the entries that the plugin's reports use. It may have others."""
    for name, shape in shapes.items():
        conform(data[name], shape)


class Bdd(Adapter):
    """pytest-bdd keeps each scenario's steps in a registry, by report."""

    def take(self, item: Any, report: Any) -> list[Any] | None:
        registry = getattr(sys.modules["pytest_bdd.reporting"], "test_report_context_registry", {})
        return [registry[report].scenario] if report in registry else None

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        [scenario] = conform(data, (Names(object),))
        _require(scenario, _HEADING)
        _require(scenario["feature"], _HEADING | {"filename": str, "rel_filename": str, "language": str})
        for step in scenario["steps"]:
            _require(step, _STEP)
        module = sys.modules["pytest_bdd.reporting"]
        module.test_report_context_registry[report] = module.ReportContext(scenario, item.name)


class Insta(Adapter):
    """pytest-insta writes snapshots at once, and keeps their paths for its summary."""

    _KINDS = ("created", "updated", "deleted")

    def start(self) -> None:
        for kind in self._KINDS:
            getattr(self.config._snapshot_session, kind).clear()

    def take(self, item: Any, report: Any) -> list[Any] | None:
        paths = [list(map(str, getattr(self.config._snapshot_session, kind))) for kind in self._KINDS]
        self.start()
        return paths if any(paths) else None

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        for kind, paths in zip(self._KINDS, conform(data, ([str],) * 3), strict=True):
            getattr(self.config._snapshot_session, kind).update(map(pathlib.Path, paths))


class Regtest(Adapter):
    """pytest-regtest keeps lists of what failed and what was reset, for its summary."""

    def _lists(self) -> list[list[object]]:
        plugins = self.config.pluginmanager.get_plugins()
        [recorder] = (it for it in plugins if type(it).__name__ == "PytestRegtestCommonHooks")
        return list(vars(recorder).values())

    def start(self) -> None:
        for records in self._lists():
            records.clear()

    def take(self, item: Any, report: Any) -> list[Any] | None:
        texts = [list(map(str, records)) for records in self._lists()]
        self.start()
        return texts if any(texts) else None

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        for records, texts in zip(self._lists(), conform(data, [[str]]), strict=True):
            records += texts


class Retry(Adapter):
    """pytest-retry tries a test again within a hook, so in the same jail, and keeps a log of that."""

    def _manager(self) -> Any:
        return sys.modules["pytest_retry.retry_plugin"].retry_manager

    def start(self) -> None:
        self._attempts: list[list[str]] = []
        # Under xdist its reporter holds a socket, which would be closed if it were dropped.
        self._reporter = self._manager().reporter
        self._manager().reporter = SimpleNamespace(record_attempt=self._attempts.append)

    def take(self, item: Any, report: Any) -> list[Any] | None:
        attempts, stats = self._attempts[:], self._manager().node_stats[item.nodeid]
        self._attempts.clear()
        return [attempts, stats["outcomes"], stats["durations"]]

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        stats = self._manager().node_stats[item.nodeid]
        shapes = ({it: [str] for it in stats["outcomes"]}, {it: [float] for it in stats["durations"]})
        attempts, stats["outcomes"], stats["durations"] = conform(data, ([(str,) * 4], *shapes))
        for lines in attempts:
            self._manager().reporter.record_attempt(list(lines))
