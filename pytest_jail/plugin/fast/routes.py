"""Which fast routes a run may take. Each is off unless every hook present is known to be safe with it."""

import functools
import threading
from typing import NamedTuple

import pluggy
import pytest

from pytest_jail.internals import hooks
from pytest_jail.plugin.compat import coverage, known
from pytest_jail.plugin.compat.known import Route
from pytest_jail.plugin.run.state import Run


def _hooks(names: str) -> frozenset[str]:
    return frozenset(f"pytest_{name}" for name in names.split())


#: pytest calls these only before the first test or after the last.
_AROUND_THE_TESTS = _hooks(
    "addhooks addoption plugin_registered load_initial_conftests cmdline_parse cmdline_main configure "
    "sessionstart report_header collection collectstart ignore_collect collect_directory collect_file "
    "pycollect_makemodule pycollect_makeitem generate_tests make_parametrize_id make_collect_report "
    "itemcollected collectreport deselected collection_modifyitems collection_finish "
    "report_collectionfinish jail_settings keyboard_interrupt internalerror sessionfinish terminal_summary "
    "unconfigure configure_node testnodeready testnodedown xdist_auto_num_workers xdist_make_scheduler"
)
#: These run in the jail on every route, and only when the test itself leads to them.
_CALLED_BY_THE_TEST = _hooks("assertrepr_compare assertion_pass enter_pdb leave_pdb")
#: These run in the jail for each test, unless it is forked in the call hook.
_IN_THE_JAIL = _hooks("runtest_call pyfunc_call fixture_setup fixture_post_finalizer markeval_namespace")
#: These run outside for each test, on every route.
_OUTSIDE = _hooks(
    "runtestloop runtest_logstart runtest_logreport runtest_logfinish report_teststatus warning_recorded "
    "jail_started jail_finished"
)


class Choice(NamedTuple):
    route: Route
    #: What rules out the next faster route.
    reason: str = ""


def fastest(run: Run) -> Choice:
    """The fastest route that this run allows at present, for a test that suits it."""
    config = run.config
    if threading.active_count() > 1:
        return Choice(Route.DIRECT, "other threads are running")
    if run.files.descriptors():
        return Choice(Route.DIRECT, "an import or a wide fixture holds a file open")
    choices = [_allowed_by_hooks(config, frozenset(map(id, config.pluginmanager.get_plugins())))]
    for is_on, reason in (
        (run.timers.in_use, "each test has a watchdog"),
        (coverage.running(), "coverage is measured"),
        ("live" in run.log_handlers, "logs are shown live"),
    ):
        if is_on:
            choices.append(Choice(Route.AHEAD, reason))
    return min(choices, key=lambda it: it.route)


@functools.lru_cache(1)
def _allowed_by_hooks(config: pytest.Config, plugins: frozenset[int]) -> Choice:
    """``plugins`` tells the cache when to look again."""
    if options := [it for row in known.loaded(config) for it in known.given(config, row.direct_with)]:
        return Choice(Route.DIRECT, f"the run has {options[0]}")
    choices = (
        Choice(route, f"{known.plugin_name(config, method)} has {name}")
        for name, method in hooks.all_implementations(config)
        if (route := _allowed_by(name, method)) < Route.IN_CALL
    )
    return min(choices, default=Choice(Route.IN_CALL))


def _allowed_by(hook: str, method: pluggy.HookImpl) -> Route:
    if hook in _AROUND_THE_TESTS or hook in _CALLED_BY_THE_TEST:
        return Route.IN_CALL
    row = known.row_of(method.function)
    route = row.route if row else Route.DIRECT
    if hook in _IN_THE_JAIL or getattr(method.plugin, "pytest_jail_stateless", False) is True:
        route = max(route, Route.AHEAD)
    return Route.IN_CALL if hook in _OUTSIDE and route is Route.AHEAD else route
