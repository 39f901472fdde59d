"""pandas' frames, series, indexes, arrays, dtypes and scalars, as a flat list of parts.

A column is the bytes of its memory, or its strings joined. Only a column of other objects has a part for
each cell. Parts may be hostile, so they reach only constructors that check them, and no parser.
"""

import datetime as dt
import importlib
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any
lazy from zoneinfo import ZoneInfo

from pytest_jail.remote.errors import CannotCross

#: Rows need no bytes if there is no column, and an empty string needs one.
_MOST_ROWS, _MOST_TEXTS = 64 << 20, 20_000_000
DTYPE = re.compile(r"[<>|][biufcSUMm]\d+(\[\w+\])?")
ZONE = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}")
_FREQUENCY = re.compile(r"-?\d{0,9}[A-Za-z]{1,6}(-\w{1,6}){0,2}")
_MASKED = re.compile(r"U?Int(8|16|32|64)|Float(32|64)|boolean")
_Parts = Iterator[Any]


class _Library:
    """It is imported at its first use. freezegun's search of every module would set off a lazy import."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


np, pd = _Library("numpy"), _Library("pandas")


def _column(values: Any) -> _Parts:
    dtype = values.dtype
    if isinstance(values, pd.arrays.NumpyExtensionArray) and not isinstance(dtype, pd.StringDtype):
        yield from _column(values.to_numpy())
    elif isinstance(dtype, np.dtype) and dtype.kind == "O":
        cells = np.asarray(values).tolist()
        is_text = {str}.issuperset(map(type, cells))
        yield from _texts(cells) if is_text else ("objects", len(cells), *cells)
    elif isinstance(dtype, np.dtype) and DTYPE.fullmatch(dtype.str):
        yield from ("numpy", dtype.str, np.ascontiguousarray(values).view("u1").data)
    elif isinstance(dtype, pd.StringDtype):
        yield from ("string", dtype.storage, dtype.na_value is pd.NA)
        yield from _strings(np.asarray(values, object))
    elif _MASKED.fullmatch(dtype.name):
        yield from ("masked", dtype.name, values.isna().tobytes())
        yield from _column(values.to_numpy(dtype.numpy_dtype, na_value=0))
    elif isinstance(dtype, pd.CategoricalDtype):
        yield from ("category", bool(dtype.ordered), *_index(values.categories), *_column(values.codes))
    elif isinstance(dtype, pd.DatetimeTZDtype):
        yield from ("zoned", _zone(dtype.tz), *_column(values.tz_convert(None)))
    elif isinstance(dtype, pd.PeriodDtype):
        yield from ("period", values.freqstr, *_column(values.asi8))
    elif isinstance(dtype, pd.IntervalDtype):
        yield from ("interval", values.closed, *_index(values.left), *_index(values.right))
    else:
        raise CannotCross(f"a pandas column of dtype {dtype} cannot cross")


def _strings(cells: Any) -> _Parts:
    """The places of the missing ones, and the others."""
    try:
        parts, missing = [*_texts(cells.tolist())], np.zeros(0, "<i8")
    except TypeError:
        is_missing = pd.isna(cells)
        parts, missing = [*_texts(np.where(is_missing, "", cells).tolist())], np.flatnonzero(is_missing)
    return iter((*_column(missing), *parts))


def _texts(cells: list[str]) -> _Parts:
    joined = "\0".join(cells)
    if cells and joined.count("\0") == len(cells) - 1:
        return iter(("texts", joined))
    return iter(("objects", len(cells), *cells))


def _zone(zone: Any) -> str | int:
    if (offset := zone.utcoffset(None)) is not None and not hasattr(zone, "key"):
        return int(offset.total_seconds())
    if not (name := getattr(zone, "key", None) or getattr(zone, "zone", None)):
        raise CannotCross(f"times in the zone {zone!r} cannot cross; use a ZoneInfo")
    return str(name)


def _index(index: Any) -> _Parts:
    if isinstance(index, pd.RangeIndex):
        yield from ("range", index.name, int(index.start), int(index.stop), int(index.step))
    elif isinstance(index, pd.MultiIndex):
        yield from ("levels", index.nlevels)
        for level, codes in zip(index.levels, index.codes, strict=True):
            yield from (*_index(level), *_column(codes))
    else:
        has_frequency = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
        yield from ("index", index.name, index.freqstr if has_frequency else None, *_column(index.array))


def _copied(parts: list[Any]) -> list[Any]:
    return [bytes(it) if type(it) is memoryview else it for it in parts]


def table_parts(value: Any) -> list[Any]:
    """Of a frame or a series."""
    return _copied(_table(value))


def _table(value: Any) -> list[Any]:
    parts = [len(value.attrs), *chain.from_iterable(value.attrs.items()), *_index(value.index)]
    if isinstance(value, pd.Series):
        return [*parts, value.name, *_column(value.array)]
    return [*parts, *_index(value.columns), *(part for _, it in value.items() for part in _column(it.array))]


def value_parts(value: Any) -> list[Any]:
    """Of anything else."""
    return _copied(_value(value))


def _value(value: Any) -> list[Any]:
    if value is pd.NA or value is pd.NaT:
        return [repr(value)]
    if isinstance(value, pd.Index):
        return ["Index", *_index(value)]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return ["array", *_column(value)]
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return ["dtype", *_column(pd.array([], value))]
    return ["scalar", *_column(pd.array([value]))]


def crosses_as_a_value(cls: type) -> bool:
    extensions = pd.api.extensions
    kinds = pd.Index, extensions.ExtensionArray, extensions.ExtensionDtype
    scalars = pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval, type(pd.NA), type(pd.NaT)
    return issubclass(cls, kinds) or cls in scalars


class _Reader:
    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._texts = iter(parts), 0

    def any(self) -> Any:
        return self.many(1)[0]

    def many(self, count: int) -> list[Any]:
        if len(taken := [*islice(self._parts, count)]) != count:
            raise ValueError("too few parts")
        return taken

    def next(self, *kinds: type) -> Any:
        if type(part := self.any()) not in kinds:
            raise TypeError("a part has the wrong type")
        return part

    def word(self, pattern: re.Pattern[str]) -> str:
        return _checked(pattern, self.next(str))

    def column(self) -> Any:
        match self.next(str):
            case "numpy":
                return np.frombuffer(dtype=self.word(DTYPE), buffer=self.next(bytes)).copy()
            case "objects":
                return np.fromiter(self.many(self.next(int)), object)
            case "texts":
                self._texts += (count := (joined := self.next(str)).count("\0") + 1)
                if self._texts > _MOST_TEXTS:
                    raise CannotCross(f"a frame with more than {_MOST_TEXTS:,} strings cannot cross")
                return np.fromiter(joined.split("\0"), object, count)
            case "string":
                dtype = pd.StringDtype(self.next(str), pd.NA if self.next(bool) else np.nan)
                missing, cells = self.column(), self.column()
                cells[missing] = dtype.na_value
                return pd.array(cells, dtype, copy=False)
            case "masked":
                dtype, mask = pd.api.types.pandas_dtype(self.word(_MASKED)), self.next(bytes)
                data = self.column().astype(dtype.numpy_dtype, casting="no")
                return dtype.construct_array_type()(data, np.frombuffer(mask, "u1") > 0)
            case "category":
                return pd.Categorical.from_codes(
                    ordered=self.next(bool), categories=self.index(), codes=self.column()
                )
            case "zoned":
                name = self.next(str, int)
                zone = (
                    ZoneInfo(_checked(ZONE, name))
                    if type(name) is str
                    else dt.timezone(dt.timedelta(seconds=name))
                )
                return pd.DatetimeIndex(self.numbers("M")).tz_localize("UTC").tz_convert(zone).array
            case "period":
                return pd.PeriodIndex.from_ordinals(
                    freq=self.word(_FREQUENCY), ordinals=self.numbers("i")
                ).array
            case "interval":
                return pd.arrays.IntervalArray.from_arrays(
                    closed=self.next(str), left=self.index(), right=self.index()
                )
        raise ValueError("an unknown column")

    def numbers(self, kind: str) -> Any:
        if not isinstance(values := self.column(), np.ndarray) or values.dtype.kind != kind:
            raise TypeError("a column of the wrong dtype")
        return values

    def index(self) -> Any:
        kind = self.next(str)
        if kind == "levels":
            levels, codes = zip(
                *[(self.index(), self.numbers("i")) for _ in range(self.next(int))], strict=True
            )
            return pd.MultiIndex(levels, codes, names=[it.name for it in levels])
        name = self.any()
        if kind == "range":
            if len(rows := range(self.next(int), self.next(int), self.next(int))) > _MOST_ROWS:
                raise CannotCross(f"more than {_MOST_ROWS:,} rows cannot cross")
            return pd.RangeIndex.from_range(rows, name)
        frequency, values = self.next(str, type(None)), self.column()
        index = pd.Index(values, values.dtype, name=name, copy=False, tupleize_cols=False)
        if frequency is not None:
            try:
                index.freq = _checked(_FREQUENCY, frequency)
            except ValueError:
                raise CannotCross("an index with a custom frequency cannot cross") from None
        return index

    def series(self, index: Any, name: object = None) -> Any:
        values = self.column()
        return pd.Series(values, index, values.dtype, name, copy=False)


def _checked(pattern: re.Pattern[str], text: str) -> str:
    if not pattern.fullmatch(text):
        raise ValueError("an unknown name")
    return text


def _build_table(parts: Sequence[Any], *, is_series: bool) -> Any:
    reader = _Reader(parts)
    attrs, index = reader.many(2 * reader.next(int)), reader.index()
    if is_series:
        value = reader.series(index, reader.any())
    else:
        names, rows = reader.index(), pd.RangeIndex(len(index))
        value = pd.DataFrame({place: reader.series(rows) for place in range(len(names))}, rows, copy=False)
        value.index, value.columns = index, names
    value.attrs = dict(zip(attrs[::2], attrs[1::2], strict=True))
    return value


def build_frame(cls: object, parts: Sequence[Any]) -> Any:
    return _build_table(parts, is_series=False)


def build_series(cls: object, parts: Sequence[Any]) -> Any:
    return _build_table(parts, is_series=True)


def fill_table(value: Any, parts: Sequence[Any]) -> None:
    if not is_same(value, parts):
        new = _build_table(parts, is_series=isinstance(value, pd.Series))
        type(value).__init__(value, new)
        value.attrs = new.attrs


def build_value(cls: object, parts: Sequence[Any]) -> Any:
    reader = _Reader(parts)
    kind = reader.next(str)
    if kind in ("<NA>", "NaT"):
        return pd.NA if kind == "<NA>" else pd.NaT
    if kind == "Index":
        return reader.index()
    values = pd.array(column := reader.column(), column.dtype, copy=False)
    return values if kind == "array" else values.dtype if kind == "dtype" else values[0]


def is_same(value: Any, parts: Sequence[Any]) -> bool:
    """Whether a frame or series has those parts. Nothing is copied, and no object's own ``==`` is asked."""

    def same(new: Any, old: Any) -> bool:
        if type(new) is memoryview:
            return type(old) is bytes and len(old) == len(new) and old.startswith(new)
        return new is old or (type(new) is type(old) and type(new) in (bytes, str, int) and new == old)

    return len(present := _table(value)) == len(parts) and all(map(same, present, parts, strict=True))
