"""Reading a submission: a folder, a file or a zip archive, as people hand them in.

The files are copied into each jail, so the jail needs no view of where they lie. Symbolic links
are never followed: one could lead to the tests or the reference solution.
"""

import io
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from typing import IO
lazy import gzip
lazy import tarfile
lazy import zipfile

MAX_BYTES = 32 << 20
MAX_FILES = 5000
_JUNK = frozenset({"__MACOSX", "__pycache__", "node_modules", "site-packages", "Thumbs.db", "desktop.ini"})

Files = dict[str, bytes]
#: A file's relative path, its size, and a function that reads at most so many bytes of it.
Entry = tuple[str, int, Callable[[int], bytes]]


class Unreadable(ValueError):
    """The submission, as it was handed in, cannot be used. The message says why."""


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def _reader(path: str) -> Callable[[int], bytes]:
    def read(limit: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(limit)

    return read


def _folder_entries(root: str, skip: Callable[[str], bool], follow_links: bool) -> Iterator[Entry]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(os.path.join(root, prefix)) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if is_junk(entry.name) or skip(entry.path):
                continue
            status = entry.stat(follow_symlinks=follow_links and os.path.exists(entry.path))
            if stat.S_ISREG(status.st_mode):
                yield prefix + entry.name, status.st_size, _reader(entry.path)
            elif stat.S_ISDIR(status.st_mode) and not os.path.lexists(f"{entry.path}/pyvenv.cfg"):
                pending.append(f"{prefix}{entry.name}/")


def zip_entries(source: str | IO[bytes] | zipfile.ZipFile) -> Iterator[Entry]:
    """An archive that is given open stays open, so that its entries can be read later."""
    is_open = isinstance(source, zipfile.ZipFile)
    with nullcontext(source) if is_open else zipfile.ZipFile(source) as archive:  # type: ignore[arg-type]
        assert isinstance(archive, zipfile.ZipFile)
        environments = tuple(
            name.removesuffix("pyvenv.cfg") for name in archive.namelist() if name.endswith("/pyvenv.cfg")
        )
        for member in archive.infolist():
            name = member.filename
            if not member.flag_bits & 0x800:  # macOS and Linux write UTF-8 names without saying so
                try:
                    name = name.encode("cp437").decode()
                except UnicodeError:
                    name = member.filename
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            if name.endswith(("/", "\\")) or not parts or any(map(is_junk, parts)):
                continue
            if stat.S_ISLNK(member.external_attr >> 16) or member.filename.startswith(environments):
                continue
            if member.flag_bits & 1:
                raise Unreadable("the zip archive is protected by a password")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile unpacks bzip2 and LZMA with no bound on the size.
                raise Unreadable(
                    "the zip archive uses an unusual compression; make it with the usual Deflate"
                )

            def read(limit: int, member: zipfile.ZipInfo = member) -> bytes:
                with archive.open(member) as file:
                    return file.read(limit)

            yield "/".join(parts), member.file_size, read


def _tar_entries(data: io.BytesIO) -> Iterator[Entry]:
    """It is unpacked in one go, so that what is left out counts against a bound too."""
    if data.getvalue().startswith(b"\x1f\x8b"):
        data = io.BytesIO(gzip.GzipFile(fileobj=data).read(4 * MAX_BYTES + 1))
        if len(data.getbuffer()) > 4 * MAX_BYTES:
            raise Unreadable(f"an archive in it comes to more than {4 * MAX_BYTES >> 20} MiB")
    with tarfile.open(fileobj=data, mode="r:") as archive:
        for member in archive:
            parts = [it for it in member.name.split("/") if it not in ("", ".")]
            if member.isreg() and parts and not any(map(is_junk, parts)):
                yield "/".join(parts), member.size, archive.extractfile(member).read  # type: ignore[union-attr]


def _gather(entries: Iterator[Entry], limit: int) -> Files:
    files: Files = {}
    room = limit
    for name, size, read in entries:
        if len(files) >= MAX_FILES:
            raise Unreadable(f"it has more than {MAX_FILES:,} files")
        if size > room:
            raise Unreadable(f"its files come to more than {limit >> 20} MiB (reached at {name})")
        if max(len(os.fsencode(part)) for part in name.split("/")) > 255 or len(name) > 1000:
            raise Unreadable(f"the name {name[:60]}... is too long")
        content = files[unicodedata.normalize("NFC", name)] = read(size)
        room -= len(content)
    for name in files:
        while name := name.rpartition("/")[0]:
            if name in files:
                raise Unreadable(f"{name} is both a file and a folder")
    return files


def read_files(
    path: str,
    skip: Callable[[str], bool] = lambda path: False,
    limit: int = MAX_BYTES,
    *,
    follow_links: bool = False,
    unzip: bool = True,
) -> Files:
    """The files in a folder or zip archive, or the one file. An OSError is the machine's fault."""
    if os.path.isdir(path):
        return _gather(_folder_entries(path, skip, follow_links), limit)
    if not os.path.isfile(path):
        raise Unreadable("it is no folder or regular file")
    if not (unzip and path.lower().endswith(".zip")):
        return _gather(iter([(os.path.basename(path), os.path.getsize(path), _reader(path))]), limit)
    os.close(os.open(path, os.O_RDONLY))
    return unpack(zip_entries(path), "the zip archive", limit)


def unpack(entries: Iterator[Entry], what: str, limit: int = MAX_BYTES) -> Files:
    try:
        return _gather(entries, limit)
    except Unreadable:
        raise
    except Exception as error:  # zipfile and zlib raise a dozen kinds on damaged input
        raise Unreadable(f"{what} is damaged ({error})") from None


def is_test_file(path: str) -> bool:
    return re.fullmatch(r"test_.*\.py|.*_test\.py|conftest\.py", path.rpartition("/")[2]) is not None


def has_module(files: Collection[str], name: str) -> bool:
    return f"{name}.py" in files or any(it.startswith(f"{name}/") and it.endswith(".py") for it in files)


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def checked(files: Files) -> Files:
    """Raises Unreadable if they are too many, too large, or cannot all be written."""
    return _gather(_entries_of(files), MAX_BYTES)


def _entries_of(files: Files) -> Iterator[Entry]:
    return ((name, len(it), lambda limit, it=it: it) for name, it in files.items())


def unpack_inner(files: Files) -> Files:
    """With each archive's files in its place. Those of one among several go into a folder of its name."""
    archives = [it for it in files if is_archive(it)]
    result = {name: it for name, it in files.items() if name not in archives}
    for name in archives:
        prefix = f"{name}/" if len(archives) > 1 else name[: name.rfind("/") + 1]
        room, data = MAX_BYTES - sum(map(len, result.values())), io.BytesIO(files[name])
        entries = zip_entries(data) if name.lower().endswith(".zip") else _tar_entries(data)
        result = checked({prefix + path: it for path, it in unpack(entries, name, room).items()} | result)
    return result
