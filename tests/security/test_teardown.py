"""Nothing outlives a run, however it ends. tests/soak measures how soon."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.runs import PYTEST, is_alive, quiet_environment, wait_until

#: It ignores what it can, leaves a daemon, says so, and waits for the word to end.
STUBBORN = """
import os, pathlib, signal, subprocess, time, pytest

@pytest.mark.jail(mounts=["signs:/signs:rw"])
def test_stubborn():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    subprocess.Popen(["sleep", "300"], start_new_session=True)
    pathlib.Path("/signs/ready").touch()
    for _ in range(6000):
        if os.path.exists("/signs/finish"):
            break
        time.sleep(0.05)
"""
LIBRARY = """
import pathlib, sys
from pytest_jail import Jail

with Jail(cpus=0.5) as jail:
    jail.spawn(["sleep", "300"])
    jail.snapshot()
    jail.pause()
    pathlib.Path("signs/ready").touch()
    sys.stdin.read()
"""
CLEAN = [sys.executable, "-m", "pytest_jail", "clean"]


class Run:
    """A program with a jail that is at work."""

    def __init__(self, caller, folder, argv):
        for name in ("signs", "tmp"):
            (folder / name).mkdir(parents=True)
        (folder / "test_stubborn.py").write_text(STUBBORN)
        self.folder = caller.own(folder)
        self.env = quiet_environment(TMPDIR=folder / "tmp")
        self.process = caller.popen(
            argv, cwd=folder, env=self.env, stdin=subprocess.PIPE, start_new_session=True
        )
        wait_until(lambda: (folder / "signs/ready").exists() or self.process.poll() is not None)
        self.descendants = psutil.Process(self.process.pid).children(recursive=True)
        assert "sleep" in [it.name() for it in self.descendants]
        held = [os.readlink(it.path) for it in os.scandir(f"/proc/{self.process.pid}/fd")]
        #: Its cgroups and scratch directories, each of which it holds open.
        self.owned = {
            it
            for it in held
            if os.path.basename(it).startswith(("pytest-jail-", "pytest_jail_")) and os.path.isdir(it)
        }

    def left(self):
        return [*filter(is_alive, self.descendants), *filter(os.path.exists, self.owned)]

    def kill_with_helpers(self):
        self.process.send_signal(signal.SIGSTOP)
        helpers = psutil.Process(self.process.pid).children()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for helper in helpers:
                helper.send_signal(number)
        self.process.kill()
        self.process.wait()
        assert wait_until(lambda: not any(map(is_alive, helpers)))

    def close(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def start(caller, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*argv):
            folder = tmp_path / str(len(os.listdir(tmp_path)))
            return stack.enter_context(contextlib.closing(Run(caller, folder, argv)))

        yield start


def assert_nothing_is_left(run, caller):
    wait_until(lambda: not run.left() and not caller.leftovers())
    assert run.left() + caller.leftovers() == []
    assert not list(run.folder.glob("tmp/pytest_jail_*"))


@pytest.mark.parametrize(
    ("name", "send"),
    [
        ("SIGINT", os.killpg),
        ("SIGTERM", os.kill),
        ("SIGHUP", os.killpg),
        ("SIGKILL", os.kill),
        ("SIGKILL", os.killpg),
    ],
)
def test_signal_to_pytest(caller, start, name, send):
    run = start(*PYTEST)
    assert run.owned
    send(run.process.pid, getattr(signal, name))
    assert run.process.wait(60) == (2 if name == "SIGINT" else -getattr(signal, name))
    assert_nothing_is_left(run, caller)


@pytest.mark.parametrize("scope", ["test", "worker"])
def test_sigkill_to_the_controller_of_workers(caller, start, scope):
    run = start(*PYTEST, "-n1", f"--jail-scope={scope}", "--jail-mounts=signs:/signs:rw")
    run.process.kill()
    assert_nothing_is_left(run, caller)


def test_sigkill_to_a_worker(caller, start):
    run = start(*PYTEST, "-n1", "--max-worker-restart=0")
    [worker] = [it for it in psutil.Process(run.process.pid).children() if it.name().startswith("python")]
    worker.kill()
    assert run.process.wait(60) == 1
    assert_nothing_is_left(run, caller)


@pytest.mark.guest
def test_sigkill_to_the_owner_of_a_paused_jail(caller, start):
    run = start(sys.executable, "-c", LIBRARY)
    run.process.kill()
    assert_nothing_is_left(run, caller)


def test_clean_removes_what_is_stale_and_spares_a_live_run(caller, start):
    live, dead = start(*PYTEST), start(sys.executable, "-c", LIBRARY)
    dead.kill_with_helpers()
    assert dead.owned and all(map(os.path.exists, dead.owned))

    done = caller.run(CLEAN, env=dead.env, check=True)
    # Any other run on this machine may be the first to remove a stale directory in /dev/shm.
    assert {f"removed {it}" for it in dead.owned if "/dev/shm" not in it} <= set(done.stdout.splitlines())
    assert wait_until(lambda: not dead.left())
    caller.run(CLEAN, env=live.env, check=True)
    assert all(map(os.path.exists, live.owned))
    (live.folder / "signs/finish").touch()
    assert live.process.wait(60) == 0


def test_the_next_run_removes_what_is_stale(caller, start):
    dead = start(*PYTEST)
    dead.kill_with_helpers()
    assert caller.leftovers()
    (dead.folder / "signs/finish").touch()
    caller.run(PYTEST, cwd=dead.folder, env=dead.env, check=True)
    assert_nothing_is_left(dead, caller)


def test_clean_follows_no_symlink_and_takes_only_its_own_names(caller, tmp_path):
    for name in ("precious", "pytest-jail-notes", "pytest-jail-0123abcd"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    (tmp_path / "pytest-jail-0123abcd/link").symlink_to(tmp_path / "precious")
    (tmp_path / "pytest-jail-4567abcd").symlink_to(tmp_path / "precious")
    caller.run(CLEAN, env=quiet_environment(TMPDIR=caller.own(tmp_path)), check=True)
    assert sorted(os.listdir(tmp_path)) == ["precious", "pytest-jail-4567abcd", "pytest-jail-notes"]
    assert (tmp_path / "precious/file").exists()
