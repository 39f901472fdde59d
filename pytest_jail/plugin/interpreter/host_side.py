"""The host's pytest in a run whose tests are for another interpreter.

It imports no conftest file, so it cannot know the options that those add, nor those of plugins that only the
other interpreter has. The pytest in the jail gets the whole command line, and judges them.
"""

import functools
import os
from importlib.metadata import packages_distributions

import pytest

from pytest_jail.internals import ini_table
from pytest_jail.internals import options as parsing

_FLAGS = pytest.StashKey[list[str]]()
#: It reads the file list of every installed distribution, and each failed import asks.
distributions_by_module = functools.cache(packages_distributions)


def stand_back(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Call this before the first conftest file would be imported."""
    config.known_args_namespace.noconftest = True
    config.stash[_FLAGS] = [
        it.partition("=")[0] if it[1:2] == "-" else it[:2] for it in args if it[:1] == "-"
    ]
    for unknown in parser.parse_known_and_unknown_args(args)[1]:
        if not unknown.startswith("--jail"):
            args.remove(unknown)
    parsing.accept_unknown_keys(config, parser)


def plugins(config: pytest.Config) -> tuple[set[str], dict[str, str]]:
    """The distributions of the plugins that the run asks for, and the others with their names for ``-p``."""
    manager = config.pluginmanager
    installed = {id(plugin): str(it.project_name) for plugin, it in manager.list_plugin_distinfo()}
    used = parsing.plugins_with_any_of(config, {*config.stash[_FLAGS], *ini_table(config)})
    wanted = {installed[id(it)] for it in used} | set(config.getini("required_plugins"))
    for name in (*config.option.plugins, *os.environ.get("PYTEST_PLUGINS", "").split(",")):
        if id(plugin := manager.get_plugin(name.strip())) in installed:
            wanted.add(installed[id(plugin)])
        elif plugin:
            wanted.update(distributions_by_module().get(name.strip().partition(".")[0], ()))
    others = {
        it.project_name: str(manager.get_name(plugin)) for plugin, it in manager.list_plugin_distinfo()[::-1]
    }
    return wanted - {"pytest-jail"}, {name: it for name, it in others.items() if name not in wanted}
