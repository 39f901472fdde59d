"""A jail's file tree as data: which mounts it has, and the small files that are made up for it."""

import os
import stat
from enum import Enum, auto
from typing import NamedTuple

from pytest_jail.errors import JailError
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.spec import Filesystem

_MOST_LINKS = 40


class Kind(Enum):
    #: A read-only overlay that all of a plan's jails share, with their caches.
    SHARED = auto()
    #: A read-only overlay for each jail, which therefore sees what the host has written by then.
    FRESH = auto()
    #: An overlay whose writes land in the jail's layer.
    LAYERED = auto()
    #: A read-only directory that holds only what is made up for it.
    EMPTY = auto()
    #: A host file or device, read-only.
    FILE = auto()
    #: A host file or directory whose writes reach the host.
    WRITE_THROUGH = auto()
    #: A file that is written for each jail.
    OWN_FILE = auto()
    #: A plain directory in the jail's layer.
    OWN_DIRECTORY = auto()
    SPECIAL = auto()


class Item(NamedTuple):
    """A directory, a file with its content, or a symlink with its target."""

    mode: int
    uid: int
    gid: int
    content: bytes = b""
    modified_ns: int | None = None


class Node:
    """One mount. An overlay's lower layers are, from the top: points, layers, made, source."""

    def __init__(
        self,
        kind: Kind,
        source: str | None = None,
        *,
        guarded: bool = False,
        adopted_by: tuple[int, int] | None = None,
        special: Filesystem | None = None,
        content: bytes = b"",
    ) -> None:
        self.kind = kind
        self.source = source
        #: The source is read with the rights of nobody.
        self.guarded = guarded
        #: The uid and gid that the files of the source's owner are to have.
        self.adopted_by = adopted_by
        self.special = special
        self.content = content
        self.target = ""
        self.layers: list[str] = []
        #: Mount points, by their paths below the target. They lie on top, where no layer can replace them.
        self.points: dict[str, Item] = {}
        self.made: dict[str, Item] = {}


class Tree:
    def __init__(self, uid: int, gid: int) -> None:
        #: A mount comes after the one that it lies in.
        self.nodes: dict[str, Node] = {}
        self.masked: list[str] = []
        self.read_only: list[str] = []
        self.directory = Item(stat.S_IFDIR | 0o755, uid, gid)

    def enclosing(self, path: str) -> Node:
        while path not in self.nodes:
            path = os.path.dirname(path)
        return self.nodes[path]

    def showing(self, path: str) -> Node | None:
        """The mount through which the host's own file is seen at ``path``, if there is one."""
        node = self.enclosing(path)
        return node if node.source == node.target and not node.special else None

    def peek(self, path: str) -> Item | None:
        """What a jail will find at a resolved path. A host file's content is left out."""
        node = self.enclosing(path)
        below = _below(path, node)
        found = node.points.get(below)
        for layer in node.layers:
            found = found or _host_item(layer + below, check_way=True)
        found = found or node.made.get(below)
        if not found and node.source:
            found = _host_item(node.source.rstrip("/") + below or "/", check_way=bool(node.layers))
            if found and node.adopted_by and found.uid == os.stat(node.source).st_uid:
                found = found._replace(uid=node.adopted_by[0], gid=node.adopted_by[1])
        is_whiteout = found and node.layers and stat.S_ISCHR(found.mode)
        return None if is_whiteout else found

    def resolve(self, path: str) -> str:
        """Follow symlinks as the jail would: an absolute one starts again at the jail's root."""
        done, todo, links = "/", path.split("/")[::-1], 0
        while todo:
            here = os.path.normpath(os.path.join(done, todo.pop()))
            item = self.peek(here)
            if item and stat.S_ISLNK(item.mode):
                if (links := links + 1) > _MOST_LINKS:
                    raise JailError(f"cannot find {path} in the jail: its symlinks form a loop")
                todo += os.fsdecode(item.content).split("/")[::-1]
                here = "/" if item.content.startswith(b"/") else done
            done = here
        return done

    def make(self, path: str, item: Item, *, replace: bool = False) -> None:
        """Make something up at a path, unless there is something already or the mount is the host's."""
        path = os.path.join(self.resolve(os.path.dirname(path)), os.path.basename(path))
        node = self.enclosing(path)
        is_ours = node.kind is not Kind.WRITE_THROUGH and not (node.special and node.special.type != "tmpfs")
        if is_ours and path != node.target and (replace or not self.peek(path)):
            self._lay(node, node.made if node.kind is Kind.LAYERED else node.points, path, item)

    def mount(self, target: str, node: Node, *, directory: bool = True) -> None:
        """Put a mount at a resolved path, in place of any at or below it."""
        if self.nodes and target == "/":
            raise JailError(
                f"cannot mount {node.source or 'anything'} there: the path leads to the jail's root"
            )
        for covered in [path for path in self.nodes if within(path, target)]:
            del self.nodes[covered]
        if self.nodes:
            self._make_point(target, directory)
        node.target = target
        self.nodes[target] = node

    def _make_point(self, target: str, directory: bool) -> None:
        parent, found = self.enclosing(target), self.peek(target)
        if found and stat.S_ISDIR(found.mode) != directory and not stat.S_ISLNK(found.mode):
            what = ("a file", "a directory")
            raise JailError(f"cannot mount {what[directory]} on {target}, which is {what[not directory]}")
        if parent.kind is Kind.WRITE_THROUGH:
            if not found:
                path = f"{parent.source}{_below(target, parent)}"
                os.makedirs(path if directory else os.path.dirname(path), exist_ok=True)
                if not directory:
                    os.mknod(path, 0o644)
        elif parent.kind in (Kind.FILE, Kind.OWN_FILE) or (parent.special and parent.special.type != "tmpfs"):
            if not found:
                raise JailError(f"cannot mount on {target}: nothing can be created in {parent.target}")
        else:
            point = self.directory if directory else self.directory._replace(mode=stat.S_IFREG | 0o644)
            self._lay(parent, parent.points, target, point)

    def _lay(self, node: Node, items: dict[str, Item], path: str, item: Item) -> None:
        """The topmost layer gives a directory its mode and owner, so those on the way copy the real ones."""
        parent = os.path.dirname(path)
        if parent != node.target and _below(parent, node) not in items:
            found = self.peek(parent) or self.directory
            if not stat.S_ISDIR(found.mode):
                raise JailError(f"cannot create {path} in the jail: {parent} is not a directory")
            self._lay(node, items, parent, found)
        items[_below(path, node)] = item


def _below(path: str, node: Node) -> str:
    return "" if path == node.target else path.removeprefix(node.target.rstrip("/"))


def _host_item(path: str, *, check_way: bool) -> Item | None:
    try:
        if check_way and os.path.realpath(way := os.path.dirname(path)) != way:
            return None
        status = os.lstat(path)
        target = os.fsencode(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else b""
    except OSError:
        return None
    return Item(status.st_mode, status.st_uid, status.st_gid, target)
