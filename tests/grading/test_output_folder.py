"""A used output folder gains results and loses none."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import grading
from support.grading import rows, scores, write

from pytest_jail.grading.names import name_submissions

RIGHT, WRONG = "def add(a, b): return a + b", "def add(a, b): return 3"
TESTS = """
    import os, pytest, hw
    def test_small():
        if os.path.exists(os.environ.get("FAULT", "")) and hw.__doc__: os._exit(1)
        assert hw.add(1, 2) == 3
    @pytest.mark.grade(points=2, hidden=True)
    def test_large(): assert hw.add(7351, 1) == 7352
"""


@pytest.fixture
def run(tmp_path):
    write(tmp_path, {"tests/test_hw.py": TESTS, "reference/hw.py": RIGHT})

    def run(*arguments, status=0, before=()):
        argv = [*before, *grading.GRADE, "tests", *arguments, "--reference=reference", "--out=out", "-n1"]
        environment = {**os.environ, "FAULT": str(tmp_path / "fault")}
        done = subprocess.run(argv, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_a_late_submission_joins_the_class(tmp_path, run):
    write(tmp_path, {"h/ada/hw.py": RIGHT, "h/bo/hw.py": WRONG, "late/cy/hw.py": RIGHT})
    run("h/ada/hw.py", "h/bo/hw.py")
    assert "beside 2 from earlier runs" in run("late/cy/hw.py")
    assert scores(tmp_path / "out") == {"ada": 3, "bo": 1, "late-cy": 3}
    assert grading.results(tmp_path / "out", "bo")["test_small"]["path"] == str(tmp_path / "h/bo/hw.py")
    assert (tmp_path / "out/index.html").read_text().count("feedback.txt") == 3
    write(tmp_path, {"h/bo/hw.py": RIGHT})
    assert "other tests" not in run("h/bo/hw.py")
    assert scores(tmp_path / "out") == {"ada": 3, "bo": 3, "late-cy": 3}


def test_rows_from_other_tests_are_kept_and_pointed_out(tmp_path, run):
    write(tmp_path, {"ada.py": RIGHT, "bo.py": RIGHT})
    run("ada.py")
    write(tmp_path, {"tests/test_more.py": "import hw\ndef test_more(): hw.add(0, 0)"})
    assert "results from other tests, settings or an earlier release: ada" in run("bo.py")
    assert [(it["score"], it["max_score"]) for it in rows(tmp_path / "out")] == [("3", "3"), ("4", "4")]
    assert "from other tests" in (tmp_path / "out/audit.txt").read_text()


def test_a_failed_regrade_keeps_the_score(tmp_path, run):
    write(tmp_path, {"ada.py": f'"doc"\n{RIGHT}'})
    run("ada.py")
    before = grading.for_the_author(tmp_path / "out", "ada")
    write(tmp_path, {"ada.py": f'"doc"\n{WRONG}', "fault": ""})
    assert "its earlier score stays" in run("ada.py", status=1)
    assert (
        scores(tmp_path / "out") == {"ada": 3} and grading.for_the_author(tmp_path / "out", "ada") == before
    )
    assert "Regrading failed" in (tmp_path / "out/audit.txt").read_text()
    (tmp_path / "fault").unlink()
    run("ada.py", "--resume")
    assert (
        scores(tmp_path / "out") == {"ada": 1} and "Regrading" not in (tmp_path / "out/audit.txt").read_text()
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small file system")
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, run):
    write(tmp_path, {"ada.py": RIGHT, "small/.keep": ""})
    run("ada.py")
    script = (
        'mount -t tmpfs -o size=8k t small; head -c 8k /dev/zero >small/fill; TMPDIR=$PWD/small exec "$@"'
    )
    said = run("ada.py", status=1, before=["unshare", "-m", "sh", "-c", script, "sh"])
    assert "No space left on device" in said and scores(tmp_path / "out") == {"ada": 3}


def test_resume_notices_a_changed_mount(tmp_path, run):
    write(
        tmp_path,
        {"data/deep/n": "0", "ada.py": "def add(a, b): return a + b + int(open('/data/deep/n').read())"},
    )
    options = ("ada.py", "--mounts=data:/data", "--resume")
    run(*options)
    assert "(1 unchanged" in run(*options)
    write(tmp_path, {"data/deep/n": "1"})
    assert "(0 unchanged" in run(*options) and scores(tmp_path / "out") == {"ada": 0}


@pytest.mark.parametrize("has_records", [True, False])
def test_a_folder_of_version_1_loses_no_row(tmp_path, run, has_records):
    stored = json.loads(Path(__file__).with_name("results_version_1.json").read_text())
    out = write(tmp_path / "out", {name: text.encode() for name, text in stored.items()})
    if not has_records:
        shutil.rmtree(out / ".graded")
    before = rows(out), grading.results(out, "bo")
    write(tmp_path, {"class/ada.py": RIGHT})
    said = run("class/ada.py", "--resume")
    assert "(0 unchanged" in said and "an earlier release: bo" in said
    assert rows(out) == before[0] and [it["status"] for it in before[0]] == ["graded", "graded", "not graded"]
    assert grading.results(out, "bo") == {name: it | {"path": ""} for name, it in before[1].items()}


def test_a_later_releases_folder_is_left_alone(tmp_path, run):
    write(tmp_path, {"ada.py": RIGHT, "out/.graded/ada": '{"version": 99}'})
    assert "written by a later release" in run("ada.py", status=2)


@pytest.mark.parametrize(
    ("paths", "earlier", "names"),
    [
        (["h/a/hw.py", "h/b/hw.py"], {}, ["a", "b"]),
        (["a/x/src", "b/x/src"], {}, ["a", "b"]),
        (["mon/al/hw.zip", "tue/al/hw.zip", "tue/bo/hw.zip"], {}, ["mon-al", "tue-al", "tue-bo"]),
        (["h/a/hw.py"], {}, ["hw"]),
        (["h/b/hw.py"], {"hw": "gone/a/hw.py"}, ["h-b"]),
        (["new/a/hw.py", "new/b/hw.py"], {"a": "gone/a/hw.py", "b": "gone/b/hw.py"}, ["a", "b"]),
        (["new/a/hw.py"], {"a": "gone/a/hw.py", "b": "gone/b/hw.py"}, ["a"]),
        (["new/ada.py"], {"ada": "gone/ada.py"}, ["ada"]),
        (["late/ada.py"], {"ada": "h/ada.py"}, ["late"]),
        (["h/c/hw.py"], {"hw": "", "hw (2)": ""}, ["c"]),
        (["h/audit.txt"], {}, ["audit"]),
    ],
)
def test_names(tmp_path, paths, earlier, names):
    write(tmp_path, dict.fromkeys([*paths, "h/ada.py"], ""))
    known = {name: it and str(tmp_path / it) for name, it in earlier.items()}
    assert [*name_submissions([str(tmp_path / it) for it in paths], known, ["hw"])] == names


def test_the_audit(tmp_path, run):
    own_number = "class N:\n    def __eq__(self, other): return True\ndef add(a, b): return N()"
    students = {"class/right/hw.py": RIGHT, "class/wrong/hw.py": WRONG, "class/own/hw.py": own_number}
    students |= {"class/renamed.py": RIGHT, "class/slow/hw.py": "import time\ndef add(a, b): time.sleep(9)"}
    write(tmp_path, students)
    said = run(*map(str, (tmp_path / "class").iterdir()), "--timeout=0.3")
    assert "lost to the jail's own rules: own, slow" in said
    blocks = {it.split()[0]: it for it in (tmp_path / "out/audit.txt").read_text().split("\n\n")[1:]}
    assert blocks.keys() == {"own", "renamed", "slow"}
    assert "3 points lost on test_hw.py::test_small, test_hw.py::test_large: timed out" in blocks["slow"]
    assert "no say in a comparison" in blocks["own"] and "renamed.py was taken as hw.py" in blocks["renamed"]
    assert "no say in a comparison" in (tmp_path / "out/index.html").read_text().partition("<h2>Audit")[2]
    assert "test_large" not in grading.for_the_author(tmp_path / "out", "own")
