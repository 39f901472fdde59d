"""Reading a hostile tar archive once, from front to back, in bounded memory."""

import bz2
import contextlib
import gzip
import hashlib
import io
import lzma
import os
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from typing import IO, Any, cast

from pytest_jail import values
from pytest_jail.errors import ImageError
from pytest_jail.text import format_size

LIMIT_VARIABLE = "PYTEST_JAIL_IMAGE_LIMIT"
DEFAULT_LIMIT = 16 << 30
CHUNK = 1 << 18
#: The comment on the first member of an exported layer, which other readers ignore.
STAMP, VERSION = "pytest-jail layer ", "1"
#: tarfile holds a member's extended headers and sparse map in memory.
_LARGEST_HEADER = 16 << 20
_MOST_GLOBAL_HEADERS = 64

#: By file name suffix: the bytes that the format starts with, and what opens it.
COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    ".gz": (b"\x1f\x8b", gzip.open),
    ".xz": (b"\xfd7zXZ\0", lzma.open),
    ".zst": (b"\x28\xb5\x2f\xfd", zstd.open),
    ".bz2": (b"BZh", bz2.open),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def compressed(file: IO[bytes], name: str) -> contextlib.AbstractContextManager[Any]:
    """Write to a file in the format that a name's suffix asks for."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix in (".gz", ".tgz"):
        return gzip.GzipFile("", "wb", 6, file, mtime=0)
    return COMPRESSIONS[suffix][1](file, "wb") if suffix in COMPRESSIONS else contextlib.nullcontext(file)


class Budget:
    """What one image may still unpack to, all its layers together."""

    def __init__(self) -> None:
        written = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT
        try:
            self._limit = self._left = values.size(written, "")
        except ValueError as error:
            raise ImageError(f"{LIMIT_VARIABLE}={written!r}: {error}") from None

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ImageError(
                f"it unpacks to more than {format_size(self._limit)}; if you trust it, raise {LIMIT_VARIABLE}"
            )


class _Header(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end. This tells them apart."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.TarError(str(error)) from None


class Archive:
    """The members of a tar archive, compressed or not. It is also the file object that tarfile reads.

    Given the ``digest`` of its uncompressed bytes, it checks that, and takes the archive's word for where it
    ends: some image builders leave out the closing blocks.
    """

    def __init__(
        self, file: io.BufferedReader, budget: Budget, digest: str | None, advance: Callable[[], object]
    ) -> None:
        self._stream: IO[bytes] = file
        start = file.peek(tarfile.BLOCKSIZE)
        if start[257:262] != b"ustar":
            # zstd frames may also start with one that is to be skipped.
            skippable = start[1:4] == b"\x2a\x4d\x18"
            for suffix, (magic, opener) in COMPRESSIONS.items():
                if start.startswith(magic) or (skippable and suffix == ".zst"):
                    self._stream = opener(file)
        self._budget = budget
        self._digest = digest
        self._hash = hashlib.new(digest.partition(":")[0]) if digest else None
        self._advance = advance
        self._position = 0
        self._horizon = _LARGEST_HEADER
        self._ended = False

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ImageError("it is corrupt: a member's size is wrong")
        while position > self._position and self.read(min(CHUNK, position - self._position)):
            pass

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._horizon - self._position:
            raise ImageError(f"a member's header is corrupt or above {format_size(_LARGEST_HEADER)}")
        try:
            data = self._stream.read(size)
        except _DAMAGE as error:
            raise ImageError(f"it is truncated or corrupt ({error})") from None
        self._position += len(data)
        self._ended = len(data) < size
        if self._hash:
            self._hash.update(data)
        return data

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        archive = None
        while True:
            start = self._position
            try:
                archive = archive or tarfile.TarFile(fileobj=cast(Any, self), tarinfo=_Header)
                member = archive.next() if archive.offset else None
            except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
                if self._ended and self._hash:
                    break
                if archive is None:
                    raise ImageError(
                        "it is not a tar archive (plain, gz, xz, zst or bz2), or is truncated"
                    ) from None
                raise ImageError(f"it is truncated or corrupt ({error})") from None
            if member is None:
                break
            if len(archive.pax_headers) > _MOST_GLOBAL_HEADERS:
                raise ImageError(f"it has more than {_MOST_GLOBAL_HEADERS} global headers")
            comment = member.pax_headers.get("comment", "")
            if comment.startswith(STAMP) and comment != STAMP + VERSION:
                raise ImageError(f"it is a {comment[:40]!r}, which needs a newer pytest-jail")
            cast(Any, archive).members.clear()
            self._budget.spend(max(0, archive.offset - start))
            self._horizon = archive.offset
            yield member
            self.seek(archive.offset - 1 if archive.offset > self._position else archive.offset)
            self._horizon = archive.offset + _LARGEST_HEADER
            self._advance()
        self._finish()

    def content(self, member: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
        """The current member's bytes, each piece with its offset. The holes of a sparse file are left out."""
        self.seek(member.offset_data)
        for offset, size in cast(Any, member.sparse) or [(0, 0 if member.issparse() else member.size)]:
            end = offset + size
            while offset < end:
                if not (data := self.read(min(CHUNK, end - offset))):
                    raise ImageError(f"it is truncated, in the middle of {member.name!r}")
                yield offset, data
                offset += len(data)
                if offset < end:
                    self._advance()

    def _finish(self) -> None:
        """Read to the end, which is where a compressed stream keeps its checksum."""
        self._horizon = sys.maxsize
        while data := self.read(CHUNK):
            self._budget.spend(len(data))
            if not self._hash and data.strip(b"\0"):
                raise ImageError("it is corrupt: there is data after the archive's end")
        if self._hash and self._digest != f"{self._hash.name}:{self._hash.hexdigest()}":
            raise ImageError(f"it is corrupt: its content does not match the digest {self._digest}")
