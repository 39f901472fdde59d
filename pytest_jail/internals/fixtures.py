"""Which fixtures an item needs, and setting them up or tearing them down on one side of a jail."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import private

_FORGOTTEN: list[object] = []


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


def before_fixtures(
    item: Any, enter: Callable[[], None], need: Callable[[Any, str], object], scopes: Collection[str]
) -> Callable[[], None]:
    """Call ``enter`` once in the item's setup, before any fixture. Returns a function that undoes this.

    If a plugin asks first for a fixture of those scopes, ``need`` is given the item and its name.
    """
    request = request_of(item)
    owner, names = (item, ["setup"]) if request is None else (request, ["_fillfixtures", "getfixturevalue"])
    originals = {name: getattr(owner, name) for name in names}

    def undo() -> None:
        for name in names:
            vars(owner).pop(name, None)

    def shadow(name: str, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if name == "getfixturevalue" and _scope_by_name(item, *arguments, **keywords) in scopes:
            need(item, *arguments, *keywords.values())
        undo()
        enter()
        return originals[name](*arguments, **keywords)

    for name in names:
        setattr(owner, name, functools.partial(shadow, name))
    return undo


def _scope_by_name(item: Any, argname: str, depth: int = 0) -> str:
    """The scope that a fixture has for this item, which a parametrization can change."""
    known = definitions(item, argname)
    if len(known) <= depth:
        return "function"
    callspec = getattr(item, "callspec", None)
    if callspec is not None and argname in callspec.params:
        scope: str = callspec._arg2scope[argname].value
    else:
        scope = known[-1 - depth].scope
    return "function" if scope == "class" and item.getparent(pytest.Class) is None else scope


def definitions(item: Any, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    known = item._fixtureinfo.name2fixturedefs.get(name)
    return known or item.session._fixturemanager.getfixturedefs(name, item) or ()


def find(item: Any, name: str, depth: int = 0) -> Fixture | None:
    known = definitions(item, name) if hasattr(item, "_fixtureinfo") else ()
    return Fixture(name, known[-1 - depth], depth) if depth < len(known) else None


def depth_of(item: Any, definition: Any) -> int:
    known = list(reversed(definitions(item, definition.argname)))
    return known.index(definition) if definition in known else -1


def scope_of(item: Any, fixture: Fixture) -> str:
    return _scope_by_name(item, fixture.name, fixture.depth)


def node_of(item: Any, fixture: Fixture) -> object:
    """The collector whose end is the fixture's."""
    if (scope := scope_of(item, fixture)) == "package":
        return private("fixtures").get_scope_package(item, fixture.definition) or item.session
    return (
        item.getparent({"class": pytest.Class, "module": pytest.Module}.get(scope, pytest.Session))
        or item.parent
    )


def is_wide(request: Any) -> bool:
    """A class fixture is not, for a test that is in no class."""
    return request.scope != "function" and request.node is not request._pyfuncitem


def is_autouse(fixture: Fixture) -> bool:
    return fixture.definition._autouse


def is_pytests_own(definition: Any, asker: Any) -> bool:
    """Whether setting it up runs none of the project's code. ``asker`` is the item or the request."""
    if not str(getattr(definition.func, "__module__", "")).startswith("_pytest."):
        return False
    if definition.argname.startswith("_unittest_setUpClass"):
        default = sys.modules["unittest"].TestCase.setUpClass.__func__
        return getattr(getattr(asker.cls, "setUpClass", None), "__func__", None) is default
    return not definition.argname.startswith("_xunit")


def wide_fixtures(item: Any, scopes: Collection[str]) -> Iterator[Fixture]:
    """The fixtures of those scopes that the item needs, also through a narrower one that overrides them."""
    if not hasattr(item, "_fixtureinfo"):
        return
    for name in item.fixturenames:
        if name != "request":
            for depth, definition in enumerate(reversed(definitions(item, name))):
                if _scope_by_name(item, name, depth) in scopes:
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
    visible = request._arg2fixturedefs
    request._arg2fixturedefs = {
        **visible,
        fixture.name: definitions(item, fixture.name)[: -fixture.depth],
    }
    try:
        request.getfixturevalue(fixture.name)
    finally:
        request._arg2fixturedefs = visible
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
    except (ValueError, RuntimeError):
        return False


def ready_arguments(item: Any) -> dict[str, object] | None:
    """The values of all the item's fixtures, or None if getting one would run any code."""
    values = {}
    for name in item.fixturenames:
        if name == "request" or not (known := definitions(item, name)):
            return None
        fixture = Fixture(name, known[-1], 0)
        if _scope_by_name(item, name) != "function":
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
            definition = _owner_of(finalizer)
            if isinstance(definition, pytest.FixtureDef):
                disowned += definition._finalizers
                definition._finalizers.clear()
        del finalizers[first:]
    return disowned


def inherited_fixtures(item: pytest.Item) -> list[tuple[Any, pytest.FixtureDef[Any]]]:
    """Each fixture that is set up, with the node whose end is the fixture's."""
    stack = item.session._setupstate.stack
    owners = ((node, _owner_of(it)) for node, (finalizers, _) in stack.items() for it in finalizers)
    return [(node, it) for node, it in owners if isinstance(it, pytest.FixtureDef)]


def _owner_of(finalizer: object) -> object:
    return getattr(getattr(finalizer, "func", None), "__self__", None)


def forget(definition: Any, kept: list[object]) -> None:
    """In a jail: let a fixture be set up anew. Its value is ``kept``, so that nothing finalizes it."""
    kept += (definition.cached_result, *definition._finalizers)
    definition.cached_result = None
    definition._finalizers.clear()


def forget_with_their_nodes(inherited: Sequence[tuple[Any, pytest.FixtureDef[Any]]]) -> None:
    """In a jail that outlasts those nodes. Call it after ``disown_finalizers``."""
    for node, definition in inherited:
        node.addfinalizer(functools.partial(forget, definition, _FORGOTTEN))


def undo(definition: Any, request: Any) -> None:
    """Tear a fixture down, even if its set-up was cut short."""
    if definition.cached_result is None and definition._finalizers:
        definition.cached_result = (None, None, None)
    definition.finish(request)


def forget_finished(item: Any) -> None:
    """Make the item's request ask again for the fixtures that have been torn down under it."""
    if request := getattr(item, "_request", None):
        for name in [name for name, it in request._fixture_defs.items() if it.cached_result is None]:
            del request._fixture_defs[name]
            item.funcargs.pop(name, None)


def abandon_item(item: pytest.Item) -> None:
    """As if its setup had not begun."""
    item.session._setupstate.stack.pop(item, None)
    end_request(item)


def describe_failure(item: pytest.Item, error: BaseException) -> str:
    """A teardown's exception, as its report would show it."""
    info = pytest.ExceptionInfo.from_exception(error)
    shown = item._repr_failure_py(info, style=item.config.getoption("tbstyle", "auto"))
    return f"{info.exconly(tryshort=True)}\n\n{shown}"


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
    following: Any,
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


def leave_for(session: pytest.Session, following: pytest.Item | None) -> None:
    """Tear down the collectors that are set up, but are not those of ``following``."""
    state = session._setupstate
    type(state).teardown_exact(state, following)


def base_temp(config: Any, create: bool = False) -> str | None:
    """The parent of every ``tmp_path``, if it exists. A jail that made ``--basetemp`` would not find it."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is None or not (factory._basetemp or create or config.option.basetemp):
        return None
    return str(factory.getbasetemp())


def move_base_temp(config: Any, folder: str) -> None:
    """Let each later ``tmp_path`` lie there."""
    config.option.basetemp = folder
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp, factory._basetemp = Path(folder), None
