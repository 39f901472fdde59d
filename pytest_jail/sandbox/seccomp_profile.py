"""Reading seccomp profiles: the OCI runtime specification's format, with Docker's and Podman's additions."""

import errno
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from pytest_jail.native import libseccomp
from pytest_jail.native.libseccomp import Comparison, Rule
from pytest_jail.sandbox import strict_json
from pytest_jail.values import suggest

LARGEST_PROFILE = 1 << 20
MOST_RULES = 4096

_ACTIONS = {
    "SCMP_ACT_ALLOW": libseccomp.ALLOW,
    "SCMP_ACT_ERRNO": libseccomp.ERRNO,
    "SCMP_ACT_KILL": libseccomp.KILL_THREAD,
    "SCMP_ACT_KILL_PROCESS": libseccomp.KILL_PROCESS,
    "SCMP_ACT_KILL_THREAD": libseccomp.KILL_THREAD,
    "SCMP_ACT_LOG": libseccomp.LOG,
    "SCMP_ACT_TRACE": libseccomp.TRACE,
    "SCMP_ACT_TRAP": libseccomp.TRAP,
}
_OPERATORS = {
    f"SCMP_CMP_{name}": getattr(libseccomp, name)
    for name in ("NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ")
}
#: Every filter is loaded with the first, and before a second thread exists.
_FLAGS = ("SECCOMP_FILTER_FLAG_SPEC_ALLOW", "SECCOMP_FILTER_FLAG_TSYNC")
#: For each machine: its name in Docker, its own ABI, and the other ABIs that it can run.
_MACHINES = {
    "x86_64": ("amd64", "SCMP_ARCH_X86_64", ("SCMP_ARCH_X86", "SCMP_ARCH_X32")),
    "aarch64": ("arm64", "SCMP_ARCH_AARCH64", ("SCMP_ARCH_ARM",)),
}
_REMARKS = ("comment", "description", "$schema")
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}
_T = TypeVar("_T")


class Profile(NamedTuple):
    default: int
    rules: list[Rule]
    other_abis: list[int]


class _Object:
    """A JSON object that knows its place in the profile, so that every error can name it."""

    def __init__(self, value: object, place: str, known: Collection[str]) -> None:
        self._fields: dict[str, Any] = _expect(value, dict, place or "the top level")
        self._prefix = place and f"{place}."
        for key in self._fields:
            if key not in known and key not in _REMARKS:
                raise ValueError(f"{self._prefix + key!r} is not supported; {suggest(key, known)}")

    def place(self, key: str) -> str:
        return self._prefix + key

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self._fields.get(key)
        if value is not None:
            return _expect(value, kind, self.place(key))
        if default is None:
            raise ValueError(f"{self.place(key)} is missing")
        return default

    def number(self, key: str, largest: int, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if not 0 <= value <= largest:
            raise ValueError(f"{self.place(key)} must be from 0 to {largest}")
        return value

    def choice(self, key: str, meanings: Mapping[str, int]) -> int:
        word = self.get(key, str)
        if word not in meanings:
            raise ValueError(f"{self.place(key)}: {word!r} is not supported; {suggest(word, meanings)}")
        return meanings[word]

    def strings(self, key: str) -> list[str]:
        return [_expect(item, str, f"each of {self.place(key)}") for item in self.get(key, list, [])]

    def child(self, key: str, *known: str) -> "_Object":
        return _Object(self.get(key, dict, {}), self.place(key), known)

    def children(self, key: str, *known: str) -> list["_Object"]:
        items = enumerate(self.get(key, list, []))
        return [_Object(item, f"{self.place(key)}[{index}]", known) for index, item in items]


def _expect(value: object, kind: type[_T], place: str) -> _T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f"{place} must be {_KINDS[kind]}")
    return value


def read_profile(text: bytes, capabilities: tuple[str, ...]) -> Profile:
    """The rules that apply on this machine. ValueError says what is wrong."""
    known = "defaultAction defaultErrno defaultErrnoRet architectures archMap flags syscalls"
    profile = _Object(_load(text), "", known.split())
    default = _action(profile, "defaultAction", "defaultErrno")
    for flag in profile.strings("flags"):
        if flag not in _FLAGS:
            raise ValueError(f"the flag {flag!r} is not supported; remove it")
    rules: list[Rule] = []
    known = "names name action errno errnoRet args includes excludes"
    for entry in profile.children("syscalls", *known.split()):
        for rule in _rules(entry, default, capabilities):
            rules.append(rule)
            if len(rules) > MOST_RULES:
                raise ValueError(f"it has more than {MOST_RULES} rules")
    return Profile(default, rules, _other_abis(profile))


def _load(text: bytes) -> object:
    if len(text) > LARGEST_PROFILE:
        raise ValueError(f"it is larger than {LARGEST_PROFILE >> 20} MiB")
    try:
        document = strict_json.loads(text, _REMARKS)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if isinstance(document, dict) and "ociVersion" in document:
        raise ValueError("it is a bundle's whole config.json; save its linux.seccomp object alone")
    return document


def _action(entry: _Object, key: str, errno_key: str) -> int:
    action = entry.choice(key, _ACTIONS)
    if action not in (libseccomp.ERRNO, libseccomp.TRACE):
        if entry.number(f"{errno_key}Ret", 4094, 0) or entry.get(errno_key, str, ""):
            raise ValueError(
                f"{entry.place(key)} returns no errno; remove {errno_key}Ret or use SCMP_ACT_ERRNO"
            )
        return action
    if entry.get(errno_key, str, ""):
        numbers = {name: getattr(errno, name) for name in dir(errno) if name.startswith("E")}
        return action | entry.choice(errno_key, numbers)
    return action | entry.number(f"{errno_key}Ret", 4094, errno.EPERM)


def _other_abis(profile: _Object) -> list[int]:
    _, native, possible = _MACHINES[os.uname().machine]
    names = profile.strings("architectures")
    for entry in profile.children("archMap", "architecture", "subArchitectures"):
        if entry.get("architecture", str) == native:
            names += entry.strings("subArchitectures")
    for name in names:
        if not name.startswith("SCMP_ARCH_"):
            raise ValueError(f"{name!r} is not an architecture such as {native!r}")
    tokens = (
        libseccomp.architecture(it.removeprefix("SCMP_ARCH_").lower()) for it in possible if it in names
    )
    return [token for token in tokens if token is not None]


def _conditions(entry: _Object, key: str, capabilities: tuple[str, ...]) -> Iterator[bool]:
    """Whether each condition in Docker's ``includes`` or ``excludes`` holds."""
    conditions = entry.child(key, "arches", "caps", "minKernel")
    system = os.uname()
    if arches := conditions.strings("arches"):
        yield _MACHINES[system.machine][0] in arches
    for name in conditions.strings("caps"):
        yield name.upper().removeprefix("CAP_") in capabilities
    if oldest := conditions.get("minKernel", str, ""):
        if not re.fullmatch(r"\d{1,3}\.\d{1,3}", oldest):
            raise ValueError(f"{conditions.place('minKernel')} must be a version such as '5.10'")
        yield _version(system.release) >= _version(oldest)


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)[:2]]


def _rules(entry: _Object, default: int, capabilities: tuple[str, ...]) -> Iterator[Rule]:
    action = _action(entry, "action", "errno")
    names = [name for name in (*entry.strings("names"), entry.get("name", str, "")) if name]
    if not names:
        raise ValueError(f"{entry.place('names')} is missing or empty")
    comparisons = tuple(
        Comparison(
            it.number("index", 5),
            it.choice("op", _OPERATORS),
            it.number("value", 2**64 - 1, 0),
            it.number("valueTwo", 2**64 - 1, 0),
        )
        for it in entry.children("args", "index", "op", "value", "valueTwo")
    )
    # As in runc, tests of one and the same argument make every test an alternative.
    repeats = len({it.argument for it in comparisons}) < len(comparisons)
    alternatives = [(it,) for it in comparisons] if repeats else [comparisons]
    included = all(_conditions(entry, "includes", capabilities))
    if any(_conditions(entry, "excludes", capabilities)) or not included:
        return
    permissive = (libseccomp.ALLOW, libseccomp.LOG)
    for name in names:
        if not re.fullmatch(r"[a-z0-9_]+", name):
            raise ValueError(f"{entry.place('names')}: {name!r} is not a system call's name, such as 'read'")
        if (number := libseccomp.system_call(name)) is not None:
            yield from (Rule(number, action, alternative) for alternative in alternatives)
        elif default in permissive and action not in permissive:
            # Skipping an unknown name is safe only where the default denies it anyway.
            raise ValueError(
                f"{entry.place('names')}: cannot deny {name!r}, which libseccomp does not know; "
                "correct its spelling, or install a newer libseccomp"
            )
