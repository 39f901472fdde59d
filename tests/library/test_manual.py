"""The examples in docs/library.md and docs/run.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.host import program

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


@pytest.mark.parametrize(
    "example", blocks("library.md", "python"), ids=range(len(blocks("library.md", "python")))
)
def test_a_library_example(example, pytester):
    if tests := example.count("def test_"):
        pytester.makepyfile(example)
        pytester.runpytest_subprocess().assert_outcomes(passed=tests)
    else:
        exec(example, {})


def test_the_run_session(tmp_path):
    program("busybox")
    [session] = blocks("run.md", "console")
    script = "\n".join(re.findall(r"(?m)^\$ (.*)", session))
    env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    printed = subprocess.check_output(
        ["sh", "-c", script],
        cwd=tmp_path,
        env=env,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert printed == re.sub(r"(?m)^\$ .*\n", "", session)
