"""Every setting, defined once.

A field of ``Settings`` yields the marker keyword, the pytest flag and ini key, the keyword of
``Jail``, the flag of ``pytest-jail run`` and ``grade``, and the row in the manual.
"""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from pytest_jail import values
from pytest_jail.errors import SettingError
from pytest_jail.values import Mount, Published, Rlimit, Service, User

DEFAULT_PIDS = 1024
DEFAULT_OUTPUT = 64 << 20


class Definition:
    """How a setting is parsed and described."""

    def __init__(
        self,
        parse: Callable[[object, str], object],
        metavar: str,
        help: str,
        default: str = "none",
        *,
        many: bool = False,
        adjustable: bool = False,
        pytest_only: bool = False,
        commands_only: bool = False,
    ) -> None:
        self.parse = parse
        self.metavar = metavar
        self.help = help
        #: The default, in words.
        self.default = default
        #: Its flag can be repeated, and its ini key takes one item a line.
        self.many = many
        #: It can change while a jail lives. Any other setting needs a new jail.
        self.adjustable = adjustable
        self.pytest_only = pytest_only
        #: It is for ``Jail`` and ``pytest-jail run``, and not for tests or grading.
        self.commands_only = commands_only


class Settings(NamedTuple):
    """Checked settings. None means that nobody asked, so the default applies."""

    memory: Annotated[
        int | None,
        Definition(
            values.memory,
            "SIZE",
            "memory and swap, such as 256m or 1.5G",
            "half of what the caller may use, shared among xdist's workers",
            adjustable=True,
        ),
    ] = None
    cpus: Annotated[
        float | None,
        Definition(values.cores, "CORES", "CPU quota, such as 0.5 or 2", "no quota", adjustable=True),
    ] = None
    pids: Annotated[
        int | None,
        Definition(
            values.integer(1, 2**22), "N", "processes and threads", str(DEFAULT_PIDS), adjustable=True
        ),
    ] = None
    timeout: Annotated[
        float | None,
        Definition(values.seconds, "TIME", "wall-clock time, such as 10, 500ms or 2m", adjustable=True),
    ] = None
    cpu_time: Annotated[
        float | None,
        Definition(values.seconds, "TIME", "CPU time of all processes together", adjustable=True),
    ] = None
    disk: Annotated[
        int | None,
        Definition(
            values.size,
            "SIZE",
            "all that the jail writes, :rw mounts aside",
            "bounded by memory",
            adjustable=True,
        ),
    ] = None
    output: Annotated[
        int | None,
        Definition(
            values.size, "SIZE", "stdout and stderr together", f"{DEFAULT_OUTPUT >> 20}m", adjustable=True
        ),
    ] = None
    io: Annotated[
        int | None,
        Definition(
            values.size, "SIZE", "bytes a second read from or written to a mounted disk", adjustable=True
        ),
    ] = None
    rootfs: Annotated[
        str | None,
        Definition(
            values.rootfs,
            "PATH|docker://IMAGE",
            "the root: a directory, tarball, OCI image layout, docker save archive or registry's image",
            "the host's system directories",
        ),
    ] = None
    python: Annotated[
        str | None,
        Definition(
            values.interpreter,
            "COMMAND",
            "the interpreter in the jail that runs pytest; it implies the worker scope",
            "the host's",
            pytest_only=True,
        ),
    ] = None
    mounts: Annotated[
        tuple[Mount, ...] | None,
        Definition(
            values.mounts, "SOURCE:TARGET[:rw]", "a host path to show, read-only unless :rw", many=True
        ),
    ] = None
    network: Annotated[
        str | None,
        Definition(values.choice("none", "host"), "none|host", "a private loopback, or the host's network"),
    ] = None
    connect: Annotated[
        tuple[Service, ...] | None,
        Definition(
            values.services,
            "PORT|HOST:PORT|SOCKET",
            "a service of the host's that the jail may reach",
            "those of a test's wide fixtures",
            many=True,
        ),
    ] = None
    publish: Annotated[
        tuple[Published, ...] | None,
        Definition(
            values.published,
            "HOST_PORT:PORT",
            "a port of the host's loopback that leads into the jail",
            many=True,
            commands_only=True,
        ),
    ] = None
    hostname: Annotated[
        str | None, Definition(values.hostname, "NAME", "the host name", "jail- and 8 hex digits")
    ] = None
    env: Annotated[
        tuple[tuple[str, str], ...] | None,
        Definition(values.environment, "NAME=VALUE", "a variable to set", many=True),
    ] = None
    pass_env: Annotated[
        tuple[str, ...] | None,
        Definition(
            values.patterns,
            "PATTERN",
            "a variable to let in, such as DATABASE_URL or AWS_*",
            "a harmless set",
            many=True,
        ),
    ] = None
    withhold: Annotated[
        tuple[str, ...] | None,
        Definition(
            values.withheld,
            "PATTERN|PATH|PORT",
            "a variable, host path or host port that the jail is meant to lack",
            many=True,
        ),
    ] = None
    user: Annotated[
        User | None, Definition(values.user, "UID[:GID]", "the user and group to run as", "the caller's")
    ] = None
    capabilities: Annotated[
        tuple[str, ...] | None,
        Definition(values.capabilities, "NAME", "a capability to keep, such as CAP_NET_RAW", many=True),
    ] = None
    rlimits: Annotated[
        tuple[Rlimit, ...] | None,
        Definition(
            values.rlimits,
            "NAME=SOFT[:HARD]",
            "a resource limit, such as nofile=256",
            "the caller's, with no core dumps",
            many=True,
        ),
    ] = None
    sysctl: Annotated[
        tuple[tuple[str, str], ...] | None,
        Definition(values.sysctls, "NAME=VALUE", "a kernel parameter of the jail's namespaces", many=True),
    ] = None
    oom_score_adj: Annotated[
        int | None,
        Definition(
            values.integer(-999, 1000),
            "N",
            "how readily the kernel kills the jail's processes",
            "the caller's",
        ),
    ] = None
    seccomp: Annotated[
        str | None,
        Definition(
            values.seccomp, "default|none|PATH", "the system-call filter: a Docker or OCI profile", "default"
        ),
    ] = None
    isolation: Annotated[
        str | None,
        Definition(
            values.choice("auto", "namespaces", "landlock", "user"),
            "auto|namespaces|landlock|user",
            "what keeps the jail from the host",
            "auto",
        ),
    ] = None
    on_throttle: Annotated[
        str | None,
        Definition(
            values.choice("report", "fail"),
            "report|fail",
            "what being held back by cpus does to a pass",
            "report",
            adjustable=True,
        ),
    ] = None
    strict: Annotated[
        bool | None,
        Definition(
            values.switch,
            "",
            "fail a test that leaks a process, changes a project file or is refused the network",
            "off",
            adjustable=True,
            pytest_only=True,
        ),
    ] = None
    scope: Annotated[
        str | None,
        Definition(
            values.choice("auto", "test", "module", "worker"),
            "auto|test|module|worker",
            "what shares one jail",
            "auto",
            pytest_only=True,
        ),
    ] = None

    def over(self, lower: "Settings") -> "Settings":
        """These settings, with ``lower``'s wherever these are silent."""
        pairs: Any = zip(self, lower, strict=True)
        return Settings(*(theirs if mine is None else mine for mine, theirs in pairs))

    def reaches_host(self) -> bool:
        """Whether what a jail does can have an effect outside it."""
        return self.network == "host" or bool(self.connect) or any(it.writable for it in self.mounts or ())

    def fixed(self) -> "Settings":
        """Only the settings that cannot change while a jail lives."""
        return self._replace(**_NO_ADJUSTABLES)


DEFINITIONS: dict[str, Definition] = {
    name: annotation.__metadata__[0] for name, annotation in Settings.__annotations__.items()
}
FOR_TESTS = {name: it for name, it in DEFINITIONS.items() if not it.commands_only}
_NO_ADJUSTABLES: dict[str, Any] = {name: None for name, it in DEFINITIONS.items() if it.adjustable}

#: What untrusted modules get wherever nobody asked for something else. A host may lack ``cpus``.
UNTRUSTED = Settings(memory=512 << 20, cpus=1.0, pids=64, cpu_time=10.0, timeout=30.0, output=1 << 20)


def parse_settings(
    given: Mapping[str, object], base: str | os.PathLike[str] | None = None, *, in_pytest: bool = False
) -> Settings:
    """Check keywords, flags or ini values. Relative paths start at ``base``, or else here."""
    folder = os.path.abspath(base or ".")
    known = FOR_TESTS if in_pytest else [name for name, it in DEFINITIONS.items() if not it.pytest_only]
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        if name not in known:
            raise SettingError(f"unknown setting {name!r}; {values.suggest(name, known)}")
        if value is not None:
            try:
                parsed[name] = DEFINITIONS[name].parse(value, folder)
            except ValueError as error:
                raise SettingError(f"{name}={value!r}: {error}") from None
    return Settings(**parsed)
