"""``pytest-jail run`` as a process among others: arguments, streams, signals and exit status."""

import os
import shlex
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest
from support.command import PATIENCE, RUN, eventually, run, start

from pytest_jail.cli import main

one_caller = pytest.mark.parametrize("caller", ["root" if os.geteuid() == 0 else "rootless"], indirect=True)


def commands_below(runner):
    """The runner's children are helpers, theirs are inits, and the rest are commands."""
    helpers = {it for helper in runner.children() for it in (helper, *helper.children())}
    return [it for it in runner.children(recursive=True) if it not in helpers]


def shell(caller, script, root, **options):
    """Run a host script in which ``$RUN`` starts a jail."""
    command = shlex.join([*RUN, str(root)])
    return caller.run(["sh", "-c", script.replace("$RUN", command)], **options)


@one_caller
def test_everything_after_the_command_passes_untouched(caller, busybox_root):
    words = ["--", "--memory", "1", "-h", "--help", "", "a b", "*", "--", "caf\xe9", "\udcff", "--init"]
    for before in ([busybox_root], [busybox_root, "--pids=9", "--"], ["--init", "--", busybox_root]):
        done = run(caller, *before, "printf", "[%s]", *words, errors="surrogateescape")
        assert done.stdout == "".join(f"[{word}]" for word in words)


@pytest.mark.parametrize("init", [["--no-init"], []], ids=["pid-one", "init"])
@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["nope"], 127, "pytest-jail: nope: not found in the jail"),
        (["/etc/os-release"], 126, "pytest-jail: /etc/os-release: Permission denied"),
        (["--cwd", "/nope", "true"], 125, "cannot start the command in /nope: No such file or directory"),
    ],
)
@one_caller
def test_a_command_that_cannot_start(caller, busybox_root, init, words, status, said):
    done = run(caller, *init, busybox_root, *words)
    assert done.returncode == status and said in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "expected ROOTFS and COMMAND"),
        (["/"], "expected ROOTFS and COMMAND"),
        (["/nope", "true"], "rootfs='/nope': /nope does not exist"),
        (["--memory", "lots", "/", "true"], "memory='lots': expected a size"),
        (["--memroy", "1g", "/", "true"], "unknown option --memroy; did you mean '--memory'?"),
        (["--memory"], "--memory: expected one argument"),
        (["--bundle", "/nope"], "/nope is not a bundle"),
        (["--bundle", "/", "--disk", "1m"], "--disk cannot bound a bundle"),
        (["--bundle", "/", "true"], "a bundle names its own root and command"),
    ],
)
def test_bad_usage_is_one_line_and_status_125(words, said, capfd):
    assert main(["run", *words]) == 125
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("pytest-jail: ") and said in line


def test_the_dispatcher(capfd):
    assert (main(["--help"]), main(["--version"]), main([]), main(["rnu"])) == (0, 0, 2, 2)
    out, err = capfd.readouterr()
    assert "  doctor  " in out and out.splitlines()[-1].startswith("pytest-jail 0.")
    assert err.endswith("pytest-jail: unknown command 'rnu'; did you mean 'run'?\n")


@one_caller
@pytest.mark.parametrize(
    ("limit", "script", "status", "said"),
    [
        ("--timeout=200ms", "sleep 100", 137, "killed: timed out: limit 0.2 s"),
        ("--cpu-time=0.1", "while :; do :; done", 137, "killed: out of CPU time: limit 0.1 s"),
        ("--output=1k", "head -c 5000 /dev/zero", 137, "killed: too much output: limit 1 KiB"),
        ("--disk=1m", "head -c 5000000 /dev/zero >/big", 1, "out of disk space: limit 1 MiB"),
        ("--pids=2", "sleep 9 & sleep 9 & sleep 9 & wait", 2, "too many processes and threads: limit 2"),
        ("--pids=9", "kill -SEGV $$", 139, "crashed: killed by SIGSEGV"),
        ("--pids=9", "kill -ABRT $$", 134, "crashed: killed by SIGABRT"),
        ("--pids=9", "kill -FPE $$", 136, "crashed: killed by SIGFPE"),
    ],
)
def test_it_says_what_ended_the_command(caller, busybox_root, limit, script, status, said):
    done = run(caller, limit, busybox_root, "sh", "-c", script)
    assert done.returncode == status and f"pytest-jail: {said}" in done.stderr
    assert len(done.stdout) == (1024 if "output" in limit else 0)


@one_caller
def test_a_stalled_reader_does_not_stop_the_clock(caller, busybox_root):
    with start(caller, "--timeout", "1", busybox_root, "sh", "-c", "echo ready; exec yes") as process:
        family = psutil.Process(process.pid)
        eventually(lambda: not commands_below(family))
        assert "timed out" in process.communicate(timeout=PATIENCE)[1]


def test_large_binary_streams_arrive_whole_and_apart(caller, busybox_root, tmp_path):
    data = os.urandom(3 << 20)
    (tmp_path / "in").write_bytes(data)
    done = caller.run([*RUN, busybox_root, "sh", "-c", "cat; echo oops >&2"], input=data, text=False)
    assert (done.stdout, done.stderr) == (data, b"oops\n")
    with open(tmp_path / "in") as source, open(tmp_path / "out", "a") as sink:
        run(caller, busybox_root, "cat", stdin=source, stdout=sink)
    assert (tmp_path / "out").read_bytes() == data


@one_caller
def test_streams_behave_in_a_shell_as_any_programs_do(caller, busybox_root):
    script = """
        printf 'one\ntwo\n' >lines
        { $RUN true; $RUN sh -c 'read -r it; echo "file $it"'; cat; } <lines
        cat lines | { $RUN sh -c 'read -r it; echo "pipe $it"'; cat; }
        $RUN sh -c 'echo 1; echo 2 >&2; echo 3' 2>&1
        $RUN yes 2>/dev/null | head -1
        $RUN echo lost >/dev/full; echo $?
        $RUN cat <&- >&-; echo $?
        $RUN head -c 100000000 /dev/zero >/dev/null; echo $?
    """
    done = shell(caller, script, busybox_root)
    assert done.stdout.split() == "file one two pipe one two 1 2 3 y 125 0 0".split()  # noqa: SIM905
    assert (
        done.stderr == "pytest-jail: cannot pass on the command's input or output: No space left on device\n"
    )


def test_a_redirected_file_cannot_be_reopened_from_inside(caller, busybox_root):
    attempt = "sh -c 'echo changed >/proc/self/fd/0; echo new >/proc/self/fd/1'"
    script = f"""
        for way in "$RUN" ""; do
            echo input >input; echo old >log
            $way {attempt} <input >>log
            cat input log
        done
    """
    assert shell(caller, script, busybox_root).stdout.split() == ["input", "old", "new", "changed", "new"]


def test_another_user_can_open_dev_stdout(caller, busybox_root):
    script = "id -u >/dev/stdout; cat /dev/stdin >/dev/stderr"
    done = caller.run([*RUN, "--user", "1234", busybox_root, "sh", "-c", script], input="hi")
    assert (done.stdout, done.stderr) == ("1234\n", "hi")


@pytest.mark.parametrize("init", [["--no-init"], []], ids=["pid-one", "init"])
def test_signals_reach_a_handler_and_end_a_command_that_has_none(caller, busybox_root, init):
    script = "trap 'echo usr1' USR1; trap 'exit 7' TERM; echo ready; while :; do sleep 0.02; done"
    with start(caller, *init, busybox_root, "sh", "-c", script) as process:
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "usr1\n"
        process.terminate()
        assert process.wait(PATIENCE) == 7
    for number in (signal.SIGTERM, signal.SIGINT):
        with start(caller, *init, busybox_root, "sh", "-c", "(echo ready; exec sleep 1000); true") as process:
            process.send_signal(number)
            assert (process.wait(PATIENCE), process.stderr.read()) == (128 + number, "")


@one_caller
def test_ctrl_z_stops_the_command_too(caller, busybox_root):
    with start(caller, busybox_root, "sh", "-c", "echo ready; exec cat", prepare=os.setpgrp) as process:
        ours = psutil.Process(process.pid)
        [command] = commands_below(ours)
        process.send_signal(signal.SIGTSTP)
        eventually(lambda: ours.status() == command.status() == psutil.STATUS_STOPPED)
        process.send_signal(signal.SIGCONT)
        assert process.communicate("awake", PATIENCE) == ("awake", "")


def test_killing_the_runner_kills_the_jail(caller, busybox_root):
    with start(caller, busybox_root, "sh", "-c", "sleep 1000 & echo ready; wait") as process:
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()

    def is_alive(it):
        try:
            return it.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(is_alive, family)))


def test_under_init_the_command_is_not_pid_one_and_orphans_are_reaped(caller, busybox_root):
    script = "echo $$; pid=$(sh -c 'true & echo $!'); while [ -e /proc/$pid ]; do sleep 0.01; done"
    done = run(caller, "--timeout", PATIENCE, busybox_root, "sh", "-c", script)
    assert (done.stdout, done.returncode) == ("2\n", 0)
    assert run(caller, busybox_root, "sh", "-c", "kill -TERM $$").returncode == 143


@one_caller
def test_only_chosen_variables_go_in(caller, busybox_root):
    env = os.environ | {"SECRET": "1", "WANTED_A": "2"}
    done = run(caller, "--env", "B=3", "--pass-env", "WANTED_*", busybox_root, "env", env=env)
    names = {line.partition("=")[0] for line in done.stdout.splitlines()}
    assert names == {"PATH", "HOME", "LANG", "WANTED_A", "B"}


def test_the_root_can_be_a_tarball(caller, busybox_root):
    with tarfile.open(caller.home / "root.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(busybox_root, ".")
    env = os.environ | {"XDG_CACHE_HOME": str(caller.home / "cache")}
    assert run(caller, "root.tar.gz", "cat", "/etc/os-release", env=env).stdout == "ID=busybox\n"


@one_caller
def test_a_plain_run_imports_nothing_heavy(caller, busybox_root):
    probe = (
        "import sys; before = set(sys.modules); from pytest_jail.cli import main; "
        f"main(['run', {str(busybox_root)!r}, 'true']); print(*set(sys.modules) - before)"
    )
    imported = set(caller.run([sys.executable, "-c", probe], stdin=subprocess.DEVNULL).stdout.split())
    assert "pytest_jail.sandbox.open_jail" in imported
    heavy = "argparse cffi dataclasses json logging psutil pytest shutil socket subprocess tarfile tempfile"
    assert imported.isdisjoint([*heavy.split(), "inspect"])
