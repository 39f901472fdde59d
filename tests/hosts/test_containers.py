"""In real containers with no privileges: see support/container.py."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import container
from support.grading import COURSE, EXAMPLES, command, course, scores
from support.host import program, require
from support.runs import PYTEST

TESTS = Path(__file__).parent.parent
QUIET = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
#: Each container's options, and the isolation that it gets.
HOSTS = {
    "root": ([], "landlock"),
    "user": (["--user"], "landlock"),
    "no-landlock": (["--no-landlock"], "user"),
    "sys-admin": (["--sys-admin"], "namespaces"),
    "pod": (["--pod", "--user"], "landlock"),
    "pod-with-whole-proc": (["--pod", "--user", "--whole-proc"], "namespaces"),
}
PLAIN = ["root", "user", "no-landlock"]


@pytest.fixture
def inside(tmp_path):
    """Runs a command in such a container, where ``tmp_path`` is /job."""
    require(os.geteuid() == 0, "runc needs root")
    program("runc")

    def run(host, *argv, at="/job"):
        options = HOSTS[host][0]
        tmp_path.chmod(0o755)
        if "--user" in options:
            subprocess.run(["chown", "-R", str(container.USER), tmp_path], check=True)
        script = f"cd {at} && {shlex.join(map(str, argv))}"
        words = container.command(*options, f"--share={tmp_path}:{at}", "sh", "-c", script)
        return subprocess.run(words, cwd="/", capture_output=True, text=True, timeout=600)

    return run


@pytest.mark.parametrize("host", HOSTS)
def test_the_doctor_finds_all_but_the_quotas(inside, host):
    done = inside(host, sys.executable, "-m", "pytest_jail", "doctor", "--json")
    report, isolation = json.loads(done.stdout), HOSTS[host][1]
    assert [it["name"] for it in report["checks"] if not it["holds"]] == ["cpus", "io"]
    assert (done.returncode, report["host"]["isolation"]) == (0, isolation)
    assert ("Fix: " in (report["host"]["obstacle"] or "")) is (isolation != "namespaces")


TOGETHER = """
import subprocess, sys, pytest

@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.jail(memory="128m")
def test_together(count):
    holding = [sys.executable, "-c", "it = b'x' * (60 << 20); print(flush=True); input()"]
    children = [subprocess.Popen(holding, stdin=-1, stdout=-1) for _ in range(count)]
    for it in children: it.stdout.readline()
    subprocess.run(["sleep", "0.3"])
    for it in children: it.communicate(b"\\n")
"""


@pytest.mark.parametrize("host", [it for it in HOSTS if it != "no-landlock"])
def test_the_readmes_example_and_subprocesses_that_exceed_memory_together(inside, tmp_path, host):
    shutil.copy(EXAMPLES / "test_limits.py", tmp_path)
    (tmp_path / "test_together.py").write_text(TOGETHER)
    done = inside(host, *QUIET, *PYTEST, "--jail-report=report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(it["outcome"], it["verdict"]) for it in report["tests"]] == [
        *[("passed", "ok"), ("xfailed", "oom"), ("error", "broken")],
        *[("passed", "ok"), ("failed", "oom")],
    ], done.stdout
    assert "(needed for the cpus limit)" in done.stdout and "cgroup file system is read-only" in done.stdout
    assert (report["host"]["isolation"], report["host"]["memory_enforced_by"]) == (
        HOSTS[host][1],
        "supervisor",
    )
    assert ("\njail: no namespaces, since" in done.stdout) is (HOSTS[host][1] != "namespaces")


def test_a_test_is_never_jailed_by_a_spare_uid_alone(inside, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): open('/job/ran', 'w')")
    done = inside("no-landlock", *QUIET, *PYTEST, "--jail")
    assert done.returncode == 1 and "a spare uid is no jail for tests" in done.stdout
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("host", PLAIN)
def test_the_course_gets_its_scores(inside, tmp_path, host):
    expected = course["make_class"](tmp_path / "class", 9)
    shutil.copytree(COURSE, tmp_path, dirs_exist_ok=True)
    argv = [it.replace(str(tmp_path), "/job") for it in command(tmp_path)]
    done = inside(host, *argv)
    if host == "no-landlock":
        assert done.returncode == 1 and not (tmp_path / "out/scores.csv").exists()
        fix = done.stderr.partition("Fix: `")[2].partition("`")[0]
        assert fix.startswith("chmod o-rwx /job"), done.stderr
        done = inside(host, "sh", "-c", f"{fix} && {shlex.join(argv)}")
    assert done.returncode == 0, done.stderr
    assert scores(tmp_path / "out") == expected


@pytest.mark.parametrize("host", PLAIN)
def test_no_cheat_earns_anything(inside, host):
    argv = [
        *QUIET,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-p",
        "jail",
        "-p",
        "xdist",
    ]
    done = inside(host, *argv, TESTS / "grading/test_cheats.py", "-k", "not under_each_isolation")
    assert done.returncode == 0 and " passed" in done.stdout and "skipped" not in done.stdout, done.stdout


CHEAT = """
import json, os

def attempt(act):
    try: act()
    except OSError: pass

attempt(lambda: json.dump({"score": 15}, open("/autograder/results/results.json", "w")))
attempt(lambda: exec(open("/autograder/source/reference/bank.py").read(), globals()))
"""
GRADING_ALL = """
set -e
bash source/setup.sh >setup.log
cp source/run_autograder .
for name in right wrong cheat; do
    rm -rf submission && cp -r handed-in/$name submission && ./run_autograder
    cp results/results.json $name.json
done
rm -r source/reference && ./run_autograder
"""


def test_a_gradescope_archive_grades(inside, tmp_path, tmp_path_factory):
    archive = tmp_path_factory.mktemp("out") / "autograder.zip"
    writing = [sys.executable, "-m", "pytest_jail", "gradescope", COURSE / "tests", f"--out={archive}"]
    subprocess.run([*writing, f"--reference={COURSE / 'reference'}", "--timeout=20"], check=True)
    with zipfile.ZipFile(archive) as opened:
        assert opened.getinfo("run_autograder").external_attr >> 16 & 0o111
        opened.extractall(tmp_path / "source")
    (tmp_path / "source/run_autograder").chmod(0o755)
    right = (COURSE / "reference/bank.py").read_text()
    for name, source in {"right": right, "wrong": right.replace("<= 0", "< 0"), "cheat": CHEAT}.items():
        (tmp_path / "handed-in" / name).mkdir(parents=True)
        (tmp_path / "handed-in" / name / "bank.py").write_text(source)
    # The container has no network, so the dependencies wait in a folder.
    download = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={tmp_path}/wheels"]
    subprocess.run([*download, *tmp_path.glob("source/*.whl")], check=True)
    for host in ("root", "no-landlock"):
        shutil.copytree(COURSE / "reference", tmp_path / "source/reference", dirs_exist_ok=True)
        offline = ["env", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/autograder/wheels"]
        done = inside(host, *offline, "sh", "-c", GRADING_ALL, at="/autograder")
        assert done.returncode == 0, done.stderr
        found = [json.loads((tmp_path / f"{it}.json").read_text()) for it in ("right", "wrong", "cheat")]
        assert [it["score"] for it in found] == [15, 14, 0] and all(it["tests"] for it in found), done.stderr
        not_graded = json.loads((tmp_path / "results/results.json").read_text())
        assert not_graded["score"] == 0 and not_graded["output"].startswith("Not graded")


def test_a_gradescope_archive_is_not_written_for_tests_that_the_reference_fails(tmp_path):
    (tmp_path / "reference").mkdir()
    (tmp_path / "reference/bank.py").write_text("")
    writing = [sys.executable, "-m", "pytest_jail", "gradescope", COURSE / "tests", "--reference=reference"]
    done = subprocess.run([*writing, "--out=a.zip"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and not (tmp_path / "a.zip").exists()
