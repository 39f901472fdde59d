"""The system calls that a jail without namespaces is denied, and those that the monitor decides."""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from pytest_jail.native import linux
from pytest_jail.native.libseccomp import ERRNO, MASKED_EQ, NE, NOTIFY, Comparison, Rule
from pytest_jail.sandbox.monitor.process_calls import ADJUSTING, PRIORITIES, SIGNALLING
from pytest_jail.sandbox.processes.seccomp import rule

#: What they make would outlive the jail, or be open to others.
_IPC = """shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
    mq_open mq_unlink"""
#: The C library falls back from these to calls that are decided, or has not used them for years.
_ABSENT = "openat2 fchmodat2 utime utimes futimesat setxattrat removexattrat"
_ATTRIBUTES = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"
_OWNERS_CALLS = "chmod fchmod fchmodat chown lchown fchown fchownat utimensat"
_CHANGING = (
    "creat mkdir mkdirat mknod mknodat rmdir unlinkat linkat symlink symlinkat rename renameat renameat2"
)
#: These change a file that is open only for reading: its flags, version, verity and encryption.
_FILE_IOCTLS = (0x40086602, 0x40046602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
_SET_OWNER, _SET_OWNER_BY_POINTER, _OWNER_IOCTLS = 8, 15, (0x8901, 0x8902)
_FAST_OPEN, _DATAGRAMS = 0x20000000, (2, 3)
#: The position of the flags among each call's arguments.
_OPENING, _SENDING = {"open": 1, "openat": 2}, {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}


class Gaps(NamedTuple):
    """What neither Landlock nor a spare uid keeps a jail from."""

    #: It has the caller's uid, and so owns the caller's files and processes.
    ownership: bool
    signals: bool
    truncation: bool
    #: It needs a copy of /etc/hosts with more names.
    hosts: bool
    #: A test could pass because a change to a file was refused.
    unnoticed_refusals: bool


def _is(position: int, value: int, mask: int = 0xFFFFFFFF) -> Comparison:
    return Comparison(position, MASKED_EQ, mask, value)


def denied(gaps: Gaps) -> Iterator[Rule]:
    def deny(names: str, error: int, *comparisons: Comparison) -> Iterator[Rule]:
        return (rule(name, ERRNO | error, *comparisons) for name in names.split())

    yield from deny(f"{_IPC} {_ABSENT}", errno.ENOSYS)
    yield from deny(_ATTRIBUTES, errno.EOPNOTSUPP)
    for request in (*_FILE_IOCTLS, *_OWNER_IOCTLS * gaps.signals):
        yield from deny("ioctl", errno.EPERM, _is(1, request))
    for name, position in _SENDING.items():  # which would connect
        yield from deny(name, errno.EOPNOTSUPP, _is(position, _FAST_OPEN, _FAST_OPEN))
    for kind in _DATAGRAMS:
        yield from deny("socketpair", errno.EOPNOTSUPP, _is(1, kind, 0xF))
    for name, position in _OPENING.items():
        # Landlock has no right to ask of an opening that neither reads nor writes.
        yield from deny(name, errno.EACCES, _is(position, os.O_ACCMODE, os.O_ACCMODE))
        if gaps.truncation:
            yield from deny(name, errno.EACCES, _is(position, os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC))
    if gaps.signals:
        yield from deny("pidfd_send_signal", errno.ENOSYS)
        yield from deny("fcntl", errno.EPERM, _is(1, _SET_OWNER_BY_POINTER))
    for name, by_pid in PRIORITIES.items() if gaps.ownership else ():
        yield from deny(name, errno.EPERM, Comparison(0, NE, by_pid))


def decided(gaps: Gaps) -> Iterator[Rule]:
    def ask(names: str, *comparisons: Comparison) -> Iterator[Rule]:
        return (rule(name, NOTIFY, *comparisons) for name in names.split())

    yield from ask("socket bind listen connect")
    # Those with which the C library opens, names and removes shared memory, and opens a new terminal.
    for name, position in _OPENING.items():
        for flags in (os.O_RDWR | os.O_EXCL, os.O_RDWR | os.O_NOCTTY, os.O_NOFOLLOW | os.O_CLOEXEC):
            yield from ask(name, _is(position, flags, flags | os.O_DIRECTORY))
        if gaps.hosts:
            yield from ask(name, _is(position, os.O_CLOEXEC, os.O_CLOEXEC | os.O_ACCMODE))
    yield from ask("link unlink")
    if gaps.unnoticed_refusals:
        yield from ask(_CHANGING)
        for name, position in _OPENING.items():
            for flag in (os.O_WRONLY, os.O_RDWR, os.O_CREAT):
                yield from ask(name, _is(position, flag, flag))
    else:
        yield from ask("linkat unlinkat", _is(0, linux.AT_FDCWD % 2**32))
    if gaps.truncation or gaps.unnoticed_refusals:
        yield from ask("truncate")
    if gaps.signals:
        yield from ask(" ".join(SIGNALLING))
        yield from ask("fcntl", _is(1, _SET_OWNER))
    if gaps.ownership:
        yield from ask(_OWNERS_CALLS)
        yield from ask(" ".join(ADJUSTING), Comparison(0, NE, 0))
        yield from ask(" ".join(PRIORITIES), Comparison(1, NE, 0))
