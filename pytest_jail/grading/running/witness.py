"""Noting which parts of the tests use a solution, and which hand it values that stay for later tests."""

import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import pytest

from pytest_jail.grading.running.fresh_jails import FreshJails
from pytest_jail.remote.callers import UNPATCHED, names_used

__builtins__ = UNPATCHED


class Shared(NamedTuple):
    """Something that runs once for several tests: a wide fixture, or else a file as it is imported."""

    #: The file, or the start of the id of each test that can use the fixture.
    place: str
    fixture: str = ""


class Test(NamedTuple):
    code: CodeType | None
    class_name: str
    fixtures: frozenset[str]

    def may_use(self, nodeid: str, shared: Shared) -> bool:
        chooses_freely = self.code is not None and "getfixturevalue" in names_used(self.code)
        is_visible = shared.place in ("", ".") or nodeid.startswith(shared.place)
        return is_visible and (chooses_freely or shared.fixture in self.fixtures)


class Witness:
    """A pytest plugin, and the observer of the jails' session."""

    def __init__(self, root: str, *, notes_uses: bool) -> None:
        self._root = root + "/"
        self._notes_uses = notes_uses
        self.jails: FreshJails | None = None
        self.tests: dict[str, Test] = {}
        #: The tests, collectors and wide fixtures during which the solution was used.
        self.users: set[str | Shared] = set()
        #: For each file, its globals and the lines that were running then.
        self.lines: dict[str, tuple[dict[str, Any], set[int]]] = {}
        #: What has handed the solution a value for good, in order, and how many had when each step ended.
        self.tellers: list[Shared] = []
        self.told_by: dict[str, int] = {}
        self._collector = ""

    def _frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if frame.f_code.co_filename.startswith(self._root):
                yield frame
            frame = frame.f_back

    def _fixtures(self) -> list[Shared]:
        return [Shared(it.baseid, it.argname) for it in self.jails.fixtures] if self.jails else []

    def used(self) -> None:
        if self._notes_uses and self.jails is not None:
            self.users.update(
                self._fixtures() or [self.jails.item.nodeid if self.jails.item else self._collector]
            )
            for frame in self._frames():
                self.lines.setdefault(frame.f_code.co_filename, (frame.f_globals, set()))[1].add(
                    frame.f_lineno
                )

    def told(self) -> None:
        if self.jails is None or (self.jails.item and not self.jails.fixtures):
            return
        tellers = self._fixtures()
        if not tellers:
            frames = [*self._frames()]
            imports = [it for it in frames if it.f_code.co_name == "<module>"] or frames[-1:]
            tellers = [Shared(imports[0].f_code.co_filename[len(self._root) :] if imports else "")]
        self.tellers += [it for it in tellers if it not in self.tellers]

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._collector = collector.nodeid

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.told_by[report.nodeid] = len(self.tellers)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._notes_uses:
            function = getattr(item, "function", None)
            while hasattr(function, "__wrapped__"):
                function = function.__wrapped__  # type: ignore[union-attr]
            cls, fixtures = getattr(item, "cls", None), frozenset(getattr(item, "fixturenames", ()))
            self.tests[item.nodeid] = Test(
                getattr(function, "__code__", None), cls.__name__ if cls else "", fixtures
            )

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.told_by[nodeid] = len(self.tellers)

    def serves(self, shared: Shared, nodeid: str, test_files: set[str]) -> bool:
        """Whether this ran for that test, among others."""
        if shared.fixture:
            return self.tests[nodeid].may_use(nodeid, shared)
        if shared.place in test_files:
            return nodeid.partition("::")[0] == shared.place
        folder, name = os.path.split(shared.place)
        return name != "conftest.py" or nodeid.startswith(f"{folder}/" if folder else "")
