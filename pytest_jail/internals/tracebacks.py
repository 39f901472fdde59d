"""A stack that is only data, as one of pytest's own tracebacks."""

import os
import textwrap
from collections.abc import Sequence
from typing import Any

from pytest_jail.internals import private
from pytest_jail.text import printable
from pytest_jail.verdicts import Frame


def short_path(file: str) -> str:
    relative = os.path.relpath(file) if file.startswith("/") and "\0" not in file else file
    return printable(min(file, relative, key=len))


def _indented(source: Sequence[str]) -> list[str]:
    return [f"    {it}" for it in textwrap.dedent("\n".join(source)).split("\n")] if source else ["    ???"]


def _entry(frame: Frame, style: str, error: str, lines: Sequence[str]) -> Any:
    code, is_long = private("_code.code"), style == "long"
    shown = _indented(frame.source if is_long else frame.source[-1:])
    margin = len(shown[-1]) - len(shown[-1].lstrip())
    if is_long:
        shown[-1] = ">" + shown[-1][1:]
    shown += [f"E{' ' * (margin - 1)}{it}" for it in lines]
    note = (error if lines else "") if is_long else f"in {frame.function}"
    return code.ReprEntry(
        shown, None, None, code.ReprFileLocation(short_path(frame.file), frame.line, note), style
    )


def represent(frames: Sequence[Frame], style: str, error: str, text: str) -> Any:
    """For a report's ``longrepr``. ``style`` is the value of --tb, and ``error`` the exception's name."""
    code, last = private("_code.code"), frames[-1]
    if style == "native":
        rows = [
            f'  File "{printable(it.file)}", line {it.line}, in {it.function}\n'
            + "".join(f"    {line.strip()}\n" for line in it.source[-1:])
            for it in frames
        ]
        traceback = code.ReprTracebackNative(["Traceback (most recent call last):\n", *rows, f"{text}\n"])
    elif style in ("line", "no"):
        traceback = code.ReprTraceback(
            [code.ReprEntry(text.split("\n"), None, None, None, "value")], None, "value"
        )
    else:
        styles = ["long" if style == "long" else "short"] * len(frames)
        if style == "auto":
            styles[0] = styles[-1] = "long"
        lines = [*[[]] * (len(frames) - 1), text.split("\n")]
        entries = [
            _entry(it, kind, error, said) for it, kind, said in zip(frames, styles, lines, strict=True)
        ]
        traceback = code.ReprTraceback(entries, None, styles[-1])
    crash = code.ReprFileLocation(printable(last.file), last.line, text.partition("\n")[0])
    return code.ReprExceptionInfo(reprtraceback=traceback, reprcrash=crash)
