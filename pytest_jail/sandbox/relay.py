"""Carry a command's input and output, so that it never holds one of the caller's descriptors.

A jail could reopen such a descriptor through /proc/self/fd, and so write to a file that it was only
meant to read. Relays never block while the command runs: a stalled reader must not stop the clock.
"""

import errno
import os
import select
import stat
from collections.abc import Callable, Sequence

from pytest_jail.sandbox.processes.process import Process
from pytest_jail.sandbox.watch import Watch

CHUNK = 1 << 16
#: The most that an unprivileged process can make a pipe hold.
_FULL_PIPE = 1 << 20


def open_pipe() -> tuple[int, int]:
    """A pipe that a command can reopen as /dev/stdout or /dev/stdin, whichever user it runs as."""
    ends = os.pipe()
    os.fchmod(ends[0], 0o666)
    return ends


def _ready(fd: int, event: int, timeout: int | None = 0) -> bool:
    poll = select.poll()
    poll.register(fd, event)
    return bool(poll.poll(timeout))


class Relay:
    """Copies ``data`` and then ``source`` to ``target``. It owns both, and closes each when the other ends.

    ``inspect`` sees each chunk that is read, and returns what to pass on. An empty one is the last.
    """

    def __init__(
        self,
        source: int | None,
        target: int | None,
        inspect: Callable[[bytes], bytes] | None = None,
        data: bytes | memoryview = b"",
    ) -> None:
        self.source = source
        self.target = target
        self.inspect = inspect
        self.pending = memoryview(data)
        #: Why output was lost, if for any reason but that its reader had left.
        self.error: OSError | None = None
        self._piece = 0

    def read(self) -> int:
        """Read once. Returns how much there was."""
        assert self.source is not None
        try:
            data = os.read(self.source, CHUNK)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EBADF, errno.ECONNRESET):  # ways in which input ends
                self.error = error
            data = b""
        if not data:
            self._close_source()
            return 0
        passed = self.inspect(data) if self.inspect else data
        if self.target is not None:
            self.pending = memoryview(bytes(self.pending) + passed)
        return len(data)

    def write(self, timeout: int | None = 0) -> None:
        """Write what the target takes now, or with a ``timeout`` of None, everything."""
        while self.pending and self.target is not None and _ready(self.target, select.POLLOUT, timeout):
            if not self._piece:
                # The caller's descriptors may block, and only PIPE_BUF bytes are sure to fit.
                waits = os.get_blocking(self.target) and not stat.S_ISREG(os.fstat(self.target).st_mode)
                self._piece = select.PIPE_BUF if waits else _FULL_PIPE
            try:
                self.pending = self.pending[os.write(self.target, self.pending[: self._piece]) :]
            except BlockingIOError:
                if timeout is not None:
                    return
            except OSError as error:
                if not isinstance(error, ConnectionError) and error.errno != errno.EIO:
                    self.error = error
                self.close()
        if self.source is None and not self.pending:
            self.close()

    def drain(self) -> None:
        """Read what the source holds now, though a process that lives on may keep filling it."""
        room = _FULL_PIPE
        while room > 0 and self.source is not None and _ready(self.source, select.POLLIN):
            room -= self.read() or room

    def _close_source(self) -> None:
        source, self.source = self.source, None
        if source is not None:
            os.close(source)
            if self.inspect:
                self.inspect(b"")

    def close(self) -> None:
        self._close_source()
        target, self.target, self.pending = self.target, None, memoryview(b"")
        if target is not None:
            os.close(target)


def counted(watch: Watch) -> Callable[[bytes], bytes]:
    """An ``inspect`` that passes on output as far as its limit."""
    return lambda data: data[: watch.count(len(data))]


def pump(
    watch: Watch,
    process: Process | None,
    relays: Sequence[Relay],
    also: Sequence[int] = (),
    timeout: float | None = None,
) -> list[int]:
    """Wait as ``watch.wait`` does, and serve the relays that became ready."""
    readable = [relay.source for relay in relays if relay.source is not None and not relay.pending]
    writable = [relay.target for relay in relays if relay.target is not None and relay.pending]
    ready = watch.wait(process, readable=[*readable, *also], writable=writable, timeout=timeout)
    for relay in relays:
        if relay.source in ready:
            relay.read()
            relay.write()
        elif relay.target in ready:
            relay.write()
    return ready
