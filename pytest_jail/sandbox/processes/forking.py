"""Forking this interpreter into a jail, and what the child must shed because it is a copy."""

import _thread
import os
import struct
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache

from pytest_jail import own_jail
from pytest_jail.native import linux
from pytest_jail.native._native import ffi, lib
from pytest_jail.native.steps import Inline, Low, Program, Record, Register, Step, call
from pytest_jail.sandbox import host

#: The jail's view of the executable, which the steps before these have opened.
EXECUTABLE = Register(6)
_COPY, _BREAK = Register(7), Register(8)
_PROTECTIONS = {"r": linux.PROT_READ, "w": linux.PROT_WRITE, "x": linux.PROT_EXEC}
#: In a child: what its environment points into, and what it would cost page faults to free.
_held: list[object] = []


def _layout() -> list[int]:
    """The fields of /proc/self/stat, by the numbers that proc(5) gives them."""
    after_name = host.read("/proc/self/stat").rpartition(b")")[2].split()
    return [0, 0, 0, 0, *map(int, after_name[1:])]


@lru_cache(1)
def _executable() -> Program:
    """Point /proc/self/exe at the jail's view of the executable.

    That link ignores mount namespaces, so the file's owner could chmod the host's Python through it. The
    kernel changes the link only once nothing is mapped from the old file.
    """
    status = os.stat("/proc/self/exe")
    if status.st_uid != os.geteuid() and not os.access("/proc/self/exe", os.W_OK):
        return Program()
    name = os.readlink("/proc/self/exe")
    unchanged = os.path.exists(sys.executable) and os.path.samestat(status, os.stat(sys.executable))
    steps: list[Step] = []
    regions = [line.split(None, 5) for line in os.fsdecode(host.read("/proc/self/maps")).splitlines()]
    for span, flags, offset, *_ in (it for it in regions if it[5:] == [name]):
        start, end = (int(it, 16) for it in span.split("-"))
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in flags)
        if not protection or (unchanged and _is_clean(span)):
            fixed = linux.MAP_PRIVATE | linux.MAP_FIXED
            steps.append(call("mmap", start, end - start, protection, fixed, EXECUTABLE, int(offset, 16)))
        else:
            size, fresh = end - start, linux.MAP_PRIVATE | linux.MAP_ANONYMOUS | linux.MAP_POPULATE
            steps += [
                call("mmap", 0, size, linux.PROT_READ | linux.PROT_WRITE, fresh, -1, 0, store=_COPY),
                call("copy", _COPY, start, size),
                call("mprotect", _COPY, size, protection),
                call("mremap", _COPY, size, size, linux.MREMAP_TO_ADDRESS, start),
            ]
    at = _layout()
    addresses = (at[26], at[27], at[45], at[46], at[47], _BREAK, at[28], at[48], at[49], at[50], at[51])
    memory_map = Record((*addresses, 0, Inline(bytes(4)), Low(EXECUTABLE)))
    steps += [
        call("brk", 0, store=_BREAK),
        call("prctl", linux.PR_SET_MM, linux.PR_SET_MM_MAP, memory_map, struct.calcsize("12Q2I")),
    ]
    return Program(steps)


def _is_clean(span: str) -> bool:
    """Whether a region of memory is read-only and still just what its file holds."""
    with open("/proc/self/smaps", errors="surrogateescape") as regions:
        header = next(line for line in regions if line.startswith(span))
        changed = (line.split()[1] for line in regions if line.startswith(("Anonymous:", "Swap:")))
        return "w" not in header.split()[1] and (next(changed), next(changed)) == ("0", "0")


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


def _with_environment(env: Mapping[str, str]) -> tuple[bytes, dict[bytes, bytes]]:
    program, encoded = _environment(tuple(env.items()))
    detaching = _executable().code
    return struct.pack("Q", len(detaching)) + detaching + program.code, encoded


def _settle(code: bytes, encoded: dict[bytes, bytes]) -> None:
    _held.append(code)
    os.environ._data = os.environb._data = encoded  # type: ignore[attr-defined]


def move_into(address: bytes) -> None:
    """In a child, take in ``OpenJail.address``. Its variables were made for any jail of its kind."""
    own_jail.is_monitored, own_jail.folder = bool(address), (folder := os.fsdecode(address[1:]))
    parent = os.path.dirname(folder)
    for name, part in (("HOME", "home"), ("TMPDIR", "tmp")) if folder else ():
        if os.environ.get(name, "").startswith(f"{parent}/"):
            os.environ[name] = f"{folder}/{part}"
    # To find its directory anew, tempfile would make a file and remove it, in the middle of a test.
    if folder and getattr(module := sys.modules.get("tempfile"), "tempdir", None):
        vars(module)["tempdir"] = os.environ.get("TMPDIR")


def has_native_threads() -> bool:
    """Whether this process has threads that are not Python's."""
    return os.stat("/proc/self/task").st_nlink - 2 > _thread._count() + 1


def fork(request: bytes, fds: Sequence[int], env: Mapping[str, str]) -> bool:
    """Carry out a jail's request here. Returns True in the child."""
    own, encoded = _with_environment(env)
    # A library's fork handlers may stop its threads and restart them.
    side = lib.fork_once(request, len(request), fds, len(fds), own, len(own), has_native_threads())
    if side < 0:
        raise MemoryError
    if side:
        _settle(own, encoded)
    return bool(side)


def serve(socket: int, env: Mapping[str, str], *, hooks: bool) -> bytes:
    """Carry out the parent's requests until it has no more. Returns only in a child, with the request's note.

    Without the ``hooks`` of ``os.register_at_fork``, the child must seed ``random`` itself.
    """
    own, encoded = _with_environment(env)
    _settle(own, encoded)
    length = ffi.new("size_t *")
    note: bytes = ffi.unpack(lib.fork_for_each(socket, own, len(own), hooks, length), length[0])
    return note
