"""One end of the socket between a jail and its supervisor. Each message is a four-byte length and a body.

A test may patch anything in ``os`` or ``socket``, so this uses only the socket's own methods.
"""

import _socket
import struct
from collections.abc import Callable

_LENGTH = struct.Struct(">I")
_HEADER = _LENGTH.size
_CHUNK = 1 << 16


class Garbled(Exception):
    """What came from a jail is not what the protocol allows."""


def frame(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


class Channel:
    """The supervisor's end does not block. The jail's end does."""

    def __init__(self, socket: _socket.socket, longest: int) -> None:
        self.socket = socket
        self._longest = longest
        self._buffer = bytearray()
        #: At the jail's end: the last descriptor that came with a message.
        self.descriptor: int | None = None

    def has_data(self) -> bool:
        return bool(self._buffer)

    def next(self) -> bytearray | None:
        """The next body, or None until all of it has been read. Raises Garbled."""
        buffer = self._buffer
        if len(buffer) < _HEADER:
            return None
        (size,) = _LENGTH.unpack_from(buffer)
        if size > self._longest:
            raise Garbled(f"a message of {size} bytes, where the limit is {self._longest}")
        if len(buffer) < size + _HEADER:
            return None
        del buffer[:_HEADER]
        self._buffer = buffer[size:]
        del buffer[size:]
        return buffer

    def read(self) -> int | None:
        """At the supervisor's end: take what has arrived. Returns its size, or None after a hang-up."""
        try:
            data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return 0
        except ConnectionError:
            return None
        self._buffer += data
        return len(data) or None

    def receive(self) -> bytearray:
        """At the jail's end: wait for the next body."""
        while (body := self.next()) is None:
            data, attachments, _, _ = self.socket.recvmsg(_CHUNK, _socket.CMSG_SPACE(4))
            if not data:
                raise EOFError("the supervisor has closed the jail's channel")
            for _, _, attached in attachments:
                self.descriptor = memoryview(attached).cast("i")[0]
            self._buffer += data
        return body

    def send(self, body: bytes, wait: Callable[[], object] = bool, descriptor: int | None = None) -> None:
        """``wait`` is called when the socket is full, and returns whether to go on."""
        if len(body) <= _CHUNK:
            self._send(frame(body), wait, descriptor)
        elif self._send(_LENGTH.pack(len(body)), wait, descriptor):  # which spares a copy
            self._send(body, wait, None)

    def _send(self, rest: bytes | memoryview, wait: Callable[[], object], descriptor: int | None) -> bool:
        while rest:
            try:
                if descriptor is None:
                    sent = self.socket.send(rest, _socket.MSG_NOSIGNAL)
                else:
                    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))]
                    sent, descriptor = self.socket.sendmsg([rest], rights, _socket.MSG_NOSIGNAL), None
                rest = b"" if sent == len(rest) else memoryview(rest)[sent:]
            except BlockingIOError:
                if not wait():
                    return False
        return True
