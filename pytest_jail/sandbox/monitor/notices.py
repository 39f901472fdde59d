"""A system call that waits for the monitor's answer: see seccomp_unotify(2).

The caller can change its memory and its descriptors at any moment. So a call may be let through only on the
strength of its registers, or where the kernel's own checks suffice. Any other is made here, with a copy.
"""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Callable

from pytest_jail.native import linux
from pytest_jail.sandbox.monitor.family import Family

_RECEIVE, _SEND, _IS_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTICE = struct.Struct("QI4xi12x6Q")
_LONGEST_PATH = 4096
#: As an answer: the kernel is to make the call.
CONTINUE = None
#: As an answer: it will be sent later.
LATER = -(2**40)
Handler = Callable[..., int | None]


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def signed(register: int) -> int:
    """The kernel reads an ``int`` argument from the lower half."""
    return (register + 2**31) % 2**32 - 2**31


class Notice:
    def __init__(self, listener: int, family: Family) -> None:
        """Raises OSError if the caller has gone."""
        self.listener, self._family = listener, family
        fcntl.ioctl(listener, _RECEIVE, data := bytearray(_NOTICE.size))
        self._id, self.thread, self.number, *self.arguments = _NOTICE.unpack(data)
        self._memory: int | None = None
        self._texts: dict[int, str] = {}
        self._owned = contextlib.ExitStack()

    def answer(self, result: int | None) -> None:
        """A failure is a negative errno."""
        value, error = max(result or 0, 0), min(result or 0, 0)
        with contextlib.suppress(OSError):  # it was killed meanwhile
            fcntl.ioctl(self.listener, _SEND, struct.pack("QqiI", self._id, value, error, result is None))

    def close(self) -> None:
        self._owned.close()

    def own(self, fd: int) -> int:
        self._owned.callback(os.close, fd)
        return fd

    def give(self, fd: int, flags: int) -> int:
        """Copy a descriptor to the caller. Returns its number there."""
        request = bytearray(struct.pack("QIIII", self._id, 0, fd, 0, flags & os.O_CLOEXEC))
        return int(fcntl.ioctl(self.listener, _ADD_FD, request))

    def read(self, address: int, size: int) -> bytes:
        """It may be cut short by the end of a mapping."""
        if self._memory is None:
            self._memory = self.own(self._family.open_memory(self.thread))
            fcntl.ioctl(self.listener, _IS_VALID, struct.pack("Q", self._id))
        try:
            return os.pread(self._memory, size, address)
        except OSError, OverflowError:
            raise refusal(errno.EFAULT) from None

    def text(self, address: int) -> str:
        if address not in self._texts:
            text, end, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
            if not end:
                raise refusal(errno.ENAMETOOLONG)
            self._texts[address] = os.fsdecode(text)
        return self._texts[address]

    def descriptor(self, number: int) -> int:
        """A path descriptor of one of the caller's files, or of its working directory."""
        name = "cwd" if (number := signed(number)) == linux.AT_FDCWD else f"fd/{number}"
        try:
            with self._family.as_member():
                return self.own(os.open(f"/proc/{self.thread}/{name}", os.O_PATH))
        except FileNotFoundError:
            raise refusal(errno.EBADF) from None

    def find(self, directory: int, path: str, *, follow: bool = True) -> int:
        """A path descriptor of what the caller means by that path. Only its real path says what it is."""
        for prefix in ("/proc/self/fd/", "/dev/fd/"):
            number, _, rest = path.removeprefix(prefix).partition("/")
            if path.startswith(prefix) and number.isascii() and number.isdigit():
                return self.find(int(number), rest, follow=follow) if rest else self.descriptor(int(number))
        start = None if path.startswith("/") else self.descriptor(directory)
        return self.own(os.open(path, os.O_PATH | os.O_NOFOLLOW * (not follow), dir_fd=start))


def through_proc(fd: int) -> str:
    return f"/proc/self/fd/{fd}"
