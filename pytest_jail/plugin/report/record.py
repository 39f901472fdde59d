"""What a jail's end leaves on a test's report: ``report.jail``, plain data that xdist can carry.

Every record has ``verdict`` and ``message``. The rest is there only if someone will read it.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pytest

from pytest_jail import judging
from pytest_jail.errors import JailError
from pytest_jail.internals import fixtures
from pytest_jail.plugin.compat import known
from pytest_jail.plugin.config import options
from pytest_jail.plugin.report import budgets
from pytest_jail.text import printable
from pytest_jail.verdicts import Evidence, Outcome, Verdict

if TYPE_CHECKING:
    from pytest_jail.sandbox.layers.changes import Mark
    from pytest_jail.sandbox.open_jail import OpenJail

MOST_CHANGES = 10_000
_MOST_DISCARDED = 6
_KEY = pytest.StashKey["Recorder"]()
_UNEVENTFUL_KEYS = frozenset(("verdict", "message", "route", "reason", "shared", "holds", "is_first"))
_uneventful: dict[tuple[object, ...], dict[str, Any]] = {}


def compact(record: dict[str, Any]) -> dict[str, Any]:
    """One object for each of the commonest records, since pytest keeps every report until the run ends."""
    if record["verdict"] == Verdict.OK and record.keys() <= _UNEVENTFUL_KEYS:
        return _uneventful.setdefault(tuple(record.items()), record)
    return record


def recorder_of(config: pytest.Config) -> Recorder:
    if _KEY not in config.stash:
        config.stash[_KEY] = Recorder(config)
    return config.stash[_KEY]


def check_update(item: pytest.Item, jail: OpenJail) -> None:
    """Raise JailError if the test was to update its snapshots, and wrote files that stay in its jail."""
    from pytest_jail.plugin.files.shown import view_of

    flag = view_of(item.config).plugin_files.update_flag(item)
    if flag and (paths := recorder_of(item.config).discarded(jail)):
        raise JailError(
            f"{flag} cannot bring these files out of the jail: {printable(', '.join(paths))}. Only data in a "
            "folder that is named for snapshots, or after the test's file, comes out. "
            "Fix: run with --jail-off."
        )


def attach(
    config: pytest.Config,
    report: pytest.TestReport,
    outcome: Outcome,
    jail: OpenJail | None,
    findings: Mapping[str, object] = {},
) -> None:
    """Put the verdict on the report that carries it. Call it while ``jail``, if any, is open.

    Set the report's outcome and text first: a failed test's files are kept.
    """
    failure = None
    if report.failed:
        # Rendering a traceback is slow, and only being throttled makes the text matter.
        failure = report.longreprtext if outcome.verdict is Verdict.THROTTLED else "failed"
    recorder = recorder_of(config)
    record = vars(report)["jail"] = recorder.record(report.nodeid, outcome, failure, jail, findings)
    if report.passed and jail:
        reasons = [*recorder.baseline.growth(report.nodeid, outcome.usage.peak_memory_bytes)]
        reasons += budgets.untidiness(record if jail.settings.strict else {})
        if reasons:
            judging.fail(report, AssertionError(), printable("\n".join(reasons)))


class _Known:
    """For a jail that tests share: its files as the last test left them, and those named so far."""

    def __init__(self) -> None:
        self.mark: Mark | None = None
        self.old_temporary: set[str] = set()
        self.discarded: set[str] = set()

    def is_stale(self, path: str) -> bool:
        return path in self.old_temporary or path.rpartition("/")[2].startswith(known.BY_PRODUCTS)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._project = str(config.rootpath).rstrip("/") + "/"
        self._keep = options.flag_path(config, "keep")
        self._lists_changes = config.option.jail_report is not None
        wanted = (config.option.jail_report, config.option.jail_usage, options.has_junit_properties(config))
        self._has_figures = any(wanted)
        self.baseline = budgets.Baseline(config)
        #: What each wide fixture has added to pytest's memory, until a record takes it along.
        self.fixtures: dict[str, int] = {}
        self._known = dict["OpenJail", _Known]()

    def record(
        self,
        nodeid: str,
        outcome: Outcome,
        failure: str | None,
        jail: OpenJail | None,
        findings: Mapping[str, object] = {},
    ) -> dict[str, Any]:
        """``failure`` is the text of the test's failure, if it failed."""
        record: dict[str, Any] = {"verdict": outcome.verdict.value, "message": outcome.message, **findings}
        if outcome.verdict is not Verdict.OK:
            # Being throttled is not why a test failed, unless its failure says so.
            is_cause = failure is None or failure.startswith(outcome.message)
            record["decisive"] = is_cause or outcome.verdict is not Verdict.THROTTLED
        record |= _evidence(outcome.evidence)
        if self.fixtures:
            record["fixtures"], self.fixtures = self.fixtures, {}
        if self._has_figures:
            record["limits"] = {name: it for name, it in outcome.limits._asdict().items() if it is not None}
            record["usage"] = outcome.usage._asdict()
        if outcome.leaked_processes or self._lists_changes:
            record["leaked_processes"] = list(outcome.leaked_processes)
        if self._lists_changes:
            record["changes"] = []
        if jail is not None:
            try:
                self._add_files(record, nodeid, failure is not None, jail)
            except (JailError, OSError) as error:
                record["trouble"] = f"cannot list or keep the test's files: {error}"
        return compact(record)

    def _add_files(self, record: dict[str, Any], nodeid: str, failed: bool, jail: OpenJail) -> None:
        if (jail.spec.settings.scope != "worker" or jail.settings.strict) and (
            discarded := self.discarded(jail)
        ):
            record["discarded"] = discarded
        if self._lists_changes:
            from pytest_jail.sandbox.layers.changes import changes

            known = self._about(jail)
            found = changes(jail, known.mark, MOST_CHANGES + 1, skip=known.is_stale)
            record["changes"] = [{"path": _utf8(it.path), "kind": it.kind} for it in found[:MOST_CHANGES]]
            if len(found) > MOST_CHANGES:
                record["changes_truncated"] = True
        if failed and self._keep:
            from pytest_jail.plugin.files.keep import keep_files

            known = self._about(jail)
            if kept := keep_files(jail, nodeid, self._keep, known.mark, known.is_stale):
                record["kept"] = _utf8(kept)
        if jail.spec.adjustable:  # as only a jail for several tests is
            self.start_anew(jail)

    def _about(self, jail: OpenJail) -> _Known:
        for closed in [it for it in self._known if it.is_closed]:
            del self._known[closed]
        return self._known.setdefault(jail, _Known())

    def start_anew(self, jail: OpenJail) -> None:
        """What the jail holds now is not the next test's doing."""
        if not (self._lists_changes or self._keep):
            return
        from pytest_jail.sandbox.layers.changes import mark

        known = self._about(jail)
        base, old = self._base_temp(), known.old_temporary

        def skip(path: str) -> bool:
            # Looking into every earlier tmp_path after each test would take quadratic time.
            if path not in old and path.rpartition("/")[0] == base:
                old.add(path)
            return known.is_stale(path)

        known.mark = mark(jail, skip=skip)

    def _base_temp(self) -> str | None:
        given = self._config.option.basetemp
        return fixtures.base_temp(self._config) or (given and os.path.realpath(given))

    def discarded(self, jail: OpenJail) -> list[str]:
        """A few of the project's files that the jail has changed, and that were not yet named."""
        for overlay in jail.overlays():
            target = overlay.target + "/"
            is_project = self._project.startswith(target) or target.startswith(self._project)
            if is_project and overlay.target != "/" and _has_files(overlay.upper):
                break
        else:
            return []
        from pytest_jail.plugin.files.shown import view_of
        from pytest_jail.sandbox.layers.changes import changes

        view, named = view_of(self._config), self._about(jail).discarded
        base, copied = self._base_temp(), {*view.plugin_files.copied_from(jail), *view.carried_files}

        def skip(path: str) -> bool:
            if not path.startswith(self._project):
                return not self._project.startswith(f"{path}/")
            is_by_product = path.rpartition("/")[2].startswith(known.BY_PRODUCTS)
            return path in named or path in copied or path == base or is_by_product

        found = changes(jail, limit=MOST_CHANGES, skip=skip)
        paths = [it.path for it in found if not (it.kind == "deleted" and jail.predates(it.path))]
        named.update(paths)
        inside = [path.removeprefix(self._project) for path in paths if path.startswith(self._project)]
        return [_utf8(path) for path in inside[:_MOST_DISCARDED]]


def _evidence(evidence: Evidence) -> dict[str, object]:
    found: dict[str, object] = {}
    if evidence.threads:
        found["stack"] = [
            {"file": _utf8(printable(it.file)), "line": it.line, "function": it.function}
            for it in evidence.threads[0]
        ]
    if evidence.memory:
        found["memory"] = evidence.memory._asdict()
    return found | ({"subprocess": evidence.subprocess} if evidence.subprocess else {})


def _has_files(directory: int) -> bool:
    from pytest_jail.sandbox.images.safe_files import list_directory

    try:
        return not all(name.startswith(known.BY_PRODUCTS) for name in list_directory(directory))
    except PermissionError:
        return True


def _utf8(path: str) -> str:
    """xdist cannot carry the surrogates that stand for a file name's stray bytes."""
    return os.fsencode(path).decode(errors="backslashreplace")
