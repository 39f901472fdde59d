"""In a jail of any scope: what a test does and leaves, on its way out to pytest.

Each page that Python touches here is copied, so the path of a passing test does as little as it can.
"""

from __future__ import annotations

__lazy_modules__ = ["pytest_jail.plugin.channel.subprocess_peaks", "pytest_jail.plugin.holdings.stand_ins"]

import contextlib
import posix
import resource
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from pytest_jail import own_jail
from pytest_jail.internals import MODULES, fixtures, reports
from pytest_jail.plugin.channel import messages, relays, standins
from pytest_jail.plugin.channel.link import Link, Message
from pytest_jail.plugin.channel.output import Streams
from pytest_jail.plugin.channel.report_checks import serialize
from pytest_jail.plugin.channel.subprocess_peaks import SubprocessPeaks
from pytest_jail.plugin.compat import pools
from pytest_jail.plugin.compat.coverage import CoverageSender
from pytest_jail.plugin.files.open_files import shared_files
from pytest_jail.plugin.losses.probe import Probe
from pytest_jail.sandbox.processes import last_words

if not own_jail.IS_LENT:
    from pytest_jail.plugin.holdings.stand_ins import StandIns

__tracebackhide__ = True

#: A jail keeps quiet after this many warnings, or copies of captured log records, in one test.
_MOST_COPIES, _MANY_BLOCKS = 100_000, 2048
_USUAL_ATTRIBUTES = vars(pytest.TestReport("", ("", 0, ""), {}, "passed", None, "call")).keys()
leave, _getrusage = posix._exit, resource.getrusage


def serve(link: Link, work: Callable[[], object]) -> NoReturn:
    """Do a jail's work, and end its process."""
    try:
        work()
    except BaseException:
        link.send(messages.Broken(traceback.format_exc()))
    finally:
        leave(0)


class Sender:
    def __init__(self, config: pytest.Config, link: Link, streams: Streams) -> None:
        self._config = config
        self.link = link
        self.streams = streams
        self.probe = Probe(config)
        self.coverage = CoverageSender.start(lambda data: link.send(messages.Coverage(data)))
        self.item: pytest.Item | None = None
        #: How many warnings and log records this test has sent.
        self.copies = 0
        self._keywords = self._marks = self._subprocess_faults = self._blocks = 0
        self._has_complained = False
        self._subprocess_peaks: SubprocessPeaks | None = None
        streams.adopt(self._captured)
        last_words.prepare(streams.stacks_out)
        self.stand_ins: StandIns | None = None
        self._plan = shared_files(config).last_plan

    def _captured(self) -> tuple[str, str]:
        """pytest asks this while a test's error is on its way, and our supervisor may be waiting for that."""
        last_words.complain(self.streams.stacks_out, sys.exc_info()[1])
        return self.link.captured()

    def arrive(self, withheld: frozenset[bytes]) -> None:
        """This process is now the jail's own, and has its variables."""
        last_words.arrive()
        self._subprocess_peaks = SubprocessPeaks() if own_jail.is_monitored else None
        self.probe.watch_variables(withheld)
        if own_jail.folder:
            fixtures.move_base_temp(self._config, f"{own_jail.folder}/tmp/pytest")
        if self._plan and self._plan.replacements:
            self.stand_ins = StandIns(self._plan.replacements)
        if self._plan and (self._plan.thread_pools or "multiprocessing" in MODULES):
            pools.start_afresh(self._plan.thread_pools)

    def divert(self, log_handlers: dict[str, Any]) -> None:
        relays.divert_logs(log_handlers, self._log)
        relays.divert_cache(self._config, lambda *request: self.link.ask(messages.Cache(*request)))

    def begin(self, item: pytest.Item) -> None:
        self.copies = 0
        self.probe.reset()
        self.follow(item)

    def follow(self, item: pytest.Item) -> None:
        """pytest knows this item's keywords and marks as they are now."""
        self.item, self._keywords, self._marks = item, len(item.keywords), len(item.own_markers)

    def warn(self, record: warnings.WarningMessage, *place: Any) -> None:
        self.copies += 1
        if self.copies <= _MOST_COPIES:
            self.link.send(messages.Warned(standins.describe_warning(record), *place))

    def _log(self, handler: str, text: str) -> None:
        if handler == "live":
            self.streams.flush()
            self.link.send_after_output(messages.Logged(handler, text))
        elif handler == "file" or (self.item and self.copies < _MOST_COPIES // 2):
            self.copies += handler == "report"
            self.link.send(messages.Logged(handler, text))

    def before_report(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Making the report looks for files, which must not be taken for the test's."""
        if not self.link.is_mine():  # a process that the test forked has run on past its last line
            self.streams.flush()
            leave(_exit_status(call.excinfo.value if call.excinfo else None))
        reports.drop_own_frames(call)
        error = reports.exception_of(item, call)
        self._has_complained = last_words.complain(self.streams.stacks_out, error)
        self.send_notes(error, whole=error is not None)

    def send_notes(self, error: BaseException | None, *, whole: bool) -> None:
        notes = self.probe.take(error, whole=whole)
        if self.stand_ins and (used := self.stand_ins.take_used()):
            notes["used"] = used
        if self._subprocess_peaks and (peak := self._subprocess_peaks.take()):
            notes["subprocess_peak"] = peak
        if notes:
            self.link.send(messages.Notes(notes))

    def send_expectation(self, item: pytest.Item) -> None:
        """pytest judges kills outside, so it must know of an xfail mark that only the jail has seen."""
        self._marks = len(item.own_markers)
        # A condition that cannot be evaluated is reported by the test's setup.
        with contextlib.suppress(Exception, pytest.fail.Exception):
            found = {name: reports.xfail_reason(item, kind()) for name, kind in messages.KILLS.items()}
            if kills := [name for name, reason in found.items() if reason is not None]:
                self.link.send(messages.Expects(str(found[kills[0]]), kills))

    def send_report(self, report: pytest.TestReport, **left: Any) -> None:
        """``left`` has the other fields of ``messages.Report``, as far as they are not empty."""
        item = self.item
        assert item is not None
        if len(item.own_markers) != self._marks:
            self.send_expectation(item)
        if item.session.shouldstop or item.session.shouldfail:
            self.send_stopping(item.session)
        message: Message
        if left or not self._is_bare_pass(report):
            is_drawn = hasattr(report.longrepr, "toterminal")
            message = messages.Report(self.serialize(report), is_drawn=is_drawn, **left)
        else:
            message = messages.Passed(str(report.when), report.duration, report.start, report.stop)
        self.streams.flush()
        # A subprocess may have been killed for memory. Waiting lets pytest see that, in this very phase.
        faults = _getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        may_be_out = self._has_complained or faults != self._subprocess_faults
        if may_be_out or (report.when == "call" and self.needs_a_look()):
            usage = _getrusage(resource.RUSAGE_SELF)
            self._subprocess_faults, self._blocks = faults, usage.ru_inblock + usage.ru_oublock
            self.link.ask(message)
        else:
            self.link.send_after_output(message)

    def needs_a_look(self) -> bool:
        """Without a cgroup, or beside much page cache, a peak can be told only while this process lives."""
        usage = _getrusage(resource.RUSAGE_SELF)
        return own_jail.is_monitored or usage.ru_inblock + usage.ru_oublock > self._blocks + _MANY_BLOCKS

    def send_stopping(self, session: pytest.Session) -> None:
        self.link.send(messages.Stopping(str(session.shouldstop or ""), str(session.shouldfail or "")))

    def serialize(self, report: pytest.TestReport) -> dict[str, object]:
        return serialize(self._config, report, with_keywords=len(report.keywords) != self._keywords)

    def _is_bare_pass(self, report: pytest.TestReport) -> bool:
        return (
            type(report) is pytest.TestReport
            and report.outcome == "passed"
            and not (report.longrepr or report.sections or report.user_properties)
            and vars(report).keys() <= _USUAL_ATTRIBUTES
            and len(report.keywords) == self._keywords
        )

    def settle(self, last: bool) -> None:
        """Send what would be lost if the jail ended now."""
        if self.coverage:
            self.coverage.flush(subprocesses=last)
        self.streams.flush()


def _exit_status(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return int(error is not None)
