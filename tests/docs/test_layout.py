"""The layout that docs/architecture.md promises. ``lint-imports`` checks the direction of imports."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest_jail

PACKAGE = Path(pytest_jail.__file__).parent
SOURCES = [it for it in PACKAGE.rglob("*") if it.suffix in (".py", ".c", ".h")]
MODULES = {
    ".".join(it.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): it
    for it in SOURCES
    if it.suffix == ".py"
}


def imports_of(path):
    """Including those in functions, and those that only annotations need."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (it.name for it in node.names)
        elif isinstance(node, ast.ImportFrom):
            whole = (f"{node.module}.{it.name}" for it in node.names)
            yield from (name if name in MODULES else node.module for name in whole)


def test_no_folder_has_more_than_16_source_files():
    assert {folder: n for folder, n in Counter(it.parent for it in SOURCES).items() if n > 16} == {}


def test_imports_form_no_circle():
    graph = {name: MODULES.keys() & imports_of(path) for name, path in MODULES.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(MODULES)


def test_only_one_folder_imports_the_private_modules_of_pytest_and_pluggy():
    private = ("_pytest", "pluggy._")
    users = {name for name, path in MODULES.items() if any(it.startswith(private) for it in imports_of(path))}
    assert {it for it in users if not it.startswith("pytest_jail.internals")} == set()
