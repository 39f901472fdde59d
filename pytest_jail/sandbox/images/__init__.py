"""Root filesystems from tarballs, OCI image layouts, ``docker save`` archives and registries.

A jail with a rootfs imports this module and cache.py. The rest loads only when there is an image to unpack.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_jail.errors import ImageError

VARIABLES_FILE = ".image-env.json"


@contextmanager
def blaming(source: str, act: str = "unpack") -> Iterator[None]:
    """Name the image in whatever goes wrong."""
    try:
        yield
    except (ImageError, OSError) as error:
        raise ImageError(f"cannot {act} {source}: {error}") from None


def holds_image(directory: str) -> bool:
    """Whether a directory is an OCI layout or an extracted ``docker save`` archive, and not a root."""
    if os.path.lexists(f"{directory}/oci-layout"):
        return True
    # An application's root may have a manifest.json too, but nothing named after a digest.
    return os.path.lexists(f"{directory}/manifest.json") and any(
        len(name.partition(".")[0]) == 64 for name in os.listdir(directory)
    )


def file_version(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def image_version(path: str) -> list[str]:
    """Differs once the archive at ``path`` has changed, or what describes the layout or root there."""
    files = (path, f"{path}/index.json", f"{path}/manifest.json", f"{path}/{VARIABLES_FILE}")
    return [file_version(os.stat(it)) for it in files if os.path.isfile(it)]
