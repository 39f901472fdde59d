"""Real PostgreSQL, Redis and registry servers on the loopback, for as long as a ``with`` block lasts."""

import contextlib
import glob
import json
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from support.host import program, require


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as it:
        return it.getsockname()[1]


@contextlib.contextmanager
def _running(argv, is_ready, stop, **options):
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            deadline = time.monotonic() + 60
            while subprocess.run(is_ready, capture_output=True).returncode:
                assert server.poll() is None and time.monotonic() < deadline, f"{argv[0]} did not start"
                time.sleep(0.05)
            yield
        finally:
            server.send_signal(stop)


@contextlib.contextmanager
def postgresql(port=None, sockets=None):
    """Gives the port and the folder of the Unix socket. The user ``app`` is trusted."""
    folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"))
    require(folders, "postgresql is not installed")
    port, home, tools = port or free_port(), Path(tempfile.mkdtemp(prefix="postgresql-")), Path(folders[-1])
    # It refuses to run as root.
    owner = pwd.getpwnam("postgres") if os.geteuid() == 0 else None
    options = {"cwd": home} | ({"user": owner.pw_uid, "group": owner.pw_gid} if owner else {})
    try:
        home.chmod(0o755)
        if owner:
            os.chown(home, owner.pw_uid, owner.pw_gid)
        create = [tools / "initdb", "-D", "data", "-U", "app", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, **options)
        argv = [
            tools / "postgres",
            "-D",
            "data",
            "-F",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            sockets or home,
        ]
        with _running(argv, [tools / "pg_isready", "-h", "127.0.0.1", "-p", str(port)], 2, **options):
            yield port, str(sockets or home)
    finally:
        shutil.rmtree(home)


@contextlib.contextmanager
def redis(port=None):
    port = port or free_port()
    argv = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with _running(argv, [program("redis-cli"), "-p", str(port), "ping"], 15):
        yield port


@contextlib.contextmanager
def registry(storage, auth=None, tls=None):
    """Gives the port of Docker's registry. ``auth`` and ``tls`` are those sections of its configuration."""
    port = free_port()
    http = {"addr": f"127.0.0.1:{port}"} | ({"tls": tls} if tls else {})
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(storage)}}, "http": http}
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        json.dump(config | ({"auth": auth} if auth else {}), file)
        file.flush()
        is_ready = ["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}"]
        with _running([program("docker-registry"), "serve", file.name], is_ready, 15):
            yield port
