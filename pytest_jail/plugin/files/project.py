"""Which host folders make up the project under test, and which only lie around it.

pytest's rootdir and ``sys.path`` can name a folder that holds other projects too, merely because pytest
was started there. Of such a folder a jail sees only what the tests import.
"""

import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import PurePath

import pytest

from pytest_jail.sandbox.host import within

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini", ".git", ".hg")
_TEST_FOLDER = re.compile(r"(.+[-_]|unit|py)?test(s|ing)?|tests?[-_].+|specs?", re.IGNORECASE)
_IMPORT = re.compile(
    rb"\bfrom[ \t]+(\w+)[\w.]*[ \t]+import\b|(?:^|[:;])[ \t]*(?:lazy[ \t]+)?import[ \t]+([\w., \t]+)"
    rb"""|\b(?:importorskip|import_module|patch|setattr)\(\s*["'](\w+)""",
    re.MULTILINE,
)
_MOST_FILES_READ = 20_000


def shown_paths(config: pytest.Config, tests: Collection[str]) -> tuple[set[str], set[str]]:
    """The folders that a jail may write to, and the files and folders that it may only read.

    ``tests`` holds the files that have tests, or folders of them.
    """
    root, started_in = str(config.rootpath), str(config.invocation_params.dir)
    tests = {it for path in tests for it in (_test_files(config, path) if is_too_wide(path) else [path])}
    folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in tests}
    was_chosen = config.inipath or config.option.rootdir or _is_project(root)
    if was_chosen and not is_too_wide(root):
        folders.add(root)
    else:
        folders = {_project_of(it, root) if within(it, root) else it for it in folders}
    projects = {it for it in folders if not is_too_wide(it)}

    readable, surrounding = set[str](), folders - projects
    for entry in (*sys.path, *packages_off_the_path()):
        if isinstance(entry, str) and os.path.exists(path := os.path.abspath(entry)):
            is_around = path == started_in or any(within(it, path) for it in projects)
            if is_too_wide(path) or (is_around and not _is_project(path)):
                surrounding.add(path)
            else:
                readable.add(path)
    surrounding = {path for path in surrounding if not any(within(path, it) for it in projects)}
    if surrounding:
        own = {*_conftests(tests), *(it for it in tests if os.path.isfile(it))}
        readable.update(own, _imported(surrounding, [*own, *filter(os.path.isdir, tests)]))
    return projects, readable


def _test_files(config: pytest.Config, folder: str) -> Iterator[str]:
    patterns = config.getini("python_files")
    return (it for it in _python_files([folder]) if any(map(PurePath(it).match, patterns)))


def _is_project(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in _PROJECT_FILES)


def is_too_wide(folder: str) -> bool:
    """Whether a directory holds much that is not the project's: the home, /tmp, or something above them."""
    real = os.path.realpath(folder)
    private = (os.path.expanduser("~"), "/tmp", "/var/tmp")
    # For a user with no home, "~" stays as it is.
    return any(within(os.path.realpath(path), real) for path in private if os.path.isabs(path))


def _project_of(folder: str, root: str) -> str:
    """The outermost folder up to ``root`` that has a project's files, or else a folder named like tests."""
    way = [folder]
    while way[-1] != root:
        way.append(os.path.dirname(way[-1]))
    way = [it for it in reversed(way) if not is_too_wide(it)] or [folder]
    pairs = itertools.pairwise(way)
    above_tests = (parent for parent, child in pairs if _TEST_FOLDER.fullmatch(os.path.basename(child)))
    return next(filter(_is_project, way), None) or next(above_tests, folder)


def _conftests(tests: Iterable[str]) -> Iterator[str]:
    folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in tests}
    while folders:
        yield from filter(os.path.isfile, (os.path.join(it, "conftest.py") for it in folders))
        folders = {os.path.dirname(it) for it in folders if it != "/"}


def _imported(folders: Collection[str], sources: list[str]) -> Iterator[str]:
    """The modules and packages in these folders that are loaded, or that ``sources`` or they import."""
    candidates = {name.partition(".")[0] for folder in folders for name in _list(folder)}
    names = candidates.intersection(sys.modules)
    search_path = [os.path.abspath(it) for it in sys.path if isinstance(it, str)]
    # Under worker scope, pytest has yet to put the tests' own folders on the path.
    search_path += [it for it in folders if it not in search_path]
    files = _python_files(sources)
    for _ in range(_MOST_FILES_READ):
        for name in names.intersection(candidates):
            candidates.remove(name)
            if spec := PathFinder.find_spec(name, search_path):
                places = spec.submodule_search_locations or [str(spec.origin)]
                found = [it for it in places if os.path.dirname(it) in folders]
                sources += found
                yield from found
        if not candidates or (file := next(files, None)) is None:
            return
        names = _imports_in(file)


def _list(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []


def _python_files(paths: list[str]) -> Iterator[str]:
    """The list may grow while this runs."""
    for path in paths:
        if path.endswith(".py"):
            yield path
        for directory, below, names in os.walk(path):
            below[:] = [it for it in below if it.isidentifier() and "pyvenv.cfg" not in names]
            yield from (os.path.join(directory, it) for it in names if it.endswith(".py"))


def _imports_in(path: str) -> set[str]:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return set()
    with open(path, "rb") as file:
        listed = (b"".join(groups).decode() for groups in _IMPORT.findall(file.read()))
    return {name for text in listed for name in re.findall(r"(?:^|,)\s*(\w+)", text)}


def packages_off_the_path() -> Iterator[str]:
    """Editable installs, which an import hook finds rather than ``sys.path``."""
    for name, module in list(sys.modules.items()):
        if "." not in name and type(module) is type(sys):
            members = vars(module)
            if name.startswith("__editable__") and isinstance(members.get("MAPPING"), dict):
                for path in members["MAPPING"].values():
                    yield from (path, f"{path}.py")
            elif isinstance(members.get("__path__"), list):
                yield from members["__path__"]
