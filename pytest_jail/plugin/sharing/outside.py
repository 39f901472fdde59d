"""The wide fixtures that are set up in pytest itself, and what each was seen to do."""

import contextlib
import gc
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.internals.fixtures import Fixture
from pytest_jail.plugin.holdings.observer import Observer, Trace
from pytest_jail.plugin.holdings.other_writers import OtherWriters
from pytest_jail.plugin.report import record
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.origin import Inheritance
from pytest_jail.sandbox import host

__tracebackhide__ = True

#: A teardown may wait for something that only a test would have done.
_LEAST_PATIENCE = 20.0
#: What a fixture that fails or skips raises.
FAILURES = (Exception, pytest.fail.Exception, pytest.skip.Exception)
Key = tuple[object, object]


def key_of(definition: object, parameter: object) -> Key:
    """One fixture with one parameter."""
    try:
        hash(parameter)
    except TypeError:
        return definition, id(parameter)
    return definition, parameter


def key_for(item: pytest.Item, fixture: Fixture) -> Key:
    return key_of(fixture.definition, fixtures.parameter(item, fixture))


class _Up(NamedTuple):
    request: Any
    observer: Observer | None
    trace: Trace


class _TooSlow(BaseException):
    pass


class Outside:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: In the order of their set-ups.
        self.up: dict[Any, _Up] = {}
        #: Also of those that have been torn down.
        self.traces: dict[Key, Trace] = {}
        #: Live, but unable to run in a jail, like one that starts a container.
        self.pinned: set[Key] = set()
        #: Whether any fixture so far was live or reached anything. Until then there is little to do.
        self.is_eventful = False

    def is_live(self, key: Key) -> bool:
        return key in self.traces and bool(self.traces[key].holds) and key not in self.pinned

    def note(self, key: Key, trace: Trace) -> None:
        self.traces[key] = trace
        self.is_eventful |= bool(trace.holds or trace.services or trace.serves or trace.silent_processes)
        if trace.uses_engine:
            self.pinned.add(key)

    def set_up(
        self, definition: Any, request: Any, call: Callable[[], object], *, for_a_jail: bool
    ) -> object:
        run, observer, trace = self._run, None, Trace()
        earlier = len(fixtures.finalizers(definition))
        owner = f"the {request.scope} fixture {definition.argname}"
        before = host.heap_bytes() if run.config.option.jail_usage is not None else None
        others = None if fixtures.is_pytests_own(definition, request) else OtherWriters()
        with run.files.opening(owner) as opened, run.view.temporary_files():
            if others is None:
                value = call()
            else:
                fixtures.base_temp(run.config)  # or making --basetemp would count as the fixture's doing
                observer = Observer(opened, run.files.sort, run.view.is_temporary, others)
                trace, may_drop = observer.trace, for_a_jail and not run.live_outside
                try:
                    with observer.watching(is_outside=True, may_drop_pools=may_drop):
                        value = observer.value = call()
                except BaseException:
                    observer.forget_backups()
                    raise
        if observer:
            observer.value = None
            if before is not None:
                name = f"{definition.argname} ({request.scope}: {request.node.nodeid})".replace(": )", ")")
                record.recorder_of(run.config).fixtures[name] = max(host.heap_bytes() - before, 0)
        self.up[definition] = _Up(request, observer, trace)
        self.note(key := key_of(definition, getattr(request, "param", None)), trace)
        if self.is_live(key):
            run.live_outside.add(definition)
        run.readers.add_fixture(definition, request, fixtures.finalizers(definition)[earlier:])
        return value

    def forget_backups(self) -> None:
        for definition, it in self.up.items():
            if it.observer and definition not in self._run.live_outside:
                it.observer.forget_backups()

    def on_finished(self, definition: object) -> None:
        self._run.live_outside.discard(definition)
        self._run.readers.remove_fixture(definition)  # type: ignore[arg-type]
        self.up.pop(definition, None)

    def inheritance(self) -> dict[object, Inheritance]:
        """What a fork that is made now will find set up."""
        return {
            definition: Inheritance(definition.cached_result, it.request.node)
            for definition, it in self.up.items()
            if definition not in self._run.live_outside
        }

    def tear_down(self, item: pytest.Item, definition: Any) -> None:
        """Take down a fixture that tests have used, with those that depend on it."""
        up = self.up[definition]
        try:
            definition.finish(up.request)
        finally:
            if up.observer:
                up.observer.after_teardown(was_trial=False)
            fixtures.forget_finished(item)

    def end_trial(self, item: pytest.Item, definition: Any, request: Any = None) -> None:
        """Take down a fixture that no test has used, as if it had never been set up."""
        up = self.up.get(definition)
        patience = max(_LEAST_PATIENCE, 5 * up.trace.seconds if up else 0)
        counting = up.observer.counting_writes() if up and up.observer else contextlib.nullcontext()
        with warnings.catch_warnings(action="ignore"), counting:
            with contextlib.suppress(*FAILURES, BaseExceptionGroup, _TooSlow), _at_most(patience):
                fixtures.undo(definition, up.request if up else request)
            fixtures.forget_finished(item)
            if up and up.trace.holds and self._run.files.descriptors():
                gc.collect()  # which closes what a fixture with no teardown has left in a cycle
        if up and up.observer:
            up.observer.after_teardown(was_trial=True)


@contextlib.contextmanager
def _at_most(seconds: float) -> Iterator[None]:
    """A timer that is running already, such as pytest-timeout's, is left to do this."""

    def give_up(*_: object) -> None:
        raise _TooSlow

    if threading.current_thread() is not threading.main_thread() or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
