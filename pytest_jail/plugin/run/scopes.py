"""Which fixtures stay outside a jail, and which tests can share a module's jail."""

import contextlib
import itertools

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.plugin.config.selection import settings_for
from pytest_jail.settings import Settings

__tracebackhide__ = True

_OUTSIDE_A_MODULE = frozenset(("session", "package"))
_OUTSIDE_A_TEST = _OUTSIDE_A_MODULE | {"module", "class"}


def outside_scopes(settings: Settings) -> frozenset[str]:
    return _OUTSIDE_A_MODULE if settings.scope == "module" else _OUTSIDE_A_TEST


def _shares_module(first: pytest.Item, item: pytest.Item) -> bool:
    settings = settings_for(item)
    return settings is not None and settings.scope == "module" and item.path == first.path


def later_in_module(item: pytest.Item, position: int | None) -> list[pytest.Item]:
    """The tests that may follow this one in its module's jail."""
    following = itertools.islice(item.session.items, position + 1, None) if position is not None else ()
    return list(itertools.takewhile(lambda other: _shares_module(item, other), following))


def set_up_ahead(items: list[pytest.Item]) -> None:
    """Set up the session fixtures that later tests need: the module's jail cannot get them afterwards."""
    for item in items:
        with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
            if fixtures.skip_reason(item) is None:
                for fixture in fixtures.wide_fixtures(item, _OUTSIDE_A_MODULE):
                    if fixture.definition.cached_result is None:
                        # A failure is cached, and raised again for the test that it belongs to.
                        fixtures.set_up_early(item, fixture)
        fixtures.end_request(item)


def can_join(first: pytest.Item, item: pytest.Item | None) -> bool:
    """Whether the jail that runs ``first`` holds all that ``item`` needs from outside."""
    if item is None or not _shares_module(first, item):
        return False
    if all(fixtures.is_ready(item, it) for it in fixtures.wide_fixtures(item, _OUTSIDE_A_MODULE)):
        return True
    with contextlib.suppress(Exception, pytest.fail.Exception):
        return fixtures.skip_reason(item) is not None
    return False
