"""``--same-process``, outside the jail: the tests go in with the solution, and their events come out."""

from collections.abc import Sequence
from typing import Any

from pytest_jail.errors import JailError, Killed, TimedOut
from pytest_jail.grading.assignment import CONFIGURATION
from pytest_jail.grading.running.fresh_jails import ALLOWANCE
from pytest_jail.grading.running.runner import Groups, RunnerError, files_of, shorten
from pytest_jail.grading.running.solution_run import SolutionRun
from pytest_jail.grading.sheets import Finding
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.session import Session
from pytest_jail.remote.submission_files import Files, is_test_file
from pytest_jail.sandbox.runtime import open_jail
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome, Verdict

_SERVER = "pytest_jail.grading.running.same_process_server:prepare"


class SameProcess(SolutionRun):
    def run(self, groups: Groups | None) -> None:
        each: Sequence[Sequence[str] | None] = groups or (None,)
        for group in each:
            self._files = files_of(group) if group else [self.exam.assignment.target]
            self._run_inside(group)

    def _spoil(self, cause: str) -> None:
        """The jail is not believed as to which file failed: that decides whether the cause may be shown."""
        self.unusable[self._files[0]] = Finding(cause=printable(shorten(cause)))

    def _run_inside(self, wanted: Sequence[str] | None) -> None:
        tests, folder = self.exam.assignment.tests, self.exam.assignment.folder
        own = {
            name: content
            for name, content in self.files.items()
            if not is_test_file(name) and name not in CONFIGURATION
            if name.rpartition("/")[2] not in CONFIGURATION - {"__init__.py"}
        }
        # A test file that this group does not run may be a hidden one.
        given = {it: tests[it] for it in tests if wanted is None or it in self._files or not _holds_tests(it)}
        content = {f"{folder}/{name}": it for name, it in (own | given).items()} | {"pytest.ini": b""}
        while True:
            self._running = ""
            self._one_jail(content, folder, wanted)
            if wanted is None or self._running not in wanted:
                return
            # After a kill, the tests that remain get a fresh jail.
            if not (wanted := wanted[wanted.index(self._running) + 1 :]):
                return

    def _one_jail(self, content: Files, root: str, wanted: Sequence[str] | None) -> None:
        given = self.exam.assignment

        def connect() -> Connection:
            self.check_time()
            return Connection(open_jail(self.exam.spec), entry=_SERVER, allowance=ALLOWANCE)

        def judge() -> Outcome | None:
            if session.connection is not None:
                self.spent += session.connection.take_charge()
            outcome = session.judge()
            if outcome is not None and self._running:
                self.outcomes[self._running] = outcome
            return outcome

        def hear(event: str, *details: Any) -> None:
            if event == "unusable":
                self._spoil(str(details[1]))
            elif event != "started" or wanted is None or details[0] in wanted:
                self._hear(event, *details)
            if event == "finished":  # the limits apply to each test
                if (outcome := judge()) and outcome.verdict.fatal:
                    if outcome.verdict is Verdict.BROKEN:
                        session.failure = JailError(outcome.message)
                    self.findings[self._running] = _ended(outcome.message)
                try:
                    self.check_time()
                except TimedOut as error:
                    session.failure = session.failure or error
                if session.failure:
                    raise session.failure

        session = Session(given.modules, content, connect)
        try:
            details = given.target, wanted and [*wanted], given.left_out, self.exam.chances.seed
            if complaint := session.request("test", root, *details, hear):
                if wanted is None:
                    raise RunnerError(printable(str(complaint)))
                self._spoil(str(complaint))
            self._running = ""
        except JailError:
            raise
        except Exception as error:
            is_ours = isinstance(error, Killed | Misbehaved | CannotCross)
            cause = printable(shorten(str(error))) if is_ours else ""
            if self._running and self._running not in self.findings:
                judge()
                self.findings[self._running] = _ended(cause)
            else:
                self._spoil(cause or "the tests were cut short")
        finally:
            session.close()


def _ended(cause: str) -> Finding:
    return Finding("failed", cause=cause, rulings=(cause,) if cause else ())


def _holds_tests(path: str) -> bool:
    return is_test_file(path) and not path.endswith("conftest.py")
