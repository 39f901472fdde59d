"""What a jailed test sees of the host's files: the project, ``sys.path`` and fixtures' temporary files."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

from pytest_jail.plugin import internals, options
from pytest_jail.plugin.shared_files import shared_files
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.runtime import scratch_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings

_KEY = pytest.StashKey["View"]()


def view_of(config: pytest.Config) -> "View":
    if _KEY not in config.stash:
        config.stash[_KEY] = View(config)
    return config.stash[_KEY]


class View:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._specs: dict[Settings, Spec] = {}
        self._inputs: object = None
        self._paths: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
        self._test_folders: tuple[str, ...] = ()
        self._usual_temporary: str | None = None
        self._early = shared_files(config).temporary
        #: Where wide fixtures' temporary files go, once one has asked.
        self.temporary: str | None = None

    def add_tests(self, paths: Iterable[os.PathLike[str]]) -> None:
        """Show the folders of these test files too, wherever they are."""
        self._early.stop()
        self._test_folders = tuple({*self._test_folders, *map(os.path.dirname, paths)})

    def shows(self, path: str) -> bool:
        """Whether a path lies in a directory that jails see and can write to."""
        return any(within(path, folder) for folder in self.spec(Settings()).writable)

    @contextlib.contextmanager
    def temporary_files(self) -> Iterator[None]:
        """Each jail has its own /tmp, so if this block uses ``tempfile``, move that to where jails can see.

        The move lasts for the rest of the run, so that tests and teardowns agree with their fixtures.
        """
        module: Any = tempfile
        previous, find_default = module.tempdir, module._get_default_tempdir
        if self.temporary and previous == self.temporary:
            yield
            return

        def on_first_use() -> str:
            module._get_default_tempdir = find_default
            usual = module.tempdir = previous or find_default()
            if isinstance(usual, str) and self.shows(usual):
                return usual
            if self.temporary is None:
                self._usual_temporary = usual
                self.temporary = tempfile.mkdtemp(prefix="", dir=scratch_directory())
                self._config.add_cleanup(lambda: setattr(tempfile, "tempdir", previous))
            return self.temporary

        # tempfile holds this lock while it looks for its directory, and on_first_use uses tempfile.
        lock, module._once_lock = module._once_lock, threading.RLock()
        module.tempdir, module._get_default_tempdir = None, on_first_use
        try:
            yield
        finally:
            if module._get_default_tempdir is on_first_use and module.tempdir is None:
                module.tempdir = previous
            module._get_default_tempdir, module._once_lock = find_default, lock

    def make_base_temp(self) -> None:
        """Make the parent of every ``tmp_path`` in its usual place, where it outlives the run."""
        previous = tempfile.tempdir
        if self.temporary and previous == self.temporary:
            tempfile.tempdir = self._usual_temporary
        try:
            internals.base_temp(self._config, create=True)
        finally:
            tempfile.tempdir = previous

    def spec(self, settings: Settings) -> Spec:
        temporary = (internals.base_temp(self._config), self.temporary)
        if (sys.path, temporary, self._test_folders) != self._inputs:
            self._inputs = (list(sys.path), temporary, self._test_folders)
            if (paths := self._find_paths(filter(None, temporary))) != self._paths:
                self._paths = paths
                self._specs.clear()
        spec = self._specs.get(settings)
        if spec is None:
            workers = getattr(self._config, "workerinput", {}).get("workercount", 1)
            cgroup = options.flag_path(self._config, "cgroup")
            spec = self._specs[settings] = Spec(settings, *self._paths, sharers=workers, cgroup=cgroup)
        return spec

    def _find_paths(self, temporary: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        writable, readable = set(temporary), set[str]()
        for path in self._early.paths():
            (writable if os.path.isdir(path) else readable).add(path)
        root = str(self._config.rootpath)
        for folder in (root, *self._test_folders, *self._invocation_folder(root)):
            if not _is_too_wide(folder):
                writable.add(folder)
            else:
                readable.update(_importable(folder))
        for entry in (*sys.path, *_packages_off_the_path()):
            if isinstance(entry, str) and os.path.exists(path := os.path.abspath(entry)):
                readable.update(_importable(path) if _is_too_wide(path) else [path])
        tops = _outermost(writable)
        return tops, tuple(path for path in _outermost(readable | writable) if path not in tops)

    def _invocation_folder(self, root: str) -> list[str]:
        """Where pytest was started, which is the best guess at the project when the rootdir is too wide."""
        started_in = str(self._config.invocation_params.dir)
        return [started_in] if _is_too_wide(root) and within(started_in, root) else []


def _is_too_wide(folder: str) -> bool:
    """Whether a directory holds much that is not the project's: the home, /tmp, or something above them."""
    real = os.path.realpath(folder)
    private = (os.path.expanduser("~"), "/tmp", "/var/tmp")
    return any(within(os.path.realpath(path), real) for path in private)


def _importable(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            stem, suffix = os.path.splitext(entry.name)
            is_module = suffix == ".py" and stem and entry.is_file()
            if is_module or (stem.isidentifier() and os.path.isfile(f"{entry.path}/__init__.py")):
                yield entry.path


def _packages_off_the_path() -> Iterator[str]:
    """Editable installs, which an import hook finds rather than ``sys.path``."""
    for name, module in list(sys.modules.items()):
        if "." not in name and type(module) is type(sys):
            members = vars(module)
            if name.startswith("__editable__") and isinstance(members.get("MAPPING"), dict):
                for path in members["MAPPING"].values():
                    yield from (path, f"{path}.py")
            elif isinstance(members.get("__path__"), list):
                yield from members["__path__"]


def _outermost(paths: Iterable[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not within(path, kept[-1]):
            kept.append(path)
    return tuple(kept)
