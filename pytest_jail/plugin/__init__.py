"""The pytest plugin's entry point. PYTEST_DONT_REWRITE

Every run of pytest loads this, so it imports little, and activation.py registers the real plugins
only once a test may be jailed.
"""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    from pytest_jail import internals

    internals.stop_rewriting(pluginmanager, "pytest_jail", __name__)
    from pytest_jail.plugin import hookspecs

    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    from pytest_jail.plugin.config import options

    options.add_options(parser)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    from pytest_jail.plugin import activation
    from pytest_jail.plugin.config import options

    activation.before_conftests(early_config, parser, args)
    with activation.noting_opened_files(early_config), activation.importing_conftests(early_config):
        yield
    options.refuse_unknown_flags(parser, args)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    from pytest_jail.plugin import activation

    activation.before_main(config)
    return (yield)


@pytest.hookimpl(specname="pytest_cmdline_main", tryfirst=True)
def pytest_supervise_worker(config: pytest.Config) -> int | None:
    """Under ``--jail-scope=worker``, a worker's process runs no session: it supervises the fork that does."""
    from pytest_jail.plugin import activation

    return activation.supervise(config)


def pytest_report_header(config: pytest.Config) -> str | None:
    return "jail: off; every test runs outside" if config.option.jail_off else None


def pytest_configure(config: pytest.Config) -> None:
    from pytest_jail.plugin import activation

    activation.configure(config)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    from pytest_jail.plugin import activation

    with activation.noting_opened_files(session.config, "an import"):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    from pytest_jail.plugin.config.uncollected import is_uncollected

    return is_uncollected(config, collection_path) or None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> Generator[None]:
    from pytest_jail.plugin import activation

    activation.after_collection(session, any(map(_is_marked, session.items)))
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if _is_marked(item):
        from pytest_jail.plugin.config import selection

        selection.refuse_late_marker(item)


@pytest.fixture
def jail(request: pytest.FixtureRequest) -> Iterator[object]:
    """A ``pytest_jail.Jail`` to run commands in, with the run's default settings."""
    from pytest_jail.plugin.fixture import jail_for

    yield from jail_for(request)


def _is_marked(item: pytest.Item) -> bool:
    node: Any = None if item.config.option.jail_off else item
    while node is not None:
        for mark in node.own_markers:
            if mark.name == "jail":
                return True
        node = node.parent
    return False
