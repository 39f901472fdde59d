"""An OCI runtime bundle, read into a Spec and a command.

Each field that the runtime specification defines is honoured or refused by name. Fields that it
does not define are ignored, as it requires, and listed so that the caller can warn of them.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_jail import values
from pytest_jail.errors import SettingError
from pytest_jail.sandbox import json_fields
from pytest_jail.sandbox.json_fields import Fields
from pytest_jail.sandbox.spec import Filesystem, Layout, Spec
from pytest_jail.settings import DEFINITIONS, Settings
from pytest_jail.values import Mount

LARGEST_CONFIG = 16 << 20
_DEFAULT_CPU_PERIOD = 100_000
_ALL_MEMORY = 1 << 62
_ALL_PIDS = 1 << 22
_FILESYSTEMS = ("proc", "sysfs", "tmpfs", "devpts", "mqueue", "cgroup")
_ALWAYS_PRIVATE = ("pid", "mount", "ipc", "uts")
_NAMESPACES = (*_ALWAYS_PRIVATE, "network", "user", "cgroup")
_CAPABILITY_SETS = ("bounding", "effective", "permitted", "inheritable", "ambient")
#: What every bind mount of a jail is anyway.
_BIND_OPTIONS = ("bind", "rbind", "rw", "ro", "rro", "nosuid", "nodev", "private", "rprivate", "relatime")
_ASKS_NOTHING: tuple[object, ...] = (None, 0, -1, "", [], {})


class Bundle(NamedTuple):
    spec: Spec
    argv: tuple[str, ...]
    cwd: str
    terminal: bool
    #: Rows and columns.
    console_size: tuple[int, int] | None
    umask: int | None
    #: The fields that the specification does not define, and the capabilities that Linux does not.
    ignored: tuple[str, ...]


class _Section(Fields):
    def __init__(self, fields: object, name: str = "") -> None:
        super().__init__(fields, name)
        self.skipped: list[str] = []

    def refusal(self, key: str, reason: str = "") -> SettingError:
        return SettingError(f"{self.path(key)} cannot be honoured{': ' if reason else ''}{reason}")

    def refuse(self, *keys: str) -> None:
        """Refuse these fields if they ask for anything."""
        self.read.update(keys)
        for key in keys:
            if self.fields.get(key) not in _ASKS_NOTHING:
                raise self.refusal(key)

    def setting(self, key: str, name: str, value: object, base: str = "/") -> Any:
        """Check a field's value with the parser of the setting that it becomes."""
        try:
            return None if value is None else DEFINITIONS[name].parse(value, base)
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def unread(self) -> Iterator[str]:
        yield from super().unread()
        yield from self.skipped


def _absolute(section: _Section, key: str, path: str) -> str:
    if not path.startswith("/"):
        raise section.error(key, f"{path!r} is not an absolute path")
    return path


def _capabilities(process: _Section, uid: int) -> tuple[str, ...]:
    """The one set that the program has after execve under no_new_privs, which is all that a jail keeps."""
    section = process.section("capabilities")
    sets: dict[str, list[str]] = {key: [] for key in _CAPABILITY_SETS}
    for key, known in sets.items():
        for name in section.items(key, str):
            try:
                known += values.capabilities(name, "/")
            except ValueError:  # the specification asks for a warning, as a newer kernel may have it
                section.skipped.append(f"{name} in {section.path(key)}")
    held = set(sets["permitted"])
    if uid == 0:
        held &= {*sets["bounding"], *sets["inheritable"]}
    else:
        held &= {*sets["ambient"]} & {*sets["inheritable"]}
    return tuple(sorted(held))


def _home(rootfs: str, uid: int) -> str:
    """What runc makes HOME when a bundle does not set it."""
    path = os.path.join(rootfs, "etc/passwd")
    if os.path.realpath(path) == path and os.path.isfile(path):  # no link to the host's, and no FIFO
        with suppress(OSError), open(path, "rb") as file:
            for line in os.fsdecode(file.read(LARGEST_CONFIG)).splitlines():
                fields = line.split(":")
                if len(fields) == 7 and fields[2] == str(uid) and "\0" not in line:
                    return fields[5]
    return "/"


def _process_settings(process: _Section, home: str) -> dict[str, Any]:
    process.refuse(
        "commandLine", "apparmorProfile", "selinuxLabel", "scheduler", "ioPriority", "execCPUAffinity"
    )
    if not process.get("noNewPrivileges", bool, True):
        raise process.refusal("noNewPrivileges", "nothing in a jail gains privileges; make it true")
    rlimits = [
        {
            key: entry.get(key, kind, required=True)
            for key, kind in (("type", str), ("soft", int), ("hard", int))
        }
        for entry in process.sections("rlimits")
    ]
    parsed = process.setting("rlimits", "rlimits", rlimits)
    if len(parsed) < len(rlimits):
        raise process.error("rlimits", "lists a type twice")
    return {
        "rlimits": parsed,
        "env": process.setting("env", "env", [f"HOME={home}", *process.items("env", str)]),
        "oom_score_adj": process.setting("oomScoreAdj", "oom_score_adj", process.get("oomScoreAdj", int)),
    }


def _network(linux: _Section) -> str:
    """Check the namespaces. Only the network may be the host's."""
    listed: set[str] = set()
    for namespace in linux.sections("namespaces"):
        kind = namespace.get("type", str, required=True)
        if kind not in _NAMESPACES:
            raise namespace.refusal("type", f"{kind!r} is not one of {', '.join(_NAMESPACES)}")
        if kind in listed:
            raise namespace.error("type", f"{kind} is listed twice")
        namespace.refuse("path")
        listed.add(kind)
    if shared := [kind for kind in _ALWAYS_PRIVATE if kind not in listed]:
        raise linux.refusal("namespaces", f"a jail never shares the host's {shared[0]} namespace; list it")
    return "none" if "network" in listed else "host"


def _check_mappings(linux: _Section, key: str, inside: int, outside: int) -> None:
    wanted = [
        tuple(entry.get(field, int, required=True) for field in ("containerID", "hostID", "size"))
        for entry in linux.sections(key)
    ]
    if wanted and wanted != [(inside, outside, 1)]:
        raise linux.refusal(
            key,
            f"a jail maps only its own user to the caller: containerID {inside}, hostID {outside}, size 1",
        )


def _limit(section: _Section, key: str, unlimited: int | None = None) -> int | None:
    """0 is not given, which leaves the jail's default, and -1 is no limit."""
    limit: int = section.get(key, int, 0)
    return unlimited if limit == -1 else limit or None


def _resources(resources: _Section) -> dict[str, Any]:
    resources.refuse("hugepageLimits", "network", "rdma", "unified")
    resources.section("blockIO").refuse(
        "weight",
        "leafWeight",
        "weightDevice",
        *(f"throttle{way}{unit}Device" for way in ("Read", "Write") for unit in ("Bps", "IOPS")),
    )
    for rule in resources.sections("devices"):
        if rule.get("allow", bool, required=True) or any(
            (rule.get("type", str, "a") not in ("a", ""), rule.get("major", int), rule.get("minor", int))
        ):
            raise rule.refusal("", "a jail has the standard devices and no others")
        rule.get("access", str)

    memory, cpu, pids = (resources.section(key) for key in ("memory", "cpu", "pids"))
    memory.refuse("reservation", "kernel", "kernelTCP", "swappiness", "disableOOMKiller")
    memory.get("useHierarchy", bool)
    memory.get("checkBeforeUpdate", bool)
    limit = _limit(memory, "limit", _ALL_MEMORY)
    if _limit(memory, "swap", _ALL_MEMORY) not in (None, limit or _ALL_MEMORY):
        raise memory.refusal("swap", "a jail's memory limit includes swap; make it equal to limit")
    cpu.refuse("shares", "burst", "realtimeRuntime", "realtimePeriod", "cpus", "mems", "idle")
    quota, period = _limit(cpu, "quota"), _limit(cpu, "period") or _DEFAULT_CPU_PERIOD
    # Here 0 is a limit. Like 1, it lets the command start and create nothing.
    tasks = 1 if pids.get("limit", int) == 0 else _limit(pids, "limit", _ALL_PIDS)
    return {
        "memory": memory.setting("limit", "memory", limit),
        "cpus": cpu.setting("quota", "cpus", quota and quota / period),
        "pids": pids.setting("limit", "pids", tasks),
    }


def _mount(entry: _Section, folder: str) -> Filesystem | Mount:
    entry.refuse("uidMappings", "gidMappings")
    target = os.path.normpath("/" + entry.get("destination", str, required=True).lstrip("/"))
    if target == "/":
        raise entry.refusal("destination", "it would replace the whole root")
    kind, source, options = entry.get("type", str), entry.get("source", str), entry.items("options", str)
    if kind != "bind" and "bind" not in options and "rbind" not in options:
        kind = "cgroup" if kind == "cgroup2" else kind
        if kind not in _FILESYSTEMS:
            raise entry.refusal("type", f"{kind!r} is not a bind mount or one of {', '.join(_FILESYSTEMS)}")
        if kind in ("sysfs", "cgroup") and "ro" not in options:
            raise entry.refusal("options", f"a jail's {kind} is read-only; add ro")
        for option in options:
            if not re.fullmatch(r"[a-z_0-9]+(=[\w%:-]+)?", option, re.ASCII):
                raise entry.error("options", f"{option!r} is not a mount option")
        return Filesystem(kind, target, tuple(options))
    modes = [option for option in options if option in ("ro", "rro", "rw")]
    writable = not modes or modes[-1] == "rw"
    if source == "/sys" and not writable:  # how rootless bundles ask for sysfs
        return Filesystem("sysfs", target, ("nosuid", "noexec", "nodev", "ro"))
    for option in options:
        if option not in _BIND_OPTIONS:
            raise entry.refusal("options", f"a bind mount cannot be {option!r}")
    try:
        return Mount(values.existing_path(source, folder), target, writable)
    except ValueError as error:
        raise entry.error("source", str(error)) from None


def _mounts(config: _Section, folder: str) -> tuple[tuple[Filesystem, ...], tuple[Mount, ...]]:
    filesystems: list[Filesystem] = []
    binds: dict[str, Mount] = {}
    for entry in config.sections("mounts"):
        mount = _mount(entry, folder)
        if isinstance(mount, Mount):
            binds[mount.target] = mount
            continue
        for target in binds:
            if os.path.commonpath([target, mount.target]) in (target, mount.target):
                raise entry.refusal("destination", f"it must come before the bind mount on {target}")
        filesystems.append(mount)
    return tuple(filesystems), tuple(binds.values())


def _console_size(process: _Section) -> tuple[int, int] | None:
    if not process.get("terminal", bool, False):
        process.get("consoleSize", dict)
        return None
    console = process.section("consoleSize")
    size = console.get("height", int, 0), console.get("width", int, 0)
    if not all(0 <= side < 1 << 16 for side in size):
        raise console.error("", "expected a height and a width below 65536")
    return size if all(size) else None


def _translate(config: _Section, folder: str) -> Bundle:
    if not config.get("ociVersion", str, required=True).startswith("1."):
        raise config.refusal("ociVersion", "only version 1 is known")
    config.get("annotations", dict)
    config.refuse("windows", "solaris", "vm", "zos", "freebsd")
    config.section("hooks").refuse(
        "prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"
    )
    root, process = config.section("root", required=True), config.section("process", required=True)
    linux, account = config.section("linux"), process.section("user")
    linux.refuse(
        *("devices", "netDevices", "cgroupsPath", "intelRdt", "memoryPolicy"),
        *("mountLabel", "personality", "timeOffsets"),
    )
    if linux.get("rootfsPropagation", str, "") not in ("", "private", "rprivate"):
        raise linux.refusal("rootfsPropagation", "a jail's mounts are private")

    rootfs = root.setting("path", "rootfs", root.get("path", str, required=True), folder)
    if not os.path.isdir(rootfs):
        raise root.error("path", f"{rootfs} is not a directory")
    account.refuse("username")
    numbers = {key: account.get(key, int, 0) for key in ("uid", "gid")}
    user = account.setting("", "user", numbers | {"additionalGids": account.items("additionalGids", int)})
    _check_mappings(linux, "uidMappings", user.uid, os.geteuid())
    _check_mappings(linux, "gidMappings", user.gid, os.getegid())
    umask = account.get("umask", int)
    if umask is not None and not 0 <= umask <= 0o777:
        raise account.error("umask", "expected 0 to 511")

    sysctl = linux.get("sysctl", dict, {})
    if domain := config.get("domainname", str):
        sysctl = sysctl | {"kernel.domainname": domain}
    filesystems, binds = _mounts(config, folder)
    profile = linux.get("seccomp", dict)
    settings = Settings(
        rootfs=rootfs,
        mounts=binds,
        network=_network(linux),
        hostname=config.setting("hostname", "hostname", config.get("hostname", str) or None),
        user=user,
        capabilities=_capabilities(process, user.uid),
        sysctl=linux.setting("sysctl", "sysctl", sysctl),
        seccomp=None if profile is None else json.dumps(profile),
        **_process_settings(process, _home(rootfs, user.uid)),
        **_resources(linux.section("resources")),
    )
    masked, read_only = (
        tuple(_absolute(linux, key, path) for path in linux.items(key, str))
        for key in ("maskedPaths", "readonlyPaths")
    )
    read_only_root = root.get("readonly", bool, False)
    layout = Layout(filesystems, masked, read_only, read_only_root, write_through=not read_only_root)

    argv = tuple(process.items("args", str))
    if not argv:
        raise process.error("args", "needs at least the program")
    return Bundle(
        Spec(settings, python=False, layout=layout),
        argv,
        _absolute(process, "cwd", process.get("cwd", str, required=True)),
        process.get("terminal", bool, False),
        _console_size(process),
        umask,
        tuple(config.unread()),
    )


def read_bundle(folder: str) -> Bundle:
    """Read ``folder/config.json``. Raises SettingError, naming the field at fault."""
    path = os.path.join(folder, "config.json")
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_CONFIG + 1)
        return _translate(_Section(json_fields.load(content, LARGEST_CONFIG)), os.path.abspath(folder))
    except OSError as error:
        raise SettingError(f"{folder} is not a bundle: {path}: {error.strerror}") from None
    except SettingError as error:
        raise SettingError(f"{path}: {error}") from None
