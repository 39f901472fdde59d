"""``random.seed(0)`` in a test, passed on to the untrusted module that it was meant for."""

import random
import sys
from typing import TYPE_CHECKING, Any

from pytest_jail.remote.callers import is_callers

if TYPE_CHECKING:
    from pytest_jail.remote.session import Session

__tracebackhide__ = True


class Seeds:
    """Watches ``random.seed`` from ``__init__`` until ``close``.

    The generator's state tells what it drew before, which may be the test's secret. So the state is passed
    only if nothing has been drawn since the seed and, under a conduct, only where the reference drew.
    """

    def __init__(self) -> None:
        self._real_seed = random.seed
        #: The state that a test's seed gave, until the next request.
        self._pending: object = None
        #: The test and the state that the reference was given, until it draws.
        self._passed: tuple[str, object] | None = None
        random.seed = self._seed

    def _seed(self, a: Any = None, version: int = 2) -> None:
        self._real_seed(a, version)
        is_meant = a is not None and is_callers(sys._getframe(1).f_globals.get("__name__", ""))
        self._pending = random.getstate() if is_meant else None

    def forget(self) -> None:
        """A seed is not for the next test, whose jail may have to know less."""
        self._pending = None

    def close(self) -> None:
        if random.seed == self._seed:
            random.seed = self._real_seed

    def save(self) -> object:
        return self._passed

    def restore(self, saved: Any) -> None:
        self._passed = saved

    def before(self, session: "Session", values: tuple[object, ...]) -> None:
        if self._pending is None:
            return
        state, self._pending, conduct = self._pending, None, session.conduct
        if state == random.getstate() and (
            conduct is None or conduct.learning or conduct.test in conduct.drew
        ):
            session.exchange("set_random", state)
            self._passed = (conduct.test, state) if conduct and conduct.learning else None

    def after(self, session: "Session") -> None:
        if self._passed and session.conduct and session.exchange("get_random") != self._passed[1]:
            session.conduct.drew.add(self._passed[0])
            self._passed = None
