"""Code that reads what tests changed, after them: wide fixtures' teardowns, and plugins' last hooks.

It runs outside, on values that no jailed test has touched. The changes cannot be replayed there, since
a hostile test could then steer that code: think of a list of files to delete.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import pytest

from pytest_jail.internals import fixtures, hooks
from pytest_jail.plugin.compat import known
from pytest_jail.plugin.losses.object_search import Search, Snapshot
from pytest_jail.plugin.plain.shapes import Either, conform

LAST_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_LOST = [(int, [str], Either(None, str))]
_IN_A_WORKER = "--jail-scope=worker"


class Reader:
    def __init__(self, search: Search, name: str, scope: str) -> None:
        self.search = search
        #: Such as "the teardown of the fixture db", and the setting under which it would see the changes.
        self.name, self.scope = name, scope
        #: What a jail calls to find out whether the changes would have failed the run.
        self.trials: Sequence[Callable[[], object]] = ()
        #: Its own setup hook ends on both sides of the fork, so a change during setup may not be lost.
        self.shares_setup = False
        self.fixture: pytest.FixtureDef[Any] | None = None
        self.has_failed = False

    def has_records(self) -> bool:
        """Each snapshot teaches the search more names, and jails start from what it has learned here."""
        return max(len(Snapshot(self.search)) for _ in range(3)) > len(self.search.holders)


class Readers:
    """Outside: the readers that there are at present, by number."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._numbers = itertools.count()
        self.current: dict[int, Reader] = {}

    def _add(self, reader: Reader) -> None:
        if reader.has_records():
            self.current[next(self._numbers)] = reader

    def add_plugins(self, session: pytest.Session, hooks: Sequence[str]) -> None:
        """Add each plugin and conftest file with one of these hooks, unless its records are looked after."""
        config, by_plugin = self._config, dict[str, list[Any]]()
        for method in (it for hook in hooks for it in getattr(config.hook, hook).get_hookimpls()):
            if (row := known.row_of(method.function)) is None or row.watched:
                by_plugin.setdefault(method.plugin_name, []).append(method)
        setups = config.hook.pytest_runtest_setup.get_hookimpls()
        finishing = config.hook.pytest_sessionfinish.get_hookimpls()
        for methods in by_plugin.values():
            roots = [("its records", it.function) for it in methods]
            search = Search(roots, known.package_of(methods[0].function), (config, session))
            reader = Reader(search, known.plugin_name(config, methods[0]), _IN_A_WORKER)
            reader.shares_setup = any(it.plugin is methods[0].plugin for it in setups)
            if not hasattr(config, "workerinput"):  # xdist ignores a worker's exit status
                gates = [it for it in methods if it in finishing]
                reader.trials = [functools.partial(_finish, session, gates)] if gates else []
            self._add(reader)

    def add_fixture(self, fixture: pytest.FixtureDef[Any], request: Any, finalizers: Sequence[Any]) -> None:
        # pytest's own fixtures call tearDownClass and teardown_module, which are the project's.
        if not finalizers or (known.row_of(fixture.func) and known.package_of(fixture.func) != "_pytest"):
            return
        roots = [(fixture.argname, fixtures.finalizer_code(it)) for it in finalizers]
        search = Search(roots, known.package_of(fixture.func), (self._config, request.session))
        scope = (
            'scope="module" (--jail-scope=module)' if request.scope in ("class", "module") else _IN_A_WORKER
        )
        reader = Reader(search, f"the teardown of the {request.scope} fixture {fixture.argname}", scope)
        reader.fixture, reader.trials = fixture, finalizers[::-1]
        self._add(reader)

    def remove_fixture(self, fixture: pytest.FixtureDef[Any]) -> None:
        self.current = {number: it for number, it in self.current.items() if it.fixture is not fixture}

    def take(self, data: object, item: pytest.Item) -> list[dict[str, object]]:
        """Take what a jail's ``Records`` found, and return it for the summary. Raises Garbled."""
        lost: list[dict[str, object]] = []
        for number, labels, failure in conform(data, _LOST):
            if reader := self.current.get(number):
                lost.append({"reader": reader.name, "records": labels[:5], "scope": reader.scope})
                if failure is not None and reader.fixture is None:
                    lost[-1]["failure"] = failure
                elif failure is not None and reader.fixture and not reader.has_failed:
                    reader.has_failed = True
                    reader.fixture.addfinalizer(functools.partial(_fail, reader, item.nodeid, failure))
        return lost


def _finish(session: pytest.Session, methods: Sequence[Any]) -> None:
    session.exitstatus = pytest.ExitCode.OK
    arguments = {"session": session, "exitstatus": session.exitstatus}
    hooks.call_alone(session.config, "pytest_sessionfinish", methods, arguments)
    if session.exitstatus:
        raise AssertionError(f"it sets the exit status to {int(session.exitstatus)}")


def _fail(reader: Reader, nodeid: str, failure: str) -> NoReturn:
    pytest.fail(
        f"{reader.name} checks what {nodeid} changed in its jail, and there {failure}\n"
        f"Fix: to let it see what every test did, use {reader.scope}.",
        pytrace=False,
    )
