"""Choosing a jail's isolation: the strongest that this host allows and that keeps the promise."""

import errno
import os

from pytest_jail.errors import HostError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.restricted import landlock, spare_uids
from pytest_jail.sandbox.restricted.restricted_plan import beyond_reach
from pytest_jail.sandbox.spec import Spec


def _landlock_obstacle() -> str | None:
    version = landlock.abi()
    if version >= landlock.OLDEST_ABI:
        return None
    if version > 0:
        return "its Landlock is that of Linux before 5.19"
    if version == -errno.EOPNOTSUPP:
        return "its kernel has Landlock switched off; add landlock to `lsm=` at boot"
    return "it has no Landlock, which needs Linux 5.19 and Docker 23"


def _user_obstacle(spec: Spec) -> str | None:
    if spec.holds_pytest:
        return "a spare uid is no jail for tests, which need their project's files"
    if not spare_uids.are_available(host.identity()):
        return "only root can give a jail a spare uid"
    return None


def without_namespaces(spec: Spec, obstacle: str | None) -> str:
    """``obstacle`` is why this host gives no namespaces, or None if the spec has asked for another kind."""
    asked = spec.settings.isolation if obstacle is None else None
    if wish := beyond_reach(spec):
        if obstacle is None:
            raise HostError(
                f'{wish} needs namespaces, and isolation is "{asked}". Fix: set isolation="auto".'
            )
        raise HostError(f"{wish} needs namespaces, and this host {obstacle}")
    if not os.path.exists("/proc/thread-self/children"):
        obstacles = {"landlock": "its kernel does not list a process's children in /proc"}
    else:
        obstacles = {"landlock": _landlock_obstacle(), "user": _user_obstacle(spec)}  # type: ignore[dict-item]
    for name, reason in obstacles.items():
        if reason is None and asked in (None, name):
            return name
    if asked:
        reason = obstacles.get(asked, obstacles["landlock"])
        raise HostError(f'cannot use isolation="{asked}" on this host: {reason}. Fix: set isolation="auto".')
    raise HostError(f"No other isolation will do ({'; '.join(obstacles.values())}), and this host {obstacle}")
