"""An image is unpacked once, whoever asks and whatever happens meanwhile."""

import os
import subprocess
import sys

import pexpect
import pytest
from support.tarballs import member, names, tar

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.images import cache

ASK = "import sys, pytest_jail.sandbox.images.cache as it; print(it.root_directory(sys.argv[1]))"


@pytest.fixture
def image(tmp_path, image_cache):
    path = tmp_path / "many.tar"
    path.write_bytes(tar(*(member(f"{number}", b"x") for number in range(500))))
    return path


def test_the_content_is_the_key(tmp_path, unpacked):
    first = unpacked(tar("a"))
    (first / "seen").touch()
    assert names(unpacked(tar("b"))) == ["b"]  # the same path and size, a moment later
    (tmp_path / "copy").write_bytes(tar("a"))
    assert names(unpacked(tmp_path / "copy")) == ["a", "seen"]


def test_a_known_archive_is_not_read_again(image, unpacked, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_NS", -(10**9))
    root = unpacked(image)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "digest_of", None)
        assert unpacked(image) == root
    subprocess.run(["rm", "-r", root], check=True)
    assert len(names(unpacked(image))) == 500


def test_processes_share_one_unpacking(image, image_cache):
    code = f"import os; os.rename = lambda *a, real=os.rename: (print(a[1]), real(*a)); {ASK}"
    askers = [subprocess.Popen([sys.executable, "-c", code, image], stdout=subprocess.PIPE) for _ in range(4)]
    lines = [line for asker in askers for line in asker.communicate()[0].decode().splitlines()]
    [entry] = image_cache()
    assert (lines.count(f"{entry}/root"), lines.count(str(entry))) == (4, 1)
    assert len(names(entry / "root")) == 500


def test_a_killed_unpacking_is_done_again(image, image_cache, unpacked):
    code = f"import os; os.pwrite = lambda *a: os.kill(os.getpid(), 9); {ASK}"
    assert subprocess.run([sys.executable, "-c", code, image]).returncode == -9
    assert [entry.suffix for entry in image_cache()] == [".partial"]
    root = unpacked(image)
    assert len(names(root)) == 500
    assert image_cache() == [root.parent]


def test_a_cache_that_others_can_write_to_is_refused(tmp_path, image, unpacked):
    unpacked(image)
    (tmp_path / f"cache/pytest-jail-{os.geteuid()}").chmod(0o777)
    with pytest.raises(ImageError, match=r"another user can write to \S+\); set XDG_CACHE_HOME"):
        unpacked(image)


def test_progress_is_shown_only_on_a_terminal(image, tmp_path):
    code = f"{ASK}; import threading; print(threading.active_count(), 'thread')"
    shown = pexpect.run(sys.executable + f' -c "{code}" {image}', timeout=120).decode()
    assert "unpacking many.tar:   0%" in shown
    assert "1 thread" in shown
    image.write_bytes(tar("other"))
    assert subprocess.run([sys.executable, "-c", ASK, image], capture_output=True, check=True).stderr == b""
