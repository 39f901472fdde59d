"""The steps that turn a tree into mounts.

What all jails of a plan have in common is mounted once, on a tmpfs that becomes the helper's root. Each jail
starts from a copy of that small mount table, so its cost does not depend on the host's.

    /old           the host's root, until everything is staged
    /staged/N      mount N, ready to be moved into a jail, or the source of its overlay
    /points/N, /made/N, /layer/N-M      the other lower layers of overlay N
    /own           a jail's tmpfs: all that it writes
    /root          a jail's root
"""

import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from pytest_jail.native import linux
from pytest_jail.native.linux import AT_FDCWD, MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REMOUNT
from pytest_jail.native.steps import ANYTHING, Record, Register, Step, call
from pytest_jail.sandbox import host
from pytest_jail.sandbox.host import NOBODY, Identity
from pytest_jail.sandbox.host.helper import write_steps
from pytest_jail.sandbox.mounts.tree import Item, Kind, Node, Tree
from pytest_jail.sandbox.spec import Filesystem

OWN = "/own"
ROOT = "/root"
_SAFE = MS_NOSUID | MS_NODEV
_FLAGS = {
    "ro": MS_RDONLY,
    "nosuid": MS_NOSUID,
    "nodev": MS_NODEV,
    "noexec": MS_NOEXEC,
    "noatime": linux.MS_NOATIME,
    "nodiratime": linux.MS_NODIRATIME,
    "strictatime": linux.MS_STRICTATIME,
    **dict.fromkeys(("rw", "suid", "dev", "exec", "relatime", "private", "rprivate"), 0),
}
_TREE = Register(2)


class OverlayPlan(NamedTuple):
    target: str
    #: Below the jail's tmpfs.
    upper: str
    #: Top first: a host path, or None and a path in the helper's root.
    lowers: tuple[tuple[str | None, str], ...]


def _mkdir(path: str, mode: int = 0o755) -> Step:
    return call("mkdirat", AT_FDCWD, path, mode, to="create a directory", on=path)


def _mount(
    source: str | int, target: str, flags: int, name: str, type: str | int = 0, data: str | int = 0
) -> Step:
    what = "an overlay" if type == "overlay" else type or "a host path"
    return call("mount", source, target, type, flags, data, to=f"mount {what}", on=name)


def _restrict(target: str, flags: int, name: str) -> Step:
    return _mount(0, target, MS_REMOUNT | MS_BIND | flags, name)


def _kept_flags(path: str) -> int:
    """A user namespace may not lift these from a host's mount, and no jail should."""
    return os.statvfs(path).f_flag & (MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)


def _replace_root_steps() -> list[Step]:
    """Make the working directory the root without pivot_root. The old root stays below, out of reach."""
    to = "change the root mount"
    return [call("mount", ".", "/", 0, linux.MS_MOVE, to=to), call("chroot", ".", to=to)]


def _staging_steps(*, can_pivot: bool) -> list[Step]:
    """Any directory would do as the staging place. What it covers shows again below /old."""
    staging = [_mount("tmpfs", "/dev", _SAFE, "the staging area", "tmpfs", "mode=755"), _mkdir("/dev/old")]
    if can_pivot:
        return [*staging, call("pivot_root", "/dev", "/dev/old", to="change the root mount")]
    whole, to = linux.OPEN_TREE_CLONE | linux.AT_RECURSIVE, "change the root mount"
    return [
        call("open_tree", AT_FDCWD, "/", whole, store=_TREE, to=to),
        *staging,
        call("move_mount", _TREE, "", AT_FDCWD, "/dev/old", linux.MOVE_MOUNT_F_EMPTY_PATH, to=to),
        call("close", _TREE),
        call("chdir", "/dev"),
        *_replace_root_steps(),
    ]


class Mounts:
    """``shared`` runs once, in the helper. ``each`` and then ``sealing`` run in each jail's init."""

    def __init__(
        self,
        tree: Tree,
        identity: Identity,
        own_network: bool,
        id_map: Callable[[Node], Register],
        more: tuple[list[Step], list[Step]],
    ) -> None:
        """``more`` has further steps for ``shared``, while /old is there, and for the end of ``each``."""
        self._tree, self._identity, self._own_network, self._id_map = tree, identity, own_network, id_map
        self.overlays: list[OverlayPlan] = []
        self.each: list[Step] = []
        self.sealing: list[Step] = []
        self.shared = [
            call("mount", 0, "/", 0, linux.MS_REC | linux.MS_PRIVATE, to="make the mount namespace private"),
            *_staging_steps(can_pivot=identity.can_pivot),
            call("chdir", "/"),
            *map(
                _mkdir, ("/staged", "/points", "/made", "/layer", "/empty", "/proc", "/readonly", OWN, ROOT)
            ),
        ]
        if identity.confined:  # a new proc is allowed only where a whole one can be seen
            self.shared.append(_mount("/old/proc", "/proc", MS_BIND | linux.MS_REC, "/proc"))
        for number, node in enumerate(tree.nodes.values()):
            self._add(number, node)
        self.shared += more[0]
        self.each += more[1]
        self.shared += [call("umount2", "/old", linux.MNT_DETACH), _restrict("/", MS_RDONLY | _SAFE, "/")]
        self._seal()

    def _add(self, number: int, node: Node) -> None:
        staged, points, target = f"/staged/{number}", f"/points/{number}", ROOT + node.target.rstrip("/")
        move = _mount(staged, target, linux.MS_MOVE, node.target)
        if node.kind in (Kind.SHARED, Kind.FRESH, Kind.LAYERED, Kind.EMPTY):
            self.shared += self._create(points, self._top(node), node.points)
        if node.kind is Kind.SHARED:
            self.shared.append(call("symlinkat", f"/old{node.source}", AT_FDCWD, f"/layer/{number}"))
            self._share(staged, f"{points}:/layer/{number}", node.guarded, str(node.source))
            self.each.append(move)
        elif node.kind in (Kind.FRESH, Kind.LAYERED):
            self._add_overlay(number, node, target)
        elif node.kind is Kind.EMPTY:
            self.each.append(_mount(points, target, MS_BIND, node.target))
        elif node.kind in (Kind.FILE, Kind.WRITE_THROUGH):
            self._stage_host_path(staged, node)
            self.each.append(move)
        elif node.kind is Kind.OWN_FILE:
            own = f"{OWN}/{number}"
            self.each += write_steps(AT_FDCWD, own, node.content, "create a file", os.O_CREAT, 0o644)
            self.each.append(_mount(own, target, MS_BIND, node.target))
        elif node.kind is Kind.OWN_DIRECTORY:
            self.each += self._create(
                f"{OWN}/{number}", self._top(node)._replace(mode=stat.S_IFDIR | 0o1777), node.points
            )
            self.each.append(_mount(f"{OWN}/{number}", target, MS_BIND, node.target))
        elif node.special and node.special.type == "sysfs":
            self._stage_sysfs(staged)
            self.each.append(move)
        elif node.special and node.special.type != "cgroup":  # that one waits for a process in the cgroup
            self._add_special(node, node.special, target)

    def _top(self, node: Node) -> Item:
        return self._tree.peek(node.target) or self._tree.directory

    def _create(self, directory: str, top: Item | None, items: dict[str, Item]) -> list[Step]:
        steps = []
        for below, item in ({"": top} | items if top else items).items():
            path, mode = directory + below, stat.S_IMODE(item.mode)
            if stat.S_ISDIR(item.mode):
                steps.append(_mkdir(path, mode))
            elif stat.S_ISLNK(item.mode):
                steps.append(call("symlinkat", item.content, AT_FDCWD, path, to="create a symlink", on=path))
            else:
                steps += write_steps(AT_FDCWD, path, item.content, "create a file", os.O_CREAT, mode & 0o777)
            if item.modified_ns is not None:
                steps.append(call("utimensat", AT_FDCWD, path, Record(divmod(item.modified_ns, 10**9) * 2)))
            if not self._identity.rootless and (item.uid or item.gid):
                flags, unmapped = linux.AT_SYMLINK_NOFOLLOW, [errno.EINVAL]
                steps.append(call("fchownat", AT_FDCWD, path, item.uid, item.gid, flags, tolerate=unmapped))
        return steps

    def _overlay(self, target: str, options: str, flags: int, name: str) -> Step:
        mode = "userxattr" if self._identity.confined else "redirect_dir=on" if "upperdir" in options else ""
        options = f"lowerdir={options},index=off,metacopy=off,{mode}".rstrip(",")
        return _mount("overlay", target, flags | _SAFE, name, "overlay", options)

    def _share(self, staged: str, lowers: str, guarded: bool, name: str) -> None:
        mount = [self._overlay(staged, lowers, MS_RDONLY, name)]
        if guarded:
            # An overlay reads its layers with the rights of whoever mounted it, whoever is asking.
            become = [call("setgroups", 0, 0), call("setfsgid", NOBODY), call("setfsuid", NOBODY)]
            restore = [call("setfsuid", 0), call("setfsgid", 0), call("prctl", linux.PR_SET_DUMPABLE, 1)]
            mount = become + mount + restore
        self.shared += [_mkdir(staged), *mount]

    def _add_overlay(self, number: int, node: Node, target: str) -> None:
        lowers: list[tuple[str | None, str]] = [(None, f"/points/{number}")]
        lowers += [(layer, f"/layer/{number}-{index}") for index, layer in enumerate(node.layers)]
        if node.made:
            lowers.append((None, f"/made/{number}"))
            self.shared += self._create(f"/made/{number}", self._tree.directory, node.made)
        if node.source:
            lowers.append((node.source, f"/staged/{number}"))
        for source, staged in lowers:
            if source:
                self.shared += [_mkdir(staged), *self._bind_lower(source, staged, node)]
        options, name = ":".join(staged for _, staged in lowers), node.source or node.target
        if node.kind is Kind.FRESH:
            self.each.append(self._overlay(target, options, MS_RDONLY, name))
            return
        upper, work = f"{OWN}/{number}", f"{OWN}/work-{number}"
        self.each += [*self._create(upper, self._top(node), {}), _mkdir(work)]
        self.each.append(self._overlay(target, f"{options},upperdir={upper},workdir={work}", 0, name))
        if node.adopted_by:  # only the helper's view of the source has the owners that the jail sees
            lowers[-1] = (None, lowers[-1][1])
        self.overlays.append(OverlayPlan(node.target, str(number), tuple(lowers)))

    def _bind_lower(self, source: str, staged: str, node: Node) -> list[Step]:
        if not (node.adopted_by and source == node.source):
            return [_mount(f"/old{source}", staged, MS_BIND, source)]
        attributes = Record((linux.MOUNT_ATTR_IDMAP, 0, 0, self._id_map(node)))
        return [
            call(
                "open_tree",
                AT_FDCWD,
                f"/old{source}",
                linux.OPEN_TREE_CLONE,
                store=_TREE,
                to="mount",
                on=source,
            ),
            # Where the file system cannot change owners, the jail has the rights of any other user.
            call("mount_setattr", _TREE, "", linux.AT_EMPTY_PATH, attributes, 32, tolerate=ANYTHING),
            call(
                "move_mount",
                _TREE,
                "",
                AT_FDCWD,
                staged,
                linux.MOVE_MOUNT_F_EMPTY_PATH,
                to="mount",
                on=source,
            ),
            call("close", _TREE),
        ]

    def _stage_host_path(self, staged: str, node: Node) -> None:
        source = str(node.source)
        mode = os.stat(source).st_mode
        # A device stays usable on a read-only mount, but its owner can no longer chmod it.
        is_device = stat.S_ISCHR(mode) or stat.S_ISBLK(mode)
        flags = MS_NOSUID | MS_RDONLY if is_device else _SAFE | (MS_RDONLY if node.kind is Kind.FILE else 0)
        point = self._tree.directory._replace(
            mode=(stat.S_IFDIR if stat.S_ISDIR(mode) else stat.S_IFREG) | 0o755
        )
        self.shared += self._create(staged, point, {})
        self.shared.append(_mount(f"/old{source}", staged, MS_BIND | linux.MS_REC, source))
        self.shared.append(_restrict(staged, flags | _kept_flags(source), source))

    def _stage_sysfs(self, staged: str) -> None:
        flags = MS_RDONLY | MS_NOEXEC | _SAFE
        is_masked = self._identity.confined and host.masked_below("/sys")
        if not is_masked and (self._own_network or not self._identity.confined):
            self.shared += [_mkdir(staged), _mount("sysfs", staged, flags, "/sys", "sysfs")]
        else:  # a new sysfs is only for the owner of the network, and must uncover nothing
            self.shared += [_mkdir(staged), _mount("/old/sys", staged, MS_BIND | linux.MS_REC, "/sys")]
            self.shared += [_restrict(staged, flags, "/sys"), _mount("/empty", "/empty", MS_BIND, "/sys")]
            self.shared.append(_restrict("/empty", MS_RDONLY | _SAFE, "/sys"))
            inner = sorted(
                (it.point for it in host.mount_table() if it.point.startswith("/sys/")), reverse=True
            )
            self.shared += [
                call(
                    "mount",
                    "/empty",
                    staged + point.removeprefix("/sys"),
                    0,
                    MS_BIND,
                    tolerate=[errno.ENOENT, errno.EACCES, errno.ENOTDIR],
                )
                for point in inner
            ]

    def _add_special(self, node: Node, special: Filesystem, target: str) -> None:
        flags = sum({_FLAGS.get(option, 0) for option in special.options})
        unmapped = ("uid=", "gid=") if self._identity.rootless else ()
        data = ",".join(it for it in special.options if it not in _FLAGS and not it.startswith(unmapped))
        late = flags & MS_RDONLY if node.points else 0
        name = f"{node.target} with {data}" if data else node.target
        self.each.append(_mount(special.type, target, flags & ~late, name, special.type, data))
        self.each += self._create(target, None, node.points)
        if late:
            self.sealing.append(_restrict(target, flags, node.target))

    def _seal(self) -> None:
        tree = self._tree
        copy_of_proc = False
        for path in map(tree.resolve, tree.read_only):
            node, target = tree.enclosing(path), ROOT + path
            if not tree.peek(path):
                continue
            if node.source == "/proc" and path == node.target:
                self.sealing.append(_restrict(target, MS_RDONLY | MS_NOEXEC | _SAFE, path))
            elif node.source == "/proc":
                # A bind mount starts with the flags of its source, which saves a second call for each path.
                if not copy_of_proc:
                    copy_of_proc = True
                    self.sealing.append(_mount(ROOT + node.target, "/readonly", MS_BIND, node.target))
                    self.sealing.append(_restrict("/readonly", MS_RDONLY | MS_NOEXEC | _SAFE, node.target))
                self.sealing.append(
                    _mount("/readonly" + path.removeprefix(node.target), target, MS_BIND, path)
                )
            else:
                self.sealing.append(_mount(target, target, MS_BIND | linux.MS_REC, path))
                self.sealing.append(_restrict(target, MS_RDONLY | _SAFE, path))
        for path in map(tree.resolve, tree.masked):
            if item := tree.peek(path):
                cover = "/empty" if stat.S_ISDIR(item.mode) else ROOT + tree.resolve("/dev/null")
                self.sealing.append(
                    call("mount", cover, ROOT + path, 0, MS_BIND, tolerate=[errno.ENOENT], to="mask", on=path)
                )


def pivot_steps(*, read_only: bool, can_pivot: bool) -> list[Step]:
    pivot = [
        # This stacks the old root on the new one, so it needs no directory to be put in.
        call("pivot_root", ".", ".", to="change the root mount"),
        call("umount2", ".", linux.MNT_DETACH, to="detach the old root mount"),
    ]
    return [
        call("chdir", ROOT),
        *([_restrict(".", MS_RDONLY | _SAFE, "/")] if read_only else []),
        *(pivot if can_pivot else _replace_root_steps()),
        call("chdir", "/"),
    ]
