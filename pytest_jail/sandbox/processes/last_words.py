"""In a payload: have its stacks written out when it crashes or is about to be killed. See witness.py."""

__lazy_modules__ = ["traceback"]

import _signal
import contextlib
import errno
import faulthandler
import os
import posix
import sys
import traceback
from typing import NoReturn

#: After the first of these the process ends. After the second it goes on.
SIGNAL, PEEK = _signal.SIGRTMAX - 3, _signal.SIGRTMAX - 4
COMPLAINT = "Fatal Python error: refused memory\n"
_NO_C_STACK = {"c_stack": False} if sys.version_info[1] >= 14 else {}
_exit, _getpid = posix._exit, posix.getpid


class _Exit:
    """``os._exit`` raises no signal and no audit event."""

    def __init__(self, pipe: int) -> None:
        self._pipe, self.pid = pipe, 0
        self.__module__, self.__name__, self.__qualname__ = "os", "_exit", "_exit"

    def __call__(self, status: int) -> NoReturn:
        if _getpid() == self.pid:
            faulthandler.dump_traceback(self._pipe)
        _exit(status)

    def __reduce__(self) -> str:
        return "_exit"


def prepare(pipe: int) -> None:
    """Forks inherit this. The signal's usual action follows the writing, and ends the process."""
    faulthandler.enable(pipe, **_NO_C_STACK)
    faulthandler.register(SIGNAL, pipe, chain=True)
    faulthandler.register(PEEK, pipe)
    if os._exit is _exit:
        os._exit = _Exit(pipe)


def complain(pipe: int, error: BaseException | None) -> bool:
    """On cgroup v1 a system call fails at the memory limit. If this may be its error, say where it was."""
    for _ in range(10):
        if error is None or (isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EFAULT)):
            break
        error = error.__context__
    else:
        return False
    if error is None:
        return False
    caller = error.__traceback__ and error.__traceback__.tb_frame.f_back
    places = [
        *reversed([*traceback.walk_tb(error.__traceback__)]),
        *(traceback.walk_stack(caller) if caller else ()),
    ]
    frames = [
        f'  File "{it.f_code.co_filename}", line {line} in {it.f_code.co_name}\n' for it, line in places
    ]
    text = "".join([COMPLAINT, "Stack  (most recent call first):\n", *frames[:100], "\n"])
    with contextlib.suppress(OSError):
        os.write(pipe, text.encode("ascii", "backslashreplace"))
    return True


def arrive() -> None:
    """This process is the payload."""
    if isinstance(os._exit, _Exit):
        os._exit.pid = _getpid()
