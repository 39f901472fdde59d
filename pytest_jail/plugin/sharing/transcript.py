"""What wide fixtures print, log and warn while they are set up outside. A trial's share is dropped."""

import sys
import warnings
from typing import Any

import pytest

from pytest_jail.internals import capture


class Transcript:
    def __init__(self, config: pytest.Config, log_handlers: dict[str, Any]) -> None:
        is_captured = capture.capture_layout(config, 1).captured_stream is not None
        self._manager = capture.capture_manager(config) if is_captured else None
        self._log = log_handlers.get("report")
        self._records = [it.records for it in capture.recording_handlers(config)]
        recorder = getattr(warnings._showwarnmsg_impl, "__self__", None)  # type: ignore[attr-defined]
        self._records.append(recorder if type(recorder) is list else [])
        self._kept = ["", ""]
        self.keep()

    def _read(self) -> tuple[str, str]:
        return self._manager.read_global_capture() if self._manager else ("", "")

    def keep(self) -> None:
        """Keep what was said since the last call."""
        self._kept = [old + new for old, new in zip(self._kept, self._read(), strict=True)]
        self._log_length = self._log.stream.tell() if self._log else 0
        self._counts = [len(it) for it in self._records]

    def drop(self) -> None:
        self._read()
        if self._log:
            self._log.stream.truncate(self._log.stream.seek(self._log_length))
        for records, count in zip(self._records, self._counts, strict=True):
            del records[count:]

    def give_back(self) -> None:
        """Return the output to pytest's capture."""
        self.keep()
        for stream, text in zip((sys.stdout, sys.stderr), self._kept, strict=True):
            if text:
                stream.write(text)
                stream.flush()
