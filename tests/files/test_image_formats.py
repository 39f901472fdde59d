"""Well-formed images give the tree that other tools get from them."""

import os
import shutil
import subprocess
import sys

import pytest
from support.host import program
from support.tarballs import (
    ARCHITECTURE,
    INDEX,
    Layout,
    describe,
    hardlink,
    member,
    names,
    symlink,
    tar,
    umoci,
)


@pytest.fixture
def source(tmp_path):
    root = tmp_path / "source"
    for folder in ("bin", "etc/é x", "usr/" + "long" * 50, "tmp", "frozen"):
        (root / folder).mkdir(parents=True)
    (root / "bin/tool").write_bytes(os.urandom(600_000))
    (root / "bin/tool").chmod(0o751)
    (root / "bin/same").hardlink_to(root / "bin/tool")
    (root / "bin/sh").symlink_to("/bin/tool")
    (root / os.fsdecode(b"etc/\xff")).write_text("not UTF-8")
    (root / "etc/.wh.plain").write_text("no whiteout outside a layer")
    (root / "frozen/file").touch()
    (root / "frozen").chmod(0o555)
    (root / "tmp").chmod(0o1777)
    os.mkfifo(root / "etc/fifo")
    with open(root / "etc/holes", "wb") as file:
        file.seek(1 << 20)
        file.write(b"middle")
        file.truncate(3 << 20)
    return root


@pytest.mark.parametrize(
    "flags", ["--format=gnu", "--gzip", "--xz", "--zstd", "--sparse", "--sparse --format=pax", "--label=x"]
)
def test_tarball(source, tmp_path, unpacked, flags):
    program("zstd")
    subprocess.run(["tar", "-C", source, "-cf", tmp_path / "root", *flags.split(), "."], check=True)
    assert describe(unpacked(tmp_path / "root")) == describe(source)


def test_zstd_that_starts_with_a_skippable_frame(unpacked):
    frames = subprocess.run([program("pzstd"), "-q"], input=tar("a"), capture_output=True, check=True).stdout
    assert frames[1:4] == b"\x2a\x4d\x18"
    assert names(unpacked(frames)) == ["a"]


def test_enclosing_folder_is_dropped(source, tmp_path, unpacked):
    subprocess.run(["tar", "-C", tmp_path, "-cf", tmp_path / "root.tar", "source"], check=True)
    assert describe(unpacked(tmp_path / "root.tar")) == describe(source)


@pytest.mark.parametrize("paths", [["usr/bin/a", "usr/lib/b"], ["app/bin/a"], ["manifest.json", "BZh"]])
def test_a_root_is_not_mistaken_for_something_else(unpacked, paths):
    root = unpacked(tar(*reversed(paths)))
    assert all((root / path).is_file() for path in paths)


def test_extended_attributes(unpacked):
    given = {
        f"SCHILY.xattr.{name}": "y" for name in ("user.a", "user.overlay.opaque", "trusted.overlay.opaque")
    }
    assert os.listxattr(unpacked(tar(member("d/", pax_headers=given))) / "d") == ["user.a"]


def test_a_plain_directory_is_returned_without_imports(tmp_path):
    code = """
import collections.abc, contextlib, sys, pytest_jail.settings, pytest_jail.sandbox
before = set(sys.modules)
from pytest_jail.sandbox.images.cache import root_directory
print(root_directory(sys.argv[1]), *sorted(set(sys.modules) - before))
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert output.split() == [str(tmp_path), "pytest_jail.sandbox.images", "pytest_jail.sandbox.images.cache"]


@pytest.fixture(scope="module")
def built_by_umoci(tmp_path_factory):
    """A layout of three layers, and what umoci unpacks from it."""
    folder = tmp_path_factory.mktemp("umoci")
    image = f"{folder}/layout:one"
    umoci("init", "--layout", folder / "layout")
    umoci("new", "--image", image)
    steps = [
        "mkdir -p a/b c d; echo 1 >a/b/x; echo 2 >c/y; echo 3 >f; ln f g; ln -s /c link; echo 4 >d/z",
        "rm -r a c g; mkdir a; echo 5 >a/new; echo 6 >c; rm f; mkdir f; chmod 700 d",
    ]
    for step in steps:
        umoci("unpack", "--rootless", "--image", image, folder / "bundle")
        subprocess.run(["sh", "-ec", step], cwd=folder / "bundle/rootfs", check=True)
        umoci("repack", "--image", image, folder / "bundle")
        shutil.rmtree(folder / "bundle")
    (folder / "inserted").mkdir()
    (folder / "inserted/only").write_text("7")
    umoci("insert", "--rootless", "--image", image, "--opaque", folder / "inserted", "/d")
    umoci("unpack", "--rootless", "--image", image, folder / "bundle")
    assert names(folder / "bundle/rootfs") == ["a", "a/new", "c", "d", "d/only", "f", "link"]
    return folder


@pytest.mark.parametrize(
    ("transport", "flags"),
    [
        ("oci", []),
        ("oci", ["--dest-compress-format=zstd"]),
        ("oci-archive", []),
        ("docker-archive", []),
    ],
)
def test_image_matches_umoci(built_by_umoci, tmp_path, unpacked, transport, flags):
    source, copy = f"oci:{built_by_umoci}/layout:one", tmp_path / "copy"
    skopeo = [program("skopeo"), "--insecure-policy", "copy", "-q", *flags]
    subprocess.run([*skopeo, source, f"{transport}:{copy}"], check=True)
    expected = describe(built_by_umoci / "bundle/rootfs")
    assert describe(unpacked(copy)) == expected
    if copy.is_file():
        (tmp_path / "extracted").mkdir()
        subprocess.run(["tar", "-C", tmp_path / "extracted", "-xf", copy], check=True)
        assert describe(unpacked(tmp_path / "extracted")) == expected
        subprocess.run(["gzip", copy], check=True)
        assert describe(unpacked(tmp_path / "copy.gz")) == expected


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        (["a/b/old"], ["a/.wh..wh..opq", "a/b/new"], ["a", "a/b", "a/b/new"]),
        (["a/b/old"], ["a/b/new", "a/.wh..wh..opq"], ["a", "a/b", "a/b/new"]),
        (["a/old"], ["a/new", ".wh.a"], ["a", "a/new"]),
        (["a"], ["a", ".wh.a"], ["a"]),
        (["a", "b/c"], [".wh..wh..opq", "d"], ["d"]),
        (["a/b"], [".wh.a", "a/.wh.b"], []),
        (["a/b"], ["a", "a/.wh.b"], ["a"]),
        (["a"], [".wh.missing", "no/.wh.such", ".wh..wh.plnk/1"], ["a"]),
        (["a/b", symlink("s", "a")], [".wh.s"], ["a", "a/b"]),
        (["a/b/old", symlink("s", "/a/b")], ["s/.wh.old", "s/new"], ["a", "a/b", "a/b/new", "s"]),
        (["a/b", symlink("s", "a")], ["s/", "s/c"], ["a", "a/b", "s", "s/c"]),
        (["a"], [hardlink("b", "a")], ["a", "b"]),
    ],
)
def test_layers_apply_as_specified(tmp_path, unpacked, lower, upper, expected):
    layout = Layout(tmp_path / "layout")
    assert names(unpacked(layout.index(layout.image(tar(*lower), tar(*upper))))) == expected


def test_a_later_layer_leaves_other_names_of_a_file_alone(tmp_path, unpacked):
    layout = Layout(tmp_path / "layout")
    image = layout.image(tar(member("a", b"old"), hardlink("b", "a")), tar(member("a", b"new")))
    root = unpacked(layout.index(image))
    assert ((root / "a").read_text(), (root / "b").read_text()) == ("new", "old")


def test_empty_layers(tmp_path, unpacked):
    layout = Layout(tmp_path / "layout")
    assert names(unpacked(layout.index(layout.image(tar(), tar("a"), b"")))) == ["a"]


def test_this_machines_image_is_chosen_from_a_nested_index(tmp_path, unpacked):
    layout = Layout(tmp_path / "layout")
    entries = [{"mediaType": "application/x-unknown", "digest": "md5:0", "size": 1}]
    for architecture in ("s390x", ARCHITECTURE, "unknown"):
        platform = {"os": "linux", "architecture": architecture}
        entries.append(layout.image(tar(architecture), **platform) | {"platform": platform})
    index = layout.blob(INDEX, {"schemaVersion": 2, "manifests": entries})
    assert names(unpacked(layout.index(index, index))) == [ARCHITECTURE]
