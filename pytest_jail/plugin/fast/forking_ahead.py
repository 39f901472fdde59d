"""Forking tests ahead of their turn, from a copy of pytest that stands still.

After each fork, the forking process pays a page fault for every page that it writes to. A copy that only
forks writes to none, and it can make the next test's process on another core while this test runs.

That is sound only while nothing that a test could see changes in pytest. So the copy serves a stretch of
tests with the same settings and wide fixtures, and only if no thread, shared file or unknown hook could
make a difference. Anything else ends it, and the test is forked from pytest itself.
"""

import _socket
import gc
import os
from collections import deque
from contextlib import closing
from typing import NoReturn

import pytest

from pytest_jail.errors import JailError
from pytest_jail.internals import fixtures
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.compat.known import ATTEMPT_COUNTERS, Route, package_of
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.fast import forking_in_call, routes
from pytest_jail.plugin.fast.forking_in_call import InCall
from pytest_jail.plugin.run.child import Child, flush_terminal, working_directory
from pytest_jail.plugin.run.inherited import Inherited
from pytest_jail.plugin.run.jailed_test import Inside
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.placement import Placer
from pytest_jail.plugin.sharing.reach import NOTHING, Reach
from pytest_jail.sandbox.forks.fork_server import ForkServer, Replica
from pytest_jail.settings import Settings

__tracebackhide__ = True

#: A shorter stretch does not pay for the copy.
_SHORTEST_STRETCH = 4
_SHORTEST_BARE_STRETCH = 12
_AHEAD = 2
_IN_A_STRETCH = f"forking ahead begins after the first of {_SHORTEST_STRETCH + 1} tests that are alike"
_NOT_BARE = "they or their neighbours have marks, decorators or function fixtures"
#: Collectors whose ``setup`` and ``teardown`` do nothing.
_PLAIN_COLLECTORS = frozenset(("Session", "Dir", "Module", "Class", "UnitTestCase", "DoctestModule"))


def is_decided_outside(item: pytest.Item) -> bool:
    """Whether the item is skipped, or has a condition that must be evaluated in pytest's own surroundings."""
    marks = [mark for mark in item.iter_markers() if mark.name in ("skip", "skipif", "xfail")]
    for mark in marks:
        conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
        if mark.name == "skip" or any(type(it) not in (bool, int, type(None)) for it in conditions):
            return True
        if mark.name == "skipif" and (not conditions or any(conditions)):
            return True
    return False


def _folder(item: pytest.Item) -> str:
    return str(item.path).rpartition("/")[0] + "/"


def _special_parents(item: pytest.Item) -> list[object]:
    kinds = ((node, type(node)) for node in item.listchain()[:-1])
    return [
        node
        for node, kind in kinds
        if kind.__name__ not in _PLAIN_COLLECTORS or package_of(kind) != "_pytest"
    ]


class ForkingAhead:
    def __init__(self, run: Run, placer: Placer) -> None:
        self._run, self._placer = run, placer
        #: What the model's jail reaches for its fixtures' sake.
        self._reach: Reach | None = None
        #: The test that was last forked from pytest itself, unless something has changed since.
        self._model: pytest.Item | None = None
        self._server: ForkServer | None = None
        self._spares: deque[Child] = deque()
        self._allowed = routes.Choice(Route.IN_CALL)
        #: If the copy waits in a call hook: the folder whose conftest files that hook has.
        self._call_folder: str | None = None
        self._expected: pytest.Item | None = None
        self._serving: pytest.Item | None = None

    def follow(self, item: pytest.Item) -> None:
        """This test has been forked from pytest itself, so those like it may come from a copy."""
        self.close()
        self._model, self._reach = item, self._placer.is_simple(item, settings_for(item) or Settings())

    def close(self) -> None:
        """Something that a test could see has changed, or is about to."""
        server = self._server
        self._server = self._model = self._expected = self._serving = None
        while self._spares:
            self._spares.pop().close()
        if server:
            server.close()

    def before(self, item: pytest.Item) -> None:
        """Between two tests: start the copy or end it, as the next one needs."""
        if self._run.warmer.has_warmed():
            self.close()
        if self._model is None:
            return
        if item is not self._expected and not self._is_like_model(item):
            self.close()
            return
        if self._server and self._call_folder != _folder(item) and self._wants_call_hook(item):
            self.follow(self._model)
        if self._server is None:
            self._allowed = routes.fastest(self._run)
            if self._allowed.route > Route.DIRECT and self._is_worthwhile(item):
                self._start(item)
        self._serving = item if self._server else None

    def take(self, item: pytest.Item) -> Child | None:
        """A fresh jail with a fork in it that waits to be told its test."""
        if self._serving is not item or self._run.view.spec(self._spec.settings) is not self._spec:
            return None
        self._serving = None
        if any(hasattr(item, name) for name in ATTEMPT_COUNTERS) or is_decided_outside(item):
            return None
        try:
            if not self._spares:
                self._add_spare()
            self._spares[0].admit()
        except JailError:  # forking in the usual way will report it, if it lasts
            self.close()
            return None
        child = self._spares.popleft()
        if self._call_folder == _folder(item) and forking_in_call.is_bare(item):
            child.route = Route.IN_CALL
        else:
            child.route, child.reason = Route.AHEAD, self._allowed.reason or _NOT_BARE
        return child

    def why_direct(self) -> str:
        allowed = routes.fastest(self._run) if self._model is None else self._allowed
        return allowed.reason if allowed.route is Route.DIRECT else _IN_A_STRETCH

    def needs_nothing_outside(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Whether the setup and teardown hooks would only undo each other outside, amid its siblings."""
        amid = nextitem is not None and nextitem.parent is item.parent and fixtures.is_set_up(item.parent)
        return amid and "live" not in self._run.log_handlers

    def work_ahead(self, nextitem: pytest.Item | None) -> None:
        """While a test runs, have forks made for the next ones."""
        if not (self._server and nextitem and self._is_like_model(nextitem)):
            return
        self._expected = nextitem
        try:
            while len(self._spares) < _AHEAD:
                self._add_spare()
        except JailError:
            self.close()

    def _is_like_model(self, item: pytest.Item) -> bool:
        model = self._model
        assert model is not None
        settings = settings_for(item)
        if settings is None or settings != settings_for(model) or settings.scope == "module":
            return False
        if item.parent is not model.parent and _special_parents(item) != _special_parents(model):
            return False
        is_like = self._reach is not None and self._placer.is_simple(item, settings) == self._reach
        return is_like and self._run.position(item) is not None

    def _is_worthwhile(self, item: pytest.Item) -> bool:
        first = self._run.position(item) or 0
        stretch = item.session.items[first : first + _SHORTEST_STRETCH]
        return len(stretch) == _SHORTEST_STRETCH and all(map(self._is_like_model, stretch))

    def _wants_call_hook(self, item: pytest.Item) -> bool:
        """Whether enough bare tests follow to pay for a new copy."""
        if self._allowed.route < Route.IN_CALL:
            return False
        first = self._run.position(item) or 0
        stretch = item.session.items[first : first + _SHORTEST_BARE_STRETCH]
        return len(stretch) == _SHORTEST_BARE_STRETCH and all(
            _folder(it) == _folder(item) and forking_in_call.is_bare(it) for it in stretch
        )

    def _start(self, item: pytest.Item) -> None:
        run, settings = self._run, settings_for(item)
        assert settings is not None
        flush_terminal()
        waits_in_call = self._allowed.route is Route.IN_CALL and forking_in_call.is_bare(item)
        self._call_folder = _folder(item) if waits_in_call else None
        self._settings, self._cwd = settings, working_directory()
        self._spec = run.view.spec((self._reach or NOTHING).added_to(settings))
        self._plan = run.plan_fork()
        # The forks know these descriptors by number. Each is given pipes and a channel of its own there.
        with (
            closing(Streams(run.config, run.colours)) as streams,
            closing(_socket.socket(_socket.AF_UNIX)) as inner,
        ):
            inner.setblocking(True)
            inherited = Inherited(run.timers)
            server = Replica.fork()
            if isinstance(server, Replica):
                try:
                    inherited.restore_inside()
                    self._serve(server, item, streams, Link(inner, streams.write_ends, True), inherited)
                finally:
                    os._exit(1)
            self._server, self._channel = server, inner.fileno()
            self._pipes = {target: streams.write_ends.index(end) for target, end in streams.fds.items()}

    def _serve(
        self, replica: Replica, item: pytest.Item, streams: Streams, link: Link, inherited: Inherited
    ) -> NoReturn:
        inside = (InCall if self._call_folder else Inside)(self._run, link, streams, item)

        def fork() -> None:
            gc.freeze()
            replica.serve(self._run.last_environment, bool(self._spec.settings.rootfs))
            link.adopt()
            inherited.undo_fork_hooks()
            inside.arrive()

        if isinstance(inside, InCall):
            inside.serve_from_call(item, fork)
        inside.rehearse()
        fork()
        inside.serve(None, None, True)

    def _add_spare(self) -> None:
        assert self._server
        child = Child(self._run, self._spec, self._plan)
        child.settings = self._settings
        try:
            child.invite(self._server, self._cwd, self._pipes, self._channel)
        except BaseException:
            child.close()
            raise
        self._spares.append(child)
