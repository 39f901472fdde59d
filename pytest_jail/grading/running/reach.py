"""Which tests depend on the solution. One that does not would give its points to any submission.

Most tests use it while they run. Others check a value that a file computed as it was imported. For those,
the names that such a statement binds are followed through the tests' source, whichever file they are in.
"""

import ast
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from pytest_jail.grading.running.witness import Shared, Witness
from pytest_jail.remote.proxies.objects import Proxy
from pytest_jail.remote.submission_files import Files

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SETS_UP = ("setUp", "asyncSetUp", "setup")
#: These ask about a function without a word to its jail.
_ASKS_ITS_KIND = frozenset({"callable", "isfunction", "isinstance", "assertIsInstance", "assertIsNotNone"})


class _Statement(NamedTuple):
    """One at the top of a file or of a class."""

    node: ast.AST
    file: str
    lines: range
    binds: set[str]
    mentions: set[str]


class Reach:
    def __init__(self, root: str, tests: Files, witness: Witness) -> None:
        self._witness = witness
        self._statements = [
            statement
            for name, content in tests.items()
            if name.endswith(".py")
            for statement in _statements(f"{root}/{name}", content)
        ]
        #: The names of values that came from the solution, and of its functions and objects.
        self._values: set[str] = set()
        self._proxies: set[str] = set()
        pending = self._statements
        while dependent := [it for it in pending if self._depends(it)]:
            pending = [it for it in pending if not self._depends(it)]
            for statement in dependent:
                self._bind(statement)

    def _depends(self, statement: _Statement) -> bool:
        _, used = self._witness.lines.get(statement.file, ({}, set()))
        asks = statement.mentions & _ASKS_ITS_KIND and statement.mentions & self._proxies
        return bool(asks or not used.isdisjoint(statement.lines) or statement.mentions & self._values)

    def _bind(self, statement: _Statement) -> None:
        namespace, _ = self._witness.lines.get(statement.file, ({}, set()))
        names = statement.binds
        if "*" in names:
            others = (it.binds for it in self._statements if it.file == statement.file)
            names = {it for it in namespace if not it.startswith("_")}.difference(*others)
        for name in names:
            value: Any = namespace.get(name)
            if issubclass(type(value), Proxy) and value._jail_base is object:
                self._proxies.add(name)
            elif not issubclass(type(value), ModuleType):
                self._values.add(name)

    def _own(self, nodeid: str) -> list[_Statement]:
        code = self._witness.tests[nodeid].code
        place = (code.co_filename, code.co_firstlineno) if code else ("", 0)
        return [it for it in self._statements if it.file == place[0] and place[1] in it.lines]

    def is_reached_by(self, nodeid: str) -> bool:
        test, users = self._witness.tests[nodeid], self._witness.users
        return (
            nodeid in users
            or any(test.may_use(nodeid, it) for it in users if isinstance(it, Shared))
            or not self._values.isdisjoint({test.class_name, *test.fixtures})
            or ("[" in nodeid and "pytest_generate_tests" in self._values)
            or any(map(self._depends, self._own(nodeid)))
        )

    def checks_imports(self, nodeid: str) -> bool:
        """Whether it asserts that a module is not in ``sys.modules``, which here is not the solution's."""
        for node in (node for statement in self._own(nodeid) for node in ast.walk(statement.node)):
            if isinstance(node, ast.Assert) and " not in sys.modules" in ast.unparse(node.test):
                return True
            is_not_in = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".assertNotIn")
            if is_not_in and "sys.modules" in map(ast.unparse, node.args[1:2]):  # type: ignore[attr-defined]
                return True
        return False


def _statements(path: str, content: bytes) -> Iterator[_Statement]:
    try:
        tree = ast.parse(content)
    except SyntaxError, ValueError:  # a data file, since pytest has imported the tests
        return
    for node in tree.body:
        if not isinstance(node, ast.ClassDef):
            yield _statement(path, node)
            continue
        for part in (*node.decorator_list, *node.bases):
            yield _statement(path, part)._replace(binds={node.name})
        for member in node.body:
            statement = _statement(path, member)
            if not isinstance(member, _DEFINITIONS) or member.name.startswith(("__", *_SETS_UP)):
                statement = statement._replace(binds={node.name})
            yield statement


def _statement(path: str, node: ast.stmt | ast.expr) -> _Statement:
    binds: set[str] = set()
    mentions: set[str] = set()
    is_definition = isinstance(node, _DEFINITIONS)
    for it in ast.walk(node):
        if isinstance(it, ast.Name):
            (mentions if isinstance(it.ctx, ast.Load) else set() if is_definition else binds).add(it.id)
        elif isinstance(it, ast.arg):
            mentions.add(it.arg)
        elif isinstance(it, ast.alias):
            mentions.add(it.name)
            binds.update(() if is_definition else [it.asname or it.name])
        elif isinstance(it, ast.Global):
            binds.update(it.names)
        elif isinstance(it, (*_DEFINITIONS, ast.ClassDef)) and (it is node or not is_definition):
            binds.add(it.name)
        elif isinstance(it, ast.Attribute | ast.Subscript):
            mentions.update([it.attr] if isinstance(it, ast.Attribute) else ())
            if isinstance(it.value, ast.Name) and not is_definition:  # as in RESULTS.append(...)
                binds.add(it.value.id)
    first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
    return _Statement(node, path, range(first, (node.end_lineno or first) + 1), binds, mentions)
