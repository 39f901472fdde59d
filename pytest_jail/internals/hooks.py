"""Calling hooks past pluggy's own dispatch, and running a test's phases one by one."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pluggy
import pytest

from pytest_jail.internals import private

Methods = Sequence[pluggy.HookImpl]
HookCall = Callable[[str, Methods, Any, bool], Any]
#: flaky replaces it during each test with one that knows only that test, and a shared jail is forked then.
_call_and_report: Any = getattr(private("runner"), "call_and_report", None)


def hook_caller(config: pytest.Config) -> HookCall:
    """What calls a list of a hook's implementations."""
    return config.pluginmanager._inner_hookexec


def intercept_hooks(config: pytest.Config, route: HookCall) -> None:
    """Send every hook call to ``route``, outside all plugins' wrappers."""
    manager: Any = config.pluginmanager
    manager._inner_hookexec = route


def all_implementations(config: pytest.Config) -> Iterator[tuple[str, pluggy.HookImpl]]:
    """Each implementation of any hook, with the hook's name."""
    for name, hook in vars(config.pluginmanager.hook).items():
        if isinstance(hook, pluggy.HookCaller):
            yield from ((name, method) for method in hook.get_hookimpls())


def call_alone(config: pytest.Config, name: str, methods: Methods, arguments: dict[str, object]) -> None:
    """Call only these implementations of a hook."""
    hook_caller(config)(name, methods, arguments, False)


def implementation(function: Callable[..., object], *, wrapper: bool = False) -> pluggy.HookImpl:
    options: Any = dict.fromkeys(("hookwrapper", "optionalhook", "tryfirst", "trylast", "specname"))
    return pluggy.HookImpl(None, "jail", function, options | {"wrapper": wrapper})


def with_function(method: pluggy.HookImpl, function: Callable[..., object]) -> pluggy.HookImpl:
    changed: Any = copy.copy(method)
    changed.function = function
    return changed  # type: ignore[no-any-return]


def disable(method: Any) -> None:
    method.function, method.wrapper, method.hookwrapper = lambda *_: None, False, False


def run_phase(item: pytest.Item, when: str, **arguments: object) -> pytest.TestReport:
    """Call a phase's hook, make its report and offer its exception to debuggers. Log nothing."""
    return _call_and_report(item, when, False, **arguments)  # type: ignore[no-any-return]


def announce_call(item: pytest.Item) -> None:
    """Set PYTEST_CURRENT_TEST."""
    private("runner")._update_current_test_var(item, "call")


def take_identity(item: Any, other: Any) -> None:
    """Make an item whose hooks are under way into another, keeping what those hooks have stored on it."""
    kept = {name: getattr(item, name) for name in ("stash", "_store", "_report_sections", "_request")}
    slots = {name for kind in type(other).__mro__ for name in vars(kind).get("__slots__", ())}
    entry = item.session._setupstate.stack.pop(item)
    item.__dict__ = dict(vars(other))
    for name in slots - {"__dict__"}:
        setattr(item, name, getattr(other, name))
    for name, value in kept.items():
        setattr(item, name, value)
    item.session._setupstate.stack[item] = entry
