"""What a jail's supervisor concludes, and the figures behind it."""

from enum import StrEnum
from typing import NamedTuple

from pytest_jail import errors


class Verdict(StrEnum):
    """How a jailed run ended. Each compares equal to its name in reports, such as ``"oom"``."""

    word: str
    letter: str
    error: type[Exception] | None

    def __new__(
        cls, name: str, word: str = "", letter: str = "", error: type[Exception] | None = None
    ) -> Verdict:
        member = str.__new__(cls, name)
        member._value_ = name
        member.word, member.letter, member.error = word, letter, error
        return member

    OK = "ok"
    OOM = "oom", "OOM-KILLED", "M", errors.OutOfMemory
    TIMEOUT = "timeout", "TIMED-OUT", "T", errors.TimedOut
    CPU_TIME = "cpu-time", "CPU-TIME", "C", errors.CpuTimeExceeded
    OUTPUT = "output", "OUTPUT-LIMIT", "O", errors.OutputExceeded
    CRASHED = "crashed", "CRASHED", "K", errors.Crashed
    THROTTLED = "throttled", "THROTTLED", "t", errors.Throttled
    PIDS = "pids", "PIDS-LIMIT", "p"
    DISK = "disk", "DISK-LIMIT", "d"
    BROKEN = "broken", "ERROR", "E", errors.JailError

    @property
    def fatal(self) -> bool:
        """Whether this verdict fails a test whatever the test itself says."""
        return self.error is not None and self is not Verdict.THROTTLED


class Limits(NamedTuple):
    """The limits in force, defaults included. None is no limit. Reports use these field names."""

    memory_bytes: int | None = None
    cpus: float | None = None
    pids: int | None = None
    timeout_seconds: float | None = None
    cpu_seconds: float | None = None
    disk_bytes: int | None = None
    output_bytes: int | None = None
    io_bytes_per_second: int | None = None


class Usage(NamedTuple):
    """What a jail used, by the kernel's counters and the supervisor's clock."""

    peak_memory_bytes: int = 0
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    throttled_seconds: float = 0.0
    throttled_periods: int = 0


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    #: Its function's lines up to that one, if the jail could read the file.
    source: tuple[str, ...] = ()


class MemoryUse(NamedTuple):
    """What a jail's memory was. Reports use these field names."""

    heap_bytes: int
    file_bytes: int
    shared_bytes: int
    subprocess_bytes: int
    #: Pages that a fork of pytest has copied by touching them.
    copied_bytes: int


class Evidence(NamedTuple):
    """What a jail was doing when it was killed. The frames are its own word."""

    #: The thread that matters comes first, and each has its outermost frame first.
    threads: tuple[tuple[Frame, ...], ...] = ()
    memory: MemoryUse | None = None
    #: The command line of the subprocess that was the cause, or was still running at a timeout.
    subprocess: str = ""


class Outcome(NamedTuple):
    """A verdict and its evidence."""

    verdict: Verdict
    #: Such as ``out of memory: limit 256 MiB, peak 256 MiB``. Empty when the verdict is ``ok``.
    message: str = ""
    limits: Limits = Limits()
    usage: Usage = Usage()
    #: The command lines of the processes that were left running, made printable.
    leaked_processes: tuple[str, ...] = ()
    evidence: Evidence = Evidence()
