"""Which fixtures an item needs, and setting them up or tearing them down on one side of a jail."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import private


class Fixture(NamedTuple):
    name: str
    definition: pytest.FixtureDef[Any]
    #: How many fixtures of the same name override it.
    depth: int


def request_of(item: pytest.Item) -> Any:
    """The item's fixture request, or None for an item that takes no fixtures."""
    if getattr(item, "_request", None) is False:
        item._initrequest()  # type: ignore[attr-defined]
    return getattr(item, "_request", None)


def end_request(item: Any) -> None:
    if hasattr(item, "_request"):
        item._request, item.funcargs = False, None


def before_fixtures(item: Any, enter: Callable[[], None], scopes: frozenset[str]) -> Callable[[], None]:
    """Call ``enter`` once in the item's setup, before anything that is not a fixture of those scopes.

    Returns a function that undoes this.
    """
    request = request_of(item)
    owner, names = (item, ["setup"]) if request is None else (request, ["_fillfixtures", "getfixturevalue"])
    originals = {name: getattr(owner, name) for name in names}

    def undo() -> None:
        for name in names:
            vars(owner).pop(name, None)

    def shadow(name: str, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if name != "getfixturevalue" or _scope_of(item, *arguments, **keywords) not in scopes:
            undo()
            enter()
        return originals[name](*arguments, **keywords)

    for name in names:
        setattr(owner, name, functools.partial(shadow, name))
    return undo


def _scope_of(item: Any, argname: str, depth: int = 0) -> str:
    """The scope that a fixture has for this item, which a parametrization can change."""
    definitions = _definitions(item, argname)
    if len(definitions) <= depth:
        return "function"
    callspec = getattr(item, "callspec", None)
    if callspec is not None and argname in callspec.params:
        scope: str = callspec._arg2scope[argname].value
    else:
        scope = definitions[-1 - depth].scope
    return "function" if scope == "class" and item.getparent(pytest.Class) is None else scope


def _definitions(item: Any, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    known = item._fixtureinfo.name2fixturedefs.get(name)
    return known or item.session._fixturemanager.getfixturedefs(name, item) or ()


def wide_fixtures(item: Any, scopes: frozenset[str]) -> Iterator[Fixture]:
    """The fixtures of those scopes that the item needs, also through a narrower one that overrides them."""
    if not hasattr(item, "_fixtureinfo"):
        return
    for name in item.fixturenames:
        if name != "request":
            for depth, definition in enumerate(reversed(_definitions(item, name))):
                if _scope_of(item, name, depth) in scopes:
                    yield Fixture(name, definition, depth)
                    break
                if name not in definition.argnames:
                    break


def set_up(item: Any, fixture: Fixture) -> None:
    __tracebackhide__ = True
    request = request_of(item)
    if not fixture.depth:
        item.funcargs[fixture.name] = request.getfixturevalue(fixture.name)
        return
    # pytest reaches an overridden fixture only through the one that overrides it, so hide those.
    definitions = request._arg2fixturedefs
    request._arg2fixturedefs = {
        **definitions,
        fixture.name: _definitions(item, fixture.name)[: -fixture.depth],
    }
    try:
        request.getfixturevalue(fixture.name)
    finally:
        request._arg2fixturedefs = definitions
        request._fixture_defs.pop(fixture.name, None)


def set_up_early(item: pytest.Item, fixture: Fixture) -> None:
    """Set up a session fixture for an item whose turn has not come."""
    stack = item.session._setupstate.stack
    stack[item] = ([], None)
    try:
        set_up(item, fixture)
    finally:
        del stack[item]


def parameter(item: Any, fixture: Fixture) -> object:
    return getattr(getattr(item, "callspec", None), "params", {}).get(fixture.name)


def is_ready(item: pytest.Item, fixture: Fixture) -> bool:
    """Whether the fixture is set up, or has failed, with the parameter that this item wants."""
    cached, wanted = fixture.definition.cached_result, parameter(item, fixture)
    try:
        return cached is not None and (cached[1] is wanted or bool(cached[1] == wanted))
    except ValueError, RuntimeError:
        return False


def ready_arguments(item: Any) -> dict[str, object] | None:
    """The values of all the item's fixtures, or None if getting one would run any code."""
    values = {}
    for name in item.fixturenames:
        if name == "request" or not (definitions := _definitions(item, name)):
            return None
        fixture = Fixture(name, definitions[-1], 0)
        if _scope_of(item, name) != "function":
            cached: Any = fixture.definition.cached_result
            if not is_ready(item, fixture) or cached[2] is not None:
                return None
            values[name] = cached[0]
        elif fixture.definition.func is private("python").get_direct_param_fixture_func:
            values[name] = parameter(item, fixture)
        else:
            return None
    return values


def skip_reason(item: pytest.Item) -> str | None:
    skip = private("skipping").evaluate_skip_marks(item)
    return skip and str(skip.reason)


def disown_finalizers(item: pytest.Item) -> list[object]:
    """In a jail: leave what was set up outside to be torn down outside.

    The caller must keep the result, since a generator that is dropped runs its ``finally``.
    """
    disowned: list[object] = []
    for node, (finalizers, _) in item.session._setupstate.stack.items():
        first = 1 if node is item else 0
        for finalizer in finalizers[first:]:
            disowned.append(finalizer)
            definition = getattr(getattr(finalizer, "func", None), "__self__", None)
            if isinstance(definition, pytest.FixtureDef):
                disowned += definition._finalizers
                definition._finalizers.clear()
        del finalizers[first:]
    return disowned


def finalizers(fixture: pytest.FixtureDef[Any]) -> list[Any]:
    return list(fixture._finalizers)


def finalizer_code(finalizer: Any) -> object:
    """What a finalizer will run: for a fixture that yields, the rest of its generator."""
    is_yield = getattr(finalizer, "func", None) is private("fixtures")._teardown_yield_fixture
    return finalizer.args[1] if is_yield else finalizer


def disown_item(item: pytest.Item) -> None:
    """Outside: the item's own ``setup`` ran in the jail, and so must its ``teardown``."""
    if item in item.session._setupstate.stack:
        del item.session._setupstate.stack[item][0][:1]


def tear_down_towards(
    session: pytest.Session,
    following: pytest.Item | None,
    around: Callable[[], AbstractContextManager[object]],
) -> None:
    """Make the teardown hook keep only what ``following`` needs, whichever item it is told is next."""
    state: Any = session._setupstate

    def teardown_exact(nextitem: object) -> None:
        with around():
            type(state).teardown_exact(state, following)

    state.teardown_exact = teardown_exact


def is_set_up(node: Any) -> bool:
    return node in node.session._setupstate.stack


def leave_for(item: pytest.Item) -> None:
    """Tear down the collectors that are set up, but are not the item's."""
    state = item.session._setupstate
    type(state).teardown_exact(state, item)


def tear_down_all(session: pytest.Session) -> None:
    state = session._setupstate
    type(state).teardown_exact(state, None)


def base_temp(config: Any, create: bool = False) -> str | None:
    """The parent of every ``tmp_path``, if it exists. A jail that made ``--basetemp`` would not find it."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is None or not (factory._basetemp or create or config.option.basetemp):
        return None
    return str(factory.getbasetemp())
