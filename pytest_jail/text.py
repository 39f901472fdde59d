"""Text for people: sizes, and a jail's words made harmless."""

from collections.abc import Sequence

_ESCAPED = [
    *range(0x09),
    *range(0x0B, 0x20),
    *range(0x7F, 0xA0),
    *range(0x202A, 0x202F),  # these and the next reorder what a terminal or page shows
    *range(0x2066, 0x206A),
    0xFFFE,
    0xFFFF,
]
_SPELLINGS = {code: f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" for code in _ESCAPED}


def printable(text: str) -> str:
    """Spell out every character that a terminal would obey or XML forbids. Tabs and newlines stay."""
    return text.replace("\r\n", "\n").translate(_SPELLINGS).encode(errors="backslashreplace").decode()


def format_size(size: float) -> str:
    """Such as ``256 MiB`` or ``1.5 GiB``."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if round(size, 1) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{round(size, 1):g} {unit}"


def lines_up_to(lines: Sequence[str], number: int, function: str) -> tuple[str, ...]:
    """A function's source from its ``def`` to that line, if that is near, made printable."""
    before = lines[max(number - 40, 0) : number] if number <= len(lines) else []
    starts = [at for at, it in enumerate(before) if f"def {function}(" in it]
    return tuple(printable(it.rstrip()[:500]) for it in before[starts[-1] if starts else -1 :])
