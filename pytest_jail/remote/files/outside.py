"""Outside: which of the tests' files go in, and which of the module's changes are taken back."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.files.copies import TOO_MUCH, Changes, Copies, State, is_below, size_of, stamp_of
from pytest_jail.remote.files.working_directory import WorkingDirectory, current_directory
from pytest_jail.remote.lent.open_files import is_file
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.objects import Mirror
from pytest_jail.remote.submission_files import MAX_BYTES, MAX_FILES, is_test_file
from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.runtime import scratch_directory
from pytest_jail.text import printable

__builtins__ = UNPATCHED
__tracebackhide__ = True
MAX_DEPTH = 32
#: Python, pytest or git could run these by accident, or what they name.
_RUNNABLE = re.compile(
    r"\.(py[cow]?|pth|so)\Z|/\.git(/|\Z)|/(\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg)\Z"
).search
#: How far into a call's arguments paths are looked for, and how many that do not cross are kept in mind.
_MOST_LEVELS, _MOST_ITEMS, _MOST_FOREIGN = 4, 1000, 100
_CONTAINERS = frozenset({list, tuple, dict, set})
_NO_PATHS = frozenset({int, float, bool, bytes, type(None)})
_LOOKS_LIKE_A_PATH = re.compile(r"(?=.*[./])[^\x00-\x1f]{2,1000}", re.DOTALL).fullmatch
_LACKS = (
    "the test names {}, which the module's jail does not have. Fix: use tmp_path or a new file in the "
    "working directory, or show the folder with mounts. If the jail is meant to lack it, set withhold"
)
_READ_ONLY = (
    "the module changed {}, which lies beside the tests, so the test would read the old one. "
    "Fix: have it write to tmp_path or the working directory"
)
_UNNAMED = (
    "the module wrote {}, a file of the test's that it was not given, so the test would read the old one. "
    "Fix: pass its name to the module, or remove it first"
)


def shared_root() -> str:
    """Its name is long, so that a jail without namespaces can have a folder whose path is as long."""
    os.makedirs(path := f"{os.path.realpath(scratch_directory())}/shared_with_the_jails", exist_ok=True)
    return path


def _texts(value: Any) -> Iterator[str]:
    """The paths in a value, and the strings that look like one."""
    pending, budget = [(value, _MOST_LEVELS)], 2 * _MOST_ITEMS
    while pending and budget > 0:
        it, levels = pending.pop()
        kind = type(it)
        if kind is str:
            if ("." in it or "/" in it) and _LOOKS_LIKE_A_PATH(it):
                yield it
        elif kind in _CONTAINERS:
            if levels and len(it) <= _MOST_ITEMS:
                items = [*it, *it.values()] if kind is dict else it
                budget -= len(items)
                if not _NO_PATHS.issuperset(map(type, items)):
                    pending += [(item, levels - 1) for item in items]
        elif kind in _NO_PATHS or isinstance(kind, Mirror):
            continue
        elif is_file(it):
            pending.append((getattr(it, "name", None), 0))
        elif hasattr(kind, "__fspath__"):
            try:
                yield os.fsdecode(it)
            except TypeError:  # a mock
                continue


class SharedFiles:
    """``source`` is the folder that the tests would have run in. Under ``grade`` that is a copy of ours."""

    def __init__(self, source: str, *, is_graded: bool) -> None:
        self._undo = ExitStack()
        self.root = tempfile.mkdtemp(prefix="run_", dir=shared_root())
        self._undo.callback(remove_directory, self.root)
        # The machine's own temporary directory holds much that is not the tests'.
        self._undo.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = self.root
        left_out: Callable[[str], bool] = _is_no_data if is_graded else lambda name: False
        self.work = WorkingDirectory(f"{self.root}/work", source, left_out, is_kept=not is_graded)
        #: Only what lies below these is copied both ways.
        self.roots = {self.root}
        #: So is what a test has made elsewhere and then named.
        self._made: set[str] = set()
        self._data = source if is_graded else None
        #: What the module has written, in any jail, with the content that it gave.
        self.written: dict[str, State] = {}
        #: Those that no test has changed since.
        self._its_files: set[str] = set()
        self._stamp: object = None
        self._has_news = False
        self._start = {self.root: True, self.work.path: True}
        for folder in self._start:  # as the jail's are, so that no mode has to be sent
            os.chmod(folder, 0o755)
        self.restore((self._start, frozenset([self.work.path]), frozenset(), frozenset(), None))

    def close(self) -> None:
        with self._undo:
            self.work.close(self._its_files)
            for path in (it for it in self._its_files if self._data and it.startswith(self._data + "/")):
                with suppress(OSError):  # the next submission's tests would find it
                    os.unlink(path)

    def follow(self, session: Peer) -> None:
        def note(path: str) -> None:
            self._its_files.discard(path)
            if session.observer is not None:  # every later jail gets it
                session.observer.told()

        self.work.on_change = note

    def save(self) -> object:
        return dict(self._copies.agreed), self._tops, self._foreign, self._named, self._cwd

    def restore(self, saved: Any) -> None:
        agreed, tops, foreign, named, cwd = saved
        #: What the test has named: what crosses, what does not, and both. Then its working directory.
        self._tops: frozenset[str] = tops
        self._foreign: frozenset[str] = foreign
        self._named: frozenset[str] = named
        self._cwd: str | None = cwd
        self._copies, self._stamp = Copies(), None
        self._copies.agreed.update(agreed)
        #: The paths that the module was the first to mention. Handing one back does not name it.
        self._its_own: set[str] = set()

    # Going in

    def before(self, session: Peer, values: tuple[object, ...]) -> None:
        if type(os) is not ModuleType:
            session.rulings.add("the module cannot see the test's fake file system")
            return
        told, here = (self._tops, self._foreign, self._cwd), current_directory()
        if here != self.work.path and here in self._made_by_tests() and not is_below(here, self.roots):
            self._made.add(here)
        self._cwd = here if here != self.work.path and self._is_shared(here) else None
        if self._cwd:
            self._tops |= {self._cwd}
        for path in self._paths(values, here):
            if path not in self._named:
                self._name(session, path)
        stamp = stamp_of(self.work.path)
        is_idle = len(self._tops) == 1 and len(self._copies.agreed) == len(self._start)
        changes: Changes = ()
        if self.work.is_used or not is_idle or stamp != self._stamp:
            try:
                changes = self._copies.changes(
                    self._tops, {it for top in self._tops for it in self._above(top)}
                )
            except CannotCross as error:
                session.refuse(str(error))
            self._stamp = stamp
        if changes or told != (self._tops, self._foreign, self._cwd):
            session.exchange(
                "take_files",
                (*sorted(self.roots | self._made),),
                (*sorted(self._foreign),),
                self._cwd,
                changes,
            )

    def _paths(self, value: object, here: str) -> Iterator[str]:
        """Those in a longer text too, such as a command line, if they lie in the temporary directory."""
        for text in _texts(value):
            roots = (re.escape(it) for it in self.roots if text.rfind(it) > 0)
            parts = [part for it in roots for part in re.findall(rf"{it}/[\w./-]+", text)]
            yield from filter(None, (self._absolute(it, here) for it in (text, *parts)))

    def _absolute(self, text: str, here: str) -> str | None:
        """None for a name in a folder that crosses anyway."""
        if text[:1] == "/":
            return None if "\0" in text else os.path.normpath(text)
        first = text.removeprefix("./").partition("/")[0]
        if first == ".." or (here == self.work.path and self.work.source_of(f"{here}/{first}")):
            return os.path.normpath(f"{here}/{text}")
        return None

    def _above(self, path: str) -> Iterator[str]:
        while is_below(path, self.roots) or is_below(path, self._made):
            yield (path := os.path.dirname(path))

    def _name(self, session: Peer, path: str) -> None:
        if path in self._its_own or len(self._named) > 10 * _MOST_ITEMS:
            return
        self._named |= {path}
        source = self.work.source_of(path)
        if session.source.name_of(os.path.realpath(path)):  # it has that, and no copy may lie out here
            return
        made = [it for it in self._made_by_tests() if f"{path}/".startswith(f"{it}/")]
        if made and os.path.realpath(path) == path and not is_below(path, self.roots):
            self._made.add(min(made))
            self._tops |= {path}  # and it is foreign too, since the jail may be unable to make that path
        elif self._data and (source or path).startswith(self._data + "/"):
            if self._gives_data(session, source or path):
                if source:
                    self.work.own(path, with_content=True, whole=True)
                self._tops |= {path} if source else {*_data_files(path)}
                return
        elif not source and is_below(path, self.roots) and os.path.realpath(path) == path:
            self._tops |= {path}
            return
        if len(self._foreign) < _MOST_FOREIGN and path != "/":
            self._foreign |= {path}

    def _made_by_tests(self) -> list[str]:
        """Under ``grade``, another submission may be using any path but those in the copy of the tests."""
        return [it for it in self.work.made_elsewhere if it.startswith(f"{self._data or ''}/")]

    def _gives_data(self, session: Peer, path: str) -> bool:
        """The course's file goes to a submission if the tests named it to the reference too."""
        return not _is_no_data(os.path.basename(path)) and _as_the_reference(session, f"is given {path}")

    # Coming out

    def hear(self, session: Peer, subject: str, *details: Any) -> None:
        if subject == "files":
            self._has_news = True
            return
        path, changes, replaces = os.path.normpath(details[0]), *details[1:]
        if changes and not self._is_shared(path):
            session.rulings.add(f"what the module writes to {printable(path[:200])} stays in its jail")
        withheld = session.connected().jail.settings.withhold or ()
        if not is_below(f"{path}/", self._foreign) or is_below(f"{path}/", withheld):
            return
        comes_out = path.startswith(self.work.path + "/")
        if os.path.exists(path):
            matters = not (comes_out and replaces)
        else:
            matters = changes and not comes_out and os.path.isdir(os.path.dirname(path))
        if matters:
            session.refusals.add(_LACKS.format(printable(path.removeprefix(self.work.path + "/"))))

    def after(self, session: Peer, result: object) -> None:
        if type(os) is not ModuleType:  # pyfakefs has replaced it
            return
        if type(result) not in _NO_PATHS:
            self._its_own.update(self._paths(result, self._cwd or self.work.path))
        if not self._has_news:
            return
        self._has_news, changes, agreed = False, session.exchange("give_files"), self._copies.agreed
        size = sum(map(size_of, agreed.values()))
        try:
            for path, state in _checked(changes):
                if not isinstance(state, bytes | bool):
                    self._take_mode(session, path, state or 0)
                    continue
                size += size_of(state) - size_of(agreed.get(path))
                if size > MAX_BYTES or len(agreed) > MAX_FILES:
                    raise ValueError(TOO_MUCH)
                self._take(session, path, state)
        except (ValueError, OSError) as error:
            session.fail(Misbehaved(f"the untrusted module's files were refused: {error}"))

    def _take_mode(self, session: Peer, path: str, mode: int) -> None:
        """Nothing of the module's may be run out here, and no folder closed."""
        content = self._copies.agreed.get(path)
        if isinstance(content, bytes) and self._is_shared(path) and self._copies.state(path) == content:
            self._copies.set_mode(path, mode & 0o664)
            if mode & 0o100 and not content.startswith(b"\x7fELF"):
                session.rulings.add("a file that the module makes executable is not so outside its jail")

    def _is_shared(self, path: str) -> bool:
        return path in self._made or is_below(path, self.roots) or is_below(path, self._made)

    def _take(self, session: Peer, path: str, state: State) -> None:
        copies, name = self._copies, printable(path.removeprefix(self.work.path + "/"))
        if not self._is_shared(path):
            if path in copies.agreed:
                session.refusals.add(_READ_ONLY.format(printable(os.path.basename(path))))
            return
        if path == self.work.path or "__pycache__" in path:
            return
        if _RUNNABLE(path):
            session.rulings.add(f"the module's {name} stays in its jail, because a tool could run it")
            return
        if path.count("/") > MAX_DEPTH:
            raise ValueError(f"they lie more than {MAX_DEPTH} folders deep")
        # A file whose present content the module was not given may be what the test expects.
        source = self.work.source_of(path)
        is_current = (
            not os.path.lexists(path) if source else copies.state(path) == copies.agreed.get(path, False)
        )
        if not is_current:
            if not isinstance(state, bytes) or not os.path.isfile(path):
                return
            act = f"writes {name if source else os.path.basename(path)}"
            named = {it for it in self._named if it.startswith(self.work.path + "/")}
            if not (path in named or is_below(path, named) or _as_the_reference(session, act)):
                session.refusals.add(_UNNAMED.format(name))
                return
        if source and session.refusals:  # as after appending to a file that it lacked
            return
        if source:
            self.work.own(path, with_content=False)
        parent = os.path.dirname(path)
        is_in_use = state is False and os.path.isdir(path) and os.listdir(path)
        is_known = parent in copies.agreed or path in self._made or path.startswith(self.work.path + "/")
        if is_known and os.path.isdir(parent) and os.path.realpath(parent) == parent and not is_in_use:
            copies.apply(path, state)
            self.written[path] = state
            self._its_files.add(path)


def _as_the_reference(session: Peer, act: str) -> bool:
    return session.conduct is not None and session.conduct.permits_anywhere(act)


def _is_no_data(name: str) -> bool:
    return is_test_file(name) or name == "__pycache__"


def _data_files(top: str) -> Iterable[str]:
    found = [
        f"{folder}/{it}" for folder, _, files in os.walk(top) if "__pycache__" not in folder for it in files
    ]
    return [it for it in found or [top] if not _is_no_data(os.path.basename(it))]


def _checked(changes: Any) -> Changes:
    if type(changes) is not tuple or len(changes) > 6 * MAX_FILES:
        raise ValueError("they are no list of files")
    for change in changes:
        path, state = change if type(change) is tuple else ()
        if type(path) is not str or type(state) not in (bytes, bool, int) or os.path.abspath(path) != path:
            raise ValueError("one is no file")
    return changes
