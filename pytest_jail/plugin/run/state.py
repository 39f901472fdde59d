"""What all the jailed tests of one pytest run share, worked out once and outside any jail."""

import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import pytest

from pytest_jail.internals import capture
from pytest_jail.internals.hooks import HookCall, Methods
from pytest_jail.plugin.channel.keyboard import JailedStdin
from pytest_jail.plugin.compat.adapters import Adapters, adapters_of
from pytest_jail.plugin.compat.coverage import CoverageReceiver
from pytest_jail.plugin.compat.timers import Timers
from pytest_jail.plugin.files.open_files import ForkPlan, shared_files
from pytest_jail.plugin.files.shown import view_of
from pytest_jail.plugin.losses.readers import Readers
from pytest_jail.plugin.run.hook_roles import HookRoles
from pytest_jail.plugin.run.warming import Warmer
from pytest_jail.sandbox.environment import inherited_environment, withheld
from pytest_jail.sandbox.forks.huge_pages import Heap
from pytest_jail.sandbox.forks.pinning import pin_packages
from pytest_jail.sandbox.open_jail import OpenJail

_RUN_IN_EVERY_JAIL = frozenset(
    ("_pytest", "pluggy", "pytest_jail", "msgpack", "contextlib", "logging", "warnings", "_py_warnings")
)
CURRENT_TEST = "PYTEST_CURRENT_TEST"
Handlers = dict[str, Callable[[str, Methods, Any, bool], Any]]


class Run:
    def __init__(self, config: pytest.Config, call: HookCall) -> None:
        self.config = config
        #: pluggy's own way to call a list of implementations.
        self.call = call
        #: The hooks that are handled specially in this process. A jail replaces them with its own.
        self.handlers: Handlers = {}
        self.in_jail = False
        self.tests_to_jail = 0
        self.hook_roles = HookRoles(config)
        self.coverage = CoverageReceiver()
        self.warmer = Warmer()
        self._heap = Heap()
        self._is_pinned = False
        self.files = shared_files(config)
        self.view = view_of(config)
        #: The live fixtures that are set up outside, for unjailed tests.
        self.live_outside: set[Any] = set()
        #: The warning filters from which each test starts.
        self.warning_filters: list[Any] = []
        #: For each reason why a jail could not be made, the test whose report gives it.
        self._refusals: dict[str, str] = {}
        self.jailed_stdin = JailedStdin()
        self._positions: dict[pytest.Item, int] = {}
        self.last_environment: dict[str, str] = {}
        #: The variables that ``last_environment`` lacks.
        self.withheld = frozenset[bytes]()
        self.readers = Readers(config)
        #: What the random generators were last seeded with.
        self.seeds: dict[str, bytes] = {}
        self._environment_inputs: object = None

    # These depend on plugins that are configured after this one.

    @functools.cached_property
    def colours(self) -> bool:
        return capture.uses_colour(self.config)

    @functools.cached_property
    def log_handlers(self) -> dict[str, Any]:
        return capture.log_handlers(self.config)

    @functools.cached_property
    def timers(self) -> Timers:
        return Timers(self.config)

    @functools.cached_property
    def adapters(self) -> Adapters:
        return adapters_of(self.config)

    @functools.cached_property
    def stdin(self) -> io.TextIOWrapper:
        encoding = getattr(sys.__stdin__, "encoding", None)
        return io.TextIOWrapper(io.BufferedReader(self.jailed_stdin), encoding)

    def prepare(self) -> None:
        """Work out the above before a fork, which would otherwise do it again each time."""
        _ = self.colours, self.log_handlers, self.timers, self.stdin, self.adapters

    def make_forks_cheap(self) -> None:
        if not self._is_pinned:
            self._is_pinned = True
            pin_packages(_RUN_IN_EVERY_JAIL)
        self._heap.gather()

    def environment(self, jail: OpenJail) -> dict[str, str]:
        """A jail's variables, but for the one that changes with each test. Equal ones are encoded once."""
        variables: dict[Any, Any] = getattr(os.environ, "_data", os.environ).copy()
        variables.pop(CURRENT_TEST.encode(), None)
        inputs = (variables, jail.settings.env, jail.settings.pass_env, jail.settings.withhold, jail.home)
        if inputs != self._environment_inputs:
            self._environment_inputs, self.last_environment = inputs, inherited_environment(jail, os.environ)
            self.withheld = withheld(jail.settings, self.last_environment)
            self.last_environment.pop(CURRENT_TEST, None)
        return self.last_environment

    def explain_refusal(self, reason: str, nodeid: str) -> str:
        """Why there is no jail, in full for the first test that has this reason."""
        first = self._refusals.setdefault(reason, nodeid)
        return reason if first == nodeid else f"no jail could be made: see the error of {first}"

    def plan_fork(self, *, is_only_fork: bool = False) -> ForkPlan:
        return self.files.plan(may_drop_pools=not self.live_outside, gives_sockets=is_only_fork)

    def position(self, item: pytest.Item | None) -> int | None:
        """The item's index in ``session.items``, by which a waiting jail knows it."""
        if item is not None and item not in self._positions:
            self._positions = {known: index for index, known in enumerate(item.session.items)}
        return self._positions.get(item) if item else None
