"""The library's tests run as whoever runs pytest. This runs them once more as an ordinary user."""

import sys
from pathlib import Path

import pytest
from support import callers

FILES = ["test_run.py", "test_spawn.py", "test_limits.py", "test_state.py"]


@pytest.mark.parametrize("caller", callers.kinds()[1:], indirect=True)
def test_the_library(caller, tmp_path):
    caller.own(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/base"]
    done = caller.run([*command, *FILES], cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout + done.stderr
