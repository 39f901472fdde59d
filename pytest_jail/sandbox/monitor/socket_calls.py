"""The sockets of a jail that shares the host's network. It reaches its own listeners, and what is named.

The monitor makes each socket and keeps a copy until it listens or is connected. So it can make those two
calls itself, on a socket and with an address that the jail cannot change meanwhile.
"""

import _socket
import _thread
import contextlib
import errno
import os
import struct
from _socket import (
    AF_INET,
    AF_INET6,
    AF_NETLINK,
    AF_UNIX,
    SOCK_DGRAM,
    SOCK_SEQPACKET,
    SOCK_STREAM,
    SOL_SOCKET,
)
from collections.abc import Callable

from pytest_jail.native import linux
from pytest_jail.native._native import ffi
from pytest_jail.native.steps import call_here
from pytest_jail.sandbox.monitor.family import Family
from pytest_jail.sandbox.monitor.notices import (
    CONTINUE,
    LATER,
    Handler,
    Notice,
    refusal,
    signed,
    through_proc,
)
from pytest_jail.sandbox.monitor.orders import Duties
from pytest_jail.sandbox.network import forwarder

Socket = _socket.SocketType
#: An IP address and a port, or an abstract socket's name and 0.
Address = tuple[str, int]
_TYPE_BITS, _NETLINK_ROUTE, _LARGEST_ADDRESS = 0xF, 0, 128
_MOST_HELD, _MOST_WAITING, _MOST_NOTED = 4096, 256, 1024
_UNSPECIFIED = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _served_by(listener: Socket) -> set[Address]:
    name = listener.getsockname()
    if listener.family == AF_UNIX:
        return {(os.fsdecode(name), 0)}
    takes_both = name[0] == "::" and not listener.getsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY)
    return {(name[0].removeprefix("::ffff:"), name[1]), *[("0.0.0.0", name[1])] * takes_both}


class SocketCalls:
    def __init__(self, family: Family, duties: Duties, may_change: Callable[[int], bool]) -> None:
        self._family, self._is_online, self._may_change = family, duties.is_online, may_change
        #: What ``connect`` names. A socket's path has the port 0.
        self.services: set[Address] = set()
        #: The loopback ports that it was refused, and whether it tried any other host.
        self.refused_ports: set[int] = set()
        self.went_abroad = False
        #: Both by inode.
        self._held: dict[int, Socket] = {}
        self._listening: dict[int, set[Address]] = {}
        self._waiting: set[Socket] = set()
        self._next_release = 64
        self.handlers: dict[str, Handler] = {
            "socket": self._socket,
            "bind": self._bind,
            "listen": self._listen,
            "connect": self._connect,
        }

    def close(self) -> None:
        for connecting in self._waiting.copy():
            with contextlib.suppress(OSError):
                connecting.shutdown(_socket.SHUT_RDWR)
        self._held.clear()

    def _socket(self, notice: Notice, *arguments: int) -> int | None:
        family, flags, protocol = map(signed, arguments[:3])
        kind = flags & _TYPE_BITS
        if (family, protocol) == (AF_NETLINK, _NETLINK_ROUTE):
            return CONTINUE
        # A datagram names its receiver at each sending, where no filter can see it.
        if family == AF_UNIX:
            is_allowed = kind in (SOCK_STREAM, SOCK_SEQPACKET)
        else:
            kinds = {SOCK_STREAM: _socket.IPPROTO_TCP} | (
                {SOCK_DGRAM: _socket.IPPROTO_UDP} if self._is_online else {}
            )
            is_allowed = family in (AF_INET, AF_INET6) and kind in kinds and protocol in (0, kinds[kind])
        if not is_allowed:
            is_udp = kind == SOCK_DGRAM and family in (AF_INET, AF_INET6) and not self._is_online
            self.went_abroad |= is_udp
            raise refusal(errno.ENETUNREACH if is_udp else errno.EPERM)
        if len(self._held) >= self._next_release:
            self._release_closed()
        if len(self._held) >= _MOST_HELD:
            raise refusal(errno.EMFILE)
        with self._family.as_member():
            made = _socket.socket(family, flags, protocol)
        number = notice.give(made.fileno(), flags)
        self._held[os.fstat(made.fileno()).st_ino] = made
        return number

    def _release_closed(self) -> None:
        with self._family.as_member():
            links = [it for _, it in self._family.descriptors(self._family.members())]
        still_open = {int(it[8:-1]) for it in links if it.startswith("socket:[")}
        self._held = {inode: it for inode, it in self._held.items() if inode in still_open}
        self._listening = {inode: it for inode, it in self._listening.items() if inode in still_open}
        self._next_release = min(2 * len(self._held) + 64, _MOST_HELD)

    def release_ports(self) -> None:
        """A copy here would keep a port bound after the jail has closed its socket."""
        if any(it.family != AF_UNIX and it.getsockname()[1] for it in self._held.values()):
            self._release_closed()

    def _bind(self, *_: object) -> None:
        self.release_ports()
        return CONTINUE

    def _inode(self, notice: Notice, number: int) -> int:
        fd = notice.descriptor(number)
        if not os.readlink(through_proc(fd)).startswith("socket:"):
            raise refusal(errno.ENOTSOCK)
        return os.fstat(fd).st_ino

    def _listen(self, notice: Notice, number: int, backlog: int, *_: int) -> int:
        if (inode := self._inode(notice, number)) in self._listening:
            return 0
        if (held := self._held.get(inode)) is None:
            raise refusal(errno.EINVAL)
        if held.family != AF_UNIX and not self._is_online:
            # Only a capability could undo this, so nothing beyond the loopback can connect.
            held.setsockopt(SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")
            # SO_REUSEPORT could put it beside a service of the host's, which it would then stand for.
            taken = {port for _, port in forwarder.listeners()} - {port for _, port in self._own_addresses()}
            if held.getsockopt(SOL_SOCKET, _socket.SO_REUSEPORT) and held.getsockname()[1] in taken:
                raise refusal(errno.EADDRINUSE)
        held.listen(signed(backlog))
        self._listening[inode] = _served_by(self._held.pop(inode))
        self.refused_ports -= {port for _, port in self._listening[inode]}
        return 0

    def _own_addresses(self) -> set[Address]:
        if self._listening:
            self._release_closed()
        return set[Address]().union(*self._listening.values())

    def _connect(self, notice: Notice, number: int, place: int, size: int, *_: int) -> int:
        if (held := self._held.get(inode := self._inode(notice, number))) is None:
            raise refusal(errno.EISCONN)
        address, file = notice.read(place, min(size % 2**32, _LARGEST_ADDRESS)), None
        if not (self._is_online and held.family != AF_UNIX):
            if address[:2] != struct.pack("H", held.family):
                raise refusal(errno.EAFNOSUPPORT)
            if held.family != AF_UNIX:
                self._check_port(held.family, address)
            elif address[2:3] != b"\0":
                file = os.dup(self._find_socket(notice, os.fsdecode(address[2:].partition(b"\0")[0])))
                address = address[:2] + through_proc(file).encode() + b"\0"
            elif not self._is_online and (os.fsdecode(address[2:]), 0) not in self._own_addresses():
                raise refusal(errno.ECONNREFUSED)
        self._waiting.add(held)
        notice.listener = os.dup(notice.listener)
        _thread.start_new_thread(self._finish_connecting, (notice, inode, held, address, file))
        return LATER

    def _finish_connecting(
        self, notice: Notice, inode: int, held: Socket, address: bytes, file: int | None
    ) -> None:
        """In a thread of its own, since a full backlog makes it wait."""
        try:
            result, buffer = -errno.EAGAIN, ffi.new("char[]", address)
            if len(self._waiting) <= _MOST_WAITING:
                result = call_here("connect", held.fileno(), int(ffi.cast("uintptr_t", buffer)), len(address))
            if result in (0, -errno.EINPROGRESS) and held.type != SOCK_DGRAM:
                self._held.pop(inode, None)
            self._waiting.discard(held)
            notice.answer(result)
        finally:
            os.close(notice.listener)
            if file is not None:
                os.close(file)

    def _find_socket(self, notice: Notice, path: str) -> int:
        fd = notice.find(linux.AT_FDCWD, path)
        if not (self._may_change(fd) or (os.readlink(through_proc(fd)), 0) in self.services):
            raise refusal(errno.ECONNREFUSED)
        return fd

    def _check_port(self, family: int, address: bytes) -> None:
        packed = address[4:8] if family == AF_INET else address[8:24]
        if len(packed) < (4 if family == AF_INET else 16):
            raise refusal(errno.EINVAL)
        name, port = _socket.inet_ntop(family, packed).removeprefix("::ffff:"), int.from_bytes(address[2:4])
        name = _UNSPECIFIED.get(name, name)
        if (name, port) in self.services:
            return
        if not _is_loopback(name):
            self.went_abroad = True
            raise refusal(errno.ENETUNREACH)
        if self._own_addresses().isdisjoint({(name, port), ("::" if ":" in name else "0.0.0.0", port)}):
            if len(self.refused_ports) < _MOST_NOTED:
                self.refused_ports.add(port)
            raise refusal(errno.ECONNREFUSED)
