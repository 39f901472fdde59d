"""A uid that nobody on this host has, for one jail at a time."""

import _socket
import errno
import functools
import grp
import os
import pwd
from collections.abc import Callable

from pytest_jail.errors import JailError
from pytest_jail.native import requests
from pytest_jail.sandbox import host

#: Far above those of people and containers. Where a user namespace lacks them, near the top of what it has.
_RANGES = (range(0x6A000000, 0x6B000000), range(63_000, 65_000))


@functools.cache
def _usable() -> range | None:
    maps = [host.id_ranges(file) for file in ("uid_map", "gid_map")]
    for ids in _RANGES:
        if all(any(ids[0] in it and ids[-1] in it for it in ranges) for ranges in maps):
            return ids
    return None


def are_available(identity: host.Identity) -> bool:
    needed = ("SETUID", "SETGID", "CHOWN", "KILL", "DAC_OVERRIDE", "FOWNER")
    return identity.uid == 0 and all(map(identity.has, needed)) and _usable() is not None


def _is_known(lookup: Callable[[int], object], number: int) -> bool:
    try:
        return bool(lookup(number))
    except KeyError:
        return False


def claim() -> tuple[int, requests.Socket]:
    """The uid is the caller's while the socket is open. Its name keeps other runs from it."""
    ids = _usable() or range(0)
    lock = requests.Socket(_socket.socket(_socket.AF_UNIX).detach())
    for _ in range(len(ids[:1000])):
        uid = ids[int.from_bytes(os.urandom(4)) % len(ids)]
        if ids is _RANGES[0] or not (_is_known(pwd.getpwuid, uid) or _is_known(grp.getgrgid, uid)):
            try:
                lock.bind(f"\0pytest-jail-uid-{uid}")
                return uid, lock
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
    lock.close()
    raise JailError("cannot find a spare uid: all are in use. Fix: open fewer jails at once.")
