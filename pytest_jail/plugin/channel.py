"""Messages between a jail and pytest: a four-byte length, then plain data in MessagePack."""

from collections.abc import Callable
from typing import Any

import msgpack

MAX_MESSAGE_BYTES = 16 << 20
MAX_CONTAINERS = 1_000_000
#: Below this size no message can cost the reader much, whatever lengths it claims.
_SMALL = 1024
_TUPLE = b"tuple"
_packb: Callable[..., bytes] = msgpack.packb


class Garbled(Exception):
    """What came from a jail is not what the protocol allows."""


def encode(message: object) -> bytes:
    """Frame a message. An object that is not plain data travels as its ``str``.

    Texts in a message that would be too large lose their middles.
    """
    body = _pack(message)
    longest = MAX_MESSAGE_BYTES // 4
    while len(body) > MAX_MESSAGE_BYTES and longest > 16:
        body = _pack(_clip(message, longest))
        longest //= 4
    return len(body).to_bytes(4, "big") + body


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


class Decoder:
    """Turns a stream of bytes into messages, and refuses what is malformed or too large."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._containers = 0

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def has_data(self) -> bool:
        return bool(self._buffer)

    def next(self) -> list[Any] | None:
        """The next message, or None until all of it has arrived. Raises Garbled."""
        if len(self._buffer) < 4:
            return None
        size = int.from_bytes(self._buffer[:4], "big")
        if size > MAX_MESSAGE_BYTES:
            raise Garbled(f"a message of {size} bytes, where the limit is {MAX_MESSAGE_BYTES}")
        if len(self._buffer) < size + 4:
            return None
        body = self._buffer[4 : size + 4]
        del self._buffer[: size + 4]
        self._containers = 0
        try:
            if size > _SMALL:
                # The unpacker allocates what a header claims. Skipping first shows that the items exist.
                dry_run = msgpack.Unpacker(max_buffer_size=size)
                dry_run.feed(body)
                dry_run.skip()
            message = msgpack.unpackb(
                body,
                list_hook=self._count if size > _SMALL else None,
                object_hook=self._restore,
                ext_hook=_refuse_extension,
                unicode_errors="surrogatepass",
            )
        except (ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException) as error:
            raise Garbled(f"a malformed message ({type(error).__name__})") from None
        if type(message) is not list:
            raise Garbled("a message that is not a list")
        return message

    def _count(self, container: Any) -> Any:
        self._containers += 1
        if self._containers > MAX_CONTAINERS:
            raise Garbled(f"a message with more than {MAX_CONTAINERS} lists and maps")
        return container

    def _restore(self, mapping: dict[Any, Any]) -> object:
        self._count(mapping)
        return tuple(mapping[_TUPLE]) if _TUPLE in mapping else mapping


def _refuse_extension(code: int, data: bytes) -> object:
    raise Garbled("a message with an extension type")
