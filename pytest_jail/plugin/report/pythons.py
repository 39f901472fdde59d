"""For the header: which interpreter and C library the tests run in, wherever that may be a surprise."""

import os
lazy import platform

import pytest

from pytest_jail.image_names import is_remote
from pytest_jail.plugin.config.resources import checked_roots
from pytest_jail.settings import Settings
lazy from pytest_jail.plugin.interpreter.finding import interpreter_of
lazy from pytest_jail.sandbox.environment import foreign_environment
lazy from pytest_jail.sandbox.images.cache import pulled_digest, root_directory


def describe_root(source: str) -> str:
    return f"{source}@{pulled_digest(source)}" if is_remote(source) and "@" not in source else source


def describe(config: pytest.Config, settings: Settings) -> list[str]:
    if settings.python:
        return _describe_other(config)
    if not (roots := checked_roots(config)):
        return []
    libc = " ".join(platform.libc_ver()).strip() or "the host's C library"
    lines = [f"the tests run in the host's Python {platform.python_version()} on {libc}"]
    for root in roots:
        named = "" if root == settings.rootfs else f"--jail-rootfs={root} "
        if named and is_remote(root):
            lines.append(f"a marker's rootfs is {describe_root(root)}")
        if path := _python_in(root):
            flags = f"{named}--jail-python={os.path.basename(path)}"
            lines.append(f"the root's own {path} is not used; to run the tests in it, add {flags}")
    return lines


def _describe_other(config: pytest.Config) -> list[str]:
    found = interpreter_of(config)
    lines = [f"the tests run in Python {found.version} ({found.executable}) on {found.libc}"]
    lent = [
        f"{name} {version}" + (f" (over its {found.installed[name]})" if name in found.installed else "")
        for name, version in found.borrowed.items()
    ]
    if lent:
        lines.append(f"the host lends it {', '.join(lent)}")
    if found.absent:
        lines.append(
            f"it lacks these plugins, which -p NAME lends: {', '.join(sorted(found.absent.values()))}"
        )
    return lines


def _python_in(source: str) -> str | None:
    root = os.path.realpath(root_directory(source))
    folders = foreign_environment(Settings(rootfs=source), {})["PATH"].split(":")
    for name in ("python3", "python"):
        for folder in folders:
            is_inside = os.path.realpath(f"{root}/{folder}").startswith(f"{root}/")
            if is_inside and os.path.lexists(f"{root}/{folder}/{name}"):
                return f"{folder}/{name}"
    return None
