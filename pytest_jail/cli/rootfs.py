"""``pytest-jail rootfs``: make a root filesystem from a recipe or an image."""

import importlib
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable

from pytest_jail.cli.arguments import Parser, add_settings, settings_from
from pytest_jail.errors import ImageError, JailError, SettingError
from pytest_jail.image_names import SCHEME, is_remote
from pytest_jail.recipes import RECIPES
from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.images import blaming, holds_image
from pytest_jail.sandbox.images.cache import pulled_layout
from pytest_jail.sandbox.images.unpack import apply_changes, unpack
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import DEFINITIONS, Settings, parse_settings
from pytest_jail.text import printable
from pytest_jail.values import suggest
lazy from pytest_jail.library import Jail

_FOR_COMMANDS = ("memory", "cpus", "pids", "timeout", "mounts", "network", "connect", "env", "pass_env")
#: What package managers need, to give files away and to run as their own users.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SYS_CHROOT")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def _parser() -> Parser:
    sources = {name: summary for name, (summary, _) in RECIPES.items()}
    sources["IMAGE"] = "a tarball, OCI image layout or docker save archive; IMAGE:TAG picks one of several"
    sources["ROOT"] = f"an image in a registry, as {SCHEME}NAME:TAG; or with --run, a directory to copy"
    listing = "\n".join(f"  {name:<9}{summary}" for name, summary in sources.items())
    parser = Parser("rootfs", f"Make a root filesystem for jails in a new directory.\n\nsources:\n{listing}")
    parser.add_argument("source", metavar="|".join(sources))
    parser.add_argument("directory", metavar="DIR", help="must not exist, or be empty")
    parser.add_argument("--release", help="such as 3.20 or bookworm (default: the current stable one)")
    parser.add_argument("--mirror", metavar="URL", help="where to download (default: the distribution's own)")
    parser.add_argument(
        "--run",
        metavar="COMMAND",
        action="append",
        default=[],
        help="a shell command to run in the new root, as root and with the network; repeatable",
    )
    add_settings(parser, Settings(network="host"), without=DEFINITIONS.keys() - _FOR_COMMANDS)
    return parser


def main(argv: list[str]) -> int:
    arguments = _parser().parse(argv)
    options = {name: value for name in ("release", "mirror") if (value := getattr(arguments, name))}
    if (settings := settings_from(arguments)) != Settings() and not arguments.run:
        raise SettingError("the settings apply only to --run")
    start = _choose(arguments.source, options, may_copy=bool(arguments.run))

    def build(work: str) -> str:
        root = start(work)
        if arguments.run:
            _set_up(root, arguments.run, settings, f"{work}/changes.tar")
        return root

    _make(arguments.directory, build)
    print(printable(f"made {arguments.directory}"))
    return 0


def _set_up(root: str, commands: list[str], given: Settings, changes: str) -> None:
    """The jail writes to its own layer, which is then unpacked with the same care as an image's."""
    defaults = {"rootfs": root, "network": "host", "user": "0:0", "capabilities": _CAPABILITIES}
    settings = given._replace(pass_env=(*_PROXIES, *(given.pass_env or ()))).over(parse_settings(defaults))
    with Jail.from_spec(Spec(settings, python=False, adjustable=True)) as jail:
        for command in commands:
            done = jail.run(command, shell=True, stdout=sys.stdout, stderr=sys.stderr, umask=0o022)
            if done.returncode or done.verdict.fatal:
                cause = done.message if done.verdict.fatal else f"its exit status is {done.returncode}"
                raise JailError(f"--run {command!r} failed, so nothing is kept: {cause}")
        jail.kill()
        jail.export(changes)
    with blaming("what --run wrote"):
        apply_changes(changes, root)


def _copy(source: str, work: str) -> str:
    done = subprocess.run(["cp", "-a", "--", f"{source}/.", f"{work}/root"], capture_output=True)
    if done.returncode:
        raise ImageError(f"cannot copy {source}: {os.fsdecode(done.stderr).splitlines()[0]}")
    return f"{work}/root"


def _choose(source: str, options: dict[str, str], *, may_copy: bool) -> Callable[[str], str]:
    for name in options:
        if source not in RECIPES or name not in RECIPES[source][1]:
            raise SettingError(f"--{name} does not apply to {source}")
    if source in RECIPES:
        recipe = importlib.import_module(f"pytest_jail.recipes.{source}")
        return lambda work: str(recipe.build(work, **options))
    if is_remote(source):
        parse_settings({"rootfs": source})
        return lambda work: unpack(pulled_layout(source), work)
    if may_copy and os.path.isdir(source) and not holds_image(source):
        return lambda work: _copy(source, work)

    # A tag may hold colons and slashes, and so may a path.
    cuts = [len(source), *(index for index, letter in enumerate(source) if letter == ":")]
    if (cut := next((cut for cut in cuts if os.path.exists(source[:cut])), None)) is None:
        raise SettingError(
            f"{source!r} is neither a file nor a recipe; {suggest(source, RECIPES)} "
            f"(for an image in a registry, write {SCHEME}{source})"
        )

    def build(work: str) -> str:
        with blaming(source):
            return unpack(source[:cut], work, source[cut + 1 :] or None)

    return build


def _make(directory: str, build: Callable[[str], str]) -> None:
    """Build out of sight, so that a failure leaves no half of a root."""
    target = os.path.realpath(directory)
    exists = os.path.exists(target)
    if exists and (not os.path.isdir(target) or os.listdir(target)):
        raise SettingError(f"{directory} exists and is not an empty directory; remove it or choose another")
    # A directory that exists may be a mount point or a shell's working directory, so it is filled in place.
    parent = target if exists else os.path.dirname(target)
    try:
        os.makedirs(parent, exist_ok=True)
        work = tempfile.mkdtemp(prefix=".pytest-jail-", dir=parent)
    except OSError as error:
        raise OSError(f"cannot create {directory}: {error.strerror}") from None
    try:
        root = build(work)
        if exists:
            for name in os.listdir(root):
                _move(f"{root}/{name}", f"{target}/{name}")
        else:
            os.rename(root, target)
            os.utime(target)
    finally:
        remove_directory(work)


def _move(source: str, target: str) -> None:
    """Only root can move a read-only directory to another parent."""
    mode = os.lstat(source).st_mode
    if stat.S_ISDIR(mode):
        os.chmod(source, 0o700)
    os.rename(source, target)
    if stat.S_ISDIR(mode):
        os.chmod(target, stat.S_IMODE(mode))
