"""Landlock's rules as steps. The bindings on PyPI restrict the calling Python, and ours is a new process."""

import errno
import os
import struct
from collections.abc import Mapping

from pytest_jail.native import linux
from pytest_jail.native.steps import Inline, Low, Record, Register, Step, call, call_here
from pytest_jail.sandbox.restricted.access import Right

#: Before version 2 no file could be moved to another folder. 3 governs truncation, and 6 signals.
OLDEST_ABI, GOVERNS_TRUNCATION, GOVERNS_SIGNALS = 2, 3, 6
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES, _ALL_OF_VERSION_2 = 1 << 6 | 1 << 11, (1 << 14) - 1
_ASK_FOR_VERSION, _PATH_BENEATH, _SCOPE_SIGNALS = 1, 1, 2
_RULESET, _FILE = Register(3), Register(4)


def abi() -> int:
    """The kernel's version of Landlock, or a negative errno."""
    return call_here("landlock_create_ruleset", 0, 0, _ASK_FOR_VERSION)


def ruleset_steps(grants: Mapping[str, Right], folders: list[str]) -> list[Step]:
    """Give back a ruleset. ``folders`` may be written to, and need not exist yet."""
    version, to = abi(), "make a Landlock ruleset"
    handled = _ALL_OF_VERSION_2 | _TRUNCATE * (version >= GOVERNS_TRUNCATION)
    bits = {
        Right.LIST: _READ_DIR,
        Right.READ: _EXECUTE | _READ_FILE | _READ_DIR,
        Right.WRITE: handled & ~_MAKE_DEVICES,
    }
    wishes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNALS * (version >= GOVERNS_SIGNALS))
    steps = [call("landlock_create_ruleset", wishes, len(wishes), 0, store=_RULESET, give_back=True, to=to)]
    for path, right in {**grants, **dict.fromkeys(folders, Right.WRITE)}.items():
        is_folder = path in folders or os.path.isdir(path)
        allowed = bits[right] & (handled if is_folder else _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE)
        rule = Record((Inline(struct.pack("Q", allowed)), Low(_FILE)))
        # What has gone or changed meanwhile is not granted.
        gone = [errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.EBADF, errno.EINVAL] * (path not in folders)
        steps += [
            call(
                "openat",
                linux.AT_FDCWD,
                path,
                os.O_PATH | os.O_NOFOLLOW,
                store=_FILE,
                tolerate=gone,
                to=to,
                on=path,
            ),
            call("landlock_add_rule", _RULESET, _PATH_BENEATH, rule, 0, tolerate=gone, to=to, on=path),
            call("close", _FILE, tolerate=gone),
        ]
    return steps
