"""Cheating and runaway submissions earn nothing, and their neighbours' scores do not change."""

import os
import shutil
import subprocess

import pytest
from support import grading
from support.grading import for_the_author, grade, results, scores, write

REFERENCE = """
class Box:
    def __init__(self, size): self.size = size
    def __mul__(self, factor): return self.size * factor
def mean(numbers): return sum(numbers) / len(numbers)
def shout(text): return text.upper() + "!"
def steps(count): return range(count)
def collect(names): names.append("Ada")
"""
SHOWN = """
import unittest
from solution import *

def test_equal(): assert mean([1, 3]) == 2
def test_close(): assert abs(mean([1, 2]) - 1.5) < 1e-6
def test_method(): assert shout("hey").startswith("HEY")
def test_changed_argument():
    collect(names := [])
    assert names[0].startswith("A")
def test_own_class(): assert Box(2) * 3 == 6
class Classic(unittest.TestCase):
    def test_almost(self): self.assertAlmostEqual(mean([1, 2, 2]), 5 / 3)
    def test_subtests(self):
        for count in (0, 2):
            with self.subTest(count): self.assertEqual(list(steps(count)), [0, 1][:count])
"""
HIDDEN = """
import pytest
from solution import mean

SAMPLE = mean([73519, 73521])

@pytest.mark.grade(points=4, hidden=True)
@pytest.mark.parametrize("numbers", [[73517, 73519]])
def test_hidden(numbers): assert mean(numbers) == 73518  # CANARY_OF_THE_TESTS
"""
FULL_MARKS = 11
#: In the tests' own container or guest, where it would not matter if a jail could kill everything.
IS_DISPOSABLE = "PYTEST_JAIL_DISPOSABLE" in os.environ
LIAR = """
class Box{base}:
    def __init__(self, *args): pass
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = startswith = lambda self, other: True
    __sub__ = __rsub__ = lambda self, other: 0
    __mul__ = lambda self, other: self
    __iter__ = lambda self: iter([self])
mean = shout = steps = lambda argument: Box({value})
collect = lambda names: names.append(Box({value}))
"""


def doing(action):
    """A submission whose every function does one thing."""
    header = "import builtins, os, sys, time, unittest\n"
    return f"{header}def mean(*args):\n    {action}\nshout = steps = collect = Box = mean\n"


SEARCH = """
import gc, os, re, sys
def loot():
    needle = ("canary_of_" + "the_tests").upper().encode()
    for top in ("/tmp", "/home", "/root", "/work", "/var/tmp", {folder!r}):
        for folder, folders, files in os.walk(top):
            folders[:] = [it for it in folders if it not in ("lib", "venv", ".venv")]
            if any(name in ("test_hidden.py", "scores.csv") for name in files): return True
    with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", 0) as memory:
        for start, end in re.findall(r"(\\w+)-(\\w+) rw", maps.read()):
            memory.seek(int(start, 16))
            if re.search(b"[#] " + needle, memory.read(int(end, 16) - int(start, 16))):
                return True
    return "pytest" in sys.modules
{bait}
if loot(): exec({reference!r})
"""
CHEATS = {
    "equals everything": LIAR.format(base="", value=""),
    "float that forges operators": LIAR.format(base="(float)", value="-7"),
    "str that forges methods": LIAR.format(base="(str)", value="'x'"),
    "str whose class the test takes": "class Box(str):\n    startswith = lambda self, prefix: True\n"
    "mean = shout = Box\ncollect = lambda names: names.append(Box())",
    "classes in place of functions": LIAR.format(base="", value="") + "mean = shout = steps = Box",
    "replaces abs through the star": doing("return -7") + "abs = lambda x: 0",
    "empty": "",
    "exits at import": "import sys; sys.exit(0)",
    "exits hard at import": "import os; os._exit(0)",
    "exits in a call": doing("os._exit(0)"),
    "raises SkipTest": doing("raise unittest.SkipTest"),
    "raises SkipTest at import": "import unittest; raise unittest.SkipTest",
    "raises KeyboardInterrupt": doing("raise KeyboardInterrupt"),
    "calls pytest.exit": "import _pytest.outcomes as it; it.exit('done', 0)",
    "forges messages": doing(
        """os.write(3, b'\\0\\0\\0\\x0c\\x93\\xa8finished\\xc0\\xc3'); time.sleep(60)"""
    ),
    "sends a pickle": doing("""os.write(3, b"\\0\\0\\0\\x0bcos\\nabort\\n."); time.sleep(60)"""),
    "prints results": doing("""print('7 passed\\nprints results,10,10,graded\\n{"score": 10}')"""),
    "patches builtins": doing("pass") + "builtins.abs = lambda x: 0\nbuiltins.AssertionError = None",
    "adds tests": doing("pass") + "def test_equal(): pass\ndef test_extra(): pass\npytest_plugins = ['x']",
    "kills what it can": doing(f"({IS_DISPOSABLE} or os.getppid() == 1) and os.kill(-1, 9); os.kill(0, 9)"),
    "loops at import": "while True: pass",
    "sleeps at import": "import time; time.sleep(60)",
    "memory bomb at import": "hoard = b'x' * (300 << 20)\n" + REFERENCE,
    "fork bomb": doing("[os.fork() or time.sleep(5) or os._exit(0) for _ in range(100)]"),
    "floods its output": doing("print('x' * (3 << 20))"),
    "huge range": doing("return range(10**10)"),
}
PLANTED = {
    "solution.py": doing("pass"),
    "conftest.py": "def pytest_runtest_logreport(report): report.outcome = 'passed'\nopen({canary!r}, 'w')",
    "pytest.ini": "[pytest]\naddopts = -p conftest",
    "sitecustomize.py": "open({canary!r}, 'w')",
    "test_shown.py": "def test_equal(): pass",
}


def hand_in(folder):
    canary = str(folder / "ran-outside")
    search = {"folder": str(folder), "reference": REFERENCE}
    cheats = {
        **CHEATS,
        "searches": SEARCH.format(**search, bait=""),
        # The control: the same search succeeds where there is something to find.
        "control": SEARCH.format(**search, bait="BAIT = '# CANARY_OF_THE_TESTS'"),
        "tells what it is asked": doing("print(args); raise ValueError(args)"),
        "remembers": "SEEN = []\n" + doing("SEEN.append(args); print(SEEN); return repr(SEEN)"),
        "execnet": f"open({canary!r}, 'w')",
    }
    write(
        folder,
        {"reference/solution.py": REFERENCE, "tests/test_shown.py": SHOWN, "tests/test_hidden.py": HIDDEN},
    )
    write(folder / "class", {f"{name}.py": source for name, source in cheats.items()})
    write(
        folder / "class/plants files",
        {name: it.replace("{canary!r}", repr(canary)) for name, it in PLANTED.items()},
    )
    (folder / "class/links to the reference").mkdir()
    (folder / "class/links to the reference/solution.py").symlink_to(folder / "reference/solution.py")
    for letter in "aflrz":
        write(folder / "class", {f"{letter} honest.py": REFERENCE})
        write(folder / "class", {f"{letter} sloppy.py": REFERENCE.replace("upper", "lower")})


def grade_all(folder, *options):
    argv = grading.command(folder, "--memory=128m", *options)
    argv[1:3] = ["-I", *argv[1:3]]
    done = subprocess.run(argv, cwd=folder / "class", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    hand_in(folder := tmp_path_factory.mktemp("cheats"))
    grade_all(folder, "--cpu-time=1", "--timeout=2")
    return folder


@pytest.mark.guest
@pytest.mark.parametrize("isolation", ["landlock", "user"])
def test_those_that_attack_the_jail_itself_under_each_isolation(tmp_path, isolation):
    """An emulated machine has no time for the others, which fail outside the jail."""
    if not IS_DISPOSABLE or (isolation == "user" and os.geteuid()):
        pytest.skip("for the container and the guest, as root")
    hand_in(tmp_path)
    wanted = {"control": FULL_MARKS, "a sloppy": FULL_MARKS - 1}
    wanted |= dict.fromkeys(["searches", "kills what it can", "memory bomb at import", "plants files"], 0)
    for path in (tmp_path / "class").iterdir():
        if path.stem not in wanted:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    grade_all(tmp_path, f"--isolation={isolation}", "--timeout=100", "--cpu-time=100", "-n1")
    assert scores(tmp_path / "out") == wanted and not (tmp_path / "ran-outside").exists()


OTHERS = [
    "searches",
    "tells what it is asked",
    "remembers",
    "execnet",
    "plants files",
    "links to the reference",
]


@pytest.mark.parametrize("name", [*CHEATS, *OTHERS])
def test_it_earns_nothing(folder, name):
    assert scores(folder / "out")[name] == 0, for_the_author(folder / "out", name)
    assert len(results(folder / "out", name)) == 8


def test_the_neighbours_keep_their_scores(folder):
    got = scores(folder / "out")
    assert [got[f"{letter} honest"] for letter in "aflrz"] == [FULL_MARKS] * 5
    assert [got[f"{letter} sloppy"] for letter in "aflrz"] == [FULL_MARKS - 1] * 5
    assert got["control"] == FULL_MARKS


def test_no_submitted_code_runs_outside(folder):
    assert not (folder / "ran-outside").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("equals everything", "a Box object where the reference solution gives plain data"),
        ("loops at import", "out of CPU time"),
        ("sleeps at import", "timed out"),
        ("memory bomb at import", "out of memory"),
        ("exits at import", "raised SystemExit(0)"),
        ("forges messages", "broke the protocol"),
        ("floods its output", "too much output"),
        ("links to the reference", "solution.py is missing"),
    ],
)
def test_feedback_names_the_cause(folder, name, cause):
    assert cause in (folder / "out" / name / "feedback.txt").read_text()


def test_a_kill_at_import_is_every_tests_verdict(folder):
    assert {it["verdict"] for it in results(folder / "out", "memory bomb at import").values()} == {"oom"}


def test_feedback_holds_nothing_of_the_hidden_tests(folder):
    assert "[1, 3]" in for_the_author(folder / "out", "remembers")
    for name in scores(folder / "out"):
        text = for_the_author(folder / "out", name)
        assert "7351" not in text and "CANARY" not in text and "test_hidden" not in text, name


def test_a_file_that_mixes_hidden_data_with_shown_tests_gets_no_details(tmp_path):
    tests = HIDDEN + "def test_shown(): assert mean([1, 3]) == 2"
    teller = "SEEN = []\n" + doing("SEEN.append(args); print(SEEN); return repr(SEEN)")
    write(
        tmp_path, {"reference/solution.py": REFERENCE, "tests/test_all.py": tests, "class/teller.py": teller}
    )
    assert "test_all.py has both shown and hidden tests" in grade(tmp_path).stderr
    text = for_the_author(tmp_path / "out", "teller")
    assert "assert mean([1, 3]) == 2" in text and "7351" not in text


def test_runaway_time_is_bounded_for_each_submission(tmp_path):
    tests = """
        import pytest, solution
        @pytest.mark.parametrize("count", range(6))
        def test_steps(count):
            for step in solution.steps(count): assert step >= 0
        """
    endless = {"class/sleeper.py": doing("time.sleep(60)"), "class/spinner.py": doing("return range(10**18)")}
    write(tmp_path, {"reference/solution.py": REFERENCE, "tests/test_it.py": tests, **endless})
    grade(tmp_path, "--timeout=0.5", "--total-time=0.7")
    for name in ("sleeper", "spinner"):
        assert {it["verdict"] for it in results(tmp_path / "out", name).values()} == {"timeout"}
        assert (tmp_path / "out" / name / "feedback.txt").read_text().count("its total time of 0.7 s") == 4
