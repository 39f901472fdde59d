"""``--jail-report``: every jailed test's verdict, limits, usage and changes, as JSON."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import pytest

from pytest_jail.atomic import replacing

VERSION = 1
_FIELDS = (
    "verdict",
    "message",
    "limits",
    "usage",
    "leaked_processes",
    "changes",
    "changes_truncated",
    "kept",
    "shared",
    "stack",
    "memory",
    "subprocess",
)


def prepare(path: str) -> None:
    """Find out now, not after the run, that the report cannot be written."""
    try:
        if os.path.isdir(path):
            raise pytest.UsageError(f"--jail-report: {path} is a directory; give a file's name")
        folder = os.path.dirname(os.path.realpath(path))
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise pytest.UsageError(f"--jail-report: cannot write {path}: {error.strerror}") from None
    if not os.access(path if _is_special(path) else folder, os.W_OK):
        raise pytest.UsageError(f"--jail-report: cannot write {path}: Permission denied")


def write(path: str, host: Mapping[str, object], tests: Iterable[tuple[str, str, dict[str, Any]]]) -> None:
    """Replace ``path`` in one step. ``tests`` holds node ids, outcomes and records; each gets a line."""
    lines = (
        json.dumps({"nodeid": nodeid, "outcome": outcome} | {k: record[k] for k in _FIELDS if k in record})
        for nodeid, outcome, record in tests
    )
    text = f'{{"version": {VERSION}, "host": {json.dumps(host)}, "tests": [\n' + ",\n".join(lines) + "\n]}\n"
    destination = nullcontext(path) if _is_special(path) else replacing(os.path.realpath(path))
    with destination as name, open(name, "w", encoding="ascii") as file:
        file.write(text)


def _is_special(path: str) -> bool:
    """Such as /dev/stdout or a pipe, which must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)
