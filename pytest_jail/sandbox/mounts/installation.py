"""Which host paths make up the running Python."""

import os
import sys
from collections.abc import Callable

from pytest_jail.sandbox.host import within

#: Where the executable is shown under a foreign root.
FOREIGN_PYTHON = "/.host/python"
_SYSTEM_PREFIXES = ("/usr", "/usr/local")
_PACKAGE_FOLDERS = ("/site-packages", "/dist-packages")


def _prefixes() -> set[str]:
    return {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}


def library_path() -> list[str]:
    return [it for it in os.environ.get("LD_LIBRARY_PATH", "").split(":") if it.startswith("/")]


def paths(home: str, *, foreign: bool) -> set[str]:
    """Each prefix whole, or only Python's part of one that holds other things too."""
    home = os.path.realpath(home)

    def is_mixed(path: str) -> bool:
        real = os.path.realpath(path)
        return within(home, real) or real == f"{home}/.local" or (foreign and real in _SYSTEM_PREFIXES)

    found = set() if foreign else {os.path.realpath(sys.executable)}
    for prefix in _prefixes():
        if is_mixed(prefix):
            library = os.path.join(prefix, sys.platlibdir)
            found.update(it for it in sys.path if it.startswith(os.path.join(library, "python")))
            found.update(it for it in sys.path if within(it, prefix) and it.endswith(_PACKAGE_FOLDERS))
            found.add(os.path.join(prefix, "pyvenv.cfg"))
        else:
            found.add(prefix)
    if not foreign:
        found.update(it for it in library_path() if not is_mixed(it))
    return found


def link_paths(link_way: Callable[[str], object]) -> None:
    """Name the paths by which Python finds itself, since they may lead through symlinks."""
    for path in (sys.executable, getattr(sys, "_base_executable", sys.executable), *_prefixes()):
        link_way(path)
