"""Forking this interpreter into a jail, and what the child must shed because it is a copy."""

import _thread
import os
import struct
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache

from pytest_jail.native import linux
from pytest_jail.native._native import ffi, lib
from pytest_jail.native.steps import Inline, Low, Program, Record, Register, Step, call
from pytest_jail.sandbox import host

_FILE, _COPY, _BREAK = Register(6), Register(7), Register(8)
_PROTECTIONS = {"r": linux.PROT_READ, "w": linux.PROT_WRITE, "x": linux.PROT_EXEC}
#: In a child: what its environment points into, and what it would cost page faults to free.
_held: list[object] = []


def _layout() -> list[int]:
    """The fields of /proc/self/stat, by the numbers that proc(5) gives them."""
    after_name = host.read("/proc/self/stat").rpartition(b")")[2].split()
    return [0, 0, 0, 0, *map(int, after_name[1:])]


def _executable_steps(seen_at: str) -> list[Step]:
    """Point /proc/self/exe at the jail's view of the executable.

    That link ignores mount namespaces, so the file's owner could chmod the host's Python through it. The
    kernel changes the link only once nothing is mapped from the old file.
    """
    status = os.stat("/proc/self/exe")
    if status.st_uid != os.geteuid() and not os.access("/proc/self/exe", os.W_OK):
        return []
    to = "detach from the host's Python executable"
    name = os.readlink("/proc/self/exe")
    unchanged = os.path.exists(sys.executable) and os.path.samestat(status, os.stat(sys.executable))
    steps = [call("openat", linux.AT_FDCWD, seen_at, os.O_RDONLY, store=_FILE, to=to, on=seen_at)]
    regions = [line.split(None, 5) for line in os.fsdecode(host.read("/proc/self/maps")).splitlines()]
    for span, flags, offset, *_ in (it for it in regions if it[5:] == [name]):
        start, end = (int(it, 16) for it in span.split("-"))
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in flags)
        if not protection or (unchanged and _is_clean(span)):
            fixed = linux.MAP_PRIVATE | linux.MAP_FIXED
            steps.append(call("mmap", start, end - start, protection, fixed, _FILE, int(offset, 16), to=to))
        else:
            size, fresh = end - start, linux.MAP_PRIVATE | linux.MAP_ANONYMOUS | linux.MAP_POPULATE
            steps += [
                call("mmap", 0, size, linux.PROT_READ | linux.PROT_WRITE, fresh, -1, 0, store=_COPY, to=to),
                call("copy", _COPY, start, size),
                call("mprotect", _COPY, size, protection, to=to),
                call("mremap", _COPY, size, size, linux.MREMAP_TO_ADDRESS, start, to=to),
            ]
    at = _layout()
    addresses = (at[26], at[27], at[45], at[46], at[47], _BREAK, at[28], at[48], at[49], at[50], at[51])
    memory_map = Record((*addresses, 0, Inline(bytes(4)), Low(_FILE)))
    return [
        *steps,
        call("brk", 0, store=_BREAK),
        call("prctl", linux.PR_SET_MM, linux.PR_SET_MM_MAP, memory_map, struct.calcsize("12Q2I"), to=to),
        call("close", _FILE),
    ]


def _is_clean(span: str) -> bool:
    """Whether a region of memory is read-only and still just what its file holds."""
    with open("/proc/self/smaps", errors="surrogateescape") as regions:
        header = next(line for line in regions if line.startswith(span))
        changed = (line.split()[1] for line in regions if line.startswith(("Anonymous:", "Swap:")))
        return "w" not in header.split()[1] and (next(changed), next(changed)) == ("0", "0")


@lru_cache(4)
def _own_steps(foreign: bool) -> Program:
    if foreign:
        from pytest_jail.sandbox.foreign_root import PYTHON

        return Program(_executable_steps(PYTHON))
    return Program(_executable_steps(os.path.realpath(sys.executable)))


@lru_cache(1)
def _first_environment() -> tuple[int, list[bytes]]:
    """Where the variables lie that this process was started with, and they themselves."""
    return _layout()[50], host.read("/proc/self/environ").split(b"\0")


@lru_cache(8)
def _environment(variables: tuple[tuple[str, str], ...]) -> tuple[Program, dict[bytes, bytes]]:
    encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables}
    entries = [b"%s=%s" % pair for pair in encoded.items()]
    address, first = _first_environment()
    # Only what is withheld is wiped: libraries may hold pointers to the rest.
    wiped = b"\0".join(it if it in entries else bytes(len(it)) for it in first)
    environ = int(ffi.cast("uintptr_t", ffi.addressof(lib, "environ")))
    steps = [
        call("copy", address, wiped, len(wiped)),
        call("copy", environ, Record([Record((*entries, 0))]), 8),
    ]
    return Program(steps), encoded


def fork(
    pidfd: int,
    namespaces: int,
    cgroup: int | None,
    fds: Sequence[int],
    code: bytes,
    env: Mapping[str, str],
    foreign: bool,
) -> int:
    """Return the child's pid in the jail, or 0 in the child once it is told to go on ``fds[0]``."""
    program, encoded = _environment(tuple(env.items()))
    own = _own_steps(foreign)
    code = b"".join((own.code, program.code, code))
    # The caller's steps are numbered from 0, so these get negative numbers.
    first = -len(own.steps) - len(program.steps)
    # Threads that are not Python's belong to a library, whose fork handlers may stop and restart them.
    has_native_threads = os.stat("/proc/self/task").st_nlink - 2 > _thread._count() + 1
    cgroup = -1 if cgroup is None else cgroup
    pid: int = lib.fork_into(
        pidfd, namespaces, cgroup, fds[0], code, len(code), first, fds, len(fds), has_native_threads
    )
    if pid < 0:
        raise OSError(-pid, os.strerror(-pid))
    if pid == 0:
        _held.append(code)
        os.environ._data = os.environb._data = encoded  # type: ignore[attr-defined]
        if foreign:
            sys.modules["pytest_jail.sandbox.foreign_root"].load_host_libraries()
    return pid
