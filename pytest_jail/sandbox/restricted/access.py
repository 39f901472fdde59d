"""Which of the host's paths a jail without namespaces may read or write. mounts/view.py is its model."""

import os
import stat
import sys
from collections.abc import Iterator
from enum import Enum, auto

from pytest_jail.sandbox.host import package_home, within
from pytest_jail.sandbox.mounts import installation
from pytest_jail.sandbox.mounts.git_credentials import redacted_files
from pytest_jail.sandbox.mounts.view import (
    SYSTEM_DIRECTORIES,
    barrier,
    home_directory,
    links_on_the_way,
    names_in,
)
from pytest_jail.sandbox.spec import Spec

_KERNEL_PATHS = ("/proc", "/sys/devices/system", "/sys/fs/cgroup", "/sys/kernel/mm", "/sys/class/net")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx")
#: For a jail that is root: where to look for what only root may read, and how deep.
_SEARCHED = {"/etc": 20, "/usr/local/etc": 20, "/opt": 3, "/usr": 2, "/usr/local": 2}


class Right(Enum):
    NONE = auto()
    #: The names in it and below it. It holds something that is hidden.
    LIST = auto()
    READ = auto()
    WRITE = auto()


class Access:
    """The longest path decides."""

    def __init__(self, spec: Spec, scratch: str) -> None:
        settings, home = spec.settings, home_directory()
        python = installation.paths(home, foreign=False) if spec.python else set()
        asked = {*spec.readable, *spec.writable, *(it.source for it in settings.mounts or ())}
        #: What it must be able to read, and what it must not.
        self.needed = sorted(_existing(python | asked))
        self._links: list[str] = []
        if spec.python:
            installation.link_paths(lambda it: self._links.extend(links_on_the_way(it)[0]))
        withheld = (it for it in settings.withhold or () if it.startswith("/"))
        self.hidden = sorted(_existing({*spec.hidden, *withheld}).difference(self.needed))
        self.writable = tuple(sorted(_existing({it.source for it in settings.mounts or () if it.writable})))
        system = _existing({*SYSTEM_DIRECTORIES, *_KERNEL_PATHS, "/etc/resolv.conf"})
        credentials = (os.path.join(it, name) for it in _existing(asked) for name, _ in redacted_files(it))
        # Python lists a folder in order to import from it, even if only some of its modules are shown.
        searched = _existing({it or "." for it in sys.path}) & {
            *map(os.path.dirname, _existing({*spec.readable}))
        }
        searched = {it for it in searched if not any(within(it, other) for other in (*system, *self.needed))}
        self._rights = {
            **dict.fromkeys(system, Right.READ),
            **dict.fromkeys((*self.hidden, *_existing({home, scratch})), Right.NONE),
            **dict.fromkeys(searched, Right.LIST),
            # A fork knows that these modules exist, and would fail where it could not read them.
            **dict.fromkeys(_existing({f"{package_home()}/pytest_jail"}), Right.READ),
            **dict.fromkeys(self.needed, Right.READ),
            **dict.fromkeys(_existing({f"/dev/{it}" for it in _DEVICES}).union(self.writable), Right.WRITE),
            **dict.fromkeys(credentials, Right.NONE),
        }
        for path in self._rights:  # showing a folder takes nothing from a mount around it
            if self._rights[path] is Right.READ and any(within(path, it) for it in self.writable):
                self._rights[path] = Right.WRITE
        #: The folders whose entries are granted one by one.
        self.split: list[str] = []

    def hide_roots_files(self) -> None:
        """A jail that is root owns them, and needs no capability to read them."""
        for top, depth in _SEARCHED.items():
            for path in _private_files(top, depth):
                if not any(within(path, it) for it in self.needed):
                    self._rights[path] = Right.NONE

    def right(self, path: str) -> Right:
        while path not in self._rights and path != "/":
            path = os.path.dirname(path)
        return self._rights.get(path, Right.NONE)

    def grants(self) -> dict[str, Right]:
        """Landlock can only add rights, so what lies beside a hidden path is granted piece by piece."""
        hidden = [it for it, right in self._rights.items() if right is Right.NONE]
        around = {path[:end] for path in hidden for end, letter in enumerate(path) if letter == "/"}
        pending = [it for it, right in self._rights.items() if right is not Right.NONE]
        found: dict[str, Right] = {}
        while pending:
            if (path := pending.pop()) in found or (right := self.right(path)) is Right.NONE:
                continue
            found[path] = Right.LIST if path in around else right
            if path in around and right is not Right.LIST:
                self.split.append(path)
                pending += (it for name in names_in(path) if not os.path.islink(it := f"{path}/{name}"))
        return found

    def outline(self, scratch: str) -> dict[str, Right] | None:
        """A few grants that cover all of ``grants`` but not the scratch directory, if there are such."""
        found: dict[str, Right] = {it: right for it, right in self._rights.items() if right is not Right.NONE}
        if any(within(scratch, it) and right is not Right.LIST for it, right in found.items()):
            return None
        return found

    def closed_to_others(self) -> str | None:
        """The first thing that keeps a spare uid from what the jail needs."""
        return next(filter(None, map(barrier, (*self._links, *self.needed))), None)

    def open_to_others(self) -> list[str]:
        """What is to be hidden, and is not by its modes."""
        found, pending = [], [it for it in self.hidden if not os.stat(it).st_mode & stat.S_ISVTX]
        while pending:
            path = pending.pop()
            closed_way = barrier(path) not in (None, path)
            if path in self.needed or os.path.islink(path) or closed_way:
                continue
            if any(within(it, path) for it in self.needed):
                pending += (f"{path}/{name}" for name in names_in(path))
            elif os.stat(path).st_mode & (
                stat.S_IRWXO if os.path.isdir(path) else stat.S_IROTH | stat.S_IWOTH
            ):
                found.append(path)
        return sorted({it for it in found if not any(it != other and within(it, other) for other in found)})


def _existing(paths: set[str]) -> set[str]:
    return {real for it in paths if os.path.exists(it) and (real := os.path.realpath(it)) != "/"}


def _private_files(folder: str, depth: int) -> Iterator[str]:
    for path in (f"{folder}/{name}" for name in names_in(folder)) if os.path.isdir(folder) else ():
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            continue
        if not mode & stat.S_IROTH or (stat.S_ISDIR(mode) and not mode & stat.S_IXOTH):
            yield path
        elif stat.S_ISDIR(mode) and depth > 1 and not path.endswith(("bin", "/lib", "/share", "/include")):
            yield from _private_files(path, depth - 1)
