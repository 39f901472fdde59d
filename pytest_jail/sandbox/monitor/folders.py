"""The files of a jail without namespaces: how much they take, and their removal. They are hostile."""

import contextlib
import os
import stat
from collections.abc import Iterator

from pytest_jail.sandbox.host import cleanup
from pytest_jail.sandbox.monitor.family import listed
from pytest_jail.sandbox.monitor.orders import Duties

#: What a jail's folder holds.
PARTS = ("tmp", "home", "shm")
#: Where every uid may write.
PUBLIC = ("/tmp", "/var/tmp", "/dev/shm", "/run/lock", "/dev/mqueue")
BYTES_FOR_A_NAME = 1024
_DEEPEST = 2000
_SEARCHABLE = stat.S_IRUSR | stat.S_IXUSR


def _litter(duties: Duties) -> Iterator[str]:
    pending = list(PUBLIC) if duties.may_litter else []
    while pending:
        folder = pending.pop()
        for path in (f"{folder}/{it}" for it in listed(folder)):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if status.st_uid == duties.spare_uid:
                    yield path
                elif stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IWOTH and path.count("/") < 6:
                    pending.append(path)


def _enter(name: str, parent: int | None) -> tuple[int, list[str]]:
    """A folder that cannot be listed could hide anything, so its mode is lifted for the moment."""
    fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        path, mode = f"/proc/self/fd/{fd}", os.fstat(fd).st_mode
        if mode & _SEARCHABLE != _SEARCHABLE and not os.access(path, os.R_OK | os.X_OK):
            os.chmod(path, mode | _SEARCHABLE)
            try:
                return fd, os.listdir(path)
            finally:
                os.chmod(path, mode)
        return fd, os.listdir(path)
    except OSError:
        os.close(fd)
        raise


def size(duties: Duties) -> int:
    """What cannot be measured counts as too much."""
    total, linked = -len(PARTS) * BYTES_FOR_A_NAME, set[int]()
    tops = [*(f"{duties.folder}/{it}" for it in PARTS), *_litter(duties)]
    levels: list[tuple[int | None, list[str]]] = [(None, tops)]
    while levels:
        parent, names = levels[-1]
        if not names or len(levels) > _DEEPEST:
            total += 2**60 * len(names[:1])
            if levels.pop() and parent is not None:
                os.close(parent)
            continue
        total += BYTES_FOR_A_NAME
        with contextlib.suppress(OSError):
            status = _status(name := names.pop(), parent)
            if stat.S_ISDIR(status.st_mode):
                levels.append(_enter(name, parent))
            elif status.st_ino not in linked:
                total += status.st_blocks * 512
                linked.update([status.st_ino] * (status.st_nlink > 1))
    return max(total, 0)


def _status(name: str, parent: int | None) -> os.stat_result:
    try:
        return os.lstat(name, dir_fd=parent)
    except PermissionError:
        path, mode = f"/proc/self/fd/{parent}", os.fstat(parent or 0).st_mode
        os.chmod(path, mode | _SEARCHABLE)
        try:
            return os.lstat(name, dir_fd=parent)
        finally:
            os.chmod(path, mode)


def remove_litter(duties: Duties) -> None:
    """Call it with the jail's uid: other jails could swap parts of such a tree while it is walked."""
    for path in _litter(duties):
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                os.chmod(path, 0o700)
                cleanup.remove_directory(path)
            else:
                os.unlink(path)


def remove(folder: str) -> None:
    """After the owner's death its will removes the same files, and each walk can upset the other."""
    with contextlib.suppress(OSError):  # most jails leave nothing
        for part in (*PARTS, ""):
            os.rmdir(f"{folder}/{part}")
        return
    for _ in range(10):
        with contextlib.suppress(OSError):
            cleanup.remove_directory(folder)
            return
