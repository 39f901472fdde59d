"""In a jail without namespaces: the changes to files that the project's code tries, and may be refused.

Code that swallows the error goes on as it would not have outside, so that a test can pass for it.
"""

import contextlib
import os
import sys
from types import FrameType
from typing import Any

from pytest_jail.remote.listening import listening
from pytest_jail.sandbox.host import within

_MOST_NOTED = 100
#: For each audit event, the place of the argument that names a file which must be there, or must not be.
_NEEDS = {"os.remove": 0, "os.rmdir": 0, "os.rename": 0, "os.truncate": 0, "os.chmod": 0, "os.utime": 0}
_MAKES = {"os.mkdir": 0, "os.symlink": 1, "os.link": 1, "os.rename": 1, "sqlite3.connect": 0}
#: The places of the descriptors that those paths are relative to.
_FOLDERS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("os.remove", "os.rmdir"), (1,)),
    **dict.fromkeys(("os.mkdir", "os.chmod", "os.symlink"), (2,)),
    **dict.fromkeys(("os.link", "os.rename"), (2, 3)),
    "os.utime": (3,),
}
_FOLLOWS_LINKS = ("open", "sqlite3.connect", "os.truncate", "os.chmod")


class RefusedWrites:
    """``own`` is the jail's folder. The supervisor knows what else it may write to."""

    def __init__(self, own: str, project: str) -> None:
        self._own, self._project = own, project
        self.tried: dict[str, str] = {}
        self._forever = contextlib.ExitStack()
        self._forever.enter_context(listening(("open", *_NEEDS, *_MAKES), self._hear))

    def take(self) -> list[tuple[str, str]]:
        """Each path since the last call, and the place in the project's code."""
        tried, self.tried = self.tried, {}
        return list(tried.items())

    def _hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        with contextlib.suppress(Exception):  # the test may have patched any of this
            for given in _changed(event, arguments):
                if event == "open" and not os.path.isabs(given) and "'dir_fd'" in str(frame.f_code.co_consts):
                    continue  # the event does not say what the path is relative to
                folder, name = (given, "") if event in _FOLLOWS_LINKS else os.path.split(given.rstrip("/"))
                path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
                is_new = not within(path, self._own) and len(self.tried) < _MOST_NOTED
                if is_new and "__pycache__" not in path and (place := self._place(frame)):
                    self.tried[path] = place

    def _place(self, frame: FrameType | None) -> str | None:
        """None if an installed library asked, as for a cache that it can do without."""
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else ""
        if not frame or not within(file, self._project) or "/site-packages/" in file:
            return None
        return f"{os.path.basename(file)}:{frame.f_lineno}"


def _changed(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """Without the calls that fail anyway, because a file is there or is not."""

    def named(place: int | None) -> list[str]:
        return [] if place is None or isinstance(arguments[place], int) else [os.fsdecode(arguments[place])]

    def can_be_made(path: str) -> bool:
        return not os.path.lexists(path) and os.path.isdir(os.path.dirname(path) or ".")

    if event == "open":
        flags = arguments[2]
        return [
            it
            for it in (named(0) if flags & (os.O_ACCMODE | os.O_CREAT) else ())
            if (os.path.isfile(it) and not flags & os.O_EXCL) or (flags & os.O_CREAT and can_be_made(it))
        ]
    if any(arguments[it] != -1 for it in _FOLDERS.get(event, ())):
        return []
    made = [it for it in named(_MAKES.get(event)) if it and not it.startswith((":memory:", "file:"))]
    needed = named(_NEEDS.get(event))
    return [*needed, *filter(can_be_made, made)] if all(map(os.path.lexists, needed)) else []
