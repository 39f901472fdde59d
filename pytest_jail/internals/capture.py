"""pytest's capture, terminal and log handlers."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import pytest

from pytest_jail.internals import private


class Capture(NamedTuple):
    """How pytest captures stdout or stderr."""

    #: The stream that ``sys`` has while nothing is captured.
    real_stream: Any
    #: The descriptors that lead to the real destination.
    real: tuple[int, ...]
    #: The descriptors that lead to the captured text.
    captured: tuple[int, ...] = ()
    #: The stream that ``sys`` has while capturing. It is in memory if no descriptor leads there.
    captured_stream: Any = None


def capture_manager(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("capturemanager")


def _capturing(config: pytest.Config, name: str) -> Any:
    return getattr(getattr(capture_manager(config), "_global_capturing", None), name, None)


def capture_layout(config: pytest.Config, fd: int) -> Capture:
    """How descriptor 1 or 2 is being captured at this moment."""
    capture = _capturing(config, "out" if fd == 1 else "err")
    if capture is None:
        return Capture(sys.stdout if fd == 1 else sys.stderr, (fd,))
    if not hasattr(capture, "targetfd_save"):
        return Capture(capture._old, (fd,), (), capture.tmpfile)
    real, captured = capture.targetfd_save, capture.tmpfile.fileno()
    if capture._state == "started":
        return Capture(capture.syscapture._old, (real,), (fd, captured), capture.tmpfile)
    return Capture(capture.syscapture._old, (fd, real), (captured,), capture.tmpfile)


def divert_captured(config: pytest.Config, read: Callable[[], tuple[str, str]]) -> None:
    """Make ``read`` the source of the stdout and stderr that pytest has captured."""
    result = private("capture").CaptureResult
    capture_manager(config)._global_capturing.readouterr = lambda: result(*read())


def is_terminal_captured(config: pytest.Config) -> bool:
    """Whether even what pytest itself prints now would land in the captured stdout."""
    capture = _capturing(config, "out")
    return hasattr(capture, "targetfd_save") and capture._state == "started"


def real_stdin(config: pytest.Config) -> int:
    return int(getattr(_capturing(config, "in_"), "targetfd_save", 0))


def replace_real_stdin(config: pytest.Config, stream: Any) -> None:
    """Replace the stream that ``sys.stdin`` is whenever it is not captured."""
    capture = _capturing(config, "in_")
    if capture is None:
        sys.stdin = stream
    else:
        getattr(capture, "syscapture", capture)._old = stream


def fault_descriptor(config: pytest.Config) -> int | None:
    return config.stash.get(private("faulthandler").fault_handler_stderr_fd_key, None)


def move_fault_timeouts(config: pytest.Config, fd: int) -> None:
    """Send the dumps of ``faulthandler_timeout`` there. Those of a crash go where they did."""
    config.stash[private("faulthandler").fault_handler_stderr_fd_key] = fd


def uses_colour(config: pytest.Config) -> bool:
    return hasattr(config.option, "color") and bool(
        private("config").create_terminal_writer(config).hasmarkup
    )


def swap_terminal_file(config: pytest.Config, file: Any) -> Any:
    """Make the terminal reporter, if there is one, write to ``file``. Returns its previous file."""
    if config.pluginmanager.get_plugin("terminalreporter") is None:
        return None
    writer = config.get_terminal_writer()
    previous, writer._file = writer._file, file
    return previous


def log_handlers(config: pytest.Config) -> dict[str, Any]:
    """The handlers for live logs, the log file and reports' sections, where each is in use."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        return {}
    handlers = {"report": plugin.report_handler}
    if hasattr(plugin.log_cli_handler, "_when"):
        handlers["live"] = plugin.log_cli_handler
    if plugin.log_file_handler.baseFilename != "/dev/null":
        handlers["file"] = plugin.log_file_handler
    return handlers


def recording_handlers(config: pytest.Config) -> list[Any]:
    """Those that keep the present phase's log records."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return [plugin.report_handler, plugin.caplog_handler] if plugin else []


def recording_logs(config: pytest.Config) -> AbstractContextManager[object]:
    """Capture log records as a phase's hook would."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return (
        private("logging").catching_logs(plugin.report_handler, plugin.log_level) if plugin else nullcontext()
    )


def begin_live_log_phase(handler: Any, when: str) -> None:
    if handler._when != when:
        handler.set_when(when)


def continue_live_log_phase(handler: Any, when: str) -> None:
    """A jail's records began this phase, so do not head it again when it is announced outside."""
    if handler._when == when:
        handler.set_when = lambda when: delattr(handler, "set_when")


def hide_progress(terminal: Any) -> None:
    terminal.showfspath = terminal._show_progress_info = False


def set_collected_count(terminal: Any, count: int) -> None:
    terminal._numcollected = count
