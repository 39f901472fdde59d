"""The table of other plugins: what each may do in a jail, and what must be carried out for it.

A plugin that is not listed gets the slowest path, and its records are watched: see losses/changed_records.py.
"""

import os
from collections.abc import Mapping
from enum import IntEnum
from types import ModuleType
from typing import NamedTuple

import pluggy
import pytest

from pytest_jail.plugin.plain.shapes import Either
from pytest_jail.settings import Settings


class Route(IntEnum):
    """How a test's process comes about. Each is faster than the one before, and skips more."""

    #: Forked from pytest itself, part-way through the test's setup.
    DIRECT = 0
    #: Forked ahead from an idle copy of pytest, which has missed the hooks of the tests in between.
    AHEAD = 1
    #: Forked ahead within the call hook. No other hook runs for a test that passes in silence.
    IN_CALL = 2

    def __str__(self) -> str:
        return ("forked directly", "forked ahead", "forked in the call hook")[self]


class Files(NamedTuple):
    """Files that a plugin writes during a test, and that are copied out of the jail: see written_files.py."""

    #: Options that name a folder for the plugin's output.
    folders: tuple[str, ...] = ()
    #: The fixtures, or with ``@`` the marks, by which a test uses the plugin's snapshots or database.
    used_by: tuple[str, ...] = ()
    #: Options by which the user asks for snapshots to be replaced.
    updates: tuple[str, ...] = ()
    #: The plugin writes a missing snapshot without being asked.
    creates: bool = False
    #: The name of a folder in which the plugin keeps a database from run to run.
    database: str | None = None


class Known(NamedTuple):
    name: str
    #: The top-level packages that hold its hooks.
    packages: str
    #: The fastest route with which its hooks give the same results.
    route: Route = Route.DIRECT
    #: Options with which it needs the direct route all the same.
    direct_with: tuple[str, ...] = ()
    #: ``"outside"`` or ``"inside"``, if its per-test hooks must run on only that side of a jail.
    side: str | None = None
    #: A module of this package and a class in it, to carry its records out.
    adapter: str | None = None
    files: Files | None = None
    #: Options that cannot work beside a jailed test, and those that only a jailed worker rules out.
    refused: tuple[str, ...] = ()
    refused_in_worker: tuple[str, ...] = ()
    #: The shapes of attributes that it puts on reports and later trusts.
    report_fields: Mapping[str, object] = {}
    #: Outcomes that it gives to a report of an attempt that is tried again.
    outcomes: tuple[str, ...] = ()
    #: An attribute by which it counts an item's attempts where the test can see it.
    attempt_counter: str | None = None
    #: The beginnings of its keys in xdist's ``workeroutput``, where the controller would act on a forgery.
    trusted_output: tuple[str, ...] = ()
    #: The beginnings of the names of files that it leaves in the project, and that nobody misses.
    by_products: tuple[str, ...] = ()
    #: It keeps records that no adapter carries, so they are watched like an unknown plugin's.
    watched: bool = False


AHEAD, IN_CALL = Route.AHEAD, Route.IN_CALL
_HTML_EXTRA = {
    "name": Either(None, str),
    "format_type": str,
    "content": object,
    "mime_type": Either(None, str),
    "extension": Either(None, frozenset({"json", "txt", "png", "jpg", "jpeg", "gif", "svg", "mp4", "webm"})),
}
_BENCHMARK_RESULTS = (
    "--benchmark-compare-fail",
    "--benchmark-json",
    "--benchmark-save",
    "--benchmark-autosave",
)
_REGRESSION_FIXTURES = tuple(
    f"{kind}_regression" for kind in ("data", "dataframe", "file", "image", "ndarrays", "num")
)

TABLE = (
    Known("pytest", "_pytest", IN_CALL, direct_with=("--pdb", "--trace", "--setup-show", "--setup-only")),
    Known("pytest-jail", "pytest_jail", IN_CALL, side="outside"),
    # A worker's plugin is sent as source, and runs under execnet's name for that.
    Known("pytest-xdist", "xdist __channelexec__", IN_CALL),
    Known("allure-pytest", "allure_pytest", adapter="allure.Allure", files=Files(folders=("--alluredir",))),
    Known("anyio", "anyio", IN_CALL),
    Known("flaky", "flaky"),
    Known(
        "hypothesis",
        "_hypothesis_pytestplugin",
        IN_CALL,
        files=Files(used_by=("@hypothesis",), database=".hypothesis/examples"),
        report_fields={"_hypothesis_stats": str},
        by_products=(".hypothesis",),
    ),
    Known(
        "inline-snapshot",
        "inline_snapshot",
        AHEAD,
        adapter="inline_snapshot.InlineSnapshot",
        refused_in_worker=("--inline-snapshot",),
    ),
    Known("pytest-asyncio", "pytest_asyncio", IN_CALL),
    Known("pytest-bdd", "pytest_bdd", adapter="simple_adapters.Bdd", refused_in_worker=("--cucumberjson",)),
    Known(
        "pytest-benchmark",
        "pytest_benchmark",
        AHEAD,
        adapter="benchmark.Benchmark",
        refused=("--benchmark-cprofile-dump",),
        refused_in_worker=_BENCHMARK_RESULTS,
    ),
    Known("pytest-codspeed", "pytest_codspeed", refused=("--codspeed",)),
    Known("pytest-cov", "pytest_cov", IN_CALL, trusted_output=("cov_",), by_products=(".coverage",)),
    Known("pytest-csv", "pytest_csv"),
    Known("pytest-custom-exit-code", "pytest_custom_exit_code"),
    Known("pytest-dependency", "pytest_dependency"),
    Known("pytest-django", "pytest_django"),
    Known("pytest-forked", "pytest_forked", IN_CALL),
    Known("pytest-github-actions-annotate-failures", "pytest_github_actions_annotate_failures", AHEAD),
    Known("pytest-golden", "pytest_golden", files=Files(used_by=("golden",), updates=("--update-goldens",))),
    Known(
        "pytest-html", "pytest_html", AHEAD, report_fields={"extra": [_HTML_EXTRA], "extras": [_HTML_EXTRA]}
    ),
    Known(
        "pytest-insta",
        "pytest_insta",
        adapter="simple_adapters.Insta",
        files=Files(used_by=("snapshot",), updates=("--insta=update",), creates=True),
        refused=("--insta=record", "--insta=review"),
    ),
    Known("pytest-instafail", "pytest_instafail", AHEAD),
    Known("pytest-json-ctrf", "ctrf"),
    Known("pytest-json-report", "pytest_jsonreport"),
    Known("pytest-lazy-fixtures", "pytest_lazy_fixtures"),
    Known(
        "pytest-memray",
        "pytest_memray",
        adapter="memray.Memray",
        files=Files(folders=("--memray-bin-path",)),
        refused_in_worker=("--memray",),
    ),
    Known("pytest-metadata", "pytest_metadata", IN_CALL),
    Known("pytest-mock", "pytest_mock", IN_CALL),
    Known(
        "pytest-mpl",
        "pytest_mpl",
        files=Files(folders=("--mpl-generate-path", "--mpl-results-path")),
        refused=("--mpl-generate-hash-library", "--mpl-generate-summary", "--mpl-results-always"),
    ),
    Known("pytest-playwright", "pytest_playwright", files=Files(folders=("--output",))),
    Known("pytest-profiling", "pytest_profiling", refused=("--profile", "--profile-svg")),
    Known("pytest-randomly", "pytest_randomly", AHEAD),
    Known(
        "pytest-recording",
        "pytest_recording",
        files=Files(used_by=("@vcr",), updates=("--record-mode",), creates=True),
    ),
    Known(
        "pytest-regressions",
        "pytest_regressions",
        files=Files(
            folders=("--regression-artifacts",),
            used_by=_REGRESSION_FIXTURES,
            updates=("--force-regen", "--regen-all"),
            creates=True,
        ),
    ),
    Known(
        "pytest-regtest",
        "pytest_regtest",
        adapter="simple_adapters.Regtest",
        files=Files(used_by=("regtest", "regtest_all", "snapshot"), updates=("--regtest-reset",)),
    ),
    Known("pytest-reportlog", "pytest_reportlog", AHEAD),
    Known(
        "pytest-rerunfailures",
        "pytest_rerunfailures",
        IN_CALL,
        direct_with=("--reruns",),
        side="outside",
        report_fields={"rerun": int},
        outcomes=("rerun",),
        attempt_counter="execution_count",
    ),
    Known(
        "pytest-retry", "pytest_retry", side="inside", adapter="simple_adapters.Retry", outcomes=("retried",)
    ),
    Known(
        "pytest-snapshot",
        "pytest_snapshot",
        files=Files(used_by=("snapshot",), updates=("--snapshot-update",)),
    ),
    Known("pytest-split", "pytest_split"),
    Known("pytest-subtests", "pytest_subtests", AHEAD),
    Known("pytest-sugar", "pytest_sugar", AHEAD),
    Known("pytest-testmon", "testmon", refused=("--testmon", "--testmon-noselect", "--testmon-forceselect")),
    Known("pytest-timeout", "pytest_timeout", IN_CALL),
    Known(
        "pytest-vcr",
        "pytest_vcr",
        files=Files(used_by=("@vcr", "vcr"), updates=("--vcr-record",), creates=True),
    ),
    Known("snapshottest", "snapshottest", refused=("--snapshot-update",), watched=True),
    Known(
        "syrupy",
        "syrupy",
        AHEAD,
        adapter="syrupy.Syrupy",
        refused_in_worker=("--snapshot-update", "--snapshot-update-new-only"),
        trusted_output=("syrupy_",),
    ),
)
_BY_PACKAGE = {package: row for row in TABLE for package in row.packages.split()}

REPORT_FIELDS = {name: shape for row in TABLE for name, shape in row.report_fields.items()}
OTHER_OUTCOMES = frozenset(word for row in TABLE for word in row.outcomes)
TRUSTED_OUTPUT = tuple(start for row in TABLE for start in row.trusted_output)
#: Python, pytest and plugins write these by themselves, and nobody misses them.
BY_PRODUCTS = ("__pycache__", ".pytest_cache", *(start for row in TABLE for start in row.by_products))
ATTEMPT_COUNTERS = tuple(row.attempt_counter for row in TABLE if row.attempt_counter)


def package_of(thing: object) -> str:
    """The top-level package of a module, function, class or instance."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0]


def row_of(thing: object) -> Known | None:
    return _BY_PACKAGE.get(package_of(thing))


def plugin_name(config: pytest.Config, method: pluggy.HookImpl) -> str:
    """What a user knows the plugin by."""
    if row := row_of(method.function):
        return row.name
    if os.path.isabs(method.plugin_name):
        return os.path.relpath(method.plugin_name, config.rootpath)
    return str(method.function.__module__)


def loaded(config: pytest.Config) -> list[Known]:
    packages = set(map(package_of, config.pluginmanager.get_plugins()))
    return [row for row in TABLE if packages.intersection(row.packages.split())]


def given(config: pytest.Config, options: tuple[str, ...]) -> list[str]:
    """Those of the options that this run has, each ``--flag`` or ``--flag=value``."""
    found = []
    for option in options:
        flag, _, wanted = option.partition("=")
        value = config.getoption(flag, None)
        if value == wanted if wanted else value and value not in ("none", "disable"):
            found.append(option)
    return found


def refuse_options(config: pytest.Config, worker: Settings | None = None) -> None:
    """Raise UsageError if the run has an option whose work would be lost with the jails.

    ``worker`` gives the settings of the workers' jails, if there are such.
    """
    writes_to_host = worker and any(mount.writable for mount in worker.mounts or ())
    for row in loaded(config):
        if options := given(config, row.refused):
            raise pytest.UsageError(
                f"{options[0]}: {row.name} needs what tests leave in pytest's memory, which a jailed test "
                "cannot change. Fix: add --jail-off to this run."
            )
        updates = row.files.updates if row.files and not writes_to_host else ()
        if worker and (options := given(config, (*row.refused_in_worker, *updates))):
            raise pytest.UsageError(
                f"{options[0]}: {row.name}'s results cannot be carried out of a jailed worker. "
                "Fix: add --jail-scope=test to this run."
            )
