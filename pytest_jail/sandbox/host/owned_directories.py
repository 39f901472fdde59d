"""The directories and cgroups that this process made, and their removal however it ends."""

import os

from pytest_jail.native import requests
from pytest_jail.native.steps import Record, call
from pytest_jail.sandbox.host import cleanup
from pytest_jail.sandbox.host.helper import Helper


def loader_environment() -> dict[str, str]:
    """The least that another copy of this Python needs in order to start."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


class OwnedDirectories:
    """Owns locked directories. A helper holds a will that removes them if this process is killed."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._paths: list[str] = []
        self._locks: list[int] = []
        self._cleaner: Helper | None = None

    def declare(self, parents: list[str]) -> list[str]:
        """Name a new directory in each parent. Naming comes first, so no moment leaves one unowned."""
        name = self._prefix + os.urandom(4).hex()
        paths = [f"{parent}/{name}" for parent in parents]
        self._paths += paths
        argv = cleanup.last_will(self._paths)
        env = [f"{name}={value}" for name, value in loader_environment().items()]
        will = call("execve", argv[0], Record((*argv, 0)), Record((*env, 0)))
        self._cleaner = self._cleaner or Helper()
        self._cleaner.send(requests.encode(requests.WILL, will.code))
        return paths

    def claim(self, path: str, mode: int) -> int:
        self._locks.append(cleanup.claim(path, mode))
        return self._locks[-1]

    def close(self) -> None:
        paths, self._paths = self._paths, []
        cleaner, self._cleaner = self._cleaner, None
        try:
            cleanup.remove(paths)
            if cleaner:
                cleaner.revoke_will()
        finally:
            while self._locks:
                os.close(self._locks.pop())
            if cleaner:
                cleaner.close()
