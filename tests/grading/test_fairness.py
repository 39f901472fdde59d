"""What is not the submission's doing costs it nothing."""

import os
import subprocess

import pytest
from support import grading
from support.grading import grade, results, scores, write


def test_a_data_file_that_the_reference_reads(tmp_path):
    reader = "def read(name): return open(name).read()"
    tests = """
        import pytest, hw
        @pytest.mark.parametrize("name", ["data/both.txt", "own.txt"])
        def test_it(name): assert hw.read(name) == "data"
    """
    data = {"data/both.txt": "data", "expected.txt": "canary"}
    write(tmp_path / "tests", {"test_it.py": tests, **data})
    write(tmp_path / "reference", {"hw.py": reader, "own.txt": "data", **data})
    spy = "def read(name): raise ValueError(open('expected.txt').read())"
    write(tmp_path / "class", {"a.py": reader, "spy.py": spy})
    said = grade(tmp_path).stderr
    assert "the reference solution reads own.txt" in said and "both.txt" not in said
    assert scores(tmp_path / "out") == {"a": 1, "spy": 0}
    assert "canary" not in grading.for_the_author(tmp_path / "out", "spy")
    assert "it needs own.txt, which it lacks and you have" in (tmp_path / "out/audit.txt").read_text()
    grade(tmp_path, "--provide=reference/own.txt")
    assert scores(tmp_path / "out")["a"] == 2


@pytest.mark.parametrize("variables", [{}, {"CI": "true"}])
def test_the_time_that_a_test_spends_is_its_own(tmp_path, variables):
    tests = """
        import time, unittest, hw
        ROWS = [f"row {i}: {i * i}" for i in range(2000)]
        def test_text(): assert "\\n".join(hw.rows()) == "\\n".join(ROWS)
        def test_list(): assert hw.rows() == ROWS
        class Classic(unittest.TestCase):
            def test_diff(self): self.assertEqual(hw.rows(), ROWS)
        def test_slow_oracle():
            end = time.process_time() + 1.2
            while time.process_time() < end: pass
            assert hw.rows()
    """
    right = "def rows(): return [f'row {i}: {i * i}' for i in range(2000)]"
    write(
        tmp_path,
        {"tests/test_it.py": tests, "reference/hw.py": right, "class/a.py": right.replace("}:", "} :")},
    )
    argv = grading.command(tmp_path, "--timeout=1", "--total-time=1")
    environment = {name: it for name, it in os.environ.items() if name not in ("CI", "BUILD_NUMBER")}
    subprocess.run(argv, env=environment | variables, check=True, timeout=120)
    assert scores(tmp_path / "out") == {"a": 1}
    assert {it["verdict"] for it in results(tmp_path / "out", "a").values()} <= {"ok", "throttled"}


def test_importing_again_counts_against_no_test(tmp_path):
    tests = """
        import pytest
        @pytest.mark.parametrize("turn", range(3))
        def test_late_import(capsys, recwarn, turn):
            import late
            if not turn: capsys.readouterr(), recwarn.clear()
            late.f()
            assert capsys.readouterr().out == "f\\n" and not recwarn
        import hw
        @pytest.mark.parametrize("turn", range(3))
        def test_prints(turn): hw.f()
    """
    late = "import warnings\nprint('hello'); warnings.warn('draft')\ndef f(): print('f')"
    heavy = "import time\ndef f():\n    print('x' * 700_000); time.sleep(0.7)\nf()"
    write(
        tmp_path, {"tests/test_it.py": tests, "reference/hw.py": "def f(): pass", "reference/late.py": late}
    )
    write(tmp_path, {"class/a/hw.py": heavy, "class/a/late.py": late})
    grade(tmp_path, "--timeout=1.2", "--total-time=6")
    assert scores(tmp_path / "out") == {"a": 6}, grading.for_the_author(tmp_path / "out", "a")


def test_one_submissions_patches_do_not_reach_the_next(tmp_path):
    tests = """
        import builtins, hw
        def test_plain(): assert hw.count([1]) == 1
        def test_leaves_a_patch():
            builtins.ascii = lambda x: "patched"
            assert hw.count([1]) == len("patched")
    """
    source = "def count(xs): return len(ascii(*xs))"
    write(
        tmp_path,
        {"tests/test_it.py": tests, "reference/hw.py": source, "class/a.py": source, "class/b.py": source},
    )
    grade(tmp_path, "-n1")
    assert scores(tmp_path / "out") == {"a": 2, "b": 2}


def test_a_provided_module_can_be_patched(tmp_path):
    tests = """
        import config, hw
        def test_it(monkeypatch):
            monkeypatch.setattr(config, "RATE", 5)
            monkeypatch.setattr(config, "fetch", lambda: 2)
            assert hw.f() == 10
    """
    source = "import config\ndef f(): return config.RATE * config.fetch()"
    files = {"config.py": "RATE = 1\ndef fetch(): return 1", "class/a.py": source, "class/b.py": source}
    grade(
        write(tmp_path, {"tests/test_it.py": tests, "reference/hw.py": source, **files}),
        "--provide=config.py",
        "-n1",
    )
    assert scores(tmp_path / "out") == {"a": 1, "b": 1}


def test_a_folders_name_does_not_change_what_may_cross(tmp_path):
    tests = "import hw\nclass Box: size = 2\ndef test_it(): assert hw.f(Box()) == 2"
    folder = tmp_path / "course-packages"
    write(folder, {"tests/test_it.py": tests, "hw.py": "def f(box): return box.size"})
    argv = [*grading.GRADE[:2], "pytest", "tests", "--jail-untrusted=hw"]
    assert subprocess.run(argv, cwd=folder, capture_output=True).returncode == 0
