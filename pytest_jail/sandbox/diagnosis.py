"""Why a step of building a jail failed on this host: the one likely cause, and its fix."""

import os
import re
import sys
from errno import EACCES, EAGAIN, EINVAL, ENODEV, ENOSPC, ENOSYS, EPERM, EROFS, EUSERS

from pytest_jail.sandbox.cgroups import systemd

_CGROUPS = "/sys/fs/cgroup"
_CAP_SYS_ADMIN = 21
_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_V1_HIERARCHIES = ("memory", "cpu", "cpuacct", "pids", "freezer", "blkio")
_PRIVILEGED = "start the container with `--privileged` (Kubernetes, GitLab's runner: `privileged: true`)"
_UNCONFINED = (
    f"{_PRIVILEGED}. For jails without resource limits, `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined` is enough"
)


def explain(operation: str, errno: int) -> str:
    """Such as ``Cause: ... Fix: ...`` for the step "mount proc", or nothing when no cause is known."""
    if "swap" in operation:
        found = _swap()
    elif controller := re.search(r"(\w+) controller", operation):
        found = _controller(controller[1])
    elif "cgroup" in operation and "mount" not in operation:
        found = _cgroup(errno)
    else:
        found = _namespaces(operation, errno)
    return "Cause: {}. Fix: {}.".format(*found) if found else ""


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip("\0\n ")
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return _read(f"/proc/sys/{name.replace('.', '/')}")


def _status(field: str) -> str:
    match = re.search(rf"^{field}:\s*(\w+)", _read("/proc/self/status"), re.MULTILINE)
    return match[1] if match else "0"


def _mount_points() -> list[str]:
    return [line.split()[4] for line in _read("/proc/self/mountinfo").splitlines()]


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
    privileged = int(_status("CapEff"), 16) >> _CAP_SYS_ADMIN & 1
    if "namespace" in operation and not privileged:
        if _status("Seccomp") == "2":
            if _in_container():
                return "the container's seccomp profile forbids new namespaces", _UNCONFINED
            return (
                "a seccomp filter forbids new namespaces here, as it does inside another jail",
                "run outside that jail or sandbox; in a systemd unit, remove `RestrictNamespaces=`",
            )
        if _sysctl(name := "kernel.unprivileged_userns_clone") == "0":
            return f"{name} is 0, so only root may create user namespaces", _set_sysctl(name, 1)
        if "/" not in (points := _mount_points()) and points:
            return "this process is in a chroot", "enter that tree with `systemd-nspawn` or `bwrap`"
    if "proc" in operation:
        covered = [it for it in _mount_points() if it.startswith("/proc/") and "binfmt_misc" not in it]
        if covered:
            cause = f"{covered[0]} is masked, so the kernel refuses a fresh /proc that would uncover it"
            return cause, _UNCONFINED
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


def _own_cgroups() -> dict[str, str]:
    """This process's cgroup directory for each v1 controller, and under "" for v2."""
    directories = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        directories.update(dict.fromkeys(names.split(","), os.path.normpath(f"{_CGROUPS}/{names}/{path}")))
    return directories


def _unified() -> bool:
    return os.path.exists(f"{_CGROUPS}/cgroup.controllers")


def _cgroup(errno: int) -> tuple[str, str] | None:
    hierarchy = _CGROUPS if _unified() else f"{_CGROUPS}/memory"
    if not os.path.exists(f"{hierarchy}/cgroup.procs"):
        mount = f"`sudo mount -t cgroup2 none {_CGROUPS}`"
        return f"no cgroup file system is mounted at {_CGROUPS}", _PRIVILEGED if _in_container() else mount
    if errno == EROFS or os.statvfs(hierarchy).f_flag & os.ST_RDONLY:
        remount = f"`sudo mount -o remount,bind,rw {hierarchy}`"
        return f"{hierarchy} is mounted read-only", _PRIVILEGED if _in_container() else remount
    if errno == EAGAIN:
        return "a cgroup above this one allows no more below it", "raise its cgroup.max.descendants and depth"
    if (uid := os.geteuid()) == 0:
        return None
    if not _unified():
        own = _own_cgroups()
        paths = dict.fromkeys(f"{own[name]}/jails" for name in _V1_HIERARCHIES if name in own)
        return (
            f"this host has cgroup v1, and no cgroup is delegated to uid {uid}",
            f"run as root, or in this shell: `for d in {' '.join(paths)}; do sudo mkdir -p $d && "
            f"sudo chown -R {uid} $d && echo $$ > $d/cgroup.procs; done`",
        )
    if systemd.is_init():
        cause = f"no cgroup is delegated to uid {uid}, and "
        if not os.path.exists(f"/run/user/{uid}/systemd"):
            return f"{cause}that user's systemd is not running", f"`sudo loginctl enable-linger {uid}`"
        if not os.path.exists(f"/run/user/{uid}/bus"):
            return (
                f"{cause}that user's systemd has no D-Bus",
                f"`sudo apt-get install dbus-user-session && sudo systemctl restart user@{uid}`",
            )
        return (
            f"{cause}that user's systemd gave no scope",
            f"start the run under `sudo systemd-run --scope --uid={uid} -p Delegate=yes`",
        )
    return (
        f"no cgroup is delegated to uid {uid}, and there is no systemd to ask",
        f"run as root, or in this shell: `d={_CGROUPS}/jails; sudo mkdir -p $d && sudo chown -R {uid} $d && "
        "echo $$ | sudo tee $d/cgroup.procs`",
    )


def _controller(name: str) -> tuple[str, str] | None:
    own = _own_cgroups()
    if not _unified():
        name = "blkio" if name == "io" else name
        if name in own or not os.path.exists(f"{_CGROUPS}/memory/cgroup.procs"):
            return _cgroup(EACCES)
        path = f"{_CGROUPS}/{name}"
        return (
            f"the {name} hierarchy is not mounted",
            f"`sudo mkdir -p {path} && sudo mount -t cgroup -o {name} none {path}`",
        )
    # The controller has to be handed down at every level from the root to our cgroup.
    steps = os.path.relpath(own.get("", _CGROUPS), _CGROUPS).split("/")
    levels = [_CGROUPS, *(os.path.join(_CGROUPS, *steps[: depth + 1]) for depth in range(len(steps)))]
    having = [it for it in levels if name in _read(f"{it}/cgroup.controllers").split()]
    if not having:
        if _in_container():
            return f"the container was not given the {name} controller", f"on the host, {_delegate(name)}"
        return (
            f"the kernel has no {name} controller",
            f"boot with `cgroup_enable={name}` and without `cgroup_disable={name}`",
        )
    if having == levels or not os.access(levels[-1], os.W_OK):
        return _cgroup(EACCES)
    if systemd.is_init() and "/user@" in levels[-1]:
        return f"systemd does not delegate the {name} controller to users", _delegate(name)
    files = " ".join(f"{it}/cgroup.subtree_control" for it in levels[len(having) - 1 : -1])
    return f"{having[-1]} does not hand down the {name} controller", f"`echo +{name} | sudo tee {files}`"


def _delegate(name: str) -> str:
    folder = "/etc/systemd/system/user@.service.d"
    return (
        f"`sudo mkdir -p {folder} && printf '[Service]\\nDelegate={name}\\n' | "
        f"sudo tee {folder}/delegate-{name}.conf && sudo systemctl daemon-reload`, then log in again"
    )


def _swap() -> tuple[str, str] | None:
    return (
        "swap is on and the kernel does not account for it, so a jail could outgrow its memory limit",
        "`sudo swapoff -a`, or boot with `swapaccount=1`",
    )
