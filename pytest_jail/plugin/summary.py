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
_FINDINGS = ("message", "leaked_processes", "discarded", "kept", "trouble")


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
) -> None:
    lines: dict[str, list[str]] = {}
    for result in results:
        for label, text in _findings(result.record):
            lines.setdefault(label, []).append(f"{result.nodeid} - {text}")
    if not lines:
        return
    terminal.write_sep("=", "jail summary", cyan=True, bold=True)
    fatal = {verdict.word for verdict in Verdict if verdict.fatal}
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
