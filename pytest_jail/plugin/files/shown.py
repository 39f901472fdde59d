"""What a jailed test sees of the host's files: the project, ``sys.path`` and fixtures' temporary files."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

from pytest_jail.internals import fixtures
from pytest_jail.plugin.compat.known import BY_PRODUCTS
from pytest_jail.plugin.compat.written_files import PluginFiles
from pytest_jail.plugin.config import options
from pytest_jail.plugin.files.open_files import shared_files
from pytest_jail.plugin.files.project import shown_paths
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.runtime import scratch_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings

_KEY = pytest.StashKey["View"]()


def view_of(config: pytest.Config) -> View:
    if _KEY not in config.stash:
        config.stash[_KEY] = View(config)
    return config.stash[_KEY]


class View:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._specs: dict[Settings, Spec] = {}
        self._inputs: object = None
        self._paths: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
        self._tests = frozenset[str]()
        self._usual_temporary: str | None = None
        self._early = shared_files(config).temporary
        #: Where wide fixtures' temporary files go, once one has asked.
        self.temporary: str | None = None
        #: The files of live fixtures that come out of their jails.
        self.carried_files: set[str] = set()

    @functools.cached_property
    def plugin_files(self) -> PluginFiles:
        return PluginFiles(self._config)

    def add_tests(self, paths: Iterable[os.PathLike[str]]) -> None:
        """Show these test files, or folders of them, wherever they are."""
        self._early.stop()
        self._tests = frozenset({*self._tests, *map(os.fspath, paths)})

    def shows(self, path: str) -> bool:
        """Whether a path lies in a directory that jails see and can write to."""
        return any(within(path, folder) for folder in self.spec(Settings()).writable)

    def is_temporary(self, path: str) -> bool:
        """Whether a path lies below this run's temporary folders."""
        folders = filter(None, (fixtures.base_temp(self._config), self.temporary))
        return any(path.startswith(f"{it}/") for it in folders)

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
            fixtures.base_temp(self._config, create=True)
        finally:
            tempfile.tempdir = previous

    def spec(self, settings: Settings) -> Spec:
        temporary = (fixtures.base_temp(self._config), self.temporary)
        if (sys.path, temporary, self._tests) != self._inputs:
            self._inputs = (list(sys.path), temporary, self._tests)
            if (paths := self._find_paths(filter(None, temporary))) != self._paths:
                self._paths = paths
                self._specs.clear()
        spec = self._specs.get(settings)
        if spec is None:
            workers = getattr(self._config, "workerinput", {}).get("workercount", 1)
            cgroup = options.flag_path(self._config, "cgroup")
            spec = self._specs[settings] = Spec(
                settings,
                *self._paths,
                sharers=workers,
                holds_pytest=True,
                holds_at_limit=True,
                by_products=BY_PRODUCTS,
                cgroup=cgroup,
            )
        return spec

    def _find_paths(self, temporary: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        writable, readable = set(temporary), set[str]()
        for path in self._early.paths():
            (writable if os.path.isdir(path) else readable).add(path)
        projects, imported = shown_paths(self._config, self._tests)
        writable.update(projects, filter(os.path.isdir, self.plugin_files.folders))
        readable |= imported
        tops = _outermost(writable)
        return tops, tuple(path for path in _outermost(readable | writable) if path not in tops)


def _outermost(paths: Iterable[str]) -> tuple[str, ...]:
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not within(path, kept[-1]):
            kept.append(path)
    return tuple(kept)
