"""The packages that the host lends to another interpreter: their Python files and data, nothing compiled."""

import base64
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pytest_jail.errors import JailError
from pytest_jail.sandbox.host import package_home
from pytest_jail.sandbox.images import cache

#: Only our own code sees what is in this folder, so that no test finds a package which its Python lacks.
PRIVATE = ".private"
_NEVER = re.compile(r"^\.\./|\.(so(\.\d+)*|pyc|pth)$")
_BYTECODE = re.compile(r"(?:(.+)/)?__pycache__/[\w.-]{1,200}\.pyc")


class Lacking(Exception):
    """Neither side has what the requirement in ``args`` asks for."""


def needed_by_us(*names: str) -> list[str]:
    """pytest-jail's own requirements for these distributions."""
    return [it for it in metadata.requires("pytest-jail") or () if Requirement(it).name in names]


def choose(wanted: Iterable[str], installed: Mapping[str, str], version: str) -> dict[str, str]:
    """The distributions to lend, with their versions, to a Python of that version. Raises Lacking."""
    markers = {"python_version": version.rpartition(".")[0], "python_full_version": version, "extra": ""}
    chosen: dict[str, str] = {}
    pending, lacking = [*map(Requirement, wanted)], []
    while pending:
        name = canonicalize_name((needed := pending.pop()).name)
        if name in chosen or (needed.marker and not needed.marker.evaluate(markers)):
            continue
        if name in installed and needed.specifier.contains(installed[name], prereleases=True):
            continue
        found = next(iter(metadata.distributions(name=name)), None)
        about = found and found.metadata
        if about and SpecifierSet(about.get("Requires-Python") or "").contains(version):
            chosen[name] = about["Version"]
            pending += map(Requirement, about.get_all("Requires-Dist") or ())
        else:
            lacking.append(f"{name}{needed.specifier}")
    if lacking:
        raise Lacking(*sorted(set(lacking)))
    return dict(sorted(chosen.items()))


def lend(chosen: Mapping[str, str], borrower: object, compile_in_jail: Callable[[str], bytes]) -> str:
    """The folder in the cache. Its bytecode is the borrower's own work, so no other is ever given it."""

    def build(work: str) -> None:
        os.mkdir(root := f"{work}/root")
        for name in chosen:
            _copy(_files_of(name), root)
        _copy(_files_of("msgpack"), f"{root}/{PRIVATE}")
        _copy(own, root)
        ours = metadata.distribution("pytest-jail")
        os.mkdir(about := f"{root}/pytest_jail-{ours.version}.dist-info")
        described = f"Metadata-Version: 2.1\nName: pytest-jail\nVersion: {ours.version}\n"
        for name, text in ("METADATA", described), ("entry_points.txt", ours.read_text("entry_points.txt")):
            with open(f"{about}/{name}", "w") as file:
                file.write(text or "")
        _add_bytecode(root, compile_in_jail(root))

    own = sorted(_own_files())
    changed = [os.stat(path).st_mtime_ns for path, _ in own]
    return cache.entry("lent", repr((chosen, metadata.version("msgpack"), changed, borrower)), build)


def _own_files() -> Iterator[tuple[str, str]]:
    home = package_home()
    for folder, below, names in os.walk(f"{home}/pytest_jail"):
        below[:] = [it for it in below if it != "__pycache__"]
        yield from ((f"{folder}/{it}", f"{folder[len(home) + 1 :]}/{it}") for it in names if it[-3:] == ".py")


def _files_of(name: str) -> list[tuple[str, str]]:
    return [(str(it.locate()), str(it)) for it in metadata.files(name) or () if not _NEVER.search(str(it))]


def _copy(files: Iterable[tuple[str, str]], folder: str) -> None:
    for source, name in files:
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        shutil.copyfile(source, f"{folder}/{name}")


def _add_bytecode(root: str, listing: bytes) -> None:
    """The listing comes from a jail. It may only put files into a __pycache__ of one of our folders."""
    folders = {os.path.relpath(it, root) for it, _, _ in os.walk(root)}
    try:
        for name, content in json.loads(listing).items():
            if (found := _BYTECODE.fullmatch(name)) and (found[1] or ".") in folders:
                os.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
                with open(f"{root}/{name}", "wb") as file:
                    file.write(base64.b64decode(content))
    except ValueError, TypeError, AttributeError, RecursionError:
        raise JailError("it printed something else in place of the lent packages' bytecode") from None
