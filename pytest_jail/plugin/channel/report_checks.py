"""A report as it leaves a jail, and the checks on it as it arrives."""

from collections.abc import Callable
from typing import Any

import pytest

from pytest_jail.internals import reports
from pytest_jail.internals.reports import SUBTEST_CONTEXT, SUBTEST_KIND
from pytest_jail.plugin.compat import known
from pytest_jail.plugin.plain.shapes import Either, Names, conform, is_plain
from pytest_jail.sandbox.channel import Garbled

_LONGEST_SECONDS = 10**8
_STYLE = frozenset({"long", "short", "line", "no", "native", "value", "auto"})
_PLACE = Either(None, {"path": str, "lineno": Either(int, None), "message": str})
_ENTRY = Either(
    {
        "type": frozenset({"ReprEntry"}),
        "data": {
            "lines": [str],
            "reprfuncargs": Either(None, {"args": [(str, str)]}),
            "reprlocals": Either(None, {"lines": [str]}),
            "reprfileloc": _PLACE,
            "style": _STYLE,
        },
    },
    {"type": frozenset({"ReprEntryNative"}), "data": {"lines": [str]}},
)
_TRACEBACK = {"reprentries": [_ENTRY], "extraline": Either(None, str), "style": _STYLE}
_FAILURE = {
    "reprcrash": _PLACE,
    "reprtraceback": _TRACEBACK,
    "sections": [(str, str, frozenset("-=_~+*#"))],
    "chain": Either(None, [(_TRACEBACK, _PLACE, Either(None, str))]),
}
_SKIP = (str, int, str)
_FIELDS: dict[str, object] = {
    "outcome": frozenset({"passed", "failed", "skipped", *known.OTHER_OUTCOMES}),
    "when": frozenset({"setup", "call", "teardown"}),
    "longrepr": Either(None, str, _SKIP, _FAILURE),
    "sections": [(str, str)],
    "duration": float,
    "start": float,
    "stop": float,
    "keywords": Names(int),
    "user_properties": [(object, object)],
    "wasxfail": str,
    "result": None,
    "$report_type": frozenset({"TestReport", "CollectReport"}),
    SUBTEST_KIND: frozenset({"SubTestReport"}),
    SUBTEST_CONTEXT: {"msg": Either(None, str), "kwargs": Names(object)},
    "_pdbshown": bool,
    **known.REPORT_FIELDS,
}
#: Attributes that say whose report it is, or that pytest and xdist give a meaning of their own.
_RESERVED = {
    *dir(pytest.TestReport),
    *("self", "_id", "_nodeid", "nodeid", "location", "node", "context", "call", "jail"),
    *("item_index", "worker_id", "testrun_uid"),
}


_STANDARD = frozenset(("outcome", "longrepr", "when", "sections", "duration", "start", "stop"))


def serialize(config: pytest.Config, report: pytest.TestReport, *, with_keywords: bool) -> dict[str, object]:
    """In a jail: a report as ``rebuild_report`` takes it, without what pytest already knows."""
    attributes = vars(report)
    if report.longrepr is not None or type(report) is not pytest.TestReport:
        attributes = config.hook.pytest_report_to_serializable(config=config, report=report)
        if type(attributes["longrepr"]) not in (dict, tuple, type(None)):
            attributes["longrepr"] = str(attributes["longrepr"])
        if context := attributes.get(SUBTEST_CONTEXT):
            context["kwargs"] = {
                key: it if is_plain(it) else repr(it) for key, it in context["kwargs"].items()
            }
    data = {
        name: value
        for name, value in attributes.items()
        if name in _STANDARD or (name not in ("keywords", "user_properties") and _may_cross(name, value))
    }
    if with_keywords:
        data["keywords"] = dict.fromkeys(map(str, report.keywords), 1)
    if report.user_properties:
        data["user_properties"] = [
            [part if is_plain(part) else str(part) for part in pair] for pair in report.user_properties
        ]
    return data


def rebuild_report(
    config: pytest.Config, data: object, identity: dict[str, Any], colours: bool, expand: Callable[[str], str]
) -> pytest.TestReport:
    """``expand`` gives the text that a section stands for. Raises Garbled."""
    fields = checked_report(data, colours)
    if "when" not in fields:
        raise Garbled("a report of the wrong kind")
    fields["sections"] = [(title, expand(text)) for title, text in fields.get("sections", ())]
    fields |= identity | {"keywords": fields["keywords"] or identity["keywords"]}
    if fields.keys().isdisjoint(("$report_type", SUBTEST_KIND)):
        if type(fields["longrepr"]) is dict:
            raise Garbled("a traceback in a report of no known kind")
        return pytest.TestReport(**fields)
    fields["nodeid"] = str(fields["nodeid"])
    report = config.hook.pytest_report_from_serializable(config=config, data=fields)
    if not isinstance(report, pytest.TestReport):
        raise Garbled("a report of no known kind")
    vars(report).pop("$report_type", None)
    if SUBTEST_CONTEXT in fields and hasattr(report, "context"):
        reports.keep_subtest_parameters(report, fields[SUBTEST_CONTEXT]["kwargs"])
    return report


def _may_cross(name: str, value: object) -> bool:
    """Whether ``checked_report`` would take this attribute, which a plugin put on a report."""
    try:
        conform(value, _FIELDS.get(name, object))
    except Garbled:
        return False
    return name in _FIELDS or _is_free(name)


def _is_free(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("__") and name not in _RESERVED


def checked_report(data: object, colours: bool = False) -> dict[str, Any]:
    """A clean copy of what ``pytest_report_to_serializable`` made, with no identity. Raises Garbled.

    The caller adds ``nodeid`` and ``location``. Plugins' own attributes pass if they are plain data.
    """
    if type(data) is not dict:
        raise Garbled("a report that is not a map")
    report = {
        name: conform(value, _FIELDS.get(name, object), colours)
        for name, value in data.items()
        if name in _FIELDS or _is_free(name)
    }
    collected = report.get("$report_type") == "CollectReport"
    for name in ("outcome", "longrepr", "result") if collected else ("outcome", "longrepr", "when"):
        if name not in report:
            raise Garbled(f"a report with no {name}")
    if collected and "when" in report:
        raise Garbled("a collection report with a test's phase")
    if (SUBTEST_KIND in report) != (SUBTEST_CONTEXT in report):
        raise Garbled("half of a subtest's report")
    if SUBTEST_KIND in report and report.get("when") != "call":
        raise Garbled("a subtest's report that is not a call's")
    longrepr = report["longrepr"]
    if report["outcome"] == "skipped" and "wasxfail" not in report and type(longrepr) is not tuple:
        raise Garbled("a skip with no reason")
    if report["outcome"] == "failed" and longrepr is None:
        report["longrepr"] = "failed, with no reason given"
    if type(longrepr) is str and "reprcrash" in longrepr and "reprtraceback" in longrepr:
        # pytest would take this text for a serialised traceback.
        report["longrepr"] = longrepr.replace("reprcrash", "repr_crash")
    if type(longrepr) is tuple and {"reprcrash", "reprtraceback"} <= set(longrepr):
        raise Garbled("a skip that poses as a traceback")
    if not collected:
        report.setdefault("keywords", {})
        report["duration"] = min(max(report.get("duration", 0), 0), _LONGEST_SECONDS)
    return report
