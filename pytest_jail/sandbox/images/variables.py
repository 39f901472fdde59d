"""An image's ``Env``. It is kept in a file of the unpacked root, so that it goes wherever the root does."""

import os
import stat
from collections.abc import Sequence
lazy import json

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.images import VARIABLES_FILE

_VERSION = 1
_LARGEST = 4 << 20


def store(root: str, entries: Sequence[str]) -> None:
    """For a root that nobody else can reach yet."""
    before = os.stat(root)
    os.chmod(root, 0o700)
    if os.path.lexists(path := f"{root}/{VARIABLES_FILE}"):
        os.unlink(path)
    with open(path, "x") as file:
        json.dump({"version": _VERSION, "env": dict(it.partition("=")[::2] for it in entries)}, file)
        os.fchmod(file.fileno(), 0o644)
    os.chmod(root, stat.S_IMODE(before.st_mode))
    os.utime(root, ns=(before.st_atime_ns, before.st_mtime_ns))


def load(root: str) -> dict[str, str]:
    path = f"{root}/{VARIABLES_FILE}"
    if not os.path.lexists(path):
        return {}
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = json.loads(file.read(_LARGEST) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b"")
        if found["version"] != _VERSION:
            raise ImageError(f"{path} needs a newer pytest-jail")
        if not all(name and "=" not in name and "\0" not in name + it for name, it in found["env"].items()):
            raise ValueError
    except OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise ImageError(f'{path} is damaged: expected {{"version": 1, "env": {{NAME: VALUE}}}}') from None
    return dict(found["env"])
