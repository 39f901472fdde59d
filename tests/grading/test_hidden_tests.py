"""Nothing that is meant for a hidden test reaches an author, and gradescope-utils' decorators count."""

import json

import pytest
from support.grading import for_the_author, grade, scores, write

HEADER = "import pytest, unittest\nfrom hw import add\nhidden = pytest.mark.grade(hidden=True)\n"
SHOWN = HEADER + "def test_shown(): assert add(1, 2) == 3\n"
TELLER = """
    seen = []
    def add(a, b):
        seen.append((a, b)); print(seen)
        return a + b if a > 1000 else repr(seen)
"""
USES_BIG = HEADER + "@hidden\ndef test_hidden(big): assert big == 7352\n"
#: The tests' files, and whether a shown test can still be explained.
LAYOUTS = {
    "setUpClass": (
        {
            "test_a.py": HEADER + "class T(unittest.TestCase):\n    @classmethod\n"
            "    def setUpClass(cls): cls.big = add(7351, 1)\n"
            "    @hidden\n    def test_hidden(self): assert self.big == 7352\n"
            "    def test_shown(self): assert add(1, 2) == 3"
        },
        False,
    ),
    "setup_module": (
        {"test_a.py": SHOWN + "def setup_module(): add(7351, 1)\n@hidden\ndef test_hidden(): add(1, 1)"},
        False,
    ),
    "a fixture for all": (
        {
            "conftest.py": HEADER
            + "@pytest.fixture(scope='session', autouse=True)\ndef big(): return add(7351, 1)",
            "test_a.py": SHOWN,
            "test_b.py": USES_BIG,
        },
        False,
    ),
    "a file written for both": (
        {"test_a.py": SHOWN + "open('input', 'w').write('7351')\n@hidden\ndef test_hidden(): add(1, 1)"},
        False,
    ),
    "a fixture for the hidden": (
        {
            "conftest.py": HEADER + "@pytest.fixture(scope='session')\ndef big(): return add(7351, 1)",
            "test_a.py": SHOWN,
            "test_0.py": USES_BIG,
        },
        True,
    ),
    "the top conftest": (
        {
            "conftest.py": HEADER + "BIG = add(7351, 1)\n@pytest.fixture\ndef big(): return BIG",
            "test_a.py": SHOWN,
            "test_b.py": USES_BIG,
        },
        False,
    ),
    "the hidden folder's conftest": (
        {
            "hidden/conftest.py": HEADER + "BIG = add(7351, 1)\n@pytest.fixture\ndef big(): return BIG",
            "conftest.py": "import pytest\n@pytest.fixture\ndef top(): pass",
            "shown/test_a.py": SHOWN,
            "hidden/test_b.py": USES_BIG.replace("(big)", "(big, top)"),
        },
        True,
    ),
    "a helper of both": (
        {
            "cases.py": HEADER + "BIG = add(7351, 1)",
            "test_a.py": SHOWN + "import cases",
            "test_b.py": HEADER + "import cases\n@hidden\ndef test_hidden(): assert cases.BIG == 7352",
        },
        False,
    ),
    "a global of the module's": (
        {
            "test_a.py": SHOWN
            + "from hw import seen\nseen.append(7351)\nimport hw; hw.add\n@hidden\ndef test_h(): add(1, 1)"
        },
        False,
    ),
    "a shown file's own calls": (
        {"test_a.py": SHOWN + "add(5, 5)", "test_b.py": HEADER + "@hidden\ndef test_hidden(): add(7351, 1)"},
        True,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hidden_data_is_in_no_feedback(tmp_path, layout):
    files, is_explained = LAYOUTS[layout]
    write(tmp_path / "tests", files)
    write(tmp_path, {"reference/hw.py": "seen = []\ndef add(a, b): return a + b", "class/a.py": TELLER})
    said = grade(tmp_path, "-n1").stderr
    text = for_the_author(tmp_path / "out", "a")
    assert "7351" not in text and "add(1, 2) == 3" in text and scores(tmp_path / "out") == {"a": 1}
    assert ("It printed" in text, "feedback gives only" not in said) == (is_explained, is_explained)


@pytest.mark.parametrize(
    "layout", ["setUpClass", "a fixture for all", "the top conftest", "a helper of both"]
)
def test_nor_in_the_same_process(tmp_path, layout):
    write(tmp_path / "tests", LAYOUTS[layout][0])
    printer = "def add(a, b):\n    print(a, b)\n    return a + b if a > 1000 else 0"
    write(tmp_path, {"reference/hw.py": "def add(a, b): return a + b", "class/a.py": printer})
    grade(tmp_path, "--same-process")
    assert "7351" not in for_the_author(tmp_path / "out", "a") and scores(tmp_path / "out") == {"a": 1}


DECORATED = '''
    import unittest, hw
    from gradescope_utils.autograder_utils.decorators import *

    class T(unittest.TestCase):
        @weight(2.5)
        @number("1.1")
        @tags("easy", "squares")
        def test_small(self):
            """Square 2"""
            self.assertEqual(hw.square(2), 4)
        @partial_credit(10)
        def test_many(self, set_score=None): set_score(sum(hw.square(i) == i * i for i in range(10)))
        @visibility("visible")
        @partial_credit(3)
        def test_credit_then_failure(self, set_score=None):
            set_score(1)
            self.assertEqual(hw.square(3), 9)
            set_score(3)
        @weight(5)
        @visibility("hidden")
        def test_secret(self): self.assertEqual(hw.square(7351), 7351**2)
        @visibility("after_due_date")
        @weight(1)
        def test_later(self): self.assertEqual(hw.square(7352), 7352**2)
        @weight(1)
        @hide_errors("Check large inputs")
        def test_discreet(self): self.assertEqual(hw.square(7353), 7353**2)
        def test_unweighted(self): pass
'''


def test_gradescopes_decorators(tmp_path):
    students = {
        "class/right.py": "def square(x): return x * x",
        "class/wrong.py": "def square(x): return print(x) or x + x",
    }
    write(
        tmp_path, {"tests/test_it.py": DECORATED, "reference/hw.py": students["class/right.py"], **students}
    )
    grade(tmp_path, "-n1")
    assert scores(tmp_path / "out") == {"right": 22.5, "wrong": 5.5}
    assert "735" not in (tmp_path / "out/wrong/feedback.txt").read_text()
    tests = {it["name"]: it for it in json.loads((tmp_path / "out/wrong/results.json").read_text())["tests"]}
    assert (tests["Square 2"]["number"], tests["Square 2"]["tags"]) == ("1.1", ["easy", "squares"])
    many = tests["test_it.py::T::test_many"]
    assert (many["score"], many["max_score"], many["status"]) == (2, 10, "failed")
    assert tests["test_it.py::T::test_discreet"]["output"] == "Check large inputs"
    assert [tests[f"hidden test {it}"]["visibility"] for it in (1, 2)] == ["after_due_date", "hidden"]
    write(tmp_path, {"tests/test_it.py": DECORATED.replace('"hidden"', '"hiden"')})
    assert "did you mean 'hidden'?" in grade(tmp_path, status=2).stderr
