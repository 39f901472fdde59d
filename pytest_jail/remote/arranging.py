"""Finding the files that the tests need among those that were handed in."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from pytest_jail.remote import notebooks
from pytest_jail.remote.submission_files import (
    Files,
    Unreadable,
    has_module,
    is_archive,
    is_test_file,
    unpack_inner,
)

_SOURCES = "py c h cc cpp cxx hpp java js mjs ts rs go sh rb pl hs ml scm rkt r jl lua s asm sql kt cs php"
#: What browsers, file managers and editors add to a name.
_STEM = r"(?:copy of )?{}(?:[ _-]*(?:\(\d+\)|copy(?: \d+)?)|[ -]\d{{1,2}}){{0,4}}"
_MOST_NESTED = 3


class Arranged(NamedTuple):
    files: Files
    #: For the teacher, a sentence each.
    guesses: tuple[str, ...] = ()


def is_source(name: str) -> bool:
    leaf = os.path.basename(name)
    return leaf == "Makefile" or ("." in leaf and leaf.rpartition(".")[2].lower() in _SOURCES.split())


def with_notebooks_as_modules(files: Files, wanted: Collection[str] | None = None) -> Files:
    """``wanted`` has the modules' files. None is every notebook at the top."""
    result = dict(files)
    for name in (it for it in files if it.endswith(".ipynb") and "/" not in it):
        module = f"{name.removesuffix('.ipynb')}.py"
        if module not in files and (module[:-3].isidentifier() if wanted is None else module in wanted):
            result[module] = notebooks.to_module(name, result.pop(name))
    return result


def arrange(handed_in: Files, wanted: Collection[str], *, may_guess: bool = True) -> Arranged:
    """Make the folder that holds the ``wanted`` files the top, and give them their names.

    A module is wanted as ``NAME.py``, and may be a package or a notebook. Raises Unreadable.
    """
    files, guesses = handed_in, list[str]()
    for _ in range(_MOST_NESTED):
        found = set().union(*_holders(files, wanted, may_guess).values())
        if len(found) == len(wanted) or not (archives := [it for it in files if is_archive(it)]):
            break
        files = unpack_inner(files)
        guesses += [f"{it} was unpacked." for it in archives]
    holders = _holders(files, wanted, may_guess) or (_by_kind(files, wanted) if may_guess else {})
    top = _top(holders) if holders else ""
    arranged = {path[len(top) :]: content for path, content in files.items() if path.startswith(top)}
    for name, candidates in holders.get(top, {}).items():
        chosen = _choose(name, candidates, files)
        if chosen in files:  # and is no package
            target = _as_notebook(name) if ".ipynb" in chosen.lower() else name
            arranged[target] = arranged.pop(chosen[len(top) :])
            guesses += [f"{chosen} was taken as {name}."] * (chosen != target)
        if others := [it for it in candidates if files.get(it) != files.get(chosen)]:
            guesses.append(f"{chosen} was graded, and {', '.join(others)} was not.")
    return Arranged(with_notebooks_as_modules(arranged, wanted), tuple(guesses))


def _as_notebook(name: str) -> str:
    return f"{name[:-3]}.ipynb" if name.endswith(".py") else name


#: For each folder, with its final slash, the paths that could be each of the wanted files.
_Holders = dict[str, dict[str, list[str]]]


def _holders(files: Files, wanted: Collection[str], may_guess: bool) -> _Holders:
    found: _Holders = {}
    for name in wanted:
        folder, leaf = os.path.split(name)
        stem, suffix = map(re.escape, os.path.splitext(leaf))
        endings = rf"(?:{suffix}|\.ipynb)" if name.endswith(".py") else f"(?:{suffix})"
        alike = rf"(?i:{_STEM.format(stem)}{endings}{{1,2}}(?:\.txt)?)"
        pattern = re.compile(rf"((?:.*/)?){re.escape(folder + '/' * bool(folder))}{alike}", re.DOTALL)
        for path in files:
            if (match := pattern.fullmatch(path)) and (may_guess or _exact(name, [path])):
                found.setdefault(match[1], {}).setdefault(name, []).append(path)
        for package in _packages(files, name[:-3]) if name.endswith(".py") else ():
            found.setdefault(package[: -len(name) + 2], {}).setdefault(name, []).insert(0, package)
    return found


def _packages(files: Files, module: str) -> set[str]:
    """solution/solution.py is a module in an enclosing folder, unless that is a package."""
    found, lower = set(), {it.lower() for it in files}
    for path in (it for it in files if it.endswith(".py") and f"/{module}/" in f"/{it}"):
        folders = path.split("/")[:-1]
        for here in (
            "/".join(folders[: depth + 1]) + "/" for depth, it in enumerate(folders) if it == module
        ):
            if (
                f"{here}__init__.py" in files
                or not {f"{here}{module}.py".lower(), f"{here}{module}.ipynb".lower()} & lower
            ):
                found.add(here)
    return found


def _by_kind(files: Files, wanted: Collection[str]) -> _Holders:
    """If one file is wanted, the only one of its kind is that file, whatever it is called."""
    if len(wanted) != 1:
        return {}
    [name] = wanted
    endings = {os.path.splitext(it)[1] for it in (name, _as_notebook(name))}
    alike = [it for it in files if os.path.splitext(it.lower())[1] in endings and not is_test_file(it)]
    if len(alike) != 1 or "/" in name:
        return {}
    return {alike[0][: alike[0].rfind("/") + 1]: {name: alike}}


def _top(holders: _Holders) -> str:
    def rank(folder: str) -> tuple[int, int, int]:
        exact = sum(_exact(name, it) is not None for name, it in holders[folder].items())
        return -len(holders[folder]), -exact, folder.count("/")

    best = min(map(rank, holders))
    top, *rivals = sorted(it for it in holders if rank(it) == best)
    if rivals:
        name = min(holders[top]).removesuffix(".py")
        raise Unreadable(f"both {top} and {rivals[0]} hold {name}, so it is unclear which is meant")
    return top


def _exact(name: str, candidates: list[str]) -> str | None:
    endings = "/", f"/{name}", f"/{_as_notebook(name)}"
    return next((it for ending in endings for it in candidates if f"/{it}".endswith(ending)), None)


def _choose(name: str, candidates: list[str], files: Files) -> str:
    if (exact := _exact(name, candidates)) is None and len({files[it] for it in candidates}) > 1:
        raise Unreadable(
            f"{' and '.join(candidates[:5])} could each be {name}, so it is unclear which is meant"
        )
    return exact or candidates[0]


def is_one_file(path: str) -> bool:
    """Outside ``grade`` no audit would tell of a guess. But whoever names a file means it, by any name."""
    return os.path.isfile(path) and not is_archive(path)


def is_there(files: Files, name: str) -> bool:
    return has_module(files, name[:-3]) if name.endswith(".py") else name in files
