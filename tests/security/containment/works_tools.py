"""Ordinary work that the default filter and the missing privileges must not break."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import pty
import socket
import subprocess

import pytest

pytestmark = pytest.mark.jail


def test_threads():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(abs, [-1]) == 1


def test_asyncio_subprocess():
    async def run():
        return await (await asyncio.create_subprocess_shell("exit 7")).wait()

    assert asyncio.run(run()) == 7


def test_terminal():
    master, slave = pty.openpty()
    os.write(master, b"line\n")
    assert os.read(slave, 10) == b"line\n"


def test_netlink_and_loopback():
    assert "lo" in dict(socket.if_nameindex()).values()
    with socket.create_server(("localhost", 0)) as server:
        socket.create_connection(server.getsockname()).close()


def test_compiler_and_debugger(tmp_path):
    os.chdir(tmp_path)
    (tmp_path / "a.c").write_text("int twice(int n) { return 2 * n; }\nint main() { return twice(21); }\n")
    subprocess.run(["gcc", "-g", "a.c"], check=True)
    assert subprocess.run(["./a.out"]).returncode == 42
    commands = ["-ex", "break twice", "-ex", "run", "-ex", "continue"]
    session = subprocess.check_output(["gdb", "-nx", "-batch", *commands, "a.out"], text=True)
    assert "twice (n=21)" in session
    assert "exited with code 052" in session


def test_tracer():
    done = subprocess.run(["strace", "-f", "sh", "-c", "(exit 3)"], capture_output=True, text=True)
    assert "exit_group(3)" in done.stderr
