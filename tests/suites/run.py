"""Run other projects' suites plain and in each kind of jail, and compare every test's outcome.

    python tests/suites/run.py [--work DIR] [--rootless] [PROJECT...]

Each project's source distribution is downloaded with pip, and installed under DIR with what its tests
need. The exit status is 1 if any outcome differs that is not listed here as depending on an earlier test.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import differential, services
from support.callers import Caller
from support.runs import restore_signals

MODES = ["--jail", "--jail -n 2", "--jail-scope=worker -n 2"]


class Suite(NamedTuple):
    requirement: str
    needs: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    #: False where the source tree would hide the installed package and its C extension.
    in_source: bool = True
    #: Settings without which the suite cannot pass in a jail.
    settings: tuple[str, ...] = ()
    #: Tests that pass only after an earlier test's side effects.
    dependent: tuple[str, ...] = ()
    #: If it needs PostgreSQL, the variables that lead there. PORT and WORKER are filled in.
    database: dict[str, str] | None = None


SUITES = {
    "click": Suite("click==8.5.1"),
    "jinja2": Suite("jinja2==3.1.6", needs=("trio",)),
    "itsdangerous": Suite("itsdangerous==2.2.0", needs=("freezegun",)),
    "cachetools": Suite("cachetools==8.0.5"),
    "werkzeug": Suite(
        "werkzeug==3.1.9",
        needs=("cryptography", "ephemeral-port-reserve", "greenlet", "watchdog", "cffi"),
        plugins=("pytest_timeout",),
    ),
    "simplejson": Suite("simplejson==4.3.0", arguments=("--pyargs", "simplejson.tests"), in_source=False),
    "python-dotenv": Suite("python-dotenv==1.2.5", needs=("click", "sh")),
    "requests": Suite(
        "requests==2.34.2",
        needs=("PySocks", "pytest-httpbin==2.1.0", "httpbin~=0.10.0", "trustme"),
        plugins=("pytest_httpbin.plugin",),
    ),
    "responses": Suite(
        "responses==0.26.3",
        needs=("pytest-httpserver", "tomli-w"),
        plugins=("pytest_httpserver.pytest_plugin", "pytest_asyncio.plugin"),
    ),
    "watchdog": Suite(
        "watchdog==7.1.1", needs=("flaky", "PyYAML"), plugins=("flaky.flaky_pytest_plugin", "pytest_timeout")
    ),
    "django-model-utils": Suite(
        "django-model-utils==5.0.0",
        plugins=("pytest_django.plugin", "time_machine"),
        database={"POSTGRES_PORT": "PORT", "POSTGRES_USER": "app", "POSTGRES_DB": "postgres"},
    ),
    "sqlalchemy-searchable": Suite(
        "sqlalchemy-searchable==3.0.0",
        needs=("psycopg2-binary",),
        settings=("--jail-connect=PORT",),
        database={
            "PGPORT": "PORT",
            "SQLALCHEMY_SEARCHABLE_TEST_USER": "app",
            "SQLALCHEMY_SEARCHABLE_TEST_DB": "WORKER",
        },
    ),
    "uvicorn": Suite(
        "uvicorn==0.59.1",
        needs=("uvicorn[standard]", "trustme", "cryptography", "httpx2", "a2wsgi", "wsproto", "zttp"),
        arguments=("-n", "0", "--ignore=tests/benchmarks"),
        plugins=("anyio.pytest_plugin", "pytest_mock"),
    ),
}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def install(folder, *requirements):
    """Make a virtual environment that has these, and then also sees this one's packages."""
    venv.create(folder, symlinks=True)
    pip("--python", folder / "bin/python", "install", *requirements)
    [packages] = folder.glob("lib/*/site-packages")
    outer = sysconfig.get_path("purelib")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({outer!r})\n")


def prepare(name, suite, work):
    """Return the unpacked source, and the Python that has it installed."""
    home = work / name
    if not (home / "ready").exists():
        shutil.rmtree(home, ignore_errors=True)
        pip("download", "--no-deps", "--no-binary", name, "--dest", home / "download", suite.requirement)
        [archive] = (home / "download").iterdir()
        shutil.unpack_archive(archive, home / "source")
        install(home / "venv", archive, *suite.needs)
        (home / "ready").touch()
    [source] = [path for path in (home / "source").iterdir() if path.is_dir() and path.suffix != ".tmp"]
    return source, home / "venv/bin/python"


def outcomes(run):
    found = collections.defaultdict(list)
    for report in run.reports:
        found[report["nodeid"]].append((report["when"], report["outcome"], report["wasxfail"] is not None))
    return found


@contextlib.contextmanager
def database_port(suite):
    if suite.database is None:
        yield ""
        return
    with services.postgresql() as (port, _):
        for worker in ("gw0", "gw1"):
            subprocess.run(["createdb", "-h", "127.0.0.1", "-p", str(port), "-U", "app", worker], check=True)
        yield str(port)


def check(name, suite, work, modes, kind):
    prepare(name, suite, work)
    for it in (work / name / "empty", home := work / name / "home"):
        it.mkdir(exist_ok=True)
    with database_port(suite) as port, contextlib.closing(Caller(kind, work, home)) as caller:
        subprocess.run(["chown", "-hR", str(caller.uid), work / name], check=True)
        return compare(name, suite, work, modes, port, caller)


def compare(name, suite, work, modes, port, caller):
    source, python = prepare(name, suite, work)
    folder = source if suite.in_source else work / name / "empty"
    env = {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    env["PYTEST_SUITE_VARIABLES"] = json.dumps(
        {k: it.replace("PORT", port) for k, it in (suite.database or {}).items()}
    )

    def run(*arguments):
        plugins = ["support.suite_variables", "xdist.plugin", *suite.plugins]
        return differential.run(
            folder, *suite.arguments, *arguments, plugins=plugins, env=env, python=[python], caller=caller
        )

    plain = run()
    expected = outcomes(plain)
    print(f"{source.name}, plain: {plain.output.splitlines()[-1]}", flush=True)
    agrees = bool(expected)
    for mode in modes:
        # A jailed worker sets its fixtures up inside, where nobody has seen what they connect to.
        settings = [*suite.settings, *["--jail-connect=PORT"] * bool(port and "worker" in mode)]
        jailed = run(*mode.split(), *(it.replace("PORT", port) for it in settings))
        found = outcomes(jailed)
        different = sorted(test for test in {*expected, *found} if expected.get(test) != found.get(test))
        unexplained = [test for test in different if test not in suite.dependent]
        print(
            f"  {mode}: {len(found) - len(different)} of {len(expected)} the same, {len(jailed.jails)} jailed"
        )
        for test in different[:20]:
            print(
                f"    {test}: {found.get(test)}" + ("" if test in unexplained else " (needs an earlier test)")
            )
        if unexplained or not jailed.jails:
            agrees = False
            log = work / name / f"{mode.replace(' ', '')}.log"
            log.write_text(jailed.output)
            print(f"    output: {log}", flush=True)
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "pytest-jail-suites"))
    parser.add_argument("projects", nargs="*", metavar="PROJECT", help=", ".join(SUITES))
    parser.add_argument("--mode", action="append", help=f"pytest's flags; default: each of {MODES}")
    parser.add_argument("--rootless", action="store_true", help="as root on cgroup v1: run as another user")
    arguments = parser.parse_args()
    restore_signals()
    kind = "rootless" if arguments.rootless else "root"
    if unknown := set(arguments.projects) - set(SUITES):
        parser.error(f"unknown project: {', '.join(sorted(unknown))}")
    results = [
        check(name, SUITES[name], arguments.work.resolve(), arguments.mode or MODES, kind)
        for name in arguments.projects or SUITES
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
