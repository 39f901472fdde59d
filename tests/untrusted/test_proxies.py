"""Objects, exceptions and callbacks: what stays on its own side."""

import abc
import asyncio
import collections.abc
import copy
import dataclasses
import functools
import gc
import inspect
import io
import json
import re
import threading
import traceback
from unittest import mock

import pytest

from pytest_jail import Jail
from pytest_jail.remote.errors import CannotCross

SOURCE = '''
"""A module."""
import abc, asyncio, concurrent.futures, contextlib, dataclasses, enum, functools, json
import sys, warnings, weakref

class Shape(abc.ABC):
    sides = 0
    @abc.abstractmethod
    def area(self): pass
class Square(Shape):
    """Four equal sides."""
    sides = 4
    def __init__(self, side=1): self.side = side
    @property
    def area(self): return self.side ** 2
    @classmethod
    def unit(cls): return cls(1)
    def __repr__(self): return f"Square({self.side})"

@functools.total_ordering
@dataclasses.dataclass(frozen=True)
class Vector:
    x: int
    y: int
    def __add__(self, other): return Vector(self.x + other.x, self.y + other.y)
    def __mul__(self, k): return Vector(self.x * k, self.y * k)
    __rmul__ = __mul__
    def __abs__(self): return (self.x ** 2 + self.y ** 2) ** 0.5
    def __lt__(self, other): return abs(self) < abs(other)

class Bag:
    def __init__(self, *items): self._items = list(items)
    def __len__(self): return len(self._items)
    def __iter__(self): return iter(self._items)
    def __getitem__(self, index): return self._items[index]
    def __setitem__(self, index, item): self._items[index] = item

class Colour(enum.Enum):
    RED = 1
    GREEN = 2

class BankError(Exception): pass
class Overdrawn(BankError, ValueError):
    def __init__(self, amount):
        super().__init__(f"short by {amount}")
        self.amount = amount

def withdraw(amount): raise Overdrawn(amount)
def fail(code): exec(code)
def apply(function, *args, **kwargs): return function(*args, **kwargs)
def in_threads(function, items):
    with concurrent.futures.ThreadPoolExecutor(4) as pool: return list(pool.map(function, items))
def attempt(function, kind):
    try: return function()
    except kind as error: return error.args
def take(count, items): return [item for _, item in zip(range(count), items)]
def echoes():
    heard = None
    try:
        while True: heard = yield heard
    except KeyError: return "done"
@contextlib.contextmanager
def ignoring(kind):
    try: yield "inside"
    except kind: pass
async def double(x):
    await asyncio.sleep(0)
    return 2 * x
async def ticks():
    yield 1
    yield 2
class Pipe:
    def __init__(self): self.queue = asyncio.Queue()
    async def get(self): return await self.queue.get()
    async def put(self, item): await self.queue.put(item)
def greet():
    print("Hello,", input("Name? "))
    print("bye", file=sys.stderr)
def warn(): warnings.warn("old", DeprecationWarning)
def helper(): return "real"
def uses_helper(a, b=2): return helper()
alive = weakref.WeakSet()
def tracked():
    alive.add(square := Square())
    return square
def count_alive(): return len(alive)
NOTHING = object()
'''


@pytest.fixture(scope="module")
def it():
    with Jail() as jail:
        yield jail.load("solution", source=SOURCE)


def test_classes_instances_and_attributes(it):
    square = it.Square(side=3)
    square.side += 1
    assert (square.area, it.Square.sides, it.Square.unit().side, vars(square)) == (16, 4, 1, {"side": 4})
    assert type(square) is it.Square and isinstance(square, it.Shape) and not isinstance(square, it.Bag)
    assert issubclass(it.Square, it.Shape) and "area" in dir(square)
    assert (repr(square), it.Square.__name__) == ("Square(4)", "Square")
    assert (it.Square.__doc__, it.__doc__) == ("Four equal sides.", "A module.")
    assert it.apply(lambda same: same, square) is square and copy.deepcopy(square) is not square
    assert not callable(square) and not isinstance(square, collections.abc.Iterable)
    assert it.NOTHING is it.NOTHING and str(inspect.signature(it.uses_helper)) == "(a, b=2)"
    with pytest.raises(AttributeError):
        square.area = 1
    del square.side
    assert not hasattr(square, "side")


def test_what_tests_ask_about_a_design(it):
    assert (
        issubclass(it.Shape, abc.ABC) and inspect.isabstract(it.Shape) and not inspect.isabstract(it.Square)
    )
    assert inspect.isclass(it.Bag) and inspect.isfunction(it.helper) and isinstance(it.Square.area, property)
    functions = (it.helper, it.echoes, it.double)
    assert [*map(inspect.isgeneratorfunction, functions)] == [False, True, False]
    assert [*map(inspect.iscoroutinefunction, functions)] == [False, False, True]
    assert it.apply(getattr, re.compile("a+", re.I), "match")("AAb").group() == "AA"


def test_operators_and_dataclasses(it):
    vector = it.Vector
    assert vector(1, 2) + 2 * vector(1, 1) == vector(3, 4) != vector(4, 3)
    assert abs(vector(3, 4)) == 5 and sorted([vector(2, 2), vector(1, 1)])[0].x == 1
    assert it.apply(dict.fromkeys, [vector(1, 2)]) == {vector(1, 2): None}
    assert it.apply(set, [vector(1, 2), vector(1, 2), vector(0, 0)]) == {vector(0, 0), vector(1, 2)}
    assert dataclasses.asdict(dataclasses.replace(vector(1, 2), y=5)) == {"x": 1, "y": 5}
    with pytest.raises(dataclasses.FrozenInstanceError):
        vector(1, 2).x = 3


def test_containers_enums_and_generators(it):
    bag = it.Bag(1, 2, 3)
    bag[0] = 9
    assert (len(bag), list(bag), bag[1:], 2 in bag, 7 in bag, bool(it.Bag())) == (
        3,
        [9, 2, 3],
        [2, 3],
        1,
        0,
        0,
    )
    assert [colour.name for colour in it.Colour] == ["RED", "GREEN"]
    assert it.Colour["RED"] is it.Colour(1) is it.Colour.RED and it.Colour.RED != 1
    generator = it.echoes()
    assert inspect.isgenerator(generator) and next(generator) is None and generator.send(5) == 5
    with pytest.raises(StopIteration) as stop:
        generator.throw(KeyError())
    assert stop.value.value == "done"


def test_a_context_manager_can_swallow_an_error_but_not_a_failed_assertion(it):
    with it.ignoring(KeyError) as word:
        raise KeyError(word)
    with pytest.raises(IndexError), it.ignoring(KeyError):
        raise IndexError
    with pytest.raises(AssertionError), it.ignoring(BaseException):
        raise AssertionError


def test_coroutines(it):
    async def main():
        pipe = it.Pipe()
        got, _ = await asyncio.gather(pipe.get(), pipe.put("x"))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pipe.get(), 0.02)
        return got, [tick async for tick in it.ticks()], await it.double(2)

    assert asyncio.run(main()) == ("x", [1, 2], 4)
    assert asyncio.run(it.double(4)) == 8


def test_exceptions_bring_their_type_arguments_and_traceback(it):
    with pytest.raises(it.BankError, match=r"^short by 5$") as caught:
        it.withdraw(5)
    assert type(caught.value) is it.Overdrawn and isinstance(caught.value, ValueError)
    assert caught.value.amount == 5
    text = "".join(traceback.format_exception(caught.value))
    assert 'solution.py", line' in text and "raise Overdrawn(amount)" in text
    with pytest.raises(KeyError) as caught:
        it.fail("raise KeyError(1, [2]) from OSError()")
    assert (type(caught.value), caught.value.args) == (KeyError, (1, [2]))
    assert type(caught.value.__cause__) is OSError
    with pytest.raises(FileNotFoundError, match="nowhere"):
        it.fail("open('nowhere')")
    with pytest.raises(json.JSONDecodeError) as caught:
        it.fail("json.loads('[1')")
    assert caught.value.pos == 2


def test_callbacks(it):
    class Mine(LookupError):
        pass

    def throw():
        raise mine

    mine, spy = Mine("x"), mock.Mock(return_value=3)
    assert it.apply(spy, 1, key=[2]) == 3
    spy.assert_called_once_with(1, key=[2])
    assert it.apply(lambda: it.apply(lambda: it.Square(2).area)) == 4
    assert it.in_threads(lambda x: it.apply(abs, -x), range(40)) == list(range(40))
    assert it.attempt(throw, LookupError) == it.attempt(throw, Mine) == ("x",)
    with pytest.raises(AttributeError, match="can only be called"):
        it.apply(getattr, functools.partial(abs), "func")
    assert it.take(2, iter("abc")) == ["a", "b"]
    with pytest.raises(Mine) as caught:
        it.apply(throw)
    assert caught.value is mine


def test_the_callers_threads_take_turns(it):
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: [it.apply(abs, -n) for _ in range(50)]}))
        for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [n] * 50 for n in range(4)}


def test_the_console(it, capsys, monkeypatch):
    with pytest.raises(EOFError):
        it.greet()
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("Ada\n"))
    it.greet()
    assert capsys.readouterr() == ("Name? Hello, Ada\n", "bye\n")
    with mock.patch("builtins.input", return_value="Bo") as asked, mock.patch("builtins.print") as printed:
        it.greet()
    asked.assert_called_once_with("Name? ")
    assert printed.call_args_list == [mock.call("Hello,", "Bo"), mock.call("bye", file=mock.ANY)]
    with pytest.warns(DeprecationWarning, match="old"):
        it.warn()


def test_a_modules_global_can_be_patched(it):
    with mock.patch.object(it, "helper", return_value="fake"):
        assert it.uses_helper(1) == "fake"
    assert it.uses_helper(1) == "real"


def test_an_object_is_freed_once_its_proxy_is(it):
    for _ in range(500):
        it.tracked()
    gc.collect()
    assert it.count_alive() < 100


def test_extending_a_class_or_mixing_jails_says_why_not(it, load):
    with pytest.raises(CannotCross, match="cannot extend a class of the untrusted module"):

        class Cube(it.Square):
            pass

    with pytest.raises(CannotCross, match="belongs to another jail"):
        load("def f(x): pass").f(it.Square())
