"""What fails a test that has passed: ``strict``, and having grown since ``--jail-compare``'s report."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from pytest_jail.plugin.config import options
from pytest_jail.plugin.report import json_report
from pytest_jail.text import format_size

_USUAL_GROWTH, _LEAST_GROWTH = "25%", 8 << 20
_UNTIDY = {
    "leaked_processes": "left processes running",
    "discarded": "changed project files",
    "refused_network": "was refused the network",
}


def untidiness(record: Mapping[str, Any], who: str = "the test") -> Iterator[str]:
    for key, words in _UNTIDY.items():
        if record.get(key):
            yield f"strict: {who} {words}: {', '.join(record[key])}"


class Baseline:
    """Raises UsageError. It is read before the run, so the same file may be this run's report."""

    def __init__(self, config: pytest.Config) -> None:
        path, growth = options.flag_path(config, "compare"), config.option.jail_growth
        if growth is not None and not path:
            raise pytest.UsageError("--jail-growth needs --jail-compare")
        if not (found := re.fullmatch(r"\s*([0-9]{1,6}(\.[0-9]+)?)\s*%", growth or _USUAL_GROWTH)):
            raise pytest.UsageError(f"--jail-growth={growth}: expected a percentage, such as 25%")
        self._share, self._peaks = float(found[1]) / 100, _read_peaks(path) if path else {}

    def growth(self, nodeid: str, peak: int) -> Iterator[str]:
        before = self._peaks.get(nodeid)
        if before is not None and peak > (allowed := before + max(before * self._share, _LEAST_GROWTH)):
            yield (
                f"peak memory has grown from {format_size(before)} to {format_size(peak)}, past the "
                f"{format_size(allowed)} that --jail-compare allows"
            )


def _read_peaks(path: str) -> dict[str, int]:
    """A test that was killed or failed never got to its real peak, so it sets no budget."""
    try:
        with open(path, "rb") as file:
            report = json.load(file)
        if report["version"] > json_report.VERSION:
            raise pytest.UsageError(f"--jail-compare: {path} was written by a later release of pytest-jail")
        tests = (it for it in report["tests"] if it["outcome"] in ("passed", "xpassed"))
        return {it["nodeid"]: int(it["usage"]["peak_memory_bytes"]) for it in tests}
    except OSError as error:
        raise pytest.UsageError(f"--jail-compare: cannot read {path}: {error.strerror}") from None
    except ValueError, TypeError, KeyError, OverflowError, RecursionError:
        raise pytest.UsageError(f"--jail-compare: {path} is no report that --jail-report wrote") from None
