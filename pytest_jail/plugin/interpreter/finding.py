"""Which interpreter the ``python`` setting names, and what a jail needs to run pytest in it."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from packaging.utils import canonicalize_name

from pytest_jail.errors import JailError
from pytest_jail.library import Jail
from pytest_jail.own_jail import LENT
from pytest_jail.plugin.config import options
from pytest_jail.plugin.files.project import is_too_wide, packages_off_the_path
from pytest_jail.plugin.interpreter import host_side, lending
from pytest_jail.plugin.plain.shapes import conform
from pytest_jail.sandbox.channel import Garbled
from pytest_jail.sandbox.environment import foreign_environment
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.images import file_version
from pytest_jail.sandbox.images.cache import root_directory
from pytest_jail.sandbox.mounts.view import home_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings
from pytest_jail.text import printable

OLDEST = (3, 10)
_KEY = pytest.StashKey["Interpreter"]()
#: Any Python can run this, and only one that is new enough goes on to the survey.
_ASK = (
    "import sys; print('%d.%d.%d' % sys.version_info[:3]); "
    f"sys.version_info >= {OLDEST} and eval(compile(sys.argv[1], 'survey', 'exec'))"
)
_SURVEY = {
    **dict.fromkeys(("executable", "implementation", "libc", "package_manager"), str),
    "installed": [(str, str)],
    "is_managed": bool,
}
_GET_PIP = {
    "apt-get": "apt-get update && apt-get install -y --no-install-recommends python3-pip",
    "apk": "apk add py3-pip",
    "dnf": "dnf install -y python3-pip",
}
_NO_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")
_NO_PLUGIN = re.compile(r"fixture '\w+' not found|async def functions are not natively supported")
_SECONDS = 300.0


class Interpreter(NamedTuple):
    """Plain data, so that a controller can tell its workers."""

    executable: str
    version: str
    libc: str
    #: The versions of its distributions, and of those that it is lent.
    installed: dict[str, str]
    borrowed: dict[str, str]
    #: The host's plugins that it has in neither way, each with its name for ``-p``.
    absent: dict[str, str]
    #: The shell command that installs the packages which are named after it.
    installer: str
    #: The host's folder with what it is lent.
    lent: str = ""

    def how_to_add(self, settings: Settings, packages: Sequence[str]) -> str:
        command = f"{self.installer} {shlex.join(packages)}"
        if not settings.rootfs:
            return f"Fix: {command}"
        making = shlex.join(["pytest-jail", "rootfs", settings.rootfs, "new-root", "--run", command])
        return f"Fix: make a root that has it, and use --jail-rootfs=new-root:\n  {making}"

    def hints(self, settings: Settings, evidence: str) -> list[str]:
        """For an error with that text."""
        if missing := _NO_MODULE.search(evidence):
            # A module's name is not always its distribution's, which a stranger may then have taken.
            names = host_side.distributions_by_module().get(missing[1], ["PACKAGE"])[:1]
            return [f"{self.executable} has no module {missing[1]}. {self.how_to_add(settings, names)}"]
        if _NO_PLUGIN.search(evidence) and self.absent:
            flags = ", ".join(f"-p {it}" for it in sorted(self.absent.values()))
            return [f"{self.executable} lacks some of the host's plugins. To lend one, add: {flags}"]
        return []


def interpreter_of(config: Any) -> Interpreter:
    """Raises UsageError."""
    if _KEY not in config.stash:
        told = getattr(config, "workerinput", {}).get("jail", {}).get("interpreter")
        try:
            config.stash[_KEY] = Interpreter(**told) if told else _find(config)
        except (JailError, OSError) as error:
            raise pytest.UsageError(
                printable(f"--jail-python={options.run_settings(config).python}: {error}")
            ) from None
    found: Interpreter = config.stash[_KEY]
    return found


def adapt(config: pytest.Config, spec: Spec) -> Spec:
    """A test's spec, with the other interpreter in place of the host's."""
    readable = (*(it for it in spec.readable if not _is_hosts(it)), *_installation(config, spec.settings))
    return spec._replace(readable=readable, python=False, lent=interpreter_of(config).lent)


def environment(settings: Settings, inherited: Mapping[str, str], last: Sequence[str] = ()) -> dict[str, str]:
    env = foreign_environment(settings, inherited)
    return env | {"PYTHONPATH": ":".join(filter(None, (LENT, env.get("PYTHONPATH"), *last)))}


def project_paths(config: pytest.Config, spec: Spec) -> list[str]:
    """Where the host imports the project from, as after ``pip install -e``, unless it is installed there."""
    installed = interpreter_of(config).installed.keys()
    entries = dict.fromkeys(map(os.path.abspath, (*sys.path, *map(os.path.dirname, packages_off_the_path()))))
    return [
        path
        for path in entries
        if os.path.isdir(path) and any(within(path, it) for it in spec.writable) and not _is_hosts(path)
        if installed.isdisjoint(canonicalize_name(it.removesuffix(".py")) for it in os.listdir(path))
    ]


def _is_hosts(path: str) -> bool:
    """Whether it holds the host's standard library or installed packages, which may be compiled for it."""
    return bool(re.search(r"/(site|dist)-packages(/|$)|/lib(64)?/python\d", path))


def _installation(config: pytest.Config, settings: Settings) -> Iterator[str]:
    """The host's folders that hold the interpreter, by every symlink on the way to it."""
    path = str(settings.python) if settings.rootfs else shutil.which(str(settings.python))
    if not path or (settings.rootfs and not within(path, str(config.rootpath))):
        return
    for _ in range(1 if settings.rootfs else 40):
        prefix = os.path.dirname(os.path.dirname(path))
        is_mixed = is_too_wide(prefix) or prefix in ("/usr", "/usr/local") or prefix.endswith("/.local")
        yield path if is_mixed else prefix
        if not os.path.islink(path):
            return
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))


def _run(config: pytest.Config, argv: list[str], lent: str | None = None) -> bytes:
    """What the interpreter prints in a jail like the tests', but without their limits."""
    settings = options.run_settings(config).fixed()._replace(timeout=_SECONDS, connect=None)
    readable, cgroup = tuple(_installation(config, settings)), options.flag_path(config, "cgroup")
    inherited = {name: it for name, it in os.environ.items() if name in ("PATH", "PYTHONPATH")}
    inherited["HOME"] = home_directory()
    env = (environment if lent else foreign_environment)(settings, inherited)
    with Jail.from_spec(Spec(settings, readable=readable, python=False, lent=lent, cgroup=cgroup)) as jail:
        try:
            done = jail.run(argv, env=env, cwd="/")
        except FileNotFoundError:
            place = "the root" if settings.rootfs else "this host"
            looked = "" if "/" in argv[0] else f" on its PATH, {env['PATH']}"
            raise JailError(f"{place} has no such program{looked}, or lacks that program's loader") from None
    if done.returncode:
        said = done.stderr[-2000:].decode(errors="replace").rstrip()
        raise JailError(f"it could not run a Python script ({done.message or done.returncode}):\n{said}")
    return bytes(done.stdout)


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _survey(config: pytest.Config, settings: Settings) -> Interpreter:
    printed = _run(config, [str(settings.python), "-c", _ASK, _script("survey.py")])
    if not (found := re.search(rb"(?m)^(\d{1,3})\.(\d{1,3})\.\d{1,3}$", printed)):
        raise JailError("it is no Python interpreter")
    version = found[0].decode()
    if (int(found[1]), int(found[2])) < OLDEST:
        raise JailError(f"it is Python {version}, and pytest needs {OLDEST[0]}.{OLDEST[1]} or later")
    try:
        facts = conform(json.loads(printed[found.end() :]), _SURVEY)
    except ValueError, RecursionError, Garbled:
        raise JailError("it printed something else in place of its description") from None
    if facts["implementation"] != "cpython":
        raise JailError(f"it is {facts['implementation']}, and only CPython is supported")
    installed: dict[str, str] = {canonicalize_name(name): it for name, it in reversed(facts["installed"])}
    python = shlex.quote(facts["executable"])
    installer = f"{python} -m pip install" + " --break-system-packages" * facts["is_managed"]
    if "pip" not in installed:
        from_system = facts["executable"].startswith("/usr/bin/") and _GET_PIP.get(facts["package_manager"])
        installer = f"{from_system or f'{python} -m ensurepip'} && {installer}"
    return Interpreter(facts["executable"], version, facts["libc"], installed, {}, {}, installer)


def _find(config: pytest.Config) -> Interpreter:
    settings = options.run_settings(config)
    found = _survey(config, settings)
    wanted, others = host_side.plugins(config)
    ours = ["pytest", "pluggy", *["pytest-xdist"] * (not options.is_one_worker_implied(config))]
    try:
        borrowed = lending.choose([*wanted, *lending.needed_by_us(*ours)], found.installed, found.version)
    except lending.Lacking as error:
        lacking = f"Python {found.version} needs {', '.join(error.args)}, which the host cannot lend"
        raise JailError(f"{lacking}. {found.how_to_add(settings, error.args)}") from None
    present = {*found.installed, *borrowed, "pytest-jail", "pytest-xdist"}
    absent = {name: it for name, it in others.items() if canonicalize_name(name) not in present}
    root = settings.rootfs and file_version(os.stat(root_directory(settings.rootfs)))
    borrower = root, found.executable, found.version
    warming = [found.executable, "-c", _script("warming.py"), LENT]
    lent = lending.lend(borrowed, borrower, lambda folder: _run(config, warming, folder))
    return found._replace(borrowed=borrowed, absent=absent, lent=lent)
