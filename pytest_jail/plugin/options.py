"""Flags, ini keys and markers, and the settings that the first two give a whole run."""

import os
import re
from collections.abc import Mapping

import pytest

from pytest_jail.errors import SettingError
from pytest_jail.settings import DEFINITIONS, Settings, parse_settings
from pytest_jail.values import suggest

MARKERS = (
    f"jail({', '.join(DEFINITIONS)}): run the test in a jail. Every keyword is optional.",
    "nojail: exempt the test from --jail and from outer jail markers.",
    "grade(points=1, hidden=False): what the test is worth to `pytest-jail grade`.",
)
SETTINGS = pytest.StashKey[Settings]()
_FLAGS = {name: "--jail-" + name.replace("_", "-") for name in DEFINITIONS}
#: The flags that are not settings: their value's name, whether they repeat, and their help.
_OTHER_FLAGS = {
    "--jail-untrusted": ("NAME", True, "`import NAME` loads that module in a jail; the tests stay outside"),
    "--jail-submission": ("PATH", False, "where the untrusted modules are"),
    "--jail-report": ("FILE", False, "write every jailed test's verdict, usage and changes as JSON"),
    "--jail-usage": ("N", False, "show the N hungriest tests by memory and by CPU (0 for all)"),
    "--jail-keep": ("DIR", False, "save what each failed test wrote, tmp_path included"),
    "--jail-cgroup": ("PATH", False, "a delegated cgroup to create jails under"),
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("jail", "running tests in namespaces and cgroups (pytest-jail)")
    group.addoption(
        "--jail", dest="jail", action="store_true", help="jail every test; each setting's flag implies it"
    )
    for name, it in DEFINITIONS.items():
        text = f"{it.help} (default: {it.default})"
        action = "append" if it.many else "store"
        group.addoption(_FLAGS[name], dest=f"jail_{name}", action=action, metavar=it.metavar, help=text)
        parser.addini(f"jail_{name}", f"default for {_FLAGS[name]}", default=None)
    for flag, (metavar, many, text) in _OTHER_FLAGS.items():
        dest = flag[2:].replace("-", "_")
        group.addoption(flag, dest=dest, action="append" if many else "store", metavar=metavar, help=text)


def refuse_unknown_flags(parser: pytest.Parser, args: list[str]) -> None:
    """Name the nearest spelling of a mistyped flag, which argparse would not."""
    known = ["--jail", *_FLAGS.values(), *_OTHER_FLAGS]
    if any(arg.startswith("--jail") and arg.partition("=")[0] not in known for arg in args):
        for arg in parser.parse_known_and_unknown_args(args)[1]:
            if arg.startswith("--jail"):
                flag = arg.partition("=")[0]
                raise pytest.UsageError(f"unknown flag {flag}; {suggest(flag, known)}")


def flag_value(config: pytest.Config, name: str) -> object:
    """The value of ``--jail-NAME``, also while the initial conftest files are being imported."""
    value = getattr(config.option, f"jail_{name}", None)
    return getattr(config.known_args_namespace, f"jail_{name}", None) if value is None else value


def flag_path(config: pytest.Config, name: str) -> str | None:
    """The absolute path that ``--jail-report``, ``-keep``, ``-submission`` or ``-cgroup`` names."""
    value = flag_value(config, name)
    if value is None:
        return None
    if not value:
        raise pytest.UsageError(f"--jail-{name} needs a path")
    return os.path.normpath(os.path.join(config.invocation_params.dir, os.path.expanduser(str(value))))


def jails_every_test(config: pytest.Config) -> bool:
    """Whether ``--jail`` was given or implied."""
    if config.option.jail_untrusted:
        if config.option.jail:
            raise pytest.UsageError(
                "--jail cannot be combined with --jail-untrusted, whose tests stay outside to judge the "
                "module; drop --jail, and the other --jail-* flags apply to the module's jail"
            )
        return False
    return config.option.jail or any(flag_value(config, name) is not None for name in DEFINITIONS)


def jails_workers(config: pytest.Config) -> bool:
    """Whether each xdist worker lives in one jail. An ini key alone jails nothing."""
    return jails_every_test(config) and run_settings(config).scope == "worker"


def run_settings(config: pytest.Config) -> Settings:
    """Flags over ``-o`` over the ini file. Raises UsageError for a bad value or an unknown key."""
    if SETTINGS not in config.stash:
        here = config.invocation_params.dir
        settings = Settings()
        if config.inipath:
            overridden = _overrides(config)
            keys = [key for key in _ini_table(config) if _is_ours(key) and key not in overridden]
            given = {key: _ini_value(config, key) for key in keys}
            settings = _parse_keys(config, given, config.inipath.parent, str(config.inipath))
        settings = _parse_keys(config, _overrides(config), here, "-o").over(settings)
        for name, flag in _FLAGS.items():
            if (value := flag_value(config, name)) is not None:
                settings = checked({name: value}, here, flag).over(settings)
        config.stash[SETTINGS] = settings
    return config.stash[SETTINGS]


def checked(given: Mapping[str, object], base: os.PathLike[str], origin: str) -> Settings:
    """Parse settings, or raise a UsageError that says where they came from."""
    try:
        return parse_settings(given, base, in_pytest=True)
    except SettingError as error:
        raise pytest.UsageError(f"{origin}: {error}") from None


def _is_ours(key: str) -> bool:
    return key.lower().startswith(("jail_", "jail-"))


def _overrides(config: pytest.Config) -> dict[str, object]:
    pairs = (text.partition("=") for text in config.known_args_namespace.override_ini or ())
    return {key: value for key, _, value in pairs if _is_ours(key)}


def _ini_table(config: pytest.Config) -> Mapping[str, object]:
    """The file's own values: ``getini`` would refuse ``jail_timeout = 10`` in native TOML."""
    table: Mapping[str, object] | None = vars(config).get("_inicfg", vars(config).get("inicfg"))
    if table is None:
        raise pytest.UsageError(f"pytest-jail cannot read the settings of pytest {pytest.__version__}")
    return table


def _ini_value(config: pytest.Config, key: str) -> object:
    entry = _ini_table(config)[key]
    value = getattr(entry, "value", entry)
    if isinstance(value, str) and config.inipath and config.inipath.suffix != ".toml":
        return re.sub(r"(?m)(^|[ \t])[#;]([ \t].*)?$", "", value)
    return value


def _parse_keys(
    config: pytest.Config, table: Mapping[str, object], base: os.PathLike[str], origin: str
) -> Settings:
    given = {}
    for key, value in table.items():
        name = key.removeprefix("jail_")
        if name in DEFINITIONS:
            given[name] = _from_text(value, DEFINITIONS[name].many) if isinstance(value, str) else value
            continue
        try:
            config.getini(key)  # another plugin's, perhaps
        except ValueError:
            hint = suggest(key.lower(), [f"jail_{name}" for name in DEFINITIONS])
            if (flag := "--" + key.replace("_", "-")) in _OTHER_FLAGS:
                hint = f"put {flag} in addopts"
            raise pytest.UsageError(f"{origin}: unknown key {key!r}; {hint}") from None
    return checked(given, base, origin)


def _from_text(text: str, many: bool) -> object:
    """An ini value: nothing, one item a line, or a literal, as which pytest hands over a TOML table."""
    text = text.strip()
    if text.startswith(("[", "{", '"', "'")):
        import ast

        try:
            literal = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            pass
        else:
            return literal
    if many and text:
        return [line.strip() for line in text.splitlines() if line.strip()]
    return text or None
