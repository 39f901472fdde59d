"""What pytest must never collect from: a root filesystem, a submission, and files kept from a jail."""

import os
from pathlib import Path
from types import ModuleType

import pytest

from pytest_jail.plugin.config import options

#: The file that marks a folder of kept files, for later runs too.
KEPT_MARK = ".jail-keep"
#: A marker's rootfs is not known until its test has been collected, so a root is also known by its looks.
_ROOT_SIGNS = ("etc/os-release", "etc/passwd", "etc/alpine-release", "bin/busybox")
_NAMED = pytest.StashKey[frozenset[str]]()


def is_uncollected(config: pytest.Config, path: Path) -> bool:
    named = _named(config)
    if named and os.path.realpath(path) in named:
        return True
    if path.suffix == ".py":
        return False
    if os.path.lexists(f"{path}/{KEPT_MARK}"):
        return True
    return os.path.lexists(f"{path}/bin/sh") and any(os.path.lexists(f"{path}/{it}") for it in _ROOT_SIGNS)


def disarm_conftests(config: pytest.Config) -> None:
    """pytest imports the conftest.py of any folder called ``test*`` before it asks what to ignore."""
    submission = options.flag_path(config, "submission")
    if submission is None or not os.path.basename(submission).startswith("test"):
        return
    here = config.invocation_params.dir
    asked = [here / arg for arg in config.known_args_namespace.file_or_dir or config.getini("testpaths")]
    if not any(Path(os.path.normpath(path)).is_relative_to(submission) for path in [here, *asked]):
        stand_in = ModuleType("conftest")
        stand_in.__file__ = os.path.join(submission, "conftest.py")
        config.pluginmanager.register(stand_in, stand_in.__file__)


def _named(config: pytest.Config) -> frozenset[str]:
    if _NAMED not in config.stash:
        paths = [options.flag_path(config, "keep"), options.flag_path(config, "submission")]
        paths.append(options.run_settings(config).rootfs)
        config.stash[_NAMED] = frozenset(os.path.realpath(path) for path in paths if path)
    return config.stash[_NAMED]
