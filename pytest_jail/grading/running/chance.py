"""Random numbers in the tests. Every submission meets those that the reference solution met."""

import os
import random
import sys
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, ClassVar

import pytest

from pytest_jail.remote import listening
from pytest_jail.remote.callers import module_of, runs_callers_code

__tracebackhide__ = True
#: These need fresh entropy, or draw only in a process's first run of the tests.
_APART = (
    "tempfile",
    "importlib",
    "_frozen_importlib",
    "pytest_jail",
    "_pytest",
    "multiprocessing",
    "execnet",
)


class SameChances:
    """A pytest plugin. Its first run notes the generators' states at each step, and later runs restore them.

    A test that fails early draws less, so one seed at the start would not do.
    """

    running: ClassVar[SameChances | None] = None

    def __init__(self, seed: int, *, each_step: bool = False) -> None:
        """``each_step`` is for a single run: it seeds each file anew, whichever files come before it."""
        self._each_step = each_step
        self.seed = seed
        self._states: dict[str, tuple[Any, Any]] = {}
        self._last: tuple[Any, Any] = None, None
        #: In place of the kernel's, for generators that the tests make without a seed.
        self._entropy: random.Random | None = None
        self._step = ""

    def _begin(self, step: str) -> None:
        self._step, self._entropy = step, None
        numpy = sys.modules.get("numpy.random")
        if step not in self._states:
            state, earlier = random.getstate(), self._last[0]
            self._last = earlier if state == earlier else state, numpy and numpy.get_state()
            self._states[step] = self._last
            return
        state, numpys = self._states[step]
        random.setstate(state)
        if numpy is not None:
            numpy.set_state(numpys) if numpys else self.seed_numpy(numpy)

    def seed_numpy(self, numpy: Any) -> None:
        numpy.seed(self.seed % 2**32)

    def entropy(self, size: int) -> bytes:
        self._entropy = self._entropy or random.Random(f"{self.seed} {self._step}")
        return self._entropy.randbytes(size)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        _start()
        SameChances.running = self
        early_config.add_cleanup(lambda: setattr(SameChances, "running", None))
        self._step, self._entropy = "", None
        self._seed_all("")
        return (yield)

    def _seed_all(self, salt: str) -> None:
        random.setstate(random.Random(f"{salt} {self.seed}").getstate())
        if numpy := sys.modules.get("numpy.random"):
            self.seed_numpy(numpy)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if self._each_step and isinstance(collector, pytest.File):
            self._seed_all(collector.nodeid)
        self._begin(f"collect {collector.nodeid}")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._begin(nodeid)


def _for_the_tests() -> SameChances | None:
    """The running plugin, if it is the tests that ask for entropy, themselves or through a library."""
    frame = sys._getframe(3) if SameChances.running else None
    while frame is not None and not runs_callers_code(frame):
        if module_of(frame).startswith(_APART) and module_of(frame) != listening.__name__:
            return None
        frame = frame.f_back
    return frame and SameChances.running


def _urandom(urandom: Callable[[int], bytes], size: int) -> bytes:
    chances = _for_the_tests()
    return chances.entropy(size) if chances else urandom(size)


def _seed(seed: Callable[..., None], generator: object, a: object = None, version: int = 2) -> None:
    chances = _for_the_tests() if a is None else None
    seed(generator, chances.entropy(32) if chances else a, version)


def _on_numpy(numpy: Any) -> None:
    if SameChances.running is not None:
        SameChances.running.seed_numpy(numpy)


@cache
def _start() -> None:
    listening.wrap(os, "urandom", _urandom)
    listening.wrap(random, "_urandom", _urandom)
    listening.wrap(random.Random, "seed", _seed)
    listening.when_imported("numpy.random", _on_numpy)
