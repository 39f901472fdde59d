"""Getting a cgroup for a run, with no set-up wherever the host allows that."""

import contextlib
import errno
import os

from pytest_jail.sandbox.cgroups import discovery, leaf
from pytest_jail.sandbox.cgroups.base import Cgroups
from pytest_jail.sandbox.host.failures import failure
from pytest_jail.sandbox.host.owned_directories import OwnedDirectories


def acquire(chosen: str | None, owned: OwnedDirectories) -> Cgroups:
    """Only a cgroup that was chosen has to work. Otherwise the result may hold no controllers."""
    location = discovery.locate(chosen)
    if location.version == "v1":
        from pytest_jail.sandbox.cgroups.v1 import V1

        cgroups: Cgroups = V1(location.directories, owned)
    elif location.version == "v2":
        cgroups = _acquire_v2(location.directories[discovery.UNIFIED], chosen is not None, owned)
    else:
        cgroups = Cgroups()
        cgroups.obstacle = errno.ENOENT
    if chosen and not cgroups.fds:
        raise failure("create a cgroup", chosen, cgroups.obstacle)
    return cgroups


def _acquire_v2(directory: str, chosen: bool, owned: OwnedDirectories) -> Cgroups:
    from pytest_jail.sandbox.cgroups import systemd, v2

    ceiling = v2.memory_ceiling(directory)
    try:
        if not chosen and systemd.is_init() and not _is_delegated(directory):
            if not systemd.enter_transient_scope():
                raise PermissionError(errno.EACCES, "systemd manages this cgroup")
            directory = discovery.locate().directories[discovery.UNIFIED]
        cgroups: Cgroups = v2.V2(directory, owned)
    except OSError as error:
        cgroups = Cgroups()
        cgroups.obstacle = error.errno or 0
    cgroups.memory_ceiling = min(cgroups.memory_ceiling, ceiling)
    return cgroups


def _is_delegated(directory: str) -> bool:
    """Whether systemd has promised to leave the inside of this cgroup to us."""
    if not os.access(f"{directory}/cgroup.subtree_control", os.W_OK):
        return False
    for name in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(directory, name) == b"1"
    from pytest_jail.sandbox.cgroups import systemd

    # Before version 251, systemd does not mark a delegated cgroup. Our leaf shows an earlier run's answer.
    return os.path.isdir(f"{directory}/{leaf.NAME}") or systemd.says_delegated(directory)
