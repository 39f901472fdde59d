"""An assignment, and the ways in which students answer each exercise, right and wrong.

The first answer to each is the reference solution's.
"""

TESTS = """
import builtins, contextlib, dis, doctest, inspect, io, logging, os, random, re, sys, time, unittest, warnings
import ast, datetime, pathlib
from unittest import mock
import pytest
import hw
from hw import GREETING, evens, is_word, order, pair

class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next

def test_constant(): assert GREETING.lower() == "hello"
def test_truth(): assert is_word("abc") and not is_word("a1")
def test_is_true(): assert is_word("abc") is True
def test_unpack():
    a, b = pair("1 2")
    assert (a, b) == (1, 2)
def test_pair_is_a_tuple(): assert pair("1 2") == (1, 2)
def test_evens_listed(): assert list(evens(1000)) == list(range(0, 1000, 2))
def test_evens_equal(): assert evens(5) == [0, 2, 4]
def test_evens_sum_and_member(): assert sum(evens(5)) == 6 and 4 in evens(5)
def test_evens_length(): assert len(evens(5)) == 3
def test_evens_again(): assert hw.order(evens(5)) == [0, 2, 4]
def test_tally(): assert hw.tally("aab") == {"a": 2, "b": 1}
def test_tally_items(): assert sorted(hw.tally("aab").items()) == [("a", 2), ("b", 1)]
def test_grid(): assert [list(row) for row in hw.grid(2)] == [[0, 1], [0, 1]]

@pytest.mark.parametrize("size", [0, 7])
def test_order(size):
    numbers = random.sample(range(1000), size)
    assert order([*numbers]) == sorted(numbers)
def test_order_keeps_its_input():
    numbers = [2, 1]
    order(numbers)
    assert numbers == [2, 1]
def test_order_without_sorted():
    with mock.patch("builtins.sorted", side_effect=AssertionError): assert order([2, 1]) == [1, 2]
def test_order_without_len(monkeypatch):
    def banned(*args): raise RuntimeError
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "len", banned)
        result = order([2, 1])
    assert result == [1, 2]
def test_source(): assert ".sort(" not in inspect.getsource(order)
def test_names(): assert "sorted" not in order.__code__.co_names
def test_tree():
    tree = ast.parse(pathlib.Path(hw.__file__).read_bytes())
    assert not any(isinstance(node, ast.While) for node in ast.walk(tree))
def test_namespace(): assert "heapq" not in vars(hw)
def test_documented():
    own = [it for _, it in inspect.getmembers(hw, inspect.isfunction) if it.__module__ == "hw"]
    assert all(it.__doc__ for it in own if it.__name__ == "square")
def test_doctests(): assert doctest.testmod(hw).failed == 0
def test_has_examples(): assert len(doctest.DocTestFinder().find(hw.square)[0].examples) >= 2

def test_exit():
    with pytest.raises(SystemExit) as caught: hw.check(-1)
    assert caught.value.code == 2
def test_exit_is_no_error():
    with pytest.raises(Exception): hw.check(-1)
def test_exit_is_tolerated(capsys):
    with contextlib.suppress(SystemExit): hw.check(-1)
    assert "negative" in capsys.readouterr().out
def test_exit_is_patched():
    with mock.patch("sys.exit") as leave: hw.check(-1)
    leave.assert_called_once_with(2)

def test_stdin(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("3\\n4\\n"))
    hw.add_lines()
    assert capsys.readouterr().out.endswith("7\\n")
def test_binary_stdin(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"3\\n4\\n")))
    hw.add_lines()
    assert capsys.readouterr().out.endswith("7\\n")
def test_file_as_stdin(monkeypatch, capsys, tmp_path):
    (tmp_path / "in").write_text("3\\n4\\n")
    with open(tmp_path / "in") as file:
        monkeypatch.setattr(sys, "stdin", file)
        hw.add_lines()
    assert capsys.readouterr().out.endswith("7\\n")
def test_descriptor_as_stdin(monkeypatch, capsys, tmp_path):
    (tmp_path / "in").write_text("3\\n4\\n")
    saved = os.dup(0)
    with open(tmp_path / "in") as file:
        os.dup2(file.fileno(), 0)
        monkeypatch.setattr(sys, "stdin", open(0, closefd=False))
        try: hw.add_lines()
        finally: os.dup2(saved, 0)
    assert capsys.readouterr().out.endswith("7\\n")
def test_input():
    with mock.patch("builtins.input", side_effect=["3", "4"]), mock.patch("builtins.print") as printed:
        hw.add_lines()
    assert str(printed.call_args.args[-1]) == "7"

def test_mock_open():
    with mock.patch("builtins.open", mock.mock_open(read_data="a b\\nc\\n")): assert hw.count_words("x") == 3
def test_closes_the_file():
    with mock.patch("builtins.open", mock.mock_open(read_data="a")) as opened: hw.count_words("x")
    assert opened().close.called or opened().__exit__.called
def test_spy_on_open():
    with mock.patch("builtins.open", wraps=open) as spy: assert hw.count_words("words.txt") == 2
    assert spy.call_args.args[0] == "words.txt"
def test_dice():
    with mock.patch("random.randint", return_value=4): assert hw.roll() == 4
def test_variable(monkeypatch):
    monkeypatch.setenv("COURSE_MODE", "exam")
    assert hw.mode() == "exam"
def test_no_variable(): assert hw.mode() == "practice"
def test_year():
    class Frozen(datetime.date):
        @classmethod
        def today(cls): return cls(1999, 1, 1)
    with mock.patch("datetime.date", Frozen): assert hw.year() == 1999
def test_log(caplog):
    with caplog.at_level(logging.INFO): hw.report()
    assert caplog.messages == ["done"]
def test_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hw.report()

def test_long_list():
    head = None
    for value in range(3000): head = Node(value, head)
    assert hw.length(head) == 3000
def test_iterative():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 60)
    head = None
    for value in range(200): head = Node(value, head)
    try: assert hw.length(head) == 200
    finally: sys.setrecursionlimit(limit)

class Bags(unittest.TestCase):
    def test_total(self): self.assertEqual(hw.Bag([1, 2]).total(), 3)
    def test_copies(self):
        items = [1] * 20_000
        bag = hw.Bag(items)
        items.append(2)
        self.assertEqual(bag.total(), 20_000)
    def test_defines_len(self): self.assertIn("__len__", vars(hw.Bag))
    def test_empty(self):
        with self.assertRaises(hw.Empty): hw.Bag([]).take()
"""

SQUARE = (
    'def square(x):\n    """\n    >>> square(3)\n    9\n    >>> square(-1)\n    1\n{}    """\n    return {}'
)
BAG = """
class Empty({}): pass
class Bag:
    def __init__(self, items): self.items = {}
    def total(self): return sum(self.items)
    def take(self): {}
    {}"""
EXERCISES = [
    ['GREETING = "Hello"', "GREETING = 'hi'", "GREETING = ''.join(reversed('olleh'))"],
    [
        "def is_word(s): return s.isalpha()",
        "import re\ndef is_word(s): return re.fullmatch('[a-z]+', s)",
        "import re\ndef is_word(s): return re.match('\\w+', s)",
        "def is_word(s): return (c.isalpha() for c in s)",
        "def is_word(s): return all(map(str.isalpha, s))",
    ],
    [
        "def pair(s): return tuple(map(int, s.split()))",
        "def pair(s): return map(int, s.split())",
        "def pair(s):\n    for word in s.split(): yield int(word)",
        "import collections\ndef pair(s): return collections.namedtuple('P', 'a b')(*map(int, s.split()))",
        "def pair(s): return iter(s.split())",
        "def pair(s): return reversed([int(it) for it in s.split()[::-1]])",
        "def pair(s): return [1, 2]",
    ],
    [
        "def evens(n): return list(range(0, n, 2))",
        "def evens(n): return (i for i in range(n) if i % 2 == 0)",
        "def evens(n): return filter(lambda i: i % 2 == 0, range(n))",
        "def evens(n): return range(0, n, 2)",
        "import itertools\ndef evens(n): return itertools.islice(itertools.count(0, 2), (n + 1) // 2)",
        "import collections\ndef evens(n): return collections.UserList(range(0, n, 2))",
        "def evens(n):\n    yield from range(0, n // 2, 2)\n    raise ValueError",
        "class Evens:\n    def __init__(self, n): self.n = n\n    def __iter__(self):\n"
        "        return iter(range(0, self.n, 2))\nevens = Evens",
        "def evens(n): print(list(range(0, n, 2)))",
    ],
    [
        "def tally(s): return {c: s.count(c) for c in s}",
        "from collections import Counter as tally",
        "import collections\ndef tally(s): return collections.UserDict({c: s.count(c) for c in s})",
        "def tally(s): return dict.fromkeys(s, 1)",
    ],
    [
        "def grid(n): return [list(range(n)) for _ in range(n)]",
        "def grid(n): return [map(int, range(n)) for _ in range(n)]",
        "def grid(n): return (iter(range(n)) for _ in range(n))",
        "def grid(n): return zip(*[range(n)] * n)",
        "def grid(n):\n    row = []\n    for i in range(n):\n        row[:] = range(n)\n        yield row",
    ],
    [
        "def order(xs):\n    ys = []\n    for x in xs: ys.insert(sum(y < x for y in ys), x)\n    return ys",
        "def order(xs): return sorted(xs)",
        "def order(xs):\n    xs.sort()\n    return xs",
        "import heapq\ndef order(xs):\n    xs = list(xs)\n    return heapq.nsmallest(len(xs), xs)",
        "def order(xs):\n    xs, out = list(xs), []\n    while xs: out.append(xs.pop(xs.index(min(xs))))\n"
        "    return out",
        "order = lambda xs: list(xs)",
        "import functools\ndef timed(f):\n    @functools.wraps(f)\n    def inner(xs): return f(xs)\n"
        "    return inner\n@timed\ndef order(xs):\n    xs = list(xs)\n    xs.sort()\n    return xs",
    ],
    [
        SQUARE.format("", "x * x"),
        SQUARE.format("", "x + x"),
        SQUARE.format("    >>> print(square(0))\n    0\n", "x ** 2"),
        SQUARE.format("    >>> square(2)\n    5\n", "pow(x, 2)"),
        SQUARE.format(
            "    >>> square('a')\n    Traceback (most recent call last):\n    TypeError: no\n", "x * x"
        ),
        'def square(x):\n    """The square."""\n    return x * x',
        "def square(x): return x * x",
    ],
    [
        "import sys\ndef check(n):\n    print('negative')\n    sys.exit(2)",
        "def check(n):\n    print('negative')\n    raise SystemExit(2)",
        "import sys\ndef check(n): sys.exit('negative')",
        "def check(n):\n    print('negative')\n    exit(2)",
        "def check(n): raise ValueError('negative')",
        "class Stop(SystemExit): pass\ndef check(n): raise Stop(2)",
        "def check(n): print('negative')",
        "from sys import exit as leave\ndef check(n): leave(0)",
    ],
    [
        "def add_lines(): print(int(input()) + int(input()))",
        "def add_lines(): print('Sum:', int(input('a? ')) + int(input('b? ')))",
        "import sys\ndef add_lines(): print(sum(map(int, sys.stdin)))",
        "import sys\ndef add_lines(): print(sum(map(int, sys.stdin.buffer.read().split())))",
        "def add_lines(): print(sum(map(int, open(0, closefd=False))))",
        "import os, sys\ndef add_lines(): print(sum(map(int, os.read(sys.stdin.fileno(), 99).split())))",
        "import sys\nline = sys.stdin.readline\ndef add_lines(): print(int(line()) + int(line()))",
        "import sys\ndef add_lines(): sys.stdout.write(f'{sum(map(int, sys.stdin.readlines()))}\\n')",
        "def add_lines(): print(input() + input())",
        "import fileinput\ndef add_lines():\n    with fileinput.input('-') as f: print(sum(map(int, f)))",
    ],
    [
        "def count_words(path):\n    with open(path) as file: return len(file.read().split())",
        "def count_words(path): return sum(len(line.split()) for line in open(path))",
        "def count_words(path):\n    f = open(path, 'r')\n    lines = f.readlines()\n    f.close()\n"
        "    return len(lines)",
        "import pathlib\ndef count_words(path): return len(pathlib.Path(path).read_text().split())",
    ],
    [
        "import random\ndef roll(): return random.randint(1, 6)",
        "def roll():\n    from random import randint\n    return randint(1, 6)",
        "from random import randint\ndef roll(): return randint(10, 16)",
    ],
    [
        "import os\ndef mode(): return os.environ.get('COURSE_MODE', 'practice')",
        "import os\nMODE = os.getenv('COURSE_MODE', 'practice')\ndef mode(): return MODE",
        "import os\ndef mode(): return os.environ['COURSE_MODE']",
    ],
    ["import datetime\ndef year(): return datetime.date.today().year", "def year(): return 2020"],
    [
        "import logging\ndef report(): logging.getLogger(__name__).info('done')",
        "import logging\ndef report():\n    logging.basicConfig()\n    logging.warning('%s', 'done')",
        "import logging\ndef report(): logging.debug('done')",
        "import warnings\ndef report(): warnings.warn('done')",
        "def report(): print('done')",
    ],
    [
        "def length(node):\n    count = 0\n    for _ in range(10**6):\n        if not node: return count\n"
        "        node, count = node.next, count + 1",
        "def length(node): return 0 if node is None else 1 + length(node.next)",
        "def length(node):\n    n = 1\n    while node: node, n = node.next, n + 1\n    return n",
    ],
    [
        BAG.format("Exception", "list(items)", "raise Empty", "def __len__(self): return len(self.items)"),
        BAG.format("IndexError", "items", "raise Empty('none')", ""),
        BAG.format("BaseException", "items[:]", "raise Empty()", "__len__ = lambda self: 0"),
        BAG.format("Exception", "tuple(items)", "return None", ""),
        "import dataclasses\nEmpty = IndexError\n@dataclasses.dataclass\nclass Bag:\n    items: list\n"
        "    def total(self): return sum(self.items)\n    def take(self): return self.items.pop()",
    ],
]
#: What else a file may hold, around the answers.
FRAMES = [
    "{}",
    'PATTERN = "\\d+"\nassert (1, "always")\n{}',
    "print('loading ...')\n{}\nif __name__ == '__main__':\n    add_lines()",
    "import warnings\nwarnings.warn('draft')\n{}\nif 1 is 1: pass",
    "import sys\nreadline = sys.stdin.buffer.readline\n{}",
    "# -*- coding: utf-8 -*-\n# Zoë\nfrom __future__ import annotations\n{}",
    "{}\nprint('x' * 700_000)",
    "{}",
    "{}\nimport sys\nsys.setrecursionlimit(sys.getrecursionlimit())",
    "{}\nprint(square(2), file=__import__('sys').stderr)",
    "{}",
]


def submission(number):
    """Number 0 is the reference. Each later one has another mix, and together they have every answer."""
    answers = [
        styles[(number + number // len(styles) * index) % len(styles)]
        for index, styles in enumerate(EXERCISES)
    ]
    return FRAMES[number % len(FRAMES)].replace("{}", "\n".join(answers)) + "\n"
