"""``--jail-untrusted``: the named modules load in a jail, and the tests stay outside."""

import os
import re
import sys
import traceback
from fnmatch import fnmatch
from typing import Any

import pytest

from pytest_jail.errors import SettingError
from pytest_jail.grading.running.fresh_jails import FreshJails
from pytest_jail.plugin.config import options, selection
from pytest_jail.plugin.report import record
from pytest_jail.remote.arranging import arrange, is_one_file, is_source, is_there
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import traceback_in_jail
from pytest_jail.remote.loading import check_name, untrusted_spec
from pytest_jail.remote.proxies.objects import is_remote
from pytest_jail.remote.submission_files import Files, Unreadable, read_files
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings
from pytest_jail.text import printable
from pytest_jail.verdicts import Outcome

_REFUSED_HINT = (
    "Without namespaces the module can write only to its working directory, its home and the folder that "
    "tempfile names. Use mounts for any other."
)
_TWO_COPIES_HINT = (
    "The module has its own copy of {0} in its jail, which lacks what the tests have set up in theirs. "
    "If {0} needs settings, give them in variables with env, or have the module make them."
)
_STAND_IN_HINT = (
    "The module's objects stay in its jail, and code in C cannot take what stands in for them here: {}. "
    "If that is the cause, check plain data from the object, such as its bytes or a list."
)


class UntrustedModules(FreshJails):
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._names = _names(config)
        self._specs: dict[Settings, Spec] = {}
        self._item: pytest.Item | None = None
        submission = options.flag_path(config, "submission") or str(config.invocation_params.dir)
        self._private = [str(config.rootpath), submission, *_test_paths(config)]
        files = _read(config, submission, self._names)
        here = os.path.realpath(config.invocation_params.dir)
        spec = self._spec(options.run_settings(config))
        # Only what the flag names, since the submission must not choose which commands run in its jail.
        own = [it for it in files if is_source(it) and re.split(r"[./]", it)[0] in (*self._names, "Makefile")]
        super().__init__(self._names, files, spec, directory=here, programs=own)
        config.add_cleanup(self.close)
        tests = [os.path.dirname(it) if os.path.isfile(it) else it for it in _test_paths(config)]
        homes = [str(config.rootpath), here, self.work, *tests]
        self.remote.guard.homes = tuple(map(os.path.realpath, homes))
        self.remote.source.originals = _originals(submission, files)

    def _spec(self, settings: Settings) -> Spec:
        if settings not in self._specs:
            if settings.scope not in (None, "auto", "test"):
                raise pytest.UsageError(
                    f'scope="{settings.scope}" cannot be combined with --jail-untrusted: each test gets a '
                    "fresh jail, in which what wider fixtures did is repeated"
                )
            spec = Spec(settings, holds_at_limit=True, cgroup=options.flag_path(self._config, "cgroup"))
            self._specs[settings] = untrusted_spec(spec, self._names, self._private)
        return self._specs[settings]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._spec(selection.requested_settings(item))

    def spec_for(self, item: pytest.Item) -> Spec:
        self._item = item
        return self._spec(selection.requested_settings(item))

    def connect(self) -> Connection:
        connection = super().connect()
        if item := self._item:
            jail = connection.jail
            item.ihook.pytest_jail_started(nodeid=item.nodeid, item=item, limits=jail.limits, pid=jail.pid)
        return connection

    def pytest_exception_interact(self, call: pytest.CallInfo[None], report: Any) -> None:
        error = call.excinfo.value if call.excinfo else None
        if error and hasattr(report.longrepr, "addsection") and (hint := self._hint(error)):
            report.longrepr.addsection("jail", printable(hint))

    def _hint(self, error: BaseException) -> str | None:
        """For an ordinary error that the border between the test and the module may have caused."""
        inside, connection = traceback_in_jail(error), self.remote.connection
        if isinstance(error, PermissionError) and inside:
            return _REFUSED_HINT if connection and connection.jail.folder else None
        library = type(error).__module__.partition(".")[0]
        if inside and f"-packages/{library}/" in inside and library in sys.modules:
            return _TWO_COPIES_HINT.format(library)
        if isinstance(error, TypeError) and not inside:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if names := [name for name, it in frame.f_locals.items() if is_remote(it)][:3]:
                return _STAND_IN_HINT.format(", ".join(names))
        return None

    def judged(self, node: Any, report: Any, outcome: Outcome) -> None:
        connection = self.remote.connection
        record.attach(self._config, report, outcome, connection.jail if connection else None)
        if isinstance(node, pytest.Item):
            node.ihook.pytest_jail_finished(nodeid=node.nodeid, item=node, outcome=outcome)


def _names(config: pytest.Config) -> list[str]:
    given = options.flag_value(config, "untrusted")
    assert isinstance(given, list)
    try:
        return [check_name(name.strip()) for text in given for name in text.split(",")]
    except SettingError as error:
        raise pytest.UsageError(f"--jail-untrusted: {error}") from None


def _test_paths(config: pytest.Config) -> list[str]:
    """The files and folders that were asked for by name."""
    here = config.invocation_params.dir
    asked = config.known_args_namespace.file_or_dir or config.getini("testpaths") or ["."]
    paths = [os.path.realpath(here / arg.partition("::")[0]) for arg in asked]
    return [path for path in paths if os.path.exists(path)]


def _originals(submission: str, files: Files) -> dict[str, str]:
    """Where the module's Python files lie, if in a folder. The tests could come upon them there."""
    top = os.path.realpath(submission)
    paths = {name: f"{top}/{name}" for name in files if is_source(name)}
    return {name: it for name, it in paths.items() if os.path.isfile(it) and os.path.realpath(it) == it}


def _read(config: pytest.Config, submission: str, names: list[str]) -> Files:
    """The submission's files. Of a folder that also holds the tests, those are the named modules alone."""
    if not os.path.exists(submission):
        raise pytest.UsageError(f"--jail-submission: {submission} does not exist")
    top = os.path.realpath(submission)
    mixed = any(f"{path}/".startswith(f"{top}/") for path in [str(config.rootpath), *_test_paths(config)])
    patterns = [*config.getini("python_files"), "conftest.py"]

    def skip(path: str) -> bool:
        folder, leaf = os.path.split(path)
        if folder == top and (
            os.path.splitext(leaf)[0] in names
            and (leaf in names or is_source(leaf) or leaf.endswith(".ipynb"))
        ):
            return False
        return (mixed and folder == top) or any(fnmatch(leaf, pattern) for pattern in patterns)

    try:
        found = read_files(top, skip)
        others = {os.path.splitext(it)[0]: it for it in found if is_source(it)}
        wanted = [f"{it}.py" if is_there(found, f"{it}.py") else others.get(it, f"{it}.py") for it in names]
        files = arrange(found, wanted, may_guess=is_one_file(top)).files
    except (Unreadable, OSError) as error:
        raise pytest.UsageError(f"--jail-submission: cannot use {submission}: {error}") from None
    if missing := [name for name, it in zip(names, wanted, strict=True) if not is_there(files, it)]:
        hint = "" if options.flag_value(config, "submission") else "; name its folder with --jail-submission"
        raise pytest.UsageError(
            f"--jail-untrusted: there is no {missing[0]}.py or {missing[0]}/ in {submission}{hint}"
        )
    return files
