import contextlib
import os
from pathlib import Path

import pytest
from support.host import program, require
from support.scripts import sh

from pytest_jail.cli import main
from pytest_jail.sandbox.images.cache import root_directory
from pytest_jail.sandbox.runtime import close_idle, open_jail, scratch_directory
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings


@pytest.fixture
def image_cache(tmp_path, monkeypatch):
    """A function that lists the entries of a new cache, finished or not."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: [path for path in tmp_path.glob("cache/*/images/v2/*-*") if path.suffix != ".lock"]


@pytest.fixture
def unpacked(tmp_path, image_cache):
    """A function that gives the root of an image, which is a path or an archive's bytes."""

    def unpack(image):
        if isinstance(image, bytes):
            (tmp_path / "image").write_bytes(image)
            image = tmp_path / "image"
        return Path(root_directory(str(image)))

    return unpack


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A busybox root that the caller owns, with files in /data to change."""
    root = tmp_path_factory.mktemp("data") / "root"
    program("busybox")
    assert main(["rootfs", "busybox", str(root)]) == 0
    for name in ("kept", "edited", "removed", "tree/a", "tree/sub/b", "again/old", "again/sub/old"):
        (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "data" / name).write_text(f"{name}\n")
    return root


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "src").mkdir(parents=True)
    (folder / "src/module.py").write_text("x = 1\n")
    (folder / "notes").write_text("notes\n")
    return folder


@pytest.fixture
def jails(data_root, project):
    """A function that opens a jail, on a snapshot if it is given one. No descriptor may outlive the test."""
    for in_memory in (False, True):  # these hold descriptors until the process ends
        scratch_directory(in_memory=in_memory)
    close_idle()
    before = sorted(os.listdir("/proc/self/fd"))
    with contextlib.ExitStack() as stack:
        stack.callback(close_idle)

        def open_one(snapshot=None, **changes):
            stack.callback(id, snapshot)  # keeps it alive
            spec = Spec(Settings(rootfs=str(data_root)), writable=(str(project),), python=False)
            layers = snapshot.layers if snapshot else ()
            return stack.enter_context(open_jail(spec._replace(layers=layers, **changes)))

        yield open_one
    assert sorted(os.listdir("/proc/self/fd")) == before


@pytest.fixture
def jail(jails):
    return jails()


@pytest.fixture
def removable_directories(jails):
    outcome = sh(jails(), "rm -r /data/tree 2>&1 || true")
    require("Input/output error" not in outcome, "without root, removing a lower directory needs Linux 6.6")


@pytest.fixture
def busy_jail(jail, project, removable_directories):
    """A jail that has made every ordinary kind of change."""
    script = f"""
        cd /data
        echo more >>edited; rm removed; chmod 600 kept
        mv tree moved; rm moved/a
        rm -r again; mkdir -p again/sub; echo new >again/sub/new
        echo linked >one; ln one two; ln -s /etc/passwd link; mkfifo fifo; mkdir -m 1770 empty
        echo x >"é and a space"; touch -d 2001-02-03 $(printf 'n%.0s' $(seq 200))
        dd if=/dev/urandom of=holes bs=1k seek=900 count=5 2>/dev/null; truncate -s 3000001 holes
        cd {project}; rm notes; echo 'x = 2' >src/module.py
    """
    sh(jail, script)
    return jail
