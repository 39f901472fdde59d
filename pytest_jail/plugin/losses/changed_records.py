"""In a jail: notices when a test changes what a reader outside will look at. See readers.py."""

import contextlib
import os
import signal
import traceback
from collections.abc import Iterable, Iterator, Mapping

import pytest

from pytest_jail.plugin.losses.object_search import Snapshot
from pytest_jail.plugin.losses.readers import Reader

_TRIAL_SECONDS = 5
_FAILURES = (AssertionError, pytest.fail.Exception, pytest.exit.Exception)


class _TooSlow(BaseException):
    pass


class Records:
    """Changes count only between ``open`` and ``close``. Plugins' other hooks run outside as well."""

    def __init__(self, readers: Mapping[int, Reader]) -> None:
        self._readers = dict(readers)
        self._snapshots: dict[int, Snapshot] = {}
        self._item: pytest.Item | None = None
        self._is_open = False
        #: By reader, the labels of what this test has changed, and of what earlier tests here did.
        self._changed: dict[int, list[str]] = {}
        self._reached: dict[int, list[str]] = {}

    def open(self, item: pytest.Item | None, when: str) -> None:
        for number, reader in self._readers.items():
            snapshot = self._snapshots.get(number)
            if when == "setup" and reader.shares_setup:
                self._snapshots.pop(number, None)
            elif snapshot is None or item is not self._item or snapshot.changed():
                reads_items = item is not None and "items" in reader.search.attributes
                self._snapshots[number] = Snapshot(reader.search, *[item] * reads_items)
        self._item, self._is_open = item, True

    def close(self) -> bool:
        """Whether the test has changed anything so far."""
        for number, snapshot in self._snapshots.items() if self._is_open else ():
            if labels := snapshot.changed():
                self._changed[number] = list(dict.fromkeys([*self._changed.get(number, ()), *labels]))
        self._is_open = False
        return bool(self._changed)

    @contextlib.contextmanager
    def watching(self, item: pytest.Item, when: str) -> Iterator[None]:
        self.open(item, when)
        try:
            yield
        finally:
            self.close()

    def take(self) -> dict[int, list[str]]:
        changed, self._changed = self._changed, {}
        self._reached |= changed
        return changed

    def has_checks(self) -> bool:
        return any(self._readers[number].search.checks for number in self._reached)

    def try_checks(self, shared: Iterable[int], reaches_host: bool) -> dict[int, str]:
        """As the jail ends: run the readers that can fail the run, on the changed records.

        They will run again outside, so nothing that they do here may reach the host.
        """
        null = os.open(os.devnull, os.O_RDWR)
        for fd in shared:
            os.dup2(null, fd)
        failures = {}
        for number in self._reached:
            reader = self._readers[number]
            if reader.search.checks and reader.trials:
                failure = "it cannot be tried, as the jail reaches the host" if reaches_host else _try(reader)
                if failure:
                    failures[number] = failure
        return failures


def _give_up(*_: object) -> None:
    raise _TooSlow


def _try(reader: Reader) -> str | None:
    """How the reader fails. Other errors of a library or the system are about what the jail lacks."""
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(_TRIAL_SECONDS)
    try:
        for trial in reader.trials:
            try:
                trial()
            except (Exception, *_FAILURES) as error:
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                is_own = reader.search.is_own(frame) and not isinstance(error, OSError)
                if is_own or isinstance(error, _FAILURES):
                    return f"it fails: {type(error).__name__}: {error}"
    except _TooSlow:
        return f"it does not end within {_TRIAL_SECONDS} s"
    finally:
        signal.alarm(0)
    return None
