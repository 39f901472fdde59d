"""The tests that open jails run as whoever runs pytest. This runs them once more as an ordinary user."""

import sys
from pathlib import Path

import pytest

FILES = ["test_changes.py", "test_export.py", "test_snapshots.py", "test_hostile_files.py"]


@pytest.mark.parametrize("caller", ["rootless"], indirect=True)
def test_file_state(caller, tmp_path):
    caller.own(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/base"]
    done = caller.run([*command, *FILES], cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout + done.stderr
