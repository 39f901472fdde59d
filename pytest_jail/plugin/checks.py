"""Checks on the data that comes from a jail: known shapes only, and text that is harmless to show.

A shape is ``str``, ``int``, ``float``, ``bool``, ``bytes`` or None; ``[shape]`` for a list of any
length; a tuple of shapes; a dict of shapes, whose keys must all be there; a frozenset of the
allowed words; ``Either(...)``; ``Names(shape)``; ``Raw``; or ``object`` for any plain value.
"""

import re
import sys
from typing import Any

import pytest

from pytest_jail.plugin.channel import Garbled
from pytest_jail.text import printable

MAX_DEPTH = 32
_LARGEST = 2**53
_LONGEST_SECONDS = 10**8
#: Colour and weight, which pytest itself puts in diffs and logs. Not 8, which conceals text.
_RENDITION = r"[34]8;5;\d{1,3}|[34]8;2(?:;\d{1,3}){3}|0?[0-47]|2[2-47]|[349][0-79]|10[0-7]"
COLOUR = rf"\x1b\[(?:(?:{_RENDITION})(?:;|(?=m))){{0,8}}m"
_COLOURS = re.compile(f"({COLOUR})")


class Either:
    """The first of these shapes whose outer type is the value's."""

    def __init__(self, *shapes: object) -> None:
        self.shapes = shapes


class Names:
    """A dict from any text to values of one shape."""

    def __init__(self, shape: object) -> None:
        self.shape = shape


class Raw:
    """Text that is never shown, and so is left as it is."""


def harmless(text: str, colours: bool = False) -> str:
    """The text with its escapes spelled out, except for colours where pytest is using them."""
    if text.isascii() and text.isprintable():
        return text
    if not colours or "\x1b" not in text:
        return printable(text)
    parts = _COLOURS.split(text)
    parts[::2] = map(printable, parts[::2])
    return "".join(parts)


def conform(value: Any, shape: Any, colours: bool = False) -> Any:
    """A clean copy of a value that has the shape. Raises Garbled for any other."""
    kind, form = type(value), type(shape)
    if shape is str and kind is str:
        return harmless(value, colours)
    if (shape is int and kind is int) or (shape is float and kind in (int, float)):
        if -_LARGEST < value < _LARGEST:
            return value
    elif shape is kind or (shape is Raw and kind is str) or (shape is None and value is None):
        return value
    elif shape is object:
        return plain(value, colours)
    elif form is frozenset and kind is str and value in shape:
        return sys.intern(value)
    elif form is list and kind in (list, tuple):
        return [conform(item, shape[0], colours) for item in value]
    elif form is tuple and kind in (list, tuple) and len(value) == len(shape):
        return tuple([conform(item, part, colours) for item, part in zip(value, shape, strict=True)])
    elif form is dict and kind is dict and value.keys() == shape.keys():
        return {key: conform(value[key], part, colours) for key, part in shape.items()}
    elif form is Names and kind is dict:
        return {conform(key, str): conform(item, shape.shape, colours) for key, item in value.items()}
    elif form is Either:
        for alternative in shape.shapes:
            try:
                return conform(value, alternative, colours)
            except Garbled:
                continue
    raise Garbled(f"a value of type {kind.__name__} that does not fit its place")


def plain(value: Any, colours: bool = False, depth: int = 0) -> Any:
    """A clean copy of None, numbers, text and bytes, in lists, tuples and dicts with text keys."""
    kind = type(value)
    if kind is str:
        return harmless(value, colours)
    if value is None or kind in (bool, float, bytes) or (kind is int and -(2**63) <= value < 2**64):
        return value
    if depth >= MAX_DEPTH:
        raise Garbled(f"a value nested more than {MAX_DEPTH} deep")
    if kind in (list, tuple):
        return kind([plain(item, colours, depth + 1) for item in value])
    if kind is dict:
        return {conform(key, str): plain(item, colours, depth + 1) for key, item in value.items()}
    raise Garbled(f"a value of type {kind.__name__}, which is not plain data")


def is_plain(value: object) -> bool:
    try:
        plain(value)
    except Garbled:
        return False
    return True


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
_HTML_EXTRA = {
    "name": Either(None, str),
    "format_type": str,
    "content": object,
    "mime_type": Either(None, str),
    "extension": Either(None, frozenset({"json", "txt", "png", "jpg", "jpeg", "gif", "svg", "mp4", "webm"})),
}
_FIELDS: dict[str, object] = {
    "outcome": frozenset({"passed", "failed", "skipped", "rerun"}),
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
    "_report_type": frozenset({"SubTestReport"}),
    "_subtest.context": {"msg": Either(None, str), "kwargs": Names(object)},
    "_pdbshown": bool,
    "_hypothesis_stats": str,
    "rerun": int,
    "extra": [_HTML_EXTRA],
    "extras": [_HTML_EXTRA],
}
#: Attributes that say whose report it is, or that pytest and xdist give a meaning of their own.
_RESERVED = {
    *dir(pytest.TestReport),
    *("self", "nodeid", "location", "node", "context", "call", "jail"),
    *("item_index", "worker_id", "testrun_uid"),
}


def may_cross(name: str, value: object) -> bool:
    """Whether ``checked_report`` would take this attribute, which a plugin put on a report."""
    try:
        conform(value, _FIELDS.get(name, object))
    except Garbled:
        return False
    return name in _FIELDS or _is_free(name)


def _is_free(name: object) -> bool:
    return type(name) is str and name.isidentifier() and name[0] != "_" and name not in _RESERVED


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
    if ("_report_type" in report) != ("_subtest.context" in report):
        raise Garbled("half of a subtest's report")
    if "_report_type" in report and report.get("when") != "call":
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
