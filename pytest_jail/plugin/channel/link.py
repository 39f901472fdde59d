"""The jail's end of the channel to pytest: messages, questions and commands. See messages.py.

A test may patch anything in ``os``, ``socket`` or ``time``, so this uses only names bound beforehand.
"""

import _socket
import _thread
import fcntl
import os
import termios
from collections.abc import Sequence
from typing import Any

from pytest_jail.plugin.channel.messages import Captured, RunTest
from pytest_jail.plugin.plain.encoding import MAX_MESSAGE_BYTES, decode, encode
from pytest_jail.sandbox.channel import Channel

#: pytest's word that it is about to read the output pipes, so that empty pipes no longer prove silence.
READING = "reading"
_NOTHING = bytes(4)
Message = tuple[object, ...]


class Link:
    _getpid = staticmethod(os.getpid)
    _ioctl: Any = staticmethod(fcntl.ioctl)

    def __init__(self, socket: _socket.socket, pipes: Sequence[int], quiet: bool) -> None:
        self.channel = Channel(socket, MAX_MESSAGE_BYTES)
        # Check the socket last. pytest sends READING before it empties a pipe, so output shows in one or the
        # other.
        self._signs_of_output = [*pipes, socket.fileno()]
        self._quiet = quiet
        self._pid = self._getpid()
        self._lock = _thread.RLock()
        self._asked = 0
        self._answers: dict[int, Any] = {}
        self._commands: list[RunTest | None] = []

    def adopt(self) -> None:
        """This process is the jail's own, forked from the one that made the link."""
        self._pid = self._getpid()

    def is_mine(self) -> bool:
        """False in a process that the test forked, which must not speak for it."""
        return self._getpid() == self._pid

    def is_quiet(self) -> bool:
        """Whether nothing at all has been printed."""
        if self._quiet:
            for fd in self._signs_of_output:
                if self._ioctl(fd, termios.FIONREAD, _NOTHING) != _NOTHING:
                    self._quiet = False
        return self._quiet

    def send(self, message: Message) -> None:
        if self.is_mine():
            body = encode([type(message).__name__, 0, *message])
            with self._lock:
                self.channel.send(body)

    def send_after_output(self, message: Message) -> None:
        if self.is_quiet():
            self.send(message)
        else:
            self.ask(message)

    def ask(self, message: Message) -> Any:
        if not self.is_mine():
            return None
        with self._lock:
            self._quiet = False
            self._asked += 1
            number = self._asked
            self.channel.send(encode([type(message).__name__, number, *message]))
            while number not in self._answers:
                self._receive()
            return self._answers.pop(number)

    def captured(self) -> tuple[str, str]:
        out, err = (not self.is_quiet() and self.ask(Captured())) or ("", "")
        return out, err

    def command(self) -> RunTest | None:
        with self._lock:
            while not self._commands:
                self._receive()
            if self.channel.has_data():
                self._quiet = False
            return self._commands.pop(0)

    def _receive(self) -> None:
        number, value = decode(self.channel.receive())
        if number:
            self._answers[number] = value
        elif value == READING:
            self._quiet = False
        else:
            self._quiet, command = value
            self._commands.append(command and RunTest(*command))
