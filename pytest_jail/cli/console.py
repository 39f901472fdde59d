"""Connect this process's standard streams to a command's, through pipes or the jail's own terminal."""

import fcntl
import os
import signal
import stat
import struct
import termios
from collections.abc import Callable
from contextlib import ExitStack, suppress

from pytest_jail.cli.signals import Forwarder
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.relay import Relay, open_pipe

_LOCAL_FLAGS, _CONTROL_CHARACTERS = 3, 6


def _in_background(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) != os.getpgrp()
    except OSError:  # not our controlling terminal, so job control does not apply
        return False


def is_interactive() -> bool:
    return os.isatty(0) and os.isatty(1) and not _in_background(0)


def _is_null(fd: int) -> bool:
    found = os.fstat(fd)
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == os.makedev(1, 3)


class Console(ExitStack):
    """The command's descriptors and their relays. Leaving it closes them and restores the terminal."""

    def __init__(self, jail: OpenJail, count: Callable[[bytes], bytes]) -> None:
        super().__init__()
        self._jail = jail
        self._count = count
        self._master: int | None = None
        self._theirs = ExitStack()
        self.callback(self._theirs.close)  # enter_context imports inspect, which takes 8 ms
        #: By their numbers in the jail. Any other is the jail's /dev/null.
        self.fds: dict[int, int] = {}
        self.forwarder: Forwarder | None = None
        self.inputs: list[Relay] = []
        self.outputs: list[Relay] = []

    def use_pipes(self) -> None:
        self._connect_input()
        if not _is_null(1):
            self._connect_output(1)
        if 1 in self.fds and os.path.sameopenfile(1, 2):
            self.fds[2] = self.fds[1]  # one pipe keeps the two in order
        elif not _is_null(2):
            self._connect_output(2)

    def use_terminal(self, size: tuple[int, int] | None) -> None:
        import tty

        master, slave = self._jail.open_terminal()
        self._master = master
        self.callback(os.close, master)
        self._theirs.callback(os.close, slave)
        os.set_blocking(master, False)
        modes = termios.tcgetattr(0)
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        self.resize(size)
        self.fds = {0: slave, 1: slave, 2: slave}
        if not os.isatty(2):
            self._connect_output(2)

        self._add(self.inputs, Relay(os.dup(0), os.dup(master), self._notice_keys))
        self._add(self.outputs, Relay(os.dup(master), os.dup(1), self._count))
        self.callback(self._restore, modes)
        tty.setraw(0, termios.TCSADRAIN)  # not TCSAFLUSH, which would lose what was typed ahead

    def _notice_keys(self, typed: bytes) -> bytes:
        """Tell the forwarder of a key that is about to make the jail's terminal signal PID 1."""
        master, forwarder = self._master, self.forwarder
        if typed and master is not None and forwarder and forwarder.pid_one == os.tcgetpgrp(master):
            modes = termios.tcgetattr(master)
            for key, number in (termios.VINTR, signal.SIGINT), (termios.VQUIT, signal.SIGQUIT):
                character = modes[_CONTROL_CHARACTERS][key]
                if modes[_LOCAL_FLAGS] & termios.ISIG and character != b"\0" and character in typed:
                    forwarder.note(number)
        return typed

    def resize(self, size: tuple[int, int] | None = None) -> bool:
        """Give the jail's terminal this size, or else ours. Returns whether there is one."""
        if self._master is not None:
            with suppress(OSError):  # our terminal has hung up
                window = (
                    struct.pack("4H", *size, 0, 0) if size else fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))
                )
                fcntl.ioctl(self._master, termios.TIOCSWINSZ, window)
        return self._master is not None

    def started(self) -> None:
        """Close our copies of the command's descriptors."""
        self._theirs.close()

    def _add(self, relays: list[Relay], relay: Relay) -> Relay:
        relays.append(relay)
        self.callback(relay.close)
        return relay

    def _connect_output(self, number: int) -> None:
        source, self.fds[number] = open_pipe()
        self._theirs.callback(os.close, self.fds[number])
        self._add(self.outputs, Relay(source, os.dup(number), self._count))

    def _connect_input(self) -> None:
        if _is_null(0) or (os.isatty(0) and _in_background(0)):
            return
        if self._jail.settings.user is None and os.readlink("/proc/self/fd/0").startswith("pipe:"):
            self.fds[0] = 0  # it leads to no file, and what the command leaves in it stays for the next
            return
        source, sink = open_pipe()
        os.set_blocking(sink, False)
        self.fds[0] = source
        self.callback(os.close, source)
        relay = self._add(self.inputs, Relay(os.dup(0), sink))
        if stat.S_ISREG(os.fstat(0).st_mode):
            self.callback(_give_back, source, relay)

    @staticmethod
    def _restore(modes: list[int | list[bytes | int]]) -> None:
        with suppress(termios.error):  # our terminal has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, modes)


def _give_back(pipe: int, relay: Relay) -> None:
    """Rewind the file on stdin by what the command left unread, for whoever reads it next."""
    queued = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]
    with suppress(OSError):  # the command wrote into its own input
        os.lseek(0, -queued - len(relay.pending), os.SEEK_CUR)
