"""What a jail sees: the policy that turns a spec into a tree.

Host directories are always seen through overlays. Unlike a read-only bind mount, an overlay leads to none
of the host's sockets and FIFOs.
"""

import os
import re
import stat
from collections.abc import Callable
from functools import partial

from pytest_jail.errors import JailError
from pytest_jail.own_jail import LENT
from pytest_jail.sandbox import host
from pytest_jail.sandbox.host import Identity, within
from pytest_jail.sandbox.mounts import installation, special
from pytest_jail.sandbox.mounts.git_credentials import redacted_files
from pytest_jail.sandbox.mounts.tree import Item, Kind, Node, Tree
from pytest_jail.sandbox.spec import Spec
from pytest_jail.values import Mount, User

SYSTEM_DIRECTORIES = tuple(
    f"/{name}"
    for name in ("usr", "etc", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "opt", "nix", "gnu")
)
_KERNEL_FILESYSTEMS = ("autofs", "cgroup", "cgroup2", "devpts", "devtmpfs", "mqueue", "nsfs", "proc", "sysfs")
_LARGEST_COPY = 256 << 10


def home_directory() -> str:
    """The jail's home is at the usual path, so that paths worked out before the fork stay true."""
    home = os.path.normpath(os.path.expanduser("~"))
    unusable = home in ("/", *SYSTEM_DIRECTORIES) or home.startswith(("/dev/", "/proc/", "/sys/"))
    return "/home/jail" if unusable or not home.startswith("/") else home


def private_paths(project: str | os.PathLike[str]) -> tuple[str, ...]:
    """What to hide so that a project is not seen, even if it lies in a directory that is shown."""
    path = os.fspath(project)
    is_the_systems = re.fullmatch(r"/|/etc|/usr(/local)?(/s?bin|/lib\w*(/[\w-]+-linux-\w+)?)?", path)
    return () if is_the_systems else (path,)


class View:
    def __init__(self, spec: Spec, identity: Identity, user: User, hostname: str) -> None:
        self.tree = Tree(user.uid, user.gid) if identity.rootless else Tree(0, 0)
        self.home = home_directory()
        self._spec, self._identity, self._user = spec, identity, user
        self._host_mounts = host.mount_table()
        #: Mounts still to be made, with their paths and their ranks among those of the same path.
        self._pending: list[tuple[str, int, Callable[[], None]]] = []

        rootfs = spec.settings.rootfs
        if rootfs:
            from pytest_jail.sandbox.images.cache import root_directory

            rootfs = root_directory(rootfs)
        #: The directory that holds the root's files, unless they are the host's.
        self.rootfs = rootfs
        self._add_root(rootfs)
        special.add_filesystems(self.tree, spec, identity)
        if not spec.layout:
            self._add_empty_directories()
        self._add_host_paths(foreign=rootfs is not None)
        for service in spec.settings.connect or ():
            if not service.port:
                self._add_socket(service.host)
        for path in spec.reopened:
            self.tree.mount(self.tree.resolve(spec.reopened_at(path)), Node(Kind.FILE, path), directory=False)
        if not spec.layout:
            special.add_identity_files(self.tree, spec, user, self.home, hostname, rootfs or "/")

    def _add_root(self, rootfs: str | None) -> None:
        if not rootfs:
            self._mount("/", Node(Kind.LAYERED))
            for path in filter(os.path.lexists, SYSTEM_DIRECTORIES):
                real = self._link_way(path)
                if real not in ("/", *self.tree.nodes) and os.path.isdir(real) and self._in_root(real):
                    self._show(real, real, Kind.SHARED, guarded=not self._identity.rootless)
        elif self._spec.layout and self._spec.layout.write_through:
            self._mount("/", Node(Kind.WRITE_THROUGH, rootfs))
        else:
            self._show(rootfs, "/", Kind.LAYERED, owner=(0, 0))

    def _in_root(self, path: str) -> bool:
        return self.tree.enclosing(path).target == "/"

    def _add_empty_directories(self) -> None:
        directory = self.tree.directory
        for path in ("/tmp", "/var/tmp"):
            # Even if the root has one: without root, nothing can be created in another user's directory.
            shared = directory._replace(mode=stat.S_IFDIR | 0o1777)
            self.tree.make(self._open_way(path), shared, replace=True)
        self.tree.make("/run", directory)
        own = directory._replace(uid=self._user.uid, gid=self._user.gid)
        for path in (self.home, os.environ.get("TMPDIR", "")):
            if path.startswith("/") and self._in_root(self.tree.resolve(path)):
                self.tree.make(
                    self._open_way(path), own, replace=self._identity.rootless and path == self.home
                )

    def _open_way(self, path: str) -> str:
        """Resolve a path in the jail, covering any directory on the way that we cannot search."""
        path = self.tree.resolve(path)
        for step in (*_ancestors(path), path):
            node = self.tree.enclosing(step)
            if node.source and node.kind is Kind.LAYERED:
                real = os.path.join(node.source, os.path.relpath(step, node.target))
                if os.path.isdir(real) and not os.access(real, os.X_OK):
                    self._mount(step, Node(Kind.LAYERED))
        return path

    def _add_host_paths(self, *, foreign: bool) -> None:
        spec = self._spec
        if spec.python:
            for path in installation.paths(self.home, foreign=foreign):
                self._plan_same_path(path, 0, Kind.SHARED)
        for path in spec.readable:
            self._plan_same_path(path, 1, Kind.FRESH)
        for path in spec.writable:
            self._plan_same_path(path, 2, Kind.LAYERED)
        withheld = (it for it in spec.settings.withhold or () if it.startswith("/"))
        for path in map(os.path.realpath, (*spec.hidden, *withheld)):
            self._pending.append((path, -1, partial(self._hide, path, Kind.EMPTY)))
        home = os.path.realpath(self.home)
        self._pending.append((home, -1, partial(self._hide, home, Kind.LAYERED)))
        for mount in spec.settings.mounts or ():
            self._pending.append((mount.target, 3, partial(self._add_mount, mount)))
        for _, _, add in sorted(self._pending, key=lambda it: (it[0].count("/"), it[0], it[1])):
            add()
        if spec.python:
            installation.link_paths(self._link_way)
        for path in (*spec.readable, *spec.writable):
            self._link_way(path)
        if spec.lent:
            self._show(spec.lent, self._open_way(LENT), Kind.LAYERED, owner=(self._user.uid, self._user.gid))
        if spec.python and foreign:
            from pytest_jail.sandbox.mounts import foreign_root

            foreign_root.add_python(self.tree, partial(self._show, guarded=False))

    def _plan_same_path(self, path: str, rank: int, kind: Kind) -> None:
        real = os.path.realpath(path)
        if real != "/" and os.path.exists(real):
            self._pending.append((real, rank, partial(self._show_at_own_path, real, kind)))

    def _link_way(self, path: str) -> str:
        """Make the symlinks that lead to a host path, and return where they end."""
        links, end = links_on_the_way(path)
        for link in links:
            self.tree.make(link, self._link(os.readlink(link)))
        return end

    def _link(self, target: str) -> Item:
        return self.tree.directory._replace(mode=stat.S_IFLNK | 0o777, content=os.fsencode(target))

    def _show_at_own_path(self, path: str, kind: Kind) -> None:
        node = self.tree.showing(path)
        if node and node.guarded and (closed := barrier(path)):
            if closed != path:
                self._mount(closed, Node(Kind.EMPTY))
        elif node and (kind is not Kind.LAYERED or node.kind is Kind.LAYERED):
            return
        owner = (self._user.uid, self._user.gid) if kind is Kind.LAYERED else None
        self._show(path, target := self._open_way(path), kind, owner=owner)
        if kind is not Kind.SHARED:
            self._hide_credentials(path, target)

    def _hide_credentials(self, source: str, target: str) -> None:
        for name, content in redacted_files(source):
            path = os.path.join(target, name)
            if self.tree.enclosing(path).kind in (Kind.WRITE_THROUGH, Kind.FILE):
                self.tree.mount(path, Node(Kind.OWN_FILE, content=content), directory=False)
            elif item := self.tree.peek(path):
                self.tree.make(path, item._replace(content=content), replace=True)

    def _hide(self, path: str, kind: Kind) -> None:
        node = self.tree.showing(path)
        if node and os.path.exists(path) and not (node.guarded and barrier(os.path.dirname(path))):
            if os.path.isdir(path):
                self._mount(path, Node(kind))
            else:
                self.tree.mount(path, Node(Kind.FILE, "/dev/null"), directory=False)
        elif path != "/" and self.tree.enclosing(path).kind is Kind.EMPTY:
            # A directory that had to be shown piece by piece.
            for node in [it for it in self.tree.nodes.values() if within(it.target, path)]:
                del self.tree.nodes[node.target]
            holder = self.tree.enclosing(path)
            for below in [it for it in holder.points if within(holder.target + it, path)]:
                del holder.points[below]

    def _add_socket(self, path: str) -> None:
        """A socket that is not there is missing in the jail too, as a service that is down would be."""
        if not os.path.exists(path):
            return
        if not stat.S_ISSOCK(os.stat(path).st_mode):
            raise JailError(f"connect={path!r}: that is no socket. Fix: name the socket's own file.")
        self._link_way(path)
        self.tree.mount(self._open_way(path), Node(Kind.FILE, os.path.realpath(path)), directory=False)

    def _add_mount(self, mount: Mount) -> None:
        target = self._open_way(mount.target)
        mode = os.stat(mount.source).st_mode
        if mount.writable:
            self.tree.mount(target, Node(Kind.WRITE_THROUGH, mount.source), directory=stat.S_ISDIR(mode))
        elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            self._show(mount.source, target, Kind.FRESH)
        else:
            raise JailError(
                f"cannot mount {mount.source} read-only: a socket, FIFO or device can always be written to. "
                "Fix: add :rw to the mount."
            )
        self._hide_credentials(mount.source, target)

    def _mount(self, target: str, node: Node) -> None:
        if node.kind is Kind.LAYERED:
            # A layer is a jail's work: any directory in it may be missing, or be a symlink.
            layers = (os.path.realpath(it) + target.rstrip("/") for it in reversed(self._spec.layers))
            node.layers = [it for it in layers if os.path.realpath(it) == it and os.path.isdir(it)]
        self.tree.mount(target, node)

    def _show(
        self,
        source: str,
        target: str,
        kind: Kind,
        *,
        guarded: bool = False,
        owner: tuple[int, int] | None = None,
    ) -> None:
        """Show a host file or directory whole, with whatever is mounted below it."""
        status = os.stat(source)
        if not stat.S_ISDIR(status.st_mode):
            if stat.S_ISREG(status.st_mode):
                self.tree.mount(target, Node(Kind.FILE, source), directory=False)
            return
        inner = [it for it in self._host_mounts if it.point != source and within(it.point, source)]
        if inner and self._identity.confined:
            # The kernel refuses to overlay a directory with mounts below it, since that would uncover what
            # they hide.
            self._mount(target, Node(Kind.LAYERED if kind is Kind.LAYERED else Kind.EMPTY))
            paths = [os.path.join(source, name) for name in names_in(source)]
        else:
            adopt = not self._identity.confined and owner and owner[0] != status.st_uid
            self._mount(target, Node(kind, source, guarded=guarded, adopted_by=owner if adopt else None))
            points = {it.point for it in inner}
            paths = sorted(it for it in points if not points.intersection(_ancestors(it)))
        skipped = {it.point for it in inner if it.type in _KERNEL_FILESYSTEMS}
        for path in paths:
            if path not in skipped and not (guarded and barrier(path)):
                self._show_piece(
                    path, os.path.join(target, os.path.relpath(path, source)), kind, guarded, owner
                )

    def _show_piece(
        self, path: str, target: str, kind: Kind, guarded: bool, owner: tuple[int, int] | None
    ) -> None:
        try:
            status = os.lstat(path)
        except OSError:  # such as another user's FUSE mount
            return
        if stat.S_ISLNK(status.st_mode):
            self.tree.make(target, self._link(os.readlink(path)))
        elif not os.access(path, os.R_OK):
            if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                self.tree.make(target, self.tree.directory._replace(mode=stat.S_IFMT(status.st_mode)))
        elif stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_COPY:
            uid, gid = owner or (status.st_uid, status.st_gid)
            self.tree.make(
                target, Item(status.st_mode, uid, gid, host.read(path), status.st_mtime_ns), replace=True
            )
        else:
            self._show(path, target, kind, guarded=guarded, owner=owner)


def links_on_the_way(path: str) -> tuple[list[str], str]:
    """The symlinks that lead to a host path, and where they end."""
    links, done, todo = [], "/", os.path.abspath(path).split("/")[::-1]
    while todo and len(todo) < 1000:
        here = os.path.normpath(os.path.join(done, todo.pop()))
        if os.path.islink(here) and os.path.exists(here):
            links.append(here)
            target = os.readlink(here)
            todo += target.split("/")[::-1]
            here = "/" if target.startswith("/") else done
        done = here
    return links, done


def names_in(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except PermissionError:
        return []


def _ancestors(path: str) -> list[str]:
    """From the top down, without / and the path itself."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(2, len(parts))]


def barrier(path: str) -> str | None:
    """The first thing on the way to ``path`` that stops an ordinary user from reading it."""
    try:
        for ancestor in _ancestors(path):
            if not os.stat(ancestor).st_mode & stat.S_IXOTH:
                return ancestor
        return None if os.lstat(path).st_mode & stat.S_IROTH else path
    except OSError:
        return path
