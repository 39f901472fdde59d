"""pytest's start: reading a command line, and which plugin gave which option."""

import contextlib
import io
import warnings
from collections.abc import Collection
from typing import Any

import pytest

from pytest_jail.internals import ini_table, private


def prepare_config(args: list[str], plugin: object) -> pytest.Config:
    """Do what ``pytest.main`` does before it runs a session. Raises UsageError."""
    module = private("config")
    try:
        config: pytest.Config = module._prepareconfig(args, [plugin])
    except module.ConftestImportFailure as error:
        module.print_conftest_import_error(error, text := io.StringIO())
        raise pytest.UsageError(text.getvalue().rstrip()) from None
    return config


def plugins_with_any_of(config: pytest.Config, names: Collection[str]) -> list[object]:
    """The installed plugins that define one of these flags or ini keys."""
    installed, found = [it for it, _ in config.pluginmanager.list_plugin_distinfo()], []
    for method in config.hook.pytest_addoption.get_hookimpls():
        if method.plugin not in installed:
            continue
        parser: Any = pytest.Parser(_ispytest=True)
        given = {"parser": parser, "pluginmanager": config.pluginmanager}
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            method.function(*(given[it] for it in method.argnames))
        if any(it in names for it in (*parser.optparser._option_string_actions, *parser._inidict)):
            found.append(method.plugin)
    return found


def accept_unknown_keys(config: pytest.Config, parser: Any) -> None:
    for key in ini_table(config):
        if key not in parser._inidict and key not in parser._ini_aliases and not key.startswith("jail"):
            parser.addini(key, "read in the jail")
