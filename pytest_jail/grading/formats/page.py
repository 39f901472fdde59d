"""index.html: the class at a glance, in one file with no scripts."""

import statistics
from collections import Counter
from collections.abc import Mapping
from html import escape
from urllib.parse import quote

from pytest_jail.grading.formats import audit
from pytest_jail.grading.sheets import FORGEABLE, VERSION, Answer, Sheet
from pytest_jail.text import printable
from pytest_jail.verdicts import Verdict

_BINS = 10
#: Each result's sign and colour. The sign alone is enough to tell them apart.
_SIGNS = {
    "passed": ("✓", "pass"),
    "failed": ("✗", "fail"),
    "partial": ("½", "limit"),
    "error": ("!", "fail"),
    "skipped": ("s", "none"),
    "missing": ("-", "none"),
    **{it.value: (it.letter, "limit") for it in Verdict if it.letter},
}
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bar: #4878b8 }
body { font: 15px/1.4 system-ui, sans-serif; margin: 2rem; background: Canvas }
h1 { margin: 0 } h2 { font-size: 1.1rem; margin: 1.8rem 0 .6rem }
.warning { border-left: 4px solid #d08000; padding: .4rem .8rem; background: #d0800020 }
.bars { display: flex; gap: 4px; align-items: end; max-width: 46rem; text-align: center;
  font-size: 12px }
.bars > div { flex: 1 }
.bars i { display: block; background: var(--bar); border-bottom: 1px solid var(--bar) }
table { border-collapse: separate; border-spacing: 2px; font-variant-numeric: tabular-nums }
thead { position: sticky; top: 0; background: Canvas; z-index: 1 }
th { font-weight: normal; text-align: left; vertical-align: bottom; padding: 0 .5rem 0 0;
  white-space: nowrap }
tbody th { position: sticky; left: 0; background: Canvas; max-width: 18rem; overflow: hidden;
  text-overflow: ellipsis; vertical-align: middle }
th.test { padding: 0; text-align: center }
th.test span { writing-mode: vertical-rl; rotate: 180deg; max-height: 17rem; overflow: hidden;
  text-overflow: ellipsis; font-size: 13px }
td { text-align: center; min-width: 1.9rem; border-radius: 3px }
td.score { text-align: right; padding: 0 .6rem } td.reason { text-align: left; padding: 0 .5rem }
.rate td { font-size: 11px } .key span { padding: 0 .45rem; margin-right: .3rem; border-radius: 3px }
.key b { font-weight: normal; margin-right: 1rem; white-space: nowrap }
.pass { background: #2e9e5b38 } .fail { background: #d6404055 } .limit { background: #e0900070 }
.none { background: var(--line) }
dt { font-weight: bold; margin-top: .5rem } dd { margin-left: 1.5rem; overflow-wrap: anywhere }
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _distribution(scores: list[float], full: float) -> str:
    """A bar for each score where they are few and whole, else for each tenth."""
    if 0 < full <= 20 and all(float(it).is_integer() for it in [full, *scores]):
        counts = Counter(min(max(int(it), 0), int(full)) for it in scores)
        labels = [str(score) for score in range(int(full) + 1)]
    else:
        counts = Counter(min(int(round(score / (full or 1) * _BINS, 9)), _BINS - 1) for score in scores)
        labels = [f"{100 * step // _BINS}-{100 * (step + 1) // _BINS}%" for step in range(_BINS)]
    tallest = max(counts.values())
    bars = "".join(
        f'<div>{counts[step] or ""}<i style="height:{8 * counts[step] / tallest:.2f}rem"></i>{label}</div>'
        for step, label in enumerate(labels)
    )
    return f'<h2>Submissions by score</h2>\n<div class="bars">{bars}</div>'


def _square(answer: Answer | None) -> str:
    if answer is None:  # it was graded on other tests
        return "<td></td>"
    sign, colour = _SIGNS[answer.word]
    tip = "" if answer.passed else f' title="{_text(f"{answer.word}: {answer.feedback[:300]}".rstrip(": "))}"'
    return f'<td class="{colour}"{tip}>{sign}</td>'


def _row(name: str, sheet: Sheet, nodeids: list[str]) -> str:
    link = f'<a href="./{quote(name)}/feedback.txt" title="{_text(sheet.path)}">{_text(name)}</a>'
    head, width = f'<th scope="row">{link}</th>', len(nodeids)
    if sheet.trouble:
        reason = _text(sheet.trouble[:300])
        return f'<tr>{head}<td class="reason none" colspan="{width + 1}">not graded: {reason}</td></tr>'
    answers = {it.question.nodeid: it for it in sheet.answers}
    squares = "".join(_square(answers.get(it)) for it in nodeids)
    return f'<tr>{head}<td class="score">{sheet.score}</td>{squares}</tr>'


def _grid(sheets: Mapping[str, Sheet], graded: list[Sheet]) -> str:
    by_test: dict[str, list[Answer]] = {}
    for answer in (answer for sheet in graded for answer in sheet.answers):
        by_test.setdefault(answer.question.nodeid, []).append(answer)
    heads, rates, columns = "", "", by_test.values()
    for column in columns:
        nodeid, points, hidden, *_ = column[0].question
        label = "hidden: " * hidden + nodeid.partition("::")[2]
        heads += (
            f'<th class="test" title="{_text(nodeid)}: {points:g} points"><span>{_text(label)}</span></th>'
        )
        rates += f"<td>{100 * sum(answer.passed for answer in column) // len(column)}%</td>"
    words = {answer.word for column in columns for answer in column}
    key = "".join(
        f'<b><span class="{colour}">{sign}</span>{word}</b> '
        for word, (sign, colour) in _SIGNS.items()
        if word in words
    )
    rows = "\n".join(_row(name, sheet, [*by_test]) for name, sheet in sheets.items())
    return (
        f'<h2>Submissions by test</h2>\n<p class="key">{key}</p>\n<table><thead><tr><th>Submission</th>'
        f'<th>Score</th>{heads}</tr><tr class="rate"><th>Passed by</th><td></td>{rates}</tr></thead>\n'
        f"<tbody>\n{rows}\n</tbody></table>"
    )


def _audit(sheets: Mapping[str, Sheet]) -> str:
    items = "".join(
        f"<dt>{_text(name)}</dt>" + "".join(f"<dd>{_text(it)}</dd>" for it in found) + "\n"
        for name, sheet in sheets.items()
        if (found := audit.entries(sheet))
    )
    return "<h2>Audit</h2>\n" + (f"<dl>\n{items}</dl>" if items else f"<p>{audit.NOTHING}</p>")


def render(sheets: Mapping[str, Sheet]) -> str:
    graded = [sheet for sheet in sheets.values() if not sheet.trouble]
    scores = [sheet.score for sheet in graded]
    summary = f"{len(graded)} of {len(sheets)} submissions graded."
    parts = [f'<p class="warning">{FORGEABLE}</p>'] * any(sheet.forgeable for sheet in graded)
    if graded:
        full, mean = max(sheet.max_score for sheet in graded), round(statistics.fmean(scores), 1)
        summary += f" Mean {mean:g}, median {statistics.median(scores):g}, out of {full}."
        parts.append(_distribution(scores, full))
    body = "\n".join([f"<h1>Grades</h1>\n<p>{summary}</p>", *parts, _grid(sheets, graded), _audit(sheets)])
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta name="generator" content="pytest-jail grades, version {VERSION}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>Grades</title><style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n"
    )
