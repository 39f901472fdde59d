"""The body of a message between a jail and pytest: plain data in MessagePack."""

from collections.abc import Callable
from typing import Any

import msgpack

from pytest_jail.sandbox.channel import Garbled

MAX_MESSAGE_BYTES = 16 << 20
MAX_CONTAINERS = 1_000_000
#: Below this size no message can cost the reader much, whatever lengths it claims.
_SMALL = 1024
_TUPLE = b"tuple"
_packb: Callable[..., bytes] = msgpack.packb


def encode(message: object) -> bytes:
    """An object that is not plain data travels as its ``str``.

    Texts in a message that would be too large lose their middles.
    """
    body = _pack(message)
    longest = MAX_MESSAGE_BYTES // 4
    while len(body) > MAX_MESSAGE_BYTES and longest > 16:
        body = _pack(_clip(message, longest))
        longest //= 4
    return body


def fits(value: object) -> bool:
    """Whether a message that holds this and little else will arrive whole."""
    return len(_pack(value)) < MAX_MESSAGE_BYTES * 0.9


def _pack(message: object) -> bytes:
    return _packb(
        message, default=_simplify, strict_types=True, unicode_errors="surrogatepass", buf_size=_SMALL
    )


def _simplify(value: object) -> object:
    if isinstance(value, tuple):
        return {_TUPLE: list(value)}
    if isinstance(value, list):
        return list(value)
    if isinstance(value, dict):
        return dict(value)
    return str.__str__(str(value))


def _clip(value: object, longest: int) -> object:
    if isinstance(value, str) and len(value) > longest:
        head, tail = value[: longest // 2], value[-longest // 2 :]
        return f"{head}\n[{len(value) - longest} characters left out]\n{tail}"
    if isinstance(value, bytes):
        return value[:longest]
    if isinstance(value, list | tuple):
        kept = [_clip(item, longest) for item in value]
        return kept if isinstance(value, list) else tuple(kept)
    if isinstance(value, dict):
        return {key: _clip(item, longest) for key, item in value.items()}
    return value


def decode(body: bytes | bytearray) -> list[Any]:
    """Raises Garbled for what is malformed, or would cost too much."""
    is_large, containers = len(body) > _SMALL, 0

    def count(container: Any) -> Any:
        nonlocal containers
        if (containers := containers + 1) > MAX_CONTAINERS:
            raise Garbled(f"a message with more than {MAX_CONTAINERS} lists and maps")
        return tuple(container[_TUPLE]) if type(container) is dict and _TUPLE in container else container

    try:
        if is_large:
            # The unpacker allocates what a header claims. Skipping first shows that the items exist.
            dry_run = msgpack.Unpacker(max_buffer_size=len(body))
            dry_run.feed(body)
            dry_run.skip()
        message = msgpack.unpackb(
            body,
            list_hook=count if is_large else None,
            object_hook=count,
            ext_hook=_refuse_extension,
            unicode_errors="surrogatepass",
        )
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException) as error:
        raise Garbled(f"a malformed message ({type(error).__name__})") from None
    if type(message) is not list:
        raise Garbled("a message that is not a list")
    return message


def _refuse_extension(code: int, data: bytes) -> object:
    raise Garbled("a message with an extension type")
