"""Results as CSV, JSON lines, Gradescope's JSON, JUnit XML and plain text."""

import csv
import io
import json
from collections.abc import Mapping
from textwrap import indent
from xml.etree import ElementTree

from pytest_jail.grading.sheets import FORGEABLE, VERSION, Answer, Sheet
from pytest_jail.text import printable

NOT_GRADED = "Not graded, because of a failure on the grader's side. This is not a score of zero."


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def scores(sheets: Mapping[str, Sheet]) -> str:
    full_marks = next((sheet.max_score for sheet in sheets.values() if not sheet.trouble), "")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["submission", "score", "max_score", "status"])
    for name, sheet in sheets.items():
        marks = ("", full_marks) if sheet.trouble else (sheet.score, sheet.max_score)
        row = [_cell(name), *marks, sheet.status]
        if ";" in name:  # where that is the separator, what follows it would start a cell
            row[0] = ";".join(map(_cell, name.split(";")))
        writer.writerow(row)
    return text.getvalue()


def lines(sheets: Mapping[str, Sheet]) -> str:
    records: list[dict[str, object]] = []
    for name, sheet in sheets.items():
        common = {"version": VERSION, "submission": name, "path": sheet.path, "forgeable": sheet.forgeable}
        if sheet.trouble:
            failure = {"outcome": "not graded", "verdict": "broken", "reason": sheet.trouble}
            records.append({**common, "test": None, "points": None, "usage": None, **failure})
        records += [
            {
                **common,
                "test": answer.question.nodeid,
                "hidden": answer.question.hidden,
                "outcome": answer.outcome,
                "verdict": answer.verdict,
                "points": answer.score,
                "max_points": answer.question.points,
                "usage": answer.usage._asdict(),
            }
            for answer in sheet.answers
        ]
    return "".join(json.dumps(record) + "\n" for record in records)


def _preface(sheet: Sheet) -> list[str]:
    return [NOT_GRADED] if sheet.trouble else [*[FORGEABLE] * sheet.forgeable, *sheet.notes]


def _comment(answer: Answer) -> str:
    return "" if answer.passed else answer.feedback or answer.word


def gradescope(name: str, sheet: Sheet) -> str:
    tests = [
        {
            "name": title if question.hidden else question.description or title,
            "score": answer.score,
            "max_score": question.points,
            "status": "passed" if answer.passed else "failed",
            "output": _comment(answer),
            "output_format": "text",
            "visibility": question.visibility or ("after_published" if question.hidden else "visible"),
            **({"number": question.number} if question.number else {}),
            **({"tags": question.tags} if question.tags else {}),
        }
        for title, answer in zip(sheet.titles(), sheet.answers, strict=True)
        for question in [answer.question]
    ]
    result = {
        "execution_time": sheet.seconds,
        "output": "\n\n".join(_preface(sheet)),
        "output_format": "text",
        "extra_data": {"version": VERSION, "status": sheet.status, "forgeable": sheet.forgeable},
    }
    # Give neither a score nor tests, so that Gradescope cannot take this result for a zero.
    return json.dumps(result if sheet.trouble else {"score": sheet.score, **result, "tests": tests}) + "\n"


def junit(name: str, sheet: Sheet) -> str:
    add = ElementTree.SubElement
    root = ElementTree.Element("testsuites")
    failures = sum(not answer.passed for answer in sheet.answers)
    counts = {"tests": len(sheet.answers) or 1, "failures": failures, "errors": int(bool(sheet.trouble))}
    suite = add(
        root, "testsuite", {key: str(it) for key, it in counts.items()}, name=name, time=str(sheet.seconds)
    )
    properties = add(suite, "properties")
    for key, value in {"version": VERSION, "status": sheet.status, "forgeable": sheet.forgeable}.items():
        add(properties, "property", name=f"jail.{key}", value=str(value).lower())
    if sheet.trouble:
        add(add(suite, "testcase", classname=name, name="grading"), "error", message=NOT_GRADED)
    for title, answer in zip(sheet.titles(), sheet.answers, strict=True):
        file, _, test = printable(title).partition("::")
        # Hidden tests show no time: a submission could encode their input in how long it runs.
        seconds = "0" if answer.question.hidden else f"{answer.usage.wall_seconds:.3f}"
        case = add(suite, "testcase", classname=file if test else "hidden", name=test or file, time=seconds)
        # The schema allows properties only on the suite.
        add(properties, "property", name=f"jail.verdict.{printable(title)}", value=answer.verdict)
        add(properties, "property", name=f"jail.points.{printable(title)}", value=str(answer.score))
        if not answer.passed:
            add(case, "failure", message=answer.word).text = answer.feedback
    if preface := _preface(sheet):
        add(suite, "system-out").text = "\n\n".join(preface)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def feedback(name: str, sheet: Sheet) -> str:
    headline = name if sheet.trouble else f"{name}: {sheet.score} out of {sheet.max_score}"
    text = "".join(f"{paragraph}\n\n" for paragraph in [headline, *_preface(sheet)])
    for title, answer in zip(sheet.titles(), sheet.answers, strict=True):
        text += f"{answer.word.upper():<9}{answer.score:g}/{answer.question.points:g}  {printable(title)}\n"
        if answer.feedback:
            text += indent(answer.feedback, "    ") + "\n\n"
    return text.rstrip() + "\n"
