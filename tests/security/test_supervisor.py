"""What a jailed test sends, prints or leaves behind harms neither the run nor its reports."""

import json
import xml.etree.ElementTree

from support.runs import PYTEST, quiet_environment

HOSTILE = r"""
import os, stat, subprocess, pytest

ESCAPES = "\x1b]0;title\x07\x1b[2J\x00\x9b\u202e]]></testcase>"
JUNK = [b"\xff" * 64, b"[" * 100_000, b"\x02\0\0\0{}", bytes(1 << 20)]

@pytest.mark.parametrize("junk", JUNK, ids=range(4))
def test_junk_on_every_socket(junk):
    for fd in map(int, os.listdir("/proc/self/fd")):
        if os.path.exists(f"/proc/self/fd/{fd}") and stat.S_ISSOCK(os.fstat(fd).st_mode):
            os.write(fd, junk)

def test_escapes():
    subprocess.Popen([ESCAPES.replace("\0", ""), "60"], executable="sleep")
    os.mknod("planted\x1b[2J")
    print(ESCAPES)
    pytest.fail(ESCAPES)

def test_traps_for_keep(tmp_path):
    os.symlink(os.environ["OUTSIDE"], tmp_path / "folder")
    os.symlink(os.environ["OUTSIDE"] + "/secret", tmp_path / "file")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "honest").write_text("kept")
    (tmp_path / "honest").chmod(0o6755)
    assert False

def test_neighbour():
    pass
"""


def test_hostile_tests_fail_alone_and_leave_the_reports_sound(caller, tmp_path):
    project, outside, kept = (tmp_path / name for name in ("project", "outside", "kept"))
    project.mkdir()
    outside.mkdir()
    (outside / "secret").write_text("canary")
    (project / "test_hostile.py").write_text(HOSTILE)
    caller.own(tmp_path)
    options = [f"--jail-env=OUTSIDE={outside}", f"--jail-keep={kept}", "--jail-report=report.json"]
    options += ["--junitxml=junit.xml", "-o", "junit_logging=all", "-rA"]
    done = caller.run([*PYTEST, *options], cwd=project, env=quiet_environment())

    report = json.loads((project / "report.json").read_text())
    assert [it["outcome"] for it in report["tests"]] == ["failed"] * 6 + ["passed"], done.stdout
    assert r"\x1b]0;title" in done.stdout
    assert not set("\x1b\x07\x00\x9b\u202e") & set(done.stdout + done.stderr)
    assert len(xml.etree.ElementTree.parse(project / "junit.xml").findall(".//testcase")) == 7
    files = [it for it in kept.rglob("*") if it.is_file() and not it.is_symlink()]
    assert {it.read_text() for it in files} >= {"kept"}
    assert not any("canary" in it.read_text() or it.stat().st_mode & 0o6000 for it in files)
