import functools
import gzip
import hashlib
import http.server
import os
import re
import shutil
import stat
import sys
import sysconfig
import threading
from pathlib import Path

import pytest
from support.host import program
from support.tarballs import Layout, member, names, tar

from pytest_jail.cli import main

COMMAND = [sys.executable, "-m", "pytest_jail"]
MACHINE = os.uname().machine


@pytest.fixture
def rootfs(tmp_path, monkeypatch, capfd):
    """Runs the command in an empty directory. A failure must leave it as it was."""
    folder = tmp_path / "here"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def run(*arguments):
        before = names(folder)
        status = main(["rootfs", *map(str, arguments)])
        assert status == 0 or names(folder) == before
        return status, capfd.readouterr().err

    return run


class Mirror:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url

    def publish(self, branch, version):
        folder = self.folder / branch / "releases" / MACHINE
        folder.mkdir(parents=True, exist_ok=True)
        tarball = folder / f"alpine-minirootfs-{version}-{MACHINE}.tar.gz"
        tarball.write_bytes(gzip.compress(tar("bin/", member("etc/alpine-release", version.encode()))))
        checksum = hashlib.sha256(tarball.read_bytes()).hexdigest()
        (folder / f"{tarball.name}.sha256").write_text(f"{checksum}  {tarball.name}\n")
        (folder / "latest-releases.yaml").write_text(
            f"---\n-\n  flavor: alpine-netboot\n  file: alpine-netboot-{version}-{MACHINE}.tar.gz\n"
            f"-\n  flavor: alpine-minirootfs\n  file: {tarball.name}\n  sha256: {checksum}\n"
        )
        return tarball


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield Mirror(tmp_path / "mirror", f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("flags", "version"),
    [([], "3.21.0"), (["--release=3.20"], "3.20.3"), (["--release=v3.20.1"], "3.20.1")],
)
def test_alpine(rootfs, mirror, tmp_path, flags, version):
    for release in [("latest-stable", "3.21.0"), ("v3.20", "3.20.1"), ("v3.20", "3.20.3")]:
        mirror.publish(*release)
    assert rootfs("alpine", "roots/alpine", "--mirror", mirror.url, *flags)[0] == 0
    assert (tmp_path / "here/roots/alpine/etc/alpine-release").read_text() == version
    assert os.listdir("roots") == ["alpine"]


def test_alpine_from_a_bad_mirror(rootfs, mirror):
    def complaint(*flags):
        status, error = rootfs("alpine", "root", "--mirror", mirror.url, *flags)
        assert status == 1
        return error

    tarball = mirror.publish("latest-stable", "3.21.0")
    assert "latest-releases.yaml: File not found" in complaint("--release=3.99")
    tarball.write_bytes(gzip.compress(tar("tampered")))
    assert "but the mirror publishes" in complaint()
    os.truncate(tarball, 65 << 20)
    assert "larger than 64 MiB" in complaint()
    tarball.with_name(f"{tarball.name}.sha256").write_text("<html>")
    assert ".sha256 holds no checksum" in complaint()
    tarball.with_name("latest-releases.yaml").write_text("---\n")
    assert f"lists no minirootfs for {MACHINE}" in complaint()


def test_busybox_runs_in_a_jail(caller, tmp_path):
    program("busybox")
    caller.own(tmp_path)
    make = ["sh", "-c", 'umask 077; exec "$@"', "-", *COMMAND, "rootfs", "busybox", "root"]
    assert caller.run(make, cwd=tmp_path).returncode == 0
    script = "echo x >/tmp/x && . /etc/os-release && echo $ID && stat -c %a /bin /tmp /etc/passwd"
    done = caller.run([*COMMAND, "run", "root", "sh", "-c", script], cwd=tmp_path)
    assert done.stdout.split() == ["busybox", "755", "1777", "644"], done.stderr


def test_debian_says_what_to_install(rootfs, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert rootfs("debian", "root") == (
        1,
        "pytest-jail: mmdebstrap is not installed; on Debian or Ubuntu, run: apt-get install mmdebstrap\n",
    )


def test_an_image_is_chosen_by_tag(rootfs, tmp_path):
    layout = Layout(tmp_path / "lay:out")
    tags = ["one", "example.test/two:2"]
    layout.index(
        *(
            layout.image(tar(str(number))) | {"annotations": {"org.opencontainers.image.ref.name": tag}}
            for number, tag in enumerate(tags)
        )
    )
    assert "IMAGE:TAG" in rootfs(layout.path, "root")[1]
    assert "no image tagged 'three' (its tags: 'one', " in rootfs(f"{layout.path}:three", "root")[1]
    assert rootfs(f"{layout.path}:{tags[1]}", "root") == (0, "")
    assert names("root") == ["1"]


def test_owners_and_closed_directories(caller, tmp_path):
    layout = Layout(tmp_path / "layout")
    closed = [member("shut/", mode=0), member("shut/a", mode=0), member("gone/", mode=0o500), "gone/a"]
    layout.index(layout.image(tar(*closed), tar(".wh.gone", member("shut/b", uid=7, gid=8))))
    root = tmp_path / "empty"
    root.mkdir()
    caller.own(tmp_path)
    done = caller.run([*COMMAND, "rootfs", layout.path, "."], cwd=root)
    assert done.returncode == 0, done.stderr
    assert os.listdir(root) == ["shut"]
    assert stat.S_IMODE((root / "shut").stat().st_mode) == 0
    (root / "shut").chmod(0o700)
    assert (root / "shut/b").stat().st_uid == (caller.uid or 7)


def test_bad_usage(rootfs, tmp_path):
    os.mkdir("full")
    shutil.copy(__file__, "full")
    (tmp_path / "cut.tar").write_bytes(tar(member("a", bytes(2000)))[:1000])
    for arguments, status, words in [
        (["busybox", "full"], 2, "full exists and is not an empty directory"),
        (["alpin", "root"], 2, "did you mean 'alpine'?"),
        (["busybox", "root", "--release=1"], 2, "--release does not apply to busybox"),
        (["alpine", "root", "--mirror=nowhere"], 2, "--mirror 'nowhere': expected a URL"),
        (["alpine", "root", "--mirror=file:///", "--release=../x"], 2, "--release '../x': expected 3.20"),
        (["full", "root"], 1, "it is a directory, but no OCI image layout"),
        ([tmp_path / "cut.tar", "root"], 1, "cut.tar: it is truncated"),
    ]:
        got, error = rootfs(*arguments)
        assert (got, words in error) == (status, True), error


def test_the_manuals_example(caller, tmp_path):
    program("busybox")
    page = (Path(__file__).parents[2] / "docs/rootfs.md").read_text()
    script, *_ = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    environment = os.environ | {"XDG_CACHE_HOME": f"{tmp_path}/cache"}
    environment["PATH"] = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    done = caller.run(["sh", "-ec", script], cwd=caller.own(tmp_path), env=environment)
    assert (done.returncode, done.stdout.count("ID=busybox\n")) == (0, 2), done.stderr
