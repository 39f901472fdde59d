"""A class gets the same scores however it is graded."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support import grading
from support.grading import COURSE, course, grade, scores
from support.runs import is_alive, wait_until

#: PYTEST_JAIL_CLASS_SIZE=200 checks a whole year's class.
SIZE = int(os.environ.get("PYTEST_JAIL_CLASS_SIZE", "24"))


@pytest.fixture
def expected(tmp_path):
    return course["make_class"](tmp_path / "class", SIZE)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_serial_and_parallel(tmp_path, expected, workers):
    grade(tmp_path, "-n", workers, assignment=COURSE)
    assert scores(tmp_path / "out") == expected and len(set(expected.values())) > 3


def test_resume_after_a_kill_regrades_only_what_is_unfinished_or_changed(tmp_path, expected):
    assignment = shutil.copytree(COURSE, tmp_path / "course")
    out, receipts = tmp_path / "out", tmp_path / "out/.graded"
    with psutil.Popen(grading.command(tmp_path, "-n2", assignment=assignment)) as run:
        assert wait_until(lambda: len(list(receipts.glob("student*"))) >= SIZE // 4)
        family = run.children(recursive=True)
        run.send_signal(signal.SIGKILL)
    assert wait_until(lambda: not any(map(is_alive, family)))
    finished = {
        it.name: (out / it.name / "feedback.txt").stat().st_mtime_ns for it in receipts.glob("student*")
    }
    assert len(finished) < SIZE and not (out / "scores.csv").exists()

    assert f"({len(finished)} unchanged" in grade(tmp_path, "--resume", assignment=assignment).stdout
    assert scores(out) == expected
    assert finished == {name: (out / name / "feedback.txt").stat().st_mtime_ns for name in finished}

    (tmp_path / "class/student001.py").write_text("")
    assert f"({SIZE - 1} unchanged" in grade(tmp_path, "--resume", assignment=assignment).stdout
    assert scores(out) == {**expected, "student001": 0}

    for path in sorted((tmp_path / "class").iterdir())[1:]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (assignment / "tests/test_bank_hidden.py").unlink()
    assert "(0 unchanged" in grade(tmp_path, "--resume", assignment=assignment).stdout


def test_a_remote_worker(tmp_path):
    expected = course["make_class"](tmp_path / "class", 6)
    (tmp_path / "remote").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        start = (
            "import socket, sys, execnet.gateway_base as base, execnet.script.socketserver as server\n"
            "server.execmodel = base.get_execmodel('thread')\n"
            "server.startserver(socket.socket(fileno=int(sys.argv[1])))"
        )
        argv, fds = [sys.executable, "-c", start, str(listener.fileno())], [listener.fileno()]
        with subprocess.Popen(
            argv, cwd=tmp_path / "remote", pass_fds=fds, stdout=subprocess.DEVNULL
        ) as server:
            try:
                grade(tmp_path, f"--tx=socket=127.0.0.1:{listener.getsockname()[1]}", assignment=COURSE)
                assert server.wait(60) == 0  # it serves one connection
            finally:
                server.kill()
    assert scores(tmp_path / "out") == expected


def test_a_run_without_workers_keeps_the_earlier_results(tmp_path):
    expected = course["make_class"](tmp_path / "class", 1)
    grade(tmp_path, assignment=COURSE)
    assert "no worker could start" in grade(tmp_path, "--tx=bogus", assignment=COURSE, status=1).stderr
    assert scores(tmp_path / "out") == expected


@pytest.mark.guest
def test_as_root_and_rootless(caller, tmp_path):
    expected = course["make_class"](tmp_path / "class", 2)
    (tmp_path / "class/hog.py").write_text("hoard = b'x' * (200 << 20)")
    assignment = shutil.copytree(COURSE, tmp_path / "course")
    caller.own(tmp_path)
    done = caller.run(grading.command(tmp_path, "-n1", "--memory=64m", assignment=assignment), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert scores(tmp_path / "out") == {**expected, "hog": 0}
    assert "out of memory" in (tmp_path / "out/hog/feedback.txt").read_text()
