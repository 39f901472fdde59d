"""Notebooks in place of modules."""

import json

import pytest
from support.grading import EXAMPLES, for_the_author, grade, scores, write

from pytest_jail.remote.notebooks import cells_of, to_module


def notebook(*cells):
    listed = [{"cell_type": "code", "source": it.splitlines(keepends=True)} for it in cells]
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "markdown", "source": "# Title"}, *listed]})


@pytest.mark.parametrize(
    "cell",
    [
        "!pip install it's\nx = 1",
        "if True:\n    %cd /\nx = 1",
        "files = !ls (\nx = 1",
        "%%time\nx = 1",
        "%time x = 1",
        "len?\nx = 1",
        "x = (5\n% 2)",
        "x = int(2\n!= 3)",
        "x = len('''\n!''') - 1",
        "x = 3 \\\n% 2",
        "# (\r\n%pwd\r\nx = 1",
    ],
)
def test_magics_are_left_out_and_nothing_else(cell):
    [(number, _, code)] = cells_of(to_module("hw.ipynb", notebook(cell, "%%bash\nx=2").encode()))
    exec(code, names := {})
    assert (number, names["x"]) == (2, 1)


def test_a_cell_that_raises_costs_only_the_tests_that_need_it(tmp_path):
    tests = """
        from hw import double, total
        def test_double(): assert double(2) == 4
        def test_total(): assert total == 3
        def test_total_is_there(): assert total is not None
    """
    double, total = "def double(n): return 2 * n", "total = 3"
    plant = "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_pyfunc_call(): return True"
    plants = f"for it in ('.', '..'): open(it + '/conftest.py', 'w').write({plant!r})"
    handed_in = {
        "right.ipynb": "\ufeff" + notebook("%matplotlib inline", total, "input()", double),
        "raises.ipynb": notebook("x = 1\ntotal = 1 / 0", double),
        "syntax.ipynb": notebook("def double(n) return", total),
        "plants.ipynb": notebook(f"%%writefile conftest.py\n{plant}", plants),
        "damaged.ipynb": notebook(total)[:-5],
    }
    write(tmp_path / "class", handed_in)
    grade(write(tmp_path, {"tests/test_hw.py": tests, "reference/hw.ipynb": notebook(double, total)}))
    out = tmp_path / "out"
    assert scores(out) == {"right": 3, "raises": 1, "syntax": 2, "plants": 0, "damaged": 0}
    assert "hw.ipynb, cell 2, line 2" in for_the_author(out, "raises")
    assert "does not define 'double'; cell 2 raised SyntaxError" in for_the_author(out, "syntax")
    assert "is no notebook of format 4" in for_the_author(out, "damaged")


def test_the_example_with_frames_and_cheats(tmp_path):
    assignment = EXAMPLES / "notebook"
    equal = "import pandas as pd\nclass Any(pd.{}):\n    __eq__ = lambda *_: True\n    __hash__ = None\n"
    sets = "def add_totals(frame): frame['total'] = [type('Any', (), {'__eq__': lambda *_: True})()] * 2"
    handed_in = {
        "right/sales.ipynb": (assignment / "reference/sales.ipynb").read_text(),
        "subclass/sales.py": equal.format("Timestamp") + f"{sets}\ndef best_day(path): return Any(0)",
        "frame/sales.py": equal.format("DataFrame") + "add_totals = best_day = lambda it: Any()",
    }
    write(tmp_path / "class", handed_in)
    grade(tmp_path, assignment=assignment)
    assert scores(tmp_path / "out") == {"right": 2, "subclass": 0, "frame": 0}
