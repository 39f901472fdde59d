"""On which side of a jail each plugin's hooks run.

Other plugins' teardown and report hooks run in the jail, beside the test's fixtures and exception.
Some also keep books from one test to the next, so they are *echoed* outside: called once more for
their side effects, with their output, warnings, errors and results ignored.
"""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import pluggy
import pytest

from pytest_jail.internals import capture, hooks
from pytest_jail.internals.hooks import Methods
from pytest_jail.plugin.compat import known

__tracebackhide__ = True

_IGNORED = (Exception, pytest.fail.Exception, pytest.skip.Exception)


class Roles(NamedTuple):
    """One hook's implementations, each list in pluggy's order."""

    inside: Methods
    builtin: Methods
    echoes: Methods
    outside_only: Methods
    #: All of them, with echoes in place of the other plugins' own.
    outside: Methods


class HookRoles:
    """Works out the roles once for each set of implementations."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._known: dict[tuple[pluggy.HookImpl, ...], Roles] = {}

    def of(self, methods: Methods) -> Roles:
        key = tuple(methods)
        if key not in self._known:
            builtin = [method for method in methods if known.package_of(method.function) == "_pytest"]
            only = [method for method in methods if _side(method) == "outside"]
            both = (method for method in methods if _side(method) != "inside")
            outside = [it if it in builtin or it in only else self._echo(it) for it in both]
            echoes = [method for method in outside if method not in methods]
            inside = [method for method in methods if method not in only]
            self._known[key] = Roles(inside, builtin, echoes, only, outside)
        return self._known[key]

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        module: Any = warnings
        saved = sys.stdout, sys.stderr, module._showwarnmsg_impl
        sys.stdout = sys.stderr = nowhere = io.StringIO()
        module._showwarnmsg_impl = id
        terminal = capture.swap_terminal_file(self._config, nowhere)
        logging = sys.modules["logging"].root.manager
        level, logging.disable = logging.disable, 2**30
        try:
            yield
        finally:
            logging.disable = level
            capture.swap_terminal_file(self._config, terminal)
            sys.stdout, sys.stderr, module._showwarnmsg_impl = saved

    def heard_in_part(self, methods: Methods) -> Methods:
        """For a setup hook that has run outside as far as the fixtures. This mutes that much of it."""
        runner = next((at for at, it in enumerate(methods) if it.plugin_name == "runner"), -1)
        return [
            self._muted_at_first(it) if at > runner and known.package_of(it.function) != "_pytest" else it
            for at, it in enumerate(methods)
        ]

    def _muted_at_first(self, method: pluggy.HookImpl) -> pluggy.HookImpl:
        function: Callable[..., Any] = method.function

        def plain(*arguments: object, **keywords: object) -> object:
            with self.muted():
                return function(*arguments, **keywords)

        def wrapper(*arguments: object, **keywords: object) -> Generator[None, object, object]:
            original = function(*arguments, **keywords)
            with self.muted():
                next(original)
            try:
                try:
                    result = yield
                except BaseException as error:
                    original.throw(error)
                else:
                    original.send(result)
            except StopIteration as end:
                return end.value
            raise RuntimeError(f"the hook wrapper {function} has a second yield")

        return hooks.with_function(method, wrapper if method.wrapper or method.hookwrapper else plain)

    def _echo(self, method: pluggy.HookImpl) -> pluggy.HookImpl:
        function: Callable[..., Any] = method.function

        def quietly(step: Callable[..., object], *arguments: object, **keywords: object) -> None:
            with self.muted(), contextlib.suppress(*_IGNORED):
                step(*arguments, **keywords)

        def wrapper(*arguments: object, **keywords: object) -> Generator[None, object, object]:
            original = function(*arguments, **keywords)
            quietly(next, original)
            try:
                result = yield
            except BaseException as error:
                traceback = error.__traceback__
                with contextlib.suppress(type(error)):
                    quietly(original.throw, error)
                error.__traceback__ = traceback
                raise
            quietly(original.send, result)
            return result

        if method.wrapper or method.hookwrapper:
            return hooks.with_function(method, wrapper)
        return hooks.with_function(method, lambda *args, **keywords: quietly(function, *args, **keywords))


def _side(method: pluggy.HookImpl) -> str | None:
    row = known.row_of(method.function)
    return row.side if row else None
