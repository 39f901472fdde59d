"""Whatever a jail leaves, every way of reading its files ends soon and carries nothing dangerous out."""

import errno
import os
import socket
import stat
import tarfile
from pathlib import Path

import pytest
from support.scripts import sh
from support.tarballs import describe

from pytest_jail.errors import JailError
from pytest_jail.sandbox import host
from pytest_jail.sandbox.layers.changes import changes, diff, mark
from pytest_jail.sandbox.layers.export import copy_changes, export_layer
from pytest_jail.sandbox.layers.snapshots import load_layer, take_snapshot


def carry_out(jail, folder):
    """Use every way out. Returns the directories that were made, and the snapshot and loaded layer."""
    assert changes(jail, mark(jail)) == []
    assert [difference[:2] for difference in diff(jail)] == changes(jail)
    copy_changes(jail, folder / "kept")
    export_layer(jail, folder / "layer.tar")
    snapshots = [take_snapshot(jail), load_layer(folder / "layer.tar")]
    assert take_snapshot(jail, previous=snapshots[0]) is snapshots[0]
    return [folder / "kept", *(Path(snapshot.layers[-1]) for snapshot in snapshots)], snapshots


def test_symlinks_fifos_sockets_and_set_id_bits(jail, jails, tmp_path):
    secret = tmp_path / "secret"
    secret.mkdir()
    (secret / "canary").write_text("the host's own")
    before = describe(secret)
    script = f"""
        cd /data; rm edited removed; ln -s {secret} edited; ln -s {secret}/canary link; ln -s loop loop
        mkfifo fifo; touch su; chmod 6755 su; stat -c %a su
    """
    assert sh(jail, script) == "6755\n"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"/proc/self/fd/{jail.root()}/data/removed")

    folders, snapshots = carry_out(jail, tmp_path)
    assert describe(secret) == before
    assert "own" not in repr(diff(jail))
    assert b"host's own" not in (tmp_path / "layer.tar").read_bytes()
    with tarfile.open(tmp_path / "layer.tar") as layer:
        assert layer.getmember("data/su").mode == 0o755
    for folder in folders:
        assert not (folder / "data/su").stat().st_mode & (stat.S_ISUID | stat.S_ISGID)
        fifo = set() if folder.name == "kept" else {"fifo"}
        assert sorted(os.listdir(folder / "data")) == sorted({"edited", "link", "loop", "su"} | fifo)
    for snapshot in snapshots:
        assert sh(jails(snapshot), "cd /data; echo *") == "again edited fifo kept link loop su tree\n"


def test_sparse_files_and_hard_links_take_no_more_room_outside(jail, jails, tmp_path):
    script = """
        cd /data; truncate -s 1000G empty; echo end | dd of=holes bs=1M seek=1000000 2>/dev/null
        yes | head -c 1000000 >0; for name in $(seq 200); do ln 0 $name; done
    """
    sh(jail, script)
    folders, snapshots = carry_out(jail, tmp_path)
    assert (tmp_path / "layer.tar").stat().st_size < 2_000_000
    for folder in folders:
        files = {status.st_ino: status for status in map(os.stat, (folder / "data").iterdir())}
        assert sum(status.st_blocks * 512 for status in files.values()) < 2_000_000
    for snapshot in snapshots:
        script = "cd /data; tail -c 4 holes; stat -c %s empty 200"
        assert sh(jails(snapshot), script).split() == ["end", str(1000 << 30), "1000000"]


@pytest.mark.guest
def test_mode_000_hides_nothing(jail, jails, tmp_path):
    sh(jail, "cd /data; mkdir -p a/b; echo inside >a/b/c; ln a/b/c z; rm tree/a; chmod 0 a/b/c a/b a tree")
    folders, snapshots = carry_out(jail, tmp_path)
    assert (folders[0] / "data/a/b/c").read_text() == "inside\n"
    assert [difference.new_text for difference in diff(jail) if difference.path.endswith("/c")] == [
        "inside\n"
    ]
    reopen = "cd /data; for x in a a/b a/b/c tree; do stat -c %a $x; chmod 700 $x; done; cat a/b/c; ls tree"
    for it in (jail, *map(jails, snapshots)):
        assert sh(it, reopen).split() == ["0", "0", "0", "0", "inside", "sub"]


@pytest.mark.parametrize(("name", "levels", "listed"), [("d", 3000, 255), ("d" * 250, 30, 15)])
def test_a_very_deep_tree(jail, tmp_path, name, levels, listed):
    fd = os.open("data", os.O_PATH, dir_fd=jail.root())
    for _ in range(levels):
        os.mkdir(name, dir_fd=fd)
        fd, parent = os.open(name, os.O_PATH, dir_fd=fd), fd
        os.close(parent)
    os.close(fd)
    assert len(changes(jail)) == listed
    assert changes(jail, mark(jail)) == []
    assert copy_changes(jail, tmp_path / "kept") == ["/data" + f"/{name}" * (listed + 1)]
    for operation in (take_snapshot, lambda jail: export_layer(jail, tmp_path / "layer.tar")):
        with pytest.raises(JailError, match="more than 256 levels deep or 3800 bytes long"):
            operation(jail)


def test_renaming_a_directory_does_not_uncover_what_is_hidden_in_it(jails, project, tmp_path):
    (project / "src/answers").mkdir()
    (project / "src/answers/key").write_text("forty-two")
    shown, hiding = jails(), jails(hidden=(f"{project}/src/answers",))
    for jail, leaks in [(shown, True), (hiding, False)]:
        sh(jail, f"mv {project}/src {project}/moved || true")
        export_layer(jail, tmp_path / "layer.tar")
        assert (b"forty-two" in (tmp_path / "layer.tar").read_bytes()) == leaks


def test_a_jail_that_moves_the_project_and_leaves_a_symlink(jail, jails, project, tmp_path):
    (tmp_path / "secret/project").mkdir(parents=True)
    (tmp_path / "secret/project/canary").touch()
    sh(jail, f"echo new >{project}/new; echo >{tmp_path}/beside")
    root, parent = jail.root(), str(tmp_path)[1:]
    try:
        os.rename(parent, "moved", src_dir_fd=root, dst_dir_fd=root)
        os.symlink(tmp_path / "secret", parent, dir_fd=root)
    except OSError as error:
        assert (error.errno, host.identity().confined) == (errno.EXDEV, True)
    for snapshot in carry_out(jail, tmp_path)[1]:
        assert sh(jails(snapshot), f"cd {project}; echo *") == "new notes src\n"


def test_a_jail_that_swaps_files_while_they_are_read(jail, tmp_path):
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret/canary").write_text("the host's own")
    script = f"""
        cd /data
        for round in $(seq 100000); do
            mkdir x; echo 1 >x/canary; echo 2 >y; rm -r x y
            ln -s {tmp_path}/secret x; ln -s {tmp_path}/secret/canary y; rm x y; mkfifo x y; rm x y
        done
    """
    jail.spawn(["/bin/sh", "-c", script], env={"PATH": "/bin:/usr/bin"}, cwd="/", fds={})
    sizes = []
    while len(sizes) < 200 or len(set(sizes)) < 3:
        assert "own" not in repr(diff(jail, mark(jail)))
        export_layer(jail, tmp_path / "layer.tar")
        layer = (tmp_path / "layer.tar").read_bytes()
        assert b"host's own" not in layer
        take_snapshot(jail)
        sizes.append(len(layer))
        assert len(sizes) < 20_000
