"""The output folder. Every file appears whole or not at all, and no earlier result is lost."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from pytest_jail.atomic import replacing
from pytest_jail.errors import SettingError
from pytest_jail.grading.formats import audit, page, tables
from pytest_jail.grading.sheets import Answer, Question, Sheet
from pytest_jail.verdicts import Usage

#: What later runs need of each submission. That names hidden tests, so it is not in the author's folder.
_RECORDS = ".graded"
_RECORD_VERSION = 2
_AUTHORS_FILES = {
    "results.json": tables.gradescope,
    "junit.xml": tables.junit,
    "feedback.txt": tables.feedback,
}
_TEACHERS_FILES = {
    "scores.csv": tables.scores,
    "results.jsonl": tables.lines,
    "audit.txt": audit.render,
    "index.html": page.render,
}
_OUT_OF_DATE = (
    "This result is from other tests, settings or an earlier release; name it in a run to regrade it."
)


class Record(NamedTuple):
    sheet: Sheet
    #: Of all that decided the result, and of all that but the submission. Empty if they are not known.
    fingerprint: str = ""
    assignment: str = ""
    #: Why a later attempt to grade it failed.
    failed: str = ""


def _write(texts: Mapping[str, str]) -> None:
    """No file is replaced until all are written, and then they are in order."""
    with ExitStack() as stack:
        for path, text in reversed([*texts.items()]):
            partial = stack.enter_context(replacing(path))
            with open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(text)


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.records = self._read()

    def _read(self) -> dict[str, Record]:
        records = {name: Record(sheet) for name, sheet in self._listed().items()}
        folder = os.path.join(self.folder, _RECORDS)
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            with suppress(OSError, ValueError, KeyError, TypeError), open(f"{folder}/{name}", "rb") as file:
                saved = json.load(file)
                if saved["version"] > _RECORD_VERSION:
                    break
                details = (saved.get(it, "") for it in Record._fields[1:])
                if not name.endswith(".partial") or not name.startswith("."):
                    records[name] = Record(Sheet.from_json(saved["sheet"]), *details)
        else:
            return records
        raise SettingError(f"--out {self.folder} was written by a later release of pytest-jail")

    def _listed(self) -> dict[str, Sheet]:
        """The rows of results.jsonl, for those that have no record: it is damaged, or was never written."""
        rows: dict[str, list[Any]] = defaultdict(list)
        with suppress(OSError), open(os.path.join(self.folder, "results.jsonl"), "rb") as file:
            for line in file:
                with suppress(ValueError, KeyError, TypeError):
                    row = json.loads(line)
                    rows[str(row["submission"])].append(row)
        sheets = {}
        for name, its in rows.items():
            with suppress(KeyError, TypeError):
                sheets[name] = _sheet_of(its)
        return sheets

    def current(self, name: str, fingerprint: str) -> Sheet | None:
        """An earlier result, if it is complete and was for the same submission, tests and settings."""
        record = self.records.get(name)
        with suppress(OSError):
            complete = all(os.path.getsize(os.path.join(self.folder, name, it)) for it in _AUTHORS_FILES)
            if complete and record and record.fingerprint == fingerprint and not record.sheet.trouble:
                return record.sheet
        return None

    def save(self, name: str, record: Record) -> None:
        """A failure of ours does not take the place of a score."""
        texts, earlier = {}, self.records.get(name)
        if record.sheet.trouble and earlier and not earlier.sheet.trouble:
            is_same = earlier.fingerprint == record.fingerprint
            record = earlier if is_same else earlier._replace(failed=record.sheet.trouble)
        else:
            os.makedirs(folder := os.path.join(self.folder, name), exist_ok=True)
            texts = {
                f"{folder}/{file}": render(name, record.sheet) for file, render in _AUTHORS_FILES.items()
            }
        os.makedirs(records := os.path.join(self.folder, _RECORDS), exist_ok=True)
        saved = {"version": _RECORD_VERSION, **record._asdict(), "sheet": record.sheet.to_json()}
        # Write the record last: if it exists, the other files are complete.
        _write({**texts, f"{records}/{name}": json.dumps(saved)})
        self.records[name] = record

    def summarise(self, assignment: str) -> dict[str, Sheet]:
        """Write the class's files, from every result in the folder. Returns those results."""
        self.records = self._read()  # another run may have added some
        sheets = {}
        for name, (sheet, _, its_assignment, failed) in sorted(self.records.items()):
            if failed:
                sheet = sheet._replace(
                    remarks=(*sheet.remarks, f"This is an earlier result. Regrading failed: {failed}")
                )
            elif its_assignment != assignment and not sheet.trouble:
                sheet = sheet._replace(remarks=(*sheet.remarks, _OUT_OF_DATE))
            sheets[name] = sheet
        _write({f"{self.folder}/{file}": render(sheets) for file, render in _TEACHERS_FILES.items()})
        return sheets


def _sheet_of(rows: list[Any]) -> Sheet:
    path = rows[0].get("path", "")
    if rows[0]["test"] is None:
        return Sheet(trouble=rows[0]["reason"], path=path)
    answers = (
        Answer(
            Question(it["test"], it["max_points"], it["hidden"]),
            *(it["outcome"], it["verdict"], Usage(**it["usage"])),
            credit=it["points"],
        )
        for it in rows
    )
    return Sheet(tuple(answers), forgeable=rows[0]["forgeable"], path=path)
