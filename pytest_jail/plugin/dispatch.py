"""The plugin that jails tests.

It takes over hook calls above pluggy's dispatch. Whichever plugin drives the run, and however
plugins are ordered, a jailed test's hooks pass through here, and so never run it outside.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Generator
from types import MethodType
from typing import Any, NoReturn

import pytest

from pytest_jail import internals
from pytest_jail.errors import JailError
from pytest_jail.internals import capture, fixtures, hooks, reports
from pytest_jail.internals.hooks import Methods
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.fast.forking_ahead import ForkingAhead
from pytest_jail.plugin.losses.readers import LAST_HOOKS
from pytest_jail.plugin.run import scopes
from pytest_jail.plugin.run.attempt import Attempt
from pytest_jail.plugin.run.child import Child, flush_terminal
from pytest_jail.plugin.run.jailed_test import BegunSetup, clock
from pytest_jail.plugin.run.state import Run
from pytest_jail.settings import Settings

__tracebackhide__ = True

_TEMPORARY_PATHS = frozenset(("tmp_path_factory", "tmpdir_factory"))


class _Forked(BaseException):
    """Unwinds pytest's own copy of the setup hook, the rest of which is the jail's."""


class JailedTests:
    def __init__(self, config: pytest.Config) -> None:
        internals.verify()
        self._run = Run(config, hooks.hook_caller(config))
        self._run.handlers = {
            "pytest_runtest_protocol": self._protocol,
            "pytest_runtest_setup": self._setup,
            "pytest_runtest_call": self._call,
            "pytest_runtest_teardown": self._teardown,
            "pytest_runtest_makereport": self._make_report,
            "pytest_exception_interact": self._interact,
            "pytest_fixture_setup": self._set_up_fixture,
            "pytest_fixture_post_finalizer": self._after_fixture,
            "pytest_timeout_set_timer": self._note_timer,
        }
        self._has_taken_over = False
        self._attempt: Attempt | None = None
        #: A module's jail, between two of its tests.
        self._waiting: Child | None = None
        self._ahead = ForkingAhead(self._run)
        #: The current test's setup hook, while there has been no need to run it outside as well.
        self._put_off: Callable[[], object] | None = None
        self._nextitem: pytest.Item | None = None
        self._setups: dict[tuple[object, ...], Methods] = {}
        self._unmute = contextlib.ExitStack()
        if (session := config.pluginmanager.get_plugin("session")) and session.items:
            self._take_over(session)

    def _route(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        run = self._run
        return run.handlers.get(name, run.call)(name, methods, arguments, first)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._take_over(session)

    def _take_over(self, session: pytest.Session) -> None:
        """Not before collection has ended, since its errors would show this plugin's frames."""
        if not self._has_taken_over:
            self._run.call, self._has_taken_over = hooks.hook_caller(session.config), True
            # Under xdist, plain pytest's summary does not see what the workers' tests did either.
            is_worker = hasattr(session.config, "workerinput")
            self._run.readers.add_plugins(session, ["pytest_sessionfinish"] if is_worker else LAST_HOOKS)
            hooks.intercept_hooks(session.config, self._route)
        jailed = [item for item in session.items if settings_for(item) is not None]
        self._run.view.add_tests({item.path for item in jailed})
        self._run.tests_to_jail = len(jailed)
        guard = self._guarded_runtest
        for item in jailed:
            vars(item).setdefault("runtest", MethodType(guard, item))

    def _guarded_runtest(self, item: pytest.Item) -> None:
        if not self._run.in_jail:
            _refuse_to_run()
        type(item).runtest(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        self._end_attempt()
        self._end_module()
        self._ahead.close()
        for adapter in self._run.adapters:
            adapter.end_session(session)
        return (yield)

    def _end_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            self._waiting = attempt.close() or self._waiting

    def _end_module(self) -> None:
        child, self._waiting = self._waiting, None
        if child is not None:
            with contextlib.closing(child):
                child.wind_up(interrupt=False)

    def _attempt_at(self, item: object) -> Attempt | None:
        return self._attempt if self._attempt and self._attempt.item is item else None

    def _protocol(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._nextitem = arguments["nextitem"]
        self._run.warning_filters[:] = warnings.filters
        self._run.timers.timeout = None
        self._ahead.before(arguments["item"])
        try:
            return self._run.call(name, methods, arguments, first)
        finally:
            self._end_attempt()

    def _note_timer(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._run.timers.timeout = dict(arguments)
        return self._run.call(name, methods, arguments, first)

    def _set_up_fixture(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        run, request = self._run, arguments["request"]
        if request.scope == "function":
            return run.call(name, methods, arguments, first)
        self._ahead.close()
        if request.fixturename in _TEMPORARY_PATHS:
            run.view.make_base_temp()
        threads, fixture = threading.enumerate(), arguments["fixturedef"]
        earlier = len(fixtures.finalizers(fixture))
        try:
            with run.files.opening(), run.view.temporary_files():
                value = run.call(name, methods, arguments, first)
            run.readers.add_fixture(fixture, request, fixtures.finalizers(fixture)[earlier:])
            return value
        finally:
            run.fixture_threads += [thread for thread in threading.enumerate() if thread not in threads]

    def _after_fixture(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._run.readers.remove_fixture(arguments["fixturedef"])
        self._ahead.close()
        return self._run.call(name, methods, arguments, first)

    def _setup(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        run, item = self._run, arguments["item"]
        self._end_attempt()
        settings = settings_for(item)
        if (waiting := self._waiting) and not scopes.can_join(waiting.first_item or item, item):
            self._end_module()
        if settings is None:
            self._ahead.close()
            return run.call(name, methods, arguments, first)
        flush_terminal()
        spare = self._ahead.take(item)
        child, self._waiting = self._waiting or spare, None
        self._attempt = attempt = Attempt(run, item, settings, self._nextitem, child)
        set_up = functools.partial(self._set_up, attempt, settings, (name, methods, arguments, first))
        self._put_off = set_up if spare and self._ahead.needs_nothing_outside(item, self._nextitem) else None
        error = None if self._put_off else set_up()
        if child:
            try:
                attempt.join(child)
            except JailError as refusal:
                attempt.refuse(refusal)
            self._ahead.work_ahead(self._nextitem)
        elif attempt.receiver:
            self._ahead.follow(item)
        if error is not None and not attempt.receiver:
            raise error
        attempt.replay("setup")
        return []

    def _set_up(
        self, attempt: Attempt, settings: Settings, hook: tuple[str, Methods, Any, bool]
    ) -> BaseException | None:
        """Run the setup hook as far as the fork. Returns what it raised."""
        run, item, child = self._run, attempt.item, attempt.child
        name, methods, arguments, first = hook
        # A jail that is already there runs the whole hook.
        methods = self._around_the_fork(run.hook_roles.of(methods).outside if child else methods)
        earlier_sections = len(reports.sections(item))
        undo = fixtures.before_fixtures(item, self._enter, scopes.outside_scopes(settings))
        started, error = clock(), None
        try:
            with self._unmute:
                run.call(name, methods, arguments, first)
        except BaseException as raised:
            error = raised
        if attempt.inside:
            attempt.inside.serve(BegunSetup(started, error), self._nextitem, attempt.stays)
        undo()
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            raise error
        if child or attempt.receiver:
            del reports.sections(item)[earlier_sections:]
        return error

    def _around_the_fork(self, methods: Methods) -> Methods:
        """Add a wrapper inside all others, and one outside the capture."""
        key = tuple(methods)
        if key not in self._setups:
            changed = list(methods)
            plain = sum(not (method.wrapper or method.hookwrapper) for method in methods)
            if any(it.wrapper or it.hookwrapper for it in self._run.hook_roles.of(methods).echoes):
                places = [at for at, it in enumerate(methods) if it.plugin_name == "capturemanager"]
                muting = hooks.implementation(self._mute_the_rest, wrapper=True)
                changed.insert(places[0] + 1 if places else plain, muting)
            changed.insert(plain, hooks.implementation(self._stop_at_the_fork, wrapper=True))
            self._setups[key] = changed
        return self._setups[key]

    def _enter(self) -> None:
        attempt = self._attempt
        assert attempt is not None
        if attempt.child is None:
            try:
                attempt.enter(self._ahead.why_direct)
            except JailError as error:
                attempt.refuse(error)
            if attempt.inside:
                return
        fixtures.disown_item(attempt.item)
        raise _Forked

    def _stop_at_the_fork(self) -> Generator[None, object, object]:
        try:
            result = yield
            if self._attempt and not self._attempt.inside:
                self._enter()
        except _Forked:
            return []
        return result

    def _mute_the_rest(self) -> Generator[None, object, object]:
        """The wrappers that began before the fork end on both sides of it, and need be heard only once."""
        try:
            return (yield)
        finally:
            if self._attempt and self._attempt.receiver:
                self._unmute.enter_context(self._run.hook_roles.muted())

    def _call(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        item = arguments["item"]
        if settings_for(item) is None:
            return self._run.call(name, methods, arguments, first)
        attempt = self._attempt_at(item)
        if attempt is None or attempt.receiver is None or attempt.called:
            _refuse_to_run()
        attempt.called = True
        self._run.hook_roles.of(methods)
        attempt.replay("call")
        return []

    def _teardown(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        attempt = self._attempt_at(arguments["item"])
        put_off, self._put_off = self._put_off, None
        if attempt and put_off:
            if attempt.receiver and arguments["nextitem"] is self._nextitem:
                attempt.wait_for("teardown")
                attempt.end_output()
                attempt.replay("teardown")
                return []
            put_off()  # the run is stopping, and pytest's teardown hooks expect its setup hooks to have run
        if attempt is None or attempt.receiver is None:
            return self._run.call(name, methods, arguments, first)
        attempt.wait_for("teardown")
        attempt.end_output()
        if attempt.child and attempt.stays and arguments["nextitem"] is None:
            attempt.stays = False
            attempt.child.wind_up(interrupt=False)
        if live_log := self._run.log_handlers.get("live"):
            capture.continue_live_log_phase(live_log, "teardown")
        self._run.call(name, self._run.hook_roles.of(methods).outside, arguments, first)
        attempt.replay("teardown")
        return []

    def _make_report(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        reports.drop_own_frames(arguments["call"])
        if attempt := self._attempt_at(arguments["item"]):
            return attempt.make_report(name, methods, arguments)
        return self._run.call(name, methods, arguments, first)

    def _interact(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        attempt = self._attempt_at(arguments["node"])
        if attempt and attempt.stands_in(arguments["call"]):
            methods = [it for it in self._run.hook_roles.of(methods).outside if it.plugin_name != "pdbinvoke"]
        return self._run.call(name, methods, arguments, first)


def _refuse_to_run() -> NoReturn:
    raise JailError("a plugin tried to run this jailed test outside its jail, past pytest's hooks")
