"""The plain types, which cross by value: how each is taken apart and put together again.

Parts may be hostile. A builder gives them only to the real type's own constructor, and bounds
whatever would be slow there. ``cls`` is the type itself, or the mirror of a subclass.
"""

import array
import datetime as dt
import importlib
import io
import re
import sys
import types
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from pytest_jail.remote.codec import frames
from pytest_jail.remote.errors import CannotCross

#: What MessagePack carries as it is.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
MAX_INT_BITS = 1 << 23
MAX_FRACTION_BITS = 1 << 19
MAX_DECIMAL_EXPONENT = 10**6
#: Keys with one hash make a dict quadratic to build.
MAX_COLLISIONS = 500

Parts = Sequence[Any]


class Kind(NamedTuple):
    type: type
    parts: Callable[[Any], Parts]
    #: None for a container that is made empty and then filled, so that it can hold itself.
    build: Callable[[Any, Parts], Any] | None
    #: Replaces the content of a mutable value.
    fill: Callable[[Any, Parts], object] | None = None
    #: Some of its parts get hashed.
    keyed: bool = False
    #: Its last part is a copy of its memory.
    binary: bool = False
    #: Whether a value still has those parts, if they are made anew each time.
    same: Callable[[Any, Parts], bool] | None = None


def _typed(parts: Parts, *expected: type | types.UnionType) -> Parts:
    if not all(isinstance(part, it) for part, it in zip(parts, expected, strict=True)):
        raise TypeError("a part has the wrong type")
    return parts


def _new(base: Any, *expected: type | types.UnionType) -> Callable[[Any, Parts], Any]:
    return lambda cls, parts: base.__new__(cls, *_typed(parts, *expected))


def _fields(base: type, *names: str) -> Callable[[Any], Parts]:
    getters = [getattr(base, name).__get__ for name in names]
    return lambda value: [get(value) for get in getters]


def _keys(keys: Parts) -> Parts:
    if len(keys) > MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > MAX_COLLISIONS:
        raise CannotCross(f"more than {MAX_COLLISIONS} keys with one hash cannot cross")
    return keys


def _mapping_parts(value: Any) -> Parts:
    base = OrderedDict if isinstance(value, OrderedDict) else dict
    return [*base.keys(value), *base.values(value)]


def _mapping(parts: Parts) -> dict[Any, Any]:
    half = len(parts) // 2
    return dict(zip(_keys(parts[:half]), parts[half:], strict=True))


def _fill_dict(value: Any, parts: Parts) -> None:
    content = _mapping(parts)
    dict.clear(value)
    dict.update(value, content)


def _fill_ordered(value: Any, parts: Parts) -> None:
    content = _mapping(parts)
    OrderedDict.clear(value)
    for key, item in content.items():
        OrderedDict.__setitem__(value, key, item)


def _fill_default(value: Any, parts: Parts) -> None:
    vars(defaultdict)["default_factory"].__set__(value, parts[0])
    _fill_dict(value, parts[1:])


def _fraction(cls: Any, parts: Parts) -> Any:
    if max(part.bit_length() for part in _typed(parts, int, int)) > MAX_FRACTION_BITS:
        raise CannotCross(f"a Fraction of more than {MAX_FRACTION_BITS} bits cannot cross")
    return Fraction.__new__(cls, *parts)


def _decimal(cls: Any, parts: Parts) -> Any:
    value = Decimal.__new__(cls, *_typed(parts, str))
    if abs(Decimal.adjusted(value)) > MAX_DECIMAL_EXPONENT:
        raise CannotCross(f"a Decimal with an exponent beyond {MAX_DECIMAL_EXPONENT} cannot cross")
    return value


def _pytz_zone(naive: Any, name: str, offset: dt.timedelta | None) -> Any:
    """pytz has an object for each offset that a zone has had. Its own list bounds the names."""
    zone = importlib.import_module("pytz").timezone(name)
    if offset is None or naive.replace(tzinfo=zone).utcoffset() == offset:
        return zone
    found = naive.replace(tzinfo=dt.timezone(offset)).astimezone(zone)
    return found.tzinfo if found.utcoffset() == offset else dt.timezone(offset)


def _moment(base: Any, *names: str) -> Kind:
    """A time or datetime. Its zone crosses as a fixed offset, or by name if it is ZoneInfo's or pytz's."""
    numbers = _fields(base, *names, "fold")

    def parts(value: Any) -> Parts:
        zone = value.tzinfo
        if type(zone).__name__ == "ZoneInfo" and zone.key:
            zone = zone.key
        elif type(zone).__module__.startswith("pytz") and getattr(zone, "zone", None):
            zone = zone.zone, value.utcoffset()
        elif zone is not None and type(zone) is not dt.timezone:
            offset = value.utcoffset()
            zone = None if offset is None else dt.timezone(offset, value.tzname() or "")
        return [*numbers(value), zone]

    def build(cls: Any, parts: Parts) -> Any:
        *given, fold, zone = _typed(parts, *[int] * (len(names) + 1), dt.timezone | str | tuple | None)
        if isinstance(zone, tuple):
            zone = _pytz_zone(base(*given), *_typed(zone, str, dt.timedelta | None))
        if isinstance(zone, str) and frames.ZONE.fullmatch(zone):
            from zoneinfo import ZoneInfo

            zone = ZoneInfo(zone)
        return base.__new__(cls, *given, zone, fold=fold)

    return Kind(base, parts, build)


class NumpyArray:
    """Stands for ``numpy.ndarray``, which is imported only once an array crosses."""


class NumpyScalar:
    """Stands for ``numpy.float64`` and its like."""


class NumpyDtype:
    """Stands for ``numpy.dtype``."""


class PandasFrame:
    """Stands for ``pandas.DataFrame``."""


class PandasSeries:
    """Stands for ``pandas.Series``."""


class PandasValue:
    """Stands for pandas' indexes, arrays, dtypes and scalars."""


def _array_parts(value: Any) -> Parts:
    if value.dtype.kind == "O":
        return [value.dtype.str, repr(value.shape), *value.flat, b""]
    if value.dtype.kind not in "biufcSUMm":
        raise CannotCross(f"a NumPy array of dtype {value.dtype} cannot cross")
    return [value.dtype.str, repr(value.shape), value.tobytes()]


def _array(cls: Any, parts: Parts) -> Any:
    import numpy

    dtype, shape, data = _typed([*parts[:2], parts[-1]], str, str, bytes)
    sizes = [int(size) for size in re.findall(r"\d{1,12}", shape[:1000])]
    if dtype == "|O":
        return numpy.fromiter(parts[2:-1], object).reshape(sizes)
    if not frames.DTYPE.fullmatch(dtype):
        raise TypeError("an unknown dtype")
    if dtype[1:] in ("U0", "S0"):
        return numpy.zeros((), dtype)
    return numpy.frombuffer(bytearray(data), dtype).reshape(sizes)


def _fill_array(value: Any, parts: Parts) -> None:
    content = _array(None, parts)
    if value.flags.writeable:
        if value.shape != content.shape:
            value.resize(content.shape, refcheck=value.size != content.size)
        value[...] = content


def _packed(cls: Any, parts: Parts) -> Any:
    return array.array(*_typed(parts, str, bytes))


def _stream(base: Any, content: type) -> Kind:
    """An in-memory file: its position, or None once it is closed, and its content."""

    def fill(value: Any, parts: Parts) -> None:
        position, data = _typed(parts, int | None, content)
        if position is None:
            value.close()
        elif not value.closed:
            value.seek(0)
            value.truncate()
            value.write(data)
            value.seek(min(position, len(data)))

    def build(cls: Any, parts: Parts) -> Any:
        fill(value := base(), parts)
        return value

    return Kind(
        base,
        lambda it: [None, content()] if it.closed else [it.tell(), it.getvalue()],
        build,
        fill,
        binary=True,
    )


def _view(name: str, parts: Callable[[Any], Parts], mapping: Callable[[Parts], dict[Any, Any]]) -> Kind:
    return Kind(type(getattr({}, name)()), parts, lambda cls, it: getattr(mapping(it), name)(), keyed=True)


_ALL = slice(None)
_CLOCK = ("hour", "minute", "second", "microsecond")
#: A subclass comes before its base. Types from SUBCLASSABLE on have no subclasses that cross as such.
KINDS = (
    Kind(list, list.copy, None, lambda it, parts: list.__setitem__(it, _ALL, parts)),
    Kind(tuple, lambda it: tuple.__getitem__(it, _ALL), lambda cls, parts: tuple.__new__(cls, parts)),
    Kind(OrderedDict, _mapping_parts, None, _fill_ordered, keyed=True),
    Kind(defaultdict, lambda it: [it.default_factory, *_mapping_parts(it)], None, _fill_default, keyed=True),
    Kind(Counter, _mapping_parts, None, _fill_dict, keyed=True),
    Kind(dict, _mapping_parts, None, _fill_dict, keyed=True),
    Kind(set, lambda it: [*set.__iter__(it)], None, lambda it, new: set.__init__(it, _keys(new)), keyed=True),
    Kind(
        frozenset,
        lambda it: [*frozenset.__iter__(it)],
        lambda cls, parts: frozenset.__new__(cls, _keys(parts)),
        keyed=True,
    ),
    Kind(
        frozendict,
        lambda it: [*frozendict.keys(it), *frozendict.values(it)],
        lambda cls, parts: frozendict.__new__(cls, _mapping(parts)),
        keyed=True,
    ),
    Kind(
        deque,
        lambda it: [it.maxlen, *deque.__iter__(it)],
        None,
        lambda it, parts: deque.__init__(it, parts[1:], *_typed(parts[:1], int | None)),
    ),
    Kind(
        bytearray,
        lambda it: [bytes(memoryview(it))],
        None,
        lambda it, parts: bytearray.__setitem__(it, _ALL, *_typed(parts, bytes)),
        binary=True,
    ),
    Kind(int, lambda it: [int.__int__(it)], _new(int, int)),
    Kind(float, lambda it: [float.__float__(it)], _new(float, float)),
    Kind(str, lambda it: [str.__str__(it)], _new(str, str)),
    Kind(bytes, lambda it: [bytes(memoryview(it))], _new(bytes, bytes)),
    Kind(complex, _fields(complex, "real", "imag"), _new(complex, float, float)),
    Kind(Decimal, lambda it: [Decimal.__str__(it)], _decimal),
    Kind(Fraction, _fields(Fraction, "numerator", "denominator"), _fraction),
    _moment(dt.datetime, "year", "month", "day", *_CLOCK),
    _moment(dt.time, *_CLOCK),
    Kind(dt.date, _fields(dt.date, "year", "month", "day"), _new(dt.date, int, int, int)),
    Kind(
        dt.timedelta,
        _fields(dt.timedelta, "days", "seconds", "microseconds"),
        _new(dt.timedelta, int, int, int),
    ),
    Kind(dt.timezone, lambda it: it.__getinitargs__(), lambda cls, parts: dt.timezone(*parts)),
    Kind(range, _fields(range, "start", "stop", "step"), _new(range, int, int, int)),
    Kind(slice, _fields(slice, "start", "stop", "step"), lambda cls, parts: slice(*parts)),
    Kind(PurePosixPath, lambda it: [str(it)], lambda cls, parts: PurePosixPath(*_typed(parts, str))),
    Kind(ChainMap, lambda it: it.maps, lambda cls, parts: ChainMap(*parts)),
    Kind(types.MappingProxyType, lambda it: [dict(it)], _new(types.MappingProxyType, dict)),
    Kind(
        types.SimpleNamespace,
        lambda it: [tuple(vars(it).items())],
        lambda cls, parts: types.SimpleNamespace(**{k: v for k, v in parts[0] if not k.startswith("_")}),
    ),
    _view("keys", list, lambda parts: dict.fromkeys(_keys(parts))),
    _view("values", list, lambda parts: dict(enumerate(parts))),
    _view("items", lambda it: _mapping_parts(dict(it)), _mapping),
    Kind(
        array.array,
        lambda it: [it.typecode, it.tobytes()],
        _packed,
        lambda it, parts: it.__setitem__(_ALL, _packed(None, parts)),
        binary=True,
    ),
    _stream(io.StringIO, str),
    _stream(io.BytesIO, bytes),
    Kind(NumpyArray, _array_parts, _array, _fill_array, binary=True),
    Kind(
        NumpyScalar,
        lambda it: _array_parts(sys.modules["numpy"].asarray(it)),
        lambda cls, parts: _array(cls, parts)[()],
    ),
    Kind(
        NumpyDtype,
        lambda it: _array_parts(sys.modules["numpy"].zeros(0, it)),
        lambda cls, parts: _array(cls, parts).dtype,
    ),
    Kind(PandasFrame, frames.table_parts, frames.build_frame, frames.fill_table, same=frames.is_same),
    Kind(PandasSeries, frames.table_parts, frames.build_series, frames.fill_table, same=frames.is_same),
    Kind(PandasValue, frames.value_parts, frames.build_value),
)
CODES = {kind.type: code for code, kind in enumerate(KINDS)}
SUBCLASSABLE = CODES[dt.timezone]


def library_code(cls: type) -> int | None:
    """The kind of one of NumPy's or pandas' own types."""
    package = str(cls.__module__).partition(".")[0]
    if package not in ("numpy", "pandas") or (library := sys.modules.get(package)) is None:
        return None
    if package == "numpy":
        kinds = {library.generic: NumpyScalar, library.dtype: NumpyDtype}
        kind = (
            NumpyArray
            if cls is library.ndarray
            else next((kinds[it] for it in kinds if issubclass(cls, it)), None)
        )
    else:
        tables = {library.DataFrame: PandasFrame, library.Series: PandasSeries}
        kind = tables.get(cls) or (PandasValue if frames.crosses_as_a_value(cls) else None)
    return kind and CODES[kind]


def innermost_first(value: tuple[Any, ...], most: int) -> list[tuple[Any, ...]]:
    """A tuple and the tuples in it, each after all those that it holds."""
    order, pending = [], [value]
    while pending:
        order.append(pending.pop())
        pending += [it for it in tuple.__iter__(order[-1]) if issubclass(type(it), tuple)]
        if len(order) > most:
            raise CannotCross(f"more than {most:,} nested tuples cannot cross at once")
    return order[::-1]


def base_code(cls: type) -> int | None:
    """The kind that ``cls`` is a subclass of."""
    for base in cls.__mro__:
        if CODES.get(base, SUBCLASSABLE) < SUBCLASSABLE:
            return CODES[base]
    return None
