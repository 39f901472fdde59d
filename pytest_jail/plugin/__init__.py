"""The pytest plugin's entry point. PYTEST_DONT_REWRITE

Every run of pytest loads this, so it imports little and registers the real plugins only once a
test may be jailed.
"""

import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest rewrites a plugin's whole package, and compiles it anew in each run that cannot cache the result.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("pytest_jail")
    from pytest_jail.plugin import hookspecs

    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    from pytest_jail.plugin import options

    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    from pytest_jail.plugin import options

    _register_untrusted(early_config)
    yield
    options.refuse_unknown_flags(parser, args)


def pytest_configure(config: pytest.Config) -> None:
    from pytest_jail.plugin import options

    for line in options.MARKERS:
        config.addinivalue_line("markers", line)
    options.run_settings(config)
    _register_untrusted(config)
    if options.jails_every_test(config):
        _register_jailed_tests(config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> Generator[None, None, None]:
    config = session.config
    if config.pluginmanager.has_plugin("jail-tests") or any(map(_is_marked, session.items)):
        from pytest_jail.plugin import selection

        selection.check(session.items)
        if not config.option.jail_untrusted:
            _register_jailed_tests(config)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if _is_marked(item):
        from pytest_jail.plugin import selection

        if not selection.was_selected(item) and item.get_closest_marker("nojail") is None:
            raise pytest.UsageError(
                "the jail marker was added after collection, too late to jail the test; "
                "add it with a decorator, pytestmark or pytest_collection_modifyitems"
            )


@pytest.fixture
def jail(request: pytest.FixtureRequest) -> Iterator[object]:
    """A ``pytest_jail.Jail`` to run commands in, with the run's default settings."""
    from pytest_jail.plugin.fixture import jail_for

    yield from jail_for(request)


def _is_marked(item: pytest.Item) -> bool:
    node: Any = item
    while node is not None:
        for mark in node.own_markers:
            if mark.name == "jail":
                return True
        node = node.parent
    return False


def _register_untrusted(config: pytest.Config) -> None:
    from pytest_jail.plugin import options

    if options.flag_value(config, "untrusted") and not config.pluginmanager.has_plugin("jail-untrusted"):
        if sys.platform != "linux":
            from pytest_jail.plugin.unsupported import refusal

            raise pytest.UsageError(refusal())
        from pytest_jail.plugin.untrusted import UntrustedModules

        config.pluginmanager.register(UntrustedModules(config), "jail-untrusted")


def _register_jailed_tests(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin("jail-tests"):
        return
    if sys.platform == "linux":
        from pytest_jail.plugin.protocol import JailedTests

        config.pluginmanager.register(JailedTests(config), "jail-tests")
    else:
        from pytest_jail.plugin.unsupported import Unsupported

        config.pluginmanager.register(Unsupported(), "jail-tests")
