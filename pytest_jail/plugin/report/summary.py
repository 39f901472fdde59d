"""The sections that close a run: what the jails found, and the hungriest tests."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pytest

from pytest_jail.text import format_size, printable
from pytest_jail.verdicts import Verdict

#: Without -v, how many lines one kind of finding gets, and how many names one line.
_MOST_LINES = 25
_MOST_NAMES = 5
_FINDINGS = ("message", "leaked_processes", "discarded", "kept", "trouble", "withheld", "offline", "lost")


class Result:
    """One attempt at one test. ``record`` is its ``report.jail``, and empty if it had no jail."""

    def __init__(
        self, nodeid: str, outcome: str = "interrupted", record: dict[str, Any] | None = None
    ) -> None:
        self.nodeid = nodeid
        self.outcome = outcome
        self.record = record or {}


def is_notable(record: Mapping[str, Any]) -> bool:
    return record["verdict"] != "ok" or any(map(record.get, _FINDINGS))


def write_findings(
    terminal: pytest.TerminalReporter,
    results: Sequence[Result],
    verdicts: Counter[str],
    routes: Counter[tuple[str, str]],
    shared: Mapping[tuple[str, str], Sequence[int]],
) -> None:
    lines: dict[str, list[str]] = {}
    for result in results:
        for label, text in _findings(result.record):
            lines.setdefault(label, []).append(f"{result.nodeid} - {text}")
    for label, text in _shared_findings(results):
        lines.setdefault(label, []).append(text)
    for (fixture, holds), (tests, jails) in shared.items():
        jail = "one jail" if jails <= 1 else f"{jails} jails, each with a set-up of its own"
        lines.setdefault("SHARED", []).append(
            f"{fixture} holds {holds}, so its {_tests(tests)} ran in {jail}"
        )
    for (route, reason), count in routes.most_common() if terminal.verbosity > 0 else ():
        lines.setdefault("ROUTE", []).append(f"{_tests(count)} {route}" + f", since {reason}" * bool(reason))
    if not lines:
        return
    terminal.write_sep("=", "jail summary", cyan=True, bold=True)
    fatal = {"FAILS", *(verdict.word for verdict in Verdict if verdict.fatal)}
    for label, texts in lines.items():
        shown = texts if terminal.verbosity > 0 else texts[:_MOST_LINES]
        for text in shown:
            terminal.write(label, red=label in fatal, yellow=label not in fatal)
            terminal.line(" " + _one_line(text))
        if len(shown) < len(texts):
            terminal.line(f"{label}: {len(texts) - len(shown)} more; -v lists them all")
    if "DISCARDED" in lines:
        terminal.line('To let writes reach the host, mount their folder: mounts=["FOLDER:rw"].')
    if verdicts:
        terminal.line("verdicts: " + ", ".join(f"{count} {name}" for name, count in verdicts.most_common()))


def _findings(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if record.get("verdict", "ok") != "ok":
        yield Verdict(record["verdict"]).word, record["message"].partition("\n")[0]
    if leaked := record.get("leaked_processes"):
        yield "LEAKED", f"left running, and killed: {_some(leaked)}"
    if paths := record.get("discarded"):
        yield "DISCARDED", f"changes to project files were thrown away: {_some(paths)}"
    if "kept" in record:
        yield "KEPT", record["kept"]
    if "trouble" in record:
        yield "WARNING", record["trouble"]


def _shared_findings(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """Those that get one line, however many tests have them."""
    if reading := [it for it in results if "withheld" in it.record]:
        names = sorted({name for it in reading for name in it.record["withheld"]})
        yield (
            "WITHHELD",
            f"{_first_of(reading)} - other code than the tests' asked for variables that are set, but not "
            f"passed in: {_some(names)}. List each in pass_env, or in withhold if that is meant.",
        )
    if offline := [it for it in results if "offline" in it.record]:
        yield "OFFLINE", f'{_first_of(offline)} - gave up after finding no network. network="host" gives one.'
    by_reader: dict[tuple[str, str], list[tuple[Result, dict[str, Any]]]] = {}
    for result in results:
        for lost in result.record.get("lost", ()):
            by_reader.setdefault((lost["reader"], lost["scope"]), []).append((result, lost))
    for (reader, scope), pairs in by_reader.items():
        tests, names = zip(*((result, lost["records"]) for result, lost in pairs), strict=True)
        records = _some(list(dict.fromkeys(name for it in names for name in it)))
        yield "LOST", f"{_first_of(tests)} - changes to {records} did not reach {reader}. {scope} keeps them."
        for result, lost in [pair for pair in pairs if "failure" in pair[1]][:1]:
            yield (
                "FAILS",
                f"{result.nodeid} - {reader} checks those changes, and in the jail {lost['failure']}",
            )


def has_failed_check(results: Sequence[Result]) -> bool:
    """Whether some plugin would have failed the run, had it seen what a test did."""
    return any("failure" in lost for it in results for lost in it.record.get("lost", ()))


def _tests(count: int) -> str:
    return f"{count} test{'s' * (count != 1)}"


def _first_of(results: Sequence[Result]) -> str:
    return results[0].nodeid + f" and {len(results) - 1} more" * (len(results) > 1)


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(name if len(name) <= 200 else name[:200] + "..." for name in names[:_MOST_NAMES])
    return shown + (" and more" if len(names) > _MOST_NAMES else "")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def write_hungriest(terminal: pytest.TerminalReporter, results: Sequence[Result], count: int) -> None:
    rankings: dict[str, tuple[str, Callable[[float], str]]] = {
        "peak memory": ("peak_memory_bytes", format_size),
        "CPU time": ("cpu_seconds", "{:.2f}s".format),
    }
    for title, (field, show) in rankings.items():
        terminal.write_sep("=", f"hungriest {f'{count} ' if count else ''}jailed tests by {title}")
        ranked = sorted(((it.record["usage"][field], it.nodeid) for it in results), key=lambda pair: -pair[0])
        for amount, nodeid in ranked[: count or None]:
            terminal.line(f"{show(amount):>10}  {_one_line(nodeid)}")
    fixtures = {
        name: size
        for size, name in sorted(
            (size, name) for it in results for name, size in it.record.get("fixtures", {}).items()
        )
    }
    if fixtures:
        terminal.write_sep("=", "wide fixtures by the memory that they added, which no test is charged for")
        for name in sorted(fixtures, key=lambda it: -fixtures[it])[: count or None]:
            terminal.line(f"{format_size(fixtures[name]):>10}  {_one_line(name)}")
