"""What a caller asks of a jail. Equal specs share one plan, so build a spec once and keep it."""

from typing import NamedTuple

from pytest_jail.settings import Settings


class Filesystem(NamedTuple):
    """A mount of ``type`` proc, sysfs, tmpfs, devpts, mqueue or cgroup, with options as mount(8) takes."""

    type: str
    target: str
    options: tuple[str, ...] = ()


class Layout(NamedTuple):
    """An OCI bundle's own choice of special mounts, in place of the usual ones."""

    filesystems: tuple[Filesystem, ...]
    masked: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    read_only_root: bool = False
    #: Writes to the root reach the ``rootfs`` directory, as under runc.
    write_through: bool = False


class Spec(NamedTuple):
    settings: Settings = Settings()
    #: Host directories seen at their own paths. Writes to them land in the jail's layer.
    writable: tuple[str, ...] = ()
    #: Host directories or files seen read-only at their own paths.
    readable: tuple[str, ...] = ()
    #: Host directories or files that look empty, though they lie in something that is shown.
    hidden: tuple[str, ...] = ()
    #: Host files that a fork inherits open, and opens anew from mounts of their own: see descriptors.py.
    reopened: tuple[str, ...] = ()
    #: Show the running Python's installation, and make it work under a foreign ``rootfs``.
    python: bool = True
    #: A host directory of packages for another interpreter, seen at ``own_jail.LENT``.
    lent: str | None = None
    #: Directories in overlayfs's format, rooted at ``/``, laid over everything writable. Oldest first.
    layers: tuple[str, ...] = ()
    #: How many callers share the default memory limit.
    sharers: int = 1
    #: The jail will be paused or have its limits changed, so it needs every cgroup controller.
    adjustable: bool = False
    #: It is for a fork of pytest. The connections that it is refused are noted, for hints.
    holds_pytest: bool = False
    #: How the names begin of the files that tools write for themselves, which no test misses.
    by_products: tuple[str, ...] = ()
    #: At its memory limit it is held still, and not killed at once, so that it can say where it was.
    holds_at_limit: bool = False
    #: A delegated cgroup to create jails under, in place of the caller's own.
    cgroup: str | None = None
    layout: Layout | None = None

    def reopened_at(self, path: str) -> str:
        return f"/.open/{self.reopened.index(path)}"
