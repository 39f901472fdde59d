"""Which environment variables go into a jail."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from pytest_jail.sandbox import host
from pytest_jail.settings import Settings
lazy from pytest_jail.sandbox.images import variables
lazy from pytest_jail.sandbox.images.cache import root_directory

if TYPE_CHECKING:
    from pytest_jail.sandbox.open_jail import OpenJail

#: Of the variables that the caller was started with, these go in. A name may end in ``*``.
HARMLESS = (
    *(
        "PATH",
        "PWD",
        "SHELL",
        "USER",
        "LOGNAME",
        "TMPDIR",
        "LANG",
        "LANGUAGE",
        "LC_*",
        "TZ",
        "CI",
        "BUILD_NUMBER",
    ),
    *("TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "PY_COLORS", "SOURCE_DATE_EPOCH"),
    *("PYTHON*", "PYTEST_*", "COVERAGE_*", "COV_CORE_*", "HYPOTHESIS_*", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("TOX_ENV_NAME", "TOX_ENV_DIR", "TOX_WORK_DIR", "PYENV_ROOT", "PYENV_VERSION", "GITHUB_ACTIONS"),
    *("LD_LIBRARY_PATH", "CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "PKG_CONFIG_PATH"),
    *("OMP_*", "OPENBLAS_*", "MKL_*", "MPLBACKEND", "QT_QPA_PLATFORM", "DJANGO_SETTINGS_MODULE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
#: A harmless pattern does not let these in: COVERAGE_TOKEN is no setting of coverage's.
_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "API_KEY")
#: Another interpreter would be misled by the first of these, and another root by the second too.
_OF_OUR_PYTHON = ("PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX")
_OF_THE_HOST = (
    *("PATH", "SHELL", "LD_LIBRARY_PATH", "PYENV_ROOT", "PYENV_VERSION", "PKG_CONFIG_PATH"),
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_treated_as_changed: set[str] = set()


@cache
def _started_with() -> dict[str, str]:
    entries = os.fsdecode(host.read("/proc/self/environ")).split("\0") if sys.platform == "linux" else ()
    return {name: value for name, _, value in (entry.partition("=") for entry in reversed(entries))}


@lru_cache(4096)
def _matches(name: str, patterns: tuple[str, ...] | None) -> bool:
    if not patterns:
        return False
    from fnmatch import fnmatchcase

    return any(fnmatchcase(name, pattern) for pattern in patterns)


@lru_cache(4096)
def _is_let_in(name: str, patterns: tuple[str, ...] | None) -> bool:
    if _matches(name, patterns):
        return True
    harmless = any(name.startswith(it[:-1]) if it.endswith("*") else name == it for it in HARMLESS)
    return harmless and not any(word in name for word in _SECRET_WORDS)


def _is_changed(name: str, value: str) -> bool:
    return name in _treated_as_changed or _started_with().get(name) != value


def changed_names() -> list[str]:
    """The variables that code in this process has set."""
    return [name for name, value in os.environ.items() if _is_changed(name, value)]


def treat_as_changed(names: Iterable[str]) -> None:
    """For a worker, which is started with what its controller's code has set."""
    _treated_as_changed.update(names)


def withheld(
    settings: Settings, passed: Collection[str], current: Mapping[str, str] = os.environ
) -> frozenset[bytes]:
    """The names of the variables that a jail lacks, though nobody has said that it should."""
    lacking = (name for name in current if name not in passed and not _matches(name, settings.withhold))
    return frozenset(map(os.fsencode, lacking))


def inherited_environment(jail: OpenJail, current: Mapping[str, str] = os.environ) -> dict[str, str]:
    """For tests: the harmless set, ``pass_env``, whatever code in this process has set, and ``env``."""
    patterns = jail.settings.pass_env
    kept = {
        name: value
        for name, value in current.items()
        if (_is_changed(name, value) or _is_let_in(name, patterns))
        and not _matches(name, jail.settings.withhold)
    }
    return {"HOME": jail.home, **kept, **_own_temporary(jail), **dict(jail.settings.env or ())}


def _own_temporary(jail: OpenJail) -> dict[str, str]:
    """Without namespaces, it lies beside the jail's home. Both paths get the jail's name as it is entered."""
    return {"TMPDIR": f"{os.path.dirname(jail.home)}/tmp"} if jail.folder else {}


def minimal_environment(jail: OpenJail, *, runs_our_python: bool = False) -> dict[str, str]:
    """For commands and untrusted code: a fixed few, the image's, ``pass_env`` and ``env``."""
    env = {"PATH": _SYSTEM_PATH, "HOME": jail.home, "LANG": "C.UTF-8", **_own_temporary(jail)}
    return env | ({} if runs_our_python else jail.image_variables) | _asked_for(jail.settings)


def foreign_environment(settings: Settings, inherited: Mapping[str, str]) -> dict[str, str]:
    """For the interpreter of the ``python`` setting: the tests' usual variables, but for the host's tools."""
    foreign = (*_OF_OUR_PYTHON, *(_OF_THE_HOST if settings.rootfs else ()))
    env = {name: value for name, value in inherited.items() if name not in foreign}
    of_image = variables.load(root_directory(settings.rootfs)) if settings.rootfs else {}
    return {"PATH": _SYSTEM_PATH} | env | of_image | _asked_for(settings)


def _asked_for(settings: Settings) -> dict[str, str]:
    passed = (name for name in os.environ if _matches(name, settings.pass_env)) if settings.pass_env else ()
    env = {name: os.environ[name] for name in passed if not _matches(name, settings.withhold)}
    return env | dict(settings.env or ())
