"""Where the caller's cgroup is, for each controller."""

import os
from typing import NamedTuple

from pytest_jail.errors import HostError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups import leaf

#: The v1 controllers that jails use, by the names that the rest of the code knows them by.
V1_CONTROLLERS = {name: name for name in ("memory", "pids", "cpu", "cpuacct", "freezer")} | {"io": "blkio"}
UNIFIED = ""


class Location(NamedTuple):
    #: ``"v1"`` (hybrid hosts too), ``"v2"``, or None when no cgroup file system is mounted.
    version: str | None
    #: For each v1 controller, or for ``UNIFIED``.
    directories: dict[str, str]


def own_directory(controller: str) -> str | None:
    """The caller's cgroup in another hierarchy of version 1."""
    return locate(controllers={controller: controller}).directories.get(controller)


def locate(chosen: str | None = None, controllers: dict[str, str] = V1_CONTROLLERS) -> Location:
    """Find the caller's cgroup, or ``chosen``: a directory, or a path as /proc/self/cgroup spells it."""
    own = {}
    for line in os.fsdecode(host.read("/proc/self/cgroup")).splitlines():
        _, names, place = line.split(":", 2)
        own.update(dict.fromkeys(names.split(","), place))
    mounts = [mount for mount in host.mount_table() if mount.type in ("cgroup", "cgroup2")]
    wanted = controllers if "memory" in own else {UNIFIED: UNIFIED}
    path = chosen and _hierarchy_path(chosen, mounts)
    directories = {}
    for name, kernel_name in wanted.items():
        for mount in mounts:
            matches = kernel_name in mount.options if kernel_name else mount.type == "cgroup2"
            inside = path or own.get(kernel_name, "")
            if matches and inside and host.within(inside, mount.root):
                directory = os.path.normpath(f"{mount.point}/{os.path.relpath(inside, mount.root)}")
                if host.within(directory, mount.point) and os.path.isdir(directory):
                    directories[name] = directory.removesuffix("/" + leaf.NAME)
    if chosen and not directories:
        raise HostError(f"{chosen} is not a cgroup. Fix: name a delegated directory below /sys/fs/cgroup.")
    return Location(("v2" if UNIFIED in directories else "v1") if directories else None, directories)


def _hierarchy_path(chosen: str, mounts: list[host.HostMount]) -> str:
    real = os.path.realpath(chosen)
    for mount in mounts:
        if host.within(real, mount.point):
            return os.path.normpath(f"{mount.root.rstrip('/')}/{os.path.relpath(real, mount.point)}")
    return os.path.normpath("/" + chosen.lstrip("/"))


def lineage(directory: str) -> list[str]:
    """A cgroup and those above it, as far as they are mounted."""
    chain = []
    while directory != "/" and os.path.exists(f"{directory}/cgroup.procs"):
        chain.append(directory)
        directory = os.path.dirname(directory)
    return chain
