"""The jail's end of the channel to pytest.

A message is ``[kind, number, *fields]``. With a number above zero it is a question: pytest first
reads all output so far, and then answers ``[number, value]``. Messages from pytest with the number
zero are commands.

A test may patch anything in ``os``, ``socket`` or ``time``, so this uses only names bound beforehand.
"""

import _socket
import _thread
import fcntl
import os
import termios
from collections.abc import Sequence
from typing import Any

from pytest_jail.plugin.channel import Decoder, encode

#: pytest's word that it is about to read the output pipes, so that empty pipes no longer prove silence.
READING = "reading"
_NOTHING = bytes(4)
_ROOM_FOR_A_DESCRIPTOR = _socket.CMSG_SPACE(4)


class Link:
    _getpid = staticmethod(os.getpid)
    _ioctl: Any = staticmethod(fcntl.ioctl)

    def __init__(self, connection: _socket.socket, pipes: Sequence[int], quiet: bool) -> None:
        self._connection = connection
        # In this order: pytest sends READING before it empties a pipe.
        self._telltales = [*pipes, connection.fileno()]
        self._quiet = quiet
        self._pid = self._getpid()
        self._lock = _thread.RLock()
        self._decoder = Decoder()
        self._asked = 0
        self._answers: dict[int, Any] = {}
        self._commands: list[Any] = []
        #: The last descriptor that came with an answer.
        self.descriptor: int | None = None

    def adopt(self) -> None:
        """This process is the jail's own, forked from the one that made the link."""
        self._pid = self._getpid()

    def is_mine(self) -> bool:
        """False in a process that the test forked, which must not speak for it."""
        return self._getpid() == self._pid

    def is_quiet(self) -> bool:
        """Whether nothing at all has been printed."""
        if self._quiet:
            for fd in self._telltales:
                if self._ioctl(fd, termios.FIONREAD, _NOTHING) != _NOTHING:
                    self._quiet = False
        return self._quiet

    def send(self, kind: str, *fields: object) -> None:
        if self.is_mine():
            data = encode([kind, 0, *fields])
            with self._lock:
                self._connection.sendall(data)

    def send_after_output(self, kind: str, *fields: object) -> None:
        if self.is_quiet():
            self.send(kind, *fields)
        else:
            self.ask(kind, *fields)

    def ask(self, kind: str, *fields: object) -> Any:
        if not self.is_mine():
            return None
        with self._lock:
            self._quiet = False
            self._asked += 1
            number = self._asked
            self._connection.sendall(encode([kind, number, *fields]))
            while number not in self._answers:
                self._receive()
            return self._answers.pop(number)

    def captured(self) -> tuple[str, str]:
        """The stdout and stderr that pytest has captured since the last call."""
        out, err = (not self.is_quiet() and self.ask("captured")) or ("", "")
        return out, err

    def command(self) -> Any:
        with self._lock:
            while not self._commands:
                self._receive()
            if self._decoder.has_data():
                self._quiet = False
            return self._commands.pop(0)

    def _receive(self) -> None:
        message = self._decoder.next()
        if message is None:
            data, attachments, _, _ = self._connection.recvmsg(1 << 16, _ROOM_FOR_A_DESCRIPTOR)
            if not data:
                raise EOFError("pytest has closed the jail's channel")
            for _, _, attached in attachments:
                self.descriptor = memoryview(attached).cast("i")[0]
            self._decoder.feed(data)
        elif message[0]:
            self._answers[message[0]] = message[1]
        elif message[1] == READING:
            self._quiet = False
        else:
            self._quiet, command = message[1]
            self._commands.append(command)
