"""The tests, the reference solution and the submissions, read from where the teacher keeps them."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pytest_jail.errors import SettingError
from pytest_jail.remote.files import Files, Unreadable, read_files
from pytest_jail.text import printable

MAX_TEST_BYTES = 256 << 20
#: The files from which pytest takes settings or plugins.
CONFIGURATION = frozenset(
    {"conftest.py", "pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "__init__.py"}
)
_OUR_FILES = frozenset({"scores.csv", "results.jsonl", "index.html", ".graded"})


class Assignment(NamedTuple):
    """All that a worker needs besides the submissions. It holds only what execnet can carry."""

    #: The name of the tests' folder, its files, and the one to run, or "" for all.
    folder: str
    tests: Files
    target: str
    reference: Files
    modules: tuple[str, ...]
    #: The teacher's own files, which every jail gets beside the submission's.
    provided: Files
    #: The settings' flags as typed, and the folder that they were typed in.
    flags: dict[str, Any]
    base: str
    total_time: float
    same_process: bool
    share_tmp: bool
    #: Paths that no jail may see.
    private: tuple[str, ...] = ()
    cgroup: str | None = None

    def digest(self) -> str:
        """Changes with whatever could change a score."""
        flags = sorted(self.flags.items())
        rules = (self.target, flags, self.total_time, self.same_process, self.share_tmp)
        return fingerprint(
            repr(rules) + fingerprint(fingerprint("", self.provided), self.reference), self.tests
        )


def fingerprint(prefix: str, files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256(prefix.encode(errors="backslashreplace"))
    for name in sorted(files):
        digest.update(f"\0{name!a} {len(files[name])}\0".encode())
        digest.update(files[name])
    return digest.hexdigest()


def is_test_file(path: str) -> bool:
    return re.fullmatch(r"test_.*\.py|.*_test\.py|conftest\.py", path.rpartition("/")[2]) is not None


def read_provided(paths: Iterable[str]) -> Files:
    files = {}
    for path in paths:
        try:
            found = read_files(path, follow_links=True, unzip=False)
        except Unreadable as error:
            raise SettingError(f"--provide {path}: {error}") from None
        prefix = f"{os.path.basename(path)}/" if os.path.isdir(path) else ""
        files.update({prefix + name: content for name, content in found.items()})
    return files


def read_reference(path: str, others: Iterable[str], provided: Files) -> tuple[Files, tuple[str, ...]]:
    """Its files, and the names of its top-level modules. ``others`` may lie in it and are no part of it."""
    try:
        files = read_files(path, frozenset(others).__contains__)
    except Unreadable as error:
        raise SettingError(f"--reference {path}: {error}") from None
    files = {name: content for name, content in files.items() if not (is_test_file(name) or name in provided)}
    tops = {name.partition("/")[0].removesuffix(".py") for name in files if name.endswith(".py")}
    modules = sorted(name for name in tops - {"setup", "__init__", "__main__"} if name.isidentifier())
    if not modules:
        raise SettingError(f"--reference {path} holds no Python module, such as solution.py")
    return files, tuple(modules)


def read_tests(path: str, modules: tuple[str, ...], others: Iterable[str]) -> tuple[str, Files, str]:
    """The folder's name, its files and the target. A single file comes with the neighbours that it names."""
    folder, target = (path, "") if os.path.isdir(path) else os.path.split(path)
    # A starter file beside the tests must not stand in for the submission.
    left_out = {*others, *(f"{folder}/{name}{suffix}" for name in modules for suffix in ("", ".py"))}
    if target:
        left_out |= _strangers(folder, target)
    try:
        files = read_files(folder, left_out.__contains__, MAX_TEST_BYTES, follow_links=True)
    except Unreadable as error:
        raise SettingError(f"{folder}: {error}; give the tests a folder of their own") from None
    return os.path.basename(folder) or "tests", files, target


def _strangers(folder: str, target: str) -> set[str]:
    unnamed = set(os.listdir(folder))
    named = unnamed & {target, *CONFIGURATION}
    while named:
        unnamed -= named
        words: set[str] = set()
        for name in named:
            if name.endswith(".py"):
                with open(os.path.join(folder, name), errors="replace", encoding="utf-8") as file:
                    text = file.read()
                words.update(re.findall(r"\w+", text), re.findall(r"[\w.-]+", text))
        named = {name for name in unnamed if name.removesuffix(".py") in words}
    return {os.path.join(folder, name) for name in unnamed}


def name_submissions(paths: Iterable[str]) -> dict[str, str]:
    """Each path by its folder's name or its file's stem. Names that would clash get a number."""
    named: dict[str, str] = {}
    used = set(_OUR_FILES)
    for path in sorted(set(paths)):
        leaf = os.path.basename(path)
        stem = leaf if os.path.isdir(path) else os.path.splitext(leaf)[0]
        stem = printable(unicodedata.normalize("NFC", stem)).replace("\n", "\\n").replace("\t", "\\t")
        stem = stem.encode()[:240].decode(errors="ignore") if stem.strip(".") else "_"
        name, count = stem, 1
        while name.casefold() in used:
            count += 1
            name = f"{stem} ({count})"
        used.add(name.casefold())
        named[name] = path
    return dict(sorted(named.items()))
