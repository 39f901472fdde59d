"""The special names that a proxy passes on. Any other stays outside.

Python and its libraries trust what special names return: ``__array_interface__`` is a pointer
that NumPy follows. So these are lists of what is allowed.
"""

_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"


def _names(words: str) -> frozenset[str]:
    return frozenset(f"__{word}__" for word in words.split())


EQUALITY = _names("eq ne")
ORDER = _names("lt le gt ge")
#: These are handed the other operand, which may be the expected value.
OPERATORS = ORDER | {f"__{side}{it}__" for it in _ARITHMETIC.split() for side in ("", "r", "i")}
TEXT = _names("repr str")
#: These learn nothing that a method call would not.
HARMLESS = _names(
    "format bytes bool len iter next reversed getitem setitem delitem enter neg pos abs invert int float "
    "complex index round trunc floor ceil aiter anext aenter"
)
METHODS = EQUALITY | OPERATORS | TEXT | HARMLESS | _names("call hash contains exit aexit await")
#: Attributes that only describe.
ATTRIBUTES = _names(
    "name qualname doc wrapped members annotations defaults kwdefaults slots version author init post_init "
    "match_args func self"
)
#: A subclass's own version of these runs even if the test never took the class. None answers a question.
CONTAINER_METHODS = frozenset(
    "add append appendleft clear copy discard extend get insert items keys pop popitem popleft remove "  # noqa: SIM905
    "reverse setdefault sort update values".split()
)
