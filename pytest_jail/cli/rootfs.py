"""``pytest-jail rootfs``: make a root filesystem from a recipe or an image."""

import importlib
import os
import stat
import tempfile
from collections.abc import Callable

from pytest_jail.cli.arguments import Parser
from pytest_jail.errors import SettingError
from pytest_jail.recipes import RECIPES
from pytest_jail.sandbox.host.cleanup import remove_directory
from pytest_jail.sandbox.images import blaming
from pytest_jail.sandbox.images.unpack import unpack
from pytest_jail.text import printable
from pytest_jail.values import suggest


def _parser() -> Parser:
    sources = {name: summary for name, (summary, _) in RECIPES.items()}
    sources["IMAGE"] = "a tarball, OCI image layout or docker save archive; IMAGE:TAG picks one of several"
    listing = "\n".join(f"  {name:<9}{summary}" for name, summary in sources.items())
    parser = Parser("rootfs", f"Make a root filesystem for jails in a new directory.\n\nsources:\n{listing}")
    parser.add_argument("source", metavar="|".join(sources))
    parser.add_argument("directory", metavar="DIR", help="must not exist, or be empty")
    parser.add_argument("--release", help="such as 3.20 or bookworm (default: the current stable one)")
    parser.add_argument("--mirror", metavar="URL", help="where to download (default: the distribution's own)")
    return parser


def main(argv: list[str]) -> int:
    arguments = _parser().parse(argv)
    options = {name: value for name in ("release", "mirror") if (value := getattr(arguments, name))}
    _make(arguments.directory, _choose(arguments.source, options))
    print(printable(f"made {arguments.directory}"))
    return 0


def _choose(source: str, options: dict[str, str]) -> Callable[[str], str]:
    for name in options:
        if source not in RECIPES or name not in RECIPES[source][1]:
            raise SettingError(f"--{name} does not apply to {source}")
    if source in RECIPES:
        recipe = importlib.import_module(f"pytest_jail.recipes.{source}")
        return lambda work: str(recipe.build(work, **options))

    # A tag may hold colons and slashes, and so may a path.
    cuts = [len(source), *(index for index, letter in enumerate(source) if letter == ":")]
    if (cut := next((cut for cut in cuts if os.path.exists(source[:cut])), None)) is None:
        raise SettingError(
            f"{source!r} is neither a file nor a recipe; {suggest(source, RECIPES)} "
            "(to use an image from a registry, first write it to a file with `docker save` or `skopeo copy`)"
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
