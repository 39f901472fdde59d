"""The tests, the reference solution and the submissions, read from where the teacher keeps them."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_jail.errors import SettingError
from pytest_jail.image_names import is_remote
from pytest_jail.remote.arranging import is_source, with_notebooks_as_modules
from pytest_jail.remote.submission_files import Files, Unreadable, is_test_file, read_files
from pytest_jail.settings import parse_settings
lazy from pytest_jail.sandbox.images.cache import pulled_digest

MAX_TEST_BYTES = 256 << 20
#: The files from which pytest takes settings or plugins.
CONFIGURATION = frozenset(
    {"conftest.py", "pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "__init__.py"}
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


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
    #: Paths that no jail may see.
    private: tuple[str, ...] = ()
    cgroup: str | None = None
    #: The ids of the tests, classes and files that are not to be graded.
    left_out: tuple[str, ...] = ()
    #: A shell command that runs once in each solution's folder.
    build: str = ""

    def seed(self) -> int:
        """For the tests' random numbers. It is as secret as the reference, and the same in every run."""
        return int(fingerprint(fingerprint("", self.reference), self.tests)[:15], 16)

    def digest(self, out: str) -> str:
        """Changes with whatever could change a score: tests, settings, what those name, and our code."""
        settings = parse_settings(self.flags, self.base)
        named = [*(it.source for it in settings.mounts or ()), settings.rootfs, settings.seccomp]
        stamps = [stamp for path in named if path and os.path.isabs(path) for stamp in _stamps(path, out)]
        if settings.rootfs and is_remote(settings.rootfs):
            stamps.append(pulled_digest(settings.rootfs))
        rules = (self.target, sorted(self.flags.items()), self.total_time, self.same_process, self.build)
        code = read_files(_PACKAGE, lambda path: os.path.isfile(path) and not path.endswith(".py"))
        digest = repr((rules, sorted(self.left_out), stamps, sys.version_info[:2]))
        for files in (code, self.provided, self.reference, self.tests):
            digest = fingerprint(digest, files)
        return digest


def _stamps(top: str, out: str) -> Iterator[object]:
    """What any change to the files at or below this path would change. They may be too large to read."""
    paths = [top]
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(it for it in folders if os.path.join(folder, it) != out)
        paths += [os.path.join(folder, it) for it in sorted(files)]
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            yield path if os.path.isdir(path) else (path, status.st_size, status.st_ctime_ns)


def fingerprint(prefix: str, files: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256(prefix.encode(errors="backslashreplace"))
    for name in sorted(files):
        digest.update(f"\0{name!a} {len(files[name])}\0".encode())
        digest.update(files[name])
    return digest.hexdigest()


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
        files = with_notebooks_as_modules(read_files(path, frozenset(others).__contains__))
    except Unreadable as error:
        raise SettingError(f"--reference {path}: {error}") from None
    files = {name: content for name, content in files.items() if not (is_test_file(name) or name in provided)}
    tops = {name.partition("/")[0].removesuffix(".py") for name in files if name.endswith(".py")}
    modules = sorted(name for name in tops - {"setup", "__init__", "__main__"} if name.isidentifier())
    if not sources_of(files):
        raise SettingError(f"--reference {path} holds no Python module, such as solution.py, and no program")
    return files, tuple(modules)


def _is_script(content: bytes) -> bool:
    return content.startswith(b"#!")


def sources_of(files: Files) -> list[str]:
    return sorted(name for name, it in files.items() if is_source(name) or _is_script(it))


def read_tests(
    path: str, modules: tuple[str, ...], sources: Iterable[str], others: Iterable[str]
) -> tuple[str, Files, str]:
    """The folder's name, its files and the target. A single file comes with the neighbours that it names."""
    folder, target = (path, "") if os.path.isdir(path) else os.path.split(path)
    # A starter file beside the tests must not stand in for the submission.
    left_out = {
        *others,
        *(f"{folder}/{name}{suffix}" for name in modules for suffix in ("", ".py", ".ipynb")),
    }
    left_out.update(f"{folder}/{it}" for it in sources if not it.endswith(".py"))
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
