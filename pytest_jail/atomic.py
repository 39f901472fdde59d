"""Writing a file so that it is there whole or not at all."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield a path to write to, which takes the place of ``path`` if the block ends well."""
    partial = os.path.join(os.path.dirname(path), f".pytest-jail-{os.urandom(6).hex()}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
