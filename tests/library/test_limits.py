"""Limits, events and control of a live jail."""

import signal
import subprocess
import time
from subprocess import PIPE

import pytest
from support.command import PATIENCE, eventually

import pytest_jail
from pytest_jail import Jail, JailError, SettingError

#: 100 MiB at most, so that the machine is safe even if the limit fails.
BOMB = "head -c 104857600 /dev/zero | tail >/dev/null"
SPIN = "while :; do :; done"
KILLS = [
    ({"memory": "16m"}, BOMB, "oom", pytest_jail.OutOfMemory),
    ({"timeout": 0.3}, "sleep 1000", "timeout", pytest_jail.TimedOut),
    ({"cpu_time": 0.1}, SPIN, "cpu-time", pytest_jail.CpuTimeExceeded),
    ({"output": "10k"}, "head -c 99999 /dev/zero; sleep 1000", "output", pytest_jail.OutputExceeded),
]
each_kill = pytest.mark.parametrize(
    ("limit", "script", "verdict", "error"), KILLS, ids=[it[2] for it in KILLS]
)


@pytest.mark.guest
@each_kill
def test_a_limit_gives_its_verdict_and_the_jail_lives_on(make, limit, script, verdict, error):
    jail = make()
    jail.run(["touch", "/kept"])
    jail.update(**limit)
    done = jail.run(script, shell=True)
    assert done.verdict == verdict and "limit" in done.message
    with pytest.raises(error, match="limit") as caught:
        done.check_returncode()
    assert isinstance(caught.value, subprocess.CalledProcessError)
    jail.update(timeout=None, cpu_time=None)
    assert jail.run(["cat", "/kept"], check=True).verdict == "ok"
    assert [event.kind for event in jail.events() if event.kind != "throttled"] == [verdict]


@each_kill
@pytest.mark.parametrize("how", ["spawned", "left-behind"])
def test_a_limit_holds_while_nobody_waits(make, limit, script, verdict, error, how):
    jail = make(**limit)
    if how == "spawned":
        command = jail.spawn(script, shell=True)
        assert eventually(lambda: command.verdict) == verdict
    else:
        quiet = "" if verdict == "output" else ">/dev/null 2>&1"
        jail.run(f"setsid sh -c 'sleep 0.1; {script}' {quiet} &", shell=True)
    assert "limit" in jail.wait_for_event(verdict, PATIENCE).message
    eventually(lambda: jail.stats().processes == 0)


def test_a_limit_ends_the_other_commands_and_says_so(make):
    jail = make(output="1k")
    server = jail.spawn(["sleep", "1000"])
    assert len(jail.run(["head", "-c", "5000", "/dev/zero"]).stdout) == 1024
    assert (server.wait(), server.verdict) == (-signal.SIGKILL, "output")
    assert "another command" in server.message


def test_an_oom_kill_does_not_reach_the_next_command(make):
    jail = make(memory="16m")
    jail.spawn(["sleep", "1000"])
    assert jail.run(BOMB, shell=True).verdict == "oom"
    assert jail.run(["sleep", "0.3"]).verdict == "ok"
    assert [event.kind for event in jail.events()] == ["oom"]


def test_each_command_has_the_whole_output_limit(make):
    jail = make(output=1000)
    assert [jail.run(["head", "-c", "1000", "/dev/zero"]).verdict for _ in range(3)] == ["ok"] * 3


def test_a_command_that_has_ended_is_not_timed_out_for_a_slow_reader(make):
    jail = make()
    with jail.spawn(["head", "-c", "100000", "/dev/zero"], stdout=PIPE) as command:
        command.wait()
        jail.update(timeout=0.01)
        time.sleep(0.2)
        assert (len(command.stdout.read()), command.verdict, jail.events()) == (100_000, "ok", [])


def test_throttling_is_an_event_while_it_happens_and_can_fail_a_command(make):
    jail = make(cpus=0.02, on_throttle="fail")
    jail.spawn(SPIN, shell=True)
    jail.wait_for_event("throttled", PATIENCE)
    assert jail.stats().throttled_periods >= 2
    with pytest.raises(pytest_jail.Throttled, match=r"limit 0\.02 cpus"):
        jail.run(["sleep", "1"], check=True)
    with pytest.raises(TimeoutError):
        jail.wait_for_event("oom", 0)


@pytest.mark.guest
def test_pause_stops_processes_and_the_clock(box):
    command = box.spawn(SPIN, shell=True)
    began = time.monotonic()
    box.pause()
    limit = time.monotonic() - began + 0.5
    box.update(timeout=limit)
    used = box.stats().cpu_seconds
    time.sleep(limit + 0.2)
    assert box.stats().cpu_seconds - used < 0.02 and command.poll() is None
    with pytest.raises(JailError, match="paused"):
        box.run(["true"])
    box.resume()
    assert (command.wait(), command.verdict) == (-signal.SIGKILL, "timeout")


def test_kill_empties_a_paused_jail_and_keeps_its_files(box):
    command = box.spawn("touch /kept; setsid sleep 1000 & sleep 1000; true", shell=True)
    eventually(lambda: box.stats().processes == 3)
    box.pause()
    box.kill()
    assert (command.returncode, command.verdict, box.stats().processes) == (-signal.SIGKILL, "ok", 0)
    box.run(["cat", "/kept"], check=True)


def test_update_changes_only_what_it_names_and_only_limits(make):
    jail = make(memory="16m", pids=20)
    assert jail.run(BOMB, shell=True).verdict == "oom"
    jail.update(memory="512m")
    assert jail.run(BOMB, shell=True, check=True).usage.peak_memory_bytes > 100 << 20
    stats = jail.stats()
    assert (stats.limits.memory_bytes, stats.limits.pids) == (512 << 20, 20)
    assert stats.oom_kills and stats.memory_bytes < 100 << 20 < stats.peak_memory_bytes
    with pytest.raises(SettingError, match="network cannot change while a jail lives"):
        jail.update(network="host")
    jail.reset()
    assert jail.limits.memory_bytes == 512 << 20


@pytest.mark.parametrize("folder", ["/", "/usr/bin", "/usr/lib"])
def test_a_system_directory_is_not_taken_for_a_project_to_hide(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with Jail() as jail:
        assert jail.run(["echo", "here"]).stdout == b"here\n"
