"""Cgroup v2 lets a cgroup hold processes or limit its children, not both: so its processes go to a leaf."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Collection, Iterator

from pytest_jail.sandbox import host

NAME = "pytest-jail-leaf"
_ROUNDS = 100


@contextlib.contextmanager
def locked(cgroup: str) -> Iterator[None]:
    """Keep other runs from moving the cgroup's processes, there or back."""
    fd = os.open(f"{cgroup}/cgroup.subtree_control", os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a fork made meanwhile would hold it past the close
        os.close(fd)


def members(cgroup: str) -> list[int]:
    return [int(pid) for pid in host.read(f"{cgroup}/cgroup.procs").split()]


def _enabled(cgroup: str) -> list[str]:
    return host.read(f"{cgroup}/cgroup.subtree_control").decode().split()


def _empty_then(source: str, target: str, finish: Callable[[], None]) -> None:
    """Processes may fork while they are being moved, so go round until ``finish`` finds none."""
    for remaining in reversed(range(_ROUNDS)):
        for pid in members(source):
            with contextlib.suppress(ProcessLookupError):
                host.write(f"{target}/cgroup.procs", pid)
        try:
            return finish()
        except OSError as error:
            if error.errno != errno.EBUSY or not remaining:
                raise


def enable(cgroup: str, controllers: Collection[str]) -> None:
    """Hand controllers down to the cgroup's children. The caller holds the lock."""
    missing = " ".join(f"+{name}" for name in controllers if name not in _enabled(cgroup))
    if not missing:
        return

    def hand_down() -> None:
        host.write(f"{cgroup}/cgroup.subtree_control", missing)

    is_root = not os.path.exists(f"{cgroup}/cgroup.type")
    if is_root or _enabled(cgroup):
        hand_down()
    else:
        os.makedirs(f"{cgroup}/{NAME}", exist_ok=True)
        _empty_then(cgroup, f"{cgroup}/{NAME}", hand_down)


def put_back(cgroup: str, is_run: Callable[[str], bool]) -> None:
    """Undo ``enable``, if no run is left in the cgroup."""
    leaf = f"{cgroup}/{NAME}"
    if not os.access(leaf, os.W_OK):
        return
    with locked(cgroup):
        if os.path.isdir(leaf) and not any(map(is_run, os.listdir(cgroup))):
            try:
                if enabled := _enabled(cgroup):
                    host.write(f"{cgroup}/cgroup.subtree_control", " ".join(f"-{it}" for it in enabled))
            except OSError as error:
                if error.errno == errno.EBUSY:  # someone else's cgroup has come to rely on them
                    return
                raise
            _empty_then(leaf, cgroup, lambda: os.rmdir(leaf))
