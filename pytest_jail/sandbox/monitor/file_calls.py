"""The calls on files that Landlock does not govern, and the paths that a jail would have had its own of."""

import errno
import os
import re
import stat
import struct

from pytest_jail.native import linux, portable
from pytest_jail.native._native import ffi
from pytest_jail.native.steps import call_here
from pytest_jail.sandbox import host
from pytest_jail.sandbox.monitor.family import Family
from pytest_jail.sandbox.monitor.notices import CONTINUE, Handler, Notice, refusal, signed, through_proc
from pytest_jail.sandbox.monitor.orders import Duties
from pytest_jail.sandbox.monitor.refused_changes import RefusedChanges

_CWD, _NO_FOLLOW = linux.AT_FDCWD, linux.AT_SYMLINK_NOFOLLOW
_SHARED_MEMORY = re.compile(r"/dev/shm/([^/.][^/]*)")
_TERMINAL = re.compile(r"/dev/pts/([0-9]+)")


class FileCalls:
    def __init__(self, family: Family, duties: Duties) -> None:
        self._family, self._duties = family, duties
        self.refused = RefusedChanges(self._is_own, duties.by_products)
        self.handlers: dict[str, Handler] = {
            "chmod": lambda it, path, mode, *_: self._chmod(self._own(it, _CWD, path), mode),
            "fchmod": lambda it, fd, mode, *_: self._chmod(self._own(it, fd, None), mode),
            "fchmodat": lambda it, at, path, mode, *_: self._chmod(self._own(it, at, path), mode),
            "chown": lambda it, path, *ids: self._chown(self._own(it, _CWD, path), *ids),
            "lchown": lambda it, path, *ids: self._chown(self._own(it, _CWD, path, _NO_FOLLOW), *ids),
            "fchown": lambda it, fd, *ids: self._chown(self._own(it, fd, None), *ids),
            "fchownat": lambda it, at, path, *rest: self._chown(self._own(it, at, path, rest[2]), *rest),
            "utimensat": self._set_times,
            "truncate": self._truncate,
            "open": self._open,
            "openat": lambda it, _, *rest: self._open(it, *rest),
            "link": self._link,
            "linkat": lambda it, _, old, __, new, *___: self._link(it, old, new),
            "unlink": self._unlink,
            "unlinkat": lambda it, _, path, *__: self._unlink(it, path),
        }
        if duties.notes_refusals:
            self.handlers = self.refused.around(self.handlers)

    def may_change(self, fd: int) -> bool:
        """What has no path is the jail's own, like a pipe or a file in memory."""
        path = os.readlink(through_proc(fd))
        if not path.startswith("/") or (path.startswith("/memfd:") and not os.fstat(fd).st_nlink):
            return True
        return self._is_own(path)

    def _is_own(self, path: str) -> bool:
        return path.startswith(self._duties.folder + "/") or any(
            host.within(path, it) for it in self._duties.writable
        )

    def _own(self, notice: Notice, directory: int, address: int | None, flags: int = 0) -> int:
        path = "" if address is None else notice.text(address)
        if address is None or (not path and flags & linux.AT_EMPTY_PATH):
            fd = notice.descriptor(directory)
        else:
            fd = notice.find(directory, path, follow=not flags & _NO_FOLLOW)
        if not self.may_change(fd):
            self.refused.note(notice, os.readlink(through_proc(fd)))
            raise refusal(errno.EACCES)
        return fd

    def _chmod(self, fd: int, mode: int) -> int:
        """Root makes the call here with its capabilities, which the jail lacks."""
        status = os.fstat(fd)
        sets_id = mode & (stat.S_ISUID | stat.S_ISGID) and not stat.S_ISDIR(status.st_mode)
        is_shared = not os.readlink(through_proc(fd)).startswith(self._duties.folder + "/")
        if status.st_uid != os.geteuid() or (sets_id and is_shared and not os.geteuid()):
            raise refusal(errno.EPERM)
        os.chmod(through_proc(fd), stat.S_IMODE(mode & 0o7777))
        return 0

    def _chown(self, fd: int, uid: int, gid: int, *_: int) -> int:
        status, uid, gid = os.fstat(fd), signed(uid), signed(gid)
        if not os.geteuid() and (uid not in (-1, status.st_uid) or gid not in (-1, status.st_gid)):
            raise refusal(errno.EPERM)
        os.chown(through_proc(fd), uid, gid)
        return 0

    def _set_times(self, notice: Notice, directory: int, path: int, times: int, flags: int, *_: int) -> int:
        target = os.fsencode(through_proc(self._own(notice, directory, path or None, flags)))
        pair = notice.read(times, 32).ljust(32, b"\xff") if times else b""
        held = ffi.new("char[]", target), ffi.new("char[]", pair)
        name, given = (int(ffi.cast("uintptr_t", it)) for it in held)
        return call_here("utimensat", _CWD, name, given if times else 0)

    def _truncate(self, notice: Notice, path: int, length: int, *_: int) -> int:
        fd = self._own(notice, _CWD, path)
        with self._family.as_member():  # a lease or a FIFO must not hold this process up
            os.ftruncate(
                notice.own(os.open(through_proc(fd), os.O_WRONLY | os.O_NONBLOCK)),
                *struct.unpack("q", struct.pack("Q", length)),
            )
        return 0

    def _shared_memory(self, path: str) -> str | None:
        """The C library keeps POSIX semaphores and shared memory in /dev/shm."""
        return f"{self._duties.folder}/shm/{found[1]}" if (found := _SHARED_MEMORY.fullmatch(path)) else None

    def _path(self, notice: Notice, address: int) -> str:
        """These calls are safe to let through, so a path that cannot be read is no reason to refuse one."""
        try:
            return notice.text(address)
        except OSError:
            return ""

    def _open(self, notice: Notice, address: int, flags: int, mode: int, *_: int) -> int | None:
        path = self._path(notice, address)
        if own := self._shared_memory(path):
            wanted = flags & (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC)
            umask = int(host.fields(f"/proc/{notice.thread}/status")["Umask"], 8)
            with self._family.as_member():
                fd = notice.own(os.open(own, wanted | os.O_NOFOLLOW | os.O_NONBLOCK, mode & 0o777 & ~umask))
        elif (found := _TERMINAL.fullmatch(path)) and self._has_master(found[1]):
            with self._family.as_member():
                fd = notice.own(os.open(path, os.O_RDWR | os.O_NOCTTY))
        elif path == "/etc/hosts" and self._duties.hosts and not flags & os.O_ACCMODE:
            os.pwrite(fd := notice.own(portable.memfd_create("hosts")), self._duties.hosts, 0)
        else:
            return CONTINUE
        return notice.give(fd, flags)

    def _has_master(self, number: str) -> bool:
        with self._family.as_member():
            masters = [
                it
                for it, target in self._family.descriptors(self._family.members())
                if target.endswith("/ptmx")
            ]
            return any(
                host.fields(it.replace("/fd/", "/fdinfo/")).get("tty-index") == number for it in masters
            )

    def _link(self, notice: Notice, old: int, new: int, *_: int) -> int | None:
        source, target = (self._shared_memory(self._path(notice, it)) for it in (old, new))
        if not (source and target):
            return CONTINUE
        with self._family.as_member():
            os.link(source, target, follow_symlinks=False)
        return 0

    def _unlink(self, notice: Notice, address: int, *_: int) -> int | None:
        if not (own := self._shared_memory(self._path(notice, address))):
            return CONTINUE
        with self._family.as_member():
            os.unlink(own)
        return 0
