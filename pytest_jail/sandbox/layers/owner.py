"""Reading our own files whatever their modes, without root and without changing them."""

import ctypes
import os
import pickle
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn

from pytest_jail.native.linux import CLONE_NEWUSER


def as_owner[T](job: Callable[[], T]) -> T:
    """Do a job in a child with a user namespace of its own, where it may open whatever the caller owns.

    The child is this program outside any jail, so its pickle is as trusted as a return value.
    """
    unshare = ctypes.CDLL(None, use_errno=True).unshare

    def serve(writer: int) -> NoReturn:
        try:
            try:
                maps = {"setgroups": "deny", "uid_map": _same(os.geteuid()), "gid_map": _same(os.getegid())}
                if unshare(CLONE_NEWUSER):
                    raise OSError(f"no user namespace to read them in: {os.strerror(ctypes.get_errno())}")
                for name, text in maps.items():
                    with open(f"/proc/self/{name}", "w") as file:
                        file.write(text)
                result: tuple[T | None, Exception | None] = job(), None
            except Exception as error:
                result = None, error
            with open(writer, "wb") as pipe:
                pickle.dump(result, pipe)
        finally:
            os._exit(0)

    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        try:
            if (pid := _fork()) == 0:
                serve(writer)
        finally:
            os.close(writer)
        try:
            value, error = pickle.load(pipe)
        except EOFError, pickle.UnpicklingError:
            raise OSError("the process that was reading them died") from None
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if error:
        raise error
    return value  # type: ignore[no-any-return]


def _same(number: int) -> str:
    return f"{number} {number} 1"


def _fork() -> int:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()
