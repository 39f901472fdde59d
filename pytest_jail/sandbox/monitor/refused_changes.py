"""The changes to files that a jailed test tries, and that Landlock is about to refuse.

Code that swallows the error goes on as it would not have outside, so that a test can pass for it. This only
takes notes. The kernel decides, so a caller that races with the notes gains nothing.
"""

import contextlib
import os
from collections.abc import Callable

from pytest_jail.native import linux
from pytest_jail.sandbox import host
from pytest_jail.sandbox.monitor.notices import CONTINUE, Handler, Notice, through_proc

_CWD = linux.AT_FDCWD
_MOST_NOTED, _LONGEST_PATH = 20, 1000
#: A JVM and `git status` try to write these, and do as well without.
_JAVAS_COUNTERS, _GITS_LOCK = "hsperfdata_", "index.lock"
_NOT_FILES = ("/dev", "/proc", "/sys")


class RefusedChanges:
    def __init__(self, is_allowed: Callable[[str], bool], by_products: tuple[str, ...]) -> None:
        self._dispensable = (*by_products, _JAVAS_COUNTERS)
        self._is_allowed = is_allowed
        #: For each path, the program that tried.
        self.tried: dict[str, str] = {}
        acts: dict[str, Callable[..., object]] = {
            "open": lambda it, path, flags, *_: self._open(it, _CWD, path, flags),
            "openat": lambda it, at, path, flags, *_: self._open(it, at, path, flags),
            "creat": lambda it, path, *_: self._open(it, _CWD, path, os.O_CREAT | os.O_WRONLY),
            "symlink": lambda it, _, path, *__: self._make(it, _CWD, path),
            "symlinkat": lambda it, _, at, path, *__: self._make(it, at, path),
            "link": lambda it, _, path, *__: self._make(it, _CWD, path),
            "linkat": lambda it, _, __, at, path, *___: self._make(it, at, path),
            "rename": lambda it, old, new, *_: self._rename(it, _CWD, old, _CWD, new),
            "unlinkat": self._remove,
        }
        acts |= dict.fromkeys(("mkdir", "mknod"), lambda it, path, *_: self._make(it, _CWD, path))
        acts |= dict.fromkeys(("mkdirat", "mknodat"), self._make)
        acts |= dict.fromkeys(("unlink", "rmdir"), lambda it, path, *_: self._remove(it, _CWD, path))
        self._acts = acts | dict.fromkeys(("renameat", "renameat2"), self._rename)

    def around(self, others: dict[str, Handler]) -> dict[str, Handler]:
        """Handlers that note each call which those others let through."""

        def noting(name: str) -> Handler:
            def handle(notice: Notice, *arguments: int) -> int | None:
                result = others[name](notice, *arguments) if name in others else CONTINUE
                if result is CONTINUE:
                    with contextlib.suppress(OSError):  # then the call fails outside a jail too
                        self._acts[name](notice, *arguments)
                return result

            return handle

        return others | {name: noting(name) for name in self._acts}

    def note(self, notice: Notice, path: str) -> None:
        if len(self.tried) >= _MOST_NOTED or len(path) > _LONGEST_PATH or self._is_allowed(path):
            return
        is_dispensable = any(it.startswith(self._dispensable) for it in path.split("/")) or (
            "/.git/" in path and path.endswith(_GITS_LOCK)
        )
        if not is_dispensable and not any(host.within(path, it) for it in _NOT_FILES):
            self.tried[path] = os.fsdecode(host.read(f"/proc/{notice.thread}/comm")).strip()

    def _place(self, notice: Notice, directory: int, address: int) -> str:
        """The real path of the folder, and the name in it."""
        folder, name = os.path.split(notice.text(address).rstrip("/"))
        return os.path.normpath(
            os.path.join(os.readlink(through_proc(notice.find(directory, folder or "."))), name)
        )

    def _open(self, notice: Notice, directory: int, address: int, flags: int) -> None:
        if not flags & (os.O_ACCMODE | os.O_CREAT):
            return
        if notice.text(address).startswith(("/dev/", "/proc/")):  # /dev/stdout would be this process's
            return
        path = self._place(notice, directory, address)
        path = os.path.realpath(path) if os.path.islink(path) else path
        if self._is_allowed(path):
            return
        if os.path.exists(path):
            is_change = os.path.isfile(path) and flags & os.O_ACCMODE and not flags & os.O_EXCL
        else:
            is_change = bool(flags & os.O_CREAT)
        if is_change:
            self.note(notice, path)

    def _make(self, notice: Notice, directory: int, address: int, *_: int) -> None:
        if not os.path.lexists(path := self._place(notice, directory, address)):
            self.note(notice, path)

    def _remove(self, notice: Notice, directory: int, address: int, *_: int) -> None:
        if os.path.lexists(path := self._place(notice, directory, address)):
            self.note(notice, path)

    def _rename(self, notice: Notice, directory: int, old: int, to_directory: int, new: int, *_: int) -> None:
        if os.path.lexists(path := self._place(notice, directory, old)):
            self.note(notice, self._place(notice, to_directory, new))
            self.note(notice, path)
