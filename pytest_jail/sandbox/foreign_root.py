"""Keeping the host's Python working under a root that has other libraries, or none.

The host's libraries are shown in a place of their own, so that the root's programs keep theirs. A new
Python process gets them from a launcher that stands in for the executable; a forked one loads them itself.
"""

import os
import stat
import struct
import sys
from collections.abc import Callable

from pytest_jail.native import channel
from pytest_jail.native._native import lib
from pytest_jail.sandbox import host, installation
from pytest_jail.sandbox.tree import Kind, Tree

_HOST = "/.host"
PYTHON = f"{_HOST}/python"
_LIBRARIES = f"{_HOST}/lib"
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29


def add_python(tree: Tree, show: Callable[[str, str, Kind], None]) -> None:
    executable = os.path.realpath(sys.executable)
    mapped = {line.split(None, 5)[-1] for line in os.fsdecode(host.read("/proc/self/maps")).splitlines()}
    loaders = [it for it in mapped if os.path.basename(it).startswith("ld-")]
    libc = [os.path.dirname(it) for it in mapped if os.path.basename(it).startswith(("libc.", "libc-"))]
    wanted = (*installation.library_path(), "/usr/local/lib", *libc, *map(os.path.dirname, loaders))
    search = [os.path.join(sys.base_prefix, "lib")] if sys.base_prefix not in ("/usr", "/usr/local") else []
    for index, directory in enumerate(filter(os.path.isdir, dict.fromkeys(map(os.path.realpath, wanted)))):
        search.append(f"{_LIBRARIES}/{index}")
        show(directory, tree.resolve(search[-1]), Kind.SHARED)
    show(executable, tree.resolve(PYTHON), Kind.FILE)
    if not loaders:
        show(executable, tree.resolve(executable), Kind.FILE)
        return
    show(loaders[0], tree.resolve(f"{_HOST}/ld.so"), Kind.FILE)
    command = (f"{_HOST}/ld.so", "--library-path", ":".join(search), "--argv0", "", PYTHON, "")
    program = tree.directory._replace(mode=stat.S_IFREG | 0o755)
    script = os.fsencode(f"#!{_HOST}/launch\n" + "\0".join(command))
    tree.make(f"{_HOST}/launch", program._replace(content=channel.init_program()), replace=True)
    tree.make(executable, program._replace(content=script), replace=True)


def load_host_libraries() -> None:
    """In a forked Python: load the host's copy of each library before an extension module asks for it."""
    search = [f"{_LIBRARIES}/{name}" for name in sorted(os.listdir(_LIBRARIES), key=int)]
    seen: set[str] = set()

    def load(name: str, own: list[str]) -> None:
        if name not in seen and not lib.dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD):
            seen.add(name)
            for directory in (*own, *search):
                if os.path.isfile(path := f"{directory}/{name}"):
                    load_for(path, own)
                    if directory in search:
                        lib.dlopen(os.fsencode(path), os.RTLD_LAZY)
                    break

    def load_for(path: str, inherited: list[str]) -> None:
        names, own = _dependencies(path)
        for name in names:
            load(name, own + inherited)

    def on_event(event: str, arguments: tuple[object, ...]) -> None:
        if event == "import" and isinstance(arguments[1], str):
            load_for(arguments[1], [])
        elif event == "ctypes.dlopen" and isinstance(arguments[0], str) and "/" in arguments[0]:
            load_for(arguments[0], [])

    load("libgcc_s.so.1", [])  # glibc loads this one by itself, when a thread exits
    sys.addaudithook(on_event)


def _dependencies(path: str) -> tuple[list[str], list[str]]:
    """The libraries that a 64-bit ELF file needs, and the directories that it names to find them in."""
    try:
        with open(path, "rb") as file:

            def read(offset: int, size: int) -> bytes:
                return os.pread(file.fileno(), size, offset)

            table, count = struct.unpack("32xQ16xH", read(0, 58))
            segments = list(struct.iter_unpack("I4xQQ8xQ16x", read(table, 56 * count)))
            dynamic = next(read(offset, size) for kind, offset, _, size in segments if kind == _PT_DYNAMIC)
            entries = list(struct.iter_unpack("qQ", dynamic))
            address = dict(entries)[_DT_STRTAB]
            strings = next(
                offset + address - start
                for kind, offset, start, size in segments
                if kind == _PT_LOAD and start <= address < start + size
            )

            def texts(*tags: int) -> list[str]:
                return [
                    os.fsdecode(read(strings + at, 4096).split(b"\0")[0])
                    for tag, at in entries
                    if tag in tags
                ]

            origin = os.path.dirname(path)
            places = (
                ":".join(texts(_DT_RPATH, _DT_RUNPATH))
                .replace("${ORIGIN}", origin)
                .replace("$ORIGIN", origin)
            )
            return texts(_DT_NEEDED), [it for it in places.split(":") if it]
    except (OSError, struct.error, StopIteration, KeyError, OverflowError):
        return [], []  # the loader will say what is wrong with it
