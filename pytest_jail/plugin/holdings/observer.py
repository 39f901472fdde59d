"""Watching a wide fixture's set-up: what it leaves running or open, and what it reaches outside pytest."""

import _socket
import contextlib
import gc
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any

lazy import psutil

from pytest_jail.plugin.compat import pools
from pytest_jail.plugin.holdings import threads
from pytest_jail.plugin.holdings.backups import Backups, has_tables
from pytest_jail.plugin.holdings.descriptors import Descriptor, Kind, peer_of, service_at
from pytest_jail.plugin.holdings.other_writers import OtherWriters
from pytest_jail.remote.listening import listening
from pytest_jail.sandbox.host import within
from pytest_jail.values import Service
lazy from pytest_jail.sandbox.network.forwarder import tcp_table

_PROGRAMS = ("subprocess.Popen", "_posixsubprocess.fork_exec", "os.posix_spawn", "os.system", "os.fork")
_OPENINGS = ("open", "sqlite3.connect")
_EVENTS = (
    *_OPENINGS,
    "socket.connect",
    "socket.getaddrinfo",
    "os.mkdir",
    "tempfile.",
    *_PROGRAMS,
)
_ENGINE = re.compile(r"(docker|podman|containerd|crio|buildkit|lxd|incus)[\w./-]*\.sock(et)?$|(^|:)237[56]$")
_ENGINE_CLIENT = re.compile(r"(^|[/'\" ])(docker|docker-compose|podman|nerdctl)['\" ]")
#: The ports that well-known clients use when their command line names none.
_USUAL_PORTS = {r"psql|createdb|dropdb|pg_\w+": 5432, r"redis-(cli|server)": 6379, r"mysql\w*|mariadb": 3306}
_STATELESS_WRITERS = ("_io", "_csv", "csv", "pathlib")
_SLOW_SECONDS = 0.5
_clock = time.CLOCK_MONOTONIC


@dataclass
class Trace:
    """What one set-up of a fixture did."""

    #: What a fork cannot copy, such as "a thread". The fixture is live if there is any.
    holds: list[str] = field(default_factory=list)
    has_threads: bool = False
    services: set[Service] = field(default_factory=set)
    #: The variables that it asked for by name, and those that its database client reads by itself.
    variables: set[str] = field(default_factory=set)
    client_variables: set[str] = field(default_factory=set)
    #: The files that it keeps open for writing, and those that it appends to.
    files: set[str] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)
    #: Of the files that it keeps open: those that each set-up empties, those that it opens with SQLite,
    #: and those that its teardown leaves for the user.
    emptied: set[str] = field(default_factory=set)
    databases: set[str] = field(default_factory=set)
    lasting: set[str] = field(default_factory=set)
    ran_programs: bool = False
    uses_engine: bool = False
    #: It has effects outside pytest's memory, or takes long. So there must be one copy of it, and not two.
    is_single: bool = False
    seconds: float = 0.0
    #: Only a jail has told of it.
    is_hearsay: bool = False
    #: Its processes, while none of them has been seen to listen.
    silent_processes: list[Any] = field(default_factory=list)
    #: What it or its processes listen on.
    serves: set[Service] = field(default_factory=set)

    def find_servers(self) -> None:
        """A fixture need not wait until its server listens, so this is asked again for each test."""
        found = set()
        for parent in self.silent_processes:
            with contextlib.suppress(psutil.Error):
                found |= {it for process in (parent, *parent.children(True)) for it in _served_by(process)}
        if found:
            self.serves, self.silent_processes = self.serves | found, []


def is_engine(service: Service) -> bool:
    engine = os.environ.get("DOCKER_HOST", "")
    return bool(_ENGINE.search(str(service))) or engine.endswith(
        f":{service.port}" if service.port else service.host
    )


def _written_path(event: str, arguments: tuple[Any, ...]) -> str | None:
    """The file that an audit event opens for writing, if it does."""
    if event == "open" and arguments[2] & os.O_ACCMODE and not isinstance(arguments[0], int):
        return os.path.realpath(os.fsdecode(arguments[0]))
    if event == "sqlite3.connect":
        path = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
        return None if path in ("", ":memory:") else os.path.realpath(path)
    return None


def _gives_a_process(value: object) -> bool:
    """Whether tests get the handle of a running process. In a fork it would say that it has ended."""
    parts: list[Any] = [value, *gc.get_referents(value)]
    for it in (*parts, *(part for holder in parts if type(holder) is dict for part in holder.values())):
        if issubclass(type(it), subprocess.Popen) and it.returncode is None:
            return True
        if any(base.__module__ == "multiprocessing.process" for base in type(it).__mro__):
            return True
    return False


def _served_by(process: Any, own_fds: list[int] | None = None) -> set[Service]:
    found = set()
    for it in process.net_connections("tcp"):
        if it.status == psutil.CONN_LISTEN and (own_fds is None or it.fd in own_fds):
            found.add(service_at(tuple(it.laddr)))
    for it in process.net_connections("unix"):
        if it.laddr[:1] == "/" and (own_fds is None or it.fd in own_fds):
            found.add(service_at(it.laddr))
    return {it for it in found if it}


class Observer:
    """``opened`` gives the descriptors that the fixture has opened so far. ``sort`` says what they are.

    ``others`` is for a fixture outside any jail, and is closed with the backups.
    """

    def __init__(
        self,
        opened: Callable[[], list[int]],
        sort: Callable[[list[int]], Mapping[int, Descriptor]],
        is_temporary: Callable[[str], bool],
        others: OtherWriters | None = None,
    ) -> None:
        self._others = others
        self.trace = Trace()
        #: What the fixture gave. Set it before the watching ends.
        self.value: object = None
        self._opened, self._sort, self._is_temporary = opened, sort, is_temporary
        self._contacted: set[Service] = set()
        self._names: set[str] = set()
        self._written: set[str] = set()
        self._commands: list[str] = []
        self._earlier_children: set[Any] = set()
        self._earlier_sockets: set[object] = set()
        self.backups = Backups(is_temporary)
        self._keeps_backups = self._is_busy = self._changed_connection = False

    @contextlib.contextmanager
    def watching(self, *, is_outside: bool, may_drop_pools: bool = False) -> Iterator[None]:
        if type(os) is not ModuleType:
            yield
            return
        earlier_threads, started = threads.thread_ids(), time.clock_gettime(_clock)
        self._keeps_backups = is_outside
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(listening(_EVENTS, self._hear))
            if is_outside:
                hooks.enter_context(self._hearing_variables())
                hooks.enter_context(self._hearing_returns())
            yield
        self.trace.seconds = time.clock_gettime(_clock) - started
        if type(os) is ModuleType:
            self._conclude(threads.thread_ids() - earlier_threads, may_drop_pools)
        else:  # pyfakefs has replaced it, and no jail can be made while that lasts
            self.trace.holds, self.trace.is_single = ["a fake file system"], True

    def _hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if (
            self._is_busy
            or type(os) is not ModuleType
            or str(frame.f_globals.get("__name__")).startswith("pytest_jail")
        ):
            return
        self._is_busy = True
        try:
            with contextlib.suppress(OSError, TypeError, ValueError, IndexError):
                self._note(event, arguments)
        finally:
            self._is_busy = False

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (path := _written_path(event, arguments)) and event == "sqlite3.connect":
            self._before_writing(path, appends=False)
            self.trace.databases.add(path)
        elif path:
            # zipfile appends by trying "r+b" first, and "w+b" only if there is no such file.
            if arguments[2] & os.O_TRUNC and path not in self._written and not self._is_temporary(path):
                self.trace.emptied.add(path)
            self._written.add(path)
            self._before_writing(path, appends=bool(arguments[2] & os.O_APPEND))
        elif event.startswith("tempfile."):
            self.backups.made_up.append(os.path.realpath(os.fsdecode(arguments[0])))
        elif event == "os.mkdir" and arguments[2] == -1:
            if not os.path.lexists(path := os.path.realpath(os.fsdecode(arguments[0]))):
                self.backups.add(path, appends=False)
        elif event == "socket.connect" and (service := service_at(arguments[1])):
            self._contacted.add(service)
            self._names.add(service.host if service.port else "")
        elif event == "socket.getaddrinfo" and arguments[0]:
            self._names.add(os.fsdecode(arguments[0]))
        elif event.startswith(_PROGRAMS):
            if not self._commands:
                self._earlier_children, self._earlier_sockets = (
                    set(psutil.Process().children()),
                    {*tcp_table()},
                )
            self._commands.append(str(arguments[:2]))
            self._commands += [os.environ.get("PGPORT", "")]

    def _before_writing(self, path: str, *, appends: bool) -> None:
        if "/__pycache__/" in path or within(path, "/dev") or within(path, "/proc"):
            return
        if not self._is_temporary(path):
            self.trace.is_single = True
            self.trace.logs.update([path] * appends)
            if self._others:
                self._others.note_own(path)
        if self._keeps_backups:
            self.backups.add(path, appends=appends)

    @contextlib.contextmanager
    def _hearing_variables(self) -> Iterator[None]:
        """Copying the whole environment, as for a subprocess, does not count as asking for its variables."""
        environ: Any = os.environ
        if not hasattr(environ, "encodekey"):  # a fixture has put a dict in its place
            yield
            return
        encode, decode, listed = environ.encodekey, environ.decodekey, set[str]()

        def asked(name: str) -> object:
            if name in listed:
                listed.remove(name)
            else:
                self.trace.variables.add(name)
            return encode(name)

        def passed_over(key: bytes) -> object:
            listed.add(name := decode(key))
            return name

        environ.encodekey, environ.decodekey = asked, passed_over
        try:
            yield
        finally:
            environ.encodekey, environ.decodekey = encode, decode

    @contextlib.contextmanager
    def _hearing_returns(self) -> Iterator[None]:
        """A client in C, such as libpq, raises no audit event. So look whenever a function has connected."""
        monitoring, event = sys.monitoring, sys.monitoring.events.PY_RETURN
        tool = next((it for it in (4, 3) if monitoring.get_tool(it) is None), None)
        if tool is None:  # an outer fixture is being watched, or other tools have taken them all
            yield
            return
        monitoring.use_tool_id(tool, "pytest-jail")
        monitoring.register_callback(tool, event, self._on_return)
        monitoring.set_events(tool, event)
        try:
            yield
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    def _on_return(self, code: CodeType, offset: int, value: object) -> object:
        if code.co_name.startswith("do_execute"):  # SQLAlchemy's
            statement = sys._getframe(1).f_locals.get("statement")
            self._changed_connection |= pools.changes_connection(statement)
        elif code.co_name.endswith("connect") or code.co_qualname.endswith("Connection.__init__"):
            self._contacted.update(
                filter(None, map(peer_of, self._opened() if type(os) is ModuleType else ()))
            )
            if type(value).__module__.startswith("psycopg2"):
                self._names.add(str(getattr(getattr(value, "info", None), "host", "")))
        else:
            return sys.monitoring.DISABLE
        return None

    def _conclude(self, new_threads: set[int], may_drop_pools: bool) -> None:
        trace = self.trace
        held = self._held()
        peers = {it.peer for it in held if it.peer}
        started = threads.surviving_a_fork(new_threads) if new_threads else []
        if (
            held
            and all(it.peer for it in held)
            and may_drop_pools
            and not (started or self._changed_connection)
        ):
            pools.drop_idle_connections(with_django=False)
            held = self._held()
        trace.has_threads = bool(started)
        trace.holds = list(dict.fromkeys([*["a thread"] * bool(started), *(it.description for it in held)]))
        if self._commands and _gives_a_process(self.value):
            trace.holds.append("a process")
        trace.files = {it.path for it in held if it.path}
        trace.logs -= trace.files
        trace.emptied &= trace.files
        trace.uses_engine = any(map(is_engine, self._contacted | peers)) or any(
            map(_ENGINE_CLIENT.search, self._commands)
        )
        if self._commands:
            self._find_processes()
        if any(it.kind is Kind.SOCKET for it in held):
            trace.serves |= _served_by(psutil.Process(), self._opened())
        if loopback := {it for it in self._contacted if it.port and (not it.host or it.host[:4] == "127.")}:
            listening_ports = {it.port for it in tcp_table() if it.listens}
            trace.services |= {it for it in loopback if it.port in listening_ports}
        trace.services |= {it for peer in peers for it in (peer, *self._by_name(peer))}
        trace.services = {it for it in trace.services if not is_engine(it)}
        if trace.services and any(name.startswith("psycopg") for name in sys.modules):
            trace.client_variables = {name for name in os.environ if name.startswith("PG")}
        trace.variables.intersection_update(os.environ)
        trace.is_single |= bool(trace.holds or self._contacted or trace.ran_programs)
        trace.is_single |= trace.seconds > _SLOW_SECONDS

    def _held(self) -> list[Descriptor]:
        """A text file that is handed to the tests as it is has no state but the kernel's, like a log."""
        values = self.value if type(self.value) is tuple else (self.value,)
        is_bare = all(type(it).__module__ in _STATELESS_WRITERS for it in values) and self.value is not None
        found = self._sort(self._opened()).values()
        return [it for it in found if it.is_live and not (is_bare and it.kind is Kind.TEXT)]

    def _by_name(self, peer: Service) -> Iterator[Service]:
        """The names under which the fixture may have looked that peer up."""
        for name in self._names - {"", "localhost", peer.host} if peer.port else ():
            with contextlib.suppress(OSError, UnicodeError):
                if peer in (service_at(it[4]) for it in _socket.getaddrinfo(name, peer.port)):
                    yield service_at((name, peer.port)) or peer

    def _find_processes(self) -> None:
        trace = self.trace
        trace.ran_programs = True
        for child in set(psutil.Process().children()) - self._earlier_children:
            with contextlib.suppress(psutil.Error):
                if (command := " ".join(child.cmdline())) != "pytest-jail" and not pools.is_helper(command):
                    trace.silent_processes.append(child)
        trace.find_servers()
        # A program that has ended or detached itself leaves only its sockets. Other processes of the host
        # leave such too, so a port counts only if the program's command line names it.
        text, now = " ".join(self._commands), tcp_table()
        named = {int(it) for it in re.findall(r"(?<!\d)\d{2,5}(?!\d)", text)}
        named |= {port for client, port in _USUAL_PORTS.items() if re.search(rf"\b({client})\b", text)}
        for row in set(now) - self._earlier_sockets:
            if row.listens and row.port in named:
                trace.serves.add(Service("", row.port))
            elif row.peer_port in named or row.port in named:
                self._contacted.add(Service("", row.peer_port if row.peer_port in named else row.port))

    def counting_writes(self) -> contextlib.AbstractContextManager[None]:
        """For a trial's teardown, whose writes are not another worker's."""

        def hear(event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
            with contextlib.suppress(OSError, TypeError, ValueError):
                if self._others and (path := _written_path(event, arguments)):
                    self._others.note_own(path)

        return listening(_OPENINGS, hear)

    def after_teardown(self, *, was_trial: bool) -> None:
        """Before another set-up: put back the temporary files, and after a trial those that it held."""
        trace = self.trace
        held = self._others.undisturbed(trace.files) if was_trial and self._others else set()
        left = (it for it in trace.files if os.path.isfile(it) and not self._is_temporary(it))
        trace.lasting = {it for it in left if it not in trace.databases or has_tables(it)}
        self.backups.restore(held)
        self.forget_backups()

    def forget_backups(self) -> None:
        self.backups.close()
        if self._others:
            self._others.close()
