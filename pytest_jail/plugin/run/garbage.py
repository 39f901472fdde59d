"""The garbage collector in a jail, where pytest's own objects are frozen."""

import gc
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from pytest_jail.internals import reports
from pytest_jail.native._native import lib

_collect, _catch_warnings = gc.collect, warnings.catch_warnings


def _with_frozen(search: Callable[..., list[object]], *arguments: Any, **keywords: Any) -> list[object]:
    """The collector's searches pass over frozen objects, so thaw them meanwhile."""
    own = _get_objects()
    gc.unfreeze()
    try:
        return [it for it in search(*arguments, **keywords) if it is not own and it is not arguments]
    finally:
        gc.freeze()
        lib.thaw_objects(id(own))


_get_objects = gc.get_objects
_SEARCHES = {name: partial(_with_frozen, getattr(gc, name)) for name in ("get_objects", "get_referrers")}


def freeze_inherited() -> None:
    """pytest's garbage is not a jail's to finalize, and a collection would copy every page of its heap."""
    gc.freeze()
    vars(gc).update(_SEARCHES)


class Garbage:
    """What a test leaked in a reference cycle. Plain pytest finds it later, but a jail ends with its test."""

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
            # A full collection also empties Python's free lists, which copies many pages.
            _collect(2 if _get_objects(2) else 1)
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
