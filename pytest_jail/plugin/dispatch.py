"""The plugin that jails tests.

It takes over hook calls above pluggy's dispatch. Whichever plugin drives the run, and however
plugins are ordered, a jailed test's hooks pass through here, and so never run it outside.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Generator
from types import MethodType
from typing import Any, NoReturn

import pytest

from pytest_jail import internals
from pytest_jail.errors import JailError
from pytest_jail.internals import capture, fixtures, hooks, reports
from pytest_jail.internals.hooks import Methods
from pytest_jail.plugin.attempt import Attempt
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.plugin.fast.forking_ahead import ForkingAhead, is_decided_outside
from pytest_jail.plugin.losses.readers import LAST_HOOKS
from pytest_jail.plugin.run.child import flush_terminal
from pytest_jail.plugin.run.jailed_test import BegunSetup, clock
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.sharing.needs import WIDE
from pytest_jail.plugin.sharing.origin import Arrived
from pytest_jail.plugin.sharing.placement import Placer
from pytest_jail.settings import Settings
lazy from pytest_jail.plugin.sharing.shared_inside import serve_shared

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
        self._placer = Placer(self._run)
        self._ahead = ForkingAhead(self._run, self._placer)
        #: Notes what is opened while unjailed tests run.
        self._unjailed: contextlib.ExitStack | None = None
        #: In a new shared jail, on its way out of the setup hook.
        self._arrived: Arrived | None = None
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
        self._placer.finder.close()
        self._ahead.close()
        for adapter in self._run.adapters:
            adapter.end_session(session)
        return (yield)

    def _end_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            attempt.close()

    def _attempt_at(self, item: object) -> Attempt | None:
        return self._attempt if self._attempt and self._attempt.item is item else None

    def _protocol(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._nextitem = self._placer.following = arguments["nextitem"]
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
        if not fixtures.is_wide(request):
            return run.call(name, methods, arguments, first)
        self._ahead.close()
        if request.fixturename in _TEMPORARY_PATHS:
            run.view.make_base_temp()
        call = functools.partial(run.call, name, methods, arguments, first)
        return self._placer.set_up_outside(arguments["fixturedef"], request, call)

    def _after_fixture(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        self._placer.outside.on_finished(arguments["fixturedef"])
        self._placer.finder.forget_last()
        self._ahead.close()
        return self._run.call(name, methods, arguments, first)

    def _setup(self, name: str, methods: Methods, arguments: Any, first: bool) -> Any:
        run, item = self._run, arguments["item"]
        self._end_attempt()
        settings = settings_for(item)
        if settings is None:
            self._ahead.close()
            if self._unjailed is None:
                self._unjailed = contextlib.ExitStack()
                self._unjailed.enter_context(run.files.opening("an unjailed test"))
            return run.call(name, methods, arguments, first)
        if self._unjailed:
            self._unjailed.close()
            self._unjailed = None
        while (attempt := self._begin(item, settings, (name, methods, arguments, first))).is_abandoned():
            self._end_attempt()
            self._ahead.close()
            self._placer.finder.forget_last()
            fixtures.abandon_item(item)
        attempt.replay("setup")
        return []

    def _begin(self, item: pytest.Item, settings: Settings, hook: tuple[str, Methods, Any, bool]) -> Attempt:
        """Get the test's setup going in a jail."""
        flush_terminal()
        spare = self._ahead.take(item)
        self._attempt = attempt = Attempt(self._run, item, settings, self._nextitem, spare, self._placer)
        set_up = functools.partial(self._set_up, attempt, settings, hook)
        self._put_off = set_up if spare and self._ahead.needs_nothing_outside(item, self._nextitem) else None
        # The hook has only echoes to run outside then, and that can go on while the jail works.
        is_later = (
            not spare and bool(self._placer.jails) and not is_decided_outside(item) and attempt.rejoin()
        )
        error = None if self._put_off or is_later else set_up()
        if attempt.receiver:
            self._ahead.follow(item)
        elif attempt.child:
            try:
                attempt.join(attempt.child)
            except JailError as refusal:
                attempt.refuse(refusal)
            self._ahead.work_ahead(self._nextitem)
        if is_later:
            error = set_up()
        if error is not None and not attempt.receiver:
            raise error
        return attempt

    def _set_up(
        self, attempt: Attempt, settings: Settings, hook: tuple[str, Methods, Any, bool]
    ) -> BaseException | None:
        """Run the setup hook as far as the fork. Returns what it raised."""
        run, item = self._run, attempt.item
        name, methods, arguments, first = hook
        # A jail that is already there runs the whole hook.
        is_there = attempt.child or (
            self._placer.jails and self._placer.finder.expects_to_join(item, settings)
        )
        attempt.hooks_have_begun = not is_there
        methods = self._around_the_fork(run.hook_roles.of(methods).outside if is_there else methods)
        earlier_sections = len(reports.sections(item))
        # Plugins may ask for wide fixtures before the item does, so those are the placer's to set up too.
        undo = fixtures.before_fixtures(item, self._enter, self._placer.needs.imply, WIDE)
        started, error = clock(), None
        try:
            with self._unmute:
                run.call(name, methods, arguments, first)
        except BaseException as raised:
            error = raised
        if attempt.inside:
            attempt.inside.serve(BegunSetup(started, error), self._nextitem, attempt.stays)
        undo()
        if self._arrived:
            serve_shared(run, self._arrived, item)
        if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
            raise error
        if attempt.child:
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
            except Arrived as arrived:
                self._arrived = arrived
                raise _Forked from None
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
            if (self._attempt and self._attempt.child and not self._attempt.inside) or self._arrived:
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
        jails, attempt = self._placer.jails, self._attempt_at(arguments["item"])
        if not jails:
            return self._tear_down(attempt, (name, methods, arguments, first))
        if attempt and attempt.receiver:
            attempt.wait_for("teardown")
        jails.before_teardown(arguments["nextitem"])
        try:
            return self._tear_down(attempt, (name, methods, arguments, first))
        finally:
            if failures := jails.report_on(arguments["item"]):
                pytest.fail("\n\n".join(failures), pytrace=False)

    def _tear_down(self, attempt: Attempt | None, hook: tuple[str, Methods, Any, bool]) -> Any:
        name, methods, arguments, first = hook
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
