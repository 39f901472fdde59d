"""Sending into the jail what a test starts with subprocess, os.system or runpy, if it is the submission."""

import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.files.working_directory import current_directory
from pytest_jail.remote.in_step import confinement
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.programs.commands import Commands, words_of
from pytest_jail.remote.programs.popen import JailedPopen

__builtins__ = UNPATCHED
__tracebackhide__ = True
_POPEN = inspect.signature(subprocess.Popen.__init__)
_UNSUPPORTED = ("preexec_fn", "pass_fds", "user", "group", "extra_groups")
_current: list[Programs] = []


class Programs:
    def __init__(self, session: Peer, names: Collection[str]) -> None:
        self.session, self.commands = session, Commands(session, names)
        self.argv = [*sys.argv]
        _start()
        _current.append(self)
        session.undo.callback(_current.remove, self)

    def start(self, process: Any, given: dict[str, Any]) -> None:
        """Make a new Popen one in the jail. ``given`` has its arguments by name."""
        commands, (argv, cwd) = self.commands, _command(given)
        commands.check(argv)
        if unsupported := [it for it in _UNSUPPORTED if given.get(it)]:
            self.session.refuse(f"a program in the jail cannot be given {unsupported[0]}. Fix: leave it out")
        # The rest of a copy of os.environ is the runner's, and may be secret.
        env = {os.fsdecode(name): os.fsdecode(it) for name, it in (given.get("env") or {}).items()}
        own = [(name, commands.inside(it, cwd)) for name, it in env.items() if it != os.environ.get(name)]
        folder, argv = commands.folder_inside(cwd), [commands.inside(it, cwd) for it in argv]
        named = [
            os.path.join(folder, it) for it in words_of(argv) if ("." in it or "/" in it) and "\0" not in it
        ]
        process.__class__ = JailedPopen
        options = folder, tuple(own), given.get("umask", -1)
        process.start(self.session, argv, options, given | {"named": [folder, *named]})


def _command(given: dict[str, Any]) -> tuple[list[str], str]:
    args = given["args"]
    argv = [*map(os.fsdecode, [args] if isinstance(args, str | bytes | os.PathLike) else args)]
    executable = [os.fsdecode(given["executable"])] if given.get("executable") else []
    if given.get("shell"):
        argv = [*(executable or ["/bin/sh"]), "-c", *argv]
    cwd = os.path.normpath(os.path.join(current_directory(), os.fsdecode(given.get("cwd") or ".")))
    return [*(executable or argv[:1]), *argv[1:]], cwd


def _listener() -> Programs | None:
    return _current[-1] if _current and not confinement.state.is_confined else None


def _popen(original: Callable[..., None], process: Any, *args: Any, **kwargs: Any) -> None:
    if (programs := _listener()) and type(process) is subprocess.Popen:
        given = _POPEN.bind(process, *args, **kwargs).arguments
        if programs.commands.runs_submission(*_command(given)):
            return programs.start(process, given)
    return original(process, *args, **kwargs)


def _system(original: Callable[..., int], command: Any) -> int:
    programs, given = _listener(), {"args": command, "shell": True}
    if not (programs and programs.commands.runs_submission(*_command(given))):
        return original(command)
    programs.start(process := JailedPopen.__new__(JailedPopen), given)
    status = process.wait()
    return status << 8 if status >= 0 else -status


def _run_script(function: str, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    programs, given = _listener(), inspect.signature(original).bind(*args, **kwargs).arguments
    target = os.fsdecode(given.pop(next(iter(given))))
    if programs and function == "run_path":
        cwd = current_directory()
        is_its = programs.commands.runs_submission([sys.executable, target], cwd)
        target = programs.commands.inside(target, cwd)
    else:
        is_its = programs is not None and target.partition(".")[0] in programs.session.names
    if not (programs and is_its):
        return original(*args, **kwargs)
    argv = None if sys.argv == programs.argv else tuple(map(str, sys.argv))
    return programs.session.request("run_script", function, target, argv, tuple(given.items()))


@cache
def _start() -> None:
    listening.wrap(subprocess.Popen, "__init__", _popen)
    listening.wrap(os, "system", _system)
    for name in ("run_path", "run_module"):
        listening.when_imported(
            "runpy", partial(listening.wrap, name=name, wrapper=partial(_run_script, name))
        )
