"""The caller's side of the conversation with a set of untrusted modules, across one jail after another.

Whatever was sent up to the last ``commit`` is kept. After ``reset``, the next request opens a fresh
jail and sends all that again first, so the proxies made until then mean the same in the new jail.
"""

import builtins
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any, NamedTuple, NoReturn, Protocol

from pytest_jail.errors import JailError, Killed
from pytest_jail.remote import codec, lent_objects
from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.importer import RemoteModule
from pytest_jail.remote.mirrors import is_standard
from pytest_jail.remote.outside import OutsideCodec, Saved
from pytest_jail.remote.plain import CODES
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome

__tracebackhide__ = True
#: Where the module's files are in the jail, and its working directory.
FOLDER = "/tmp/submission"
_MOST_COMPILED = 16 << 20
_ANSWERS = ("return", "raise", "refuse")
#: The requests that run the module's own code.
_ESCORTED = frozenset({"call", "special", "getattr", "setattr", "import"})


class Escort(Protocol):
    """Keeps something of the caller's process in step with the jail, around each outermost request."""

    def before(self, session: "Session", values: tuple[object, ...]) -> None: ...
    def after(self, session: "Session") -> None: ...
    def save(self) -> object: ...
    def restore(self, saved: Any) -> None: ...


class Commit(NamedTuple):
    log: tuple[tuple[bytes, str], ...]
    print_patched: bool
    codec: Saved
    escorts: tuple[object, ...]


class Session:
    def __init__(
        self,
        names: tuple[str, ...],
        files: Mapping[str, bytes],
        connect: Callable[[], Connection],
        *,
        replays: bool = False,
        conduct: Conduct | None = None,
        folder: str = FOLDER,
        escorts: Sequence[Escort] = (),
    ) -> None:
        self.names = names
        self.conduct = conduct
        self.codec = OutsideCodec(self)
        self.connection: Connection | None = None
        #: Why this jail is of no more use. Every later request raises it again.
        self.failure: Exception | None = None
        #: How many requests have handed the module a value.
        self.disclosures = 0
        self._connect = connect
        self._escorts = escorts
        seed = int.from_bytes(os.urandom(7), "little")
        listed = [part for entry in files.items() for part in entry]
        self._start = codec.frame(["start", None, folder, seed, [~CODES[tuple], None, [*names]], *listed])
        #: Bytes that mean nothing out here. See ``keep_compiled``.
        self._compiled: list[bytes] = []
        self._modules: dict[str, RemoteModule] = {}
        self._lock = threading.RLock()
        self._depth = 0
        self._print_patched = False
        #: Each message sent, and the verb that it got back.
        self._log: list[tuple[bytes, str]] | None = [] if replays else None
        self.committed = self._state()

    def _state(self) -> Commit:
        escorts = tuple(it.save() for it in self._escorts)
        return Commit(tuple(self._log or ()), self._print_patched, self.codec.save(), escorts)

    def module(self, name: str) -> RemoteModule:
        if name.partition(".")[0] not in self.names:
            raise ValueError("a module that is not untrusted")
        if name not in self._modules:
            self._modules[name] = RemoteModule(name, self)
        return self._modules[name]

    def permits(self, act: str) -> bool:
        return self.conduct is None or self.conduct.permits(act)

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
        return self.failure is not None or self.sent > len(self.committed.log)

    def commit(self) -> None:
        """Make all that has happened part of every later jail."""
        if self.failure is None and self._log is not None and self.changed:
            self.committed = self._state()

    def keep_compiled(self) -> None:
        """Spare later jails the compiling. This one could put into the code whatever it has been told."""
        if self.connection is not None and self.changed and self.failure is None:
            with contextlib.suppress(Exception):  # a failure stays in self.failure
                entries = [it for it in self.request("compiled") if type(it) is bytes]
                if sum(map(len, self._compiled + entries)) < _MOST_COMPILED and len(entries) < 10_000:
                    self._compiled += entries

    def reset(self, to: Commit | None = None) -> None:
        """End the jail, and go back to the last commit, or to another one."""
        with self._lock:
            if self._log is not None and (to or self.changed):
                log, self._print_patched, saved, escorts = self.committed = to or self.committed
                self._log, self.failure = [*log], None
                self.codec.restore(saved)
                for escort, state in zip(self._escorts, escorts, strict=True):
                    escort.restore(state)
            if self.connection is not None:
                self.connection.close()
                self.connection = None

    def close(self) -> None:
        self.reset()
        self.failure = JailError("the untrusted module's jail has been closed")

    def judge(self) -> Outcome | None:
        """The verdict on what the jail has done since it was last judged, if it has done anything."""
        return self.connection.judge() if self.connection else None

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.disclosures += bool(args or kwargs)
        try:
            return self.request("call", target, tuple(kwargs.items()) if kwargs else None, *args)
        except StopIteration as error:
            # It would quietly cut short a test's all(map(function, cases)).
            if isinstance(target, type) or target._jail_origin:
                raise RuntimeError("the function raised StopIteration") from error
            raise

    def request(self, verb: str, *values: Any) -> Any:
        """Have the inside do one thing, and serve its questions meanwhile."""
        with self._lock:
            if not self._escorts or self._depth or self.codec.busy or self.failure or verb not in _ESCORTED:
                return self.exchange(verb, *values)
            for escort in self._escorts:
                escort.before(self, values)
            try:
                return self.exchange(verb, *values)
            finally:
                for escort in () if self.failure else self._escorts:
                    escort.after(self)

    def exchange(self, verb: str, *values: Any) -> Any:
        """A request with no escorts."""
        with self._lock:
            if self.failure is not None:
                raise type(self.failure)(*self.failure.args)
            if self.codec.busy:
                raise CannotCross("an object in the jail was used while a value was crossing")
            if (type(builtins.print) is BuiltinFunctionType) is self._print_patched:
                self._print_patched = not self._print_patched
                self.exchange("printer", self._print_patched)
            if self.conduct is not None and verb in ("getattr", "call"):
                self.conduct.refuse_stray(values[0])
            data = self.codec.dumps(verb, values)
            self._depth += 1
            try:
                answer, result = self._converse(data, (verb, *values[:1]))
            except (Killed, JailError, Misbehaved) as error:
                self.fail(error)
            except BaseException as error:
                self.failure = Misbehaved(f"a call into the jail was cut short by {type(error).__name__}")
                raise
            finally:
                self._depth -= 1
                if not self._depth:
                    self.codec.shared.end_crowded()
                    if self.connection is not None:
                        self.connection.rest()
            if answer == "return":
                return result
            if answer == "refuse":
                raise CannotCross(printable(str(result)[:1000]))
            if not isinstance(result, Exception):
                self.fail(Misbehaved("the untrusted module broke the protocol: it raised no exception"))
            if getattr(type(result), "_jail_exits", False):
                name = (
                    f"{type(result).__name__}({', '.join(printable(repr(it)[:200]) for it in result.args)})"
                )
                failure = Misbehaved(f"the untrusted module raised {name}, which can only fail a test")
                failure.__context__ = result.__context__
                self.fail(failure)
            raise result

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error.with_traceback(None)

    def _converse(self, data: bytes, request: tuple[Any, ...]) -> tuple[str, Any]:
        connection = self.connection or self._open()
        while True:
            reply = connection.exchange(data)
            try:
                verb, values = self.codec.loads(reply)
                if self._log is not None:
                    self._log.append((data, verb))
                serve, result = (None, values[0]) if verb in _ANSWERS else (_QUESTIONS[verb], None)
                if self.conduct is not None:
                    result = self.conduct.check(request, verb, result, self.codec.arrivals)
            except Misbehaved:
                raise
            except CannotCross as error:
                raise Misbehaved(f"the untrusted module's answer was refused: {error}") from None
            except Exception as error:
                if error is self.failure:  # raised by a signal's handler
                    raise
                reason = f"{type(error).__name__}: {printable(str(error)[:100])}"
                raise Misbehaved(f"the untrusted module broke the protocol ({reason})") from None
            finally:
                self.codec.arrivals.clear()
            if serve is None:
                return verb, result
            del reply
            try:
                data = self.codec.dumps("return", [serve(self, *values)])
            except Exception as error:
                if self.failure is not None:
                    raise self.failure from None
                data = self.codec.dumps("raise", [error])

    def _open(self) -> Connection:
        connection = self.connection = self._connect()
        connection.send(self._start + codec.frame(["compiled", None, *self._compiled]))
        connection.quiet = True
        for data, verb in self._log or ():
            reply = connection.exchange(data)
            try:
                same = codec.verb_of(reply) == verb
            except Exception:
                same = False
            if not same:
                raise Misbehaved(
                    "the untrusted module behaved differently in this test's fresh jail when the calls made "
                    "at import or by wider fixtures were repeated there"
                )
        connection.quiet = False
        return connection

    def _lent(self, number: int, role: str) -> Any:
        value, its_role = self.codec.lent[number]
        if role != its_role:
            raise TypeError("that was not lent for this")
        return value

    def _serve_call(self, number: int, keywords: Any, *args: object) -> object:
        return self._lent(number, "call")(*args, **dict(keywords or ()))

    def _serve_use(self, number: int, act: str, name: str, keywords: Any, *args: object) -> object:
        return lent_objects.use(self._lent(number, "object"), act, name, keywords, args)

    def _serve_next(self, number: int) -> object:
        return next(self._lent(number, "iterator"))

    def _serve_input(self, prompt: object) -> tuple[object] | None:
        if type(builtins.input) is BuiltinFunctionType:
            return None
        try:
            return (builtins.input(prompt),)
        except TypeError:
            if prompt != "":
                raise
            return (builtins.input(),)

    def _serve_read(self, size: int) -> str:
        return "" if _stdin_is_the_runners() else str(sys.stdin.read(size))

    def _serve_readline(self, size: int) -> str:
        return "" if _stdin_is_the_runners() else str(sys.stdin.readline(size))

    def _serve_print(self, keywords: Any, *args: object) -> None:
        if self._print_patched:
            builtins.print(*args, **{name: it for name, it in keywords if name in ("sep", "end", "flush")})

    def _serve_warn(self, message: str, category: type, filename: str, line: int) -> None:
        # xdist's controller imports and calls the class that a warning names, so that is never a mirror.
        real = next(it for it in type.mro(category) if is_standard(it) and issubclass(it, Warning))
        place = f"<{printable(filename[:200])}>"
        warnings.warn_explicit(printable(message[:2000]), real, place, int(line), "untrusted")


def _stdin_is_the_runners() -> bool:
    """The module may read only what a test has put in place of the real input, or of pytest's stand-in."""
    return sys.stdin is sys.__stdin__ or type(sys.stdin).__name__ == "DontReadFromInput"


_QUESTIONS: dict[str, Callable[..., object]] = {
    name.removeprefix("_serve_"): it for name, it in vars(Session).items() if name.startswith("_serve_")
}
