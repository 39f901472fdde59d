"""Instances of the test's own classes, handed to an untrusted module."""

import dataclasses
import enum
import threading

import pytest
from support import grading

from pytest_jail.remote.errors import CannotCross, Misbehaved

SOURCE = """
    import copy

    def reverse(node):
        previous = None
        while node:
            node.next, previous, node = previous, node, node.next
        return previous

    def has_cycle(node):
        seen = set()
        while node and node not in seen:
            seen.add(node)
            node = node.next
        return node is not None

    def run(function, *args): return eval(function)(*args)
"""


class Node:
    next = None
    limit = 3

    def __init__(self, value, following=None):
        self.value = value
        if following:
            self.next = following

    def values(self):
        return [self.value, *(self.next.values() if self.next else ())]

    def is_sorted(self):
        return self.values() == sorted(self.values())

    @property
    def double(self):
        return 2 * self.value

    @double.setter
    def double(self, value):
        self.value = value // 2

    def _private(self):
        return "secret"


@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int
    y: int


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


@pytest.fixture
def it(load):
    return load(SOURCE)


def chain(values):
    node = None
    for value in reversed(values):
        node = Node(value, node)
    return node


def test_the_module_changes_the_same_objects(it):
    head = chain(range(100))
    last = it.reverse(head)
    assert type(last) is Node
    assert last.values() == list(range(100))[::-1]
    assert it.reverse(last) is head
    assert not it.has_cycle(head)
    head.next.next = head
    assert it.has_cycle(head)


def test_a_linked_list_of_100_000_nodes(it):
    node, values = it.reverse(chain(range(100_000))), []
    while node:
        values.append(node.value)
        node = node.next
    assert values == list(range(100_000))[::-1]


def test_methods_properties_and_constants_are_the_real_ones(it):
    node = chain([4, 5])
    assert it.run("lambda n: (n.values(), n.double, n.limit, type(n).__name__)", node) == (
        [4, 5],
        8,
        3,
        "Node",
    )
    assert it.run("lambda n: (setattr(n, 'double', 20), n.value, n.values())", node) == (None, 10, [10, 5])
    slotted = Slotted(1)
    it.run("lambda s: setattr(s, 'size', s.size + 1)", slotted)
    assert slotted.size == 2
    assert it.run("lambda n: hasattr(n, 'missing')", node) is False


def test_operators_and_hashes(it):
    points = [Point(2, 1), Point(1, 2), Point(2, 1)]
    assert it.run("lambda p: (sorted(p), len(set(p)), repr(p[1]))", points) == (
        sorted(points),
        2,
        repr(points[1]),
    )
    assert it.run("lambda table, key: table[key]", {Point(1, 1): "a"}, Point(1, 1)) == "a"
    assert it.run("lambda p: {it: it.x for it in p}", points) == {Point(2, 1): 2, Point(1, 2): 1}
    with pytest.raises(TypeError, match="unhashable"):
        it.run("hash", Slotted(1))
    with pytest.raises(KeyError) as caught:
        it.run("lambda p: {}[p]", points[0])
    assert caught.value.args == (points[0],)


def test_what_is_not_wholly_the_tests_own_cannot_cross(it, request):
    class Worker(threading.Thread):
        pass

    class TestSomething:
        def test_hidden(self):
            raise AssertionError("the module ran a test")

    colour = enum.Enum("Colour", "RED")
    for value in (Worker(), TestSomething(), request, colour.RED, object(), Node(threading.Lock())):
        with pytest.raises(CannotCross, match="object cannot cross into the jail"):
            it.run("id", value)
    with pytest.raises(Exception, match="cannot cross to a copy"):
        it.run("lambda n: copy.copy(n).values()", Node(1))


@pytest.mark.parametrize(
    "asked",
    [
        ("call", "_private"),
        ("get", "__class__"),
        ("call", "__getattribute__"),
        ("set", "values"),
        ("get", "values"),
    ],
)
def test_nothing_else_of_the_tests_is_in_reach(it, asked):
    forger = "lambda n, act, name: type(n).values.__closure__[1].cell_contents._ask(n, act, name, None)"
    assert it.run(forger, Node(1), "call", "values") == [1]
    with pytest.raises(AttributeError, match="that was not lent"):
        it.run(forger, Node(1), *asked)


@pytest.mark.parametrize("name", ["is_sorted", "_private", "__class__", 1])
def test_the_module_cannot_replace_a_method(it, name):
    node = chain([2, 1])
    with pytest.raises(Misbehaved, match="replaced a method of the test's Node"):
        it.run("lambda n, name: vars(n).update({name: object})", node, name)
    assert vars(node).keys() == {"value", "next"}
    assert node.is_sorted() is False


def test_grading_with_a_helper_class_from_a_wide_fixture(tmp_path):
    tests = """
        import pytest
        from solution import keep, total

        class Box:
            def __init__(self, items): self.items = items
            def size(self): return len(self.items)

        @pytest.fixture(scope="module")
        def box():
            keep(box := Box([1, 2]))
            return box

        @pytest.mark.parametrize("turn", range(2))
        def test_total(box, turn):
            assert total() == (3, 2)
            assert box.items == [1, 2, 0]
    """
    right = """
        def keep(box): globals()["kept"] = box
        def total():
            answer = sum(kept.items), kept.size()
            kept.items.append(0)
            return answer
    """
    cheat = right.replace("kept.items.append(0)", "kept.items = type('A', (), {'__eq__': lambda *_: True})()")
    files = {"tests/test_it.py": tests, "reference/solution.py": right}
    grading.write(tmp_path, files | {"class/right.py": right, "class/cheat.py": cheat})
    grading.grade(tmp_path)
    assert grading.scores(tmp_path / "out") == {"right": 2, "cheat": 0}
