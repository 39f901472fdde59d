"""Making a process with a large heap cheap to fork.

A fork copies one page-table entry for each page, and its exit drops them again. A huge page has one entry
for 512 of them. Kernels before 6.1, or without huge pages to spare, refuse, and forks cost what they did.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from pytest_jail.native import linux
from pytest_jail.native._native import ffi, lib
from pytest_jail.sandbox import host

_PAGE = os.sysconf("SC_PAGE_SIZE")
_PAGES_IN_ONE = _PAGE // 8
_HUGE = _PAGE * _PAGES_IN_ONE
#: Less than this gains nothing.
_LEAST_GROWTH = 32 << 20
_MOST_SECONDS = 1.0
#: The top byte of an entry in /proc/self/pagemap: the page is present, and only this process has it.
_OWN = 0x81


class Heap:
    def __init__(self) -> None:
        self._gathered = 0

    def gather(self) -> None:
        """If the heap has grown much, move its full parts to huge pages. It grows by an eighth at most."""
        with contextlib.suppress(OSError):
            size = host.heap_bytes()
            if size < self._gathered + max(_LEAST_GROWTH, self._gathered // 4):
                return
            self._gathered, deadline = size, time.monotonic() + _MOST_SECONDS
            for start in _full_parts():
                lib.madvise(ffi.cast("void *", start), _HUGE, linux.MADV_COLLAPSE)
                if time.monotonic() > deadline:
                    return


def _full_parts() -> Iterator[int]:
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, end in _used_regions():
            for part in range(start + -start % _HUGE, end - _HUGE + 1, _HUGE):
                entries = os.pread(pagemap.fileno(), 8 * _PAGES_IN_ONE, part // _PAGE * 8)
                if entries[7::8].count(_OWN) >= _PAGES_IN_ONE * 8 / 9:
                    yield part


def _used_regions() -> Iterator[tuple[int, int]]:
    """Private memory that is no file's, and is not mostly a reservation."""
    start = end = 0
    for words in map(bytes.split, host.read("/proc/self/smaps").splitlines()):
        if not words[0].endswith(b":"):
            is_heap = words[1] == b"rw-p" and words[5:] in ([], [b"[heap]"])
            start, end = (int(it, 16) for it in words[0].split(b"-")) if is_heap else (0, 0)
        elif (
            words[0] == b"Anonymous:" and end - start >= _HUGE and int(words[1]) << 10 >= (end - start) // 64
        ):
            yield start, end
