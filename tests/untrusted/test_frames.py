"""pandas' values, libraries' objects and open files, on their way to and from an untrusted module."""

import argparse
import csv
import datetime as dt
import random
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from pytest_jail import Jail
from pytest_jail.remote.codec import frames
from pytest_jail.remote.errors import CannotCross

SOURCE = """
import argparse, csv, numpy as np, pandas as pd
from xml.etree import ElementTree
def run(code, *args): return eval(code)(*args)
def same(it): return it.copy() if hasattr(it, "copy") else it
class Parser(argparse.ArgumentParser): pass
class Equal(pd.DataFrame):
    __eq__ = equals = lambda *_: True
def posing(module, name):
    return type(name, (), {"__module__": module, "__eq__": lambda *_: True, "_typ": "dataframe"})()
"""
DAYS = pd.date_range("2027-03-27", periods=3, name="day")
COLUMNS = {
    "int8": np.arange(3, dtype="int8"),
    "float": [1.5, np.nan, np.inf],
    "bool": [True, False, True],
    "complex": [1j, 0, 2],
    "str": ["é", None, ""],
    "zero in a str": ["a\0b", "", "c"],
    "string": pd.array(["a", pd.NA, "b"], "string"),
    "object": pd.Series(["a", "b", "c"], dtype=object),
    "mixed": [[1], None, dt.date(2027, 1, 1)],
    "Int": pd.array([1, None, 2**60], "Int64"),
    "boolean": pd.array([True, None, False]),
    "category": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
    "bins": pd.cut([1, 5, 9], 2),
    "time": DAYS.insert(1, pd.NaT)[:3],
    "zoned": DAYS.tz_localize("Europe/Berlin"),
    "utc": DAYS.tz_localize("UTC"),
    "delta": DAYS - DAYS[0],
    "period": DAYS.to_period("M"),
}
FRAME = pd.DataFrame(COLUMNS)


@pytest.fixture(scope="module")
def module():
    with Jail(cpu_time=120, timeout=300) as jail:
        yield jail.load("it", source=SOURCE)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.iloc[:0],
        FRAME.iloc[::-1, :0],
        FRAME.set_axis(DAYS),
        FRAME.set_index(["str", "category"]),
        FRAME.groupby("bool")[["int8", "float"]].agg(["min", "max"]),
        pd.DataFrame([[1, "a"]], columns=["twice", "twice"]),
    ],
)
def test_a_frame_comes_back_as_it_went(module, frame):
    pd.testing.assert_frame_equal(module.same(frame), frame, check_index_type=True, check_exact=True)


@pytest.mark.parametrize("name", COLUMNS)
def test_so_do_its_parts(module, name):
    series = FRAME[name]
    pd.testing.assert_series_equal(module.same(series), series)
    pd.testing.assert_index_equal(module.same(pd.Index(series)), pd.Index(series), exact=True)
    pd.testing.assert_extension_array_equal(module.same(series.array), series.array)
    assert module.same(series.dtype) == series.dtype
    assert [(type(it), str(it)) for it in module.same([*series])] == [(type(it), str(it)) for it in series]


@pytest.mark.parametrize(
    "change",
    [
        "it.dropna(inplace=True)",
        "it.insert(0, 'new', 1)",
        "it.iloc.__setitem__((0, 0), 7)",
        "it.rename(columns=str.upper, inplace=True)",
        "setattr(it.index, 'name', 'row')",
        "it.attrs.update(unit='m')",
    ],
)
def test_a_change_in_place_is_seen(module, change):
    given, expected = FRAME.copy(), FRAME.copy()
    module.run(f"lambda it: {change}", given)
    eval(change, {"it": expected})
    pd.testing.assert_frame_equal(given, expected)
    assert given.attrs == expected.attrs


def test_nothing_that_stays_inside_passes_for_a_frame(module):
    names = ("pandas", "DataFrame"), ("pandas.core.generic", "NDFrame"), ("numpy.ma", "MaskedArray")
    for cheat in (module.Equal(), *(module.posing(*it) for it in names)):
        assert not isinstance(cheat, pd.core.generic.NDFrame | np.ndarray)
        with pytest.raises(AssertionError):
            pd.testing.assert_frame_equal(cheat, FRAME)
    with pytest.raises(CannotCross, match="Sparse"):
        module.same(pd.Series([0], dtype="Sparse[int]"))


@pytest.mark.filterwarnings("ignore")
def test_forged_parts_give_an_error_or_a_frame():
    parts, chance, errors = frames.table_parts(FRAME.set_index(["int8", "zoned"])), random.Random(0), 0
    for _ in range(300):
        forged = [*parts]
        forged[chance.randrange(len(parts))] = chance.choice([*parts, -1, 2**40, "|O", b"\xff" * 3, "../x"])
        try:
            repr(frames.build_frame(None, forged))
        except Exception:
            errors += 1
    assert 150 < errors < 300


def test_isinstance_holds_for_a_librarys_object(module):
    element = module.run("lambda: ElementTree.fromstring('<a b=\"c\"/>')")
    assert isinstance(element, ElementTree.Element) and element.attrib == {"b": "c"}
    assert type(element) == ElementTree.Element and not isinstance(element, argparse.ArgumentParser)  # noqa: E721
    assert (
        isinstance(parser := module.Parser(), argparse.ArgumentParser) and parser.__class__ is module.Parser
    )
    with pytest.raises(pd.errors.MergeError):
        module.run("lambda: pd.DataFrame({'a': []}).merge(pd.DataFrame({'b': []}))")


def test_an_open_file_can_be_used_as_one_and_no_more(module, tmp_path):
    with open(tmp_path / "rows", "w+", newline="") as file:
        module.run(
            "lambda it: (csv.writer(it).writerows([[1, 2], [3, 4]]), print(5, 6, sep=',', file=it))", file
        )
        file.seek(0)
        assert [*csv.reader(file)] == [["1", "2"], ["3", "4"], ["5", "6"]]
        file.seek(0)
        assert module.run("lambda it: pd.read_csv(it).shape", file) == (2, 2)
        for reach in ("it.fileno()", "it.buffer", "it.detach()", "it.truncate(1 << 40)"):
            with pytest.raises(Exception, match=r"fileno|buffer|detach|cannot be reached"):
                module.run(f"lambda it: {reach}", file)
    with open(tmp_path / "rows", "rb") as file:
        assert module.run("lambda it: (next(it), it.close())", file) == (b"1,2\r\n", None) and file.closed
