"""A jail's own cgroups, read-only at /sys/fs/cgroup, where Java, Node and others look for their limits."""

import errno
import os

from pytest_jail.native.linux import AT_FDCWD, MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REMOUNT
from pytest_jail.native.steps import Step, call
from pytest_jail.sandbox.cgroups import discovery
from pytest_jail.sandbox.mounts.mounting import ROOT

_PLACE = f"{ROOT}/sys/fs/cgroup"
_READ_ONLY = MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC


def own_cgroup_steps(shown: dict[str, str], name: str, *, has_high: bool) -> tuple[list[Step], list[Step]]:
    """For the helper, and for each init. A bind mount is read-only if its source is."""
    shared, each, to = list[Step](), list[Step](), "show the jail its cgroup"

    def bind(source: str, target: str) -> None:
        # A rootfs may lead /sys elsewhere.
        each.append(call("mount", source, target, 0, MS_BIND, tolerate=[errno.ENOENT], to=to))

    sources = {place: (path, f"/{name}") for place, path in shown.items()}
    if shown and "" not in shown:
        shared.append(call("mkdirat", AT_FDCWD, "/controllers", 0o755))
        bind("/controllers", _PLACE)
        if cpuset := discovery.own_directory("cpuset"):  # without it, Java takes none of them to be there
            sources["cpuset"] = cpuset, ""
    for place, (path, below) in sources.items():
        shared += [
            call("mkdirat", AT_FDCWD, it, 0o755)
            for it in (f"/cgroup-{place}", f"/controllers/{place}")[: 1 + bool(place)]
        ]
        shared += [
            call("mount", f"/old{os.path.realpath(path)}", f"/cgroup-{place}", 0, MS_BIND, to=to),
            call("mount", 0, f"/cgroup-{place}", 0, _READ_ONLY, to=to),
        ]
        bind(f"/cgroup-{place}{below}", f"{_PLACE}/{place}")
    if has_high and "" in shown:  # which is the real limit then
        bind(f"{_PLACE}/memory.high", f"{_PLACE}/memory.max")
    return shared, each
