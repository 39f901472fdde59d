"""``pytest --jail-untrusted``, run as a user would."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.grading import COURSE, write
from support.runs import PYTEST, quiet_environment

SOLUTION = """
import os, random, subprocess, sys, time, unittest
print("imported")
LOG = []
SETTINGS = {"mode": "plain"}
class Counter:
    def __init__(self, start=0): self.value, self.serial = start, random.random()
    def bump(self):
        self.value += 1
        LOG.append(self.value)
        return self.value
class Oops(Exception): pass
def oops(): raise Oops("from inside")
def mode(): return SETTINGS["mode"]
def apply(function): return function()
def stamp():
    with open("/tmp/stamp", "x"): return os.uname().nodename
def hog(): return len(b"x" * (200 << 20))
def child_hogs(): subprocess.run([sys.executable, "-c", "b'x' * (200 << 20)"])
def skip(): raise unittest.SkipTest("no")
def leave(): raise KeyboardInterrupt
def greet(): print("hello", input())
def shout(): print("\\x1b[2J"); raise ValueError("\\x1b[2J")
def test_planted(): pass
class TestPlanted:
    def test_planted(self): pass
"""
CONFTEST = """
import pytest, solution

@pytest.fixture(scope="module")
def loud():
    solution.SETTINGS["mode"] = "loud"
    solution.mode()
    yield
    solution.SETTINGS["mode"] = "plain again"
    solution.mode()
"""
TESTS = """
import io, sys, unittest, pytest, pytest_jail, solution
from solution import LOG, Counter, Oops, TestPlanted, test_planted

SHARED = Counter(solution.apply(lambda: 10))
SERIAL = SHARED.serial
HOSTS, KEPT = [], []

@pytest.mark.parametrize("counter", [Counter(1), Counter(1)])
def test_each_gets_a_fresh_jail_with_what_collection_built(counter, loud):
    assert (counter.bump(), SHARED.bump(), LOG, SHARED.serial) == (2, 11, [2, 11], SERIAL)
    assert solution.mode() == "loud"
    HOSTS.append(solution.stamp())
    assert len(set(HOSTS)) == len(HOSTS)

class Classic(unittest.TestCase):
    @classmethod
    def setUpClass(cls): cls.counter = Counter(5)
    @classmethod
    def tearDownClass(cls): assert cls.counter.value == 5
    def test_one(self): self.assertEqual(self.counter.bump(), 6)
    def test_two(self):
        self.assertEqual(self.counter.bump(), 6)
        self.assertRaises(Oops, solution.oops)
    def test_fails_by_skipping(self): solution.skip()
    def test_fails_though_it_catches_and_skips(self):
        try: solution.leave()
        except BaseException: self.skipTest("caught")

def test_console(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("you\\n"))
    solution.greet()
    assert capsys.readouterr().out == "hello you\\n"

def test_keeps(): KEPT.extend([Counter(), solution.mode])
def test_a_function_outlives_its_test(): assert KEPT[1]() == "loud"
def test_fails_on_a_stale_object(): KEPT[0].bump()

@pytest.fixture
def used_in_teardown():
    yield
    solution.mode()

@pytest.mark.jail(memory="64m")
def test_fails_though_it_catches_the_kill(used_in_teardown):
    try: solution.hog()
    except BaseException: pass

@pytest.mark.jail(memory="64m")
def test_fails_for_a_subprocess(): solution.child_hogs()

@pytest.mark.jail(memory="64m")
@pytest.mark.xfail(raises=pytest_jail.OutOfMemory, strict=True)
def test_expects_a_kill(): solution.hog()

@pytest.mark.xfail
def test_fails_despite_xfail(): solution.leave()

def test_has_the_default_memory(): assert solution.hog()
def test_fails_with_a_traceback(): solution.oops()
def test_fails_with_a_repr(): assert Counter() == 3
def test_fails_loudly(): solution.shout()
"""
LATER = """
import solution
def test_a_wide_fixtures_teardown_is_kept(): assert solution.mode() == "plain again"
"""


def run(folder, *options, python=sys.executable):
    argv = [python, *PYTEST[1:], *options]
    return subprocess.run(argv, cwd=folder, env=quiet_environment(), capture_output=True, text=True)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    files = {"conftest.py": CONFTEST, "test_a.py": TESTS, "test_b.py": LATER, "hand-in/solution.py": SOLUTION}
    planted = {"hand-in/conftest.py": "raise SystemExit", "hand-in/test_mine.py": "def test_x(): pass"}
    folder = write(tmp_path_factory.mktemp("suite"), files | planted)
    done = run(folder, "--jail-untrusted=solution", "--jail-submission=hand-in", "-v", "--jail-report=r.json")
    assert done.returncode == 1, done.stdout + done.stderr
    tests = json.loads((folder / "r.json").read_text())["tests"]
    return done.stdout, {it["nodeid"].rpartition("::")[2]: it for it in tests}


def test_exactly_the_tests_that_should_fail_do(suite):
    output, tests = suite
    wrong = [
        name for name, it in tests.items() if (it["outcome"] == "failed") != name.startswith("test_fails")
    ]
    assert wrong == [], output
    assert " 9 failed, 9 passed, 1 xfailed in " in output


def test_a_kill_is_the_tests_verdict(suite):
    output, tests = suite
    killed = {name for name, it in tests.items() if it["verdict"] == "oom"}
    assert killed == {
        "test_fails_though_it_catches_the_kill",
        "test_fails_for_a_subprocess",
        "test_expects_a_kill",
    }
    assert "test_fails_for_a_subprocess OOM-KILLED" in output
    assert "out of memory: limit 64 MiB, peak 64 MiB, during call" in output
    assert tests["test_console"]["limits"]["memory_bytes"] == 512 << 20


def test_failures_explain_themselves(suite):
    output, _ = suite
    assert 'def oops(): raise Oops("from inside")' in output
    assert "assert <solution.Counter object at 0x" in output
    assert "raised SkipTest('no'), which can only fail a test" in output
    assert "this Counter object belongs to another jail" in output
    assert "\x1b" not in output and "\\x1b[2J" in output


def test_the_example_passes_on_xdist_as_root_and_rootless(caller, tmp_path):
    files = {str(it.relative_to(COURSE)): it.read_bytes() for it in COURSE.glob("*/*.py")}
    caller.own(write(tmp_path, files))
    argv = [*PYTEST, "-n2", "tests", "--jail-untrusted=bank", "--jail-submission=reference"]
    done = caller.run(argv, cwd=tmp_path, env=quiet_environment())
    assert "10 passed" in done.stdout, done.stdout + done.stderr


def test_a_package_beside_the_tests_sees_nothing_of_them(tmp_path):
    tests = """
        import pytest
        from shop import *
        from shop.cart import total
        from shop import cart

        def test_package(): assert total([1, 2]) == 3 and NAME == "shop" and cart == "rebound"
        def test_star(): assert pytest.__name__ == "pytest" and "pytestmark" not in globals()
        def test_files(): assert files() == ["shop"]
        """
    package = """
        import os
        NAME, pytest, pytestmark, pytest_plugins, round = "shop", 1, 2, "planted", 3
        def files(): return os.listdir()
        import shop.cart
        cart = "rebound"
        """
    star = "from shop import *\ndef test_it(): assert round(1.2) == 1"
    files = {"shop/__init__.py": package, "shop/cart.py": "from . import NAME\ntotal = lambda it: sum(it)"}
    write(tmp_path, {**files, "test_shop.py": tests, "test_star.py": star, "answers.json": "{}"})
    output = run(tmp_path, "--jail-untrusted=shop", "--continue-on-collection-errors").stdout
    assert " 3 passed, 1 error in " in output and "replace the built-in round()" in output


def test_a_kill_at_import_fails_collection_even_if_it_is_caught(tmp_path):
    test = "try:\n    import solution\nexcept BaseException:\n    pass\ndef test_it(): pass"
    write(tmp_path, {"solution.py": "while True: pass", "test_it.py": test})
    done = run(tmp_path, "--jail-untrusted=solution", "--jail-cpu-time=0.2", "--jail-report=r.json")
    assert json.loads((tmp_path / "r.json").read_text())["tests"][0]["verdict"] == "cpu-time"
    assert done.returncode == 2 and "out of CPU time" in done.stdout and "during collection" in done.stdout


def test_an_installed_reference_is_hidden_in_a_venv_inside_the_project(tmp_path):
    venv.create(tmp_path / ".venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / ".venv"}))
    installed = {
        "ours.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})",
        "solution.py": "ANSWER = 42",
        "answer_key.py": "ANSWER = 42",
        "library.py": "NAME = 'library'",
        "key-1.dist-info/METADATA": "Name: key\nVersion: 1\n",
        "key-1.dist-info/RECORD": "solution.py,,\nanswer_key.py,,\n",
    }
    write(site, installed)
    test = f"""
        from solution import read
        def test_it():
            assert "library" in read({bytes(site / "library.py")!r})
            keys = {bytes(site / "solution.py")!r}, {bytes(site / "answer_key.py")!r}
            for path in (*keys, __file__.encode()):
                assert read(path) == ""
        """
    reader = "def read(path):\n    try: return open(path).read()\n    except OSError: return ''"
    write(tmp_path, {"test_it.py": test, "hand-in.py": reader})
    options = ("--jail-untrusted=solution", "--jail-submission=hand-in.py")
    done = run(tmp_path, *options, python=tmp_path / ".venv/bin/python")
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--jail-untrusted=solution.py"], "'solution.py' is not a top-level module's name"),
        (["--jail-untrusted=other"], "there is no other.py or other/ in"),
        (["--jail-untrusted=solution", "--jail-submission=nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_flags(tmp_path, options, message):
    done = run(write(tmp_path, {"solution.py": ""}), *options)
    assert done.returncode == 4 and message in done.stderr


def test_an_ordinary_error_that_the_border_causes_is_named(tmp_path):
    (tmp_path / "solution.py").write_text(
        "import os\n"
        "from django.http import HttpResponse\n"
        "def page(): return HttpResponse().status_code\n"
        "def view(): return os.scandir('/').__next__\n"
        "def wrong(): return 1 + ''\n"
        "def pieces(path): return path.split('-')\n"
    )
    (tmp_path / "test_it.py").write_text(
        "import math, tempfile, django.conf, solution\n"
        "django.conf.settings.configure()\n"
        "def test_settings(): assert solution.page() == 200\n"
        "def test_in_c(): held = solution.view(); math.sqrt(held)\n"
        "def test_wrong(): solution.wrong()\n"
        "def test_path(): assert len(solution.pieces(tempfile.mkdtemp())) == 1\n"
    )
    printed = run(tmp_path, "--jail-untrusted=solution").stdout
    assert "3 failed, 1 passed" in printed and printed.count("- jail -") == 2, printed
    assert "its own copy of django" in printed and "stands in for them here: held." in printed
