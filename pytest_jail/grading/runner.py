"""One pytest session over the tests, in this process, told as a series of plain events.

A session for each submission means that nothing a test module keeps can pass from one to the next.
It costs little, because pytest and its plugins are imported once. The events are:

    ("collected", [(nodeid, points, hidden), ...])
    ("unusable", file, cause)                          it could not be imported; "" is a conftest.py
    ("started", nodeid)
    ("finished", nodeid, outcome, place, cause, output)
"""

import io
import linecache
import math
import os
import sys
import traceback
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from importlib.metadata import entry_points
from itertools import zip_longest
from typing import Any

import pytest

from pytest_jail.remote.errors import traceback_in_jail
from pytest_jail.values import suggest

#: Plugins that report, reorder, repeat, distribute or time tests. Grading does all that its own way.
_UNWANTED = (
    "pytest_jail xdist pytest_cov pytest_html pytest_metadata pytest_randomly random_order pytest_sugar "
    "pytest_rerunfailures pytest_timeout pytest_forked pytest_isolate _hypothesis_pytestplugin"
)
_UNUSED = (
    "cacheprovider unraisableexception threadexception faulthandler junitxml pastebin stepwise setuponly "
    "setupplan doctest terminalprogress"
)
_OPTIONS = (
    "--disable-plugin-autoload --override-ini=addopts= --continue-on-collection-errors --capture=sys "
    "--tb=native --color=no --no-header --no-summary --quiet"
)
_TEXT_LIMIT = 4000
#: Lists of node ids. Every fixture is torn down between one list and the next.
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


def _worth(item: pytest.Item) -> tuple[str, float, bool]:
    given: dict[str, Any] = {"points": 1, "hidden": False}
    marks = [*item.iter_markers("grade")]
    nearest = [mark for mark in getattr(getattr(item, "callspec", None), "marks", ()) if mark in marks]
    for mark in reversed([*nearest, *marks]):
        if mark.args:
            raise pytest.UsageError(f"{item.nodeid}: pytest.mark.grade takes keywords, such as points=3")
        for name in mark.kwargs.keys() - given.keys():
            raise pytest.UsageError(f"{item.nodeid}: pytest.mark.grade has no {name}; {suggest(name, given)}")
        given.update(mark.kwargs)
    points, hidden = given["points"], given["hidden"]
    if type(points) not in (int, float) or not math.isfinite(points) or points < 0:
        raise pytest.UsageError(f"{item.nodeid}: points={points!r} must be a number, zero or more")
    if type(hidden) is not bool:
        raise pytest.UsageError(f"{item.nodeid}: hidden={hidden!r} must be True or False")
    return item.nodeid, points, hidden


class _Narrator:
    def __init__(self, root: str, wanted: Groups | None, emit: Callable[..., object]) -> None:
        self._root = root
        self._wanted = wanted
        self._emit = emit
        self._causes: dict[str, str] = {}
        self._outcome = self._place = self._cause = self._output = ""
        self._groups: list[list[pytest.Item]] = []
        self.conftest_failed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            self.conftest_failed = True
            self._emit("unusable", "", _describe(error.__cause__ or error))
            raise

    def pytest_configure(self, config: pytest.Config) -> None:
        for marker in ("grade", "jail", "nojail"):
            config.addinivalue_line("markers", marker)

    def pytest_exception_interact(self, node: pytest.Collector, call: Any, report: object) -> None:
        if isinstance(report, pytest.CollectReport):
            error = call.excinfo.value
            wrapped = isinstance(error, pytest.Collector.CollectError) and error.__cause__
            self._causes[node.nodeid] = _describe(wrapped or error)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            cause = report.longrepr if isinstance(report.longrepr, str) else self._causes.get(report.nodeid)
            self._emit("unusable", report.nodeid.partition("::")[0], cause or "it could not be collected")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_id = {item.nodeid: item for item in items}
        wanted = self._wanted
        if wanted is None:
            # Hidden tests go last, so that what their fixtures send in is never repeated for a shown one.
            worths = sorted(map(_worth, by_id.values()), key=lambda it: it[2])
            self._emit("collected", worths)
            wanted = [[nodeid for nodeid, *_ in worths]]
        self._groups = [[by_id[nodeid] for nodeid in group if nodeid in by_id] for group in wanted]
        items[:] = [item for group in self._groups for item in group]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        for group in self._groups:
            for item, following in zip_longest(group, group[1:]):
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return True

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = self._place = self._cause = self._output = ""
        self._emit("started", nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.passed and not self._cause:
            error = call.excinfo.value if call.excinfo else None
            self._cause = _describe(error) if error else ""
            if isinstance(report.longrepr, str) and (not error or hasattr(report, "jail_problem")):
                self._cause = shorten(report.longrepr)
            for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
                if (path := frame.f_code.co_filename).startswith(self._root + "/"):
                    source = linecache.getline(path, line).strip()
                    self._place = f"{os.path.relpath(path, self._root)}, line {line}: {source}"
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._output = report.capstdout + report.capstderr
        if self._outcome in ("failed", "error"):
            return
        if report.failed:
            self._outcome = "failed" if report.when == "call" else "error"
        elif report.skipped:
            self._outcome = "skipped"
        elif report.when == "call" and not hasattr(report, "context"):  # which a subtest's report has
            self._outcome = "passed"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        output = "" if self._outcome == "passed" else shorten(self._output)
        self._emit("finished", nodeid, self._outcome or "missing", self._place, self._cause, output)


def run_tests(
    root: str,
    files: Collection[str],
    wanted: Groups | None,
    emit: Callable[..., object],
    plugins: Sequence[object] = (),
) -> None:
    """Run the tests ``wanted`` from ``files`` under ``root``, in that order. None is all, with an event."""
    narrator = _Narrator(root, wanted, emit)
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
            if str(getattr(sys.modules[name], "__file__", "")).startswith(root + "/"):
                del sys.modules[name]
    if status == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in said.getvalue()[-2000:]:
        raise KeyboardInterrupt
    expected = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if status not in expected and not narrator.conftest_failed:
        raise RunnerError(said.getvalue().strip()[-1500:].removeprefix("ERROR: "))
