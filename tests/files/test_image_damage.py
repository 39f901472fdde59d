"""Hostile and damaged images: a clear error, nothing outside the target, nothing in the cache."""

import gzip
import lzma
import os
import random
import re
import tarfile

import pytest
from support.tarballs import INDEX, Layout, describe, digest, hardlink, member, names, symlink, tar

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.images.archive import zstd


@pytest.fixture
def refused(unpacked, image_cache):
    def check(image, cause):
        with pytest.raises(ImageError, match=f"^cannot unpack .*{cause}"):
            unpacked(image)
        assert image_cache() == []

    return check


@pytest.fixture
def outside(tmp_path):
    """A directory that must not change."""
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "canary").write_text("safe")
    before = describe(folder, owners=True), folder.stat()[:6], folder.stat().st_ctime_ns
    yield folder
    assert (describe(folder, owners=True), folder.stat()[:6], folder.stat().st_ctime_ns) == before


ESCAPES = {
    "absolute name": lambda out: [member(f"{out}/canary", b"x")],
    "absolute symlink": lambda out: [symlink("s", out), member("s/canary", b"x")],
    "relative symlink": lambda out: [symlink("s", "../" * 30 + str(out)), member("s/canary", b"x")],
    "chain": lambda out: [symlink("a", "."), symlink("b", "a/" + "../" * 30), member(f"b{out}/canary", b"x")],
    "file over symlink": lambda out: [symlink("s", out / "canary"), member("s", b"x")],
    "directory over symlink": lambda out: [symlink("s", out), member("s/", mode=0o777)],
    "symlink over directory": lambda out: [member("d/", mode=0o777), "d/canary/", symlink("d", out)],
    "hard link to symlink": lambda out: [symlink("s", out), hardlink("h", "s"), member("h/canary", b"x")],
    "whiteout": lambda out: [symlink("s", out), "s/.wh.canary"],
    "opaque whiteout": lambda out: [symlink("s", out), "s/.wh..wh..opq"],
}


@pytest.mark.parametrize("escape", ESCAPES)
@pytest.mark.parametrize("layered", [False, True])
def test_members_stay_inside(tmp_path, unpacked, outside, escape, layered):
    members = ESCAPES[escape](outside)
    layout = Layout(tmp_path / "layout")
    assert names(unpacked(layout.index(layout.image(*map(tar, members))) if layered else tar(*members)))


def test_ways_out_that_are_refused(refused, outside):
    up = "../" * 30 + str(outside)
    refused(tar(f"a/{up}/canary"), "would land outside the root")
    refused(tar(hardlink("h", f"{up}/canary")), "would land outside the root")
    refused(tar(hardlink("h", outside / "canary")), "cannot create 'h': No such file")
    refused(tar(symlink("s", outside), hardlink("h", "s/canary")), "cannot create 'h': No such file")
    refused(tar(symlink("a", "b"), symlink("b", "a"), "a/x"), "loop of symlinks")


def test_no_device_or_set_id_program_is_made(unpacked):
    device = member("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3)
    root = unpacked(tar(device, hardlink("again", "null"), member("su", mode=0o6755)))
    assert {name: facts[0] for name, facts in describe(root).items()} == {"su": "-rwxr-xr-x"}


def test_limits(refused, unpacked, monkeypatch):
    monkeypatch.setenv("PYTEST_JAIL_IMAGE_LIMIT", "1m")
    bomb = gzip.compress(tar(member("zeros", bytes(2 << 20))))
    too_large = "more than 1 MiB; if you trust it, raise PYTEST_JAIL_IMAGE_LIMIT"
    refused(bomb, too_large)
    refused(tar(*map(str, range(300))), too_large)
    refused(tar(*(f"{number}/" + "d/" * 200 for number in range(3))), too_large)
    refused(gzip.compress(tar("a") + bytes(2 << 20)), too_large)
    monkeypatch.setenv("PYTEST_JAIL_IMAGE_LIMIT", "lots")
    refused(bomb, "PYTEST_JAIL_IMAGE_LIMIT='lots': expected a size")
    monkeypatch.delenv("PYTEST_JAIL_IMAGE_LIMIT")
    refused(tar("d/" * 300), "more than 256 levels deep")
    refused(tar(member("a", pax_headers={"x": "x" * (17 << 20)})), "header is corrupt or above 16 MiB")
    refused(member("huge", size=1 << 40)[0].tobuf(), "more than 16 GiB")
    assert names(unpacked(bomb)) == ["zeros"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress, zstd.compress])
def test_every_truncation_is_noticed(refused, compress):
    whole = compress(
        tar("d/", member("d/" + "n" * 120, random.Random(1).randbytes(1500)), "last")[: 4096 + 512]
    )
    for size in {*range(0, len(whole), 256), len(whole) - 1}:
        refused(whole[:size], "truncated")


def test_damage(refused, tmp_path):
    whole = tar(member("a", b"content"), "b")
    refused(whole[:1024] + b"X" + whole[1025:], r"corrupt \(bad checksum\)")
    refused(whole[:1024] + bytes(512) + whole[1024:], "data after the archive's end")
    refused(gzip.compress(whole, 0).replace(b"content", b"CONTENT"), "CRC check failed")
    refused(tar(member("a", pax_headers={"size": "-1024"})), "not a tar archive")
    refused(tar(member("a", pax_headers={"mtime": "inf"})), "cannot create 'a'")
    refused(tar(member("a", pax_headers={"path": "a\0b"})), "cannot create")
    refused(b"<html>404</html>" * 100, "not a tar archive")
    refused(tar(), "empty archive")
    os.mkfifo(tmp_path / "fifo")
    refused(tmp_path / "fifo", "neither a file nor a directory")


def test_random_damage_raises_nothing_else(unpacked):
    long = "d/" + "n" * 120
    whole = tar("d/", member(long, b"x" * 600, mtime=1.5), symlink("s", "d"), hardlink("s/h", long))
    chance, failures = random.Random(6), 0
    for _ in range(300):
        blocks = bytearray(whole)
        for _ in range(8):
            blocks[chance.randrange(10) * 512 + chance.randrange(160)] = chance.choice(
                b"\0 -./0179LSgx=\n\xff"
            )
        for start in range(0, 5120, 512):  # keep the checksums right, so that the damage gets further
            if blocks[start + 257 : start + 262] == b"ustar":
                blocks[start + 148 : start + 156] = b"%06o\0 " % tarfile.calc_chksums(blocks[start:])[0]
        try:
            unpacked(bytes(blocks[:-1024]) + b"\0" * 1024)
        except ImageError:
            failures += 1
    assert failures > 100


def test_a_damaged_layout_poisons_nothing(tmp_path, refused, unpacked):
    layout = Layout(tmp_path / "layout")
    manifest = layout.image(tar("a"), tar("b"))
    layout.index(manifest)
    for descriptor in (manifest, layout.config, layout.layers[1]):
        blob = layout.file(descriptor)
        whole = blob.read_bytes()
        blob.write_bytes(whole[:-1] + b"X")
        refused(layout.path, f"does not match its digest {descriptor['digest']}")
        blob.write_bytes(whole[:-1])
        refused(layout.path, "truncated or corrupt")
        blob.unlink()
        refused(layout.path, "incomplete: the file 'blobs/sha256/.*' is missing")
        blob.write_bytes(whole)
    assert names(unpacked(layout.path)) == ["a", "b"]


def test_layouts_that_cannot_be_used(tmp_path, refused):
    layout = Layout(tmp_path / "layout")

    def check(cause, *descriptors):
        refused(layout.index(*descriptors), re.escape(cause))

    def tagged(name):
        return layout.image(tar(name)) | {"annotations": {"org.opencontainers.image.ref.name": name}}

    # The cache's key comes from diff_ids, so one image must not be able to claim another's.
    claimed = {"type": "layers", "diff_ids": [digest(tar("good"))]}
    check("does not match the digest", layout.image(tar("evil"), rootfs=claimed))
    check("2 layers, and its configuration 1", layout.image(tar("a"), tar("b"), rootfs=claimed))
    check("it is for 'linux/s390x'", layout.image(tar("a"), architecture="s390x"))
    check("unsupported media type 'x+encrypted'", layout.image(tar("a"), layer_type="x+encrypted"))
    check("the whiteout 'a/.wh...' names no file", layout.image(tar("a/.wh...")))
    check("several images (its tags: 'one', 'two')", tagged("one"), tagged("two"))
    check("no image for linux/")
    check("is not a sha256 or sha512 digest", tagged("one") | {"digest": "sha256:../../index.json"})
    check("manifests[0].mediaType: is missing", {})
    check("malformed", 3)
    nested = layout.blob(INDEX, {"manifests": []})
    for _ in range(30):
        nested = layout.blob(INDEX, {"manifests": [nested, nested]})
    check("more than 64 nested indexes", nested)
    (layout.path / "index.json").write_text("[" * 100_000)
    refused(layout.path, "'index.json': it is not valid JSON")


def test_a_docker_archive_cannot_name_a_file_of_the_host(refused, outside):
    manifest = member("manifest.json", b'[{"Config": "config", "Layers": []}]')
    refused(
        tar(manifest, "0" * 64, symlink("config", outside / "canary")), "'config' leads outside the image"
    )
