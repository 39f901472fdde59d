import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support.differential")

collect_ignore = ["cases"]


@pytest.fixture
def project(tmp_path):
    """An empty directory for a suite."""
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def case(project):
    """Copies one of the suites under cases/ into the project."""
    return lambda name: Path(
        shutil.copytree(Path(__file__).parent / "cases" / name, project, dirs_exist_ok=True)
    )
