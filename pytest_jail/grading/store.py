"""The output folder. Every file appears whole or not at all."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from pytest_jail.grading import formats, page
from pytest_jail.grading.results import VERSION, Sheet

#: Holds what --resume needs of each submission. That names hidden tests, so it is not in the author's folder.
_RECEIPTS = ".graded"
_AUTHORS_FILES = {
    "results.json": formats.gradescope,
    "junit.xml": formats.junit,
    "feedback.txt": formats.feedback,
}
_TEACHERS_FILES = {"scores.csv": formats.scores, "results.jsonl": formats.lines, "index.html": page.render}


def _write(folder: str, name: str, text: str) -> None:
    partial = os.path.join(folder, f".{name}.partial")
    with open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
    os.replace(partial, os.path.join(folder, name))


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def save(self, name: str, fingerprint: str, sheet: Sheet) -> None:
        folder, receipts = os.path.join(self.folder, name), os.path.join(self.folder, _RECEIPTS)
        os.makedirs(folder, exist_ok=True)
        os.makedirs(receipts, exist_ok=True)
        # The receipt goes first and comes back last, so that it vouches for the other files.
        with suppress(FileNotFoundError):
            os.remove(os.path.join(receipts, name))
        for file, render in _AUTHORS_FILES.items():
            _write(folder, file, render(name, sheet))
        if not sheet.trouble:
            saved = {"version": VERSION, "fingerprint": fingerprint, "sheet": sheet.to_json()}
            _write(receipts, name, json.dumps(saved))

    def load(self, name: str, fingerprint: str) -> Sheet | None:
        """An earlier result, if it is complete and was for the same submission, tests and settings."""
        try:
            with open(os.path.join(self.folder, _RECEIPTS, name), encoding="utf-8") as file:
                saved = json.load(file)
            complete = all(os.path.getsize(os.path.join(self.folder, name, it)) for it in _AUTHORS_FILES)
            if complete and (saved["version"], saved["fingerprint"]) == (VERSION, fingerprint):
                return Sheet.from_json(saved["sheet"])
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return None

    def summarise(self, sheets: Mapping[str, Sheet]) -> None:
        for file, render in _TEACHERS_FILES.items():
            _write(self.folder, file, render(sheets))
