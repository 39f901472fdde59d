"""The cache of unpacked images.

$XDG_CACHE_HOME/pytest-jail-UID/
    images.lock        shared by every process that has used the cache, for as long as it lives
    images/v2/
        KEY/root/      a root; KEY is the digest of its archive, or of its layers' digests and variables
        KEY.lock       held while KEY is being made
        KEY.partial/   the work in progress, renamed to KEY once it is whole and on disk
        files/ID       a symlink that remembers the KEY of an archive, by its inode, size and times
        pulled-*/root/ an image from a registry, as an OCI layout, under the digest of its name
        blobs/         the blobs of those layouts, linked so that none is pulled twice
        lent-*/root/   packages for another Python
"""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable
lazy import fcntl
lazy import hashlib
lazy import json
lazy import mmap

from pytest_jail.errors import ImageError
from pytest_jail.image_names import is_remote, parse_name
from pytest_jail.sandbox.images import blaming, file_version, holds_image
lazy from pytest_jail.sandbox import host
lazy from pytest_jail.sandbox.host.cleanup import remove_directory
lazy from pytest_jail.sandbox.images.manifests import digest_of, find_image
lazy from pytest_jail.sandbox.images.pulling import pull
lazy from pytest_jail.sandbox.images.unpack import unpack, unpack_image

_VERSION = "v2"
#: A file that changed this lately could change again without its times showing it.
_SETTLING_NS = 2 * 10**9


def root_directory(source: str) -> str:
    """The directory that holds the files of ``source``: itself, or else its place in the cache.

    An archive that was seen before is not even opened.
    """
    if is_remote(source):
        layout = pulled_layout(source)
        with blaming(source):
            return _from_layout(layout)
    if os.path.isdir(source) and not holds_image(source):
        return source
    with contextlib.suppress(OSError):
        cache = _open_cache()
        root = f"{cache}/{os.readlink(f'{cache}/files/{file_version(os.stat(source))}')}/root"
        if os.path.isdir(root):
            return root

    with blaming(source):
        return _from_layout(source) if os.path.isdir(source) else _from_archive(source)


def pulled_layout(source: str) -> str:
    """The OCI layout of an image from a registry, which is asked only if the cache lacks that name."""

    def build(work: str) -> None:
        pull(name, f"{work}/root", f"{_open_cache()}/blobs")
        _from_layout(f"{work}/root")  # an image that does not unpack must not keep the name

    name = parse_name(source)
    with blaming(source, "pull"):
        return entry("pulled", str(name), build)


def pulled_digest(source: str) -> str:
    """That of the manifest or index which the name stood for when it was pulled."""
    with open(f"{pulled_layout(source)}/index.json", "rb") as file:
        return str(json.load(file)["manifests"][0]["digest"])


def entry(kind: str, identity: str, build: Callable[[str], None]) -> str:
    """The directory for that text. If there is none, ``build`` is given one in which to make ``root``."""
    return _fill(f"{_open_cache()}/{kind}-{hashlib.sha256(os.fsencode(identity)).hexdigest()}", build)


def empty() -> str | None:
    """Remove every entry, of any version. Returns the directory that is gone, if there was one."""
    if not os.path.isdir(images := f"{_home()}/images"):
        return None
    _check_home(_home())
    with open(f"{images}.lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ImageError(f"a running process uses {images}; try again when it has ended") from None
        # If this is cut short, no half of an entry keeps its name.
        remove_directory(doomed := f"{images}.removed")
        os.rename(images, doomed)
        remove_directory(doomed)
    return images


def _home() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    # Root keeps the images' owners and others cannot, and sudo may keep HOME: each user has a cache.
    return f"{base}/pytest-jail-{os.geteuid()}"


def _check_home(own: str) -> None:
    status = os.stat(own)
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"another user can write to {own}")


def _open_cache() -> str:
    own = _home()
    try:
        os.makedirs(own, 0o700, exist_ok=True)
        _check_home(own)
        if os.access(own, os.W_OK):
            _mark_in_use(own)
        os.makedirs(f"{own}/images/{_VERSION}/files", exist_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"the cache {own} is unusable ({cause}); set XDG_CACHE_HOME") from None
    return os.path.realpath(f"{own}/images/{_VERSION}")


@functools.cache
def _mark_in_use(own: str) -> mmap.mmap | int:
    """A mapping keeps the lock, with no descriptor that a jailed fork could inherit."""
    with open(f"{own}/images.lock", "ab") as created, open(created.name, "rb") as lock:
        created.truncate(1)
        fcntl.flock(lock, fcntl.LOCK_SH)
        above = [it for it in host.mount_table() if host.within(os.path.realpath(own), it.point)]
        if above and max(above, key=lambda it: len(it.point)).type == "overlay":
            return os.dup(lock.fileno())  # there a mapping holds only the file underneath, and not the lock
        return mmap.mmap(lock.fileno(), 1, access=mmap.ACCESS_READ, trackfd=False)


def _from_layout(source: str) -> str:
    image = find_image(source)
    identity = "\0".join([*(layer.diff_id for layer in image.layers), *image.env])
    return entry("layers", identity, lambda work: unpack_image(image, f"{work}/root"))


def _from_archive(source: str) -> str:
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


def _fill(place: str, build: Callable[[str], None]) -> str:
    """Have exactly one process build an entry, while any others wait for it."""
    root, work = f"{place}/root", f"{place}.partial"
    if os.path.isdir(root):
        return root

    with open(f"{place}.lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not os.path.isdir(root):
                remove_directory(work)  # left by a process that was killed
                remove_directory(place)
                os.mkdir(work, 0o700)
                build(work)
                _flush(lock.fileno())
                os.rename(work, place)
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
