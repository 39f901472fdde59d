"""A checkout's git configuration without its credentials. CI services leave their tokens there."""

import os
import re
from collections.abc import Iterator

_LARGEST = 1 << 20
_SECTION = re.compile(rb'\s*\[([\w.-]+)(\s+"(?:[^"\\]|\\.)*")?\](.*)', re.DOTALL)
_ENTRY = re.compile(rb"\s*([A-Za-z][\w-]*)\s*(=|$)")
_SECRET_SECTIONS = (b"http", b"credential")
_SECRET_KEY = re.compile(rb"token|pass|secret|header|auth(?!or)|credential|sshcommand|apikey", re.IGNORECASE)
#: A token may be given as a URL's user name. Only ssh needs one, and takes no password there.
_USER = re.compile(rb"(?<!ssh)://[^/\s]*@")


def redacted_files(folder: str) -> Iterator[tuple[str, bytes]]:
    """Files of the checkouts at and just below ``folder`` that hold credentials, each with a clean text.

    The paths are relative to ``folder``.
    """
    below = next(os.walk(folder), ("", [], []))[1]
    found = (
        [folder] if folder.endswith("/.git") else [os.path.join(folder, it, ".git") for it in ("", *below)]
    )
    while found:
        directory = found.pop()
        if not os.path.isdir(directory) or os.path.realpath(directory) != directory:
            continue
        for name in ("config", "config.worktree", "credentials"):
            text = _read(path := f"{directory}/{name}")
            if text is not None and (clean := redact(text)) != text:
                yield os.path.relpath(path, folder), clean
        found += _submodules(f"{directory}/modules")


def _submodules(folder: str) -> Iterator[str]:
    for directory, below, files in os.walk(folder):
        if "HEAD" in files:
            below.clear()
            yield directory


def _read(path: str) -> bytes | None:
    if os.path.islink(path) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        return file.read(_LARGEST)


def redact(text: bytes) -> bytes:
    """Keep the entries that are no secret, so that git still works. Comments and the unreadable go too."""
    kept, is_open = [], False
    for line in re.findall(rb"(?:\\\r?\n|[^\n])*\n?", text):
        if section := _SECTION.fullmatch(line):
            is_open = section[1].lower().partition(b".")[0] not in _SECRET_SECTIONS
            header, line = line[: section.start(3)], section[3]
            if is_open:
                kept.append(header + b"\n")
        if is_open and (entry := _ENTRY.match(line)) and not _SECRET_KEY.search(entry[1]):
            kept.append(line)
    return _USER.sub(b"://", b"".join(kept))
