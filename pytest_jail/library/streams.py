"""A command's standard streams, from subprocess's ways of asking for them."""

import io
import os
import threading
from collections.abc import Callable
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, Any, NamedTuple

from pytest_jail.sandbox.relay import Relay, open_pipe

#: None, PIPE, DEVNULL, STDOUT, a descriptor or a file.
Redirection = int | IO[Any] | None


class Codec(NamedTuple):
    """How text mode reads and writes."""

    encoding: str
    errors: str | None

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, self.errors or "strict")

    def reader(self, stream: IO[bytes]) -> IO[str]:
        # A kill can cut a character in half, and a decoding error would then hide the verdict.
        return io.TextIOWrapper(stream, self.encoding, self.errors or "replace")

    def writer(self, stream: IO[bytes]) -> IO[str]:
        return io.TextIOWrapper(stream, self.encoding, self.errors, line_buffering=True, write_through=True)


class Capture(io.RawIOBase):
    """Output that one thread collects while another reads it. Its writer never has to wait."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ended = False
        self._changed = threading.Condition()

    def feed(self, data: bytes) -> None:
        with self._changed:
            self._ended |= not data
            if not self.closed:
                self._data += data
            self._changed.notify_all()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._data or self._ended)
            size = min(len(buffer), len(self._data))
            buffer[:size] = self._data[:size]
            del self._data[:size]
            return size

    def readall(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._ended)
            data, self._data = bytes(self._data), bytearray()
            return data

    def fileno(self) -> int:
        raise io.UnsupportedOperation("captured output has no descriptor; pass subprocess.PIPE to get one")


class Streams:
    """Owns the pipes of one command. A stream that is not connected is the jail's /dev/null."""

    def __init__(self) -> None:
        #: The command's ends, by their numbers in the jail.
        self.fds: dict[int, int] = {}
        self.inputs: list[Relay] = []
        self.outputs: list[Relay] = []
        #: Trims output to its limit. It is set once the command's watch exists.
        self.count: Callable[[bytes], bytes] = bytes

    def input_pipe(self) -> int:
        """Returns the end to write to, for the caller to close."""
        self.fds[0], sink = open_pipe()
        return sink

    def feed(self, source: Redirection, data: bytes | memoryview | None = None) -> None:
        if source == STDOUT:
            raise ValueError("STDOUT can only be used for stderr")
        if data is not None or source not in (None, DEVNULL, PIPE):
            relay = Relay(None if data is not None else _duplicate(source), None, data=data or b"")
            self.inputs.append(relay)
            relay.target = self.input_pipe()
            os.set_blocking(relay.target, False)
            relay.write()

    def capture(self, number: int, sink: Callable[[bytes], object]) -> None:
        def inspect(data: bytes) -> bytes:
            if (allowed := self.count(data)) or not data:
                sink(allowed)
            return b""

        self._relay(number, Relay(None, None, inspect))

    def output_pipe(self, number: int) -> int:
        """Returns the end to read from, for the caller to close."""
        source, sink = os.pipe()
        os.set_blocking(sink, False)
        self._relay(number, Relay(None, sink, lambda data: self.count(data)))
        return source

    def redirect(self, number: int, target: Redirection) -> None:
        if target == STDOUT:
            if number == 1:
                raise ValueError("STDOUT can only be used for stderr")
            if 1 in self.fds:
                self.fds[2] = self.fds[1]
        elif target != DEVNULL:
            self._relay(number, Relay(None, _duplicate(target), lambda data: self.count(data)))

    def _relay(self, number: int, relay: Relay) -> None:
        self.outputs.append(relay)
        relay.source, self.fds[number] = open_pipe()

    def started(self) -> None:
        """Close our copies of the command's ends."""
        for fd in set(self.fds.values()):
            os.close(fd)
        self.fds = {}

    def close(self) -> None:
        self.started()
        for relay in (*self.inputs, *self.outputs):
            relay.close()


def _duplicate(stream: Redirection) -> int:
    assert stream is not None
    return os.dup(stream if isinstance(stream, int) else stream.fileno())


def codec_for(text: bool | None, encoding: str | None, errors: str | None) -> Codec | None:
    if not (text or encoding or errors):
        return None
    "".encode(encoding or "utf-8")  # an unknown encoding should fail before the command runs
    return Codec(encoding or "utf-8", errors)


def capture_or_redirect(streams: Streams, number: int, target: Redirection) -> list[bytes] | None:
    if target is not None and target != PIPE:
        streams.redirect(number, target)
        return None
    chunks: list[bytes] = []
    streams.capture(number, chunks.append)
    return chunks


def joined(chunks: list[bytes] | None, codec: Codec | None) -> Any:
    if chunks is None:
        return None
    data = b"".join(chunks)
    return codec.reader(io.BytesIO(data)).read() if codec else data
