"""What makes ``pytest-jail run`` a container, seen from outside, as root and as an ordinary user."""

import os
import re
import signal
import socket
import subprocess
import time

import pytest
from support.command import PATIENCE, jail_cgroups, run, start

#: 200 MiB at most, so that the machine is safe even if the limit fails.
BOMB = "head -c 209715200 /dev/zero | tail"


def read(cgroups, *names):
    [text] = [(it / name).read_text().strip() for it in cgroups for name in names if (it / name).exists()]
    return text


@pytest.mark.guest
def test_it_is_pid_one_alone_on_a_host_of_its_own_and_its_status_comes_back(caller, busybox_root):
    script = (
        "echo $$; hostname; sleep 100 & until grep -q sleep /proc/$!/comm; do :; done; "
        "ps -o pid,comm; exit 42"
    )
    done = run(caller, "--no-init", busybox_root, "sh", "-c", script)
    pid, hostname, _, *processes = done.stdout.splitlines()
    assert (pid, done.returncode, done.stderr) == ("1", 42, "")
    assert re.fullmatch("jail-[0-9a-f]{8}", hostname)
    assert [line.split()[1] for line in processes] == ["sh", "sleep", "ps"]


def test_each_run_has_a_new_hostname_unless_one_is_given(caller, busybox_root):
    names = {run(caller, busybox_root, "hostname").stdout.strip() for _ in range(2)}
    assert len(names - {socket.gethostname()}) == 2
    assert run(caller, "--hostname", "grader", busybox_root, "hostname").stdout == "grader\n"


def test_the_mount_table_holds_only_the_jails_mounts(caller, busybox_root):
    table = [line.split() for line in run(caller, busybox_root, "cat", "/proc/mounts").stdout.splitlines()]
    ours = r"/|/(proc|sys|dev)(/.*)?|/tmp|/etc/(hosts|hostname|passwd|group)"
    assert [row[1] for row in table if not re.fullmatch(ours, row[1])] == []
    assert [row[2] for row in table if row[1] == "/"] == ["overlay"]
    assert {row[3][:3] for row in table if row[2].startswith("cgroup")} == {"ro,"}


def test_no_host_path_is_reachable(caller, busybox_root):
    canary = caller.home / "canary"
    canary.write_text("secret\n")
    script = f"""
        for way in "" /../.. /proc/1/root /proc/1/cwd/.. /proc/1/root/../.. /proc/self/fd/*; do
            cat $way{canary}
        done
        find / -xdev -name canary -o -name 'python*'
        ls /proc/1/fd
    """
    folder = os.open(caller.home, os.O_RDONLY)
    try:
        done = run(caller, busybox_root, "sh", "-c", script + "true", pass_fds=[folder])
    finally:
        os.close(folder)
    assert done.stdout.split() == ["0", "1", "2"]
    control = run(caller, "--mounts", caller.home, busybox_root, "sh", "-c", script)
    assert "secret" in control.stdout


@pytest.mark.guest
@pytest.mark.parametrize("ending", ["exit", "ctrl-c"])
def test_the_cgroup_holds_the_limits_and_is_gone_afterwards(caller, busybox_root, ending):
    limits = "--memory", "128m", "--cpus", "0.5", "--pids", "33"
    with start(caller, *limits, busybox_root, "sh", "-c", "echo ready; hostname; exec cat") as process:
        cgroups = jail_cgroups(caller, process.stdout.readline().strip())
        assert read(cgroups, "memory.max", "memory.limit_in_bytes") == str(128 << 20)
        assert read(cgroups, "cpu.max", "cpu.cfs_quota_us") in ("50000 100000", "50000")
        assert read(cgroups, "pids.max") == "33"
        assert len((cgroups[0] / "cgroup.procs").read_text().split()) >= 1
        if ending == "exit":
            process.stdin.close()
        else:
            print("cat has started", file=process.stdin, flush=True)
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == (0 if ending == "exit" else 130)
        assert process.stderr.read() == ""
    assert [it for it in cgroups if it.exists() or it.parent.exists()] == []


@pytest.mark.guest
def test_a_memory_bomb_is_killed_and_its_neighbour_is_not(caller, busybox_root):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour:
        done = run(caller, "--memory", "32m", busybox_root, "sh", "-c", f"{BOMB} >/dev/null; exit 0")
        assert neighbour.poll() is None
    assert done.returncode == 137
    assert "pytest-jail: killed: out of memory: limit 32 MiB, peak" in done.stderr


def test_the_same_bomb_fits_under_a_higher_limit(caller, busybox_root):
    assert run(caller, "--memory", "1g", busybox_root, "sh", "-c", f"{BOMB} >/dev/null").returncode == 0


@pytest.mark.guest
def test_yes_is_held_to_its_share(caller, busybox_root):
    script = "echo ready; hostname; exec yes >/dev/null"
    began = time.monotonic()
    with start(caller, "--cpus", "0.1", "--timeout", PATIENCE, busybox_root, "sh", "-c", script) as process:
        cgroups = jail_cgroups(caller, process.stdout.readline().strip())
        time.sleep(1.5)
        counters = " ".join(path.read_text() for it in cgroups for path in it.glob("cpu.stat"))
        if used := re.search(r"usage_usec (\d+)", counters):
            seconds = int(used[1]) / 1e6
        else:
            seconds = int(read(cgroups, "cpuacct.usage")) / 1e9
        wall = time.monotonic() - began
        process.terminate()
        assert process.wait(PATIENCE) == 143
        assert "pytest-jail: throttled: limit 0.1 cpus" in process.stderr.read()
    assert 0 < seconds <= 0.1 * wall + 0.05


def test_the_root_is_never_modified_and_only_rw_mounts_are(caller, busybox_root, tmp_path):
    caller.own(tmp_path)
    mounts = "--mounts", f"{tmp_path}:/out:rw", "--mounts", f"{tmp_path}:/in"
    script = "echo a >/new && cat /new; echo b >/out/b; echo c >/in/c"
    done = run(caller, *mounts, busybox_root, "sh", "-c", script)
    assert done.stdout == "a\n" and "Read-only file system" in done.stderr
    assert os.listdir(tmp_path) == ["b"] and not (busybox_root / "new").exists()
