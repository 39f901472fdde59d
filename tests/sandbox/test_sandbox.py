import os
import sys
from pathlib import Path

import pytest
from support import callers
from support.host import require
from support.scripts import sh

from pytest_jail.native import linux
from pytest_jail.sandbox import runtime
from pytest_jail.sandbox.host import cleanup
from pytest_jail.sandbox.spec import Spec

TESTS = Path(__file__).parent.parent


@pytest.mark.guest
def test_cases(caller, busybox_root, tmp_path):
    project = tmp_path / "project"
    for name, text in {
        "top": "top ",
        "beside/file": "beside ",
        "deep/inner/covered": "",
        "../bound": "bound",
    }.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    caller.own(tmp_path)

    def mount_below():
        for point, text in ((project / "deep/inner", "inner "), (Path("/etc/ssl"), "etc ")):
            callers.mount("tmpfs", point, "tmpfs", options=f"mode=755,uid={caller.uid},gid={caller.uid}")
            (point / "file").write_text(text)
            os.chown(point / "file", caller.uid, caller.uid)
        callers.mount(tmp_path / "bound", "/etc/debian_version", flags=linux.MS_BIND)

    can_mount = os.geteuid() == 0 and os.path.exists("/etc/debian_version")
    env = {**os.environ, "BUSYBOX_ROOT": str(busybox_root), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env |= {"PYTHONPATH": str(TESTS), "MOUNTED": str(project) if can_mount else ""}
    argv = [
        sys.executable,
        "-m",
        "pytest",
        "-c",
        os.devnull,
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-Werror",
    ]
    done = caller.run(
        [*argv, TESTS / "sandbox/cases.py"], env=env, prepare=mount_below if can_mount else None
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_root_s_jail_owns_a_project_that_belongs_to_someone_else(tmp_path):
    require(os.geteuid() == 0, "needs root")
    (tmp_path / "private").mkdir(mode=0o700)
    (tmp_path / "private/file").write_text("mine")
    for path in (tmp_path, *tmp_path.rglob("*")):
        os.chown(path, 1234, 1234)
    with runtime.open_jail(Spec(writable=(str(tmp_path),))) as jail:
        assert sh(jail, f"cd {tmp_path}/private; echo >>file; cat file; stat -c %u file") == "mine\n0\n"


def test_a_deep_and_closed_tree_is_removed(tmp_path):
    (tmp_path / "spared").mkdir()
    (tmp_path / "spared/file").touch()
    (tmp_path / "tree").mkdir()
    fd = os.open(tmp_path / "tree", os.O_RDONLY)
    for _ in range(3000):
        os.symlink(tmp_path / "spared", "link", dir_fd=fd)
        os.mkdir("deeper", dir_fd=fd)
        below = os.open("deeper", os.O_RDONLY, dir_fd=fd)
        os.close(fd)
        fd = below
    os.fchmod(fd, 0)
    os.close(fd)
    cleanup.remove_directory(str(tmp_path / "tree"))
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "spared", tmp_path / "spared/file"]
