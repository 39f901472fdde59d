"""What a jail says during one test, checked message by message and turned into pytest's own objects."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin import internals, relays, standins
from pytest_jail.plugin.channel import Garbled
from pytest_jail.plugin.checks import checked_report
from pytest_jail.plugin.compat.known import OTHER_OUTCOMES
from pytest_jail.plugin.losses.notes import Notes
from pytest_jail.plugin.protocol.inside import KILLS
from pytest_jail.plugin.protocol.run import Run
from pytest_jail.plugin.protocol.tenant import Tenant
from pytest_jail.plugin.shapes import Either, Raw, conform
from pytest_jail.settings import Settings

_PHASES = frozenset(("setup", "call", "teardown"))


class Phase(NamedTuple):
    """A phase's report, and a stand-in for its exception."""

    report: pytest.TestReport
    error: BaseException | None


class _Drawn:
    """A failure that drew itself, as a doctest's does. pytest would put a mere string in its summary."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def toterminal(self, writer: Any) -> None:
        writer.line(self._text)


class Transcript:
    def __init__(self, run: Run, tenant: Tenant, item: pytest.Item, settings: Settings) -> None:
        self._run = run
        self._tenant = tenant
        self._item = item
        self.notes = Notes(run, tenant.cell, settings, item)
        #: Why some plugin's records did not come out.
        self.troubles: list[str] = []
        self._logged: list[str] = []
        #: One for all the phases, since pytest keeps their reports until the run ends.
        self._keywords = dict.fromkeys(item.keywords, 1)
        self._failed_subtests = internals.failed_subtests(item)
        self.phases: dict[str, Phase] = {}
        #: The phase that the jail is in, or None once it has reported them all.
        self.phase: str | None = "setup"
        #: What ends the run, if the test called ``pytest.exit`` or was interrupted.
        self.stop: BaseException | None = None

    def follow(self, until: str) -> bool:
        """Take messages until that phase is reported. False if it never will be. Raises Garbled."""
        while until not in self.phases:
            message = self._tenant.receive() if self.phase and not self.stop else None
            if message is None:
                return False
            kind, number, *fields = message
            count, handler = _HANDLERS.get(kind, (None, None))
            if handler is None or len(fields) != count:
                raise Garbled("a message of no known kind")
            answer = handler(self, *fields)
            if kind == "debugger":
                self._tenant.answer(number, None, descriptor=answer)
            elif number:
                self._tenant.answer(number, answer)
        return True

    def add_unreported_output(self) -> None:
        """After a kill: put the output and log of the unfinished phase among the item's sections."""
        for kind, text in self._tenant.streams.unreported(self._logged):
            self._item.add_report_section(self.phase or "teardown", kind, text)

    def _report(self, data: object, *, is_extra: bool = False) -> pytest.TestReport:
        item, config, expand = self._item, self._run.config, self._tenant.streams.expand
        fields = checked_report(data, self._run.colours)
        if fields.get("when") != self.phase and "_report_type" not in fields:
            raise Garbled(f"a report out of order, where that of the {self.phase} was due")
        if fields.get("$report_type") == "CollectReport" or (
            fields["outcome"] in OTHER_OUTCOMES and not is_extra
        ):
            raise Garbled("a report of the wrong kind")
        fields["sections"] = [(title, expand(text)) for title, text in fields.get("sections", ())]
        fields["keywords"] = fields["keywords"] or self._keywords
        fields.update(nodeid=item.nodeid, location=item.location)
        if not {"$report_type", "_report_type"}.intersection(fields):
            if type(fields["longrepr"]) is dict:
                raise Garbled("a traceback in a report of no known kind")
            return pytest.TestReport(**fields | {"nodeid": internals.node_id(item)})
        report = config.hook.pytest_report_from_serializable(config=config, data=fields)
        if not isinstance(report, pytest.TestReport):
            raise Garbled("a report of no known kind")
        vars(report).pop("$report_type", None)
        if "_subtest.context" in fields and hasattr(report, "context"):
            internals.keep_subtest_parameters(report, fields["_subtest.context"]["kwargs"])
        return report

    def _on_phase(self, data: Any, extras: object) -> None:
        item, when = self._item, self.phase
        if type(extras) is not dict or type(data) is not dict or "_report_type" in data:
            raise Garbled("a malformed report")
        report = self._report(data)
        error = self._take_extras(extras) if extras else None
        if error and report.longrepr and type(report.longrepr) is not tuple:
            self._run.warmer.after_failure(item)
        item.user_properties[:] = report.user_properties
        if "carried" in extras:
            self.troubles += self._run.adapters.give(item, report, extras["carried"])
        if report.failed:
            explain(report, self.notes.hints(data["longrepr"], report.duration))
        if "drawn" in extras and isinstance(report.longrepr, str):
            report.longrepr = _Drawn(report.longrepr)  # type: ignore[assignment]
        self.phases[str(when)] = Phase(report, error)
        self._logged.clear()
        if when == "setup" and report.passed and not item.config.option.setuponly:
            self.phase = "call"
        elif when != "teardown":
            self.phase = "teardown"
            # pytest logs this report only once the jail has its verdict, and what follows must come after.
            self._tenant.streams.deferred = []
        else:
            self.phase = None

    def _take_extras(self, extras: dict[str, object]) -> BaseException | None:
        item, session = self._item, self._item.session
        for when, kind, text in conform(extras.get("sections", []), [(_PHASES, str, str)], self._run.colours):
            item.add_report_section(when, kind, self._tenant.streams.expand(text))
        if "stop" in extras:
            should_stop, should_fail = conform(extras["stop"], (str, str))
            session.shouldstop = session.shouldstop or should_stop or False
            session.shouldfail = session.shouldfail or should_fail or False
        if "xfail" in extras:
            reason, strict, names = conform(extras["xfail"], (str, bool, [frozenset(KILLS)]))
            internals.expect_failure(item, reason, strict, tuple(KILLS[name] for name in names))
        if "junit" in extras:
            relays.add_junit(item, extras["junit"])
        return standins.rebuild_exception(extras.get("exception", []))

    def _on_subtest(self, data: object, failed: object, captured: object) -> object:
        item, count = self._item, conform(failed, int)
        report = self._report(data, is_extra=True)
        if type(report) is pytest.TestReport and self.phase != "call":
            raise Garbled("a second report for one phase")
        if report.failed and count > self._failed_subtests:
            self._failed_subtests = internals.failed_subtests(item, 1)
        self._tenant.streams.catch_up()
        with self._tenant.streams.capturing_terminal() if captured else contextlib.nullcontext():
            item.ihook.pytest_runtest_logreport(report=report)
        return item.session.shouldfail

    def _on_log(self, name: object, raw: object) -> None:
        text = conform(raw, str, self._run.colours)
        handler = self._run.log_handlers.get(conform(name, Raw))
        if handler is None:
            raise Garbled("a record for a log that is not kept")
        if name == "report":
            self._logged.append(text)
            return
        self._tenant.watch.count(len(text))
        if name == "live":
            self._tenant.streams.when_shown(functools.partial(_log_live, handler, str(self.phase), text))
        else:
            relays.emit_log(handler, text)

    def _on_notes(self, notes: object) -> None:
        self.notes.take(notes)

    def _on_warning(self, data: object) -> None:
        relays.record_warning(data)

    def _on_captured(self) -> list[str]:
        return list(self._tenant.streams.take_captured())

    def _on_cache(self, data: object) -> object:
        return relays.use_cache(self._run.config, data)

    def _on_coverage(self, data: object) -> None:
        self._run.coverage.receive(data)

    def _on_read(self, longest: object) -> bytes:
        return self._tenant.read_line(min(conform(longest, int), 1 << 16))

    def _on_debugger(self, starting: object) -> int | None:
        console = self._tenant.console()
        if conform(starting, bool):
            return console.begin(self._tenant.cell, self._tenant.watch)
        console.end()
        return None

    def _on_stop(self, reason: object, code: object) -> None:
        text, status = conform([reason, code], (Either(None, str), Either(None, int)))
        self.stop = KeyboardInterrupt() if text is None else pytest.exit.Exception(text, status)

    def _on_broken(self, text: object) -> None:
        raise JailError(f"pytest or a plugin failed in the jail:\n{conform(text, str).rstrip()}")


def explain(report: pytest.TestReport, lines: list[str]) -> None:
    """Add lines below a failure's traceback."""
    if lines and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("jail", "\n".join(lines))  # type: ignore[union-attr]
    elif lines:
        report.longrepr = "\n".join([str(report.longrepr), *lines])


def _log_live(handler: Any, when: str, text: str) -> None:
    internals.begin_live_log_phase(handler, when)
    relays.emit_log(handler, text)


#: For each kind of message, how many fields it has and what takes them.
_HANDLERS: dict[str, tuple[int, Callable[..., Any]]] = {
    name.removeprefix("_on_"): (method.__code__.co_argcount - 1, method)
    for name, method in vars(Transcript).items()
    if name.startswith("_on_")
}
