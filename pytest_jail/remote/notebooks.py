"""A Jupyter notebook as a module: its code cells in order, each run by itself.

The text of ``hw.ipynb`` becomes ``hw.py`` outside, with a comment before each cell. It runs only inside.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_jail.remote.submission_files import Unreadable

_TITLE = "# The code cells of a notebook.\n"
_MARK = "# %% cell "
_CELL = re.compile(rf"(?m)^{_MARK}(\d{{1,9}})\n")
#: These run the rest of their cell or line as it is.
_RUNS_PYTHON = re.compile(r"%%(time|capture)\b.*|%time[ \t]+")
_NOT_PYTHON = re.compile(
    r"(?:[%!?]|[\w., ]+=[ \t]*[%!]|[\w.]+\?\??[ \t]*$|(?:pip3?|conda) install\b)(?:.*\\\n)*.*", re.MULTILINE
)
_INDENT = re.compile(r"[ \t]*")
_TOKEN = re.compile(
    r"""(?s)#[^\n]*|'''(?:\\.|[^\\']|'(?!''))*+'{0,3}|"{3}(?:\\.|[^\\"]|"(?!""))*+"{0,3}"""
    r"""|'(?:\\.|[^\\'\n])*+'?|"(?:\\.|[^\\"\n])*+"?|\\.|[^][(){}#'"\\\n]+|."""
)


def _without_magics(cell: str) -> Iterator[str]:
    """A magic begins a statement. A line inside brackets or a string may begin with ``%`` or ``!`` too."""
    at, depth, starts_a_statement = 0, 0, True
    while at < len(cell):
        if starts_a_statement:
            indent = _INDENT.match(cell, at)[0]  # type: ignore[index]
            yield indent
            at += len(indent)
            if found := _RUNS_PYTHON.match(cell, at):
                at = found.end()
            elif found := _NOT_PYTHON.match(cell, at):
                yield "pass" + "\n" * found[0].count("\n")
                at = found.end()
        token = found[0] if (found := _TOKEN.match(cell, at)) else ""
        depth = max(depth + (token in ("(", "[", "{")) - (token in (")", "]", "}")), 0)
        at, starts_a_statement = at + len(token), token == "\n" and not depth
        yield token


def to_module(name: str, content: bytes) -> bytes:
    """Cells are numbered as an editor shows them, from 1 and with those of text."""
    try:
        cells = [(it["cell_type"], "".join(it["source"])) for it in json.loads(content)["cells"]]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "it has no list of cells"
        raise Unreadable(f"{name} is no notebook of format 4 ({cause}); save it again from Jupyter") from None
    parts = [_TITLE]
    for number, (kind, source) in enumerate(cells, 1):
        text = source.replace("\r\n", "\n").replace("\r", "\n").replace(_MARK, "# cell ")
        is_python = not text.lstrip().startswith("%%") or _RUNS_PYTHON.match(text.lstrip())
        if kind == "code" and is_python:
            parts += [f"{_MARK}{number}\n", *_without_magics(text), "\n"]
    return "".join(parts).encode(errors="replace")


def is_notebook(source: object) -> bool:
    return type(source) is bytes and source.startswith(_TITLE.encode())


def cells_of(source: bytes) -> Iterator[tuple[int, int, str]]:
    """Each cell's number, the lines before it, and its code."""
    title, *rest = _CELL.split(source.decode(errors="replace"))
    lines = title.count("\n")
    for number, code in zip(rest[::2], rest[1::2], strict=True):
        yield int(number), lines + 1, code
        lines += 1 + code.count("\n")


def place_in(source: Any, line: int) -> tuple[int, int] | None:
    """The cell, and the line in it."""
    found = [(number, line - first) for number, first, _ in cells_of(source) if first < line]
    return found[-1] if found else None
