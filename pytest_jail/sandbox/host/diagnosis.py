"""Why a step of building a jail failed on this host: the one likely cause, and its fix."""

import os
import re
import resource
import shlex
import sys
from errno import EACCES, EAGAIN, EINVAL, EMFILE, ENODEV, ENOSPC, ENOSYS, EPERM, EUSERS

from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups import discovery, systemd
from pytest_jail.values import CAPABILITIES

_CGROUPS = "/sys/fs/cgroup"
_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_V2_CONTROLLERS = {"cpu", "io", "memory", "pids"}
_PRIVILEGED = "start the container with `--privileged` (Kubernetes, GitLab's runner: `privileged: true`)"
_UNCONFINED = (
    f"{_PRIVILEGED}. For an ordinary user, `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined` is enough"
)
_DROP_INS = "/etc/systemd/system/user@.service.d"
_DELEGATE = (
    f"`sudo mkdir -p {_DROP_INS} && printf '[Service]\\nDelegate=cpu io memory pids\\n' | "
    f"sudo tee {_DROP_INS}/delegate.conf && sudo systemctl daemon-reload`, then log in again"
)


def explain(operation: str, errno: int) -> str:
    """Such as ``Cause: ... Fix: ...`` for the step "mount proc", or nothing when no cause is known."""
    if errno == EMFILE:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        found: tuple[str, str] | None = f"only {most} files may be open", f"`ulimit -n {max(2 * most, 1024)}`"
    elif "helper process" in operation and errno == EACCES and _sysctl(name := "vm.memfd_noexec") == "2":
        found = f"{name} is 2, so no program can run from memory", _set_sysctl(name, 1)
    elif controller := re.search(r"(\w+) controller", operation):
        found = _controller(controller[1])
    elif "cgroup" in operation and "mount" not in operation:
        found = _cgroup(errno)
    else:
        found = _namespaces(operation, errno)
    return "Cause: {}. Fix: {}.".format(*found) if found else ""


def _read(path: str) -> str:
    try:
        return host.read(path).decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return _read(f"/proc/sys/{name.replace('.', '/')}")


def _in_container() -> bool:
    markers = ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")
    return any(map(os.path.exists, markers)) or "container" in os.environ


def _set_sysctl(name: str, value: int) -> str:
    return f"`sudo sysctl -w {name}={value}`{' on the host' if _in_container() else ''}"


def _namespaces(operation: str, errno: int) -> tuple[str, str] | None:
    if errno in (ENOSPC, EUSERS) and "namespace" in operation:
        for kind in _NAMESPACES:
            if _sysctl(name := f"user.max_{kind}_namespaces") == "0":
                return f"{name} is 0", _set_sysctl(name, 15000)
        return "a limit on namespaces is used up", "raise the limits that `sysctl user` lists"
    if errno == ENODEV and "overlay" in operation:
        return "the kernel has no overlay file system loaded", "`sudo modprobe overlay`"
    if errno == EINVAL and "namespace" in operation:
        for kind in _NAMESPACES:
            if not os.path.exists(f"/proc/self/ns/{kind}"):
                return f"the kernel was built without {kind} namespaces", "boot a distribution's kernel"
    return _refusal(operation) if errno in (EPERM, EACCES, ENOSYS) else None


def _refusal(operation: str) -> tuple[str, str] | None:
    status = host.fields("/proc/self/status")
    privileged = int(status["CapEff"], 16) >> CAPABILITIES.index("SYS_ADMIN") & 1
    points = [mount.point for mount in host.mount_table()]
    if "namespace" in operation and not privileged:
        if status.get("Seccomp") == "2":
            if _in_container():
                return "the container's seccomp profile forbids new namespaces", _UNCONFINED
            return (
                "a seccomp filter forbids new namespaces here",
                "run outside the sandbox that set it; in a systemd unit, remove `RestrictNamespaces=`",
            )
        if _sysctl(name := "kernel.unprivileged_userns_clone") == "0":
            return f"{name} is 0, so only root may create user namespaces", _set_sysctl(name, 1)
        if "/" not in points:
            return "this process is in a chroot", "enter that tree with `systemd-nspawn` or `bwrap`"
    top = {"mount proc": "/proc", "mount sysfs": "/sys"}.get(operation)
    if top and (covered := host.masked_below(top)):
        return (
            f"{covered[0]} is masked, so the kernel refuses a fresh {top} that would uncover it",
            _UNCONFINED,
        )
    profile = _read("/proc/self/attr/apparmor/current")
    if "mount" in operation and profile.endswith("(enforce)") and _in_container():
        return f"the AppArmor profile {profile.split()[0]} forbids mounts", _UNCONFINED
    # Under this rule the namespace can be created, and then any step in it may be the one that fails.
    if not privileged and _sysctl(name := "kernel.apparmor_restrict_unprivileged_userns") == "1":
        rule = f"profile pytest-jail {os.path.realpath(sys.executable)} flags=(unconfined) {{ userns, }}"
        return (
            "AppArmor gives no capabilities in a user namespace, as on Ubuntu since 24.04",
            f"{_set_sysctl(name, 0)}, or exempt this Python alone: `echo 'abi <abi/4.0>, {rule}' | "
            "sudo tee /etc/apparmor.d/pytest-jail && sudo apparmor_parser -r /etc/apparmor.d/pytest-jail`",
        )
    if "overlay" in operation and not privileged and os.uname().release.startswith("5.10."):
        return "overlays in a user namespace need Linux 5.11", "upgrade the kernel, or run as root"
    return None


def _cgroup(errno: int) -> tuple[str, str] | None:
    version, directories = discovery.locate()
    if not version:
        return "no cgroup file system is mounted", _mount_fix(f"sudo mount -t cgroup2 none {_CGROUPS}")
    own = list(dict.fromkeys(directories.values()))
    if read_only := [discovery.lineage(it)[-1] for it in own if os.statvfs(it).f_flag & os.ST_RDONLY]:
        remount = " && ".join(f"sudo mount -o remount,bind,rw {it}" for it in read_only)
        return "the cgroup file system is read-only", _mount_fix(remount)
    if errno == EAGAIN:
        return "an enclosing cgroup allows no more below it", "raise its cgroup.max.descendants and depth"
    if (uid := os.geteuid()) == 0 or errno not in (0, EACCES, EPERM):
        return None
    cause = f"no cgroup is delegated to uid {uid}"
    if version == "v1":
        paths = " ".join(shlex.quote(f"{it}/jails") for it in own)
        return f"{cause}, and cgroup v1 has no way to ask for one", _by_hand(paths)
    if not systemd.is_init():
        cause, top = f"{cause}, and there is no systemd to ask", discovery.lineage(own[0])[-1]
        # A container's top cgroup hands down no controller until root has moved all its processes.
        if os.path.exists(f"{top}/cgroup.type"):
            return cause, f"run as root, and {_PRIVILEGED}"
        return cause, _by_hand(shlex.quote(f"{top}/jails"))
    if not os.path.exists(f"/run/user/{uid}/systemd"):
        return (
            f"{cause}, whose own systemd is not running",
            f"`sudo loginctl enable-linger {uid} && sudo systemctl start user@{uid}`",
        )
    if not os.path.exists(f"/run/user/{uid}/bus"):
        return (
            f"{cause}, whose own systemd has no D-Bus",
            f"`sudo apt-get install dbus-user-session && sudo systemctl restart user@{uid}`",
        )
    return f"{cause}, whose own systemd gave no scope", f"`sudo systemctl restart user@{uid}`"


def _mount_fix(command: str) -> str:
    # Not every container can be recognised.
    fix = _PRIVILEGED if _in_container() else f"`{command}`; in a container, {_PRIVILEGED}"
    return f"{fix}; or leave such limits unset"


def _by_hand(paths: str) -> str:
    return (
        f"run as root, or in this shell: `for d in {paths}; do sudo mkdir -p $d && "
        f"sudo chown -R {os.geteuid()} $d && echo $$ | sudo tee $d/cgroup.procs; done`"
    )


def _controller(name: str) -> tuple[str, str] | None:
    version, directories = discovery.locate()
    if version == "v1" and name not in directories:
        name = discovery.V1_CONTROLLERS[name]
        return (
            f"the {name} hierarchy is not mounted",
            f"`sudo mkdir -p {_CGROUPS}/{name} && sudo mount -t cgroup -o {name} none {_CGROUPS}/{name}`",
        )
    own = directories.get(name) or directories.get(discovery.UNIFIED)
    if not own or not os.access(own, os.W_OK):
        return _cgroup(EACCES)
    levels = discovery.lineage(own)[::-1]
    offered = [set(_read(f"{it}/cgroup.controllers").split()) & _V2_CONTROLLERS for it in levels]
    if version == "v1" or name in offered[-1]:
        return f"the kernel's {name} controller was built without limits", "boot a distribution's kernel"
    if name not in offered[0]:
        if _in_container():
            return f"the container was not given the {name} controller", f"on the host, {_DELEGATE}"
        return (
            f"the kernel has no {name} controller",
            f"boot with `cgroup_enable={name}` and without `cgroup_disable={name}`",
        )
    # Give one fix for all the controllers that an ancestor does not pass down, so that one change is enough.
    lost = sorted(offered[0] - offered[-1])
    if systemd.is_init() and "/user@" in own:
        return f"systemd does not delegate {', '.join(lost)} to users", _DELEGATE
    withholding = levels[offered.count(offered[0]) - 1 : -1]
    files = " ".join(shlex.quote(f"{it}/cgroup.subtree_control") for it in withholding)
    return (
        f"{withholding[0]} does not hand down {', '.join(lost)}",
        f"`echo +{' +'.join(lost)} | sudo tee {files}`",
    )
