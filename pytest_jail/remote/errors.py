"""What can go wrong between a caller and an untrusted module, limits aside."""


class CannotCross(Exception):
    """A value cannot be sent into or out of the jail."""


class Misbehaved(Exception):
    """The module tried to end the run, broke the protocol, or gave an object in place of plain data.

    It fails the test even if the test catches it.
    """


class TracebackInJail(Exception):
    """Where in the module an exception came from. It is that exception's context, and is never raised."""


def traceback_in_jail(error: BaseException | None) -> str:
    """The module's own traceback, if the exception or one behind it came from the jail."""
    for _ in range(20):
        if error is None or isinstance(error, TracebackInJail):
            break
        error = error.__context__ or error.__cause__
    return str(error).strip("\n") if isinstance(error, TracebackInJail) else ""
