"""The cache of unpacked images.

$XDG_CACHE_HOME/pytest-jail-UID/images/v1/
    KEY/root/      a root; KEY is the digest of its archive, or of its layers' digests
    KEY.lock       held while KEY is being unpacked
    KEY.partial/   the work in progress, renamed to KEY once it is whole and on disk
    files/ID       a symlink that remembers the KEY of an archive, by its inode, size and times
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.images import blaming, file_version, holds_image

_VERSION = "v1"
#: A file that changed this lately could change again without its times showing it.
_SETTLING_NS = 2 * 10**9


def root_directory(source: str) -> str:
    """The directory that holds the files of ``source``: itself, or else its place in the cache.

    An archive that was seen before is not even opened.
    """
    if os.path.isdir(source) and not holds_image(source):
        return source
    with contextlib.suppress(OSError):
        cache = _open_cache()
        root = f"{cache}/{os.readlink(f'{cache}/files/{file_version(os.stat(source))}')}/root"
        if os.path.isdir(root):
            return root

    with blaming(source):
        return _from_layout(source) if os.path.isdir(source) else _from_archive(source)


def _open_cache() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    # Root keeps the images' owners and others cannot, and sudo may keep HOME: each user has a cache.
    own = f"{base}/pytest-jail-{os.geteuid()}"
    try:
        os.makedirs(own, 0o700, exist_ok=True)
        status = os.stat(own)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError("another user can write to it")
        os.makedirs(f"{own}/images/{_VERSION}/files", exist_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"the cache {own} is unusable ({cause}); set XDG_CACHE_HOME") from None
    return os.path.realpath(f"{own}/images/{_VERSION}")


def _from_layout(source: str) -> str:
    import hashlib

    from pytest_jail.sandbox.images.manifests import find_layers

    layers = find_layers(source)
    key = "layers-" + hashlib.sha256(" ".join(layer.diff_id for layer in layers).encode()).hexdigest()

    def build(work: str) -> None:
        from pytest_jail.sandbox.images.unpack import unpack_layers

        unpack_layers(layers, f"{work}/root")

    return _fill(f"{_open_cache()}/{key}", build)


def _from_archive(source: str) -> str:
    from pytest_jail.sandbox.images.manifests import digest_of
    from pytest_jail.sandbox.images.unpack import unpack

    status = os.stat(source)
    if not stat.S_ISREG(status.st_mode):
        raise ImageError("it is neither a file nor a directory")
    settled = time.time_ns() - status.st_ctime_ns > _SETTLING_NS
    with open(source, "rb") as file:
        key = digest_of(file).replace(":", "-")

    def build(work: str) -> None:
        unpack(source, work)
        if file_version(os.stat(source)) != file_version(status):
            raise ImageError("it changed while it was being read")

    cache = _open_cache()
    root = _fill(f"{cache}/{key}", build)
    if settled:
        with contextlib.suppress(FileExistsError):
            os.symlink(key, f"{cache}/files/{file_version(status)}")
    return root


def _fill(entry: str, build: Callable[[str], None]) -> str:
    """Have exactly one process build an entry, while any others wait for it."""
    root, work = f"{entry}/root", f"{entry}.partial"
    if os.path.isdir(root):
        return root

    import fcntl

    from pytest_jail.sandbox.host.cleanup import remove_directory

    with open(f"{entry}.lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not os.path.isdir(root):
                remove_directory(work)  # left by a process that was killed
                remove_directory(entry)
                os.mkdir(work, 0o700)
                build(work)
                _flush(lock.fileno())
                os.rename(work, entry)
        finally:
            remove_directory(work)
            # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(lock, fcntl.LOCK_UN)
    return root


def _flush(fd: int) -> None:
    """Without this, a power cut could leave an entry that looks whole and has empty files."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syncfs(fd):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
