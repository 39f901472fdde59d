"""What a test leaked in a reference cycle. Plain pytest finds it later, but a jail ends with its test."""

import gc
import warnings
from typing import Any

import pytest

from pytest_jail.internals import reports

_collect, _catch_warnings = gc.collect, warnings.catch_warnings


class Garbage:
    """In a jail, where pytest's own objects are frozen, so that a collection meets only the test's."""

    def __init__(self, config: pytest.Config, filters: list[Any]) -> None:
        """``filters`` are the run's. A test's marks would have ceased to apply when its garbage is found."""
        self._config = config
        self._filters = filters
        self._unraisable = reports.unraisable_exceptions(config)
        self._found: list[object] = []

    def collect(self) -> bool:
        """Whether any finalizer has raised an exception, such as a ResourceWarning that is an error."""
        with _catch_warnings():
            warnings.filters[:] = self._filters  # type: ignore[index]
            _collect()
        self._found += self._unraisable
        self._unraisable.clear()
        return bool(self._found)

    def complain(self) -> None:
        """Have pytest warn of those exceptions, or raise them."""
        self._unraisable.extend(self._found)
        self._found.clear()
        with _catch_warnings():
            warnings.filters[:] = self._filters  # type: ignore[index]
            reports.report_unraisable(self._config)
