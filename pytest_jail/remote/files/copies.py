"""One side's files, and what has changed in them."""

import contextlib
import os
import stat
import time
from collections.abc import Collection

from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.submission_files import MAX_BYTES, MAX_FILES

__tracebackhide__ = True
#: A regular file's content, True for a directory, False for nothing, and None for anything else.
State = bytes | bool | None
#: In the order in which they can be carried out. A number is a mode.
Changes = tuple[tuple[str, State | int], ...]

#: A file that changed this lately could change again without its times showing it.
_SETTLING_NS = 50_000_000
TOO_MUCH = f"more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} shared files cannot cross"
#: The audit events after which a file may have changed, unless it is an ``open`` for reading.
CHANGING = ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "sqlite3.connect")
STARTING = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
#: A test may patch the built-in.
_open = open


def _unnoticed(path: str, flags: int) -> int:
    """A file's time of access tells whether a program has read it. Only its owner can leave that alone."""
    return os.open(path, flags | os.O_NOATIME * (os.stat(path).st_uid == os.geteuid()))


def is_below(path: str, folders: Collection[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False


def size_of(state: object) -> int:
    return len(state) if isinstance(state, bytes) else 0


def stamp_of(folder: str) -> object:
    """Changes when a name is made there, even by code that raises no audit event."""
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_nlink


def write(path: str, content: bytes) -> None:
    with _open(path, "wb") as file:
        file.write(content)


class Copies:
    """One side's files, and their state when the two sides last agreed."""

    def __init__(self) -> None:
        self.agreed: dict[str, State] = {}
        #: Each one's mode on this side, as last seen and as last told.
        self._modes: dict[str, int] = {}
        self._told_modes: dict[str, int] = {}
        self._settled: dict[str, tuple[object, bytes]] = {}

    def state(self, path: str) -> State:
        try:
            status = os.lstat(path)
        except FileNotFoundError, NotADirectoryError:
            return False
        except PermissionError:  # its folder has been closed
            return self.agreed.get(path, False)
        self._modes[path] = status.st_mode & 0o777
        if not stat.S_ISREG(status.st_mode):
            return stat.S_ISDIR(status.st_mode) or None
        stamp = status.st_ino, status.st_size, status.st_ctime_ns
        known, content = self._settled.get(path, (None, b""))
        if known != stamp:
            is_settled = time.time_ns() - status.st_ctime_ns > _SETTLING_NS
            with contextlib.suppress(PermissionError), _open(path, "rb", opener=_unnoticed) as file:
                content = file.read(MAX_BYTES + 1)
            self._settled[path] = stamp if is_settled else None, content
        return content

    def changes(self, tops: Collection[str], singles: Collection[str] = (), room: int = 1) -> Changes:
        """What is new at and below ``tops``, at ``singles``, and where both sides have something.

        It counts as agreed from now on. ``room`` multiplies the limits.
        """
        found: dict[str, State] = {}
        pending, size = [*((it, False) for it in (*singles, *self.agreed)), *((it, True) for it in tops)], 0
        while pending:
            path, is_top = pending.pop()
            if path not in found and (state := self.state(path)) not in (False, None):
                found[path] = state
                size += size_of(state)
                if size > MAX_BYTES * room or len(found) > MAX_FILES * room:
                    raise CannotCross(TOO_MUCH)
                if is_top and state is True and os.access(path, os.R_OK):
                    with os.scandir(path) as entries:
                        pending += [(it.path, True) for it in entries if not it.is_symlink()]
        gone = [it for it in self.agreed if it not in found]
        changed = sorted(it for it in found if self.agreed.get(it) != found[it])
        for path in gone:
            del self.agreed[path]
            self._told_modes.pop(path, None)
        self.agreed.update(found)
        modes = [
            (it, mode)
            for it in sorted(found, reverse=True)
            if (mode := self._modes.get(it)) is not None
            and mode != self._told_modes.get(it, 0o755 if found[it] is True else 0o644)
        ]
        self._told_modes.update(modes)
        return (
            *((it, False) for it in sorted(gone, reverse=True)),
            *((it, found[it]) for it in changed),
            *modes,
        )

    def set_mode(self, path: str, mode: int) -> None:
        os.chmod(path, mode)
        self._told_modes[path] = mode

    def apply(self, path: str, state: State) -> None:
        before = self.state(path)
        if before is not False and (state is False or type(before) is not type(state)):
            (os.rmdir if before is True else os.unlink)(path)
        if isinstance(state, bytes):
            if before is not False and not os.access(path, os.W_OK):
                self.set_mode(path, 0o644)
            write(path, state)
        elif state:
            os.makedirs(path, exist_ok=True)
        if state is False:
            self.agreed.pop(path, None)
        else:
            self.agreed[path] = state
