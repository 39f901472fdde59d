"""Tests that cannot give a true mark are refused by name, and each fix works."""

import re
import shlex

import pytest
from support.grading import grade, results, scores, write

REFERENCE = """
    import random
    LIMIT = 3
    class Base: pass
    class Child(Base): pass
    def double(x): return 2 * x
    def size(x): return 0
"""
HEADER = "import cProfile, functools, os, random, subprocess, sys, time, tracemalloc, unittest, pytest, hw\n"
REFUSED = {
    "test_nothing": ("assert 1 + 1 == 2", "never uses the submission"),
    "test_only_the_module": ("assert hw is not None", "never uses the submission"),
    "test_file_is_there": ("assert not os.path.exists('notes.txt')", "never uses the submission"),
    "test_program": (
        "hw.double(1); os.posix_spawn(sys.executable, ['p', 'hw.py'], {})",
        "starts a program",
    ),
    "test_memory": (
        "tracemalloc.start(); hw.double(1)\n"
        "    try: tracemalloc.take_snapshot()\n    finally: tracemalloc.stop()",
        "tracemalloc",
    ),
    "test_profile": ("with cProfile.Profile(): hw.double(1)", "profile function"),
    "test_imports": ("hw.double(1); assert 'antigravity' not in sys.modules", "looks in sys.modules"),
    "test_swallows": ("with pytest.raises(Exception): hw.size(sys)", "cannot cross"),
    "test_exec": ("exec(open(hw.__file__).read(), {})", "outside its jail"),
}
ACCEPTED = """
from hw import LIMIT, Base, Child, double
import helpers
RESULTS = []
for n in range(2):
    RESULTS.append(hw.double(n))
TOTAL = sum(RESULTS)
@functools.cache
def cached(): return hw.double(4)
@pytest.fixture(scope="module")
def wide(): return hw.double(5)
@pytest.fixture
def indirect(): return TOTAL

def test_constant(): assert LIMIT == 3
def test_classes(): assert issubclass(Child, Base)
def test_callable(): assert callable(double)
def test_computed_at_import(): assert TOTAL == 2
def test_from_a_helper(): assert helpers.SIX == 6
def test_through_a_fixture(indirect): assert indirect == 2
@pytest.mark.parametrize("turn", range(2))
def test_wide(wide, turn): assert wide == 10
@pytest.mark.parametrize("turn", range(2))
def test_cached(turn): assert cached() == 8
@pytest.mark.parametrize("value", [hw.double(1)], ids=["one"])
def test_parameter(value): assert value == 2
class TestShared(unittest.TestCase):
    @classmethod
    def setUpClass(cls): cls.value = hw.double(6)
    def test_a(self): assert self.value == 12
    def test_b(self): assert self.value == 12
@pytest.mark.grade(free=True)
def test_free(): pass
@pytest.mark.grade(points=0)
def test_worthless(): pass
"""


def course(folder, tests, student=REFERENCE):
    files = {
        "tests/test_hw.py": (HEADER + tests).encode(),
        "tests/helpers.py": "import hw\nSIX = hw.double(3)",
    }
    return write(folder, {**files, "reference/hw.py": REFERENCE, "class/a.py": student})


def pasted(said):
    return shlex.split(said.partition("To grade without them, add: ")[2])


def test_each_is_named_with_its_reason_and_can_be_left_out(tmp_path):
    tests = ACCEPTED + "".join(f"def {name}():\n    {body}\n" for name, (body, _) in REFUSED.items())
    said = grade(course(tmp_path, tests), "-n1", status=2).stderr
    reasons = {
        name: block for block in said.split("\n\n") for name in re.findall(r"^test_hw.py::(\w+)", block, re.M)
    }
    assert reasons.keys() == REFUSED.keys()
    for name, (_, reason) in REFUSED.items():
        assert reason in reasons[name] and ("Fix" in reasons[name] or name == "test_swallows")
    assert not list((tmp_path / "out").iterdir())
    grade(tmp_path, *pasted(said))
    assert scores(tmp_path / "out") == {"a": 14}


def test_a_name_to_leave_out_must_exist(tmp_path):
    said = grade(course(tmp_path, ACCEPTED), "--leave-out=test_hw.py::test_fre", status=2).stderr
    assert "there is no such test" in said


def test_the_memory_limit_that_the_fix_names_tells_solutions_apart(tmp_path):
    tests = '@pytest.mark.jail(memory="32m")\ndef test_it(): assert hw.size(10**7) == 0'
    grade(course(tmp_path, tests, "def size(x): return 0 * len(list(range(x)))"))
    assert results(tmp_path / "out", "a")["test_it"]["verdict"] == "oom"
    assert "1 point lost on test_hw.py::test_it: out of memory" in (tmp_path / "out/audit.txt").read_text()


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ("graded(points=5, hidden=True)", "pytest.mark.graded, on test_hw.py::test_it"),
        ("hidden", "pytest.mark.hidden"),
        ("Grade(hidden=True)", "pytest.mark.Grade"),
        ("grade(hiden=True)", "did you mean 'hidden'?"),
        ("grade(free='yes')", "must be True or False"),
    ],
)
def test_a_mistyped_mark(tmp_path, mark, message):
    course(tmp_path, f"@pytest.mark.{mark}\ndef test_it(): hw.double(7351)")
    assert message in grade(tmp_path, status=2).stderr


def test_marks_that_are_registered_or_a_plugins(tmp_path):
    tests = "@pytest.mark.slow\n@pytest.mark.timeout(0.5)\ndef test_it(): hw.double(1)"
    course(tmp_path, tests, "import time\ndef double(x): time.sleep(3)")
    write(tmp_path, {"tests/pytest.ini": "[pytest]\nmarkers = slow: takes long"})
    grade(tmp_path)
    assert results(tmp_path / "out", "a")["test_it"]["verdict"] == "timeout"


DRAWS = {
    "sample": "random.sample(range(10**6), 2)",
    "own": "[random.Random().random(), random.SystemRandom().random()]",
    "secrets": "[secrets.randbelow(10**9), uuid.uuid4().int]",
    "numpy": "[*map(float, numpy.random.rand(1)), float(numpy.random.default_rng().random())]",
    "set": "[len(it) for it in {'a', 'bb', 'ccc'}]",
}


def test_every_submission_meets_the_same_random_tests(tmp_path):
    tests = "import numpy, secrets, uuid\n" + "".join(
        f"@pytest.mark.parametrize('x', {draw})\ndef test_{name}(x): assert hw.double(x) == 2 * x\n"
        for name, draw in DRAWS.items()
    )
    tests += "def test_early():\n    for _ in range(5): assert hw.size(random.random()) == 0\n"
    tests += "def test_late(): assert hw.double(x := random.random()) == 2 * x and hw.LIMIT == 3, x\n"
    write(
        course(tmp_path, tests),
        {
            "tests/test_z.py": HEADER
            + "@pytest.mark.grade(hidden=True)\n"
            + tests.split("\n", 1)[1].split("@pytest.mark.parametrize('x', [random.R")[0]
        },
    )
    late = REFERENCE.replace("LIMIT = 3", "LIMIT = 4")
    write(tmp_path, {"class/b.py": late, "class/c.py": late.replace("return 0", "return 1")})
    grade(tmp_path, "-n2")
    assert scores(tmp_path / "out") == {"a": 15, "b": 14, "c": 13}
    drawn = [
        re.findall(r"AssertionError: (0\.\d+)", (tmp_path / f"out/{it}/feedback.txt").read_text())
        for it in "bc"
    ]
    assert drawn[0] == drawn[1] != []


def test_random_parameters_in_the_same_process(tmp_path):
    tests = (
        f"@pytest.mark.parametrize('x', {DRAWS['sample']})\ndef test_it(x): assert hw.double(x) == 2 * x\n"
    )
    hidden = HEADER + "pytestmark = pytest.mark.grade(hidden=True)\n" + tests
    grade(write(course(tmp_path, tests), {"tests/test_z.py": hidden}), "--same-process")
    assert scores(tmp_path / "out") == {"a": 4}


def test_ids_from_the_clock_are_refused(tmp_path):
    tests = "@pytest.mark.parametrize('x', [time.time_ns()]{})\ndef test_it(x): hw.double(x)\n"
    tests += "def test_b(): hw.size(1)"
    said = grade(course(tmp_path, tests.format("")), status=2).stderr
    assert "its id changes from run to run" in said and pasted(said) == ["--leave-out", "test_hw.py::test_it"]
    grade(course(tmp_path, tests.format(", ids=['now']")))
    assert scores(tmp_path / "out") == {"a": 2}
