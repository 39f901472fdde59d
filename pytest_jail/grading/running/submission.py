"""The ``submission`` fixture's value."""

import subprocess
from subprocess import PIPE
from typing import Any

from pytest_jail.library.job import Arguments
from pytest_jail.library.results import CommandTimedOut, Completed
from pytest_jail.remote.programs.outside import Programs
from pytest_jail.remote.programs.popen import JailedPopen
from pytest_jail.verdicts import Limits, Outcome, Usage, Verdict

__tracebackhide__ = True
_KEYWORDS = frozenset(
    "stdin stdout stderr shell cwd env text encoding errors universal_newlines umask bufsize".split()  # noqa: SIM905
)


class Submission:
    """The running test's jail, with the submission's folder as its working directory.

    A limit that a command reaches fails the test, as it does for a module.
    """

    def __init__(self, programs: Programs) -> None:
        self._programs = programs

    @property
    def limits(self) -> Limits:
        return self._programs.session.connected().jail.limits

    def spawn(self, args: Arguments, **keywords: Any) -> subprocess.Popen[Any]:
        """Start a command, as ``Jail.spawn`` does."""
        if unknown := keywords.keys() - _KEYWORDS:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        outputs = {it: PIPE for it in ("stdout", "stderr") if keywords.get(it) is None}
        process = JailedPopen.__new__(JailedPopen)
        self._programs.start(process, {"args": args, **keywords, **outputs})
        return process

    def run(
        self,
        args: Arguments,
        *,
        input: Any = None,
        capture_output: bool = True,
        timeout: float | None = None,
        check: bool = False,
        **keywords: Any,
    ) -> Completed:
        """Run a command to its end, as ``Jail.run`` does."""
        if input is not None and keywords.setdefault("stdin", PIPE) != PIPE:
            raise ValueError("stdin and input arguments may not both be used.")
        connection = self._programs.session.connected()
        before = connection.usage()
        with self.spawn(args, **keywords) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            except subprocess.TimeoutExpired as error:
                process.kill()
                raise CommandTimedOut(args, timeout or 0, error.output, error.stderr) from None
        now = connection.usage()
        usage = Usage(
            now.peak_memory_bytes,
            now.cpu_seconds - before.cpu_seconds,
            now.wall_seconds - before.wall_seconds,
        )
        done = Completed(args, process.returncode, stdout, stderr, Outcome(Verdict.OK, usage=usage), False)
        if check:
            done.check_returncode()
        return done
