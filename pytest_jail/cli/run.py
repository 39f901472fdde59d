"""``pytest-jail run``: one command, or an OCI bundle, in a jail."""

import errno
import os
import signal
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_jail.cli import complain
from pytest_jail.errors import JailError
from pytest_jail.sandbox.runtime import open_jail  # first: it says what is wrong on other systems
from pytest_jail.settings import Settings, parse_settings

# isort: split
from pytest_jail.cli import signals
from pytest_jail.cli.console import Console, is_interactive
from pytest_jail.sandbox.environment import minimal_environment
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.processes.process import Process
from pytest_jail.sandbox.relay import counted, pump
from pytest_jail.sandbox.spec import Spec
from pytest_jail.sandbox.watch import Watch
from pytest_jail.verdicts import Outcome, Verdict

if TYPE_CHECKING:
    from pytest_jail.cli.arguments import Parser

CANNOT_EXECUTE, NOT_FOUND = 126, 127
_KILLED = 128 + signal.SIGKILL
_USAGE = """%(prog)s [OPTION...] ROOTFS COMMAND [ARG...]
       %(prog)s [OPTION...] --bundle DIR"""
_DESCRIPTION = """Run a command in a jail. Its writes to ROOTFS are thrown away.
ROOTFS is a directory, a tarball, an OCI image layout, a docker save archive or docker://IMAGE.
Everything after COMMAND is the command's own."""
_EPILOG = """The exit status is the command's, 128 plus a signal's number, 125 when the jail fails,
126 when the command cannot be run, and 127 when it is not found."""


class _Request(NamedTuple):
    spec: Spec
    argv: tuple[str, ...]
    cwd: str = "/"
    #: Without an init the command is PID 1, and the kernel drops the signals that it sends itself.
    under_init: bool = True
    #: Whether it gets a terminal when we have one.
    terminal: bool = True
    console_size: tuple[int, int] | None = None
    umask: int | None = None


def _parser() -> Parser:
    from argparse import BooleanOptionalAction

    from pytest_jail.cli.arguments import Parser, add_settings

    parser = Parser("run", _DESCRIPTION, usage=_USAGE, epilog=_EPILOG)
    parser.add_argument("--bundle", metavar="DIR", help="run this OCI bundle; settings given here outrank it")
    parser.add_argument(
        "--init",
        action=BooleanOptionalAction,
        help="run the command under an init, or else as PID 1 (default: under an init, except for a bundle)",
    )
    parser.add_argument("--cwd", metavar="DIR", help="the working directory in the jail (default: /)")
    parser.add_argument("--cgroup", metavar="PATH", help="a delegated cgroup to create the jail under")
    add_settings(parser, without=["rootfs"])
    return parser


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the other words. Options may follow ROOTFS, but nothing after COMMAND is ours."""
    options: list[str] = []
    words: list[str] = []
    rest = iter(argv)
    for word in rest:
        if word == "--":
            break
        if word.startswith("-") and word != "-":
            options.append(word)
            if "=" not in word and word not in ("--init", "--no-init", "--help", "-h"):
                options += [value for value in [next(rest, None)] if value is not None]
        else:
            words.append(word)
            if len(words) == 2:
                break
    return options, [*words, *rest]


def _request(argv: list[str]) -> _Request:
    options, words = _split(argv)
    if not options and len(words) >= 2:  # building the parser takes longer than building the jail
        return _from_words(words)
    from pytest_jail.cli.arguments import settings_from

    parser = _parser()
    arguments = parser.parse(options)
    given = settings_from(arguments)
    if arguments.bundle is None and len(words) < 2:
        parser.error("expected ROOTFS and COMMAND, or --bundle DIR")
    if arguments.bundle is not None and words:
        parser.error(f"unexpected argument {words[0]!r}: a bundle names its own root and command")
    if arguments.bundle is not None and given.disk:
        parser.error("--disk cannot bound a bundle, which writes to its own root and mounts; size those")
    request = _from_words(words) if words else _from_bundle(arguments.bundle)
    cgroup = arguments.cgroup and os.path.abspath(arguments.cgroup)
    return request._replace(
        spec=request.spec._replace(settings=_combined(given, request.spec.settings), cgroup=cgroup),
        cwd=os.path.join(request.cwd, arguments.cwd) if arguments.cwd else request.cwd,
        under_init=request.under_init if arguments.init is None else arguments.init,
    )


def _combined(given: Settings, bundled: Settings) -> Settings:
    """A repeatable flag adds to a bundle's list, and replaces only the item of the same name or target."""
    lists: dict[str, Any] = {}
    for name, key in ("env", 0), ("rlimits", 0), ("sysctl", 0), ("mounts", 1), ("capabilities", slice(None)):
        if items := (*(getattr(bundled, name) or ()), *(getattr(given, name) or ())):
            lists[name] = tuple({item[key]: item for item in items}.values())
    return given.over(bundled)._replace(**lists)


def _from_words(words: list[str]) -> _Request:
    return _Request(Spec(parse_settings({"rootfs": words[0]}), python=False), tuple(words[1:]))


def _from_bundle(folder: str) -> _Request:
    from pytest_jail.sandbox.oci.bundle import read_bundle

    bundle = read_bundle(folder)
    if bundle.ignored:
        complain(f"ignoring what the OCI specification does not define: {', '.join(bundle.ignored)}")
    return _Request(
        bundle.spec, bundle.argv, bundle.cwd, False, bundle.terminal, bundle.console_size, bundle.umask
    )


def _environment(jail: OpenJail, terminal: bool) -> dict[str, str]:
    env = minimal_environment(jail)
    if jail.spec.layout and "LANG" not in dict(jail.settings.env or ()):
        env.pop("LANG")  # a bundle lists its own variables
    if terminal:
        env.setdefault("TERM", os.environ.get("TERM", "xterm"))
    return env


def _supervise(watch: Watch, process: Process, console: Console, caught: int) -> signals.Forwarder:
    forwarder = console.forwarder = signals.Forwarder(process)
    relays = [*console.inputs, *console.outputs]
    while process.returncode is None and not watch.fired:
        if caught not in pump(watch, process, relays, [caught]):
            # A relay that is always ready would otherwise hide the command's end.
            process.poll()
            continue
        for number in os.read(caught, 256):
            if number == signal.SIGTSTP:
                with watch.deadline:
                    forwarder.suspend()
            elif number != signal.SIGWINCH or not console.resize():
                forwarder.forward(number)
    return forwarder


def _status(jail: OpenJail, returncode: int, outcome: Outcome, forwarder: signals.Forwarder) -> int:
    verdict = outcome.verdict
    if verdict is Verdict.BROKEN:
        raise JailError(outcome.message)
    if verdict.fatal and verdict is not Verdict.CRASHED:
        complain(f"killed: {outcome.message}")
        return _KILLED
    if returncode == -signal.SIGKILL and forwarder.killed_for:
        returncode = -forwarder.killed_for
    status = returncode if returncode >= 0 else 128 - returncode
    if verdict is Verdict.THROTTLED:
        complain(outcome.message)
        return status or int(jail.settings.on_throttle == "fail")
    if status and outcome.message and -returncode not in (signal.SIGINT, signal.SIGPIPE):  # as a shell does
        complain(outcome.message)
    return status


def _run(jail: OpenJail, request: _Request) -> int:
    watch = Watch(jail)
    terminal = request.terminal and is_interactive()
    with Console(jail, counted(watch)) as console:
        with signals.caught() as caught:
            if terminal:
                console.use_terminal(request.console_size)
            else:
                console.use_pipes()
            try:
                process = jail.spawn(
                    request.argv,
                    env=_environment(jail, terminal),
                    cwd=request.cwd,
                    fds=console.fds,
                    umask=request.umask,
                    terminal=terminal,
                    as_init=not request.under_init,
                )
            except OSError as error:
                console.close()
                return _not_started(request, error)
            console.started()
            forwarder = _supervise(watch, process, console, caught)
            jail.kill()
        # The jail is empty, so Ctrl-C is ours again while a slow reader takes the rest.
        for relay in console.outputs:
            relay.drain()
        returncode = process.wait()
        outcome = watch.finish(process, completed=returncode >= 0 or bool(forwarder.sent), last=False)
        for relay in console.outputs:
            relay.write(None)
    for relay in (*console.inputs, *console.outputs):
        if relay.error:
            raise JailError(f"cannot pass on the command's input or output: {relay.error.strerror}")
    return _status(jail, returncode, outcome, forwarder)


def _not_started(request: _Request, error: OSError) -> int:
    if error.filename != request.argv[0]:
        raise JailError(f"cannot start the command in {request.cwd}: {error.strerror}")
    missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
    reason = "not found in the jail, or its interpreter or loader is not" if missing else error.strerror
    complain(f"{request.argv[0]}: {reason}")
    return NOT_FOUND if missing else CANNOT_EXECUTE


def main(argv: list[str]) -> int:
    # A closed standard stream's number would go to one of the jail's own descriptors.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    request = _request(argv)
    with open_jail(request.spec) as jail:
        return _run(jail, request)
