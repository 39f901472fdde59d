"""Alpine's minirootfs for this architecture."""

import http.client
import io
import os
import re
import urllib.request
from typing import BinaryIO

from pytest_jail.errors import ImageError, SettingError
from pytest_jail.sandbox.images import blaming
from pytest_jail.sandbox.images.archive import CHUNK
from pytest_jail.sandbox.images.manifests import digest_of
from pytest_jail.sandbox.images.unpack import progress, unpack
from pytest_jail.text import format_size

MIRROR = "https://dl-cdn.alpinelinux.org/alpine"
_LARGEST_DOWNLOAD = 64 << 20
_PATIENCE_SECONDS = 30


def build(work: str, release: str = "latest-stable", mirror: str = MIRROR) -> str:
    if not mirror.startswith(("https://", "http://", "file://")):
        raise SettingError(f"--mirror {mirror!r}: expected a URL such as {MIRROR}")
    url = _locate(mirror.rstrip("/"), release)
    if not (published := re.match(r"[0-9a-f]{64}\b", _read(f"{url}.sha256"))):
        raise ImageError(f"{url}.sha256 holds no checksum")
    tarball = f"{work}/{url.rpartition('/')[2]}"
    with open(tarball, "wb") as file:
        _download(url, file)
    with open(tarball, "rb") as downloaded:
        if (digest := digest_of(downloaded)) != f"sha256:{published[0]}":
            raise ImageError(f"{url} has the checksum {digest}, but the mirror publishes {published[0]}")
    with blaming(url):
        return unpack(tarball, work)


def _locate(mirror: str, release: str) -> str:
    machine = os.uname().machine
    number = re.fullmatch(r"v?(\d+\.\d+)(\.\d+)?", release)
    if not number and release not in ("latest-stable", "edge"):
        raise SettingError(f"--release {release!r}: expected 3.20, 3.20.3, latest-stable or edge")
    folder = f"{mirror}/{f'v{number[1]}' if number else release}/releases/{machine}"
    if number and number[2]:
        return f"{folder}/alpine-minirootfs-{number[1]}{number[2]}-{machine}.tar.gz"
    listing = f"{folder}/latest-releases.yaml"
    if not (name := re.search(rf"alpine-minirootfs-[\w.]{{1,40}}-{machine}\.tar\.gz", _read(listing))):
        raise ImageError(f"{listing} lists no minirootfs for {machine}")
    return f"{folder}/{name[0]}"


def _read(url: str) -> str:
    buffer = io.BytesIO()
    _download(url, buffer)
    return buffer.getvalue().decode(errors="replace")


def _download(url: str, file: BinaryIO) -> None:
    try:
        with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as response:
            length = int(response.headers.get("Content-Length", 0))
            with progress(url.rpartition("/")[2], length or None) as show:
                while data := response.read(CHUNK):
                    if file.tell() + len(data) > _LARGEST_DOWNLOAD:
                        raise OSError(f"it is larger than {format_size(_LARGEST_DOWNLOAD)}")
                    file.write(data)
                    show(file.tell())
            if file.tell() < length:
                raise OSError(f"the connection closed after {file.tell()} of {length} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise ImageError(
            f"cannot download {url}: {cause}. Check --release and --mirror, or use the busybox recipe"
        ) from None
