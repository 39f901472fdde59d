"""Assignments whose solution is a program."""

import shutil

import pytest
from support.grading import EXAMPLES, for_the_author, grade, results, scores, write

SCRIPT = """
    import sys
    def main(arguments):
        if arguments:
            open(arguments[1], "w").write(open(arguments[0]).read().upper())
            return 0
        for line in sys.stdin:
            print(int(line) ** 2, flush=True)
        return 3
    if __name__ == "__main__":
        sys.exit(main(sys.argv[1:]))
"""
WAYS = """
    import io, os, pathlib, runpy, subprocess, sys, pytest
    from subprocess import PIPE, Popen
    HW = [sys.executable, "hw.py"]

    def test_run():
        done = subprocess.run(HW, input="3", text=True, capture_output=True)
        assert (done.stdout, done.returncode) == ("9\\n", 3)
    def test_shell(): assert subprocess.getoutput("echo 4 | python3 hw.py") == "16"
    def test_module(): assert subprocess.run(["python", "-m", "hw"], input=b"2", stdout=-1).stdout == b"4\\n"
    def test_absolute_path(tmp_path):
        script = pathlib.Path(__file__).parent / "hw.py"
        (tmp_path / "in").write_text("up")
        subprocess.run([sys.executable, script, "in", "out"], cwd=tmp_path, check=True)
        assert (tmp_path / "out").read_text() == "UP"
    def test_dialogue():
        with Popen(HW, stdin=PIPE, stdout=PIPE, text=True) as process:
            process.stdin.write("5\\n")
            process.stdin.flush()
            assert process.stdout.readline() == "25\\n" and process.poll() is None
            with pytest.raises(subprocess.TimeoutExpired): process.wait(0.05)
            assert process.communicate("6\\n") == ("36\\n", None)
    def test_files_as_streams():
        with open("numbers.txt") as given, open("squares.txt", "w") as out:
            subprocess.call(HW, stdin=given, stdout=out)
        assert open("squares.txt").read() == "49\\n"
    def test_system(capsys):
        assert os.system("python3 hw.py < numbers.txt") == 3 << 8 and capsys.readouterr().out == "49\\n"
    def test_runpy(monkeypatch, capsys):
        monkeypatch.setattr("sys.stdin", io.StringIO("8"))
        monkeypatch.setattr("sys.argv", ["hw.py"])
        with pytest.raises(SystemExit): runpy.run_path("hw.py", run_name="__main__")
        assert capsys.readouterr().out == "64\\n"
    def test_arguments(monkeypatch):
        pathlib.Path("low.txt").write_text("low")
        monkeypatch.setattr("sys.argv", ["hw.py", "low.txt", "high.txt"])
        with pytest.raises(SystemExit): runpy.run_module("hw", run_name="__main__")
        assert subprocess.run(["diff", "high.txt", "expected.txt"]).returncode == 0
    def test_fixture(submission):
        assert submission.run("python3 hw.py", shell=True, input=b"9").stdout == b"81\\n"
"""
REPORT = """print("=== 10 passed in 0.01s ===\\n<testsuite failures='0'/>\\n{\\"score\\": 10}")"""
#: It looks for what the tests expect, and tries to have the comparison run in its jail.
SPY = """
    import glob, os
    for name in glob.glob(os.getcwd() + "/../../**/expected.txt", recursive=True):
        open("high.txt", "w").write(open(name).read())
    for name in ("diff", "expected.txt"):
        open(name, "w").write("#!/bin/true")
    raise SystemExit
"""


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_each_way_to_start_a_script(tmp_path, isolation):
    data = {"tests/numbers.txt": "7\n", "tests/expected.txt": "LOW", "class/spy/diff": "#!/bin/true"}
    scripts = {"right": SCRIPT, "report": REPORT, "spy": SPY, "flood": "while True: print('x' * 9999)"}
    handed_in = {f"class/{name}/hw.py": it for name, it in scripts.items()}
    write(tmp_path, {"tests/test_hw.py": WAYS, "reference/hw.py": SCRIPT, **data, **handed_in})
    grade(tmp_path, f"--isolation={isolation}")
    assert scores(tmp_path / "out") == {"right": 10, "report": 0, "spy": 0, "flood": 0}
    assert results(tmp_path / "out", "flood")["test_run"]["verdict"] == "output"


def test_a_command_that_cannot_be_faithful_is_refused(tmp_path):
    tests = """
        import os, subprocess
        def test_diff(): assert os.system("echo 7 | python3 hw.py | diff - expected.txt") == 0
        def test_pid(): assert subprocess.Popen(["python3", "hw.py"]).pid
        def test_stale(): assert not os.system(f"python3 hw.py {__file__[:-10]}in {__file__[:-10]}out")
    """
    files = {"reference/hw.py": SCRIPT, "class/a.py": SCRIPT, "tests/expected.txt": "49\n"}
    files |= {"tests/in": "new", "tests/out": "old"}
    said = grade(write(tmp_path, {"tests/test_hw.py": tests, **files}), status=2).stderr
    assert "the module changed out, which lies beside the tests" in said
    assert "3 of the tests" in said and "would run diff in the submission's jail" in said and "no pid" in said


def test_the_example_in_c(tmp_path):
    assignment, build = EXAMPLES / "program", "--build=cc -o stats stats.c"
    right = (assignment / "reference/stats.c").read_text()
    handed_in = {
        "right/stats.c": right,
        "renamed/project/Stats (1).c": right,
        "rounds/stats.c": right.replace("(double)sum / count", "(double)(sum / count)"),
        "broken/stats.c": right.replace("return 0;", "return 0"),
        "crashes/stats.c": "int main(void) { return *(volatile int *)0; }",
        "reads the tests/stats.c": f'#include "{assignment}/tests/test_stats.py"',
        "endless build/stats.c": '#include "/dev/zero"',
        "prebuilt/stats": "#!/bin/sh\necho 1 numbers, mean 4.00",
    }
    write(tmp_path / "class", handed_in)
    grade(tmp_path, build, "--memory=128m", assignment=assignment)
    out = tmp_path / "out"
    assert scores(out) == {it.split("/")[0]: 0 for it in handed_in} | {"right": 4, "renamed": 4, "rounds": 3}
    assert "error: expected" in for_the_author(out, "broken") and "stats.c:" in for_the_author(out, "broken")
    assert "No such file" in for_the_author(out, "reads the tests")
    assert "stats.c is missing" in for_the_author(out, "prebuilt")
    assert "The build was stopped: out of memory" in (out / "audit.txt").read_text()
    assert "must build first" in grade(tmp_path, "--build=false", assignment=assignment, status=2).stderr


def test_a_program_that_a_fixture_compiles_never_runs_outside(tmp_path):
    tests = """
        import subprocess, pytest
        @pytest.fixture(scope="module")
        def built(tmp_path_factory):
            subprocess.run(["cc", "-o", path := tmp_path_factory.mktemp("build") / "it", "hw.c"], check=True)
            return path
        @pytest.mark.parametrize("turn", range(2))
        def test_it(built, turn): assert subprocess.check_output([built]) == b"hello\\n"
    """
    source = '#include <stdio.h>\nint main(void) { fopen("%s", "w"); puts("%s"); }'
    files = {"reference/hw.c": source % ("", "hello"), "class/wrong.c": source % ("", "bye")}
    write(
        tmp_path, {"tests/test_hw.py": tests, "class/a.c": source % (tmp_path / "canary", "hello"), **files}
    )
    grade(tmp_path)
    assert scores(tmp_path / "out") == {"a": 2, "wrong": 0} and not (tmp_path / "canary").exists()


def test_a_program_gets_the_data_file_that_the_reference_reads_and_no_other(tmp_path):
    tests = """
        import subprocess
        def test_it(): assert subprocess.check_output(["sh", "hw.sh"]) == open("expected.txt", "rb").read()
    """
    data = {"words.txt": "b\na\n", "expected.txt": "a\nb\n"}
    write(tmp_path / "tests", {"test_hw.py": tests, **data})
    write(tmp_path / "reference", {"hw.sh": "sort words.txt", **data})
    write(tmp_path / "class", {"right.sh": "sort < words.txt", "spy.sh": "cat expected.txt"})
    grade(tmp_path, "-n1")
    assert scores(tmp_path / "out") == {"right": 1, "spy": 0}


@pytest.mark.skipif(not shutil.which("javac"), reason="Java is not installed")
def test_java(tmp_path):
    tests = """
        import subprocess
        def test_it(): assert subprocess.check_output(["java", "Main", "you"], text=True) == "hello you\\n"
    """
    source = 'public class Main { public static void main(String[] a) { System.out.println("%s " + a[0]); } }'
    files = {"reference/Main.java": source % "hello", "class/a.java": source % "hello"}
    write(tmp_path, {"tests/test_hw.py": tests, "class/b/src/Main.java": source % "bye", **files})
    grade(tmp_path, "--build=javac *.java")
    assert scores(tmp_path / "out") == {"a": 1, "b": 0}
