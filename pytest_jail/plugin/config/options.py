"""Flags, ini keys and markers, and the settings that the first two give a whole run."""

import os
import re
from collections.abc import Mapping
from typing import Any

import pytest

from pytest_jail.errors import SettingError
from pytest_jail.internals import ini_table
from pytest_jail.settings import FOR_TESTS, Definition, Settings, parse_settings
from pytest_jail.values import suggest

MARKERS = (
    f"jail({', '.join(FOR_TESTS)}): run the test in a jail. Every keyword is optional.",
    "nojail: exempt the test from --jail and from outer jail markers.",
    "grade(points=1, hidden=False): what the test is worth to `pytest-jail grade`.",
)
_SETTINGS = pytest.StashKey[Settings]()
#: Set in a jailed worker, and in the supervisor that forks it.
SUPERVISED = pytest.StashKey[bool]()
_IS_IMPLIED = pytest.StashKey[bool]()
_FLAGS = {name: "--jail-" + name.replace("_", "-") for name in FOR_TESTS}
_KEYS = {f"jail_{name}": name for name in FOR_TESTS}
_NAME = r"[A-Za-z_][\w.]*"
_CONFIGURATION_FILES = ("pyproject.toml", "tox.ini", "setup.cfg")
_OWN_SECTION = rb"""(?mi)^(?:\xef\xbb\xbf)?\[ *((?:tool[.:])?["']?(?:pytest[-_.:]?)?jail["']?) *[].]"""
#: The flags that are not settings: their value's name, argparse's action, and their help.
_OTHER_FLAGS = {
    "--jail-untrusted": (
        "NAME",
        "append",
        "`import NAME` loads that module in a jail; the tests stay outside",
    ),
    "--jail-submission": ("PATH", "store", "where the untrusted modules are"),
    "--jail-off": (None, "store_true", "run every test outside any jail, whatever marks and other flags say"),
    "--jail-report": ("FILE", "store", "write every jailed test's verdict, usage and changes as JSON"),
    "--jail-usage": ("N", "store", "show the N hungriest tests by memory and by CPU (0 for all)"),
    "--jail-compare": (
        "REPORT",
        "store",
        "fail each test whose peak memory has grown since that JSON report",
    ),
    "--jail-growth": (
        "PERCENT",
        "store",
        "how much growth --jail-compare allows, beyond 8 MiB (default: 25%%)",
    ),
    "--jail-keep": ("DIR", "store", "save what each failed test wrote, tmp_path included"),
    "--jail-cgroup": ("PATH", "store", "a delegated cgroup to create jails under"),
}
#: The names of all our flags in ``config.option``.
DESTS = frozenset(flag[2:].replace("-", "_") for flag in ("--jail", *_FLAGS.values(), *_OTHER_FLAGS))


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("jail", "running tests in namespaces and cgroups (pytest-jail)")
    group.addoption(
        "--jail", dest="jail", action="store_true", help="jail every test; each setting's flag implies it"
    )
    for name, it in FOR_TESTS.items():
        text = f"{it.help} (default: {it.default})"
        action = "append" if it.many else "store" if it.metavar else "store_true"
        named = {"metavar": it.metavar} if it.metavar else {}
        group.addoption(_FLAGS[name], dest=f"jail_{name}", action=action, default=None, help=text, **named)
        parser.addini(f"jail_{name}", f"default for {_FLAGS[name]}", default=None)
    for flag, (metavar, action, text) in _OTHER_FLAGS.items():
        dest = flag[2:].replace("-", "_")
        named = {"metavar": metavar} if metavar else {}
        group.addoption(flag, dest=dest, action=action, default=None, help=text, **named)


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
    """The absolute path that such a flag as ``--jail-report`` names."""
    value = flag_value(config, name)
    if value is None:
        return None
    if not value:
        raise pytest.UsageError(f"--jail-{name} needs a path")
    return os.path.normpath(os.path.join(config.invocation_params.dir, os.path.expanduser(str(value))))


def usage_count(config: pytest.Config) -> int | None:
    """The N of ``--jail-usage``."""
    text: str | None = config.option.jail_usage
    if text is not None and not re.fullmatch(r"[0-9]{1,9}", text):
        raise pytest.UsageError(f"--jail-usage={text}: expected how many tests to show, or 0 for all")
    return None if text is None else int(text)


def has_junit_properties(config: pytest.Config) -> bool:
    """Whether JUnit XML is being written in a family whose schema allows properties on a test."""
    return bool(getattr(config.option, "xmlpath", None)) and config.getini("junit_family") != "xunit2"


def worker_specs(config: pytest.Config) -> list[str]:
    """In xdist's controller, a ``--tx`` for each worker. Empty in any other process."""
    option = config.option
    if getattr(option, "dist", "no") == "no" or not option.tx or option.collectonly:
        return []
    counted = (re.split(r"^(\d+)\*", spec) for spec in option.tx)
    return [parts[-1] for parts in counted for _ in range(int(parts[1]) if parts[1:] else 1)]


def jails_every_test(config: pytest.Config) -> bool:
    """Whether ``--jail`` was given or implied."""
    explicit = any(getattr(it, "jail", False) for it in (config.option, config.known_args_namespace))
    if flag_value(config, "off"):
        if flag_value(config, "untrusted"):
            raise pytest.UsageError("--jail-off cannot be combined with --jail-untrusted")
        return False
    if flag_value(config, "untrusted"):
        if explicit:
            raise pytest.UsageError(
                "--jail cannot be combined with --jail-untrusted, whose tests stay outside to judge the "
                "module; drop --jail, and the other --jail-* flags apply to the module's jail"
            )
        return False
    return explicit or any(flag_value(config, name) is not None for name in FOR_TESTS)


def jails_workers(config: pytest.Config) -> bool:
    """Whether each xdist worker lives in one jail. An ini key alone jails nothing."""
    return jails_every_test(config) and run_settings(config).scope == "worker"


def run_settings(config: pytest.Config) -> Settings:
    """Flags over ``-o`` over the ini file. Raises UsageError for a bad value."""
    if _SETTINGS not in config.stash:
        here = config.invocation_params.dir
        settings = Settings()
        overrides = _overrides(config)
        if config.inipath:
            keys = [key for key in ini_table(config) if key in _KEYS and key not in overrides]
            given = {key: _ini_value(config, key) for key in keys}
            settings = _parse_keys(given, config.inipath.parent, str(config.inipath))
        settings = _parse_keys(overrides, here, "-o").over(settings)
        for name, flag in _FLAGS.items():
            if (value := flag_value(config, name)) is not None:
                settings = checked({name: value}, here, flag).over(settings)
        if settings.python:
            if settings.scope in ("test", "module") or flag_value(config, "untrusted"):
                other = "--jail-untrusted" if flag_value(config, "untrusted") else f'scope="{settings.scope}"'
                raise pytest.UsageError(f"--jail-python runs whole workers, so it cannot go with {other}")
            settings = settings._replace(scope="worker")
        config.stash[_SETTINGS] = settings
    return config.stash[_SETTINGS]


def adopt_settings(config: pytest.Config, settings: Settings) -> None:
    """In another interpreter: they were checked outside, where their paths exist."""
    config.stash[_SETTINGS], config.stash[SUPERVISED] = settings, True


def is_one_worker_implied(config: Any) -> bool:
    """Whether the user asked for no workers. In a controller, first call it before one is added."""
    if hasattr(config, "workerinput"):
        return bool(config.workerinput["jail"]["is_implied"])
    asked = getattr(config.option, "numprocesses", None) or getattr(config.option, "tx", None)
    return bool(config.stash.setdefault(_IS_IMPLIED, not asked))


def settle(config: pytest.Config) -> None:
    """Check it all, now that conftest files have added their own options and had their say."""
    overrides = _overrides(config)
    for key in (*overrides, *ini_table(config)):
        if re.match(r"jail($|[-_])", key.lower()) and key not in _KEYS:
            try:
                config.getini(key)  # another plugin's, perhaps
            except ValueError:
                flag = "--" + key.replace("_", "-")
                is_flag = flag == "--jail" or flag in _OTHER_FLAGS
                hint = f"put {flag} in addopts" if is_flag else suggest(key.lower(), _KEYS)
                origin = "-o" if key in overrides else config.inipath
                raise pytest.UsageError(f"{origin}: unknown key {key!r}; {hint}") from None
    _refuse_own_sections(config)
    if _SETTINGS in config.stash:
        del config.stash[_SETTINGS]
    run_settings(config)
    usage_count(config)
    flag_path(config, "report")
    flag_path(config, "cgroup")
    if (keep := flag_path(config, "keep")) and os.path.lexists(keep) and not os.path.isdir(keep):
        raise pytest.UsageError(f"--jail-keep: {keep} is not a directory")


def _refuse_own_sections(config: pytest.Config) -> None:
    """Other tools have a section of their own, so people write one for this. Nothing would read it."""
    for path in {config.inipath, *(config.rootpath / name for name in _CONFIGURATION_FILES)}:
        if path and os.path.isfile(path) and (found := re.search(_OWN_SECTION, path.read_bytes())):
            toml = path.name == "pyproject.toml"
            home = "tool.pytest.ini_options" if toml else "tool:pytest" if path.suffix == ".cfg" else "pytest"
            example = 'jail_memory = "256m"' if path.suffix == ".toml" else "jail_memory = 256m"
            raise pytest.UsageError(
                f"{path}: the section [{found[1].decode()}] is not read. Put its settings among pytest's "
                f"own, such as in [{home}], with jail_ before each name: {example}"
            )


def checked(given: Mapping[str, object], base: os.PathLike[str], origin: str) -> Settings:
    """Parse settings, or raise a UsageError that says where they came from."""
    try:
        return parse_settings(given, base, in_pytest=True)
    except SettingError as error:
        raise pytest.UsageError(f"{origin}: {error}") from None


def _overrides(config: pytest.Config) -> dict[str, object]:
    pairs = (text.partition("=") for text in config.known_args_namespace.override_ini or ())
    return {key: value for key, _, value in pairs}


def _ini_value(config: pytest.Config, key: str) -> object:
    entry = ini_table(config)[key]
    value = getattr(entry, "value", entry)
    if isinstance(value, str) and config.inipath and config.inipath.suffix != ".toml":
        return re.sub(r"(?m)(^|[ \t])[#;]([ \t].*)?$", "", value)
    return value


def _parse_keys(table: Mapping[str, object], base: os.PathLike[str], origin: str) -> Settings:
    given = {}
    for key, value in table.items():
        if name := _KEYS.get(key):
            try:
                given[name] = _from_text(value, FOR_TESTS[name]) if isinstance(value, str) else value
            except ValueError as error:
                raise pytest.UsageError(f"{origin}: {key}: {error}") from None
    return checked(given, base, origin)


def _from_text(text: str, definition: Definition) -> object:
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
    if not (definition.many and text):
        return text or None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if definition.metavar.startswith("NAME="):
        return [assignment for line in lines for assignment in _assignments(line)]
    return lines


def _assignments(line: str) -> list[str]:
    """Split ``A=1 B="x y"`` as a shell would. Any line with one name, such as ``A=x y``, is taken whole."""
    if not re.search(rf"\s{_NAME}=", line.partition("=")[2]):
        return [line]
    import shlex

    words = shlex.split(line)
    is_one_quoted_value = len(words) == 1
    if is_one_quoted_value or all(re.fullmatch(rf"{_NAME}=[^=]*(?<![,;])", word) for word in words):
        return words
    raise ValueError(
        f"cannot tell whether {line!r} sets one name or several. Write one NAME=VALUE on each line, and put "
        "quotes around a value that holds another NAME="
    )
