import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.host import require


@pytest.fixture
def cli(tmp_path):
    """Runs ``pytest-jail`` with a cache and a Docker configuration of the test's own."""
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "DOCKER_CONFIG": str(tmp_path)}

    def run(*words, status=0, **more):
        argv = [sys.executable, "-m", "pytest_jail", *map(str, words)]
        options = {"env": env | more, "cwd": tmp_path, "stdin": subprocess.DEVNULL, "text": True}
        done = subprocess.run(argv, capture_output=True, timeout=300, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    run.env = env
    return run


@pytest.fixture(scope="session")
def python_root(busybox_root, tmp_path_factory):
    """A root with Debian's own Python, and nothing installed in it."""
    python = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    require((library / "unittest").is_dir(), "Debian's python3 is not installed")
    require(python.name != f"python3.{sys.version_info[1]}", "Debian's python3 is of the tests' own version")
    root = tmp_path_factory.mktemp("python") / "root"
    shutil.copytree(busybox_root, root, symlinks=True)
    shutil.copytree(
        library, root / library.relative_to("/"), ignore=shutil.ignore_patterns("config-*", "test")
    )
    needs = subprocess.check_output(["ldd", python, *library.glob("lib-dynload/*.so")], text=True).split()
    for path in {python, *(Path(it) for it in needs if it.startswith("/") and not it.endswith(":"))}:
        (root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))
    (root / "usr/bin/python3").symlink_to(python.name)
    root.parent.chmod(0o755)
    return root
