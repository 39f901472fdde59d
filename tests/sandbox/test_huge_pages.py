import ast
import os
import re
import subprocess
import sys

from support.host import require

PROGRAM = """
import mmap, re
from pytest_jail.sandbox.forks.huge_pages import Heap

def mebibytes():
    rollup = open("/proc/self/smaps_rollup").read()
    return [int(re.search(rf"{name}: +(\\d+)", rollup)[1]) >> 10 for name in ("Anonymous", "AnonHugePages")]

full, sparse, only_read = (mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE) for _ in range(3))
for it in (full, sparse, only_read):
    it.madvise(mmap.MADV_NOHUGEPAGE)
full[::4096], sparse[:: 1 << 16], _ = b"f" * (1 << 14), b"s" * (1 << 10), only_read[::4096]
for it in (full, sparse, only_read):
    it.madvise(mmap.MADV_HUGEPAGE)
before = mebibytes()
Heap().gather()
after = mebibytes()
assert full[::4096] == b"f" * (1 << 14)
print([late - early for early, late in zip(before, after)])
"""


def test_full_memory_moves_to_huge_pages_and_sparse_memory_stays_small():
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    is_able = version >= (6, 1) and os.path.exists("/sys/kernel/mm/transparent_hugepage")
    require(is_able, "the kernel cannot make huge pages on request")
    growth, huge = ast.literal_eval(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True))
    assert growth <= 8
    assert 32 <= huge <= 80
