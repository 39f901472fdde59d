"""What a test changes in its process for the module to meet: patches, input, variables and a few settings.

Before each request, whatever differs from what the jail was told is sent. serving/applying.py applies it.
"""

import os
import re
import stat
import sys
import time
from collections.abc import Mapping
from functools import partial
from types import FrameType
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.callers import first_frame_outside, module_of, runs_callers_code
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.in_step import patches
from pytest_jail.remote.in_step.confinement import ENVIRONMENT, Redirects
from pytest_jail.remote.lent.standard_input import Input, input_for_the_jail, rest_of
from pytest_jail.remote.peer import Peer

__tracebackhide__ = True
_IMPORT = re.compile(rb"\b(?:import|from)[ \t]+([\w., \t]{1,200})")
_IMPLIED = (("os", "posixpath"), ("argparse", "sys"), ("fileinput", "sys"))
#: These only pass a change of a variable on.
_PLUMBING = ("os", "collections", "_collections_abc")
#: The console's two have always run freely, and what they replace is as much at home outside.
_UNCONFINED = {("builtins", "", "input"), ("builtins", "", "print")}


def _imported_by(files: Mapping[str, bytes]) -> set[str]:
    lists = (it for name in files if name.endswith(".py") for it in _IMPORT.findall(files[name]))
    names = {name for it in lists for name in it.decode().replace(",", " ").split()}
    names |= {name.partition(".")[0] for name in names}
    return names | {implied for name, implied in _IMPLIED if name in names}


def _identity(fd: int) -> object:
    """Which file or pipe a descriptor is. None for any other kind, such as a terminal."""
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    is_data = stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)
    return (status.st_dev, status.st_ino) if is_data else None


class Surroundings:
    def __init__(self, session: Peer, files: Mapping[str, bytes]) -> None:
        self._session = session
        imported = _imported_by(files)
        self._provided = {name.removesuffix(".py").replace("/", ".") for name in files}
        self._logs = "logging" in imported
        patches.start()
        patches.watch(imported)
        events = ("os.putenv", "os.unsetenv", "os._clearenv")
        session.undo.enter_context(listening.listening(events, self._hear_variables))
        #: The process's own input, which is not for the module.
        self._real_input = _identity(0)
        self._recursion_limit = sys.getrecursionlimit()
        #: What the module reads while the caller has put nothing in place of ``sys.stdin``.
        self.stdin: Input | None = None
        #: The variables that the caller has set for the module, or removed, and their values before that.
        self._variables: dict[str, str | None] = {}
        self._earlier: dict[str, str | None] = {}
        #: What the jail has been told, by subject.
        self._told: dict[str, Any] = {}

    def save(self) -> object:
        return dict(self._told)

    def restore(self, saved: Any) -> None:
        self._told = dict(saved)

    def variables(self) -> dict[str, str | None]:
        """Those that the module may know."""
        if os.environ is ENVIRONMENT:
            return self._variables
        return self._variables | {name: it for name, it in os.environ.items() if ENVIRONMENT.get(name) != it}

    def redirects(self, session: Peer) -> Redirects:
        """What the patches have replaced, each with a function that calls the jail's own."""

        def call_inside(address: tuple[str, ...], /, *args: object, **kwargs: object) -> object:
            return session.request("original", address, tuple(kwargs.items()) or None, *args)

        return [
            (patch.original, partial(call_inside, address))
            for address, (patch, _) in self._told.get("patches", {}).items()
            if callable(patch.original) and address not in _UNCONFINED
        ]

    def _hear_variables(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        names = [os.fsdecode(arguments[0])] if arguments else list(ENVIRONMENT)
        value = os.fsdecode(arguments[1]) if arguments[1:] else None
        maker = first_frame_outside(frame, _PLUMBING)
        # Outside a test, an assignment is more likely the runner's own secret than an input.
        is_input = module_of(maker) in patches.PATCHERS or (
            self._session.in_test and runs_callers_code(maker)
        )
        for name in names:
            if is_input and self._earlier.setdefault(name, ENVIRONMENT.get(name)) != value:
                self._variables[name] = value
            else:
                self._variables.pop(name, None)
                self._earlier.pop(name, None)

    def before(self, session: Peer, values: tuple[object, ...]) -> None:
        told = self._told
        if sys.stdin is not told.get("stdin") or getattr(sys.stdin, "__dict__", None) != told.get(
            "its state"
        ):
            self._tell_input(session)
        if (identity := _identity(0)) != told.get("descriptor", self._real_input):
            told["descriptor"] = identity
            session.exchange("descriptor", None if identity in (None, self._real_input) else rest_of(0))
        if (found := patches.for_the_jail(self._provided)) or told.get("patches"):
            self._tell_patches(session, found)
        if (variables := self.variables()) != told.get("variables", {}):
            told["variables"], known = dict(variables), session.connected().variables
            given = tuple(it for it in variables.items() if it[1] is not None or it[0] in known)
            session.exchange("variables", given)
        if session.recursion_limit != told.get("recursion", self._recursion_limit):
            limit = told["recursion"] = session.recursion_limit
            session.exchange("headroom", None if limit == self._recursion_limit else limit - _depth())
        if (moment := _frozen_moment()) != told.get("moment"):
            told["moment"] = moment
            session.exchange("freeze", moment)
        if self._logs and (levels := _log_levels()) != told.get("levels"):
            told["levels"] = levels
            session.exchange("log_levels", levels)

    def after(self, session: Peer, result: object) -> None:
        pass

    def _tell_input(self, session: Peer) -> None:
        stream, told = sys.stdin, self._told
        is_new = stream is not told.get("stdin")
        state = getattr(stream, "__dict__", None)
        told["stdin"], told["its state"] = stream, state and dict(state)
        given = input_for_the_jail(stream, lambda fd: _identity(fd) not in (None, self._real_input))
        if given is None or (isinstance(given, Input) and given.is_pytests):
            # Among tests, reading pytest's stand-in raises as it would in one process.
            given = given if session.is_for_tests else self.stdin
        if (is_new or isinstance(given, Input)) and (given is not None or told.get("has input")):
            told["has input"] = given is not None
            session.exchange("stdin", given)

    def _tell_patches(self, session: Peer, found: patches.Found) -> None:
        earlier = self._told.get("patches", {})
        self._told["patches"] = found
        for address in earlier.keys() - found.keys():
            session.exchange("unpatch", address)
        for address, (_, value) in found.items():
            if address not in earlier or earlier[address][1] is not value:
                given = () if value is patches.ABSENT else (value,)
                with session.codec.confining(address not in _UNCONFINED):
                    try:
                        session.exchange("patch", address, *given, is_trial=True)
                    except CannotCross as error:  # which matters only if the module uses it
                        session.exchange("patch", address, _Uncrossable(address, error))


class _Uncrossable:
    """Lent in place of a patch's value. The module can call it or ask for an attribute, and is refused."""

    def __init__(self, address: tuple[str, ...], error: CannotCross) -> None:
        self._reason = f"the test's patch of {'.'.join(filter(None, address))} cannot be mirrored: {error}"

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise CannotCross(self._reason)


def _depth() -> int:
    """How deep the caller's own frame lies."""
    frame, depth = first_frame_outside(sys._getframe(), ("pytest_jail",)), 0
    while frame:
        frame, depth = frame.f_back, depth + 1
    return depth


def _frozen_moment() -> tuple[str, object] | None:
    """The library with which the test has set the clock, and the time that it shows."""
    if (freezegun := sys.modules.get("freezegun.api")) and freezegun.freeze_factories:
        return "freezegun", freezegun.get_current_time().isoformat()
    if (time_machine := sys.modules.get("time_machine")) and time_machine.escape_hatch.is_travelling():
        return "time_machine", time.time()
    return None


def _log_levels() -> tuple[tuple[str, int], ...] | None:
    """Each logger's level, if anybody here listens to a logger."""
    logging = sys.modules.get("logging")
    if logging is None:
        return None
    named = logging.root.manager.loggerDict.items()
    levels = tuple((name, it.level) for name, it in named if getattr(it, "level", 0))
    return (("", logging.root.level), *levels) if logging.root.handlers or levels else None
