"""The process inside the jail: it imports the untrusted modules and does what the outside asks.

A zygote prepares this once and is forked into each jail. Nothing here is trusted by the outside.
"""

import _imp
import _socket
import _thread
import contextlib
import importlib
import io
import marshal
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import source_hash
from typing import Any, NoReturn

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec import wire
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.files.inside import FilesInside
from pytest_jail.remote.in_step import seeds
from pytest_jail.remote.programs.inside import Processes
from pytest_jail.remote.serving import operations
from pytest_jail.remote.serving.applying import SurroundingsInside
from pytest_jail.remote.serving.inside_codec import InsideCodec
from pytest_jail.remote.serving.notebook_loading import Notebooks
from pytest_jail.sandbox.channel import Channel
from pytest_jail.sandbox.processes import last_words

__builtins__ = UNPATCHED
CHANNEL, _STACKS = 3, 4
#: What answers to exercises import most. Here it costs once, not once a test.
_PRELOADED = "bisect functools heapq itertools math selectors string subprocess textwrap typing unicodedata"
#: How long one coroutine may hold the turn while the caller's event loop has others to run.
_SLICE_SECONDS = 0.005
#: The requests that run the module's own code, and so meet the test's patches.
_PATCHED = frozenset(
    [
        "call",
        "special",
        "getattr",
        "setattr",
        "delattr",
        "import",
        "exit",
        "await",
        "take",
        "example",
        "original",
        "run_script",
    ]
)
_getpid = os.getpid


class Server:
    def __init__(self, channel: int) -> None:
        self._channel = Channel(
            _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, channel), wire.MAX_BYTES
        )
        self._codec = InsideCodec(self._ask)
        #: Whose turn it is to use the channel. The module's threads get it only while a call runs.
        self._turn = threading.RLock()
        self._pid, self._folder = 0, ""
        self._streams = sys.stdout, sys.stderr
        self._imported: set[str] = set()
        self._compiled: list[bytes] = []
        #: The reference's data files that it has not opened so far, by their paths.
        self._unread: dict[str, str] = {}
        self._loop: Any = None
        self._tasks: dict[int, Any] = {}
        self._notebooks = Notebooks(self._codec.describe)
        self._codec.by_cell = self._notebooks.by_cell
        self._files = FilesInside(self._notify)
        self._surroundings = SurroundingsInside(self._notify)
        self.operations: dict[str, Callable[..., Any]] = {
            **operations.OPERATIONS,
            **self._surroundings.operations,
            **Processes().operations,
            "failed_cells": lambda: tuple(self._notebooks.errors),
            "original": lambda address, *rest: operations.call(self._surroundings.original(address), *rest),
            "import": self._import,
            "await": self._await,
            "cancel": self._cancel,
            "compiled": self._take_compiled,
            "set_random": seeds.set_state,
            "get_random": seeds.get_state,
            "take_files": self._files.take,
            "give_files": self._files.give,
        }

    def run(self) -> NoReturn:
        self._pid = _getpid()
        os.set_inheritable(CHANNEL, False)
        os.set_inheritable(_STACKS, False)
        last_words.arrive()
        self._turn.acquire()
        self._start(*self._receive()[1])
        self._reuse_code(*self._receive()[1])
        while True:
            self._answer(outermost=True)
            self._codec.release_sent()

    def _start(
        self,
        folder: str,
        work: str | None,
        seed: int,
        is_reference: bool,
        names: tuple[str, ...],
        *files: Any,
    ) -> None:
        self._folder = folder = os.path.abspath(folder)
        given = dict(zip(files[::2], files[1::2], strict=True))
        self._files.lay_out(folder, work, given.items())
        self._notebooks.start(folder, given)
        self._codec.modules = names
        for name in names:
            if sys.modules.pop(name, None):  # the module shadows one of the standard library's
                for child in [it for it in sys.modules if it.startswith(name + ".")]:
                    del sys.modules[child]
        sys.path.insert(0, folder)
        sys.argv = [f"{it}.py" for it in names[:1]]
        sys.dont_write_bytecode = True
        # A replay must draw the same numbers as the jail that was recorded.
        random.seed(seed)
        if generator := sys.modules.get("numpy.random"):
            generator.seed(seed % 2**32)
        self.connect_console()
        if is_reference:
            self._report_reads({f"{work or folder}/{it}": it for it in given if not it.endswith(".py")})

    def _report_reads(self, names: dict[str, str]) -> None:
        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in ("open", "sqlite3.connect") and isinstance(arguments[0], str | os.PathLike):  # noqa: SIM102
                if not self._files.is_busy and (name := names.pop(os.path.realpath(arguments[0]), None)):
                    self._notify("opened", name)

        self._unread = names
        for path in names:
            os.utime(path, (0, os.stat(path).st_mtime))
        if names:
            sys.addaudithook(hear)

    def _report_other_reads(self) -> None:
        """A program or a library in C raises no audit event."""
        for path in [it for it in self._unread if os.path.exists(it) and os.stat(it).st_atime]:
            self._notify("opened", self._unread.pop(path))

    def _reuse_code(self, *entries: bytes) -> None:
        """Each entry is a source file's key, then the code that an earlier jail compiled from it."""
        known = dict(zip(entries[::2], entries[1::2], strict=True))
        compile_source: Any = SourceFileLoader.source_to_code
        folder = self._folder + "/"

        def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            if not (type(data) is bytes and str(path).startswith(folder)):
                return compile_source(loader, data, path, *args, **kwargs)
            key = source_hash(data + os.fsencode(str(path).removeprefix(folder)))
            if key in known:
                code = marshal.loads(known[key])
                _imp._fix_co_filename(code, str(path))  # type: ignore[attr-defined]  # its folder may differ
                return code
            code = compile_source(loader, data, path, *args, **kwargs)
            self._compiled += key, marshal.dumps(code)
            return code

        SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment,method-assign]

    def _take_compiled(self) -> tuple[bytes, ...]:
        entries, self._compiled = tuple(self._compiled), []
        return entries

    def connect_console(self) -> None:
        warnings.showwarning = self._warn  # type: ignore[assignment]
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)

    def _read(self) -> bytearray:
        try:
            return self._channel.receive()
        except EOFError:
            os._exit(0)

    def _receive(self) -> tuple[str, list[Any]]:
        return self._codec.loads(self._read())

    def _send(self, data: bytes) -> None:
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        self._channel.send(data)

    def _answer(self, *, outermost: bool) -> tuple[str, Any] | None:
        """Serve one request. If the message answers a question of ours instead, return it."""
        try:
            verb, values = self._receive()
            if verb in ("return", "raise"):
                return verb, values[0]
            if outermost:
                self._turn.release()
            were_applied = self._surroundings.apply(verb in _PATCHED)
            try:
                reply = "return", self.operations[verb](*values)
            finally:
                self._surroundings.apply(were_applied)
                del values
                if outermost:
                    self._turn.acquire()
                    if verb in _PATCHED or verb in ("popen", "process"):
                        self._files.tell_of_changes(after_a_call=verb != "getattr")
                        if self._unread:
                            self._report_other_reads()
        except BaseException as error:
            reply = "raise", error
        if _getpid() != self._pid:  # the module forked, and its child returned
            os._exit(0)
        try:
            data = self._codec.dumps(reply[0], reply[1:])
        except Exception as error:
            self._codec.shared.end_all()
            reason = error if isinstance(error, CannotCross) else f"the result cannot cross: {error!r}"
            data = self._codec.dumps("refuse", [str(reason)])
        self._send(data)
        return None

    def _in_turn(self, talk: Callable[[], Any]) -> Any:
        """Use the channel from within the module's code."""
        with self._turn:
            if _getpid() != self._pid:
                raise CannotCross("only the module's first process can reach the caller")
            if self._codec.busy:
                raise CannotCross("something of the caller's was used while a value was crossing")
            if _thread._count():  # the module's other threads go on, and must meet the patches
                return talk()
            were_applied = self._surroundings.apply(False)
            try:
                return talk()
            finally:
                self._surroundings.apply(were_applied)

    def _ask(self, verb: str, *values: object) -> Any:
        def talk() -> tuple[str, Any]:
            self._send(self._codec.dumps(verb, values))
            while (answer := self._answer(outermost=False)) is None:
                pass
            return answer

        verdict, value = self._in_turn(talk)
        if verdict == "raise":
            raise value
        return value

    def _notify(self, *notice: object) -> bool:
        def talk() -> object:
            self._send(wire.pack(["notice", [*notice]]))
            return wire.unpack(self._read())[0]

        return not self._codec.busy and _getpid() == self._pid and bool(self._in_turn(talk))

    def _warn(self, message: Warning, category: type, filename: str, lineno: int, *rest: object) -> None:
        classes = [[it.__module__, it.__qualname__] for it in category.__mro__]
        if self._notify("warn", str(message), classes, filename.rpartition("/")[2], lineno):
            raise message

    def _import(self, name: str) -> bool:
        if name in self._imported and name in sys.modules:
            module = importlib.reload(sys.modules[name])
        else:
            module = importlib.import_module(name)
        self._imported.add(name)
        return hasattr(module, "__path__")

    def _await(self, awaitable: Any) -> tuple[Any] | None:
        """Let an awaitable run for a slice. Once it is done, return its result in a tuple."""
        import asyncio

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        if id(awaitable) not in self._tasks:
            self._tasks[id(awaitable)] = asyncio.ensure_future(awaitable, loop=self._loop), awaitable
        task = self._tasks[id(awaitable)][0]
        self._loop.run_until_complete(asyncio.wait([task], timeout=_SLICE_SECONDS))
        if not task.done():
            return None
        del self._tasks[id(awaitable)]
        return (task.result(),)

    def _cancel(self, awaitable: Any) -> None:
        if id(awaitable) in self._tasks:
            task = self._tasks.pop(id(awaitable))[0]
            task.cancel()
            self._loop.run_until_complete(sys.modules["asyncio"].wait([task], timeout=_SLICE_SECONDS))
        elif hasattr(awaitable, "close"):
            awaitable.close()


def prepare(*libraries: str, server: type[Server] = Server) -> Callable[[], NoReturn]:
    """In the zygote: do all that is the same in every jail."""
    for name in _PRELOADED.split():
        importlib.import_module(name)
    for name in libraries:
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):  # it will fail again
            importlib.import_module(name)
    # Line buffering, so that what was printed before a kill is shown.
    sys.stdout, sys.stderr = (
        open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    last_words.prepare(_STACKS)
    return server(CHANNEL).run
