"""``pytest-jail run`` under a real terminal."""

import contextlib
import json
import termios

import pexpect
import pytest
from support.command import PATIENCE, RUN
from support.host import program


@pytest.fixture
def terminal(caller):
    """Starts a program as the caller, in a session of its own on a new terminal."""
    with contextlib.ExitStack() as stack:

        def start(*argv):
            options = caller.options()
            options["env"] |= {"TERM": "vt100", "PS1": "outer> "}
            child = pexpect.spawn(
                argv[0],
                list(map(str, argv[1:])),
                timeout=PATIENCE,
                dimensions=(30, 100),
                encoding="utf-8",
                **options,
            )
            child.delaybeforesend = None
            stack.callback(child.close, force=True)
            return child

        yield start


def ask(child, line, answer):
    child.sendline(line)
    child.expect(answer)
    child.expect_exact("inner> ")


def status(child):
    child.expect(pexpect.EOF)
    return child.wait()


@pytest.mark.parametrize("init", [["--no-init"], []], ids=["pid-one", "init"])
def test_an_interactive_shell(terminal, busybox_root, init):
    child = terminal(*RUN, *init, "--env", "PS1=inner> ", busybox_root, "sh")
    child.expect_exact("inner> ")
    assert "job control" not in child.before
    ask(child, "echo $(tty) $TERM $(stty size) $(ls /dev/pts)", "/dev/pts/0 vt100 30 100 0 ptmx")

    child.setwinsize(50, 132)
    ask(child, "until [ \"$(stty size)\" = '50 132' ]; do sleep 0.01; done; echo $((6*7))", "42")

    child.sendline("sh -c 'echo $((7*7)); exec sleep 1000'")
    child.expect("49")
    child.sendcontrol("z")
    child.expect("Stopped")
    child.expect_exact("inner> ")
    ask(child, "jobs", r"\[1\]\+ +Stopped")
    ask(child, "kill -9 %1; wait; echo $((8*8))", "64")

    child.sendline("sh -c 'echo $((9*9)); exec cat'")
    child.expect("81")
    child.sendline("twice")
    child.expect(r"twice\s+twice")
    child.sendintr()
    child.expect_exact("inner> ")
    ask(child, "echo status $?", "status 130")

    child.sendline("exit 5")
    assert status(child) == 5


def test_a_bundle_gets_a_terminal_of_its_own_size(terminal, caller, busybox_root):
    caller.run([program("runc"), "spec"], check=True)
    config = json.loads((caller.home / "config.json").read_text())
    config["root"]["path"] = str(busybox_root)
    config["process"] |= {"consoleSize": {"height": 11, "width": 222}, "env": ["PS1=inner> "]}
    (caller.home / "config.json").write_text(json.dumps(config))
    child = terminal(*RUN, "--bundle", ".")
    child.expect_exact("inner> ")
    ask(child, "echo $(tty) $(stty size)", "/dev/pts/0 11 222")
    child.sendeof()
    assert status(child) == 0


def test_ctrl_c_ends_a_pid_one_that_has_no_handler(terminal, busybox_root):
    child = terminal(*RUN, "--no-init", busybox_root, "awk", 'BEGIN { print "ready"; getline }')
    child.expect("ready")
    child.sendintr()
    assert status(child) == 130


def test_the_terminal_is_restored_before_a_kill_is_told(terminal, busybox_root):
    child = terminal("sh")
    child.expect_exact("outer> ")
    before = termios.tcgetattr(child.child_fd)
    child.sendline(f"{' '.join(RUN)} --timeout 0.3 {busybox_root} sh -c 'stty raw -echo; sleep 1000'")
    child.expect_exact("pytest-jail: killed: timed out: limit 0.3 s\r\n")
    child.expect_exact("outer> ")
    assert termios.tcgetattr(child.child_fd) == before


def test_redirected_streams_are_pipes_and_a_background_job_is_not_stopped(terminal, busybox_root):
    probe = (
        f"{' '.join(RUN)} {busybox_root} sh -c 'for fd in 0 1 2; do [ -t $fd ] && printf T || printf p; done'"
    )
    child = terminal("sh")
    for line, seen in (f"{probe} | cat", "ppp"), (f"{probe} 2>log", "TTp"), (f"{probe} & wait", "ppp"):
        child.expect_exact("outer> ")
        child.sendline(line)
        child.expect_exact(seen)


def test_closing_the_terminal_ends_the_jail(terminal, busybox_root):
    child = terminal(*RUN, "--env", "PS1=inner> ", busybox_root, "sh")
    child.expect_exact("inner> ")
    child.ptyproc.fileobj.close()
    assert child.wait() == 129
