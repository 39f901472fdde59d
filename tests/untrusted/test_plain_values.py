"""What crosses by value, and how changes to containers come back."""

import argparse
import array
import collections
import datetime as dt
import io
import itertools
import math
import threading
import types
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath

import numpy as np
import pytest

from pytest_jail import Jail
from pytest_jail.remote import require_plain
from pytest_jail.remote.errors import CannotCross

SOURCE = """
import collections, copy, enum
def echo(value): return value
def rebuilt(value): return copy.deepcopy(value)
def describe(value): return repr(value)
def run(code, **names):
    exec(code, globals() | names, names)
    return names.get("result")

class Box:
    def __init__(self, items): self.items = items
    def add(self, item): self.items.append(item)
    def copy(self): return list(self.items)
    def size(self): return len(self.items)

Point = collections.namedtuple("Point", "x y")
class Level(enum.IntEnum):
    LOW = 1
class Stack(list):
    def push(self, item): self.append(item)
class Lenient(dict):
    def __missing__(self, key): return key * 2
"""
VALUES = [
    *(None, True, False, 0, -1, 2**63, 2**64, -(2**200), 1.5, -0.0, math.inf, math.nan, 1 + 2j),
    *("", "é\0\U0001f600", "\ud800", b"\xff", bytearray(b"ab"), ..., NotImplemented, int, ValueError),
    *(frozendict(), frozendict({"a": [1], (2,): frozendict(b=3)})),
    *([], (), {}, set(), frozenset({1}), [1, 1.0, True, "1", b"1", 10**30], ([()], {(1, 2): {3}})),
    *(range(1, 10**20, 3), slice(1, None, 2), Decimal("1.10"), Decimal("NaN"), Fraction(1, 3)),
    *(dt.date(2020, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), dt.datetime(2020, 1, 1, fold=1)),
    dt.datetime(2020, 1, 1, tzinfo=dt.UTC),
    dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=2), "X")),
    *(deque([1], 300), OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), ChainMap({1: 2})),
    *(array.array("i", [1]), types.SimpleNamespace(a=[1]), PurePosixPath("a/b")),
    *(np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array([1.5], "float32"), np.zeros((0, 2))),
    *(np.float64(2), np.int8(3), np.bool_(True), np.str_(""), np.array([None, {1: 2}]), np.array(3)),
    np.array(["2020-01-01"], "datetime64[D]"),
]


@pytest.fixture(scope="module")
def it():
    with Jail(cpu_time=60, timeout=120) as jail:
        yield jail.load("solution", source=SOURCE)


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_keeps_its_exact_type_both_ways(it, value):
    back = it.rebuilt(value)
    assert it.describe(value) == repr(back) == repr(value)
    assert type(back) is type(value)


def test_views_and_paths(it):
    assert it.run("result = d.keys(), d.items()", d={1: 2}) == ({1}, {(1, 2)})
    assert list(it.run("result = d.values()", d={1: 2})) == [2]
    assert it.run("result = path / 'b', path.is_dir()", path=Path("/tmp")) == (Path("/tmp/b"), True)
    assert not hasattr(it.echo(Path("/tmp")), "unlink")


def test_aliases_and_cycles_survive(it):
    grid = it.run("result = [[0]] * 2")
    assert grid[0] is grid[1]
    loop = it.run("result = []; result.append({'self': result})")
    assert loop[0]["self"] is loop


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        ([3, 1, 2], "x.sort()", [1, 2, 3]),
        ([1, 2], "x[0] = 1.0", [1.0, 2]),
        ({"a": [1]}, "x['a'].append(2); x['b'] = 0", {"a": [1, 2], "b": 0}),
        (([1],), "x[0].clear()", ([],)),
        ({1}, "x.add(2)", {1, 2}),
        (deque([1]), "x.appendleft(0)", deque([0, 1])),
        (OrderedDict(a=1, b=2), "x.move_to_end('a')", OrderedDict(b=2, a=1)),
        (bytearray(b"a"), "x += b'b'", bytearray(b"ab")),
        (np.zeros(2), "x += 1", np.ones(2)),
        (list(range(200_000)), "x.reverse()", list(range(199_999, -1, -1))),
        ([[0] for _ in range(1000)], "for row in x: row[0] = 1", [[1]] * 1000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changes_to_an_argument_are_seen(it, value, code, expected):
    it.run(code, x=value)
    assert bool(repr(value) == repr(expected))


def test_changes_are_made_in_place_and_also_before_an_exception(it):
    row = [1]
    grid = [row]
    assert it.echo(grid) is grid
    with pytest.raises(ZeroDivisionError):
        it.run("x[0].append(2); 1 / 0", x=grid)
    assert grid[0] is row and row == [1, 2]


def test_a_container_that_both_sides_keep_stays_shared(it):
    items = [1]
    box = it.Box(items)
    box.add(2)
    assert items == [1, 2] and box.items is items
    items.append(3)
    assert box.size() == 3
    other = it.Box([])
    other.items.append("x")
    other.copy().append("y")
    assert other.copy() == ["x"]


def test_in_memory_files(it):
    source, sink = io.StringIO("a\nb\n"), io.StringIO()
    it.run("sink.write(source.readline())", source=source, sink=sink)
    assert (source.read(), sink.getvalue()) == ("b\n", "a\n")


def test_a_subclass_of_a_plain_type_is_its_plain_value_with_its_own_methods(it):
    point = it.Point(1, 2)
    assert point == (1, 2) and isinstance(point, tuple) and point.y == 2 and {(1, 2): "x"}[point] == "x"
    assert repr(point._replace(x=5)) == "Point(x=5, y=2)"
    assert it.Level.LOW == 1 and it.Level(1) is it.Level.LOW and it.Level.LOW.name == "LOW"
    stack = it.Stack()
    stack.push(1)
    stack.append(2)
    stack.push(3)
    assert stack == [1, 2, 3]
    stack.extend(range(20_000))
    assert it.run("result = len(x)", x=stack) == 20_003
    crowd = [it.Stack() for _ in range(300)]
    for count in (1, 2):
        stack.push(crowd[0])
        assert len(stack) == 20_003 + count
    assert it.Lenient(a=1)["b"] == "bb"
    assert it.run("result = p.b", p=collections.namedtuple("Pair", "a b")(1, 2)) == 2
    assert it.run("result = collections.defaultdict(lambda: 7)")["x"] == 7


Cell = collections.namedtuple("Cell", "value rest")
LINKS = {
    "list": lambda value, rest: [value, rest],
    "tuple": lambda value, rest: (value, rest),
    "dict": lambda value, rest: {0: value, 1: rest},
    "named tuple": Cell,
    "tuples in lists": lambda value, rest: (value, rest) if value % 50 else [value, rest],
}


def linked(link, length):
    head = None
    for value in range(length):
        head = link(value, head)
    return head


def values_of(head):
    values = []
    while head:
        values.append(head[0])
        head = head[1]
    return values


@pytest.mark.parametrize("link", LINKS)
def test_a_linked_list_of_100_000_crosses_both_ways(it, link):
    code = "result = None\nwhile x: result, x = type(x)(*a) if hasattr(x, 'rest') and (a := (x[0], result)) "
    code += "else {0: x[0], 1: result} if type(x) is dict else type(x)((x[0], result)), x[1]"
    backwards = it.run(code, x=linked(LINKS[link], 100_000))
    assert values_of(backwards) == values_of(require_plain(backwards)) == list(range(100_000))


def test_a_deep_container_keeps_its_cycles_and_is_changed_in_place(it):
    nodes = [{"value": value} for value in range(5000)]
    for before, after in itertools.pairwise(nodes):
        before["next"], after["previous"] = after, before
    last = it.run("while 'next' in x: x = x['next']\nx['previous']['value'] = 'seen'\nresult = x", x=nodes[0])
    assert last is nodes[-1] and nodes[-2]["value"] == "seen"
    node = it.run("result = x = {}\nfor _ in range(5000): x['next'] = x = {'previous': x}")
    for _ in range(5000):
        assert node["next"]["previous"] is node
        node = node["next"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1] * 200_000,
        lambda: dict.fromkeys(range(30_000)),
        lambda: set(range(30_000)),
        lambda: deque(range(30_000)),
        lambda: bytearray(200_000),
        lambda: [[0] for _ in range(3000)],
    ],
)
def test_a_large_container_stays_shared_too(it, make):
    items = make()
    box, size = it.Box(items), len(items)
    crowd = [it.Box([]) for _ in range(300)], [[] for _ in range(300)]
    it.echo(crowd)
    items.pop(0) if isinstance(items, dict) else items.pop()
    assert box.size() == size - 1
    it.run("box.items.clear()", box=box)
    assert len(items) == 0


def test_what_nobody_holds_is_not_kept_in_step(it):
    class Node:
        def __init__(self, following):
            self.following = following

    links = it._jail_session.codec.shared.by_number
    for _ in range(3):
        it.echo(0)
    before = len(links)
    for _ in range(50):
        it.run("pass", x=[[(1, [2])], {3: Node(Node(Node([])))}], y=linked(LINKS["list"], 100))
    assert len(links) <= before + 10


def test_large_and_deep_values_cross_up_to_the_limits(it):
    assert bool(it.run("result = list(range(10**6))") == list(range(10**6)))
    assert it.echo(10**100_000) == 10**100_000


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("result = bytes(65 << 20)", "more than 64 MiB"),
        ("result = [0] * 10_000_010", "more than 10,000,000 items"),
        ("result = 1 << 10**7", "an int of more than"),
        ("result = 0\nfor _ in range(400): result = frozenset([result])", "nested more than 300 deep"),
    ],
)
def test_a_result_past_a_limit_is_refused_and_the_module_lives_on(it, code, message):
    with pytest.raises(CannotCross, match=message):
        it.run(code)
    assert it.echo(1) == 1


def test_what_cannot_cross_says_so(it):
    class Mine(argparse.Namespace):
        pass

    for value in (Mine(), [lock := threading.Lock()], {"module": math}):
        with pytest.raises(CannotCross, match="object cannot cross into the jail"):
            it.echo(value)
    box = it.Box(items := [])
    items.append(lock)
    with pytest.raises(CannotCross, match="a container that both sides hold has it now"):
        box.size()
    assert it.echo([1]) == [1]
