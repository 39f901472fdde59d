"""In a forked Python under a foreign root: loading the host's libraries, which foreign_root.py shows."""

import os
import struct
import sys

from pytest_jail.native._native import lib

LIBRARIES = "/.host/lib"
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29


def load_host_libraries() -> None:
    """Load the host's copy of each library before an extension module asks for it."""
    search = [f"{LIBRARIES}/{name}" for name in sorted(os.listdir(LIBRARIES), key=int)]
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
    except OSError, struct.error, StopIteration, KeyError, OverflowError:
        return [], []  # the loader will say what is wrong with it
