"""The examples and tables in docs/verdicts.md and docs/xdist.md."""

import glob
import json
import re
from pathlib import Path

import pytest

from pytest_jail.verdicts import Verdict

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (DOCS / page).read_text())


def run_example(project, page):
    for source in blocks(page, "python"):
        (project.path / source.split()[1]).write_text(source)
    [session] = blocks(page, "console")
    command, *lines = session.splitlines()
    done = project.run(*command.split()[2:])
    done.has(*(glob.escape(line).replace("...", "*") for line in lines))
    return done


def test_the_verdicts_page(project):
    done = run_example(project, "verdicts.md")
    assert (project.path / "verdicts.log").read_text().startswith("test_limits.py::test_big oom 120.0\n")
    [shown] = map(json.loads, blocks("verdicts.md", "json"))
    assert (shown.keys(), shown["host"].keys()) == (done.report.keys(), done.report["host"].keys())
    [entry], real = shown["tests"], done.tests["test_untidy"]
    assert (entry.keys(), entry["usage"].keys()) == (real.keys(), real["usage"].keys())


def test_the_xdist_page(project):
    run_example(project, "xdist.md").has("*= 1 error in *")


@pytest.mark.parametrize("verdict", list(Verdict)[1:])
def test_the_table_of_verdicts(verdict):
    exception = f" `{verdict.error.__name__}`" if verdict.error else ""
    row = rf"\| `{verdict}` \| `{verdict.letter}` \| `{verdict.word}` \|[^|]+\|{exception} \|\n"
    assert re.search(row, (DOCS / "verdicts.md").read_text())
