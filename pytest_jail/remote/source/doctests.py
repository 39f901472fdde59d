"""doctest on an untrusted module. Its docstrings are its code, so their examples run in the jail.

A module could pass its own examples by deleting them. So where there is a reference solution, that one's
examples are the check: they run out here, like any test.
"""

import io
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from typing import Any, NamedTuple

from pytest_jail.remote import listening
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.modules import RemoteModule
from pytest_jail.remote.proxies.namespaces import Namespace
from pytest_jail.remote.proxies.objects import Mirror, is_remote

__tracebackhide__ = True
_MOST_DOCSTRINGS = 10_000
#: Under this name a doctest's globals hold the function that runs an example inside.
_RUN_INSIDE = "_jail_run_example"


class Docstring(NamedTuple):
    name: str
    text: str
    line: int | None


class _Jailed(str):
    """The source of an example that only the jail may run."""


class Doctests:
    def __init__(self, session: Peer) -> None:
        self._session = session
        self._searches: Counter[object] = Counter()
        _start()

    def find(self, finder: Any, target: Any, name: str | None, globs: Any, extraglobs: Any) -> list[Any]:
        session = self._session
        module, *listed = session.request("docstrings", target, name, finder._recurse, finder._exclude_empty)
        own = [_checked(*it) for it in listed[:_MOST_DOCSTRINGS]]
        origin = _origin(target)
        module = origin[0] if origin else str(module)
        make = partial(self._make, finder, module, globs, extraglobs or {})
        references = self._references(origin, own)
        tests = []
        for docstring in own:
            session.guard.show(docstring.text)
            test = make(docstring)
            if docstring.name in references and make(references[docstring.name]).examples == test.examples:
                del references[docstring.name]
            else:
                self._move_inside(test, module, extraglobs or {})
            tests.append(test)
        names = {it.name for it in own}
        for docstring in references.values():
            is_helper = docstring.name not in names and "._" in docstring.name
            if not is_helper and not _passes(make(docstring)):
                session.rulings.add(
                    f"the reference solution's examples for {docstring.name} were run, as the submission's "
                    "differ or are missing"
                )
                tests.append(make(docstring))
        return sorted(tests, key=lambda it: it.name)

    def _references(self, origin: object, own: list[Docstring]) -> dict[str, Docstring]:
        """What the reference had for this search."""
        conduct = self._session.conduct
        if conduct is None:
            return {}
        key = conduct.place(), origin
        self._searches[key] += 1
        counted = key, self._searches[key]
        if conduct.learning:
            conduct.docstrings[counted] = own
            parser = sys.modules["doctest"].DocTestParser()
            conduct.trusted.update(
                it.source for docstring in own for it in parser.get_examples(docstring.text)
            )
        return {it.name: it for it in conduct.docstrings.get(counted, ())}

    def _make(self, finder: Any, module: str, globs: Any, extra: dict[str, Any], docstring: Docstring) -> Any:
        file = self._session.source.path_of_module(module)
        test = finder._parser.get_doctest(docstring.text, {}, docstring.name, file, docstring.line)
        if globs is None and module.partition(".")[0] in self._session.names:
            globs = Namespace(self._session.module(module))
        test.globs = {} if globs is None else globs.copy()
        test.globs.update(extra)
        return test

    def _move_inside(self, test: Any, module: str, extra: dict[str, Any]) -> None:
        session = self._session
        scope: list[object] = []

        def run(source: str, filename: str) -> None:
            if not scope:
                scope.append(session.request("example_scope", module, tuple(extra.items())))
            session.request("example", scope[0], source, filename)

        test.globs = {_RUN_INSIDE: run}
        for example in test.examples:
            example.source = _Jailed(example.source)


def _checked(name: object, text: object, line: object) -> Docstring:
    return Docstring(str(name)[:200], str(text), line if type(line) is int else None)


def _origin(target: Any) -> tuple[str, ...] | None:
    """Where the test took it from, which the module has no say in."""
    if isinstance(target, RemoteModule):
        return (target.__name__,)
    origin: tuple[str, ...] | None
    origin = target._jail_class_origin if isinstance(target, Mirror) else target._jail_origin
    return origin


def _passes(test: Any) -> bool:
    with redirect_stdout(io.StringIO()):
        return not sys.modules["doctest"].DocTestRunner(verbose=False).run(test).failed


def _find(
    find: Callable[..., list[Any]],
    finder: Any,
    obj: Any,
    name: str | None = None,
    module: Any = None,
    globs: Any = None,
    extraglobs: Any = None,
) -> list[Any]:
    if not (isinstance(obj, RemoteModule) or is_remote(obj)):
        return find(finder, obj, name, module, globs, extraglobs)
    tests: list[Any] = obj._jail_session.doctests.find(finder, obj, name, globs, extraglobs)
    return tests


def _compile(source: Any, filename: str, *rest: Any, **more: Any) -> Any:
    if type(source) is _Jailed:
        return compile(f"{_RUN_INSIDE}({str(source)!r}, {filename!r})", filename, "exec")
    return compile(source, filename, *rest, **more)


def _adapt(doctest: Any) -> None:
    listening.wrap(doctest.DocTestFinder, "find", _find)
    doctest.compile = _compile


@cache
def _start() -> None:
    listening.when_imported("doctest", _adapt)
