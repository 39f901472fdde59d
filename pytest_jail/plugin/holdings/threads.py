"""pytest's other threads. A fork has none of them, so a test that waits for one would wait for ever."""

import contextlib
import os
import threading
from collections.abc import Collection

from pytest_jail.deadline import monotonic
from pytest_jail.plugin.compat import pools
from pytest_jail.sandbox import host
from pytest_jail.sandbox.open_jail import OpenJail

_STALL_SECONDS = 2.0
#: By architecture and number, each call that waits, and the argument that is its timeout.
_WAITS = {
    "x86_64": {202: ("futex", 3), 232: ("epoll", 3), 281: ("epoll", 3)},
    "aarch64": {98: ("futex", 3), 22: ("epoll", 3)},
}
_NO_TIMEOUT = {"futex": (0,), "epoll": (2**32 - 1, 2**64 - 1)}


def thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def names_of(ids: Collection[int]) -> list[str]:
    """Of those threads, the ones that still run and that a test could miss."""
    python, names = {it.native_id: it for it in threading.enumerate()}, []
    for number in sorted(ids):
        with contextlib.suppress(OSError):
            name = os.fsdecode(host.read(f"/proc/self/task/{number}/comm")).strip()
            thread = python.get(number)
            if not pools.is_dispensable(thread, name):
                names.append(thread.name if thread else name)
    return names


def surviving_a_fork(ids: set[int]) -> list[str]:
    """A library that is safe to fork, such as OpenBLAS, ends its threads first and restarts them later."""
    if names_of(ids - {it.native_id for it in threading.enumerate()}):
        import ctypes

        # The C library's own, which runs the libraries' fork handlers and not Python's.
        if (pid := ctypes.PyDLL(None).fork()) == 0:
            os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    return names_of(ids)


class Stall:
    """Called now and then while a test runs. Returns why the test can never go on, once that is clear."""

    def __init__(self, jail: OpenJail, earlier_threads: Collection[int], conftests: Collection[int]) -> None:
        self._jail, self._earlier = jail, earlier_threads
        self._conftests = conftests
        self._state: object = None
        self._since = monotonic()

    def lost(self) -> list[str]:
        return names_of(thread_ids().difference(self._earlier, [os.getpid()]))

    def fix(self) -> str:
        if names_of(set(self._conftests).difference(self._earlier)):
            return "Fix: start them in a session fixture, and not while conftest.py is imported."
        return "Fix: use --jail-scope=worker, which starts them in the jail."

    def __call__(self) -> str | None:
        if monotonic() < self._since + _STALL_SECONDS / 4:
            return None
        if not (lost := self.lost()):
            self._since = monotonic()
        elif (state := self._waiting()) is None or state != self._state:
            self._state, self._since = state, monotonic()
        elif monotonic() > self._since + _STALL_SECONDS:
            names = ", ".join(list(dict.fromkeys(lost))[:3]) + " and more" * (len(set(lost)) > 3)
            return (
                f"the test waits for ever, and its jail lacks {len(lost)} of pytest's threads: {names}.\n"
                f"They were started outside it, and a fork cannot copy a thread.\n{self.fix()}"
            )
        return None

    def _waiting(self) -> object:
        """None unless every thread in the jail waits with no timeout, and for nothing from outside."""
        jail, waits, state = self._jail, _WAITS.get(os.uname().machine, {}), []
        is_alone = not jail.settings.reaches_host()
        try:
            for pid in jail.pids():
                for thread in os.listdir(f"/proc/{pid}/task"):
                    number, *arguments = host.read(f"/proc/{pid}/task/{thread}/syscall").split()
                    call, timeout = waits[int(number)]
                    if int(arguments[timeout], 16) not in _NO_TIMEOUT[call] or not (
                        is_alone or call == "futex"
                    ):
                        return None
                    state.append(host.fields(f"/proc/{pid}/task/{thread}/status")["voluntary_ctxt_switches"])
        except OSError, KeyError, ValueError, IndexError:
            return None
        return state or None
