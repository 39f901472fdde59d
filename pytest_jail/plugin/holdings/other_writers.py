"""Whether another xdist worker has written a file while a fixture had it, so that it must not be put back."""

import collections
import contextlib
import os
import struct

lazy import psutil

from pytest_jail.native._native import ffi
from pytest_jail.native.steps import call_here

_CLOSED_AFTER_WRITING, _OPENED, _MOVED_HERE, _OVERFLOWED = 0x8, 0x20, 0x80, 0x4000
_EVENT = struct.Struct("iIII")


class OtherWriters:
    """Make it before the fixture starts, or its descriptor would be taken for the fixture's.

    The kernel says how often a file was closed after writing, but not by whom. So the fixture's own share
    is counted here, and taken off.
    """

    def __init__(self) -> None:
        self._worker = os.environ.get("PYTEST_XDIST_WORKER")
        self._fd = call_here("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC) if self._worker else -1
        self._folders: dict[int, str] = {}
        self._own = collections.Counter[str]()

    def note_own(self, path: str) -> None:
        """The fixture is about to open that file for writing."""
        self._own[path] += 1
        if self._fd >= 0:
            folder = ffi.new("char[]", os.fsencode(os.path.dirname(path)))
            # Like events in a row are merged, which the openings between them prevent.
            wanted = _CLOSED_AFTER_WRITING | _OPENED | _MOVED_HERE
            watch = call_here("inotify_add_watch", self._fd, int(ffi.cast("uintptr_t", folder)), wanted)
            self._folders[watch] = os.path.dirname(path)

    def undisturbed(self, paths: set[str]) -> set[str]:
        """Those that no other worker can have written. Ask once, when the fixture has closed them."""
        if not self._worker:
            return paths
        closings = self._closings()
        return {
            it
            for it in paths
            if self._worker in os.path.relpath(it)
            or (closings is not None and closings[it] <= self._own[it] and not _is_open_in_another_worker(it))
        }

    def _closings(self) -> collections.Counter[str] | None:
        """None if that is not known."""
        found, events, at = collections.Counter[str](), bytearray(), 0
        if self._fd < 0:
            return None
        with contextlib.suppress(BlockingIOError):
            while len(events) < 8 << 20:
                events += os.read(self._fd, 1 << 16)
        while at < len(events):
            watch, kind, _, size = _EVENT.unpack_from(events, at)
            at += _EVENT.size + size
            if kind & _OVERFLOWED:
                return None
            if kind & (_CLOSED_AFTER_WRITING | _MOVED_HERE):
                name = os.fsdecode(bytes(events[at - size : at]).rstrip(b"\0"))
                found[os.path.join(self._folders[watch], name)] += 1
        return found

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1


def _is_open_in_another_worker(path: str) -> bool:
    own = psutil.Process()
    controller = own.parent()
    for worker in set(controller.children()) - {own} if controller else ():
        with contextlib.suppress(psutil.Error):
            if any(it.path == path for it in worker.open_files()):
                return True
    return False
