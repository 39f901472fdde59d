"""What pytest keeps about a test besides its reports."""

import functools
from collections.abc import Callable
from typing import Any

import pytest

from pytest_jail.internals import private

Section = tuple[str, str, str]
#: In a serialised subtest's report: its kind, and its message and parameters.
SUBTEST_KIND, SUBTEST_CONTEXT = "_report_type", "_subtest.context"
_KINDS = ("stdout", "stderr", "log")
_AROUND_TESTS = ("dispatch", "attempt", "run", "fast", "sharing", "holdings", "losses", "channel")
_OWN_FRAMES = tuple(f"pytest_jail.{it}" for it in ("internals", *(f"plugin.{it}" for it in _AROUND_TESTS)))


def sections(item: pytest.Item) -> list[Section]:
    """The item's own list of (phase, kind, text), from which its reports' sections are made."""
    return item._report_sections


def add_before(item: pytest.Item, when: str, kind: str, text: str) -> None:
    """Put text at the start of one of the item's sections, which is made if there is none."""
    known = sections(item)
    if at := [index for index, it in enumerate(known) if it[:2] == (when, kind)]:
        known[at[-1]] = (when, kind, text + "\n" * (kind == "log") + known[at[-1]][2])
    elif text:
        later = _KINDS[_KINDS.index(kind) + 1 :]
        place = next(
            (index for index, it in enumerate(known) if it[0] == when and it[1] in later), len(known)
        )
        known.insert(place, (when, kind, text))


def failed_subtests(item: Any, more: int = 0) -> int:
    """How many of the item's subtests have failed, after adding ``more``."""
    counts = item.config.stash.get(private("subtests").failed_subtests_key, None)
    if counts is None:
        return 0
    key = node_id(item)
    counts[key] += more
    return int(counts[key])


def keep_subtest_parameters(report: Any, parameters: dict[str, object]) -> None:
    """Undo the second ``repr`` that they get when a report is rebuilt from data."""
    object.__setattr__(report.context, "kwargs", parameters)


def node_id(item: Any) -> Any:
    """What reports and plugins know the item by: a string until pytest 9.2."""
    return item.id if hasattr(pytest.Item, "id") else item.nodeid


def junit(config: pytest.Config) -> Any:
    """The JUnit writer, or None."""
    return config.stash.get(private("junitxml").xml_key, None)


def junit_case(item: pytest.Item) -> Any:
    return junit(item.config).node_reporter(node_id(item))


def stray_exceptions(config: pytest.Config) -> Callable[[], bool]:
    """A function that tells whether pytest holds unraisable or threads' exceptions to report."""
    keys = (
        private("unraisableexception").unraisable_exceptions,
        private("threadexception").thread_exceptions,
    )
    return functools.partial(any, [config.stash[key] for key in keys if key in config.stash])


def unraisable_exceptions(config: pytest.Config) -> Any:
    """pytest's queue of them, or an empty list if its plugin is off."""
    return config.stash.get(private("unraisableexception").unraisable_exceptions, [])


def report_unraisable(config: pytest.Config) -> None:
    """Warn of each one in the queue. Raises those that the filters make errors."""
    __tracebackhide__ = True
    private("unraisableexception").collect_unraisable(config)


def exception_of(item: Any, call: pytest.CallInfo[None]) -> BaseException | None:
    """What ended a phase, before its report is made. A unittest case keeps that to itself until then."""
    info = call.excinfo or next(iter(getattr(item, "_excinfo", None) or ()), None)
    return info.value if info else None


def drop_own_frames(call: pytest.CallInfo[None]) -> None:
    """Unlink this package's frames from a traceback. Merely hidden, they would change how pytest cuts it."""
    entry = call.excinfo.tb if call.excinfo else None
    while entry is not None and (following := entry.tb_next) is not None:
        if str(following.tb_frame.f_globals.get("__name__")).startswith(_OWN_FRAMES):
            entry.tb_next = following.tb_next
        else:
            entry = following


def xfail_reason(item: pytest.Item, error: Exception) -> str | None:
    """The reason of the item's xfail mark, if that expects this error."""
    mark = None if item.config.option.runxfail else private("skipping").evaluate_xfail_marks(item)
    raises = mark and (mark.raises or Exception)
    expects = raises and (raises.matches(error) if hasattr(raises, "matches") else isinstance(error, raises))
    return str(mark.reason) if mark and expects else None


def own_fields(report: pytest.TestReport) -> dict[str, Any]:
    """All but what says whose report it is."""
    return {
        name: it for name, it in vars(report).items() if name not in ("nodeid", "_id", "_nodeid", "location")
    }


def mark_as_shown(report: pytest.TestReport) -> None:
    """The debugger has printed its traceback, so the summary need not."""
    vars(report)["_pdbshown"] = True
