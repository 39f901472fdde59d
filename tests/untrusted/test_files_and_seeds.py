"""A test's temporary files and random seed, on their way to an untrusted module."""

import re
import subprocess

import pytest
from support import grading
from support.runs import PYTEST, quiet_environment

SOLUTION = """
    import os, pathlib, random, shutil, sys

    def run(code, *args): return eval(code)(*args)
    def read(path): return pathlib.Path(path).read_text()
    def upper(source, target): pathlib.Path(target).write_text(read(source).upper())
    def roll(): return random.random()
    def forge(changes):
        frame = sys._getframe()
        while "operations" not in vars(frame.f_locals.get("self", sys)):
            frame = frame.f_back
        open("mine", "w").close()
        frame.f_locals["self"].operations["give_files"] = lambda: eval(changes[::-1])
"""
FILES = """
    import os, tempfile, pytest
    from solution import read, run, upper

    @pytest.fixture(scope="module")
    def wide(tmp_path_factory):
        (path := tmp_path_factory.mktemp("wide") / "data").write_text("wide")
        assert read(path) == "wide"
        return path

    @pytest.mark.parametrize("turn", range(2))
    def test_wide(wide, turn): assert read(wide) == "wide"

    def test_in_and_out(tmp_path):
        for text in ("one", "two"):
            (tmp_path / "in").write_text(text)
            upper(tmp_path / "in", target=str(tmp_path / "out"))
            assert (tmp_path / "out").read_text() == text.upper()
        (tmp_path / "in").unlink()
        with pytest.raises(FileNotFoundError):
            read(tmp_path / "in")

    def test_folders(tmpdir):
        tmpdir.mkdir("old").join("file").write("x")
        run("lambda it: shutil.move(it[0] / 'old', it[0] / 'new')", [tmpdir])
        assert os.listdir(tmpdir) == ["new"] and tmpdir.join("new/file").read() == "x"

    def test_working_directory(tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "in").write_text("here")
        upper("in", "out")
        assert (tmp_path / "out").read_text() == "HERE"

    def test_tempfile():
        with tempfile.NamedTemporaryFile("w+") as file:
            file.write("named")
            file.flush()
            upper(file.name, file.name)
            file.seek(0)
            assert file.read() == "NAMED"

    def test_its_own_working_directory():
        with open("the test's", "w") as file: file.write("text")
        upper("the test's", "the module's")
        assert open("the module's").read() == "TEXT" and run("lambda: os.getcwd()") == os.getcwd()

    def test_its_own_temporary_file():
        folder = run("lambda: __import__('tempfile').mkdtemp()")
        assert os.path.isdir(folder)

    def test_a_missing_folder(tmp_path):
        with pytest.raises(FileNotFoundError): run("lambda it: open(it, 'w')", tmp_path / "no/file")

    def test_a_mode(tmp_path):
        (tmp_path / "fixed").touch(0o444)
        with pytest.raises(PermissionError): run("lambda it: open(it, 'w')", tmp_path / "fixed")

    def test_paths_in_a_text(tmp_path):
        (tmp_path / "in").write_text("in")
        assert run("lambda it: read(it.split()[1])", f"cat {tmp_path}/in") == "in"
"""
HOSTILE = """
    import os, pytest
    from solution import forge, read, run
    from pytest_jail.remote.errors import CannotCross

    @pytest.fixture
    def named(tmp_path):
        (tmp_path / "expected").write_text("secret")
        (tmp_path / "link").symlink_to(os.path.dirname(__file__))
        (tmp_path / "in").write_text("in")
        assert read(tmp_path / "in") == "in"
        yield tmp_path / "in"
        assert sorted(os.listdir(tmp_path)) == ["expected", "in", "link"]
        assert (tmp_path / "expected").read_text() == "secret"
        assert not os.path.exists(f"{os.path.dirname(__file__)}/planted")

    def test_unnamed(named):
        assert run("lambda it: os.listdir(it.parent)", named) == ["in"]
        run("lambda it: (it.parent / 'expected').write_text('forged')", named)

    def test_echo(named):
        with pytest.raises(FileNotFoundError):
            read(run("lambda it: str(it.parent / 'expected')", named))

    def test_pickle(tmp_path):
        run("lambda it: it.write_text('cos\\\\nmkdir\\\\n(Vplanted\\\\ntR.')", tmp_path / "saved")
        try: __import__("pickle").loads((tmp_path / "saved").read_bytes())
        finally: assert not os.path.exists("planted")

    def test_outside(named, tmp_path):
        for path in (__file__, tmp_path / "link/test_it.py", f"{tmp_path}/{'../' * 20}{__file__}"):
            with pytest.raises(FileNotFoundError):
                read(path)

    def test_links_and_code(named):
        run("lambda it: [(it.parent / 'l').symlink_to('/etc'), os.mkfifo(it.parent / 'f')]", named)
        run("lambda it: (it.parent / 'difflib.py').write_text('1 / 0')", named)

    def test_forged(named, tmp_path):
        paths = [f"{os.path.dirname(__file__)}/planted", f"{tmp_path}/link/planted", f"{tmp_path}/link"]
        forge(repr((*((it, b"x") for it in paths), (f"{tmp_path}/expected", False)))[::-1])

    JUNK = [("{}/../planted", b""), ("planted", b""), ("{}/a", 1.5), ("{}/\\0", b"")]

    @pytest.mark.parametrize("change", JUNK)
    def test_junk_fails(named, tmp_path, change):
        forge(repr(((change[0].format(tmp_path), change[1]),))[::-1])

    def test_too_much(tmp_path):
        (tmp_path / "large").write_bytes(bytes(33 << 20))
        with pytest.raises(CannotCross, match="32 MiB"):
            read(tmp_path / "large")
"""


def pytest_on(folder, tests, *flags):
    grading.write(folder, {"tests/test_it.py": tests, "reference/solution.py": SOLUTION})
    argv = [*PYTEST, "tests", "--jail-untrusted=solution", "--jail-submission=reference", "-rfE", *flags]
    return subprocess.run(argv, cwd=folder, env=quiet_environment(), capture_output=True, text=True).stdout


@pytest.mark.parametrize("flags", ["--jail-isolation=namespaces", "--jail-isolation=landlock -n1"])
def test_named_temporary_files_cross(tmp_path, flags):
    assert " 11 passed in " in pytest_on(tmp_path, FILES, *flags.split())
    assert (tmp_path / "the test's").read_text() == "text" and not (tmp_path / "the module's").exists()


def test_grading_with_files(tmp_path):
    tests = f"""{FILES}
    def test_data(): assert read("data/in") == read(os.path.dirname(__file__) + "/data/in") == "data"
    def test_stale():
        upper("data/in", "stale")
        assert open("stale").read() == "DATA"
    def test_nothing_else(): assert not {{"secret", "test_it.py"}} & {{*run("os.listdir")}}
    """
    data = {"tests/data/in": "data", "tests/stale": "old", "tests/secret": ""}
    submissions = {"class/right.py": SOLUTION, "class/wrong.py": SOLUTION.replace(".upper()", "")}
    grading.write(
        tmp_path, {"tests/test_it.py": tests, "reference/solution.py": SOLUTION, **data, **submissions}
    )
    grading.grade(tmp_path, "-n1")
    assert grading.scores(tmp_path / "out") == {"right": 14, "wrong": 9}


def test_the_projects_own_files_are_refused_by_name(tmp_path):
    tests = """
        import contextlib
        from solution import read, run
        def test_reads():
            with contextlib.suppress(OSError): read("data.txt")
        def test_writes(): run("lambda: open('data.txt', 'w').write('new')")
        def test_appends(): run("lambda it: open(it, 'a').write('more')", "data.txt")
        def test_has_it(): assert open("data.txt").read() == "old"
    """
    output = pytest_on(grading.write(tmp_path, {"data.txt": "old"}), tests)
    assert "the test names data.txt" in output and "the module wrote data.txt" in output
    assert " 3 failed, 1 passed in " in output and (tmp_path / "data.txt").read_text() == "old"


def test_what_the_module_cannot_do_to_shared_files(tmp_path):
    output = pytest_on(tmp_path, HOSTILE)
    failed = set(re.findall(r"FAILED tests/test_it.py::test_(\w+)", output))
    assert failed == {"junk_fails", "unnamed", "outside", "pickle"} and " 7 failed, 4 passed in " in output, (
        output
    )
    assert all(
        it in output for it in ("files were refused", "it was not given", "unpickles", "does not have")
    )


def test_a_seed_reaches_the_module_unless_the_test_has_drawn_from_it(tmp_path):
    tests = """
        import random
        from solution import roll, run

        def test_seeded():
            for _ in range(2):
                random.seed(5)
                mine = random.Random(5)
                assert [roll(), roll()] == [mine.random(), mine.random()]

        def test_numpy():
            import numpy
            numpy.random.seed(5)
            assert run("lambda: __import__('numpy').random.rand()") == numpy.random.RandomState(5).rand()

        def test_drawn():
            random.seed(5)
            random.random()
            assert run("lambda: random.getstate()") != random.getstate()
    """
    assert " 3 passed in " in pytest_on(tmp_path, tests)


@pytest.mark.parametrize(("reference", "score"), [("return None", 0), ("random.random()", 1)])
def test_a_submission_gets_a_seed_only_where_the_reference_used_it(tmp_path, reference, score):
    tests = """
        import random, solution

        def test_it():
            random.seed(5)
            solution.start()
            secret = random.randrange(10**9)
            assert solution.guess(lambda: secret) == secret
    """
    honest = f"import random\ndef start(): {reference}\ndef guess(ask): return ask()"
    cheat = "import random\ndef start(): pass\ndef guess(ask): return random.randrange(10**9)"
    files = {"reference/solution.py": honest, "class/honest.py": honest, "class/cheat.py": cheat}
    grading.write(tmp_path, {"tests/test_it.py": tests, **files})
    grading.grade(tmp_path)
    assert grading.scores(tmp_path / "out") == {"honest": 1, "cheat": score}
