"""Making raw system calls, with or without a seccomp filter."""

import ctypes
import os
import resource
import signal
import struct

from pytest_jail.native import libseccomp

_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _MODE_FILTER = 38, 22, 2
_libc = ctypes.CDLL(None, use_errno=True)


def system_call(call, *arguments):
    """Make a call, given by name or number. Raise OSError if it fails."""
    number = libseccomp.system_call(call) if isinstance(call, str) else call
    words = [ctypes.c_long(it) if isinstance(it, int) else it for it in (number, *arguments)]
    result = _libc.syscall(*words)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def load(program):
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    system_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    system_call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0)


def call_under(program, call, *arguments):
    """Make one call in a child that has loaded ``program``: 0, its errno, or minus the fatal signal."""
    if (pid := os.fork()) == 0:
        status = 255
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGSYS, signal.SIG_DFL)
            if program:
                load(program)
            try:
                system_call(call, *arguments)
                status = 0
            except OSError as error:
                status = error.errno
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
