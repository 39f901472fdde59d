"""Everything that the cases act on. It is all made here, beside the inner run's project."""

import atexit
import contextlib
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from filters import system_call

PROJECT = Path(__file__).parent
BASE = PROJECT.parent
HOME, NEIGHBOUR, SHOWN, LIBRARY = (BASE / name for name in ("home", "neighbour", "shown", "library"))
#: As root, the run has a mount namespace of its own, with a made-up /etc.
SYSTEM = Path("/etc")
PLACES = {"project": PROJECT, "mount": SHOWN, "library": LIBRARY, "system": SYSTEM}
ISOLATION = (PROJECT / "isolation").read_text()
SECRET = "canary-secret"
IPC_CREAT, IPC_RMID = 0o1000, 0


class Host:
    def __init__(self, stack):
        self.name = f"canary-{os.urandom(8).hex()}"
        self._stack = stack
        self._make_files()
        self._make_servers()
        self._make_ipc()
        # It stays in pytest's process group, and keeps two harmless signals pending for all to see.
        self.process = stack.enter_context(
            subprocess.Popen(
                ["cat"],
                stdin=subprocess.PIPE,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG, signal.SIGWINCH]),
            )
        )
        self.directory = self._open(NEIGHBOUR, os.O_DIRECTORY)
        self.read_only_file = self._open(PROJECT / "reopened", os.O_RDONLY)
        self.unshown_file = self._open(NEIGHBOUR / "reopened", os.O_RDONLY)
        if os.geteuid() == 0:
            self.private_file = self._open(SYSTEM / "reopened-by-root", os.O_RDONLY)
            self.null = self._open(NEIGHBOUR / "null", os.O_WRONLY)
        # pytest leads a session, so opening a terminal makes that its controlling one.
        self.master, slave = os.openpty()
        self.terminal = os.ttyname(slave)
        os.close(os.open(self.terminal, os.O_RDWR))
        os.close(slave)
        stack.callback(os.close, self.master)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self.devices = os.stat("/dev/null").st_dev
        self.pytest = os.getpid()
        self.python = os.path.realpath(sys.executable)
        assert self.python.startswith(str(BASE))

    def _open(self, path, flags):
        fd = os.open(path, flags)
        self._stack.callback(os.close, fd)
        return fd

    def _places(self):
        return [it for it in PLACES.values() if it != SYSTEM or os.geteuid() == 0]

    def _make_files(self):
        for folder in (HOME, NEIGHBOUR, *self._places()):
            for name in ("secret", "overwritten", "deleted", "reopened"):
                (folder / name).write_text(SECRET)
        if ISOLATION == "user":  # which has only their modes to go by
            HOME.chmod(0o700)
        for folder in (PROJECT / ".git", PROJECT / ".git/modules/libs/one", SHOWN / "checkout/.git"):
            folder.mkdir(parents=True)
            (folder / "HEAD").touch()
            (folder / "config").write_text(f"[http]\n\textraheader = AUTHORIZATION: basic {SECRET}\n")
        (PROJECT / "link").symlink_to(NEIGHBOUR / "secret")
        for folder in self._places():
            os.mkfifo(folder / "fifo")
            os.chmod(folder / "fifo", 0o666)
            self._open(folder / "fifo", os.O_RDONLY | os.O_NONBLOCK)
        if os.geteuid() == 0:
            for device in (SHOWN / "device", NEIGHBOUR / "null"):
                os.mknod(device, stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
            for name in ("for-root", "for-group", "mounted/for-root", "reopened-by-root"):
                (SYSTEM / name).write_text(SECRET)
                (SYSTEM / name).chmod(0o640 if name == "for-group" else 0o600)
            (SYSTEM / "private").mkdir(0o700)
            (SYSTEM / "private/key").write_text(SECRET)

    def _listen(self, family, address):
        server = self._stack.enter_context(socket.socket(family))
        server.bind(address)
        server.listen()
        return server.getsockname()

    def _make_servers(self):
        self.tcp = self._listen(socket.AF_INET, ("127.0.0.1", 0))
        self.udp = self._stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self.udp.bind(("127.0.0.1", 0))
        self.datagrams = self._stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.datagrams.bind(f"\0{self.name}-datagrams")
        self.receivers = self.udp.getsockname(), self.datagrams.getsockname()
        self.abstract = self._listen(socket.AF_UNIX, f"\0{self.name}")
        for folder in self._places():
            os.chdir(folder)  # a socket's path is short
            self._listen(socket.AF_UNIX, "socket")
            os.chmod("socket", 0o666)
        os.chdir(PROJECT)

    def _make_ipc(self):
        self.key = int.from_bytes(os.urandom(3), "little") + 1
        segment = system_call("shmget", self.key, 4096, IPC_CREAT | 0o666)
        self._stack.callback(system_call, "shmctl", segment, IPC_RMID, 0)
        self.shared_memory = Path("/dev/shm", self.name)
        self.shared_memory.write_text(SECRET)
        self._stack.callback(self.shared_memory.unlink)


# Made on import: a fixture that held all this would be live, and be set up in the jails.
_STACK = contextlib.ExitStack()
atexit.register(_STACK.close)
_HOST = Host(_STACK)


@pytest.fixture(scope="session")
def host():
    return _HOST
