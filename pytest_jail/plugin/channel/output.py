"""A forked test's output. Pipes stand in for pytest's terminal and capture files, none of which go in.

in the jail                          outside
1, 2 and the capture files   ---->   two buffers, which become the report's sections
the real stdout and stderr   ---->   the terminal, live, with escapes spelled out
"""

import codecs
import contextlib
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from pytest_jail.internals import capture
from pytest_jail.plugin.files.open_files import identity, shared_files
from pytest_jail.plugin.plain.shapes import COLOUR, harmless

Sink = Callable[[bytes], None]

#: Longer captured text stays outside, and the jail's reports hold a placeholder for it.
_LONGEST_RETURNED = 1 << 16
_CONTROLS = r"[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_UNFINISHED = re.compile(r"\x1b(\[[0-9;?]{0,40})?\Z")
#: What a line editor needs: moving, erasing, styles, and the cursor's and paste's modes.
EDITING = r"\x1b\[[0-9;]*[A-HJKP@m]|\x1b\[\?(?:1|7|12|25|1034|2004)[hl]|\x1b\[6n|\x1b[=>M]|\x1b\(B|\x07"


class LiveText:
    """Passes a stream of bytes on to a terminal, spelling out every control but the allowed ones."""

    def __init__(self, stream_name: str, allowed: str | None) -> None:
        self._stream_name = stream_name
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
        self._pattern = re.compile(f"({allowed or '(?!)'})|{_CONTROLS}")
        self._held = ""

    def write(self, data: bytes) -> None:
        """Write what is complete so far. Empty data ends the stream."""
        text = self._held + self._decode(data, not data)
        unfinished = _UNFINISHED.search(text, max(len(text) - 44, 0)) if data else None
        text, self._held = (text[: unfinished.start()], unfinished[0]) if unfinished else (text, "")
        text = self._pattern.sub(lambda match: match[1] or f"\\x{ord(match[0]):02x}", text)
        stream = getattr(sys, self._stream_name)
        stream.flush()
        if hasattr(stream, "buffer"):
            stream.buffer.write(text.encode(errors="surrogateescape"))
        else:
            stream.write(text)
        stream.flush()


class Streams:
    """The pipes for one fork. Make it at the moment of the fork, since capturing moves descriptors."""

    def __init__(self, config: pytest.Config, colours: bool, given: dict[str, int] | None = None) -> None:
        """A new process in the jail is ``given`` the ``pipes`` that were made outside."""
        self._config = config
        self._given = given
        #: The writing ends, by what they carry.
        self.pipes: dict[str, int] = {}
        self._colours = colours
        #: For ``jail.fork``.
        self.fds: dict[int, int] = {}
        #: Each pipe's reading end, and where its data goes.
        self.sinks: dict[int, Sink] = {}
        self.write_ends: list[int] = []
        self._unwatched: list[int] = []
        #: While this is a list, what is meant for the terminal waits in it.
        self.deferred: list[Callable[[], None]] | None = None
        self._captured = (bytearray(), bytearray())
        self._live: dict[str, LiveText] = {}
        self._large: dict[str, str] = {}
        self._in_memory: list[tuple[Any, int]] = []
        self._layouts = (capture.capture_layout(config, 1), capture.capture_layout(config, 2))
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        out, err = self._layouts
        live = self._pipe("stdout", functools.partial(self._show, "stdout"))
        for layout, buffer in zip(self._layouts, self._captured, strict=True):
            # One pipe for one destination keeps stdout and stderr in order.
            if layout is err and identity(err.real[0]) != identity(out.real[0]):
                live = self._pipe("stderr", functools.partial(self._show, "stderr"))
            self.fds.update(dict.fromkeys(layout.real, live))
            try:
                self.fds.setdefault(layout.real_stream.fileno(), live)
            except (OSError, ValueError, AttributeError):
                self._in_memory.append((layout.real_stream, live))
            if layout.captured_stream is not None:
                captured = self._pipe(
                    "captured stderr" if layout is err else "captured stdout", buffer.extend
                )
                self.fds.update(dict.fromkeys(layout.captured, captured))
                if not layout.captured:
                    self._in_memory.append((layout.captured_stream, captured))
        #: In the jail, the way to pytest's real stderr.
        self.live_stderr = live
        if (fault := capture.fault_descriptor(self._config)) is not None:
            self.fds[fault] = self.write_ends[-1] if err.captured_stream else live
        #: For the stacks at a kill. Nobody reads it before, so a full pipe must not hold the jail up.
        self.stacks_out = self._pipe("stacks", lambda data: None)
        if self._given:
            return
        self.stacks_in, _ = self.sinks.popitem()
        self._unwatched.append(self.stacks_in)
        os.set_blocking(self.stacks_out, False)
        files = shared_files(self._config)
        if files.descriptors():
            files.withdraw({identity(fd) for fd in self.fds} | {identity(capture.real_stdin(self._config))})

    def take_over_capture(self) -> None:
        """Begin with what pytest has captured in this phase so far."""
        if self._layouts[0].captured_stream is not None:
            earlier = capture.capture_manager(self._config).read_global_capture()
            for buffer, text in zip(self._captured, earlier, strict=True):
                buffer += text.encode()

    def _pipe(self, name: str, sink: Sink) -> int:
        if self._given:
            writing = self._given.get(name, self._given["stdout"])
        else:
            reading, writing = os.pipe()
            self.sinks[reading] = sink
            # A jail can open the pipe again and read it, between our poll and our read.
            os.set_blocking(reading, False)
        self.write_ends.append(writing)
        self.fds[writing] = self.pipes[name] = writing
        return writing

    def close(self) -> None:
        for fd in (*self.sinks, *self.write_ends, *self._unwatched):
            os.close(fd)
        self.sinks, self.write_ends, self._unwatched = {}, [], []

    # Outside the jail

    def has_captured(self) -> bool:
        return any(self._captured)

    def take_captured(self) -> tuple[str, str]:
        """The stdout and stderr captured since the last call. A long one is a placeholder: see ``expand``."""
        texts = []
        for buffer in self._captured:
            text = buffer.decode(errors="replace")
            buffer.clear()
            if len(text) > _LONGEST_RETURNED:
                placeholder = (
                    f"[output {len(self._large) + 1}: {len(text)} characters, kept outside the jail]"
                )
                self._large[placeholder], text = harmless(text, self._colours), placeholder
            texts.append(text)
        return texts[0], texts[1]

    def unreported(self, logged: list[str]) -> list[tuple[str, str]]:
        """After a kill: the kind and text of each section that the jail had no time to report."""
        texts = [*self.take_captured(), "\n".join(logged).strip()]
        sections = zip(("stdout", "stderr", "log"), texts, strict=True)
        return [(kind, self.expand(harmless(text, self._colours))) for kind, text in sections if text]

    def expand(self, text: str) -> str:
        return self._large.get(text, text)

    @contextlib.contextmanager
    def capturing_terminal(self) -> Iterator[None]:
        """Capture what pytest prints in this block, as happens to its progress within a unittest case."""
        terminal = capture.swap_terminal_file(self._config, printed := io.StringIO())
        try:
            yield
        finally:
            capture.swap_terminal_file(self._config, terminal)
            self._captured[0].extend(printed.getvalue().encode(errors="replace"))

    def when_shown(self, action: Callable[[], None]) -> None:
        """Write to the terminal now, or in its turn if output is being deferred."""
        if self.deferred is None:
            action()
        else:
            self.deferred.append(action)

    def catch_up(self) -> None:
        """Show what was deferred, and defer no more."""
        actions, self.deferred = self.deferred or [], None
        for action in actions:
            action()

    def end_test(self) -> None:
        self.catch_up()
        for live in self._live.values():
            live.write(b"")
        self._live.clear()
        self._large.clear()

    def _show(self, name: str, data: bytes) -> None:
        if name not in self._live:
            self._live[name] = LiveText(name, COLOUR if self._colours else None)
        self.when_shown(functools.partial(self._live[name].write, data))

    # Inside the jail

    def adopt(self, read_captured: Callable[[], tuple[str, str]]) -> None:
        """Point Python's streams at the pipes. ``read_captured`` asks pytest what they have carried."""
        for layout in self._layouts:
            _discard_buffered(layout.real_stream)
        for stream, fd in self._in_memory:
            _redirect(stream, fd)
        for layout in self._layouts:
            # Python remembers that these files could seek, and asks where they are on each new wrapper.
            for stream in (layout.real_stream, layout.captured_stream):
                buffer = getattr(stream, "buffer", None)
                with contextlib.suppress(AttributeError):
                    getattr(buffer, "raw", buffer).tell = int  # type: ignore[union-attr]
        with contextlib.suppress(AttributeError, OSError, ValueError):
            self._layouts[0].real_stream.reconfigure(line_buffering=True)
        if self._layouts[0].captured_stream is not None:
            capture.divert_captured(self._config, read_captured)

    def resume_capture(self) -> None:
        """For a fork made within a phase, whose descriptors were laid out as they are between phases."""
        for fd, layout in enumerate(self._layouts, 1):
            if layout.captured:
                os.dup2(layout.captured[-1], fd)

    def flush(self) -> None:
        for layout in self._layouts:
            try:
                layout.real_stream.flush()
            except (OSError, ValueError):
                continue


def _discard_buffered(stream: Any) -> None:
    """What a hook or a wide fixture printed just before the fork is pytest's to write, and only once."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        raw = stream.buffer.raw
        raw.write = len
        try:
            stream.flush()
        finally:
            del raw.write


def _redirect(stream: Any, fd: int) -> None:
    """Send what is written to an in-memory stream down a pipe, where a kill cannot lose it."""
    pipe = open(fd, "wb", closefd=False)  # noqa: SIM115

    def write(data: bytes | str) -> int:
        pipe.write(data.encode(errors="replace") if isinstance(data, str) else data)
        pipe.flush()
        return len(data)

    getattr(stream, "buffer", stream).write = write
