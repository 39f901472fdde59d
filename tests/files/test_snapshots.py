"""Snapshots and the branches that share them."""

import gc
import mmap
import os
import random
import subprocess

import pytest
from support.scripts import listing, sh

from pytest_jail.sandbox.layers.changes import changes
from pytest_jail.sandbox.layers.export import export_layer
from pytest_jail.sandbox.layers.snapshots import MOST_LAYERS, load_layer, take_snapshot
from pytest_jail.settings import Settings
from pytest_jail.values import User


def disk_space(*snapshots):
    layers = {layer for snapshot in snapshots for layer in snapshot.layers}
    return int(subprocess.check_output(["du", "-csB1", *layers]).split()[-2])


@pytest.mark.guest
def test_branches_start_alike_and_part(busy_jail, jails, project):
    snapshot = take_snapshot(busy_jail)
    frozen = listing(busy_jail, "/data", "/tmp", project)
    sh(busy_jail, "echo later >/data/edited")
    one, other = jails(snapshot), jails(snapshot)
    sh(one, f"rm /data/one; echo mine >{project}/notes")
    assert changes(one) == [("/data/one", "deleted"), (f"{project}/notes", "added")]
    assert changes(other) == []
    assert listing(other, "/data", "/tmp", project) == frozen


def test_the_callers_umask_does_not_reach_a_branch(jails, data_root):
    as_nobody = {"settings": Settings(rootfs=str(data_root), user=User(65534, 65534))}
    jail = jails(**as_nobody)
    sh(jail, "mkdir /tmp/d; echo x >/tmp/d/f")
    umask = os.umask(0o077)
    try:
        snapshot = take_snapshot(jail)
    finally:
        os.umask(umask)
    script = "stat -c '%a %u %n' / /tmp /tmp/d /tmp/d/f; echo y >>/tmp/d/f"
    assert sh(jails(snapshot, **as_nobody), script) == sh(jail, script)


def test_100_branches_take_the_space_of_one(jail, jails):
    def space(branches):
        """The snapshot, and the filesystem that each branch writes to."""
        usages = [os.fstatvfs(branch.overlays()[0].upper) for branch in branches]
        return disk_space(snapshot) + sum((it.f_blocks - it.f_bfree) * it.f_frsize for it in usages)

    sh(jail, "yes | head -c 200000000 >/data/large")
    snapshot = take_snapshot(jail)
    branches = [jails(snapshot)]
    one = space(branches)
    for number in range(99):
        branches.append(jails(snapshot))
        assert sh(branches[-1], f"echo {number} >/data/mine; tail -c 2 /data/large") == "y\n"
    assert 200_000_000 < one < space(branches) < 1.1 * one


@pytest.mark.guest
def test_snapshots_of_one_jail_share_what_is_unchanged(jail, jails):
    sh(jail, "yes | head -c 5000000 >/data/large; rm /data/removed")
    first = take_snapshot(jail)
    assert take_snapshot(jail, previous=first) is first
    sh(jail, "echo 2 >/data/small")
    second = take_snapshot(jail, previous=first)
    assert disk_space(first, second) < 1.1 * disk_space(first)
    assert listing(jails(second), "/data") == listing(jail, "/data") != listing(jails(first), "/data")
    assert take_snapshot(jails(second), second) is second


@pytest.mark.guest
def test_a_write_through_a_mapping_is_not_missed(jail, jails):
    sh(jail, "echo old >/data/mapped")
    fd = os.open("data/mapped", os.O_RDWR, dir_fd=jail.root())
    with open(fd, "r+b"), mmap.mmap(fd, 0) as mapping:
        mapping[:1] = b"o"
        first = take_snapshot(jail)
        mapping[:3] = b"new"
        assert sh(jails(take_snapshot(jail, previous=first)), "cat /data/mapped") == "new\n"
    assert sh(jails(first), "cat /data/mapped") == "old\n"


def test_directories_go_with_their_last_snapshot(jail, jails):
    sh(jail, "mkdir -p /data/a/b; chmod 0 /data/a/b /data/a; rm /data/removed")
    snapshot = take_snapshot(jail)
    layers = snapshot.layers
    assert [os.path.isdir(layer) for layer in layers] == [True, True]
    with pytest.raises(ValueError, match="not opened on this snapshot"):
        take_snapshot(jail, snapshot)
    del snapshot
    gc.collect()
    assert [os.path.isdir(layer) for layer in layers] == [False, False]


@pytest.mark.parametrize("seed", range(3))
def test_a_long_line_of_branches_matches_one_jail(jails, project, tmp_path, seed, removable_directories):
    """The same random steps in one jail, and in a chain that is snapshotted, merged, exported and loaded."""
    chance = random.Random(seed)
    paths = ["tree", "tree/sub", "tree/sub/b", "tree/a", "again", "again/sub", "kept", "new", "new/sub"]
    paths = [f"/data/{path}" for path in paths] + [f"{project}/{path}" for path in ("src", "src/module.py")]
    verbs = ["rm -rf {0}", "mkdir -p {0}", "mv -T {0} {1}", "echo {2} >{0}", "rm -rf {0}; mkdir {0}"]
    verbs += ["rm -rf {0}; ln -s missing/x {0}", "rm -rf {0}; touch {0}"]

    def contents(jail):
        return sh(
            jail, f"cd /; find data {project} | sort; find data {project} -type f | sort | xargs -r cat"
        )

    plain, branch, snapshot = jails(), jails(), None
    for step in range(16):
        script = "".join(
            f"{{ {chance.choice(verbs).format(*chance.sample(paths, 2), step)}; }} 2>/dev/null || true\n"
            for _ in range(4)
        )
        for jail in (plain, branch):
            sh(jail, script)
        snapshot = take_snapshot(branch, snapshot)
        assert len(snapshot.layers) <= MOST_LAYERS + 1
        branch = jails(snapshot)
        assert contents(branch) == contents(plain)
    for jail in (plain, branch):
        export_layer(jail, tmp_path / "layer.tar")
        assert contents(jails(load_layer(tmp_path / "layer.tar"))) == contents(plain)
