"""The caller's side of the conversation with a set of untrusted modules, across one jail after another.

Whatever was sent up to the last ``commit`` is kept. After ``reset``, the next request opens a fresh
jail and sends all that again first, so the proxies made until then mean the same in the new jail.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple, NoReturn

from pytest_jail.errors import JailError, Killed
from pytest_jail.remote import answers
from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec import wire
from pytest_jail.remote.codec.plain import CODES
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import CannotCross, Exited, Misbehaved, Reasons
from pytest_jail.remote.files.outside import SharedFiles
from pytest_jail.remote.in_step import confinement, patches
from pytest_jail.remote.in_step.measures import Measures
from pytest_jail.remote.in_step.surroundings import Surroundings
from pytest_jail.remote.lent import questions
from pytest_jail.remote.lent.standard_input import Input
from pytest_jail.remote.outside_codec import OutsideCodec, Saved
from pytest_jail.remote.peer import Observer, Synchronizer
from pytest_jail.remote.proxies.modules import RemoteModule
from pytest_jail.remote.proxies.mute import muted
from pytest_jail.remote.proxies.objects import is_remote
from pytest_jail.remote.source.copy import SourceCopy
from pytest_jail.remote.source.doctests import Doctests
from pytest_jail.remote.source.guard import Guard
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: Where the module's files are below the jail's top, and its working directory.
FOLDER = "tmp/submission"
_MOST_COMPILED = 16 << 20
#: A test may lower the recursion limit to see that the module does not recurse. Our own code needs this much.
_OWN_FRAMES = 400
_ANSWERS = ("return", "raise", "refuse")
_PROGRAMS = ("popen", "process", "run_script")
#: The requests that run the module's own code.
_SYNCHRONIZED = frozenset(
    {"call", "special", "getattr", "setattr", "import", "take", "example", "await", "exit", *_PROGRAMS}
)
#: These hand the module a value whatever their arguments are.
_DISCLOSING = frozenset(
    {"setattr", "set_random", "take_files", "patch", "variables", "descriptor", "freeze", *_PROGRAMS}
)
_get_limit, _set_limit = sys.getrecursionlimit, sys.setrecursionlimit


class Commit(NamedTuple):
    log: tuple[tuple[bytes, str], ...]
    imported: frozenset[str]
    codec: Saved
    synchronizers: tuple[object, ...]


class Session:
    def __init__(
        self,
        names: tuple[str, ...],
        files: Mapping[str, bytes],
        connect: Callable[[], Connection],
        *,
        for_tests: bool = False,
        conduct: Conduct | None = None,
        folder: str = FOLDER,
        shared_files: SharedFiles | None = None,
    ) -> None:
        """``for_tests``: a run of tests owns it, which replays what is committed and catches SystemExit."""
        self.names = names
        self.conduct = conduct
        self.codec = OutsideCodec(self)
        self.connection: Connection | None = None
        #: Why this jail is of no more use. Every later request raises it again.
        self.failure: Exception | None = None
        #: What the caller asked for and could not be done faithfully, even if it caught the CannotCross.
        self.refusals = Reasons()
        #: Where our rules, and not the module, decided something. They may explain a failure.
        self.rulings = Reasons()
        self.is_for_tests = for_tests
        self.exit_class: type[BaseException] = SystemExit if for_tests else Exited
        #: A test or its fixtures are running, and whether anybody would catch a SystemExit.
        self.in_test, self.may_exit = False, not for_tests
        self.is_in_wide_fixture = False
        #: A test file has imported a name that a notebook lacks.
        self.has_undefined = False
        self.observer: Observer | None = None
        self.recursion_limit = 0
        self.undo = ExitStack()
        self._connect = connect
        seed = int.from_bytes(os.urandom(7), "little")
        listed = [part for entry in files.items() for part in entry]
        self.shared_files = shared_files
        work = shared_files.work.path if shared_files else None
        start = ["start", None, folder, work, seed, bool(conduct and conduct.learning)]
        self._start = wire.pack([*start, [~CODES[tuple], None, [*names]], *listed])
        #: Bytes that mean nothing out here. See ``keep_compiled``.
        self._compiled: list[bytes] = []
        self._modules: dict[str, RemoteModule] = {}
        #: The modules that have been imported in any jail, in order, and in this one.
        self._imported: dict[str, None] = {}
        self._imported_here: frozenset[str] = frozenset()
        self._raising_warnings: set[bytes] = set()
        self._lock = threading.RLock()
        self._depth = 0
        #: Each message sent, and the verb that it got back.
        self._log: list[tuple[bytes, str]] | None = [] if for_tests else None
        self.source = SourceCopy(self, files, folder)
        self.guard = Guard(self)
        self.doctests = Doctests(self)
        self.surroundings = Surroundings(self, files)
        self._measures = Measures(self)
        self._synchronizers: list[Synchronizer] = [self.surroundings, self._measures]
        if shared_files:
            self._synchronizers.append(shared_files)
            shared_files.follow(self)
        self._committed = self._state()

    def add_synchronizer(self, synchronizer: Synchronizer) -> None:
        self._synchronizers.append(synchronizer)
        self._committed = self._state()

    def _state(self) -> Commit:
        synchronizers = tuple(it.save() for it in self._synchronizers)
        return Commit(tuple(self._log or ()), self._imported_here, self.codec.save(), synchronizers)

    def module(self, name: str) -> RemoteModule:
        if name.partition(".")[0] not in self.names:
            raise ValueError("a module that is not untrusted")
        if name not in self._modules:
            self._modules[name] = RemoteModule(name, self)
        return self._modules[name]

    def permits(self, act: str) -> bool:
        return self.conduct is None or self.conduct.permits(act)

    def note_use(self) -> None:
        if self.observer is not None:
            self.observer.used()

    def refuse(self, reason: str) -> NoReturn:
        self.refusals.add(reason)
        raise CannotCross(reason) from None

    @property
    def imported(self) -> set[str]:
        """The top-level modules that the caller has asked for."""
        return {name.partition(".")[0] for name in self._modules}

    @property
    def sent(self) -> int:
        """How many messages a replay would send, were everything committed."""
        return len(self._log or ())

    @property
    def changed(self) -> bool:
        """Whether anything has happened since the last commit."""
        return self.failure is not None or self.sent > len(self._committed.log)

    def commit(self) -> None:
        """Make all that has happened part of every later jail."""
        if self.failure is None and self._log is not None and self.changed:
            with patches.lifted():
                self._committed = self._state()

    def keep_compiled(self) -> None:
        """Spare later jails the compiling. This one could put into the code whatever it has been told."""
        if self.connection is not None and self.changed and self.failure is None:
            with suppress(Exception), patches.lifted():  # a failure stays in self.failure
                entries = [it for it in self.exchange("compiled") if type(it) is bytes]
                if sum(map(len, self._compiled + entries)) < _MOST_COMPILED and len(entries) < 10_000:
                    self._compiled += entries

    def reset(self) -> None:
        """End the jail, and go back to the last commit."""
        with self._lock, patches.lifted() if self.connection or self.changed else nullcontext():
            if self._log is not None and self.changed:
                log, self._imported_here, saved, synchronizers = self._committed
                self._log, self.failure = [*log], None
                self.codec.restore(saved)
                for synchronizer, state in zip(self._synchronizers, synchronizers, strict=True):
                    synchronizer.restore(state)
            if self.connection is not None:
                self._measures.count()
                self.connection.close()
                self.connection = None

    def close(self) -> None:
        with self.undo:
            self.reset()
        self.failure = JailError("the untrusted module's jail has been closed")

    def judge(self) -> Outcome | None:
        """The verdict on what the jail has done since it was last judged, if it has done anything."""
        if self.connection is None or not self.connection.has_worked:
            return None
        with patches.lifted():
            return self.connection.judge()

    def count_output(self, size: int) -> None:
        """Count what a program has written to a pipe of the test's against the jail's limit."""
        try:
            with patches.lifted() if size else nullcontext():
                self.connected().count_output(size)
        except (Killed, JailError) as error:
            self.fail(error)

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.request("call", target, tuple(kwargs.items()) if kwargs else None, *args)
        except StopIteration as error:
            # It would quietly cut short a test's all(map(function, cases)).
            if isinstance(target, type) or target._jail_origin:
                self.rulings.add("a function's StopIteration arrives as a RuntimeError")
                raise RuntimeError("the function raised StopIteration") from error
            raise

    def request(self, verb: str, *values: Any) -> Any:
        """Have the inside do one thing, and serve its questions meanwhile."""
        with self._lock:
            limit, was_confined = _get_limit(), self._depth and confinement.state.is_confined
            if limit < _OWN_FRAMES:
                _set_limit(limit + _OWN_FRAMES)
            if was_confined:
                confinement.state.is_confined = False
            try:
                patches.lift()
                if self._depth or self.codec.busy or self.failure:
                    return self.exchange(verb, *values)
                self.recursion_limit = limit
                return self._outermost(verb, values)
            finally:
                patches.lower()
                if was_confined:
                    confinement.state.is_confined = True
                if limit < _OWN_FRAMES:
                    _set_limit(limit)

    def _outermost(self, verb: str, values: tuple[Any, ...]) -> Any:
        self.note_use()
        # Connect first: a new connection widens the search for patches, which the synchronizers then send.
        if self.connection is None:
            self.connected()
        if len(self._imported) > len(self._imported_here):
            self._import_again(values[0] if verb == "import" else None)
        synchronizers = self._synchronizers if verb in _SYNCHRONIZED else ()
        for synchronizer in synchronizers:
            synchronizer.before(self, values)
        result = None
        try:
            result = self.exchange(verb, *values)
        finally:
            for synchronizer in () if self.failure else synchronizers:
                synchronizer.after(self, result)
        if verb == "import":
            self._imported[values[0]] = None
            self._imported_here |= {values[0]}
        return result

    def _import_again(self, wanted: str | None) -> None:
        """What an earlier test imported is still imported for this one, so importing it says nothing."""
        for name in [it for it in self._imported if it not in self._imported_here and it != wanted]:
            self._imported_here |= {name}
            try:
                with self.connected().repeating():
                    self.exchange("import", name)
            except (Killed, JailError) as error:
                self.fail(error)
            except Exception, SystemExit:
                if self.failure is not None:
                    raise

    def exchange(self, verb: str, *values: Any, is_trial: bool = False) -> Any:
        """A request with no synchronizers, made while the patches are lifted. A trial may fail to cross."""
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)
        if self.codec.busy:
            raise CannotCross("an object in the jail was used while a value was crossing")
        if self.conduct is not None and verb in ("getattr", "call"):
            self.conduct.refuse_stray(values[0])
        connection, updated = self.connection or self.connected(), self.codec.updated
        try:
            data = self.codec.dumps(verb, values)
        except CannotCross as error:
            if is_trial:
                raise
            self.refuse(str(error))
        if self.observer is not None and (updated != self.codec.updated or _discloses(verb, values)):
            self.observer.told()
        self._depth += 1
        try:
            answer, result = self._converse(connection, data, (verb, *values[:1]))
        except (Killed, JailError, Misbehaved) as error:
            self.fail(error)
        except BaseException as error:
            self.failure = Misbehaved(f"a call into the jail was cut short by {type(error).__name__}")
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                connection.rest()
        if answer == "return":
            return result
        if answer == "refuse":
            self.refuse(printable(str(result)[:1000]))
        raise self.raisable(result)

    def raisable(self, error: object) -> BaseException:
        """An exception from the jail, unless it could steer the run."""
        is_lent = id(error) in self.codec.numbers
        if not (isinstance(error, Exception | SystemExit) or (isinstance(error, BaseException) and is_lent)):
            self.fail(Misbehaved("the untrusted module broke the protocol: it raised no exception"))
        if getattr(type(error), "_jail_exits", False) or (
            isinstance(error, SystemExit) and not self.may_exit
        ):
            name = f"{type(error).__name__}({', '.join(printable(repr(it)[:200]) for it in error.args)})"
            failure = Misbehaved(f"the untrusted module raised {name}, which can only fail a test")
            failure.__context__ = error.__context__
            self.fail(failure)
        return error

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error.with_traceback(None)

    def _converse(self, connection: Connection, data: bytes, request: tuple[Any, ...]) -> tuple[str, Any]:
        while True:
            reply = self._reply_to(connection, data)
            try:
                verb, values = self.codec.loads(reply)
                if self._log is not None:
                    self._log.append((data, verb))
                result = values[0]
                if verb not in _ANSWERS and verb not in questions.QUESTIONS:
                    raise ValueError("an unknown verb")
                if self.conduct and (strays := self.conduct.find_strays(request, verb, self.codec.arrivals)):
                    result = muted(result, strays.depths, has_objects=strays.hold_objects)
            except CannotCross as error:
                raise Misbehaved(f"the untrusted module's answer was refused: {error}") from None
            except Exception as error:
                raise self._broken_protocol(error) from None
            finally:
                self.codec.arrivals.clear()
            if verb in _ANSWERS:
                return verb, result
            del reply
            data = answers.answer(self, verb, values)

    def _broken_protocol(self, error: Exception) -> Exception:
        if error is self.failure:  # raised by a signal's handler
            return error
        reason = f"{type(error).__name__}: {printable(str(error)[:100])}"
        return Misbehaved(f"the untrusted module broke the protocol ({reason})")

    def _reply_to(self, connection: Connection, data: bytes) -> bytes | bytearray:
        """The next message that is no notice."""
        while (reply := connection.exchange(data)).startswith(wire.NOTICE):
            try:
                if connection.quiet:
                    raises = bytes(reply) in self._raising_warnings
                elif raises := questions.hear_notice(self, *wire.unpack(reply)[1]):
                    self._raising_warnings.add(bytes(reply))
            except Exception as error:
                raise self._broken_protocol(error) from None
            data = wire.pack([raises])
        return reply

    def connected(self) -> Connection:
        """The jail's connection. A fresh jail is first told all that has been committed."""
        if self.connection is not None:
            return self.connection
        try:
            with patches.lifted():
                connection = self.connection = self._connect()
                connection.select = self.source.own_frames
                if self.shared_files:
                    connection.share(os.path.dirname(self.shared_files.root))
                connection.send(self._start)
                connection.send(wire.pack(["compiled", None, *self._compiled]))
                if self._log:
                    with connection.repeating():
                        self._replay(connection, self._log)
        except (Killed, JailError, Misbehaved) as error:
            self.fail(error)
        except BaseException as error:
            self.failure = JailError(f"the jail's start was cut short by {type(error).__name__}: {error}")
            raise
        return connection

    def _replay(self, connection: Connection, log: list[tuple[bytes, str]]) -> None:
        for data, verb in log:
            if not wire.has_verb(self._reply_to(connection, data), verb):
                raise Misbehaved(
                    "the untrusted module behaved differently in this test's fresh jail when the calls made "
                    "at import or by wider fixtures were repeated there"
                )


def _discloses(verb: str, values: tuple[Any, ...]) -> bool:
    if verb in ("call", "special", "original", "pyplot"):
        return (verb != "special" and values[1] is not None) or not all(map(is_remote, values[2:]))
    return verb in _DISCLOSING or (verb == "stdin" and not isinstance(values[0], Input | None))
