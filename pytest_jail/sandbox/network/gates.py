"""The TCP ports that lead out of a jail or into it, as ``connect`` and ``publish`` name them.

For ``connect``, a socket of the jail's network listens at the service's own address, and forwarder.py
carries its connections on. No other address exists in that network, so nothing else opens.
"""

import _socket
import _thread
import contextlib
import errno
import fcntl
import functools
import itertools
import os
import struct
import sys
from collections.abc import Callable, Iterable

from pytest_jail.errors import JailError
from pytest_jail.native import portable, requests
from pytest_jail.sandbox.host.failures import failure
from pytest_jail.sandbox.host.owned_directories import loader_environment
from pytest_jail.sandbox.network import forwarder
from pytest_jail.values import Published, Service

_SIOCSIFADDR, _SIOCSIFNETMASK, _IP_FREEBIND = 0x8916, 0x891C, 15
_LOOPBACK_INDEX = 1
_numbers = itertools.count()


@functools.cache
def address_of(service: Service) -> str:
    """Where the host finds a named service. It is looked up once, so that all jails agree."""
    try:
        found = _socket.getaddrinfo(service.host, service.port, type=_socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise JailError(f"connect={str(service)!r}: this host cannot find {service.host}: {error}") from None
    return str(min(found, key=lambda it: it[0] != _socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


class Forwarder:
    """The owner's side of that process. With ``joins``, a pidfd and namespaces, it runs in that network."""

    def __init__(self, joins: tuple[int, int] | None = None) -> None:
        self._socket, theirs = requests.socket_pair()
        self._lock = _thread.RLock()
        actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        actions += [(os.POSIX_SPAWN_DUP2, joins[0], 3)] if joins else []
        argv = [sys.executable, "-I", "-S", forwarder.__file__, *([str(joins[1])] if joins else [])]
        with contextlib.closing(theirs):
            self._pid = portable.spawn_apart(
                sys.executable, argv, loader_environment(), file_actions=actions, setsigmask=()
            )

    def await_start(self) -> None:
        if not self._ask(forwarder.ORDER.pack(forwarder.CUT, next(_numbers), 0, b""), None):
            raise JailError("the process that forwards ports could not join the jail's network")

    def _ask(self, message: bytes, fd: int | None) -> bool:
        with self._lock, contextlib.suppress(OSError):
            requests.send(self._socket, message, () if fd is None else [fd])
            return fd is not None or bool(self._socket.recv(1))
        return False

    def order(
        self, action: int, group: int, target: tuple[str, int] = ("", 0), fd: int | None = None
    ) -> None:
        """An order without a socket returns once it has been carried out."""
        message = forwarder.ORDER.pack(action, group, target[1], target[0].encode())
        if not self._ask(message, fd) and fd is not None:
            raise JailError(f"the process that forwards ports (pid {self._pid}) has died")

    def close(self) -> None:
        requests.hang_up(self._socket)
        with contextlib.suppress(ChildProcessError):  # someone's os.wait() came first
            os.waitpid(self._pid, 0)


class Gates:
    """``new_socket`` gives a descriptor of that family in the jail's network."""

    def __init__(self, new_socket: Callable[[int], int], shared: Callable[[], Forwarder]) -> None:
        self._new_socket, self._shared = new_socket, shared
        self._number = next(_numbers)
        self._targets: set[tuple[str, int]] = set()
        self._outward: Forwarder | None = None
        self._inward: Forwarder | None = None

    def connect(self, services: Iterable[Service]) -> None:
        for service in services:
            for address in [address_of(service)] if service.host else ["127.0.0.1", "::1"]:
                try:
                    self._lead_out((address, service.port))
                except OSError as error:
                    lacks_ipv6 = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                    if service.host or not (address == "::1" and lacks_ipv6):
                        raise failure(f"connect the jail to {service}", "", error.errno or 0) from None

    def _lead_out(self, target: tuple[str, int]) -> None:
        if target in self._targets:
            return
        self._outward = outward = self._outward or self._shared()
        family = _socket.AF_INET6 if ":" in target[0] else _socket.AF_INET
        with contextlib.closing(_socket.socket(family, fileno=self._new_socket(family))) as listener:
            if not is_loopback(target[0]) and all(address != target[0] for address, _ in self._targets):
                _add_address(listener, target[0], len(self._targets))
            # A service that is down must refuse the jail as it would the host.
            is_open = not is_loopback(target[0]) or forwarder.is_served(target, forwarder.listeners())
            self._hand_over(outward, listener, target, target, is_open)
        self._targets.add(target)

    def _hand_over(
        self,
        to: Forwarder,
        listener: _socket.socket,
        at: tuple[str, int],
        target: tuple[str, int],
        is_open: bool,
    ) -> None:
        listener.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)
        forwarder.tune(listener)
        listener.bind(at)
        if is_open:
            listener.listen(forwarder.MOST_CONNECTIONS)
        to.order(forwarder.LISTEN if is_open else forwarder.AWAIT, self._number, target, listener.fileno())

    def publish(self, ports: Iterable[Published], pidfd: int, namespaces: int) -> None:
        self._inward = inward = Forwarder((pidfd, namespaces))
        inward.await_start()
        for port in ports:
            with contextlib.closing(_socket.socket()) as listener:
                listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
                try:
                    at, target = ("127.0.0.1", port.outside), ("127.0.0.1", port.inside)
                    self._hand_over(inward, listener, at, target, True)
                except OSError as error:
                    raise JailError(
                        f"cannot publish the host's port {port.outside}: {error.strerror}. "
                        f'Fix: choose another, as in publish=["{20000 + port.inside % 10000}:{port.inside}"].'
                    ) from None

    def close(self, *, at_once: bool = False) -> None:
        """Unless ``at_once``, what the jail has already sent still arrives."""
        outward, inward, self._outward, self._inward = self._outward, self._inward, None, None
        if outward:
            outward.order(forwarder.CUT if at_once else forwarder.DRAIN, self._number)
        if inward:
            inward.close()


def _add_address(inside: _socket.socket, address: str, number: int) -> None:
    """Give the jail's loopback interface the address of another host."""
    packed = _socket.inet_pton(inside.family, address)
    if inside.family == _socket.AF_INET6:
        fcntl.ioctl(inside, _SIOCSIFADDR, struct.pack("16sIi", packed, 128, _LOOPBACK_INDEX))
        return
    for request, value in ((_SIOCSIFADDR, packed), (_SIOCSIFNETMASK, b"\xff" * 4)):
        fcntl.ioctl(inside, request, struct.pack("16sHH4s16x", b"lo:%d" % number, _socket.AF_INET, 0, value))
