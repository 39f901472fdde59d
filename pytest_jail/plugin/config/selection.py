"""Which tests are jailed, and with what settings: the closest marker, outer markers, flags, ini."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.plugin.config import options
from pytest_jail.plugin.config.resources import check_resources
from pytest_jail.settings import DEFINITIONS, Settings


class _Choice(NamedTuple):
    jailed: bool
    settings: Settings


_CHOICE = pytest.StashKey[_Choice]()
_FINAL = pytest.StashKey[_Choice]()
_PLANNED = pytest.StashKey[bool]()
#: Values that only spell out a default, and so need no different jail.
_DEFAULTS = {"network": "none", "seccomp": "default", "scope": "auto"}


def settings_for(item: pytest.Item) -> Settings | None:
    """The settings of the item's own or its module's jail, or None if it gets neither."""
    choice = _final(item)
    if not choice.jailed or choice.settings.scope == "worker" or item.config.option.jail_untrusted:
        return None
    return choice.settings


def requested_settings(item: pytest.Item) -> Settings:
    """All that was asked for this item, also for a worker's, fixture's or untrusted module's jail."""
    return _final(item).settings


def refuse_late_marker(item: pytest.Item) -> None:
    """For an item with a jail marker that is about to be called: fail it if no jail was planned."""
    __tracebackhide__ = True
    planned = _PLANNED in item.config.stash and _final(item).jailed
    if not planned and item.get_closest_marker("nojail") is None:
        pytest.fail(
            "the jail marker was added after collection, too late to jail the test; "
            "add it with a decorator, pytestmark or pytest_collection_modifyitems",
            pytrace=False,
        )


def check(items: Iterable[pytest.Item]) -> None:
    """Settle every item's settings, or raise UsageError."""
    shared: dict[os.PathLike[str], tuple[str, Settings]] = {}
    for item in items:
        try:
            item.config.stash[_PLANNED] = True
            choice = _final(item)
            if choice.jailed and choice.settings.scope != "worker":
                check_resources(item.config, choice.settings, item.nodeid)
        except pytest.UsageError:
            # A missing rootfs or mount is a usual reason for a skipif, so a skipped test may have one.
            if not _skip_for_good(item):
                raise
            item.stash[_FINAL] = _Choice(False, Settings())
            continue
        if item.config.option.jail_untrusted:
            continue
        if _run_choice(item.session).settings.scope == "worker":
            _check_shares(item, choice, "its worker", _run_choice(item.session).settings)
            continue
        if choice.jailed and choice.settings.python:
            flag = f"--jail-python={choice.settings.python}"
            raise pytest.UsageError(f"{item.nodeid}: the setting python is for a whole run: {flag}")
        if choice.jailed and choice.settings.scope == "worker":
            raise pytest.UsageError(f'{item.nodeid}: scope="worker" is for a whole run: --jail-scope=worker')
        module = item.getparent(pytest.File)  # type: ignore[type-abstract]
        if module and (outer := _choose(module)).jailed and outer.settings.scope == "module":
            # The hook may move a whole module to another jail, so markers are compared before it.
            _check_shares(item, _choose(item), "its module", outer.settings)
        if choice.jailed and choice.settings.scope == "module":
            first, settings = shared.setdefault(item.path, (item.nodeid, choice.settings))
            _check_shares(item, choice, first, settings)


def _check_shares(item: pytest.Item, choice: _Choice, owner: str, settings: Settings) -> None:
    if not choice.jailed:
        difference = "nojail"
    elif choice.settings is settings:
        return
    else:
        difference = ", ".join(
            f"{name}={mine!r}"
            for name, mine, theirs in zip(DEFINITIONS, choice.settings.fixed(), settings.fixed(), strict=True)
            if mine != theirs and not {mine, theirs} <= {None, _DEFAULTS.get(name)}
        )
    if difference:
        raise pytest.UsageError(
            f"{item.nodeid}: {difference} needs a different jail from the one that it shares with {owner} "
            f'under scope="{settings.scope}"; only resource limits can differ there. Give the whole '
            f'{"run" if settings.scope == "worker" else "module"} that setting, or use scope="test"'
        )


def _skip_for_good(item: pytest.Item) -> bool:
    try:
        reason = fixtures.skip_reason(item)
    except (Exception, pytest.fail.Exception):
        return False
    if reason is not None:
        item.add_marker(pytest.mark.skip(reason=reason))
    return reason is not None


def _final(item: pytest.Item) -> _Choice:
    choice = item.stash.get(_FINAL, None)
    if choice is None:
        choice = _choose(item)
        if choice.jailed and item.config.hook.pytest_jail_settings.get_hookimpls():
            settings = choice.settings
            for given in reversed(item.ihook.pytest_jail_settings(item=item, settings=settings)):
                origin = f"pytest_jail_settings for {item.nodeid}"
                if not hasattr(given, "items"):
                    raise pytest.UsageError(f"{origin}: expected a dict of settings or None, not {given!r}")
                settings = options.checked(given, item.config.rootpath, origin).over(settings)
            choice = _Choice(True, settings)
        item.stash[_FINAL] = choice
    return choice


def _run_choice(session: pytest.Session) -> _Choice:
    if _CHOICE not in session.config.stash:
        jailed, settings = options.jails_every_test(session.config), options.run_settings(session.config)
        if settings.scope == "worker" and not jailed:
            settings = settings._replace(scope=None)
        session.config.stash[_CHOICE] = _Choice(jailed, settings)
    return session.config.stash[_CHOICE]


def _choose(node: Any) -> _Choice:
    choice: _Choice | None = node.stash.get(_CHOICE, None)
    if choice is None:
        choice = _choose(node.parent) if node.parent else _run_choice(node.session)
        for mark in reversed(_closest_first(node)):
            origin = f"{node.nodeid or node.name}: pytest.mark.{mark.name}"
            if mark.name == "nojail":
                choice = _Choice(False, choice.settings)
            elif mark.args:
                raise pytest.UsageError(
                    f'{origin} takes only keywords, such as memory="256m", not {mark.args[0]!r}'
                )
            elif mark.kwargs:
                own = options.checked(mark.kwargs, node.config.rootpath, origin)
                choice = _Choice(True, own.over(choice.settings))
            else:
                choice = _Choice(True, choice.settings)
        node.stash[_CHOICE] = choice
    return choice


def _closest_first(node: Any) -> list[pytest.Mark]:
    """pytest lists a parameter's marks after its function's, and a base class's before its subclass's."""
    marks = [mark for mark in node.own_markers if mark.name in ("jail", "nojail")]
    if len(marks) > 1:
        nearer: list[object] = list(getattr(getattr(node, "callspec", None), "marks", ()))
        if isinstance(node, pytest.Class):
            for cls in node.obj.__mro__:
                declared = vars(cls).get("pytestmark", [])
                for mark in declared if isinstance(declared, list) else [declared]:
                    nearer.append(getattr(mark, "mark", mark))
        rank = {id(mark): position for position, mark in reversed(list(enumerate(nearer)))}
        marks.sort(key=lambda mark: rank.get(id(mark), len(nearer)))
    return marks
