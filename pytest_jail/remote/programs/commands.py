"""Which of a test's commands would run the submission, and how they read in its jail.

A submission must have no say in this. One that could draw ``diff out.txt expected.txt`` into its jail, by
handing in a file of that name, could also answer it.
"""

import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Sequence

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.files.copies import is_below
from pytest_jail.remote.peer import Peer

__builtins__ = UNPATCHED
__tracebackhide__ = True
_WORD = re.compile(r"[^\s'\";&|<>()=:`]+")
_NEXT_COMMAND = re.compile(r"[;&|()`\n]")
#: What may stand before a command's program.
_PREFIX = re.compile(r"timeout|valgrind|env|stdbuf|nice|time|exec|gdb|-.*|[\d.]+[sm]?|\w+=.*")
_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|perl|ruby|java|lua|php|Rscript")
_COMPILER = re.compile(r"[gc]?cc|[gc]\+\+|clang(\+\+)?|javac|rustc|go|ghc|as|ld")
_COMPARES = ("diff", "cmp")


def words_of(argv: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(word for it in argv for word in (it, *_WORD.findall(it)))]


def _simple_commands(argv: Sequence[str]) -> Iterator[list[str]]:
    """Each program with its arguments, without such prefixes as ``timeout 5``."""
    words = [*argv]
    while words and _PREFIX.fullmatch(os.path.basename(words[0])):
        del words[0]
    if len(words) > 2 and words[0].endswith("sh") and re.fullmatch(r"-\w*c", words[1]):
        for part in _NEXT_COMMAND.split(words[2]):
            yield from _simple_commands([it.strip("'\"") for it in part.split()])
    elif words:
        yield words


class Commands:
    def __init__(self, session: Peer, names: Collection[str]) -> None:
        """``names`` are the files that make up a solution: its sources, and what a build makes of them."""
        self._session, self._names = session, frozenset(names)
        #: Those that a command has named.
        self.named: set[str] = set()
        self._leaves = {os.path.basename(it) for it in names}
        self._stems = {it.rpartition(".")[0].replace("/", ".") for it in names}

    def _is_home(self, folder: str) -> bool:
        """Whether a test would expect the submission's files there."""
        source, real = self._session.source, os.path.realpath(folder)
        homes = {*(self._session.guard.homes or ()), source.folder[:-1]}
        return real in homes or any(it == f"{real}/{name}" for name, it in source.originals.items())

    def name_of(self, word: str, cwd: str) -> str | None:
        """Which of the submission's files a word is, if any."""
        if os.path.basename(word) not in self._leaves or "\0" in word:
            return None
        path = os.path.normpath(os.path.join(cwd, word))
        found = (it for it in self._names if path.endswith(f"/{it}") and self._is_home(path[: -len(it)]))
        if name := max(found, key=len, default=None):
            self.named.add(name)
        return name

    def runs_submission(self, argv: Sequence[str], cwd: str) -> bool:
        roots = self._session.shared_files.roots
        for word in words_of(argv):
            is_copy = os.path.basename(word) in self._leaves and is_below(os.path.join(cwd, word), roots)
            if is_copy or self.name_of(word, cwd) or ("*." in word and fnmatch.filter(self._names, word)):
                return True
        return bool(self._session.guard.imports_it.search(" ".join(argv))) or any(
            self._runs_its_output(it, cwd) for it in _simple_commands(argv)
        )

    def _runs_its_output(self, words: list[str], cwd: str) -> bool:
        def is_its(word: str) -> bool:
            return os.path.normpath(os.path.join(cwd, word)) in self._session.shared_files.written

        program, operands = os.path.basename(words[0]), [it for it in words[1:] if it[:1] != "-"]
        if program == "make":  # which would take a makefile that the module has left
            return True
        if program == "java":
            return any(it in self._stems or is_its(it) or is_its(f"{it}.class") for it in operands)
        if _INTERPRETER.fullmatch(program):
            return any(map(is_its, operands[:1]))
        return (
            any(map(is_its, operands))
            if _COMPILER.fullmatch(program)
            else "/" in words[0] and is_its(words[0])
        )

    def check(self, argv: Sequence[str]) -> None:
        for words in _simple_commands(argv):
            if os.path.basename(words[0]) in _COMPARES:
                self._session.refuse(
                    f"the command would run {words[0]} in the submission's jail, beside the expected result. "
                    "Fix: capture the program's output, and compare it in the test"
                )

    def folder_inside(self, cwd: str) -> str:
        return str(self._session.shared_files.work.path) if self._is_home(cwd) else cwd

    def inside(self, text: str, cwd: str) -> str:
        """With each path to the submission's files, or to their folder, as it is in the jail."""

        def translate(word: str) -> str:
            work = self._session.shared_files.work.path
            if (name := self.name_of(word, cwd)) and os.path.normpath(word) != name:
                return f"{work}/{name}"
            return str(work) if word[:1] == "/" and "\0" not in word and self._is_home(word) else word

        whole = translate(text)
        return whole if whole != text else _WORD.sub(lambda it: translate(it[0]), text)
