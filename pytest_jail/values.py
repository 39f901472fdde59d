"""Parsers for the kinds of value that settings take.

Each takes a Python value from a marker, keyword or TOML file, or text from a flag or ini file,
and raises ValueError saying what it expected.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from pytest_jail.image_names import SCHEME, is_remote, parse_name

_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)"
_SIZE_UNITS = {"": 1, "b": 1} | {
    letter + suffix: 1024**power for power, letter in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
}
_TIME_UNITS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_LARGEST = 2**62
_LONGEST_SECONDS = 10**8

UNLIMITED = 2**64 - 1
#: In the kernel's order, so that a name's index is its number.
CAPABILITIES = tuple(
    "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE "  # noqa: SIM905
    "NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT "
    "SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE "
    "AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ "
    "PERFMON BPF CHECKPOINT_RESTORE".split()
)
RLIMITS = tuple(
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO "  # noqa: SIM905
    "RTTIME".split()
)
#: Any other sysctl is the whole machine's.
_NAMESPACED_SYSCTL = r"net(\.[\w-]+)+|fs\.mqueue\.\w+|kernel\.(msg\w+|sem|shm\w+|domainname)"


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool = False


class Service(NamedTuple):
    """A TCP port of a host, which is empty for the loopback. Without a port, ``host`` is a socket's path."""

    host: str
    port: int = 0

    def __str__(self) -> str:
        if not (self.host and self.port):
            return self.host or str(self.port)
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Published(NamedTuple):
    outside: int
    inside: int


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


class Rlimit(NamedTuple):
    name: str
    soft: int
    hard: int


def suggest(word: str, known: Iterable[str]) -> str:
    """Name the nearest valid spelling, or else all of them."""
    import difflib

    names = list(known)
    nearest = difflib.get_close_matches(word, names, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"expected one of {', '.join(names)}"


def _quantity(value: object, units: Mapping[str, float], expected: str, largest: int) -> float:
    number: float
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    elif isinstance(value, str) and (match := re.fullmatch(_NUMBER, value.strip().lower())):
        if match[2] not in units:
            raise ValueError(f"unknown unit {match[2]!r}; expected {expected}")
        number = float(match[1]) * units[match[2]]
    else:
        raise ValueError(f"expected {expected}")
    if not number > 0:
        raise ValueError("must be above zero")
    if number > largest:
        raise ValueError(f"must be at most {largest}")
    return number


def size(value: object, base: str) -> int:
    count = int(_quantity(value, _SIZE_UNITS, "a size such as '256m', '1.5G' or 268435456", _LARGEST))
    if count < 1:
        raise ValueError("must be at least one byte")
    return count


def memory(value: object, base: str) -> int:
    count = size(value, base)
    if count < 1 << 20:
        raise ValueError("must be at least 1m; a number with no unit is bytes, so write '256m' for 256 MiB")
    return count


def seconds(value: object, base: str) -> float:
    return float(_quantity(value, _TIME_UNITS, "a time such as 10, '500ms' or '2m'", _LONGEST_SECONDS))


def cores(value: object, base: str) -> float:
    count = float(_quantity(value, {"": 1}, "a number of cores such as 0.5 or 2", 2**16))
    if count < 0.01:
        raise ValueError("must be at least 0.01")
    return count


def _integer(value: object, low: int, high: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,20}", value.strip()):
        value = int(value)
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"expected a whole number from {low} to {high}")
    return value


def integer(low: int, high: int) -> Callable[[object, str], int]:
    return lambda value, base: _integer(value, low, high)


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"expected text, not {value!r}")
    return value


def _choose(word: str, known: Collection[str]) -> str:
    if word not in known:
        raise ValueError(f"{word!r} is unknown; {suggest(word, known)}")
    return word


def switch(value: object, base: str) -> bool:
    word = _choose(str(value).strip().lower(), ("true", "false", "yes", "no", "on", "off", "1", "0"))
    return word in ("true", "yes", "on", "1")


def choice(*words: str) -> Callable[[object, str], str]:
    return lambda value, base: _choose(_text(value).strip().lower(), words)


def existing_path(value: object, base: str) -> str:
    if not (written := _text(value)):
        raise ValueError("expected a path")
    path = os.path.join(base, os.path.expanduser(written))
    if not os.path.exists(path):
        raise ValueError(f"{os.path.normpath(path)} does not exist")
    return os.path.realpath(path)


def rootfs(value: object, base: str) -> str:
    if isinstance(value, str) and is_remote(value):
        parse_name(value)
        return value
    try:
        return existing_path(value, base)
    except ValueError as error:
        if isinstance(value, str) and re.fullmatch(r"\w[\w./-]*(:[\w.-]+)+", value):
            raise ValueError(f"{error}; for an image in a registry, write {SCHEME}{value}") from None
        raise


def interpreter(value: object, base: str) -> str:
    """A name for the jail's PATH, or a path. Symlinks stay, since a virtual environment is found by them."""
    if not (written := _text(value)):
        raise ValueError("expected a name or a path, such as python3")
    return os.path.abspath(os.path.join(base, os.path.expanduser(written))) if "/" in written else written


def seccomp(value: object, base: str) -> str:
    return str(value) if value in ("default", "none") else existing_path(value, base)


def hostname(value: object, base: str) -> str:
    name = _text(value)
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise ValueError("expected up to 64 letters, digits, dots and hyphens")
    return name


def _items(value: object) -> list[object]:
    if isinstance(value, list | tuple | set | frozenset) and not isinstance(value, Mount | Rlimit | Service):
        return list(value)
    return [value]


def _words(value: object) -> list[str]:
    return [word for item in _items(value) for word in _text(item).replace(",", " ").split()]


def _pairs(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(_text(name), item) for name, item in value.items()]
    pairs: list[tuple[str, object]] = []
    for item in _items(value):
        name, equals, rest = _text(item).partition("=")
        if not equals:
            raise ValueError(f"expected NAME=VALUE, not {item!r}")
        pairs.append((name.strip(), rest.lstrip() if name.endswith(" ") else rest))
    return pairs


def _scalar(value: object) -> str:
    return str(value) if type(value) in (int, float) else _text(value)


def mounts(value: object, base: str) -> tuple[Mount, ...]:
    parsed: dict[str, Mount] = {}
    for item in _items(value):
        source, *rest = _text(item).split(":")
        mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "ro"
        if len(rest) > 1:
            raise ValueError(f"expected SOURCE:TARGET or SOURCE:TARGET:rw, not {item!r}")
        path = existing_path(source, base)
        target = rest[0] if rest else os.path.join(base, os.path.expanduser(source))
        if not target.startswith("/"):
            raise ValueError(f"the target of {item!r} must be an absolute path")
        target = os.path.normpath("/" + target.lstrip("/"))
        if target == "/":
            raise ValueError(f"{item!r} would replace the whole root; use rootfs for that")
        mount = Mount(path, target, mode == "rw")
        if parsed.setdefault(target, mount) != mount:
            raise ValueError(f"two mounts have the target {target}")
    return tuple(parsed.values())


def environment(value: object, base: str) -> tuple[tuple[str, str], ...]:
    variables = {name: _scalar(item) for name, item in _pairs(value)}
    for name in variables:
        if not name or "=" in name:
            raise ValueError(f"{name!r} is not a variable's name")
    return tuple(variables.items())


def patterns(value: object, base: str) -> tuple[str, ...]:
    words = _words(value)
    if any("=" in word for word in words):
        raise ValueError("expected names or patterns such as 'AWS_*'; env sets values")
    return tuple(words)


def withheld(value: object, base: str) -> tuple[str, ...]:
    """Take variables' patterns, ports, and paths, which are known by their slash and need not exist."""
    things: list[str] = []
    for text in map(_scalar, _items(value)):
        if "/" in text:
            things.append(os.path.normpath(os.path.join(base, os.path.expanduser(text))))
        else:
            things += (str(_integer(it, 1, 65535)) if it.isdigit() else it for it in patterns(text, base))
    return tuple(things)


def services(value: object, base: str) -> tuple[Service, ...]:
    found: list[Service] = []
    for text in (_scalar(str(it) if isinstance(it, Service) else it) for it in _items(value)):
        if "/" in text and "://" not in text:
            found.append(Service(os.path.normpath(os.path.join(base, os.path.expanduser(text)))))
        else:
            found += map(_tcp_service, _words(text))
    return tuple(dict.fromkeys(found))


def _tcp_service(text: str) -> Service:
    match = re.fullmatch(r"(?:(?:\[([0-9a-f:.]+)\]|(\w[\w.-]*)):)?(\d+)", text.lower(), re.ASCII)
    if not match:
        raise ValueError(
            f"expected a port, HOST:PORT or a socket's path, such as 5432 or db:5432, not {text!r}"
        )
    host = match[1] or match[2] or ""
    return Service("" if host in ("localhost", "0.0.0.0", "::") else host, _integer(match[3], 1, 65535))


def published(value: object, base: str) -> tuple[Published, ...]:
    ports: dict[int, Published] = {}
    for word in (word for item in _items(value) for word in _words(_scalar(item))):
        if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", word, re.ASCII)):
            raise ValueError(f"expected the host's port and the jail's, such as 8080:80, not {word!r}")
        port = Published(*(_integer(it, 1, 65535) for it in (match[1], match[2] or match[1])))
        if ports.setdefault(port.outside, port) != port:
            raise ValueError(f"the host's port {port.outside} is named twice")
    return tuple(ports.values())


def user(value: object, base: str) -> User:
    """Take ``UID``, ``"UID:GID"``, or the OCI object with ``uid``, ``gid`` and ``additionalGids``."""
    numbers: list[object]
    if isinstance(value, Mapping):
        for key in value:
            _choose(_text(key), ("uid", "gid", "additionalGids"))
        uid = value.get("uid")
        numbers = [uid, value.get("gid", uid), *_items(value.get("additionalGids", []))]
    else:
        uid, colon, gid = _scalar(value).partition(":")
        numbers = [uid, gid if colon else uid]
    uid, group, *groups = (_integer(number, 0, 2**32 - 2) for number in numbers)
    return User(uid, group, tuple(groups))


def capabilities(value: object, base: str) -> tuple[str, ...]:
    names = (word.upper().removeprefix("CAP_") for word in _words(value))
    return tuple(sorted({_choose(name, CAPABILITIES) for name in names}))


def rlimits(value: object, base: str) -> tuple[Rlimit, ...]:
    """Take ``{"nofile": 64}``, ``"nofile=64:128"``, or OCI objects with ``type``, ``soft`` and ``hard``."""
    pairs: list[tuple[str, object]] = []
    for item in _items(value):
        if isinstance(item, Mapping) and "type" in item:
            pairs.append((_text(item["type"]), (item.get("soft"), item.get("hard"))))
        else:
            pairs += _pairs(item)
    parsed = {}
    for written, item in pairs:
        name = _choose(written.upper().removeprefix("RLIMIT_"), RLIMITS)
        bounds = [
            UNLIMITED if bound in ("unlimited", "-1", -1) else _integer(bound, 0, UNLIMITED)
            for bound in (item.split(":") if isinstance(item, str) else _items(item))
        ]
        if len(bounds) not in (1, 2) or bounds[0] > bounds[-1]:
            raise ValueError(f"expected {written}=SOFT or {written}=SOFT:HARD, with SOFT at most HARD")
        parsed[name] = Rlimit(name, bounds[0], bounds[-1])
    return tuple(parsed.values())


def sysctls(value: object, base: str) -> tuple[tuple[str, str], ...]:
    parsed = {name.replace("/", "."): _scalar(item) for name, item in _pairs(value)}
    for name in parsed:
        if not re.fullmatch(_NAMESPACED_SYSCTL, name):
            raise ValueError(
                f"{name} is not private to a jail; only net.*, fs.mqueue.*, kernel.msg*, kernel.sem, "
                "kernel.shm* and kernel.domainname are"
            )
    return tuple(parsed.items())
