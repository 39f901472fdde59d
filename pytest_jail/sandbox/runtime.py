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
from pytest_jail.sandbox.host.failures import failure, is_passing
from pytest_jail.sandbox.host.owned_directories import OwnedDirectories
from pytest_jail.sandbox.limits import limits_for
from pytest_jail.sandbox.namespace_plan import NamespacePlan
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.plan import Plan
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import UNTRUSTED, Settings
from pytest_jail.verdicts import Limits
lazy from pytest_jail.sandbox.isolation import without_namespaces
lazy from pytest_jail.sandbox.monitor.orders import Monitor
lazy from pytest_jail.sandbox.network.gates import Forwarder
lazy from pytest_jail.sandbox.restricted.restricted_jail import RestrictedJail
lazy from pytest_jail.sandbox.restricted.restricted_plan import RestrictedPlan

_MOST_IDLE_PLANS = 6
_MOST_SPECS = 256


class Host(NamedTuple):
    #: ``"v1"``, ``"v2"``, or None if the host gives this process no cgroup.
    cgroup: str | None
    rootless: bool
    #: Of memory, pids, cpu, cpuacct, freezer and io.
    controllers: frozenset[str]
    #: What the spec's jails get, and why that is not namespaces, if the host has refused those.
    isolation: str
    obstacle: str | None

    def facts(self) -> dict[str, object]:
        """For reports."""
        enforcer = "cgroup" if "memory" in self.controllers else "supervisor"
        return {
            "cgroup": self.cgroup,
            "rootless": self.rootless,
            "isolation": self.isolation,
            "memory_enforced_by": enforcer,
        }

    def summary(self) -> str:
        words = [self.isolation] * (self.isolation != "namespaces")
        words.append(f"cgroup {self.cgroup}" if self.cgroup else "no cgroup")
        meters = {"memory": "memory", "cpuacct": "cpu_time", "pids": "pids"}
        if supervised := [
            limit for controller, limit in meters.items() if controller not in self.controllers
        ]:
            words[-1] += f" (the supervisor enforces {', '.join(supervised)})"
        return ", ".join([*words, "rootless" if self.rootless else "root"])


class _Runtime:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = _thread.RLock()
        self.cgroups: dict[str | None, Cgroups] = {}
        self.own_cgroups = OwnedDirectories(cleanup.CGROUP_PREFIX)
        self.own_scratch = OwnedDirectories(cleanup.SCRATCH_PREFIX)
        self.scratch: dict[tuple[bool, int], str] = {}
        #: Whether this host gives namespaces, once that is known, and the error if not.
        self.has_namespaces: bool | None = None
        self.obstacle: str | None = None
        self._monitor: Monitor | None = None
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

    def isolation_for(self, spec: Spec) -> str:
        """Until the host is known to refuse namespaces, "auto" stands for them."""
        asked = spec.settings.isolation or "auto"
        if asked == "namespaces" or (asked == "auto" and self.has_namespaces is not False):
            return "namespaces"
        return without_namespaces(spec, self.obstacle if asked == "auto" else None)

    def try_namespaces(self, cgroup: str | None) -> None:
        """With the plainest jail, so that no setting is to blame."""
        if self.has_namespaces is None:
            self.cgroups_below(cgroup)
            try:
                self.open(Spec(Settings(isolation="namespaces"), python=False, cgroup=cgroup)).close()
            except JailError as error:
                if is_passing(error):
                    raise
                self.has_namespaces, self.obstacle = False, str(error)
                self.resolved.clear()
            for plan in [it for it in self.plans.values() if not it.live and not it.spec.python]:
                self.retire(plan)

    def open(self, spec: Spec) -> OpenJail:
        try:
            with self.lock:
                plan, limits = self.plan_for(spec)
                try:
                    order = plan.take(limits)
                except JailError:  # its helper is dead, so the next call needs a new one
                    self.retire(plan)
                    raise
                plan.live += 1
            jail = (RestrictedJail if plan.folder else OpenJail)(spec, limits, plan, order, self)
        except OSError as error:
            raise failure("prepare a jail", str(error.filename or ""), error.errno or 0) from error
        self.has_namespaces = self.has_namespaces if plan.folder else True
        return jail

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
                env=None,
                pass_env=None,
                scope=None,
                connect=named,
                publish=None,
                isolation=self.isolation_for(spec),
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
            parts = key, host.identity(), self.cgroups[spec.cgroup]
            if key.settings.isolation == "namespaces":
                plan = NamespacePlan(*parts)
            else:
                self.monitor()  # which starts up meanwhile
                plan = RestrictedPlan(*parts, scratch_directory(mode=0o711))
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

    def monitor(self) -> Monitor:
        with self.lock:
            if self._monitor and self._monitor.is_dead():  # its jails hold it until they are closed
                self.closers.append(self._monitor.close)
                self._monitor = None
            self._monitor = self._monitor or Monitor()
            return self._monitor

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
        if self._monitor:
            self._monitor.close()
            self._monitor = None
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
    try:
        return runtime.open(spec)
    except JailError as error:
        if (
            is_passing(error)
            or runtime.has_namespaces is not None
            or spec.settings.isolation not in (None, "auto")
        ):
            raise
        with runtime.lock:
            runtime.try_namespaces(spec.cgroup)
        if runtime.has_namespaces:
            raise
    return runtime.open(spec)


def describe_host(spec: Spec) -> Host:
    """What the spec's jails get here. Raises HostError if they get no isolation."""
    runtime = _current()
    with runtime.lock:
        cgroups = runtime.cgroups_below(spec.cgroup)
        if is_chosen := spec.settings.isolation in (None, "auto"):
            runtime.try_namespaces(spec.cgroup)
        isolation = runtime.isolation_for(spec)
    rootless = host.identity().rootless if isolation == "namespaces" else os.geteuid() != 0
    version, obstacle = cgroups.version if cgroups.fds else None, runtime.obstacle if is_chosen else None
    return Host(version, rootless, frozenset(cgroups.fds), isolation, obstacle)


def for_untrusted_code(settings: Settings, cgroup: str | None) -> Settings:
    """Add the stricter defaults. Nobody has asked for their quota, so a host need not have it."""
    runtime = _current()
    with runtime.lock:
        has_quota = "cpu" in runtime.cgroups_below(cgroup).fds
    return settings.over(UNTRUSTED if has_quota else UNTRUSTED._replace(cpus=None))


def describe_limits(spec: Spec) -> Limits:
    """The limits that the spec's jails would have here."""
    runtime = _current()
    with runtime.lock:
        return limits_for(spec, runtime.cgroups_below(spec.cgroup))


def scratch_directory(*, in_memory: bool = False, mode: int = 0o700) -> str:
    """A private directory that lasts as long as this process, even if it is killed."""
    runtime = _current()
    with runtime.lock:
        if (in_memory, mode) not in runtime.scratch:
            parents = [cleanup.scratch_parent(in_memory=in_memory)]
            cleanup.remove_stale_in(parents)
            [path] = runtime.own_scratch.declare(parents)
            os.fchmod(runtime.own_scratch.claim(path, mode), mode)
            runtime.scratch[in_memory, mode] = path
        return runtime.scratch[in_memory, mode]


def on_close(closer: Callable[[], None]) -> None:
    """Call ``closer`` when the helper processes are ended."""
    _current().closers.append(closer)


def close_idle() -> None:
    """End the helper processes and remove the cgroups now, as far as no open jail needs them."""
    _current().close_idle()


def close_all() -> None:
    """Do now what the end of the process would: end open jails too, and remove the scratch directories."""
    _current().close()
