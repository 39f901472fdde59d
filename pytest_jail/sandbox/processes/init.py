"""The supervisor's line to a jail's init. Its user holds a lock from each request to the reply."""

import _socket
import errno
import fcntl
import os
import select
from collections.abc import Mapping, Sequence

from pytest_jail.errors import JailError
from pytest_jail.native import linux, requests
from pytest_jail.native.steps import ANYTHING, Program, Register, call, received
from pytest_jail.sandbox.host.failures import step_failure

#: An init answers within microseconds, unless it is stuck.
PATIENCE_MILLISECONDS = 60_000


def is_readable(fd: int, milliseconds: int = 0) -> bool:
    waiter = select.poll()
    waiter.register(fd, select.POLLIN)
    return bool(waiter.poll(milliseconds))


class Init:
    def __init__(self, socket: requests.Socket) -> None:
        self.socket = socket
        #: A command has taken its place as PID 1. The socket then only tells of that command's end.
        self.replaced = False
        #: Where there is no PID namespace, once it has told.
        self.pid: int | None = None

    @property
    def closed(self) -> bool:
        return self.socket.fileno() < 0

    def check_open(self) -> None:
        if self.closed:
            raise JailError("the jail is closed")
        if self.replaced:
            raise JailError("the jail's init has been replaced by a command")

    def send(self, request: bytes, fds: Sequence[int] = ()) -> None:
        self.check_open()
        try:
            requests.send(self.socket, request, fds)
        except ConnectionError:
            raise JailError("the jail's init has died") from None

    def reply(self, socket: requests.Socket | None = None) -> requests.Reply:
        """The init's reply, or that of a new process on its own ``socket``.

        If it is missed, it would be taken for the next one. So the line is cut, which ends the jail.
        """
        socket = socket or self.socket
        try:
            reply = requests.receive(socket) if is_readable(socket.fileno(), PATIENCE_MILLISECONDS) else None
            if reply is None or (reply.kind == requests.EXITED and socket is self.socket):
                raise JailError("the jail's init has died or does not answer")
        except BaseException:
            self.socket.shutdown(_socket.SHUT_RDWR)
            raise
        return reply

    def run(self, program: Program, fds: Sequence[int] = ()) -> tuple[int, ...]:
        """Returns the descriptors that the steps give back."""
        self.send(requests.encode(requests.RUN, program.code), fds)
        reply = self.reply()
        if reply.kind != requests.DONE:
            raise step_failure(program.steps, reply, "reach the jail's init")
        return reply.fds

    def await_exec(self, marker: requests.Socket) -> requests.Reply | None:
        """The init closes ``marker`` by exec, or after it has replied with the reason why it could not."""
        requests.receive(marker)
        if is_readable(self.socket.fileno()) and requests.peek_kind(self.socket) != requests.EXITED:
            return self.reply()
        self.replaced = True
        return None

    def open_socket(self, family: int) -> int:
        """A TCP socket of the jail's network."""
        fds = self.run(
            Program([call("socket", family, linux.SOCK_STREAM, give_back=True, tolerate=ANYTHING)])
        )
        if not fds:
            raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
        return fds[0]

    def open_terminal(self) -> tuple[int, int]:
        """A master and its slave from the jail's own devpts."""
        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        opening = call("openat", linux.AT_FDCWD, "/dev/pts/ptmx", flags, give_back=True, to="open a terminal")
        [master] = self.run(Program([opening]))
        fcntl.ioctl(master, linux.TIOCSPTLCK, bytes(4))
        return master, fcntl.ioctl(master, linux.TIOCGPTPEER, flags)

    def resize(self, tmpfs: int, options: Mapping[str, int]) -> None:
        context, to = Register(1), "change the disk limit, which must cover what the jail has written"
        steps = [call("fspick", received(0), ".", linux.FSPICK_CLOEXEC, store=context, give_back=True, to=to)]
        for name, value in options.items():
            steps.append(call("fsconfig", context, linux.FSCONFIG_SET_STRING, name, str(value), to=to))
        steps.append(call("fsconfig", context, linux.FSCONFIG_CMD_RECONFIGURE, to=to))
        os.close(*self.run(Program(steps), [tmpfs]))
