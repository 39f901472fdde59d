"""What a jail was doing when it was killed: its Python's stack, and what its memory was.

The payload has faulthandler write its stacks to a pipe, on a crash or on a signal that then ends it. That
takes no lock and runs no Python. The text is the jail's own, and so is hostile.
"""

import contextlib
import os
import re
import signal
from collections.abc import Callable

from pytest_jail.deadline import Deadline
from pytest_jail.errors import JailError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.processes import census
from pytest_jail.sandbox.processes.init import is_readable
from pytest_jail.sandbox.processes.last_words import COMPLAINT, PEEK, SIGNAL
from pytest_jail.sandbox.processes.process import Process
from pytest_jail.text import printable
from pytest_jail.verdicts import Evidence, Frame, MemoryUse, Verdict
lazy from pytest_jail.sandbox.monitor.family import stat_of

#: How long a jail gets to answer. Past memory.high, the kernel makes a process sleep for up to 2 s.
_PATIENCE, _PATIENCE_WITHOUT_MEMORY = 0.3, 2.5
_ROOM, _MOST_ROOM = 4 << 20, 32 << 20
_MOST_TEXT, _MOST_THREADS, _MOST_FRAMES = 256 << 10, 20, 100
_THREAD = re.compile(r"(Current thread|Thread|Stack) .*\(most recent call first\):")
_FRAME = re.compile(r'  File "(.{1,2000})", line (\d{1,7}) in (.{1,600})')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")

#: Gives those of a thread's frames that are to be shown, outermost first, with their source.
Selector = Callable[[list[Frame]], list[Frame]]
_Stacks = tuple[tuple[Frame, ...], ...]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda it: chr(int(it[1] or it[2] or it[3], 16)), text)


def parse_stacks(text: str, *, is_crash: bool) -> list[list[Frame]]:
    """The thread that matters comes first: the one that crashed, or else the main one, listed last."""
    threads: list[list[Frame]] = []
    current = None
    for line in text.split("\n"):
        if heading := _THREAD.fullmatch(line):
            threads.append([])
            current = threads[-1] if heading[1] != "Thread" else current
        elif threads and len(threads[-1]) < _MOST_FRAMES and (found := _FRAME.fullmatch(line)):
            threads[-1].insert(0, Frame(_unescape(found[1]), int(found[2]), printable(_unescape(found[3]))))
    first = [current] if is_crash and current is not None else threads[-1:]
    return [*first, *(it for it in threads if it is not first[0])][:_MOST_THREADS]


class Witness:
    """For one payload. ``pipe`` is the reading end of what it has given ``last_words.prepare``."""

    def __init__(self, jail: OpenJail, pipe: int, select: Selector, *, is_our_fork: bool) -> None:
        self.process: Process | None = None
        self._jail, self._pipe, self._select, self.is_our_fork = jail, pipe, select, is_our_fork
        self._text, self._room = "", 0

    def _read(self) -> None:
        """Bounded, since a jail can write without end."""
        with contextlib.suppress(BlockingIOError):
            while len(self._text) < _MOST_TEXT and (more := os.read(self._pipe, _MOST_TEXT)):
                self._text += more.decode("ascii", "replace")

    def _take(self) -> str:
        self._read()
        text, self._text = self._text, ""
        return text

    def _stacks(self, text: str, *, is_crash: bool = False) -> _Stacks:
        # A fork of the payload that crashed earlier has written here too.
        last = text.rpartition("Fatal Python error")[2]
        if COMPLAINT in text and not is_crash:  # another thread may have gone on writing after it
            last = text.rpartition(COMPLAINT)[2].partition("\n\n")[0]
        threads = parse_stacks(last, is_crash=is_crash)
        first, *others = [tuple(self._select(it)) for it in threads] or [()]
        return (first, *filter(None, others)) if first or any(others) else ()

    def forget(self) -> None:
        """Another test begins."""
        self._take()

    def has_complained(self) -> bool:
        """Whether the payload says that a system call has failed as it would for want of memory."""
        self._read()
        return COMPLAINT in self._text

    def after_crash(self) -> Evidence:
        return Evidence(self._stacks(self._take(), is_crash=True))

    def before_kill(self, verdict: Verdict) -> Evidence:
        """The payload does not survive this."""
        process, evidence = self.process, Evidence()
        if process is None or not process.host_pid or process.poll() is not None:
            return evidence
        with contextlib.suppress(JailError, OSError):
            may_be_refused = verdict is Verdict.OOM and self._may_be_refused()
            process.send_signal(signal.SIGSTOP)
            others = [it for it in self._jail.pids() if it != process.host_pid]
            if verdict is Verdict.OOM:
                evidence = self._memory(process.host_pid, others)
            elif verdict is Verdict.CPU_TIME and others:
                evidence = Evidence(
                    subprocess=_command_line(max([process.host_pid, *others], key=_ticks), others)
                )
            elif verdict is Verdict.TIMEOUT and others:
                evidence = Evidence(subprocess=_command_line(max(others), others))
            for pid in others:  # or they would take the room that the payload is about to get
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
            evidence = evidence._replace(threads=self._ask(process, verdict, may_be_refused))
        return evidence

    def _may_be_refused(self) -> bool:
        """On version 1 a system call that reaches the limit fails, while a page fault waits."""
        jail = self._jail
        return self._refuses() and not jail.cgroups.counters(jail.name, jail.limits).is_waiting

    def _refuses(self) -> bool:
        return self._jail.cgroups.version == "v1" and bool(self._jail.hold)

    def _ask(self, process: Process, verdict: Verdict, may_be_refused: bool) -> _Stacks:
        is_full = verdict is Verdict.OOM
        if COMPLAINT in (text := self._take()) and is_full:
            return self._stacks(text)
        if is_full and self._refuses():
            # After a refusal it may have left the test and be about to complain, even if it waits for a page.
            complaint = Deadline(_PATIENCE * may_be_refused)

            def has_answered() -> bool:
                if not (self._text and complaint.has_passed()):
                    return False
                return bool(self._stacks(self._text)) or not _is_running(process.host_pid or 0)

            self._await(process, PEEK, _PATIENCE_WITHOUT_MEMORY, is_full, has_answered)
            text = self._take()
            if found := self._stacks(text) or self._stacks(text.partition(COMPLAINT)[0]):
                return found
        self._await(process, SIGNAL, _PATIENCE_WITHOUT_MEMORY if is_full else _PATIENCE, is_full)
        return self._stacks(self._take())

    def _await(
        self, process: Process, number: int, seconds: float, is_full: bool, until: Callable[[], bool] = bool
    ) -> None:
        """Send that signal, and read until that is true, it has complained or ended, or the time is up."""
        deadline, most = Deadline(seconds), self._room + _MOST_ROOM * is_full
        # Writing takes memory too, so the room comes first, and the process must not run on in it.
        process.send_signal(signal.SIGSTOP)
        self._make_room(most)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        while process.poll() is None and not deadline.has_passed() and len(self._text) < _MOST_TEXT:
            is_readable(process.fileno(), 20)
            before = len(self._text)
            if self.has_complained() or (len(self._text) == before and until()):
                break
            self._make_room(most)

    def _make_room(self, most: int) -> None:
        if self._room < most:
            self._room += _ROOM
            self._jail.make_room(self._room)

    def _memory(self, payload: int, others: list[int]) -> Evidence:
        def private(pid: int) -> tuple[int, int]:
            """Its own pages, and its share of shared memory. Another uid's can be had only roughly."""
            if "Pss_Shmem" in (rollup := host.sizes(pid, "smaps_rollup")):
                return max(rollup["Private_Dirty"] - rollup["Pss_Shmem"], 0), rollup["Pss_Shmem"]
            status = host.sizes(pid, "status")
            return status.get("RssAnon", 0), status.get("RssShmem", 0)

        found = {pid: private(pid) for pid in (payload, *others[:_MOST_FRAMES])}
        own = heap = found[payload][0]
        if self.is_our_fork:  # copying a page does not make a process larger
            growth = host.sizes(payload, "status").get("RssAnon", 0) - host.sizes("self", "status").get(
                "RssAnon", 0
            )
            heap = min(max(growth, 0), own)
        shared, subprocesses = sum(it[1] for it in found.values()), sum(it[0] for it in found.values()) - own
        use = MemoryUse(heap, max(self._jail.file_bytes() - shared, 0), shared, subprocesses, own - heap)
        limit = self._jail.limits.memory_bytes or 0
        if sum(use) < limit / 2:  # what a system call was refused has been freed since
            use = use._replace(heap_bytes=heap + self.freed_bytes())
        if sum(use) < limit / 2:
            return Evidence()
        return Evidence(
            memory=use, subprocess=_command_line(max(found, key=lambda it: sum(found[it])), others)
        )

    def freed_bytes(self) -> int:
        """How far the payload is below the most that it has held."""
        return host.freed_bytes(self.process.host_pid or 0) if self.process else 0


def _is_running(pid: int) -> bool:
    """Or waiting for a core or a page."""
    return (found := stat_of(pid)) is not None and found.state in (b"R", b"D")


def _ticks(pid: int) -> int:
    return found.own_ticks if (found := stat_of(pid)) else 0


def _command_line(pid: int, subprocesses: list[int]) -> str:
    return "".join(census.command_lines([pid])) if pid in subprocesses else ""
