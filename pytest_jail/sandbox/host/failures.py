"""A failed system call, as an error that gives the operation, the path, the errno and the fix."""

import errno
import os
from collections.abc import Sequence

from pytest_jail.errors import HostError, JailError
from pytest_jail.native.requests import Reply
from pytest_jail.native.steps import Step


def failure(operation: str, subject: str, number: int) -> JailError:
    from pytest_jail.sandbox.host.diagnosis import explain

    message = f"cannot {operation}"
    if subject:
        message += f" ({subject})"
    if number:
        message += f": {os.strerror(number)} [{errno.errorcode.get(number, number)}]"
    advice = explain(operation, number)
    error = HostError(f"{message}. {advice}") if advice else JailError(message)
    vars(error)["errno"] = number
    return error


def is_passing(error: JailError) -> bool:
    """Whether it may be due to the moment, and so says nothing about what the host allows."""
    number = vars(error).get("errno")
    return number in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN) or (
        number is None and not isinstance(error, HostError)
    )


def step_failure(steps: Sequence[Step], reply: Reply, otherwise: str) -> JailError:
    """``otherwise`` is the operation to blame when no process could be made to run the steps."""
    if 0 <= reply.step < len(steps):
        return failure(steps[reply.step].operation, steps[reply.step].subject, reply.errno)
    return failure(otherwise, "", reply.errno)
