"""Calls that a Python built for an old C library lacks, as conda's does, though the kernel has them.

Cleaning up uses this where the extension cannot be imported, so it falls back on ctypes.
"""

import _signal
import errno
import os
from typing import Any

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_EVENTFD2 = {"x86_64": 290, "aarch64": 19}
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MFD_EXEC = 1, 2, 0x10


def _system_call(*arguments: int | bytes) -> int:
    import ctypes

    words = (ctypes.c_long(it) if isinstance(it, int) else it for it in arguments)
    if (result := int(ctypes.CDLL(None, use_errno=True).syscall(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str, *, executable: bool = False) -> int:
    """A file in memory, which can be sealed."""
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    if executable:
        try:
            return _memfd_create(name, flags | _MFD_EXEC)  # which vm.memfd_noexec=1 wants to be told
        except OSError as error:
            if error.errno != errno.EINVAL:  # before Linux 6.3
                raise
    return _memfd_create(name, flags)


def _memfd_create(name: str, flags: int) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags)
    return _system_call(_MEMFD_CREATE[os.uname().machine], name.encode(), flags)


def eventfd() -> int:
    return os.eventfd(0) if hasattr(os, "eventfd") else _system_call(_EVENTFD2[os.uname().machine], 0, 0)


def pidfd_open(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _system_call(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    if hasattr(_signal, "pidfd_send_signal"):
        _signal.pidfd_send_signal(pidfd, number)
    else:
        _system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def spawn_apart(*arguments: Any, **keywords: Any) -> int:
    """``os.posix_spawn``, out of reach of the signals that are sent to the caller's process group."""
    try:
        return os.posix_spawn(*arguments, **keywords, setsid=True)
    except NotImplementedError:
        return os.posix_spawn(*arguments, **keywords, setpgroup=0)
