"""A process that accepts TCP connections in one network, and carries each on to an address in its own.

It runs as a script, with the standard library alone. Its orders come on descriptor 0, from its owner and
never from a jail. It is no thread of the owner's, since that would make the owner unsafe to fork.
"""

import _socket
import contextlib
import errno
import os
import resource
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

#: What to do, the number of a group of listeners, and the target's port and address.
ORDER = struct.Struct("BIH46s")
#: LISTEN and AWAIT come with a bound socket. AWAIT keeps it closed while nothing listens at the target.
LISTEN, AWAIT, DRAIN, CUT = range(4)
#: For each group. Further connections wait in the backlog.
MOST_CONNECTIONS = 512
_CHUNK, _KERNEL_BUFFER = 64 << 10, 128 << 10
_DRAIN_SECONDS, _TICK_SECONDS, _AWAKE_SECONDS = 5.0, 0.05, 0.0002
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
#: From sock_diag(7): the protocol, the request, its flags and the state that it asks for.
_SOCK_DIAG, _BY_FAMILY, _DUMP, _LISTENING = 4, 20, 0x301, 1 << 10


class Row(NamedTuple):
    host: str
    port: int
    peer_port: int
    listens: bool


def tcp_table() -> list[Row]:
    """The TCP sockets of this network."""
    rows = []
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{name}") as table:
            for words in map(str.split, table.readlines()[1:]):
                address, _, port = words[1].partition(":")
                parts = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
                host = socket.inet_ntop(family, struct.pack(f"{len(parts)}I", *parts))
                ports = int(port, 16), int(words[2].partition(":")[2], 16)
                rows.append(Row(host.removeprefix("::ffff:"), *ports, words[3] == "0A"))
    return rows


def listeners() -> set[tuple[str, int]]:
    """Ask sock_diag: reading /proc walks the table of all connections, which takes milliseconds."""
    try:
        return {*_ask_for_listeners(socket.AF_INET), *_ask_for_listeners(socket.AF_INET6)}
    except OSError:
        return {(it.host, it.port) for it in tcp_table() if it.listens}


def _ask_for_listeners(family: int) -> Iterator[tuple[str, int]]:
    header = struct.pack("IHH8x", 72, _BY_FAMILY, _DUMP)
    with contextlib.closing(_socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG)) as kernel:
        kernel.send(header + struct.pack("BB2xI48x", family, socket.IPPROTO_TCP, _LISTENING))
        while True:
            answers, at = kernel.recv(_CHUNK), 0
            while at < len(answers):
                size, kind, status = struct.unpack_from("IH10xi", answers, at)
                if kind != _BY_FAMILY:  # the end, or an error
                    if status < 0:
                        raise OSError(-status, os.strerror(-status))
                    return
                port, address = struct.unpack_from("!H2x16s", answers, at + 20)
                host = socket.inet_ntop(family, address[:4] if family == socket.AF_INET else address)
                yield host.removeprefix("::ffff:"), port
                at += size


def is_served(target: tuple[str, int], listening: set[tuple[str, int]]) -> bool:
    host, port = target
    return any((it, port) in listening for it in (host, "::", "::" if ":" in host else "0.0.0.0"))


def tune(connection: socket.SocketType) -> None:
    """Bound the kernel's buffers, and add no delay. A listener passes this on to its connections."""
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        connection.setsockopt(socket.SOL_SOCKET, buffer, _KERNEL_BUFFER)


class Polled:
    """A socket that the loop calls ``on_ready`` for."""

    poll: select.epoll
    by_fd: dict[int, Polled]

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._events = connection, 0

    def wait_for(self, events: int) -> None:
        """With no events it leaves the poll, which would otherwise keep reporting a hang-up."""
        if events != self._events:
            fd = self.socket.fileno()
            if not events:
                self.poll.unregister(fd)
                del self.by_fd[fd]
            else:
                (self.poll.modify if self._events else self.poll.register)(fd, events)
                self.by_fd[fd] = self
            self._events = events

    def on_ready(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.wait_for(0)
        self.socket.close()


class End(Polled):
    """One side of a connection. It is read only while the other side has taken all that was read before."""

    other: End

    def __init__(self, connection: socket.socket, group: Group) -> None:
        super().__init__(connection)
        self.group = group
        self.unsent = b""
        self.is_reading = True

    def on_ready(self) -> None:
        if self.unsent:
            self._send(self.unsent)
        if self.is_reading and not self.other.unsent:
            try:
                data = self.socket.recv(_CHUNK)
            except BlockingIOError:
                return
            except OSError:
                self.end(reset=True)
                return
            if data:
                self.other._send(data)
                return
            self.is_reading = False
            with contextlib.suppress(OSError):
                self.other.socket.shutdown(socket.SHUT_WR)
            self.update()

    def _send(self, data: bytes) -> None:
        was_waiting = self.unsent
        try:
            self.unsent = data[self.socket.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            self.unsent = data
        except OSError:
            # This side takes no more, but what it has already sent must still arrive.
            self.unsent, self.other.is_reading, was_waiting = b"", False, data
        if self.unsent or was_waiting:
            self.update()

    def update(self) -> None:
        if not any(it.is_reading or it.unsent for it in (self, self.other)):
            self.end(reset=False)
            return
        for it in (self, self.other):
            is_wanted = it.is_reading and not it.other.unsent
            it.wait_for(select.EPOLLIN * is_wanted | select.EPOLLOUT * bool(it.unsent))

    def end(self, *, reset: bool) -> None:
        for it in (self, self.other):
            if reset:
                it.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            it.is_reading, it.unsent = False, b""
            it.close()
            self.group.connections.discard(it)
        self.group.resume()


class Listener(Polled):
    def __init__(self, bound: socket.socket, target: tuple[str, int], group: Group, is_open: bool) -> None:
        super().__init__(bound)
        self.target, self.group, self.is_open = target, group, is_open

    def on_ready(self) -> None:
        while len(self.group.connections) < MOST_CONNECTIONS:
            try:
                self._forward(self.socket.accept()[0])
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError:  # out of descriptors
                break
        self.wait_for(0)

    def _forward(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        onward = socket.socket(socket.AF_INET6 if ":" in self.target[0] else socket.AF_INET)
        tune(onward)
        near, far = End(accepted, self.group), End(onward, self.group)
        near.other, far.other = far, near
        self.group.connections.add(near)
        # While the connection is being made, sending and receiving just have to wait.
        if onward.connect_ex(self.target) in (0, errno.EINPROGRESS):
            near.update()
        else:
            near.end(reset=True)


class Group:
    """One jail's listeners, and the accepted side of each of their connections."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.connections: set[End] = set()
        self.deadline = float("inf")

    def resume(self) -> None:
        for listener in self.listeners:
            listener.wait_for(select.EPOLLIN * listener.is_open)

    def close(self, seconds: float) -> None:
        """Accept no more. What has been sent so far gets that long to arrive."""
        listening, self.listeners = self.listeners, []
        for listener in listening:
            if listener.is_open and seconds:
                listener.on_ready()
            listener.close()
        for connection in list(self.connections) if seconds else ():
            connection.on_ready()
        self.deadline = time.monotonic() + seconds


class Orders(Polled):
    def __init__(self) -> None:
        super().__init__(socket.socket(fileno=0))
        self.groups: dict[int, Group] = {}
        self.has_ended = False
        self.wait_for(select.EPOLLIN)

    def on_ready(self) -> None:
        data, fds, _, _ = socket.recv_fds(self.socket, ORDER.size, 1)
        if not data:
            self.has_ended = True
            self.close()
            for group in self.groups.values():
                group.close(_DRAIN_SECONDS)
            return
        action, number, port, host = ORDER.unpack(data)
        group = self.groups.setdefault(number, Group())
        if action in (LISTEN, AWAIT):
            bound = socket.socket(fileno=fds[0])
            bound.setblocking(False)
            group.listeners.append(
                Listener(bound, (host.rstrip(b"\0").decode(), port), group, action == LISTEN)
            )
            group.resume()
        else:
            group.close(_DRAIN_SECONDS if action == DRAIN else 0)
            self.tick()
            with contextlib.suppress(ConnectionError):
                self.socket.send(b"!")

    def tick(self) -> None:
        awaiting = [it for group in self.groups.values() for it in group.listeners if not it.is_open]
        listening = listeners() if awaiting else set()
        for listener in awaiting:
            if is_served(listener.target, listening):
                listener.socket.listen(MOST_CONNECTIONS)
                listener.is_open = True
        for number, group in list(self.groups.items()):
            while group.connections and time.monotonic() >= group.deadline:
                next(iter(group.connections)).end(reset=True)
            group.resume()
            if not (group.listeners or group.connections):
                del self.groups[number]


def _join_network(pidfd: int, namespaces: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).setns(pidfd, namespaces):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.close(pidfd)


def main() -> None:
    """With an argument, it first joins those namespaces of the process that descriptor 3 stands for."""
    if sys.argv[1:]:
        _join_network(3, int(sys.argv[1]))
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    poll = Polled.poll = select.epoll()
    by_fd = Polled.by_fd = {}
    orders, next_tick, busy_until, now = Orders(), 0.0, 0.0, 0.0
    while not orders.has_ended or any(it.connections for it in orders.groups.values()):
        # An answer usually follows sooner than a sleeping process can be woken, so stay awake for it.
        is_busy = now < busy_until
        ready = poll.poll(0 if is_busy else _TICK_SECONDS if orders.groups else -1, 64)
        for fd, _ in ready:
            if fd in by_fd:
                by_fd[fd].on_ready()
        now = time.monotonic()
        if ready:
            busy_until = now + _AWAKE_SECONDS
        elif is_busy:
            os.sched_yield()
        if now >= next_tick:
            next_tick = now + _TICK_SECONDS
            orders.tick()


if __name__ == "__main__":
    main()
