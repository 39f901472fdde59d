"""What the subcommands' parsers share: one flag for each setting, and errors that suggest a spelling."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from pytest_jail.errors import SettingError
from pytest_jail.settings import DEFINITIONS, Settings, parse_settings
from pytest_jail.text import format_size
from pytest_jail.values import suggest

#: Defaults that differ from a jailed test's.
_OUTSIDE_PYTEST = {"memory": "half of what the caller may use", "pass_env": "none"}


class Parser(argparse.ArgumentParser):
    """A subcommand's parser. It takes no abbreviations, and bad usage is a SettingError."""

    def __init__(self, command: str, description: str, **keywords: Any) -> None:
        # With a width given, argparse does not import shutil and three compressors to find one.
        super().__init__(
            prog=f"pytest-jail {command}",
            description=description,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
                prog, max_help_position=32, width=100
            ),
            **keywords,
        )

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(argv)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            self.error(f"unknown option {flag}; {suggest(flag, self._option_string_actions)}")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message} (see `{self.prog} --help`)")


def add_settings(
    parser: argparse.ArgumentParser, defaults: Settings | None = None, *, without: Collection[str] = ()
) -> None:
    """Add ``--NAME`` for each setting. ``defaults`` only changes what the help says they are."""
    group = parser.add_argument_group("settings")
    for name, definition in DEFINITIONS.items():
        if definition.pytest_only or name in without:
            continue
        default = getattr(defaults, name, None)
        if default is None:
            default = _OUTSIDE_PYTEST.get(name, definition.default)
        elif definition.metavar == "SIZE":
            default = format_size(default)
        elif isinstance(default, float):
            default = f"{default:g}"
        repeatable = "; repeatable" if definition.many else ""
        group.add_argument(
            f"--{name.replace('_', '-')}",
            dest=name,
            metavar=definition.metavar,
            action="append" if definition.many else "store",
            help=f"{definition.help}{repeatable} (default: {default})".replace("%", "%%"),
        )


def settings_from(arguments: argparse.Namespace) -> Settings:
    """The settings that were given as flags. Relative paths start at the working directory."""
    given = vars(arguments)
    return parse_settings({name: given[name] for name in DEFINITIONS if given.get(name) is not None})
