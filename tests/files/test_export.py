"""Exported layers, and the plain copies that --jail-keep makes."""

import errno
import os
import subprocess
import tarfile

import pytest
from support.host import require
from support.scripts import listing, sh
from support.tarballs import describe, member, names, tar, umoci

from pytest_jail.errors import JailError
from pytest_jail.sandbox.layers.export import copy_changes, export_layer
from pytest_jail.sandbox.layers.snapshots import load_layer, take_snapshot
from pytest_jail.settings import Settings


def test_umoci_builds_the_tree_that_the_jail_saw(busy_jail, jails, data_root, project, tmp_path):
    branch = jails(take_snapshot(busy_jail))
    sh(branch, "cd /data; rm -r moved/sub edited; mkdir tree; echo back >tree/a")
    export_layer(branch, tmp_path / "layer.tar")
    with tarfile.open(tmp_path / "base.tar", "w") as base:
        base.add(data_root, ".")
        base.add(project)

    image = f"{tmp_path}/layout:x"
    umoci("init", "--layout", tmp_path / "layout")
    umoci("new", "--image", image)
    for layer in ("base.tar", "layer.tar"):
        umoci("raw", "add-layer", "--image", image, tmp_path / layer)
    umoci("unpack", "--rootless", "--image", image, tmp_path / "bundle")

    applied = tmp_path / "bundle/rootfs"
    seen = listing(branch, "/data", project)
    assert "/data/tree/a" in seen
    assert listing(jails(settings=Settings(rootfs=str(applied)), writable=()), "/data", project) == seen
    assert (applied / "data/one").samefile(applied / "data/two")
    assert not [name for name in names(applied) if ".wh." in name]


@pytest.mark.parametrize(
    ("suffix", "start"), [("tar", b"././@Pax"), ("tgz", b"\x1f\x8b"), ("xz", b"\xfd7z"), ("zst", b"(\xb5/")]
)
def test_a_layer_loads_again(busy_jail, jails, project, tmp_path, suffix, start):
    path = tmp_path / f"layer.{suffix}"
    export_layer(busy_jail, path)
    assert path.read_bytes().startswith(start)
    assert listing(jails(load_layer(path)), "/data", "/tmp") == listing(busy_jail, "/data", "/tmp")
    assert listing(jails(load_layer(path)), project) == listing(busy_jail, project)


def test_extended_attributes_travel(jail, jails, tmp_path):
    def name(jail):
        return f"/proc/self/fd/{jail.root()}/data/kept"

    try:
        os.setxattr(name(jail), "user.note", b"\xff\n=1")
    except OSError as error:
        require(error.errno != errno.ENOTSUP, "tmpfs has user attributes only from Linux 6.6")
        raise
    export_layer(jail, tmp_path / "layer.tar")
    for snapshot in (take_snapshot(jail), load_layer(tmp_path / "layer.tar")):
        assert os.getxattr(name(jails(snapshot)), "user.note") == b"\xff\n=1"


def test_gnu_tar_reads_a_layer(busy_jail, tmp_path):
    export_layer(busy_jail, tmp_path / "layer.tar")
    done = subprocess.run(["tar", "-xOf", tmp_path / "layer.tar", "data/holes"], capture_output=True)
    assert (len(done.stdout), done.stderr) == (3000001, b"")
    assert (tmp_path / "layer.tar").stat().st_size < 100_000


def test_an_untouched_jail_gives_an_empty_layer(jail, jails, tmp_path):
    export_layer(jail, tmp_path / "layer.tar")
    assert (tmp_path / "layer.tar").read_bytes() == bytes(1024)
    assert listing(jails(load_layer(tmp_path / "layer.tar")), "/data") == listing(jail, "/data")


def test_layers_from_other_tools(jails, tmp_path):
    path = tmp_path / "layer.tar"
    path.write_bytes(tar("data/tree/new", "data/tree/.wh..wh..opq", "data/tree/sub/.wh.b", "data/.wh.kept"))
    assert sh(jails(load_layer(path)), "cd /data; echo * tree/*") == "again edited removed tree tree/new\n"
    path.write_bytes(tar(".wh..wh..opq"))
    with pytest.raises(JailError, match="replaces the whole root"):
        load_layer(path)
    path.write_bytes(tar(member("a", pax_headers={"comment": "pytest-jail layer 2"})))
    with pytest.raises(JailError, match="needs a newer pytest-jail"):
        load_layer(path)


def test_a_failed_export_leaves_the_old_file(jail, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/layer.tar").write_text("old")
    sh(jail, "touch /data/.wh.kept")
    with pytest.raises(JailError, match=r"'/data/\.wh\.kept': in a layer, such a name means a deletion"):
        export_layer(jail, tmp_path / "out/layer.tar")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old"]
    with pytest.raises(JailError, match="not a regular file"):
        export_layer(jail, tmp_path / "out")
    with pytest.raises(JailError, match="missing or not writable"):
        export_layer(jail, tmp_path / "nowhere/layer.tar")


def test_copy_changes(busy_jail, project, tmp_path):
    kept = tmp_path / "kept"
    assert copy_changes(busy_jail, kept) == ["/data/fifo"]
    assert (kept / "data/edited").read_text() == "edited\nmore\n"
    assert (kept / "data/moved/sub/b").read_text() == "tree/sub/b\n"
    assert (kept / "data/link").read_text() == "symbolic link to '/etc/passwd'\n"
    assert (kept / str(project)[1:] / "src/module.py").read_text() == "x = 2\n"
    assert os.listdir(kept / "data/empty") == []
    assert {facts[0][0] for facts in describe(kept).values()} == {"d", "-"}
    with pytest.raises(JailError, match="not an empty directory"):
        copy_changes(busy_jail, kept)


def test_nothing_to_copy_makes_no_directory(jail, tmp_path):
    sh(jail, "rm /data/removed")
    assert copy_changes(jail, tmp_path / "kept") == []
    assert not (tmp_path / "kept").exists()
