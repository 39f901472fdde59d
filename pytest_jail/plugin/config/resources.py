"""Images and seccomp profiles are read before any test runs, so that a bad one is a usage error."""

import contextlib
import sys

import pytest

from pytest_jail.errors import JailError, SettingError
from pytest_jail.settings import Settings

_CHECKED = pytest.StashKey[set[tuple[str | None, str | None]]]()


def checked_roots(config: pytest.Config) -> list[str]:
    """Every ``rootfs`` of the run and of its markers."""
    return sorted({root for root, _ in config.stash.get(_CHECKED, ()) if root})


def check_resources(config: pytest.Config, settings: Settings, origin: str) -> None:
    has_profile = settings.seccomp not in (None, "default", "none")
    if not (settings.rootfs or has_profile) or sys.platform != "linux":
        return
    key, checked = (settings.rootfs, settings.seccomp), config.stash.setdefault(_CHECKED, set())
    if key in checked:
        return
    capture = config.pluginmanager.get_plugin("capturemanager")
    try:
        if settings.rootfs:
            from pytest_jail.sandbox.images.cache import root_directory

            # Unpacking shows a progress bar.
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                root_directory(settings.rootfs)
        if has_profile:
            from pytest_jail.sandbox.processes.seccomp import compile_filter

            compile_filter(settings.seccomp, settings.capabilities or ())
    except (JailError, SettingError) as error:
        raise pytest.UsageError(f"{origin}: {error}") from None
    checked.add(key)
