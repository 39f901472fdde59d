"""Reading seccomp profiles: the OCI runtime specification's format, with Docker's and Podman's additions."""

import errno
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pytest_jail.native import libseccomp
from pytest_jail.native.libseccomp import Comparison, Rule
from pytest_jail.sandbox import json_fields
from pytest_jail.sandbox.json_fields import Fields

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


class Profile(NamedTuple):
    default: int
    rules: list[Rule]
    other_abis: list[int]


def _only(fields: Fields, *known: str) -> Fields:
    return fields.only(known, _REMARKS)


def read_profile(text: bytes, capabilities: tuple[str, ...]) -> Profile:
    """The rules that apply on this machine. ValueError says what is wrong."""
    known = "defaultAction defaultErrno defaultErrnoRet architectures archMap flags syscalls"
    profile = _only(Fields(_load(text)), *known.split())
    default = _action(profile, "defaultAction", "defaultErrno")
    for flag in profile.items("flags", str):
        if flag not in _FLAGS:
            raise ValueError(f"the flag {flag!r} is not supported; remove it")
    rules: list[Rule] = []
    known = "names name action errno errnoRet args includes excludes"
    for entry in [_only(it, *known.split()) for it in profile.sections("syscalls")]:
        for rule in _rules(entry, default, capabilities):
            rules.append(rule)
            if len(rules) > MOST_RULES:
                raise ValueError(f"it has more than {MOST_RULES} rules")
    return Profile(default, rules, _other_abis(profile))


def _load(text: bytes) -> object:
    document = json_fields.load(text, LARGEST_PROFILE, _REMARKS)
    if isinstance(document, dict) and "ociVersion" in document:
        raise ValueError("it is a bundle's whole config.json; save its linux.seccomp object alone")
    return document


def _action(entry: Fields, key: str, errno_key: str) -> int:
    action = entry.choice(key, _ACTIONS)
    if action not in (libseccomp.ERRNO, libseccomp.TRACE):
        if entry.number(f"{errno_key}Ret", 4094, 0) or entry.get(errno_key, str, ""):
            raise ValueError(
                f"{entry.path(key)} returns no errno; remove {errno_key}Ret or use SCMP_ACT_ERRNO"
            )
        return action
    if entry.get(errno_key, str, ""):
        numbers = {name: getattr(errno, name) for name in dir(errno) if name.startswith("E")}
        return action | entry.choice(errno_key, numbers)
    return action | entry.number(f"{errno_key}Ret", 4094, errno.EPERM)


def _other_abis(profile: Fields) -> list[int]:
    _, native, possible = _MACHINES[os.uname().machine]
    names = profile.items("architectures", str)
    for entry in [_only(each, "architecture", "subArchitectures") for each in profile.sections("archMap")]:
        if entry.text("architecture") == native:
            names += entry.items("subArchitectures", str)
    for name in names:
        if not name.startswith("SCMP_ARCH_"):
            raise ValueError(f"{name!r} is not an architecture such as {native!r}")
    tokens = (
        libseccomp.architecture(it.removeprefix("SCMP_ARCH_").lower()) for it in possible if it in names
    )
    return [token for token in tokens if token is not None]


def _conditions(entry: Fields, key: str, capabilities: tuple[str, ...]) -> Iterator[bool]:
    """Whether each condition in Docker's ``includes`` or ``excludes`` holds."""
    conditions = _only(entry.section(key), "arches", "caps", "minKernel")
    system = os.uname()
    if arches := conditions.items("arches", str):
        yield _MACHINES[system.machine][0] in arches
    for name in conditions.items("caps", str):
        yield name.upper().removeprefix("CAP_") in capabilities
    if oldest := conditions.get("minKernel", str, ""):
        if not re.fullmatch(r"\d{1,3}\.\d{1,3}", oldest):
            raise ValueError(f"{conditions.path('minKernel')} must be a version such as '5.10'")
        yield _version(system.release) >= _version(oldest)


def _version(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)[:2]]


def _rules(entry: Fields, default: int, capabilities: tuple[str, ...]) -> Iterator[Rule]:
    action = _action(entry, "action", "errno")
    names = [name for name in (*entry.items("names", str), entry.get("name", str, "")) if name]
    if not names:
        raise ValueError(f"{entry.path('names')} is missing or empty")
    comparisons = tuple(
        Comparison(
            it.number("index", 5),
            it.choice("op", _OPERATORS),
            it.number("value", 2**64 - 1, 0),
            it.number("valueTwo", 2**64 - 1, 0),
        )
        for it in [_only(each, "index", "op", "value", "valueTwo") for each in entry.sections("args")]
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
            raise ValueError(f"{entry.path('names')}: {name!r} is not a system call's name, such as 'read'")
        if (number := libseccomp.system_call(name)) is not None:
            yield from (Rule(number, action, alternative) for alternative in alternatives)
        elif default in permissive and action not in permissive:
            # Skipping an unknown name is safe only where the default denies it anyway.
            raise ValueError(
                f"{entry.path('names')}: cannot deny {name!r}, which libseccomp does not know; "
                "correct its spelling, or install a newer libseccomp"
            )
