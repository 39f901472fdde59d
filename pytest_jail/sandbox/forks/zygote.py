"""A clean interpreter that is started once and forked into each jail. zygote_server.py is its side."""

import _thread
import marshal
import os
import sys
from collections.abc import Mapping

import _cffi_backend

from pytest_jail.errors import JailError
from pytest_jail.native import portable, requests
from pytest_jail.sandbox import runtime
from pytest_jail.sandbox.forks.fork_server import ForkServer
from pytest_jail.sandbox.host import package_home
from pytest_jail.sandbox.host.owned_directories import loader_environment
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.processes.process import Process

_START = (
    "import sys; size = len(sys.path); sys.path += sys.argv[2:]; "
    "from pytest_jail.sandbox.forks.zygote_server import serve; serve(sys.argv[1], size)"
)


class Zygote:
    """It has none of this process's memory, environment or descriptors, and never hears from a jail."""

    def __init__(self, entry: str, env: Mapping[str, str] = frozendict()) -> None:
        """``entry`` is ``package.module:function[:argument...]``, which returns what each fork calls.

        It runs once, outside any jail. Descriptors 1 and 2 are pipes then, and 3 is a socket.
        """
        self._entry, self._env = entry, env
        self._lock = _thread.RLock()
        self._owner = 0

    def start(self) -> None:
        """Let the interpreter start up now, beside other work. ``fork`` does this when needed."""
        with self._lock:
            if self._owner == os.getpid():
                return
            places = [package_home(), os.path.dirname(str(_cffi_backend.__file__))]
            ours, theirs = requests.socket_pair()
            self._errors, sink = os.pipe()
            try:
                pid = portable.spawn_apart(
                    sys.executable,
                    [sys.executable, "-I", "-c", _START, self._entry, *places],
                    {"LANG": "C.UTF-8", **self._env, **loader_environment()},
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, *it) for it in ((theirs.fileno(), 0), (sink, 1), (sink, 2))
                    ],
                    setsigmask=(),
                )
            finally:
                theirs.close()
                os.close(sink)
            self._server, self._owner = ForkServer(pid, ours), os.getpid()
        runtime.on_close(self.close)

    def fork(self, jail: OpenJail, *, env: Mapping[str, str], cwd: str, fds: Mapping[int, int]) -> Process:
        """Start a fork in the jail. ``fds`` maps numbers there to descriptors here."""
        with self._lock:
            self.start()
            try:
                note = marshal.dumps((dict(env), bool(jail.settings.rootfs)))
                process = self._server.invite(jail, cwd, fds, note)
            except JailError:
                self._explain_death()
                raise
        try:
            return jail.admit(process)
        except JailError:
            with self._lock:
                self._explain_death()
            raise

    def _explain_death(self) -> None:
        if self._owner and self._server.is_dead():
            said = os.fsdecode(os.read(self._errors, 1 << 16)).strip().rpartition("\n")[2]
            self.close()
            raise JailError(f"the clean interpreter for untrusted code has died: {said or 'it was killed'}")

    def close(self) -> None:
        with self._lock:
            if self._owner == os.getpid():
                self._owner = 0
                self._server.close()
                os.close(self._errors)
