"""One pytest session over the tests, in this process, told as a series of plain events.

A session for each submission means that nothing a test module keeps can pass from one to the next.
It costs little, because pytest and its plugins are imported once. The events are:

    ("collected", [question, ...])
    ("unusable", file, cause, rulings)      it could not be imported; "" is a conftest.py
    ("started", nodeid)
    ("finished", nodeid, finding)
"""

import io
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from importlib.metadata import entry_points
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pytest

from pytest_jail.grading.running import marks
from pytest_jail.grading.sheets import Finding
from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.errors import traceback_in_jail

__builtins__ = UNPATCHED
#: Plugins that report, reorder, repeat, distribute or time tests. Grading does all that its own way.
_UNWANTED = (
    "pytest_jail xdist pytest_cov pytest_html pytest_metadata pytest_randomly random_order pytest_sugar "
    "pytest_rerunfailures pytest_timeout pytest_forked pytest_isolate _hypothesis_pytestplugin"
)
_UNUSED = (
    "cacheprovider unraisableexception threadexception faulthandler junitxml pastebin stepwise setuponly "
    "setupplan terminalprogress"
)
_OPTIONS = (
    "--disable-plugin-autoload --override-ini=addopts= --continue-on-collection-errors --capture=sys "
    "--tb=native --color=no --no-header --no-summary --quiet"
)
_TEXT_LIMIT = 4000
#: Lists of node ids. Every fixture is torn down after one list, and only then is the next one collected.
Groups = Sequence[Sequence[str]]


class RunnerError(Exception):
    """pytest itself failed or refused to run."""


@cache
def installed_plugins() -> tuple[object, ...]:
    points = {point.value: point for point in entry_points(group="pytest11")}.values()
    return tuple(it.load() for it in points if it.module.partition(".")[0] not in _UNWANTED.split())


def shorten(text: str) -> str:
    if len(text) <= _TEXT_LIMIT:
        return text
    half = _TEXT_LIMIT // 2
    return f"{text[:half]}\n[... {len(text) - _TEXT_LIMIT:,} characters left out ...]\n{text[-half:]}"


def _describe(error: BaseException) -> str:
    try:
        text = "".join(traceback.format_exception_only(error)).rstrip()
    except Exception:
        text = type(error).__name__
    return shorten(traceback_in_jail(error) or text)


def is_named(nodeid: str, name: str) -> bool:
    """Whether this is that test, or lies in that folder, file or class."""
    return nodeid == name or nodeid.startswith((f"{name}::", f"{name}[", f"{name}/"))


def files_of(group: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(it.partition("::")[0] for it in group)]


class _Narrator:
    def __init__(
        self, root: str, wanted: Groups | None, left_out: Collection[str], emit: Callable[..., object]
    ) -> None:
        self._root = root
        self._pending = None if wanted is None else [*wanted]
        self._left_out = left_out
        self._emit = emit
        self._causes: dict[str, str] = {}
        self._folders: dict[Path, object] = {}
        self._finding = Finding()
        self._items: list[pytest.Item] = []
        self.conftest_failed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        try:
            return (yield)
        except Exception as error:
            self.conftest_failed = True
            self._emit("unusable", "", _describe(error.__cause__ or error), ())
            raise

    def pytest_configure(self, config: pytest.Config) -> None:
        for marker in marks.MARKS:
            config.addinivalue_line("markers", marker)

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_directory(self, path: Path) -> Generator[None, object, object]:
        """A later group gets the same nodes. pytest 9.1 ties a conftest file's fixtures to the first."""
        return self._folders.setdefault(path, (yield))

    def pytest_exception_interact(self, node: pytest.Collector, call: Any, report: object) -> None:
        if isinstance(report, pytest.CollectReport):
            error = call.excinfo.value
            wrapped = isinstance(error, pytest.Collector.CollectError) and error.__cause__
            self._causes[node.nodeid] = _describe(wrapped or error)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            cause = report.longrepr if isinstance(report.longrepr, str) else self._causes.get(report.nodeid)
            file, rulings = report.nodeid.partition("::")[0], getattr(report, "jail_rulings", ())
            self._emit("unusable", file, cause or "it could not be collected", tuple(rulings))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        by_id = {item.nodeid: item for item in items}
        if self._pending is None:
            # Hidden tests go last, so that what their fixtures send in is never repeated for a shown one.
            questions = sorted(marks.questions(config, [*by_id.values()]), key=lambda it: it.hidden)
            self._emit("collected", [tuple(it) for it in questions])
            wanted: Sequence[str] = [
                it.nodeid for it in questions if not any(is_named(it.nodeid, name) for name in self._left_out)
            ]
        else:
            wanted = self._pending.pop(0)
        items[:] = self._items = [by_id[nodeid] for nodeid in wanted if nodeid in by_id]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        while True:
            for item, following in zip_longest(self._items, self._items[1:]):
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if not self._pending:
                return True
            os.chdir(self._root)
            try:
                session.perform_collect([os.path.join(self._root, it) for it in files_of(self._pending[0])])
            except pytest.UsageError:  # "found no collectors", after a conftest.py could not be imported
                if not session.testsfailed:
                    raise
                return True

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._finding = Finding()
        self._emit("started", nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: Any
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        found, has_problem = self._finding, hasattr(report, "jail_problem")
        if not report.passed and not found.cause:
            error = call.excinfo.value if call.excinfo else None
            cause, place = _describe(error) if error else "", ""
            if has_problem or (isinstance(report.longrepr, str) and not error):
                cause = shorten(report.longreprtext)
            elif type(item).__name__ == "DoctestItem":
                cause = shorten(str(report.longrepr).replace(self._root + "/", ""))
            for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
                if (path := frame.f_code.co_filename).startswith(self._root + "/") and line:
                    source = linecache.getline(path, line).strip()
                    place = f"{os.path.relpath(path, self._root)}, line {line}: {source}"
            found = found._replace(place=place, cause=cause)
        if (credit := marks.take_partial_credit(item)) is not None:
            found = found._replace(credit=credit)
        self._finding = found._replace(rulings=(*found.rulings, *getattr(report, "jail_rulings", ())))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = self._finding.outcome
        if outcome in ("failed", "error"):
            pass
        elif report.failed:
            outcome = "failed" if report.when == "call" else "error"
        elif report.skipped:
            outcome = "skipped"
        elif report.when == "call" and not hasattr(report, "context"):  # which a subtest's report has
            outcome = "passed"
        self._finding = self._finding._replace(outcome=outcome, output=report.capstdout + report.capstderr)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        found = self._finding
        output = "" if found.outcome == "passed" and found.credit is None else shorten(found.output)
        self._emit("finished", nodeid, tuple(found._replace(output=output)))


def run_tests(
    root: str,
    target: str,
    wanted: Groups | None,
    emit: Callable[..., object],
    plugins: Sequence[object] = (),
    left_out: Collection[str] = (),
) -> None:
    """Run the tests ``wanted`` under ``root``, in that order.

    None is all those of the file ``target``, or of the folder, apart from ``left_out``. It adds an event.
    """
    narrator = _Narrator(root, wanted, left_out, emit)
    files = [target] if wanted is None else files_of(wanted[0])
    arguments = [f"--rootdir={root}", f"--confcutdir={root}", *_OPTIONS.split()]
    arguments += [f"-pno:{name}" for name in _UNUSED.split()] + [os.path.join(root, it) for it in files]
    modules, path, here, said = set(sys.modules), [*sys.path], os.getcwd(), io.StringIO()
    os.chdir(root)
    try:
        with redirect_stdout(said), redirect_stderr(said):
            status = pytest.main(arguments, [*installed_plugins(), *plugins, narrator])
    finally:
        os.chdir(here)
        sys.path[:] = path
        for name in sys.modules.keys() - modules:
            if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(root + "/"):
                del sys.modules[name]
    if status == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in said.getvalue()[-2000:]:
        raise KeyboardInterrupt
    expected = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if status not in expected and not narrator.conftest_failed:
        raise RunnerError(said.getvalue().strip()[-3000:].rpartition("\nERROR: ")[2].removeprefix("ERROR: "))
