"""Coverage that was measured in a jail: it comes back as lines and arcs, and joins pytest's own data.

This is the only user of coverage.py's private API. It never imports coverage.py.
"""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pytest_jail.own_jail import IS_LENT
from pytest_jail.plugin.plain.shapes import Either, Names, Raw, conform

#: The context, whether these are arcs, the numbers for each file, and each file's tracing plugin.
_MEASURED = (Either(None, Raw), bool, [(Raw, [int])], Names(str))
_LAST_LINE = 1_000_000
Send = Callable[[list[object]], None]


def running() -> Any:
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage and coverage.current()


class CoverageSender:
    """In a jail: takes the place of the data file, which would be thrown away."""

    def __init__(self, coverage: Any, send: Send) -> None:
        self._coverage = coverage
        self._send = send
        self._open_data = sys.modules["coverage"].CoverageData
        collector = coverage._collector
        self._context: str | None = collector.covdata._current_context
        self._earlier_files = self._data_files()
        collector.covdata = self
        vars(collector).pop("flush_data", None)
        for numbers in () if IS_LENT else collector.data.values():  # what a fork's parent has measured
            numbers.clear()

    @classmethod
    def start(cls, send: Send) -> CoverageSender | None:
        """None unless coverage is being measured."""
        coverage = running()
        return cls(coverage, send) if coverage else None

    def flush(self, subprocesses: bool = False) -> None:
        self._coverage._collector.flush_data()
        for path in self._data_files() - self._earlier_files if subprocesses else ():
            data = self._open_data(path)
            data.read()
            for context in data.measured_contexts():
                data.set_query_context(context)
                read = data.arcs if data.has_arcs() else data.lines
                self._add(context, data.has_arcs(), {name: read(name) for name in data.measured_files()})
            data.erase()

    def _data_files(self) -> set[str]:
        config = self._coverage.config
        if not (config.parallel or os.environ.get("COVERAGE_PROCESS_START")):
            return set()
        own = self._coverage._data
        paths = glob.glob(glob.escape(own.base_filename()) + ".*")
        return {path for path in paths if not path.endswith("-journal") and path != own.data_filename()}

    def _add(self, context: str | None, arcs: bool, files: Mapping[str, Collection[Any]]) -> None:
        numbers = [[name, [n for arc in it for n in arc] if arcs else list(it)] for name, it in files.items()]
        if numbers:
            tracers = self._coverage._collector.mapped_file_dict(self._coverage._collector.file_tracers)
            self._send([context, arcs, numbers, tracers])

    # What the collector calls on its data file.

    def add_lines(self, files: Mapping[str, Collection[int]]) -> None:
        self._add(self._context, False, files)

    def add_arcs(self, files: Mapping[str, Collection[tuple[int, int]]]) -> None:
        self._add(self._context, True, files)

    def add_file_tracers(self, tracers: Mapping[str, str]) -> None:
        pass

    def set_context(self, context: str | None) -> str | None:
        previous, self._context = self._context, context
        return previous


class CoverageReceiver:
    """Outside: gathers what jails measured, and adds it whenever coverage.py writes its own data."""

    def __init__(self) -> None:
        self._pending: dict[str | None, dict[str, set[Any]]] = {}
        self._tracers: dict[str, str] = {}
        self._measurable: dict[str, bool] = {}

    def receive(self, data: object) -> None:
        """Take what a ``CoverageSender`` sent. Raises Garbled."""
        context, arcs, files, tracers = conform(data, _MEASURED)
        coverage = running()
        if not coverage or arcs != bool(coverage._collector.branch):
            return
        self._join(coverage._collector)
        context = context and context.encode(errors="replace").decode()
        for name, numbers in files:
            if not self._is_measurable(coverage, name, tracers.get(name)):
                continue
            if all(-_LAST_LINE * arcs <= number <= _LAST_LINE for number in numbers):
                found = self._pending.setdefault(context, {}).setdefault(name, set())
                found.update(zip(numbers[::2], numbers[1::2], strict=False) if arcs else numbers)

    def _is_measurable(self, coverage: Any, name: str, tracer: str | None) -> bool:
        """A report shows each measured file's source, so a jail may name only what coverage.py would."""
        if name not in self._measurable:
            path = os.path.join(sys.modules["coverage.files"].relative_directory(), name)
            if not name.isprintable() or not os.path.isfile(path):
                return False
            if tracer and tracer in coverage._plugins.names:
                self._tracers[name] = tracer
            traced = path.endswith((".py", ".pyw")) and coverage._collector.should_trace(path, None).trace
            self._measurable[name] = traced or name in self._tracers
        return self._measurable[name]

    def _join(self, collector: Any) -> None:
        if "flush_data" in vars(collector):
            return
        flush_own = collector.flush_data

        def flush_data() -> bool:
            pending, self._pending = self._pending, {}
            data = collector.covdata
            current = data._current_context
            for context, files in pending.items():
                data.set_context(context)
                (data.add_arcs if collector.branch else data.add_lines)(files)
            if pending:
                data.add_file_tracers(self._tracers)
                data.set_context(current)
            return bool(flush_own() or pending)

        collector.flush_data = flush_data
