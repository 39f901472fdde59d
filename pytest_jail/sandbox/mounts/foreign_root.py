"""Keeping the host's Python working under a root that has other libraries, or none.

The host's libraries are shown in a place of their own, so that the root's programs keep theirs. A new
Python process gets them from a launcher that stands in for the executable; a forked one loads them itself.
"""

import os
import stat
import sys
from collections.abc import Callable

from pytest_jail.native import requests
from pytest_jail.sandbox import host
from pytest_jail.sandbox.mounts import installation
from pytest_jail.sandbox.mounts.host_libraries import LIBRARIES
from pytest_jail.sandbox.mounts.installation import FOREIGN_PYTHON
from pytest_jail.sandbox.mounts.tree import Kind, Tree

_HOST = os.path.dirname(FOREIGN_PYTHON)


def add_python(tree: Tree, show: Callable[[str, str, Kind], None]) -> None:
    executable = os.path.realpath(sys.executable)
    mapped = {line.split(None, 5)[-1] for line in os.fsdecode(host.read("/proc/self/maps")).splitlines()}
    loaders = [it for it in mapped if os.path.basename(it).startswith("ld-")]
    libc = [os.path.dirname(it) for it in mapped if os.path.basename(it).startswith(("libc.", "libc-"))]
    wanted = (*installation.library_path(), "/usr/local/lib", *libc, *map(os.path.dirname, loaders))
    search = [os.path.join(sys.base_prefix, "lib")] if sys.base_prefix not in ("/usr", "/usr/local") else []
    for index, directory in enumerate(filter(os.path.isdir, dict.fromkeys(map(os.path.realpath, wanted)))):
        search.append(f"{LIBRARIES}/{index}")
        show(directory, tree.resolve(search[-1]), Kind.SHARED)
    show(executable, tree.resolve(FOREIGN_PYTHON), Kind.FILE)
    if not loaders:
        show(executable, tree.resolve(executable), Kind.FILE)
        return
    show(loaders[0], tree.resolve(f"{_HOST}/ld.so"), Kind.FILE)
    command = (f"{_HOST}/ld.so", "--library-path", ":".join(search), "--argv0", "", FOREIGN_PYTHON, "")
    program = tree.directory._replace(mode=stat.S_IFREG | 0o755)
    script = os.fsencode(f"#!{_HOST}/launch\n" + "\0".join(command))
    tree.make(f"{_HOST}/launch", program._replace(content=requests.init_program()), replace=True)
    tree.make(executable, program._replace(content=script), replace=True)
