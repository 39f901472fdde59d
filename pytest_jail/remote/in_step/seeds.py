"""``random.seed(0)`` in a test, or NumPy's, passed on to the untrusted module that it was meant for."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.callers import runs_callers_code
from pytest_jail.remote.peer import Peer

__tracebackhide__ = True
_watching: list[Seeds] = []


def get_state(generator: str) -> object:
    module = importlib.import_module(generator)
    if generator == "random":
        return module.getstate()
    kind, words, *rest = module.get_state()
    return kind, tuple(words.tolist()), *rest


def set_state(generator: str, state: object) -> None:
    module = importlib.import_module(generator)
    (module.setstate if generator == "random" else module.set_state)(state)


class Seeds:
    """A generator's state tells what it drew before, which may be the test's secret. So the state is passed
    only if nothing has been drawn since the seed and, under a conduct, only where the reference drew.
    """

    def __init__(self, session: Peer) -> None:
        #: For each generator, the state that a test's seed gave, until the next request.
        self.pending: dict[str, object] = {}
        #: The test and the state that the reference was given, until it draws.
        self._passed: dict[str, tuple[str, object]] = {}
        _start()
        _watching.append(self)
        session.undo.callback(_watching.remove, self)

    def save(self) -> object:
        return dict(self._passed)

    def restore(self, saved: Any) -> None:
        self._passed = dict(saved)

    def before(self, session: Peer, values: tuple[object, ...]) -> None:
        while self.pending:
            (generator, state), conduct = self.pending.popitem(), session.conduct
            is_wanted = conduct is None or conduct.learning or (conduct.test, generator) in conduct.drew
            if is_wanted and state == get_state(generator):
                session.exchange("set_random", generator, state)
                if conduct and conduct.learning:
                    self._passed[generator] = conduct.test, state

    def after(self, session: Peer, result: object) -> None:
        for generator, (test, state) in [*self._passed.items()]:
            if session.conduct and session.exchange("get_random", generator) != state:
                session.conduct.drew.add((test, generator))
                del self._passed[generator]


def _seed(generator: str, seed: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    seed(*args, **kwargs)
    is_meant = next(iter((*args, *kwargs.values())), None) is not None and runs_callers_code(sys._getframe(2))
    for seeds in _watching:
        seeds.pending.pop(generator, None)
        if is_meant:
            seeds.pending[generator] = get_state(generator)


@cache
def _start() -> None:
    for generator in ("random", "numpy.random"):
        listening.when_imported(
            generator, partial(listening.wrap, name="seed", wrapper=partial(_seed, generator))
        )
