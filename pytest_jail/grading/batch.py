"""Grading a class on xdist's workers. This is the controller, which alone reads submissions and writes."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import pytest

from pytest_jail.errors import JailError, SettingError
from pytest_jail.grading.assignment import Assignment, fingerprint
from pytest_jail.grading.downloads import Handin
from pytest_jail.grading.formats.store import Record, Store
from pytest_jail.grading.sheets import Sheet
from pytest_jail.remote.submission_files import Files, Unreadable
from pytest_jail.text import printable

_OPTIONS = (
    "--disable-plugin-autoload -pxdist.plugin -ppytest_jail.grading.worker -pno:cacheprovider --noconftest "
    "-pno:unraisableexception -c/dev/null --rootdir=/ --assert=plain --capture=no --tb=line "
    "--no-summary --quiet --dist=load --maxschedchunk=1"
)


class Batch:
    def __init__(self, assignment: Assignment, submissions: Mapping[str, Handin], store: Store) -> None:
        self._assignment = assignment
        self._digest = assignment.digest(store.folder)
        self._names = [*submissions]
        self._handins = submissions
        self._paths = {name: it.path for name, it in submissions.items()}
        self._store = store
        self._fingerprints: dict[str, str] = {}
        self._unread: dict[str, str] = {}
        self._pending: list[int] = []
        self._fatal: Exception | None = None
        self._progress: Callable[[], object] = lambda: None
        #: This run's results, and once it has ended, all those in the output folder.
        self.sheets: dict[str, Sheet] = {}
        self.whole_class: dict[str, Sheet] = {}
        #: For the teacher, each said once.
        self.remarks: dict[str, None] = {}

    def _read(self, name: str) -> Files | str:
        """The submission's files, or why there are none."""
        files: Files | str
        try:
            files = self._handins[name].read()
        except Unreadable as error:
            files = str(error)
        except OSError as error:
            # A file that we cannot read is not the author's fault, so it must not be recorded as a zero.
            files = self._unread[name] = f"cannot read {error.filename}: {error.strerror}"
        prefix, content = (files, {}) if isinstance(files, str) else ("", files)
        self._fingerprints[name] = fingerprint(self._digest + prefix, content)
        return printable(files) if isinstance(files, str) else files

    def resume(self) -> None:
        """Take over the results of an earlier run, wherever nothing has changed since."""
        for name in self._names:
            self._read(name)
            if sheet := self._store.current(name, self._fingerprints[name]):
                self.sheets[name] = sheet
                if sheet.path != self._paths[name] or self._store.records[name].failed:
                    self._save(name)

    def run(self, workers: Sequence[str], progress: Callable[[], object]) -> None:
        """Grade what remains on these xdist gateways, and write all the results."""
        self._pending = [index for index, name in enumerate(self._names) if name not in self.sheets]
        self._progress = progress
        said = io.StringIO()
        if self._pending:
            arguments = [*_OPTIONS.split(), f"--max-worker-restart={len(self._pending)}"]
            arguments += [f"--tx={it}" for it in workers]
            with _apart_from_the_caller(), redirect_stdout(said), redirect_stderr(said):
                status = pytest.main(arguments, [self])
            if self._fatal is not None:
                raise self._fatal
            if status == pytest.ExitCode.INTERRUPTED:
                raise KeyboardInterrupt
        last_words = printable(said.getvalue().strip().rpartition("\n")[2].removeprefix("INTERNALERROR> "))
        if self._pending and not any(self._names[index] in self.sheets for index in self._pending):
            raise JailError(f"no worker could start: {last_words}")  # and earlier results stay as they are
        for name in self._names:
            if name not in self.sheets:
                self._conclude(name, Sheet(trouble=f"no worker graded it: {last_words}"))
        self.whole_class = self._store.summarise(self._digest)

    def out_of_date(self) -> list[str]:
        """The results in the output folder that were not reached with these tests and settings."""
        return sorted(name for name, it in self._store.records.items() if it.assignment != self._digest)

    def pytest_configure_node(self, node: Any) -> None:
        channel = node.gateway.newchannel()

        def deliver(index: int) -> None:
            files = self._read(self._names[index])
            if not isinstance(files, str):  # execnet carries only names that UTF-8 can spell
                files = {name.encode(errors="replace").decode(): content for name, content in files.items()}
            channel.send(files)

        channel.setcallback(deliver)
        node.workerinput["jail-grade"] = {
            "assignment": tuple(self._assignment),
            "channel": channel,
            "indexes": self._pending,
            "local": bool(node.gateway.spec.popen),
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = self._names[int(report.nodeid)]
        if name in self.sheets or not (report.failed or report.when == "call"):
            return
        result: Any = dict(report.user_properties).get("graded")
        if result is None:
            sheet = Sheet(trouble=printable(str(report.longrepr).strip().rpartition("\n")[2]))
        elif "sheet" in result:
            sheet = Sheet.from_json(result["sheet"])
            self.remarks.update(dict.fromkeys(result["remarks"]))
        else:
            refusal = SettingError(result["refused"]) if "refused" in result else JailError(result["broken"])
            self._fatal = self._fatal or refusal
            pytest.exit("the reference solution did not pass")
        try:
            self._conclude(name, sheet)
        except OSError as error:
            self._fatal = error
            pytest.exit("the results cannot be written")

    def _conclude(self, name: str, sheet: Sheet) -> None:
        model = next((it for it in self.sheets.values() if not it.trouble), sheet)
        if name in self._unread:
            sheet = Sheet(trouble=printable(self._unread[name]))
        elif not sheet.trouble and [it.question for it in sheet.answers] != [
            it.question for it in model.answers
        ]:
            sheet = Sheet(trouble="the tests' ids differ from run to run; give their parameters fixed ids")
        self.sheets[name] = sheet._replace(remarks=(*self._handins[name].guesses, *sheet.remarks))
        self._save(name)
        self._progress()

    def _save(self, name: str) -> None:
        sheet = self.sheets[name]._replace(path=self._paths[name])
        self._store.save(name, Record(sheet, self._fingerprints.get(name, ""), self._digest))


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """A worker imports from its working directory, where a submission called random.py may lie."""
    here, environment = os.getcwd(), dict(os.environ)
    os.chdir("/")
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    # Parameters that come from a set must have the same order, and so the same ids, in every worker.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    try:
        yield
    finally:
        os.chdir(here)
        os.environ.clear()
        os.environ.update(environment)
