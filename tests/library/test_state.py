"""A Jail's files over time, and modules loaded beside its commands."""

import json
import tarfile

import pytest
from support.command import eventually

import pytest_jail


def sh(jail, script):
    return jail.run(script, shell=True, check=True, text=True).stdout


def test_changes_marks_and_diffs(box):
    sh(box, "echo one >/a; rm /etc/os-release")
    mark = box.mark()
    sh(box, "echo two >>/a")
    assert box.changes() == [("/a", "added"), ("/etc/os-release", "deleted")]
    assert box.changes(since=mark) == [("/a", "modified")]
    [difference] = box.diff(since=mark)
    assert (difference.old_size, difference.new_text) == (4, "one\ntwo\n")


def test_restore_and_reset_kill_processes_and_put_files_back(box):
    sh(box, "echo one >/a")
    snapshot = box.snapshot()
    command = box.spawn("echo two >/a; echo written; sleep 1000", shell=True)
    command.stdout.readline()
    box.restore(snapshot)
    assert command.returncode == -9 and sh(box, "cat /a") == "one\n"
    box.reset()
    assert sh(box, "ls /a || true") == ""


def test_branches_are_independent_and_outlive_their_parent(box):
    sh(box, "echo base >/a")
    with box.fork() as left, box.fork(memory="32m") as right:
        assert left.snapshot() is right.snapshot()
        sh(box, "echo parent >>/a")
        sh(left, "echo left >>/a")
        with box.fork() as later:
            box.close()
            assert [sh(it, "cat /a").split()[1:] for it in (left, right, later)] == [["left"], [], ["parent"]]
        left.reset()
        assert sh(left, "cat /a") == "base\n" and right.limits.memory_bytes == 32 << 20


def test_a_snapshot_sees_what_a_running_command_wrote_since_the_last(box):
    box.run("(while :; do echo >>/log; sleep 0.01; done) >/dev/null 2>&1 &", shell=True)

    def size():
        with box.fork() as branch:
            return len(sh(branch, "cat /log || true"))

    first = size()
    eventually(lambda: size() > first)


def test_an_exported_layer_loads_into_another_jail(box, make, tmp_path):
    sh(box, "echo one >/a; rm /etc/os-release")
    box.export(tmp_path / "layer.tar.gz")
    loaded, restored = make(layers=[tmp_path / "layer.tar.gz"]), make()
    restored.restore(tmp_path / "layer.tar.gz")
    for jail in (loaded, restored):
        assert sh(jail, "cat /a; cat /etc/os-release || true") == "one\n"


def test_branches_share_their_snapshot(box):
    sh(box, "head -c 20971520 /dev/urandom >/big")
    branches = [box.fork() for _ in range(10)]
    try:
        assert {sh(it, "stat -c %s /big") for it in branches} == {"20971520\n"}
        assert sum(it.stats().memory_bytes for it in branches) < 20 << 20
    finally:
        for branch in branches:
            branch.close()


@pytest.mark.parametrize("first", ["load", "run"])
def test_a_module_shares_the_jail_with_commands_under_stricter_defaults(make, first):
    jail = make(pids=30)
    if first == "run":
        sh(jail, "true")
    reader = jail.load("reader", source="def read(path): return open(path).read()")
    sh(jail, "echo hi >/a")
    assert reader.read("/a") == "hi\n"
    assert (jail.limits.memory_bytes, jail.limits.pids) == (512 << 20, 30)


def test_a_limit_in_a_module_raises(make):
    hog = make(memory="64m").load("hog", source="def eat(): return len(b'x' * (200 << 20))")
    with pytest.raises(pytest_jail.OutOfMemory):
        hog.eat()


def test_later_jails_follow_an_edited_profile(make, tmp_path):
    profile = tmp_path / "profile.json"
    statuses = []
    for action in ("ALLOW", "ERRNO", "ALLOW"):
        rule = {"names": ["mkdir", "mkdirat"], "action": f"SCMP_ACT_{action}"}
        profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
        statuses.append(make(seccomp=profile).run(["mkdir", "/tmp/x"]).returncode)
    assert statuses == [0, 1, 0]


def test_later_jails_follow_a_rebuilt_image(make, busybox_root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for version in ("one", "two"):
        (tmp_path / "version").write_text(version)
        with tarfile.open(tmp_path / "root.tar", "w") as archive:
            archive.add(busybox_root, ".")
            archive.add(tmp_path / "version", "version")
        assert sh(make(rootfs=tmp_path / "root.tar"), "cat /version") == version
