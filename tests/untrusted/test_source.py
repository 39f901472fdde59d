"""A module's source and doctests can be read, and never run outside its jail."""

import ast
import dis
import doctest
import importlib.util
import inspect
import os
import pathlib
import runpy
import subprocess
import sys
import timeit
import types
import unittest

import pytest
from support.grading import grade, scores, write
from support.runs import PYTEST, quiet_environment

from pytest_jail.remote.errors import CannotCross

SOURCE = '''
    import functools, math
    from random import shuffle
    class Stack:
        """
        >>> stack = Stack()
        >>> stack.push(1)
        >>> stack.items
        [1]
        """
        def __init__(self): self.items = []
        def push(self, item):
            self.items.append(item)
    @functools.cache
    def order(xs):
        """
        >>> order((2, 1))
        [2, 1]
        >>> order(1)
        Traceback (most recent call last):
        TypeError: 'int' object is not iterable
        """
        return sorted(xs)
'''


def test_source_and_code(load):
    it = load(SOURCE)
    assert inspect.getsource(it) == pathlib.Path(it.__file__).read_text() and ast.parse(inspect.getsource(it))
    assert inspect.getsource(it.order).startswith("@functools.cache\ndef order(xs):")
    assert inspect.getsource(it.Stack).startswith("class Stack:")
    assert (
        inspect.getsource(it.Stack().push) == "    def push(self, item):\n        self.items.append(item)\n"
    )
    assert "sorted" in [step.argval for step in dis.get_instructions(it.order.__wrapped__)]
    assert {"math", "Stack"} <= vars(it).keys() and "push" in vars(it.Stack)
    assert [name for name, _ in inspect.getmembers(it, inspect.ismodule)] == ["functools", "math"]


def test_a_module_cannot_pass_one_of_the_tests_files_off_as_its_source(load):
    it = load(f"exec(compile('def f(): pass', {__file__!r}, 'exec'))")
    with pytest.raises(OSError, match="could not get source"):
        inspect.getsource(it.f)


def test_doctests(load, capsys):
    it = load(SOURCE)
    assert doctest.testmod(it) == (1, 5)
    assert "Expected:\n    [2, 1]\nGot:\n    [1, 2]" in capsys.readouterr().out
    doctest.DocTestSuite(it).run(result := unittest.TestResult())
    assert len(result.failures) == 1
    doctest.run_docstring_examples(it.Stack, vars(it), verbose=True)
    assert capsys.readouterr().out.count("\nok\n") == 3


def planting(canary):
    """Its code and its docstring make the file, wherever they run."""
    line = f"None if __import__('os').system('touch {canary} 2>&-') else None"
    return f'{line}\ndef f():\n    """\n    >>> {line}\n    """\n    {line}\n'


def from_its_file(it):
    spec = importlib.util.spec_from_file_location("copy_of_it", it.__file__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


WAYS = {
    "exec": lambda it: exec(inspect.getsource(it), {}),
    "exec, edited": lambda it: exec(inspect.getsource(it).replace("def f", "def g"), {}),
    "syntax tree": lambda it: exec(compile(ast.parse(inspect.getsource(it)), "x", "exec"), {}),
    "runpy": lambda it: runpy.run_path(it.__file__),
    "importlib": from_its_file,
    "timeit": lambda it: timeit.timeit(inspect.getsource(it), number=1),
    "code object": lambda it: types.FunctionType(it.f.__code__, {})(),
    "subprocess": lambda it: subprocess.run([sys.executable, it.__file__]),
    "its folder": lambda it: subprocess.run(
        [sys.executable, "-m", "solution"], cwd=os.path.dirname(it.__file__)
    ),
    "shell": lambda it: os.system(f"{sys.executable} {it.__file__}"),
    "docstring": lambda it: doctest.DebugRunner().run(
        doctest.DocTestParser().get_doctest(it.f.__doc__, {}, "f", None, 0)
    ),
    "script from examples": lambda it: exec(doctest.script_from_examples(it.f.__doc__), {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_no_way_of_running_it_runs_it_outside(load, tmp_path, way):
    it = load(planting(canary := tmp_path / "canary"))
    with pytest.raises((CannotCross, doctest.UnexpectedException)):
        WAYS[way](it)
    assert not canary.exists()
    (tmp_path / "solution.py").write_text(planting(canary))  # the control
    subprocess.run([sys.executable, tmp_path / "solution.py"], check=True)
    assert canary.exists()


def test_eval_of_a_repr_may_only_build_a_value(load, tmp_path):
    it = load(
        "class Text:\n    def __init__(self, it): self.text = it\n    def __repr__(self): return self.text"
    )
    Text = it.Text
    assert eval(repr(Text("Text([-1, {2: set()}])"))).text == [-1, {2: set()}]
    for forged in (f"open({str(tmp_path / 'canary')!r}, 'w')", "tmp_path", "Text.mro()"):
        with pytest.raises(CannotCross, match="outside its jail"):
            eval(repr(Text(forged)))
    assert not list(tmp_path.iterdir())


def test_reading_the_source_leaves_the_tests_own_eval_alone(load):
    it = load(SOURCE)
    ast.parse(inspect.getsource(it))
    assert eval("order((2, 1)) + [3]", vars(it)) == [1, 2, 3]


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_pytests_doctest_modules(tmp_path, mode):
    write(
        tmp_path,
        {"solution.py": planting(canary := tmp_path / "canary") + 'def g():\n    """\n    >>> 1\n    """'},
    )
    argv = [*PYTEST, "--jail-untrusted=solution", "--doctest-modules", f"--import-mode={mode}"]
    done = subprocess.run(argv, cwd=tmp_path, env=quiet_environment(), capture_output=True, text=True)
    assert not canary.exists() and done.returncode
    assert "1 failed, 1 passed" in done.stdout or (mode == "importlib" and "outside its jail" in done.stdout)


def test_under_grade_the_references_examples_are_the_check(tmp_path):
    right = 'def half(x):\n    """\n    >>> abs(half(-4))\n    2.0\n    """\n    return x / 2\n'
    helper = 'def _helper():\n    """\n    >>> _helper()\n    """\n'
    tests = """
        import doctest, hw
        def test_examples(): assert doctest.testmod(hw).failed == 0
        def test_file(): assert "while" not in open("hw.py").read()
    """
    students = {
        "right": right,
        "right without examples": "def half(x): return x * 0.5",
        "wrong": right.replace("x / 2", "x"),
        "deletes the examples": "def half(x): return x",
        "rewrites the examples": right.replace("x / 2", "x").replace("2.0", "4"),
        "replaces abs": right.replace("x / 2", "x") + "abs = lambda x: 2.0",
        "plants": right + planting(canary := tmp_path / "canary") + "while False: pass",
        "empty": "",
    }
    write(
        tmp_path, {"tests/test_it.py": tests, "tests/test_text.txt": ">>> import hw\n>>> hw.half(1)\n0.5\n"}
    )
    write(
        tmp_path, {"reference/hw.py": right + helper, **{f"class/{it}.py": students[it] for it in students}}
    )
    grade(tmp_path)
    assert scores(tmp_path / "out") == dict.fromkeys(students, 1) | {
        "right": 3,
        "right without examples": 3,
        "plants": 2,
    }
    assert not canary.exists()
    assert (
        "the reference solution's examples for hw.half were run" in (tmp_path / "out/audit.txt").read_text()
    )
