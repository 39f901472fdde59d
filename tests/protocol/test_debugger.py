"""Debuggers and ``input()`` work in a jail, on a terminal and on a pipe."""

import termios
import time

import pexpect
import pytest
from support import differential
from support.differential import run, write

PROMPT = r"\(Pdb\) "
SOURCE = """
    import os, socket, time

    def test_fails():
        answer = 6 * 7
        assert answer == 0

    def test_breaks():
        breakpoint()
        print("went on")

    def test_hangs_afterwards():
        breakpoint()
        time.sleep(60)

    def test_asks():
        print("hello", input("name? "))
"""


@pytest.fixture
def terminal(project):
    write(project, test_it=SOURCE)
    started = []

    def start(*arguments):
        program, *rest = differential.command("--jail", "--color=no", *arguments)
        env = differential.environment(CI="", TERM="xterm")
        started.append(pexpect.spawn(program, rest, cwd=project, env=env, encoding="utf-8", timeout=60))
        return started[-1]

    yield start
    for child in started:
        child.close(force=True)


def test_post_mortem(terminal):
    child = terminal("--pdb", "-k", "fails or asks")
    child.expect(PROMPT)
    child.sendline("p answer + 1, socket.gethostname()[:5], os.isatty(0)")
    child.expect_exact("(43, 'jail-', True)")
    child.expect(PROMPT)
    child.sendintr()
    child.expect("KeyboardInterrupt")
    child.sendline("q")
    child.expect("Exit: Quitting debugger")
    child.expect("1 failed")
    assert termios.tcgetattr(child.child_fd)[3] & termios.ICANON
    child.expect(pexpect.EOF)


def test_breakpoint_holds_the_timeout(terminal):
    child = terminal("--jail-timeout=2", "-v", "-k", "breaks or hangs")
    child.expect(PROMPT)
    time.sleep(2.2)
    child.sendline("c")
    child.expect("PASSED")
    child.expect(PROMPT)
    child.sendline("c")
    child.expect("TIMED-OUT")
    child.expect("1 failed, 1 passed")


def test_three_interrupts_end_the_run(terminal):
    child = terminal("-k", "breaks")
    for _ in range(3):
        child.expect(PROMPT)
        child.sendintr()
    child.expect("3 deselected in")


def test_commands_and_input_from_a_pipe(project):
    write(project, test_it=SOURCE)
    result = run(project, "--jail", "-s", "-k", "breaks or asks", stdin=b"p 6 * 7\nc\nthere\n")
    assert result.outcomes() == {"test_breaks": "passed", "test_asks": "passed"}
    assert "(Pdb) 42" in result.output
    assert "name? hello there" in result.output
