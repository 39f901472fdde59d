"""A command that runs in a jail while its caller goes on."""

import io
import signal
import threading
from contextlib import ExitStack, suppress
from subprocess import PIPE, TimeoutExpired
from typing import IO, Any

from pytest_jail.deadline import Deadline
from pytest_jail.library.job import Arguments, Job
from pytest_jail.library.streams import Capture, Codec, Redirection, Streams
from pytest_jail.verdicts import Usage, Verdict

_Files = tuple[IO[Any] | None, IO[Any] | None, IO[Any] | None]


def open_files(
    streams: Streams,
    redirections: tuple[Redirection, ...],
    codec: Codec | None,
    bufsize: int,
    undo: ExitStack,
) -> _Files:
    """Connect ``streams`` as ``spawn`` was asked to, and return the caller's stdin, stdout and stderr."""
    buffering = 0 if bufsize == 0 and not codec else -1
    stdin: IO[Any] | None = None
    if redirections[0] == PIPE:
        stdin = undo.enter_context(open(streams.input_pipe(), "wb", buffering))  # noqa: SIM115
        stdin = codec.writer(stdin) if codec else stdin
    else:
        streams.feed(redirections[0])

    def output(number: int) -> IO[Any] | None:
        file: IO[bytes]
        if redirections[number] is None:
            capture = Capture()
            streams.capture(number, capture.feed)
            file = io.BufferedReader(capture)
        elif redirections[number] == PIPE:
            file = undo.enter_context(open(streams.output_pipe(number), "rb", buffering))  # noqa: SIM115
        else:
            streams.redirect(number, redirections[number])
            return None
        return codec.reader(file) if codec else file

    return stdin, output(1), output(2)


class Command:
    """What ``Jail.spawn`` returns. It has the methods and attributes of ``subprocess.Popen``."""

    def __init__(self, args: Arguments, job: Job, files: _Files, jail: object) -> None:
        self.args = args
        #: In the jail's own numbering.
        self.pid = job.process.pid
        self.stdin, self.stdout, self.stderr = files
        self._job = job
        # Keep the Jail alive: it closes itself when nothing refers to it.
        self._jail = jail
        self._talkers: list[threading.Thread] | None = None
        self._heard: dict[int, Any] = {}
        self._failure: Exception | None = None

    def __repr__(self) -> str:
        return f"<Command {self.args!r}: returncode {self.returncode}>"

    def __enter__(self) -> Command:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        talking = any(talker.is_alive() for talker in self._talkers or ())
        if kind or talking:
            self.kill()  # waiting could hide a failure for ever, and a file being read cannot be closed
        for file in (self.stdin, self.stdout, self.stderr):
            if file and not talking:
                with suppress(BrokenPipeError):
                    file.close()
        if not self._job.live.jail.paused:  # on cgroup v1 a frozen process cannot even die
            self._job.judged.wait()

    @property
    def returncode(self) -> int | None:
        """None while it runs. A negative number is a signal's."""
        if not self._job.judged.is_set():
            return None
        returncode = self._job.process.returncode
        return -signal.SIGKILL if returncode is None else returncode

    @property
    def verdict(self) -> Verdict | None:
        return self._job.outcome.verdict if self._job.judged.is_set() else None

    @property
    def message(self) -> str:
        return self._job.outcome.message if self._job.judged.is_set() else ""

    @property
    def usage(self) -> Usage | None:
        """What the whole jail used while the command ran."""
        return self._job.outcome.usage if self._job.judged.is_set() else None

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Raises TimeoutExpired, and leaves the command running, if ``timeout`` passes first."""
        self._job.judged.wait(timeout)
        if (returncode := self.returncode) is None:
            raise TimeoutExpired(self.args, timeout or 0)
        self._job.check()
        return returncode

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[Any, Any]:
        """Send ``input``, read both outputs to their ends and wait. It can be repeated after a timeout."""
        if input is not None and (self._talkers is not None or not self.stdin):
            raise ValueError("input needs stdin=subprocess.PIPE, and can be sent only by the first call")
        deadline = Deadline(timeout)
        if self._talkers is None:
            self._talkers = [
                threading.Thread(target=self._talk, args=(number, file, input), daemon=True)
                for number, file in enumerate((self.stdin, self.stdout, self.stderr))
                if file and not file.closed
            ]
            for talker in self._talkers:
                talker.start()
        for wait in (*(talker.join for talker in self._talkers), self._job.judged.wait):
            wait(deadline.left())
            if self._failure:
                raise self._failure
        if any(talker.is_alive() for talker in self._talkers) or self.returncode is None:
            raise TimeoutExpired(self.args, timeout or 0)
        self._job.check()
        return self._heard.get(1), self._heard.get(2)

    def _talk(self, number: int, file: IO[Any], input: Any) -> None:
        try:
            with suppress(BrokenPipeError), file:
                if number:
                    self._heard[number] = file.read()
                elif input is not None:
                    file.write(input)
        except Exception as error:
            self._failure = error

    def send_signal(self, sig: int) -> None:
        self._job.send_signal(sig)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill it, with the children that are still in its process group."""
        self._job.kill()
