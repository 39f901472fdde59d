"""libseccomp, loaded at run time so that building this package needs no header. No policy lives here."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from pytest_jail.errors import HostError
from pytest_jail.native import portable
from pytest_jail.native._native import ffi, lib

KILL_THREAD = 0x00000000
KILL_PROCESS = 0x80000000
TRAP = 0x00030000
ERRNO = 0x00050000  # plus the error's number
NOTIFY = 0x7FC00000
TRACE = 0x7FF00000  # plus a number for the tracer
LOG = 0x7FFC0000
ALLOW = 0x7FFF0000

NE, LT, LE, EQ, GE, GT, MASKED_EQ = range(1, 8)

_SONAME = "libseccomp.so.2"
_ATTRIBUTE_BAD_ARCHITECTURE = 2
_ATTRIBUTE_OPTIMIZE = 8
_BINARY_TREE = 2
_SIGNATURES = {
    "init": "void *(*)(uint32_t)",
    "release": "void (*)(void *)",
    "attr_set": "int (*)(void *, int, uint32_t)",
    "arch_native": "uint32_t (*)(void)",
    "arch_resolve_name": "uint32_t (*)(char *)",
    "arch_add": "int (*)(void *, uint32_t)",
    "syscall_resolve_name": "int (*)(char *)",
    "rule_add_array": "int (*)(void *, uint32_t, int, unsigned int, uint64_t *)",
    "export_bpf": "int (*)(void *, int)",
}


class Comparison(NamedTuple):
    """A test of one argument. For ``MASKED_EQ``, ``first`` is the mask and ``second`` the value."""

    argument: int
    operator: int
    first: int
    second: int = 0


class Rule(NamedTuple):
    """What happens to the system call ``number`` when all of ``comparisons`` hold."""

    number: int
    action: int
    comparisons: tuple[Comparison, ...] = ()


@cache
def _function(name: str) -> Any:
    handle = lib.dlopen(_SONAME.encode(), os.RTLD_NOW)
    address = handle and lib.dlsym(handle, f"seccomp_{name}".encode())
    if not address:
        raise HostError(
            f"cannot filter system calls: {_SONAME} is not installed. "
            "Fix: `apt-get install libseccomp2`, `dnf install libseccomp` or `apk add libseccomp`"
        )
    return ffi.cast(_SIGNATURES[name], address)


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))


def native_architecture() -> int:
    return int(_function("arch_native")())


def architecture(name: str) -> int | None:
    """The token of an ABI such as ``x86`` or ``aarch64``."""
    return int(_function("arch_resolve_name")(name.encode())) or None


def system_call(name: str) -> int | None:
    """A call's number, which is negative when only other architectures have it."""
    number = int(_function("syscall_resolve_name")(name.encode()))
    return None if number == -1 else number


def export(
    default: int, rules: Iterable[Rule], *, other_abis: Iterable[int] = (), tree: bool = False
) -> bytes:
    """Compile to classic BPF. A call through an ABI that is neither native nor listed kills its process."""
    context = _function("init")(default)
    if not context:
        raise OSError(0, "libseccomp refuses the default action")
    try:
        _check(_function("attr_set")(context, _ATTRIBUTE_BAD_ARCHITECTURE, KILL_PROCESS))
        if tree:
            _function("attr_set")(context, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE)  # only speed depends on it
        for token in other_abis:
            _check(_function("arch_add")(context, token))
        add = _function("rule_add_array")
        for number, action, comparisons in rules:
            # Each struct scmp_arg_cmp is three words, and the first holds two little-endian ints.
            words = [word for it in comparisons for word in (it.argument | it.operator << 32, *it[2:])]
            _check(add(context, action, number, len(comparisons), words))
        with open(portable.memfd_create("seccomp"), "rb", buffering=0) as file:
            _check(_function("export_bpf")(context, file.fileno()))
            file.seek(0)
            return file.readall()
    finally:
        _function("release")(context)
