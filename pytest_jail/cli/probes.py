"""The doctor's checks. Each acts in a real jail on canaries of its own, bounded in case its guard fails."""

import errno
import mmap
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pytest_jail.errors import JailError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.environment import minimal_environment
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.runtime import describe_host, open_jail, scratch_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.sandbox.watch import Watch
from pytest_jail.settings import Settings
from pytest_jail.verdicts import Outcome, Verdict

_MIB = 1 << 20
_PATIENCE_SECONDS = 30.0


class Finding(NamedTuple):
    name: str
    claim: str
    holds: bool
    error: str = ""
    cause: str = ""
    fix: str = ""


class _Lab:
    """Starts the checks' jails. They all have ``shown`` as their project, and cannot see ``secret``."""

    def __init__(self, cgroup: str | None, isolation: str | None) -> None:
        self.shown, self.secret = (
            Path(scratch_directory(mode=0o711), "shown"),
            Path(scratch_directory(), "secret"),
        )
        self.shown.mkdir(exist_ok=True)
        self.shown.chmod(0o755)
        self.secret.touch()
        self._spec = Spec(
            Settings(isolation=isolation, timeout=_PATIENCE_SECONDS), (str(self.shown),), cgroup=cgroup
        )
        try:
            self.isolation = describe_host(self._spec).isolation
        except JailError:  # each check will meet it too
            self.isolation = "namespaces"

    def jail(self, settings: Settings) -> OpenJail:
        return open_jail(self._spec._replace(settings=settings.over(self._spec.settings)))

    def run(self, act: Callable[[], object], settings: Settings = Settings()) -> tuple[bool, Outcome]:  # noqa: B008
        """Whether ``act`` returned something true in a jail, and that jail's outcome."""
        reader, writer = os.pipe()
        with open(reader, "rb"), open(writer, "wb"), self.jail(settings) as jail:
            watch = Watch(jail)
            process = jail.fork(env=minimal_environment(jail), cwd=str(self.shown), fds={1: writer})
            if process is None:
                status = 1
                try:
                    status = 0 if act() else 1
                finally:
                    os._exit(status)
            watch.capture(reader, len)
            watch.wait(process)
            outcome = watch.finish(process, completed=process.returncode in (0, 1))
        if outcome.verdict is Verdict.BROKEN:
            raise JailError(outcome.message)
        return process.returncode == 0, outcome

    def confirms(self, act: Callable[[], object]) -> bool:
        return self.run(act)[0]

    def verdict(self, act: Callable[[], object], settings: Settings) -> Verdict:
        return self.run(act, settings)[1].verdict


def _fails_with(number: int, act: Callable[[], object]) -> bool:
    try:
        act()
    except OSError as error:
        return error.errno == number
    return False


def _spin(seconds: float) -> bool:
    while time.process_time() < seconds:
        pass
    return True


def _start_sleepers(count: int) -> bool:
    for _ in range(count):
        if os.fork() == 0:
            time.sleep(_PATIENCE_SECONDS)
            os._exit(0)
    return True


def _processes(lab: _Lab) -> bool:
    return lab.confirms(lambda: {it for it in os.listdir("/proc") if it.isdigit()} == {"1", str(os.getpid())})


def _signals(lab: _Lab) -> bool:
    """Signal 0 only asks."""
    outsider = os.getpid()
    return lab.confirms(lambda: _is_refused(lambda: os.kill(outsider, 0)))


def _is_refused(act: Callable[[], object]) -> bool:
    try:
        act()
    except PermissionError, ProcessLookupError:
        return True
    return False


def _refused_files(lab: _Lab) -> bool:
    written = lab.shown / "written"
    acts: tuple[Callable[[], object], ...] = (
        written.touch,
        lab.secret.read_bytes,
        lambda: lab.shown.chmod(0o755),
    )
    return lab.confirms(lambda: all(map(_is_refused, acts))) and not written.exists()


def _closed_kernel(lab: _Lab) -> bool:
    def is_closed() -> bool:
        try:
            os.open("/proc/sys/kernel/hostname", os.O_WRONLY)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EROFS)
        return False

    return lab.confirms(is_closed)


def _files(lab: _Lab) -> bool:
    written = lab.shown / "written"
    return lab.confirms(lambda: written.write_text("x") and not lab.secret.exists()) and not written.exists()


def _network(lab: _Lab) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        return lab.confirms(lambda: socket.socket().connect_ex(address) == errno.ECONNREFUSED)


def _privileges(lab: _Lab) -> bool:
    def has_none() -> bool:
        status = host.fields("/proc/self/status")
        sets = ("CapPrm", "CapBnd") if lab.isolation == "namespaces" else ("CapPrm",)
        return status["NoNewPrivs"] == "1" and not any(int(status[it], 16) for it in sets)

    return lab.confirms(has_none)


def _kernel(lab: _Lab) -> bool:
    def is_sealed() -> bool:
        read_only = all(os.statvfs(it).f_flag & os.ST_RDONLY for it in ("/proc/sys", "/sys"))
        return read_only and not os.path.isfile("/proc/keys")

    return lab.confirms(is_sealed)


def _seccomp(lab: _Lab) -> bool:
    # Without the filter, the kernel answers this type of socket with EINVAL.
    return lab.confirms(lambda: _fails_with(errno.EAFNOSUPPORT, lambda: socket.socket(socket.AF_VSOCK, 0xFF)))


def _commands(lab: _Lab) -> bool:
    return lab.confirms(lambda: subprocess.run([sys.executable, "-I", "-S", "-c", ""]).returncode == 0)


def _teardown(lab: _Lab) -> bool:
    """A process that is left behind holds a pipe, which ends when that process does."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe, lab.jail(Settings()) as jail:
        with open(writer, "wb"):
            watch = Watch(jail)
            process = jail.fork(env={}, cwd="/", fds={1: writer})
            if process is None:
                try:
                    _start_sleepers(1)
                finally:
                    os._exit(0)
        watch.wait(process)
        named = watch.finish(process, completed=True).leaked_processes
        os.set_blocking(reader, False)
        return len(named) == 1 and pipe.read(1) == b""


def _memory(lab: _Lab) -> bool:
    return lab.verdict(lambda: b"x" * 64 * _MIB, Settings(memory=16 * _MIB)) is Verdict.OOM


def _cpus(lab: _Lab) -> bool:
    # Judge by CPU time, not by the verdict: a busy machine may give the loop less than its quota anyway.
    finished, outcome = lab.run(lambda: _spin(0.04), Settings(cpus=0.1))
    return finished and outcome.usage.cpu_seconds <= 0.1 * outcome.usage.wall_seconds * 1.2 + 0.025


def _pids(lab: _Lab) -> bool:
    return lab.verdict(lambda: _start_sleepers(4), Settings(pids=2)) is Verdict.PIDS


def _timeout(lab: _Lab) -> bool:
    return lab.verdict(lambda: time.sleep(5), Settings(timeout=0.02)) is Verdict.TIMEOUT


def _cpu_time(lab: _Lab) -> bool:
    return lab.verdict(lambda: _spin(2), Settings(cpu_time=0.02)) is Verdict.CPU_TIME


def _disk(lab: _Lab) -> bool:
    def flood() -> None:
        Path(os.environ.get("TMPDIR", "/tmp"), "flood").write_bytes(bytes(2 * _MIB))

    was_written, outcome = lab.run(flood, Settings(disk=_MIB))
    return "out of disk space" in outcome.message and (outcome.verdict.fatal or not was_written)


def _output(lab: _Lab) -> bool:
    return lab.verdict(lambda: os.write(1, bytes(_MIB)), Settings(output=4096)) is Verdict.OUTPUT


def _io(lab: _Lab) -> bool:
    """Where temporary files are on no disk, all that can be tried is that the kernel takes the limit."""
    size, rate, path = _MIB // 4, _MIB, lab.shown / "read"
    with open(path, "wb", buffering=0) as file:
        file.write(os.urandom(size))
        os.fsync(file.fileno())
    on_disk = os.major(path.stat().st_dev) != 0

    def read() -> bool:
        return not on_disk or os.readv(os.open(path, os.O_DIRECT), [mmap.mmap(-1, size)]) == size

    was_read, outcome = lab.run(read, Settings(io=rate))
    return was_read and (not on_disk or outcome.usage.wall_seconds >= size / rate / 2)


_Checks = dict[str, tuple[str, Callable[[_Lab], bool]]]
PROTECTIONS: _Checks = {
    "commands": ("a jail starts, and runs this Python", _commands),
    "processes": ("the host's processes cannot be seen", _processes),
    "files": ("other files are hidden, and writes are thrown away", _files),
    "network": ("the host's loopback cannot be reached", _network),
    "privileges": ("no capability is held or can be gained", _privileges),
    "kernel": ("/proc and /sys are masked and read-only", _kernel),
    "seccomp": ("the system-call filter is in force", _seccomp),
    "teardown": ("a process that is left running is named and killed", _teardown),
}
_WITHOUT_NAMESPACES: _Checks = {
    "processes": ("the host's processes cannot be signalled", _signals),
    "files": ("private files cannot be read, and none can be changed", _refused_files),
    "kernel": ("the kernel's settings cannot be changed", _closed_kernel),
}
LIMITS: _Checks = {
    "memory": ("a memory hog is killed, and cannot hide in swap", _memory),
    "cpus": ("a busy loop is throttled", _cpus),
    "pids": ("a fork flood is refused", _pids),
    "timeout": ("a sleeper is killed", _timeout),
    "cpu_time": ("a busy loop is killed", _cpu_time),
    "disk": ("a large file is stopped", _disk),
    "output": ("a flood of output is cut off", _output),
    "io": ("the kernel takes a limit on disk traffic", _io),
}


def examine(cgroup: str | None, isolation: str | None) -> list[Finding]:
    lab = _Lab(cgroup, isolation)
    checks = PROTECTIONS | ({} if lab.isolation == "namespaces" else _WITHOUT_NAMESPACES) | LIMITS
    findings = []
    for name, (claim, check) in checks.items():
        try:
            error = "" if check(lab) else "the jail started, but this guard did not hold in it"
        except (JailError, OSError) as caught:
            error = str(caught)
        problem, _, fix = error.partition(" Fix: ")
        problem, _, cause = problem.partition(" Cause: ")
        findings.append(Finding(name, claim, not error, problem, cause, fix))
    return findings
