"""Checks on the data that comes from a jail: known shapes only, and text that is harmless to show.

A shape is ``str``, ``int``, ``float``, ``bool``, ``bytes`` or None; ``[shape]`` for a list of any
length; a tuple of shapes; a dict of shapes, whose keys must all be there; a frozenset of the
allowed words; ``Either(...)``; ``Names(shape)``; ``Raw``; ``Unchecked``; or ``object`` for any plain value.
"""

import re
import sys
from typing import Any

from pytest_jail.sandbox.channel import Garbled
from pytest_jail.text import printable

MAX_DEPTH = 32
_LARGEST = 2**53
#: Colour and weight, which pytest itself puts in diffs and logs. Not 8, which conceals text.
_RENDITION = r"[34]8;5;\d{1,3}|[34]8;2(?:;\d{1,3}){3}|0?[0-47]|2[2-47]|[349][0-79]|10[0-7]"
COLOUR = rf"\x1b\[(?:(?:{_RENDITION})(?:;|(?=m))){{0,8}}m"
_COLOURS = re.compile(f"({COLOUR})")


class Either:
    """The first of these shapes whose outer type is the value's."""

    def __init__(self, *shapes: object) -> None:
        self.shapes = shapes


class Names:
    """A dict from any text to values of one shape."""

    def __init__(self, shape: object) -> None:
        self.shape = shape


class Raw:
    """Text that is never shown, and so is left as it is."""


class Unchecked:
    """Any value, as it is. Whoever takes it must check it."""


def harmless(text: str, colours: bool = False) -> str:
    """The text with its escapes spelled out, except for colours where pytest is using them."""
    if text.isascii() and text.isprintable():
        return text
    if not colours or "\x1b" not in text:
        return printable(text)
    parts = _COLOURS.split(text)
    parts[::2] = map(printable, parts[::2])
    return "".join(parts)


def conform(value: Any, shape: Any, colours: bool = False) -> Any:
    """A clean copy of a value that has the shape. Raises Garbled for any other."""
    kind, form = type(value), type(shape)
    if shape is str and kind is str:
        return harmless(value, colours)
    if (shape is int and kind is int) or (shape is float and kind in (int, float)):
        if -_LARGEST < value < _LARGEST:
            return value
    elif (
        shape is kind
        or shape is Unchecked
        or (shape is Raw and kind is str)
        or (shape is None and value is None)
    ):
        return value
    elif shape is object:
        return plain(value, colours)
    elif form is frozenset and kind is str and value in shape:
        return sys.intern(value)
    elif form is list and kind in (list, tuple):
        return [conform(item, shape[0], colours) for item in value]
    elif form is tuple and kind in (list, tuple) and len(value) == len(shape):
        return tuple([conform(item, part, colours) for item, part in zip(value, shape, strict=True)])
    elif form is dict and kind is dict and value.keys() == shape.keys():
        return {key: conform(value[key], part, colours) for key, part in shape.items()}
    elif form is Names and kind is dict:
        return {conform(key, str): conform(item, shape.shape, colours) for key, item in value.items()}
    elif form is Either:
        for alternative in shape.shapes:
            try:
                return conform(value, alternative, colours)
            except Garbled:
                continue
    raise Garbled(f"a value of type {kind.__name__} that does not fit its place")


def plain(value: Any, colours: bool = False, depth: int = 0) -> Any:
    """A clean copy of None, numbers, text and bytes, in lists, tuples and dicts with text keys."""
    kind = type(value)
    if kind is str:
        return harmless(value, colours)
    if value is None or kind in (bool, float, bytes) or (kind is int and -(2**63) <= value < 2**64):
        return value
    if depth >= MAX_DEPTH:
        raise Garbled(f"a value nested more than {MAX_DEPTH} deep")
    if kind in (list, tuple):
        return kind([plain(item, colours, depth + 1) for item in value])
    if kind is dict:
        return {conform(key, str): plain(item, colours, depth + 1) for key, item in value.items()}
    raise Garbled(f"a value of type {kind.__name__}, which is not plain data")


def is_plain(value: object) -> bool:
    try:
        plain(value)
    except Garbled:
        return False
    return True
