"""Writing a jail's files as an OCI layer.

tarfile makes the headers. Its own writer cannot do sparse files, and keeps every member in memory.
"""

import os
import stat
import tarfile
from decimal import Decimal
from typing import IO

from pytest_jail.errors import JailError
from pytest_jail.sandbox.images.archive import STAMP, VERSION
from pytest_jail.sandbox.images.safe_files import WHITEOUT_PREFIX, Attributes, harmless_mode
from pytest_jail.sandbox.layers.jail_file import File, pieces

#: Not all readers know sparse files, so holes are written out unless they outweigh both this and the data.
_SMALL_HOLES = 1 << 16
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


class LayerWriter:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._first = True
        self._names: dict[tuple[int, int], str] = {}

    def add(self, path: str, file: File | None) -> None:
        """Add a file, or with None a whiteout."""
        folder, _, name = path.rpartition("/")
        if name.startswith(WHITEOUT_PREFIX):
            raise JailError(f"cannot export {path!r}: in a layer, such a name means a deletion")
        member = tarfile.TarInfo(path[1:])
        if file is None:
            self._write_header(tarfile.TarInfo(f"{folder}/{WHITEOUT_PREFIX}{name}"[1:]), None)
            return
        member.type = _TYPES[file.kind]
        if file.inode in self._names:
            member.type, member.linkname = tarfile.LNKTYPE, self._names[file.inode]
            self._write_header(member, file.attributes())
        elif file.kind in (stat.S_IFLNK, stat.S_IFIFO):
            member.linkname = file.target() if file.kind == stat.S_IFLNK else ""
            self._write_header(member, file.attributes())
        else:
            with file.open() as fd:
                if file.kind == stat.S_IFDIR:
                    self._write_header(member, file.attributes(fd))
                    return
                self._write_file(member, file, fd)
        if file.status.st_nlink > 1:
            self._names.setdefault(file.inode, path[1:])

    def finish(self) -> None:
        self._stream.write(bytes(2 * tarfile.BLOCKSIZE))

    def _write_file(self, member: tarfile.TarInfo, file: File, fd: int) -> None:
        size, extents, table = file.status.st_size, file.extents(fd), b""
        stored = sum(end - start for start, end in extents)
        if size - stored > max(_SMALL_HOLES, stored):
            # GNU tar's format 1.0: the data starts with a table of offsets and lengths.
            rows = [*extents, (size, size)]
            table = b"%d\n" % len(rows) + b"".join(b"%d\n%d\n" % (start, end - start) for start, end in rows)
            table += _padding(len(table))
            sparse = {"major": "1", "minor": "0", "name": member.name, "realsize": str(size)}
            member.pax_headers = {f"GNU.sparse.{key}": value for key, value in sparse.items()}
            member.name = f"GNUSparseFile.0/{file.status.st_ino}"
        else:
            extents, stored = [(0, size)], size
        member.size = len(table) + stored
        self._write_header(member, file.attributes(fd))
        self._stream.write(table)
        for _, data in pieces(fd, extents):
            self._stream.write(data)
        self._stream.write(_padding(stored))

    def _write_header(self, member: tarfile.TarInfo, attributes: Attributes | None) -> None:
        headers = dict(member.pax_headers)
        if self._first:
            headers["comment"], self._first = STAMP + VERSION, False
        if attributes:
            member.mode = harmless_mode(attributes.mode)
            # Without root every file is the caller's, who stands for root as in other rootless tools.
            member.uid, member.gid = attributes.owner or (0, 0)
            member.mtime, fraction = divmod(attributes.mtime_ns, 10**9)
            if fraction:
                headers["mtime"] = format(Decimal(attributes.mtime_ns).scaleb(-9), "f")
            for name, value in attributes.extended:
                if "=" not in name:  # which ends a header's key
                    headers[f"SCHILY.xattr.{name}"] = os.fsdecode(value)
        member.pax_headers = headers
        self._stream.write(member.tobuf(tarfile.PAX_FORMAT))
