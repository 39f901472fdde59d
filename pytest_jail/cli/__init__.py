"""The ``pytest-jail`` command. Each subcommand is a module with ``main(argv)``, imported only when chosen."""

import gc
import os
import sys
from contextlib import suppress

from pytest_jail.errors import JailError, SettingError
from pytest_jail.text import printable

COMMANDS = {
    "run": "run a command or an OCI bundle in a jail",
    "rootfs": "make a root filesystem: alpine, busybox, debian, or an unpacked image",
    "grade": "grade submissions against tests that they cannot see or forge",
    "gradescope": "write a Gradescope autograder that grades in the same way",
    "doctor": "try each protection and limit on this host, and say how to fix what fails",
    "clean": "remove what killed runs left behind",
}
USAGE_ERROR = 2
#: ``run`` passes its command's status on, so its own failures have one that commands do not use.
RUN_FAILED = 125


def complain(message: object) -> None:
    """Say something on stderr, in the command's name."""
    if sys.stderr:
        with suppress(OSError):  # its terminal or reader is gone, and the exit status still has to be right
            print(f"pytest-jail: {printable(str(message))}", file=sys.stderr, flush=True)


def _help() -> str:
    commands = "".join(f"  {name:<12}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "usage: pytest-jail [--help] [--version] COMMAND [ARG...]\n\n"
        "Run commands and untrusted code in Linux namespaces and cgroups.\n\n"
        f"commands:\n{commands}\n"
        "`pytest-jail COMMAND --help` describes one. To jail tests, run `pytest --jail`."
    )


def _without_command(word: str | None) -> int:
    if word in ("-h", "--help", "help"):
        print(_help())
        return 0
    if word in ("-V", "--version"):
        from importlib.metadata import version

        print(f"pytest-jail {version('pytest-jail')}")
        return 0
    if word is None:
        print(_help(), file=sys.stderr)
    else:
        from pytest_jail.values import suggest

        complain(f"unknown command {word!r}; {suggest(word, COMMANDS)}")
    return USAGE_ERROR


def main(argv: list[str] | None = None) -> int:
    """With no ``argv`` this is the whole process, and may end it."""
    if argv is not None or sys.argv[1:2] != ["run"]:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    # Collecting garbage during imports and taking the interpreter apart would be a fifth of a short run.
    gc.set_threshold(100_000)
    status = _dispatch(sys.argv[1:])
    if runtime := sys.modules.get("pytest_jail.sandbox.runtime"):
        runtime.close_all()
    os._exit(status)


def _dispatch(words: list[str]) -> int:
    if not words or words[0] not in COMMANDS:
        return _without_command(words[0] if words else None)
    name = words[0]
    try:
        status: int = __import__(f"{__name__}.{name}", fromlist=["main"]).main(words[1:])
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would fail again
        return 141
    except (SettingError, JailError, OSError) as error:
        complain(error)
        if name == "run":
            return RUN_FAILED
        return USAGE_ERROR if isinstance(error, SettingError) else 1
    return status
