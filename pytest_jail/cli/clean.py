"""``pytest-jail clean``: remove what killed runs left behind."""

from pytest_jail.cli.arguments import Parser
from pytest_jail.text import printable

_DESCRIPTION = """\
Remove the cgroups, processes and temporary directories of this user's runs that were killed together
with their helper processes. A live run's are never touched. Every run also does this when it starts."""


def main(argv: list[str]) -> int:
    parser = Parser("clean", _DESCRIPTION)
    parser.add_argument("--cgroup", metavar="PATH", help="look below this cgroup (default: the caller's own)")
    parser.add_argument("--images", action="store_true", help="also empty the cache of images")
    arguments = parser.parse(argv)

    from pytest_jail.sandbox.host.cleanup import remove_stale
    from pytest_jail.sandbox.images import cache

    removed = [*remove_stale(arguments.cgroup)]
    if arguments.images and (images := cache.empty()):
        removed.append(images)
    print("\n".join(f"removed {printable(path)}" for path in sorted(removed)) or "nothing is stale")
    return 0
