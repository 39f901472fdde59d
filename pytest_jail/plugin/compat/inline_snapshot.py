"""inline-snapshot works out edits to the tests' source, and at the end shows or applies them.

Each jail sends the edits for the snapshots that its test met. Outside they are checked and merged, and
take the place of the plugin's own records. An edit is code that a jail wrote, so where it would run outside a
jail it must be a literal.
"""

import ast
import dataclasses
import itertools
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_jail.plugin.compat.adapters import Adapter, CannotCarry
from pytest_jail.plugin.plain.shapes import Either, Raw, conform, harmless
from pytest_jail.sandbox.host import within

_KINDS = ("Replace", "Delete", "ListInsert", "DictInsert", "CallArg", "RequiredImport", "CategoryChange")
_FLAGS = frozenset(("create", "fix", "trim", "update"))
_POSITION = ("lineno", "col_offset", "end_lineno", "end_col_offset")
#: The class, the category, the file, the node's type and position, and the other fields.
_EDIT = (Raw, _FLAGS, Either(None, Raw), Either(None, (Raw, int, int, int, int)), dict)
#: The snapshot's key and file, whether tests add to it, and its edits.
_SITE = (Raw, Either(None, Raw), bool, [_EDIT])
_FIELDS = {
    "new_code": Either(Raw, [Either(Raw, (Raw, Raw))]),
    **dict.fromkeys(("position", "arg_pos"), Either(None, int)),
    **dict.fromkeys(("arg_name", "module", "name", "asname"), Either(None, str)),
    "exact": bool,
}
_HARMLESS_IMPORTS = (
    "inline_snapshot",
    "dirty_equals",
    "datetime",
    "decimal",
    "pathlib",
    "uuid",
    "collections",
)


def _module(name: str) -> Any:
    return sys.modules.get(f"inline_snapshot._core.{name}") or sys.modules[f"inline_snapshot.{name}"]


def _state() -> Any:
    return _module("_global_state").state()


class _Site(NamedTuple):
    """Stands in for the plugin's record of one ``snapshot()`` call."""

    filename: Path | None
    changes: list[Any]
    #: It is a dict or a collection, to which each test may add.
    grows: bool

    def _changes(self) -> list[Any]:
        return self.changes


class InlineSnapshot(Adapter):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._sites: dict[str, _Site] = {}
        self._is_whole = True
        self._trouble = ""

    def start(self) -> None:
        # Snapshots that were made at import, or by tests outside, count only if this jail's test meets them.
        self._earlier = {key: list(vars(it).values()) for key, it in _state().snapshots.items()}

    def take(self, item: Any, report: Any) -> list[Any] | None:
        if report.when != "teardown":
            return None
        sites = []
        for key, snapshot in _state().snapshots.items():
            earlier = self._earlier.get(key, [])
            if list(map(id, earlier)) != list(map(id, vars(snapshot).values())):
                file, operation = getattr(snapshot, "filename", None), getattr(snapshot, "operation", None)
                grows = type(operation).__name__ in ("DictOperation", "CollectionOperation")
                sites.append([str(key), file and str(file), grows, list(map(_describe, snapshot._changes()))])
        self.start()
        return sites

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        for key, file, grows, edits in conform(data, [_SITE]):
            earlier = self._sites.get(key)
            self._sites[key] = site = _Site(Path(self._checked(file)) if file else None, [], grows)
            try:
                changes = [self._rebuild(item, *edit) for edit in edits]
                site.changes.extend(_merged(earlier.changes, changes, grows) if earlier else changes)
            except CannotCarry:
                # With nothing to apply, the test's own failure says enough.
                if _state().flags & {"review", *(edit[1] for edit in edits)}:
                    raise

    def _checked(self, file: str) -> str:
        if not (file.endswith(".py") and os.path.isfile(file) and within(file, str(self.config.rootpath))):
            raise CannotCarry(f"the snapshot is in {harmless(file)}, which is not the project's")
        return file

    def _rebuild(self, item: Any, kind: str, flag: str, file: str | None, place: Any, fields: Any) -> Any:
        if kind not in _KINDS:
            raise CannotCarry("it is an external snapshot")
        change = object.__new__(getattr(_module("_change"), kind))
        for field in dataclasses.fields(change):
            shape = _FIELDS.get(field.name)
            setattr(change, field.name, shape and conform(fields.get(field.name), shape))
        change.flag = flag
        if kind != "CategoryChange":
            source = sys.modules["executing"].Source.for_filename(self._checked(str(file)))
            change.file = _module("_source_file").SourceFile(source)
            if kind == "RequiredImport":
                _check_import(change)
            else:
                change.node = _find(source.tree, place)
                _check_edit(change, _lies_in(item, str(file), change.node))
        return change

    def end_test(self, item: Any, is_whole: bool) -> None:
        self._is_whole &= is_whole

    def end_session(self, session: pytest.Session) -> None:
        snapshots = _state().snapshots
        keys = {str(key): key for key in snapshots}
        for name, site in self._sites.items():
            changes = site.changes
            outside = snapshots.get(keys.get(name))
            if getattr(outside, "operation", None) is not None:  # a test outside has met it too
                try:
                    changes = _merged(changes, list(outside._changes()), site.grows)
                except CannotCarry as error:
                    changes = []
                    if _state().flags & {"review", "create", "fix"}:
                        self._trouble = f"{site.filename}: {error}. Fix: run with --jail-off."
                        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            if not self._is_whole:  # a killed test may have needed what looks unused
                changes = [it for it in changes if it.flag != "trim"]
            snapshots[keys.get(name, name)] = site._replace(changes=changes)

    def before_summary(self, terminal: pytest.TerminalReporter) -> None:
        if self._trouble:
            terminal.write_line(f"inline-snapshot cannot update {self._trouble}", red=True)


def _describe(change: Any) -> list[object]:
    file, node = getattr(change, "file", None), getattr(change, "node", None)
    place = node and [type(node).__name__, *(getattr(node, name) for name in _POSITION)]
    fields = {name: value for name, value in vars(change).items() if name in _FIELDS}
    return [type(change).__name__, change.flag, file and str(file.filename), place, fields]


def _find(tree: ast.AST, place: tuple[object, ...] | None) -> ast.AST:
    for node in ast.walk(tree):
        if (type(node).__name__, *(getattr(node, name, None) for name in _POSITION)) == place:
            return node
    raise CannotCarry("its place in the source was not found")


def _ancestors(node: Any) -> list[Any]:
    """The ``executing`` library gives each node its parent."""
    return [node, *_ancestors(node.parent)] if hasattr(node, "parent") else [node]


def _lies_in(item: Any, file: str, node: ast.AST) -> bool:
    """Whether a node is in the body of the test's own function."""
    way = _ancestors(node)
    functions = ((it, below) for below, it in itertools.pairwise(way) if hasattr(it, "decorator_list"))
    name = getattr(item, "originalname", None)
    return file == str(item.path) and any(it.name == name and below in it.body for it, below in functions)


def _check_edit(change: Any, is_in_own_test: bool) -> None:
    calls = (ast.unparse(it.func) for it in _ancestors(change.node) if isinstance(it, ast.Call))
    if not is_in_own_test and not any(name.endswith("snapshot") for name in calls):
        raise CannotCarry("it would edit something other than a snapshot")
    if getattr(change, "arg_name", None) and not change.arg_name.isidentifier():
        raise CannotCarry("it would add an argument that has no valid name")
    code = getattr(change, "new_code", [])
    for part in [code] if isinstance(code, str) else code:
        for text in [part] if isinstance(part, str) else part:
            try:
                # Parse it with and without brackets, so that the text cannot close a bracket that is put
                # around it.
                expression = ast.parse(text.strip(), mode="eval") and ast.parse(f"({text})", mode="eval")
                if not is_in_own_test:
                    ast.literal_eval(expression)
            except SyntaxError, ValueError, TypeError, MemoryError, RecursionError:
                raise CannotCarry("a snapshot outside the test's own body can take only a literal") from None


def _check_import(change: Any) -> None:
    names = [*str(change.module).split("."), *filter(None, (change.name, change.asname))]
    is_safe = change.module in sys.modules or change.module in _HARMLESS_IMPORTS
    if change.asname or not is_safe or not all(name.isidentifier() for name in names):
        raise CannotCarry(f"it would add an import of {change.module}, which pytest has not loaded")


def _identity(change: Any) -> object:
    fields = {name: value for name, value in vars(change).items() if name in _FIELDS and name != "new_code"}
    return type(change), change.flag, id(getattr(change, "node", None)), str(fields)


def _merged(earlier: list[Any], later: list[Any], grows: bool) -> list[Any]:
    """Two tests' edits to one snapshot. Only what both would trim is trimmed."""
    theirs = {_identity(it): it for it in later}
    merged = []
    for change in earlier:
        other = theirs.pop(_identity(change), None)
        ours, new = getattr(change, "new_code", None), getattr(other, "new_code", None)
        if change.flag == "trim" and (other is None or ours != new):
            continue
        if other is not None and ours != new:
            if isinstance(ours, list) and grows:
                change.new_code = list(dict.fromkeys(ours + new))  # type: ignore[operator]
            elif grows and (union := _union(str(ours), str(new))):
                change.new_code = union
            else:
                raise CannotCarry("tests that share one snapshot would give it different values")
        merged.append(change)
    return merged + [it for it in theirs.values() if it.flag != "trim"]


def _union(first: str, second: str) -> str | None:
    """Two lists, or two dicts that agree, as one."""
    one, other = (ast.parse(f"({it})", mode="eval").body for it in (first, second))
    if isinstance(one, ast.List) and isinstance(other, ast.List):
        return f"[{', '.join(dict.fromkeys(map(ast.unparse, one.elts + other.elts)))}]"
    if isinstance(one, ast.Dict) and isinstance(other, ast.Dict):
        pairs = zip(one.keys + other.keys, one.values + other.values, strict=True)
        entries = dict.fromkeys((ast.unparse(key), ast.unparse(value)) for key, value in pairs if key)
        if len(dict(entries.keys())) == len(entries):
            return "{" + ", ".join(f"{key}: {value}" for key, value in entries) + "}"
    return None
