"""An idle copy of pytest, made in the middle of a test's setup hook, that forks shared jails."""

import _socket
import gc
import os
from collections.abc import Mapping
from typing import NamedTuple

from pytest_jail.internals import capture, fixtures
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.compat import generators
from pytest_jail.plugin.holdings import stand_ins
from pytest_jail.plugin.run.child import Child, flush_terminal, working_directory
from pytest_jail.plugin.run.inherited import Inherited
from pytest_jail.plugin.run.state import CURRENT_TEST, Run
from pytest_jail.sandbox.environment import inherited_environment, withheld
from pytest_jail.sandbox.forks.fork_server import Replica
from pytest_jail.sandbox.spec import Spec

__tracebackhide__ = True


class Arrived(BaseException):
    """Raised in a new jail, to unwind the setup hook that its origin was in."""

    def __init__(self, link: Link, streams: Streams) -> None:
        self.link, self.streams = link, streams


class Inheritance(NamedTuple):
    """A fixture that was set up outside: pytest's cached result, and the node whose end is the fixture's."""

    cached: object
    node: object


class Origin:
    def __init__(self, run: Run, inherited: Mapping[object, Inheritance]) -> None:
        self._run = run
        self.inherited = inherited
        self._cwd, self._variables = working_directory(), dict(os.environ)
        self._variables.pop(CURRENT_TEST, None)
        #: What its jails' variables depend on, once it has forked one. They cannot change afterwards.
        self._serves: object = None
        fixtures.base_temp(run.config)  # a jail must not try to make --basetemp itself
        flush_terminal()
        run.prepare()
        streams, inner = Streams(run.config, run.colours), _socket.socket(_socket.AF_UNIX)
        inner.setblocking(True)
        self._plan = run.plan_fork()
        run.timers.stop()
        state = Inherited(run.timers)
        server = Replica.fork()
        if isinstance(server, Replica):
            link = Link(inner, streams.write_ends, True)
            self._serve(server, state)
            link.adopt()
            raise Arrived(link, streams)
        run.timers.start()
        self._server, self._channel = server, inner.fileno()
        self._pipes = {target: streams.write_ends.index(end) for target, end in streams.fds.items()}
        streams.close()
        inner.close()

    def _serve(self, replica: Replica, state: Inherited) -> None:
        """Returns only in a jail."""
        try:
            stand_ins.release(self._plan.replacements)
            state.restore_inside(is_shared=True)
            environment, self._run.withheld, has_rootfs = replica.await_note()
            gc.freeze()
            replica.serve(environment, has_rootfs)
            state.undo_fork_hooks()
            if capture.capture_layout(self._run.config, 1).captured_stream is not None:
                capture.divert_captured(self._run.config, lambda: ("", ""))
        except BaseException:
            os._exit(1)

    def can_serve(self, spec: Spec) -> bool:
        return self._serves in (None, _environment_inputs(spec)) and not self._server.is_dead()

    def fork(self, spec: Spec) -> Child:
        """A jail that waits for its first test. Raises JailError."""
        child = Child(self._run, spec, self._plan)
        try:
            environment = inherited_environment(child.jail, self._variables)
            child.withheld = withheld(spec.settings, [*environment, CURRENT_TEST], self._variables)
            if self._serves is None:
                self._serves = _environment_inputs(spec)
                self._server.send_note((environment, child.withheld, bool(spec.settings.rootfs)))
            else:  # or each of its jails would draw the same numbers
                child.seeds = self._run.seeds
            child.invite(self._server, self._cwd, self._pipes, self._channel)
            child.admit()
        except BaseException:
            child.close()
            raise
        self._run.seeds = generators.move_on()
        return child

    def close(self) -> None:
        self._server.close()


def _environment_inputs(spec: Spec) -> object:
    settings = spec.settings
    return settings.env, settings.pass_env, settings.withhold, bool(settings.rootfs), settings.isolation
