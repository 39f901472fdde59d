"""Refusing a test that would run the module's code out here: by exec(), by its path, or as a program."""

import ast
import os
import re
from types import FrameType
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.arranging import is_source
from pytest_jail.remote.callers import UNPATCHED, first_frame_outside, module_of, runs_callers_code
from pytest_jail.remote.codec.plain import CODES
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.objects import Mirror

__builtins__ = UNPATCHED
__tracebackhide__ = True
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
#: The standard library's ways to run a text.
_RUN_TEXT = frozenset({"doctest", "timeit", "runpy", "code", "cProfile", "profile", "trace", "bdb"})
_PROMPT = re.compile(r"^(>>>|\.\.\.)(\s+|$)")
_WORD = re.compile(r"[^\s'\";&|<>()=]+")
_DATA = (ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.UnaryOp, ast.Call, ast.keyword)
_PLUMBING = (ast.Expression, ast.Load, ast.USub, ast.UAdd)
_LONGEST_PROGRAM = 1 << 20
_HARMLESS_IN_A_PICKLE = frozenset(
    f"{it.__module__}.{it.__name__}"
    for it in CODES
    if it.__module__ in ("builtins", "collections", "datetime")
)
_FIX = "Fix: import the module and call it, or use `pytest-jail grade --same-process`"


def _lines(text: str | bytes) -> set[str]:
    decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
    return {_PROMPT.sub("", line.strip()) for line in decoded.splitlines()} - {""}


class Guard:
    def __init__(self, session: Peer) -> None:
        self._session = session
        self._own_files = {f"{name}.py" for name in session.names}
        self.imports_it = re.compile(rf"(\bimport|\bfrom|(^|\s)-m)\s+({'|'.join(session.names) or '(?!)'})\b")
        #: The folders in which a test would look for the module's file. None outside a run of tests.
        self.homes: tuple[str, ...] | None = None
        #: The lines of the module's that the caller has been shown.
        self._shown: set[str] = set()
        #: The names under which such lines were last compiled. None stands for a syntax tree.
        self._suspects: set[str | None] = set()
        #: Texts that are safe to run whatever the module says, since the reference's tests ran them.
        self.trusted: set[str] = set() if session.conduct is None else session.conduct.trusted
        self._has_read_its_file = False
        events = ("open", "compile", "exec", "function.__new__", "pickle.find_class", *_STARTS_A_PROGRAM)
        session.undo.enter_context(listening.listening(events, self._hear))

    def forget_files(self) -> None:
        """Another test begins."""
        self._has_read_its_file = False

    def show(self, text: object) -> None:
        if isinstance(text, str | bytes):
            self._shown |= _lines(text)

    def _hear(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "open":
            self._on_open(arguments[0], frame)
        elif event == "compile":
            self._on_compile(arguments[0], arguments[1], frame)
        elif event in ("exec", "function.__new__"):
            self._on_exec(arguments[0].co_filename, frame)
        elif event == "pickle.find_class":
            if self._has_read_its_file and ".".join(arguments) not in _HARMLESS_IN_A_PICKLE:
                self._session.refuse(
                    "the test unpickles a file that the untrusted module wrote, which could run its code "
                    "outside its jail. Fix: have the module load it, or use a format such as JSON or CSV"
                )
        elif event.startswith(_STARTS_A_PROGRAM):
            self._on_program(arguments[:-1] if event != "os.system" else arguments, frame)

    def _on_open(self, given: object, frame: FrameType) -> None:
        path = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else ""
        source, files = self._session.source, self._session.shared_files
        if files and files.written and path and not module_of(frame).startswith("pytest_jail"):  # noqa: SIM102
            if type(content := files.written.get(os.path.abspath(path))) is bytes:
                self._has_read_its_file = True
                self.show(content[:_LONGEST_PROGRAM])
        may_be_its = source.folder or source.originals or self.homes
        if not (may_be_its and is_source(path)) or module_of(frame).startswith("pytest_jail"):
            return
        if (name := source.name_of(os.path.realpath(path))) in source.files:
            self.show(source.files[name or ""])
            self._session.note_use()
        elif self.homes and os.path.basename(path) in self._own_files:
            reader = first_frame_outside(frame, ("pathlib", "codecs", "tokenize", "runpy"))
            if os.path.realpath(os.path.dirname(path)) in self.homes and runs_callers_code(reader):
                name = os.path.basename(path)
                if name in source.files:
                    self._session.refuse(
                        f"{path} is not the untrusted module's file. Fix: open {name[:-3]}.__file__"
                    )

    def _on_compile(self, source: object, filename: object, frame: FrameType) -> None:
        if not isinstance(source, str | bytes):
            if self._suspects and runs_callers_code(frame):
                self._suspects.add(None)
            return
        conduct = self._session.conduct
        is_learning = conduct is not None and conduct.learning
        if not (self._shown or is_learning) or module_of(frame).startswith(("importlib", __name__)):
            return
        text = source.decode(errors="replace") if isinstance(source, bytes) else source
        is_shown = text not in self.trusted and not self._shown.isdisjoint(_lines(text))
        if is_shown and (module_of(frame) == "ast" or not _only_builds_a_value(text, frame)):
            self._suspects.add(str(filename))
            return
        self._suspects.discard(str(filename))
        if is_learning and _runs_text(frame):
            self.trusted.add(text)

    def _on_exec(self, filename: str, frame: FrameType) -> None:
        source = self._session.source
        is_its_file = (source.folder or source.originals) and source.name_of(os.path.realpath(filename))
        if is_its_file or (not self._suspects.isdisjoint((filename, None)) and _runs_text(frame)):
            self._suspects.discard(None)
            self._session.refuse(f"the test would run the untrusted module's code outside its jail. {_FIX}")

    def _on_program(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        parts = [part for it in arguments for part in (it if isinstance(it, list | tuple) else [it])]
        command = " ".join(os.fsdecode(it) for it in parts if isinstance(it, str | bytes | os.PathLike))
        source = self._session.source
        names_it = bool(source.folder) and source.folder[:-1] in command
        if self.homes is not None and not module_of(frame).startswith("pytest_jail"):
            files = {it for it in _WORD.findall(command) if os.path.basename(it) in self._own_files}
            homes = {os.path.realpath(os.path.dirname(it)) for it in files}
            names_it |= not homes.isdisjoint(self.homes) or any("/" not in it for it in files)
            names_it |= self.imports_it.search(command) is not None
            names_it |= any(it in command for it in source.originals.values())
        if names_it:
            self._session.refuse(
                "the test starts a program on the untrusted module's file, which lies in its jail. "
                "Fix: start it with subprocess, or use `pytest-jail grade --same-process`"
            )


def _only_builds_a_value(text: str, frame: FrameType) -> bool:
    """As ``Vector(1, [2])`` does, where the test has taken ``Vector`` from the module."""
    try:
        nodes = [*ast.walk(compile(text.strip(), __name__, "eval", ast.PyCF_ONLY_AST))]
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return False
    scope = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
    named = [scope.get(it.id, id) if isinstance(it, ast.Name) else it for it in nodes]
    return all(
        type(it) in (*_DATA, *_PLUMBING) or isinstance(it, Mirror) or (type(it) is type and it in CODES)
        for it in named
    )


def _runs_text(frame: FrameType) -> bool:
    return runs_callers_code(frame) or module_of(frame) in _RUN_TEXT
