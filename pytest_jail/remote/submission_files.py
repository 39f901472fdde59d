"""Reading a submission: a folder, a file or a zip archive, as people hand them in.

The files are copied into each jail, so the jail needs no view of where they lie. Symbolic links
are never followed: one could lead to the tests or the reference solution.
"""

import os
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterator

MAX_BYTES = 32 << 20
MAX_FILES = 5000
_JUNK = frozenset({"__MACOSX", "__pycache__", "node_modules", "site-packages", "Thumbs.db"})

Files = dict[str, bytes]
#: A file's relative path, its size, and a function that reads at most so many bytes of it.
_Entry = tuple[str, int, Callable[[int], bytes]]


class Unreadable(ValueError):
    """The submission, as it was handed in, cannot be used. The message says why."""


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def _reader(path: str) -> Callable[[int], bytes]:
    def read(limit: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(limit)

    return read


def _folder_entries(root: str, skip: Callable[[str], bool], follow_links: bool) -> Iterator[_Entry]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(os.path.join(root, prefix)) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if _is_junk(entry.name) or skip(entry.path):
                continue
            status = entry.stat(follow_symlinks=follow_links and os.path.exists(entry.path))
            if stat.S_ISREG(status.st_mode):
                yield prefix + entry.name, status.st_size, _reader(entry.path)
            elif stat.S_ISDIR(status.st_mode) and not os.path.lexists(f"{entry.path}/pyvenv.cfg"):
                pending.append(f"{prefix}{entry.name}/")


def _zip_entries(path: str) -> Iterator[_Entry]:
    import zipfile

    with zipfile.ZipFile(path) as archive:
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
            if name.endswith(("/", "\\")) or not parts or any(map(_is_junk, parts)):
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


def _gather(entries: Iterator[_Entry], limit: int) -> Files:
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
    try:
        return _gather(_zip_entries(path), limit)
    except Unreadable:
        raise
    except Exception as error:  # zipfile and zlib raise a dozen kinds on damaged input
        raise Unreadable(f"the zip archive is damaged ({error})") from None


def has_module(files: Collection[str], name: str) -> bool:
    return f"{name}.py" in files or any(it.startswith(f"{name}/") and it.endswith(".py") for it in files)


def is_script(path: str) -> bool:
    return path.lower().endswith(".py") and os.path.isfile(path)


def arrange(files: Files, names: Collection[str], *, script: bool) -> Files:
    """Make the folder that holds the modules the top. A script, whatever it is called, is the one module."""
    if script and len(names) == 1:
        return {f"{name}.py": content for name in names for content in files.values()}
    found: dict[str, set[str]] = {}
    for path in files:
        *folders, leaf = path.split("/")
        if leaf.endswith(".py"):
            if leaf[:-3] in names:
                found.setdefault("".join(f"{it}/" for it in folders), set()).add(leaf[:-3])
            for depth, folder in enumerate(folders):
                # solution/solution.py is a module in an enclosing folder, unless that is a package.
                here = "".join(f"{it}/" for it in folders[: depth + 1])
                if folder in names and (f"{here}__init__.py" in files or f"{here}{folder}.py" not in files):
                    found.setdefault(here[: -len(folder) - 1], set()).add(folder)
    if not found:
        return files
    ranks = {folder: (-len(modules), folder.count("/")) for folder, modules in found.items()}
    best = min(ranks.values())
    top, *rivals = sorted(folder for folder, rank in ranks.items() if rank == best)
    if rivals:
        raise Unreadable(
            f"both {top} and {rivals[0]} hold {min(found[top])}, so it is unclear which is meant"
        )
    return {path[len(top) :]: content for path, content in files.items() if path.startswith(top)}
