"""What can go wrong between a caller and an untrusted module, limits aside."""

import sys


class CannotCross(Exception):
    """A value cannot be sent into or out of the jail, or a check cannot see into it."""


class Misbehaved(Exception):
    """The module tried to end the run, broke the protocol, or gave an object in place of plain data.

    It fails the test even if the test catches it.
    """


class Exited(SystemExit, Misbehaved):
    """``sys.exit()`` in a module from ``Jail.load``. ``except Exception`` catches it too."""

    @property
    def code(self) -> object:  # type: ignore[override]
        """The module's own, except for whoever would make it the exit status of a process."""
        given = self.args[0] if len(self.args) == 1 else self.args or None
        reader = sys._getframe().f_back
        if reader is None or str(reader.f_globals.get("__name__")).startswith("multiprocessing."):
            return f"an untrusted module called sys.exit({given!a})"
        return given


class TracebackInJail(Exception):
    """Where in the module an exception came from. It is that exception's context, and is never raised."""


class Reasons(list[str]):
    """A few different sentences."""

    def add(self, reason: str) -> None:
        if len(self) < 5 and reason not in self:
            self.append(reason)

    def take(self) -> list[str]:
        taken, self[:] = self[:], []
        return taken


def traceback_in_jail(error: BaseException | None) -> str:
    """The module's own traceback, if the exception or one behind it came from the jail."""
    for _ in range(20):
        if error is None or isinstance(error, TracebackInJail):
            break
        error = error.__context__ or error.__cause__
    return str(error).strip("\n") if isinstance(error, TracebackInJail) else ""
