"""Inside the jail: the submission's files, and the copies of the tests'."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.files.copies import CHANGING, STARTING, Changes, Copies, is_below, stamp_of, write
from pytest_jail.remote.listening import listening

__builtins__ = UNPATCHED
_LOOKING = ("os.listdir", "os.scandir", "os.chdir")


def _is_program(content: bytes) -> bool:
    """An archive or a learning platform loses a file's mode."""
    return content.startswith((b"#!", b"\x7fELF"))


class FilesInside:
    def __init__(self, notify: Callable[..., object]) -> None:
        self._notify = notify
        self._copies = Copies()
        self._work = self._cwd = ""
        self._roots: set[str] = set()
        #: The paths that the test has named, and that do not cross.
        self._foreign: set[str] = set()
        #: Where it may write with no test looking for the result, and the other paths that it has written.
        self._its_own: set[str] = set()
        self._lost: set[str] = set()
        self._stamps: list[tuple[str, object]] = []
        self._may_change = False
        #: What touches files now is not the module.
        self.is_busy = False
        self._found: Changes = ()
        # Here, so that a zygote pays for the hook.
        self._forever = contextlib.ExitStack()
        self._forever.enter_context(listening((*CHANGING, *STARTING, *_LOOKING), self._hear))

    def lay_out(self, folder: str, work: str | None, files: Iterable[tuple[str, bytes]]) -> None:
        """With a shared working directory the files lie there, and ``folder`` leads to it."""
        os.makedirs(work or folder, exist_ok=True)
        os.chdir(work or folder)
        for name, content in files:
            if "/" in name:
                os.makedirs(os.path.dirname(name), exist_ok=True)
            write(name, content)
            if _is_program(content):
                self._copies.set_mode(os.path.abspath(name), 0o755)
            if work:
                self._copies.agreed[f"{work}/{name}"] = content
                while name := os.path.dirname(name):
                    self._copies.agreed[f"{work}/{name}"] = True
        if work:
            os.symlink(work, folder)
            self._work = self._cwd = work
            self._its_own = {folder, os.environ["HOME"], "/dev"}
            self._roots.add(root := os.path.dirname(work))
            self._copies.agreed |= {work: True, root: True}
            os.environ["TMPDIR"] = root
            if tempfile := sys.modules.get("tempfile"):
                vars(tempfile)["tempdir"] = None
            self._stamps = [(it, stamp_of(it)) for it in (work, root)]

    def _hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if not self._work or self.is_busy:
            return
        changes = bool(arguments[2] & os.O_ACCMODE) if event == "open" else event not in _LOOKING
        self._may_change |= changes
        if (
            (changes or self._foreign)
            and event not in STARTING
            and isinstance(arguments[0], str | os.PathLike)
        ):
            with self._busy(), contextlib.suppress(OSError, TypeError, ValueError):
                path = os.path.abspath(arguments[0])
                is_foreign = path in self._foreign or is_below(path, self._foreign)
                is_lost = (
                    changes
                    and os.path.isabs(arguments[0])
                    and not is_below(path, self._roots | self._its_own)
                )
                if (is_foreign or (is_lost and len(self._lost) < 3)) and not os.path.lexists(path):
                    self._lost.update([path] * is_lost)
                    self._notify("lacks", path, changes, event == "open" and arguments[2] & os.O_TRUNC > 0)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was_busy

    def take(
        self, roots: tuple[str, ...], foreign: tuple[str, ...], cwd: str | None, changes: Changes
    ) -> None:
        self._roots.update(roots)
        self._foreign = {*foreign}
        for path, state in changes:
            self._may_change = True
            with self._busy(), contextlib.suppress(OSError):  # the module has put something in the way
                if type(state) is int:
                    self._copies.set_mode(path, state)
                    continue
                assert state is None or isinstance(state, bytes | bool)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._copies.apply(path, state)
                if isinstance(state, bytes) and _is_program(state):
                    self._copies.set_mode(path, 0o755)
        if (cwd or self._work) != self._cwd:
            self._cwd = cwd or self._work
            os.chdir(self._cwd)

    def tell_of_changes(self, *, after_a_call: bool) -> None:
        if not self._work:
            return
        if after_a_call and not self._may_change:
            self._may_change = any(stamp_of(folder) != it for folder, it in self._stamps)
        try:
            self._look()
        except CannotCross:  # which ``give`` will raise
            self._notify("files")
        if self._found:
            self._notify("files")

    def _look(self) -> None:
        if self._may_change:
            with self._busy():
                self._found += self._copies.changes(self._roots, room=2)

    def give(self) -> Changes:
        self._look()
        found, self._found = self._found, ()
        return found
