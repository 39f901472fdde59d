"""Most tests run as whoever runs pytest. When that is root, this runs them once more as an ordinary user."""

import sys
from pathlib import Path

import pytest
from support import callers

CORE = [f"protocol/test_{it}.py" for it in ("same_results", "verdicts", "module_scope", "forking_ahead")]
GROUPS = {
    "files": [f"files/test_{it}.py" for it in ("changes", "export", "snapshots", "hostile_files")],
    "library": [f"library/test_{it}.py" for it in ("run", "spawn", "limits", "state")],
    "core": CORE,
    "protocol": ["protocol", *(f"--ignore={it}" for it in CORE)],
    "untrusted": ["untrusted"],
}


@pytest.mark.parametrize("caller", callers.kinds()[1:], indirect=True)
@pytest.mark.parametrize("group", GROUPS)
def test_as_an_ordinary_user(caller, tmp_path, group):
    caller.own(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/base"]
    # Those that take a caller have run as both already.
    selection = ["-k", "not rootless", *GROUPS[group]]
    done = caller.run([*command, *selection], cwd=Path(__file__).parent, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
