"""This process's share of the host: its cgroups, its plans and its scratch directories."""

import _thread
import atexit
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from pytest_jail.errors import HostError, JailError

if sys.platform != "linux":
    raise HostError(
        f"jails need Linux, and this is {sys.platform}. Fix: use a Linux virtual machine, such as Lima's."
    )

from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups.acquire import acquire
from pytest_jail.sandbox.cgroups.base import Cgroups
from pytest_jail.sandbox.host import cleanup
from pytest_jail.sandbox.host.failures import failure
from pytest_jail.sandbox.host.owned_directories import OwnedDirectories
from pytest_jail.sandbox.limits import limits_for
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.plan import Plan
from pytest_jail.sandbox.spec import Spec
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.network.gates import Forwarder

_MOST_IDLE_PLANS = 6
_MOST_SPECS = 256


class Host(NamedTuple):
    #: ``"v1"``, ``"v2"``, or None if the host gives this process no cgroup.
    cgroup: str | None
    rootless: bool
    #: Of memory, pids, cpu, cpuacct, freezer and io.
    controllers: frozenset[str]


class _Runtime:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = _thread.RLock()
        self.cgroups: dict[str | None, Cgroups] = {}
        self.own_cgroups, self.own_scratch = OwnedDirectories(), OwnedDirectories()
        self.scratch: dict[bool, str] = {}
        #: The least recently used comes first.
        self.plans: dict[Spec, Plan] = {}
        #: Plans that are out of date, but still have jails in use.
        self.retired: list[Plan] = []
        self.resolved: dict[Spec, tuple[Spec, Limits]] = {}
        self.closers: list[Callable[[], None]] = []
        self._forwarder: Forwarder | None = None
        atexit.register(self.close)

    def cgroups_below(self, chosen: str | None) -> Cgroups:
        if chosen not in self.cgroups:
            if host.in_jail():
                raise JailError(
                    "cannot start a jail inside a jail. Fix: start it from a test that is not jailed."
                )
            host.identity()
            self.cgroups[chosen] = acquire(chosen, self.own_cgroups)
        return self.cgroups[chosen]

    def plan_for(self, spec: Spec) -> tuple[Plan, Limits]:
        if spec not in self.resolved:
            if len(self.resolved) > _MOST_SPECS:
                self.resolved.clear()
            settings = spec.settings
            limits = limits_for(spec, self.cgroups_below(spec.cgroup))
            if settings.publish and settings.network == "host":
                raise JailError("publish has no use with network='host': the jail's ports are the host's")
            # Only names and paths change a jail's files.
            named = tuple(it for it in settings.connect or () if it.host) or None
            shape = settings.fixed()._replace(
                env=None, pass_env=None, scope=None, connect=named, publish=None
            )
            if any(
                it.inside < 1024 for it in settings.publish or ()
            ):  # the jail has no capability to bind it
                shape = shape._replace(
                    sysctl=(("net.ipv4.ip_unprivileged_port_start", "0"), *(shape.sysctl or ()))
                )
            self.resolved[spec] = (
                spec._replace(settings=shape, adjustable=spec.adjustable or bool(settings.io)),
                limits,
            )
        key, limits = self.resolved[spec]
        plan = self.plans.pop(key, None)
        if plan and not plan.is_current():
            self.retire(plan)
            plan = None
        if not plan:
            for idle in [it for it in self.plans.values() if not it.live][:-_MOST_IDLE_PLANS]:
                self.retire(idle)
            plan = Plan(key, host.identity(), self.cgroups[spec.cgroup])
        self.plans[key] = plan
        return plan, limits

    def retire(self, plan: Plan) -> None:
        self.plans.pop(plan.spec, None)
        if plan.live:
            self.retired.append(plan)
        else:
            plan.close()

    def release(self, plan: Plan) -> None:
        with self.lock:
            plan.live -= 1
            if not plan.live and plan in self.retired:
                self.retired.remove(plan)
                plan.close()

    def forwarder(self) -> Forwarder:
        with self.lock:
            self._forwarder = self._forwarder or Forwarder()
            return self._forwarder

    def close_idle(self) -> None:
        with self.lock:
            for plan in [it for it in self.plans.values() if not it.live]:
                self.retire(plan)
            if not self.plans and not self.retired:
                self._give_back()

    def _give_back(self) -> None:
        while self.closers:
            self.closers.pop()()
        if self._forwarder:
            self._forwarder.close()
            self._forwarder = None
        self.cgroups.clear()
        self.resolved.clear()
        self.own_cgroups.close()

    def close(self) -> None:
        if os.getpid() != self.pid:
            return
        with self.lock:
            plans, self.plans, self.retired = [*self.plans.values(), *self.retired], {}, []
            try:
                for plan in plans:
                    plan.close()
                self._give_back()
            finally:
                self.scratch.clear()
                self.own_scratch.close()


_runtime = _Runtime()


def _current() -> _Runtime:
    """A fork starts afresh, and leaves its parent's helpers alone."""
    global _runtime
    if _runtime.pid != os.getpid():
        _runtime = _Runtime()
    return _runtime


def open_jail(spec: Spec) -> OpenJail:
    """A jail that nothing has used. Raises HostError if this host cannot give what the spec asks for."""
    runtime = _current()
    with runtime.lock:
        try:
            plan, limits = runtime.plan_for(spec)
            try:
                order = plan.take(limits)
            except JailError:  # its helper is dead, so the next call needs a new one
                runtime.retire(plan)
                raise
        except OSError as error:
            raise failure("prepare a jail", str(error.filename or ""), error.errno or 0) from error
        plan.live += 1
    return OpenJail(spec, limits, plan, order, runtime)


def describe_host(cgroup: str | None = None) -> Host:
    runtime = _current()
    with runtime.lock:
        cgroups = runtime.cgroups_below(cgroup)
    return Host(cgroups.version if cgroups.fds else None, host.identity().rootless, frozenset(cgroups.fds))


def describe_limits(spec: Spec) -> Limits:
    """The limits that the spec's jails would have here."""
    runtime = _current()
    with runtime.lock:
        return limits_for(spec, runtime.cgroups_below(spec.cgroup))


def scratch_directory(*, in_memory: bool = False) -> str:
    """A private directory that lasts as long as this process, even if it is killed."""
    runtime = _current()
    with runtime.lock:
        if in_memory not in runtime.scratch:
            parents = [cleanup.scratch_parent(in_memory=in_memory)]
            cleanup.remove_stale_in(parents)
            [path] = runtime.own_scratch.declare(parents)
            runtime.own_scratch.claim(path, 0o700)
            runtime.scratch[in_memory] = path
        return runtime.scratch[in_memory]


def on_close(closer: Callable[[], None]) -> None:
    """Call ``closer`` when the helper processes are ended."""
    _current().closers.append(closer)


def close_idle() -> None:
    """End the helper processes and remove the cgroups now, as far as no open jail needs them."""
    _current().close_idle()


def close_all() -> None:
    """Do now what the end of the process would: end open jails too, and remove the scratch directories."""
    _current().close()
