"""From what was asked for to the limits in force on this host."""

from pytest_jail.sandbox.cgroups.base import Cgroups
from pytest_jail.sandbox.host.failures import failure
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import DEFAULT_OUTPUT, DEFAULT_PIDS
from pytest_jail.verdicts import Limits

#: The limits that only a cgroup can enforce. The monitor stands in for the other controllers.
_CONTROLLERS = {"cpus": "cpu", "io": "io"}


def require(cgroups: Cgroups, controller: str, purpose: str) -> None:
    if controller not in cgroups.fds:
        if cgroups.fds:
            raise failure(f"use the {controller} controller", purpose, 0)
        raise failure("create a cgroup", purpose, cgroups.obstacle)


def default_memory(cgroups: Cgroups, sharers: int) -> int:
    return cgroups.memory_ceiling // (2 * sharers) >> 20 << 20


def limits_for(spec: Spec, cgroups: Cgroups) -> Limits:
    """A limit that was asked for and cannot be enforced is an error."""
    settings, sharers = spec.settings, spec.sharers
    for name, controller in _CONTROLLERS.items():
        if getattr(settings, name) is not None:
            require(cgroups, controller, f"needed for the {name} limit")
    asked = Limits(
        settings.memory,
        settings.cpus,
        settings.pids,
        settings.timeout,
        settings.cpu_time,
        settings.disk,
        settings.output or DEFAULT_OUTPUT,
        settings.io,
    )
    writes_to_root = spec.layout is not None and spec.layout.write_through
    cgroups.check(asked, writes_to_host=writes_to_root or any(it.writable for it in settings.mounts or ()))
    memory = settings.memory or default_memory(cgroups, sharers)
    return asked._replace(memory_bytes=memory, pids=settings.pids or DEFAULT_PIDS)
