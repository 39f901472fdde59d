"""The monitor's loop. Its orders come on descriptor 0, from its owner and never from jailed code."""

import _socket
import contextlib
import errno
import functools
import marshal
import os
import resource
import select
import struct
import time
from collections.abc import Callable
from typing import Any

from pytest_jail.native import libseccomp, portable
from pytest_jail.sandbox.monitor import folders
from pytest_jail.sandbox.monitor.family import Family, Root
from pytest_jail.sandbox.monitor.meter import Meter
from pytest_jail.sandbox.monitor.notices import LATER, Handler, Notice
from pytest_jail.sandbox.monitor.orders import LARGEST_MESSAGE, Duties
from pytest_jail.sandbox.monitor.process_calls import ProcessCalls
from pytest_jail.sandbox.processes.init import PATIENCE_MILLISECONDS, is_readable
lazy from pytest_jail.sandbox.monitor.file_calls import FileCalls
lazy from pytest_jail.sandbox.monitor.socket_calls import SocketCalls

_number_of = functools.cache(libseccomp.system_call)


class Loop:
    def __init__(self) -> None:
        self._poll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}

    def add(self, fd: int, reader: Callable[[], object]) -> None:
        self._poll.register(fd, select.EPOLLIN)
        self._readers[fd] = reader

    def remove(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._readers[fd]

    def turn(self, seconds: float) -> None:
        """One event at a time: a reader may close descriptors, and open others with the same numbers."""
        for fd, _ in self._poll.poll(seconds, 1):
            self._readers[fd]()


class Charge:
    """One jail. Each ``on_`` method carries out an order, whose descriptors come first."""

    def __init__(self, loop: Loop, fds: list[int], duties: Duties) -> None:
        """The descriptor is the jail's tmpfs, or the lock on its spare uid."""
        self._loop, self._fds, self._duties = loop, fds, duties
        self.family = Family(duties.spare_uid)
        self.meter = Meter(self.family, duties, None if duties.folder else fds[0])
        self._listeners: set[int] = set()
        self.is_started = False
        self._sockets: SocketCalls | None = None

    @functools.cached_property
    def _files(self) -> FileCalls:
        return FileCalls(self.family, self._duties)

    def _network(self) -> SocketCalls:
        self._sockets = self._sockets or SocketCalls(self.family, self._duties, self._files.may_change)
        return self._sockets

    @functools.cached_property
    def _handlers(self) -> dict[int | None, Handler]:
        found = ProcessCalls(self.family, self.meter).handlers
        if self._duties.folder:
            found |= self._files.handlers | self._network().handlers
        return {_number_of(name): it for name, it in found.items()}

    def on_root(self, fd: int, pid: int | None) -> None:
        self.family.roots.append(Root(fd, pid))

    def on_start(self, inherited: int, replaces_init: bool) -> None:
        self.is_started = True
        self.meter.inherited = max(self.meter.inherited, inherited)
        self.family.has_no_init |= replaces_init
        self.meter.look_soon()

    def on_limits(self, *limits: int | None) -> None:
        self.meter.set_limits(*limits)

    def on_services(self, services: list[tuple[str, int]] | None) -> None:
        sockets = self._network()
        sockets.services = set() if services is None else sockets.services | {*services}

    def on_refused_ports(self) -> set[int]:
        if self._sockets is None:
            return set()
        ports, self._sockets.refused_ports = self._sockets.refused_ports, set()
        return ports

    def on_refused_changes(self) -> dict[str, str]:
        tried, self._files.refused.tried = self._files.refused.tried, {}
        return tried

    def on_went_abroad(self) -> bool:
        if self._sockets is None:
            return False
        answer, self._sockets.went_abroad = self._sockets.went_abroad, False
        return answer

    def on_read(self) -> tuple[Any, ...]:
        return (*self.meter.read(),)

    def on_ended(self, peak: int) -> None:
        self.meter.note_ended(peak)

    def on_reset(self) -> None:
        self.meter.reset_peak()

    def on_listener(self, fd: int) -> None:
        self._listeners.add(fd)
        self._loop.add(fd, functools.partial(self._decide, fd))

    def _decide(self, listener: int) -> None:
        waiter = select.poll()
        waiter.register(listener, select.POLLIN)
        events = sum(it for _, it in waiter.poll(0))
        if not events & select.POLLIN:
            if events:  # every process with that filter has ended
                self._drop(listener)
            return
        with contextlib.suppress(OSError), contextlib.closing(Notice(listener, self.family)) as notice:
            try:
                result = self._handlers[notice.number](notice, *notice.arguments)
            except OSError as error:
                result = -(error.errno or errno.EPERM)
            except ValueError, OverflowError:
                result = -errno.EINVAL
            if result != LATER:
                notice.answer(result)

    def _drop(self, listener: int) -> None:
        self._listeners.remove(listener)
        self._loop.remove(listener)
        os.close(listener)

    def look(self) -> None:
        self.meter.look()
        if self._sockets:
            self._sockets.release_ports()

    def on_close(self) -> None:
        """A spare uid is free again only once nothing of its own is left."""
        for listener in self._listeners.copy():
            self._drop(listener)
        if self._sockets:
            self._sockets.close()
        for root in self.family.roots:
            root.dismiss()
        for root in self.family.roots:
            if root.line and not root.has_ended(PATIENCE_MILLISECONDS):
                is_readable(root.fd, PATIENCE_MILLISECONDS)
            root.close()
        if self._duties.folder:
            with self.family.as_member():
                folders.remove_litter(self._duties)
            folders.remove(self._duties.folder)
        while self._fds:
            os.close(self._fds.pop())


class Server:
    def __init__(self) -> None:
        self._socket, self._loop = _socket.socket(fileno=0), Loop()
        self._jails: dict[str, Charge] = {}
        self._folders: set[str] = set()
        self._has_ended = False
        self._loop.add(0, self._take_order)
        # The socket alone would not tell of the owner's death: its forks hold that open too.
        self._owner = portable.pidfd_open(os.getppid())
        self._loop.add(self._owner, lambda: self._socket.shutdown(_socket.SHUT_RD))

    def _take_order(self) -> None:
        try:
            data, extras, _, _ = self._socket.recvmsg(LARGEST_MESSAGE, 64, _socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:
            data = b""
        if not data:
            self._has_ended = True
            return
        fds = [fd for _, _, extra in extras for (fd,) in struct.iter_unpack("i", extra)]
        name, verb, values = marshal.loads(data)
        number, answer, is_open = None, None, name in self._jails
        if verb == "ask":
            number, verb, *values = values
        if verb == "open":
            duties = Duties(*values)
            self._jails[name] = Charge(self._loop, fds, duties)
            self._folders.add(os.path.dirname(duties.folder))
        elif is_open:
            jail = self._jails.pop(name) if verb == "close" else self._jails[name]
            answer = getattr(jail, f"on_{verb}")(*fds, *values)
        else:  # as for a process that started too late
            for fd in fds:
                os.close(fd)
        if number is not None:
            with contextlib.suppress(ConnectionError):
                self._socket.send(marshal.dumps((number, is_open, answer)), _socket.MSG_NOSIGNAL)

    def run(self) -> None:
        while not self._has_ended:
            started = [it for it in self._jails.values() if it.is_started]
            for jail in started:
                if time.monotonic() >= jail.meter.next_look:
                    jail.look()
            due = min((it.meter.next_look for it in started), default=None)
            self._loop.turn(-1 if due is None else max(due - time.monotonic(), 0))
        for jail in self._jails.values():
            jail.on_close()
        if is_readable(self._owner, 100 * bool(self._jails)):
            for folder in filter(None, self._folders):
                folders.remove(folder)


def serve() -> None:
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.chdir("/")
    os.umask(0)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Server().run()
