"""``Jail.spawn`` has Popen's habits, and commands share the jail."""

import select
import signal
import subprocess
from subprocess import DEVNULL, PIPE, STDOUT

import pytest
from support.command import PATIENCE, eventually

both_ways = pytest.mark.parametrize("way", [None, PIPE], ids=["captured", "pipe"])


def test_a_server_and_its_client_share_files_and_loopback(box):
    box.run("mkdir /www; echo hello >/www/index.html", shell=True)
    server = box.spawn(["httpd", "-f", "-p", "8080", "-h", "/www"])
    assert eventually(lambda: box.run(["wget", "-qO-", "http://127.0.0.1:8080"]).stdout) == b"hello\n"
    assert (server.poll(), server.verdict, server.usage) == (None, None, None)
    assert box.run(["cat", f"/proc/{server.pid}/comm"]).stdout == b"httpd\n"
    server.terminate()
    assert (server.wait(), server.returncode, server.verdict) == (-signal.SIGTERM, -signal.SIGTERM, "ok")
    server.terminate()


@both_ways
def test_a_conversation_and_then_the_rest(box, way):
    script = 'read -r it; echo "<$it>"; echo buffered; cat; echo done >&2'
    with box.spawn(script, shell=True, stdin=PIPE, stdout=way, stderr=way, text=True) as command:
        command.stdin.write("one\n")
        assert command.stdout.readline() == "<one>\n"
        assert command.communicate("x" * 500_000) == ("buffered\n" + "x" * 500_000, "done\n")
    assert command.returncode == 0


@both_ways
def test_a_timeout_leaves_it_running_and_loses_no_output(box, way):
    with box.spawn("echo early; sleep 1000; true", shell=True, stdout=way, stderr=STDOUT) as command:
        eventually(lambda: box.stats().processes == 2)
        for wait in (command.wait, command.communicate):
            with pytest.raises(subprocess.TimeoutExpired):
                wait(timeout=0.02)
        assert command.poll() is None
        command.kill()
        assert command.communicate() == (b"early\n", None)
        assert (command.returncode, command.verdict) == (-signal.SIGKILL, "ok")


def test_captured_output_never_stalls_the_command_and_outlives_the_jail(box):
    command = box.spawn(["head", "-c", "5000000", "/dev/zero"])
    assert command.wait(PATIENCE) == 0
    box.close()
    assert command.stdout.read() == bytes(5_000_000)


def test_a_pipe_can_be_selected_and_chained(box):
    with box.spawn(["yes"], stdout=PIPE, stderr=DEVNULL) as source:
        assert select.select([source.stdout], [], [], PATIENCE)[0]
        assert box.run(["head", "-2"], stdin=source.stdout).stdout == b"y\ny\n"
    assert source.returncode == -signal.SIGPIPE


def test_a_file_has_all_the_output_once_it_has_ended(box, tmp_path):
    with open(tmp_path / "log", "wb") as log:
        command = box.spawn(["head", "-c", "999999", "/dev/zero"], stdout=log)
    command.wait()
    assert (tmp_path / "log").stat().st_size == 999_999


def test_a_signal_that_nobody_sent_is_a_crash(box):
    command = box.spawn("kill -SEGV $$", shell=True)
    assert (command.wait(), command.verdict, command.message) == (
        -11,
        "crashed",
        "crashed: killed by SIGSEGV",
    )


def test_an_exception_in_its_block_kills_it(box):
    with pytest.raises(ZeroDivisionError), box.spawn(["sleep", "1000"]) as command:
        raise ZeroDivisionError
    assert command.returncode == -signal.SIGKILL


def test_an_exception_leaves_its_block_though_the_jail_is_paused(box):
    with pytest.raises(ZeroDivisionError), box.spawn(["sleep", "1000"]) as command:
        box.pause()
        raise ZeroDivisionError
    box.resume()
    assert command.wait() == -signal.SIGKILL


def test_closing_the_jail_does_not_wait_for_a_reader(box):
    with box.spawn(["yes"], stdout=PIPE) as command:
        command.stdout.readline()
        box.close()
        assert command.returncode == -signal.SIGKILL
