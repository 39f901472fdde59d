"""The steps by which a new process gives up everything that a jail may not have."""

import resource
import struct

from pytest_jail.errors import HostError
from pytest_jail.native import linux
from pytest_jail.native.libseccomp import Rule
from pytest_jail.native.steps import Inline, Record, Step, call
from pytest_jail.sandbox import host
from pytest_jail.sandbox.host import Identity
from pytest_jail.sandbox.host.helper import write_steps
from pytest_jail.sandbox.processes.seccomp import compile_default, compile_filter, set_id_filter
from pytest_jail.settings import Settings
from pytest_jail.values import CAPABILITIES, RLIMITS, UNLIMITED, Rlimit, User


def jail_user(settings: Settings, identity: Identity) -> User:
    user = settings.user or User(identity.uid, identity.gid)
    if identity.rootless and set(user.groups) - {user.gid}:
        raise HostError(
            "cannot add groups: without root, a jail has one user and one group. "
            "Fix: run as root, or leave additionalGids out."
        )
    return user


def bounded(name: str, bound: int) -> Rlimit:
    """A limit no looser than the caller's own."""
    soft, hard = (it % 2**64 for it in resource.getrlimit(RLIMITS.index(name)))
    return Rlimit(name, min(soft, bound), min(hard, bound))


def resource_steps(settings: Settings, defaults: list[Rlimit]) -> list[Step]:
    # One byte is too little for a core file, and is also what stops the host's crash handler from running.
    core = Rlimit("CORE", *[bounded("CORE", 1).hard] * 2)
    limits = {limit.name: limit for limit in (core, *defaults, *(settings.rlimits or ()))}
    return [
        call(
            "prlimit64",
            0,
            RLIMITS.index(name),
            Record((soft, hard)),
            to="set an rlimit",
            on=f"{name}={'unlimited' if hard == UNLIMITED else hard}; a hard limit cannot be raised",
        )
        for name, soft, hard in limits.values()
    ]


def score_steps(settings: Settings) -> list[Step]:
    if settings.oom_score_adj is None:
        return []
    value = str(settings.oom_score_adj)
    return write_steps(linux.AT_FDCWD, "/proc/self/oom_score_adj", value, f"set oom_score_adj to {value}")


def surrender_steps(settings: Settings, identity: Identity, has_namespaces: bool) -> list[Step]:
    """A process that cannot empty its bounding set gains nothing from it either, under no_new_privs."""
    names = settings.capabilities or ()
    kept = [CAPABILITIES.index(name) for name in names]
    last = int(host.read("/proc/sys/kernel/cap_last_cap"))
    steps = [
        call("prctl", linux.PR_CAPBSET_DROP, it, to="drop a capability")
        for it in range(last + 1)
        if it not in kept and (has_namespaces or identity.has("SETPCAP"))
    ]
    user = jail_user(settings, identity)
    if not identity.rootless and (has_namespaces or identity.has("SETGID")):
        groups = struct.pack(f"{len(user.groups)}I", *user.groups)
        steps.append(call("setgroups", len(user.groups), groups, to="set the groups"))
        if settings.user:
            steps += [
                call("prctl", linux.PR_SET_KEEPCAPS, 1),
                call("setresgid", *[user.gid] * 3, to="change the group", on=str(user.gid)),
                call("setresuid", *[user.uid] * 3, to="change the user", on=str(user.uid)),
            ]
    high, low = divmod(sum(1 << it for it in kept), 2**32)
    header = struct.pack("Ii", linux.CAPABILITY_VERSION_3, 0)
    # Root regains what it may have at each exec. Anyone else needs the inheritable and ambient sets.
    passed_on = user.uid != 0
    sets = struct.pack("6I", low, low, low * passed_on, high, high, high * passed_on)
    steps.append(call("capset", header, sets, to="keep capabilities", on=", ".join(names)))
    if passed_on:
        steps += [call("prctl", linux.PR_CAP_AMBIENT, linux.PR_CAP_AMBIENT_RAISE, it) for it in kept]
    steps.append(call("prctl", linux.PR_SET_NO_NEW_PRIVS, 1))
    return steps


def bpf_program(code: bytes) -> Record:
    return Record((Inline(struct.pack("H6x", len(code) // 8)), code))


def _loading(code: bytes) -> Step:
    mode, flags = linux.SECCOMP_SET_MODE_FILTER, linux.SECCOMP_FILTER_FLAG_SPEC_ALLOW
    return call("seccomp", mode, flags, bpf_program(code), to="load the seccomp filter")


def denying_steps(denied: tuple[Rule, ...]) -> list[Step]:
    """The default filter and these rules, for a jail that relies on both whatever its settings say."""
    return (
        [call("prctl", linux.PR_SET_NO_NEW_PRIVS, 1), _loading(compile_default((), denied))] if denied else []
    )


def filter_steps(settings: Settings, identity: Identity, has_default: bool) -> list[Step]:
    capabilities, is_default = settings.capabilities or (), settings.seccomp in (None, "default")
    filters = [] if has_default and is_default else [compile_filter(settings.seccomp, capabilities)]
    writes_to_host = any(mount.writable for mount in settings.mounts or ())
    if writes_to_host and not identity.rootless and "FSETID" not in capabilities:
        # First, since a profile may forbid loading another filter.
        filters.insert(0, set_id_filter())
    return [_loading(code) for code in filters if code]


def init_steps(identity: Identity) -> list[Step]:
    """Keep the init's rlimits from a jail that has its uid, whatever the filter allows.

    The kernel lets a process change another's limits only if that one's three gids all equal its own. A
    fork can then join the init's namespaces only with CAP_SYS_PTRACE.
    """
    if identity.rootless or not identity.has("SYS_PTRACE"):
        return []
    return [call("setresgid", -1, -1, host.NOBODY, to="change the group")]
