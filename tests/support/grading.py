"""Writing assignments and running `pytest-jail grade` on them."""

import csv
import json
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
COURSE = EXAMPLES / "course"
GRADE = [sys.executable, "-m", "pytest_jail", "grade"]
course = runpy.run_path(str(COURSE / "make_class.py"))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = textwrap.dedent(content).encode() if isinstance(content, str) else content
        (folder / name).write_bytes(data)
    return folder


def command(folder, *options, assignment=None, out="out"):
    """Grades everything in ``folder/class``, on the tests and reference of ``assignment``."""
    assignment = assignment or folder
    submissions = sorted(map(str, (folder / "class").iterdir()))
    places = [f"--reference={assignment / 'reference'}", f"--out={folder / out}"]
    return [*GRADE, str(assignment / "tests"), *submissions, *places, *options]


def grade(folder, *options, status=0, cwd=None, **places):
    argv = command(folder, *options, **places)
    done = subprocess.run(argv, cwd=cwd or folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def rows(out):
    with open(out / "scores.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scores(out):
    return {row["submission"]: float(row["score"]) if row["score"] else None for row in rows(out)}


def results(out, name):
    """One submission's lines of results.jsonl, by the test's function name."""
    lines = map(json.loads, (out / "results.jsonl").read_text().splitlines())
    return {it["test"].partition("::")[2]: it for it in lines if it["submission"] == name}


def for_the_author(out, name):
    """Without objects' addresses, whose digits could be taken for a hidden test's."""
    text = "\n".join(path.read_text() for path in sorted((out / name).iterdir()))
    return re.sub(r"\bat 0x[0-9a-f]+", "at 0x", text)
