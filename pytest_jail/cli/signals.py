"""Signals to ``pytest-jail run``, passed on to its command."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pytest_jail.sandbox.processes.process import Process

FORWARDED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
    signal.SIGTSTP,
)
#: A terminal sends these to a whole process group, and shells count on that.
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


@contextmanager
def caught() -> Iterator[int]:
    """A descriptor that yields one byte, its number, for each signal to forward."""
    source, sink = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    wakeup = signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    handlers = {
        number: signal.signal(number, lambda *_: None)
        for number in FORWARDED
        if number != signal.SIGHUP or not under_nohup
    }
    try:
        yield source
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        os.close(source)
        os.close(sink)


class Forwarder:
    """Makes a signal do to the command what it would do outside a jail.

    The kernel drops a signal that PID 1 has no handler for, so Ctrl-C would never end ``sleep``.
    Where the signal would have ended any other process, the command is killed in its name.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        #: The host's number for the command, if it is PID 1.
        self.pid_one = process.host_pid if process.pid == 1 else None
        #: The signals that the command was sent.
        self.sent: set[int] = set()
        #: The signal that SIGKILL stood in for.
        self.killed_for: int | None = None

    def forward(self, number: int) -> None:
        self.note(number)
        self._send(number, group=number in _FROM_KEYBOARD)

    def note(self, number: int) -> None:
        """The signal is about to reach the command. Once it has, a one-shot handler would be gone."""
        self.sent.add(number)
        if self.pid_one and number != signal.SIGWINCH and _would_be_dropped(self.pid_one, number):
            self.killed_for = number
            self._process.send_signal(signal.SIGKILL)

    def suspend(self) -> None:
        """Stop the command and then this process, as Ctrl-Z does, and go on together afterwards."""
        self._send(signal.SIGSTOP, group=True)
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self._send(signal.SIGCONT, group=True)

    def _send(self, number: int, *, group: bool) -> None:
        if group and self.pid_one:  # inside, that group's number would mean every process
            with suppress(ProcessLookupError):
                os.killpg(self.pid_one, number)
        else:
            self._process.send_signal(number, group=group)


def _would_be_dropped(pid: int, number: int) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            masks = [line.split()[1] for line in status if line.startswith((b"SigBlk", b"SigIgn", b"SigCgt"))]
    except FileNotFoundError, ProcessLookupError:
        return False
    if any(int(mask, 16) >> number - 1 & 1 for mask in masks):
        return False
    try:
        # During sigtimedwait, as in tini, the signals that are awaited do not show as blocked.
        with open(f"/proc/{pid}/wchan", "rb") as waiting_in:
            return b"sigtimedwait" not in waiting_in.read()
    except OSError:
        return True
