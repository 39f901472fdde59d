"""Which frames of a killed test are shown, and their source. The jail has named the files."""

import functools
import linecache
import os
import re
import sys

from pytest_jail.own_jail import LENT
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.text import lines_up_to
from pytest_jail.verdicts import Frame

_LARGEST_SOURCE = 4 << 20
_PLUMBING = ("/unittest/case.py", "/threading.py", "/contextlib.py")
_PACKAGES = ("_pytest", "pluggy", "pytest_jail", "xdist", "execnet")
#: The same for another interpreter.
_LENT_OR_INSTALLED = re.compile(rf"(^{re.escape(LENT)}|-packages)/({'|'.join(_PACKAGES)})/")


@functools.cache
def _machinery() -> tuple[str, ...]:
    packages = map(sys.modules.get, _PACKAGES)
    return tuple(f"{os.path.dirname(str(it.__file__))}/" for it in packages if it)


def select(jail: OpenJail, frames: list[Frame]) -> list[Frame]:
    """Each phase of a test, and the collection of a file, runs below pytest's ``from_call``."""
    is_ours = [it.file.startswith(_machinery()) or bool(_LENT_OR_INSTALLED.search(it.file)) for it in frames]
    starts = [at for at, it in enumerate(frames) if is_ours[at] and it.function == "from_call"]
    if not starts and any(is_ours[:10]) and len(frames) < 100:
        return []
    start = starts[-1] if starts else 0
    own = (it for it, hidden in zip(frames[start:], is_ours[start:], strict=True) if not hidden)
    kept = [it for it in own if not (it.file.endswith(_PLUMBING) or it.file.startswith("<frozen importlib"))]
    return [it._replace(source=_source(jail, it)) for it in kept]


def _source(jail: OpenJail, frame: Frame) -> tuple[str, ...]:
    try:
        path = os.path.realpath(frame.file)
        is_source = path.endswith(".py") and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SOURCE
        if not (is_source and jail.can_read(path)):
            return ()
    except OSError, ValueError:
        return ()
    linecache.checkcache(path)
    return lines_up_to(linecache.getlines(path), frame.line, frame.function)
