"""The user's keyboard, for a debugger or ``input()`` in a jail. The real stdin never goes in.

Lines are passed in as they are asked for. On a terminal, a debugger gets a pseudo-terminal of the
jail's own, and pytest relays keys to it.
"""

import contextlib
import fcntl
import io
import os
import termios
import tty
from typing import TYPE_CHECKING, Any

import pytest

from pytest_jail.internals import capture
from pytest_jail.plugin.channel.link import Link
from pytest_jail.plugin.channel.messages import Debugger, ReadLine
from pytest_jail.plugin.channel.output import EDITING, LiveText

if TYPE_CHECKING:
    from pytest_jail.sandbox.open_jail import OpenJail
    from pytest_jail.sandbox.watch import Watch

_INTERRUPT = b"\x03"
_OUTPUT_FLAGS = 1


class JailedStdin(io.RawIOBase):
    """In a jail: the bytes behind ``sys.stdin`` while it is not captured."""

    name = "<stdin>"
    link: Link

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return os.isatty(0)

    def close(self) -> None:
        pass

    def readinto(self, buffer: Any) -> int:
        line = os.read(0, len(buffer)) if self.isatty() else self.link.ask(ReadLine(len(buffer))) or b""
        buffer[: len(line)] = line
        return len(line)


def take_terminal(config: pytest.Config, link: Link) -> None:
    """In a jail: a debugger is starting, so put it on a terminal if pytest has one."""
    link.ask(Debugger(True))
    if (terminal := link.channel.descriptor) is not None:
        link.channel.descriptor = None
        with contextlib.suppress(OSError):
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        real = [fd for stream in (1, 2) for fd in capture.capture_layout(config, stream).real]
        for fd in {0, capture.real_stdin(config), *real}:
            os.dup2(terminal, fd)
        os.close(terminal)


class Console:
    """Outside: the other end."""

    def __init__(self, config: pytest.Config) -> None:
        self.stdin = capture.real_stdin(config)
        self._is_terminal = os.isatty(self.stdin)
        # Any test can claim to be a debugger, so the timeout pauses only for --pdb, --trace or a terminal.
        asked = config.getoption("usepdb", False) or config.getoption("trace", False)
        self.may_hold_clock = bool(asked or (self._is_terminal and not os.environ.get("CI")))
        self._terminal: tuple[int, int] | None = None
        self._watch: Watch | None = None
        self._session = contextlib.ExitStack()
        self._interrupts = 0
        #: Keys are going to the jail.
        self.relaying = False

    def begin(self, jail: OpenJail, watch: Watch) -> int | None:
        """Start a debugging session. Returns the jail's terminal, if there is to be one."""
        self.end()
        if self.may_hold_clock:
            self._session.enter_context(watch.deadline)
        if not self._is_terminal:
            return None
        modes = termios.tcgetattr(self.stdin)
        if self._terminal is None:
            self._terminal = jail.open_terminal()
            os.set_blocking(self._terminal[0], False)
            # The real terminal goes on turning newlines into its own line ends.
            inner = [*modes[:_OUTPUT_FLAGS], 0, *modes[_OUTPUT_FLAGS + 1 :]]
            termios.tcsetattr(self._terminal[1], termios.TCSANOW, inner)
        master, slave = self._terminal
        self.follow(watch)
        fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(self.stdin, termios.TIOCGWINSZ, bytes(8)))
        self._session.callback(termios.tcsetattr, self.stdin, termios.TCSADRAIN, modes)
        tty.setraw(self.stdin, termios.TCSADRAIN)
        raw = termios.tcgetattr(self.stdin)
        raw[_OUTPUT_FLAGS] = modes[_OUTPUT_FLAGS]
        termios.tcsetattr(self.stdin, termios.TCSADRAIN, raw)
        self.relaying = True
        return slave

    def follow(self, watch: Watch) -> None:
        """Show what the jail writes to its terminal while this watch lasts."""
        if self._terminal and watch is not self._watch:
            self._watch = watch
            watch.capture(self._terminal[0], LiveText("stdout", EDITING).write)

    def relay(self) -> None:
        """Pass on the keys that are waiting. Three Ctrl-Cs in a row are for pytest itself."""
        keys = os.read(self.stdin, 1024)
        self._interrupts = self._interrupts + len(keys) if not keys.strip(_INTERRUPT) else 0
        if not keys or self._interrupts >= 3:
            raise KeyboardInterrupt
        if self._terminal:
            with contextlib.suppress(OSError):
                os.write(self._terminal[0], keys)

    def end(self) -> None:
        self.relaying = False
        self._session.close()

    def close(self) -> None:
        self.end()
        for fd in self._terminal or ():
            os.close(fd)
        self._terminal = None
