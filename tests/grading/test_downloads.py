"""A whole class, as a learning platform hands it over."""

import io
import tarfile
import zipfile

import pytest
from support.grading import for_the_author, grade, scores, write

from pytest_jail.grading.downloads import find_handins
from pytest_jail.remote.arranging import arrange
from pytest_jail.remote.submission_files import Unreadable

RIGHT, WRONG = b"def sq(x): return x * x\r\n", b"def sq(x): return x\n"


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


METADATA = b"""---
submission_11:
  :submitters:
  - :name: Student A
    :sid: '1'
  - :name: Student B
  :history:
  - :submitters:
    - :name: Nobody
submission_12:
  :submitters:
  - :name: "Student \\xC9"
"""
#: For each platform: the download's name, its files, and each student's files.
DOWNLOADS = {
    "Canvas": (
        "submissions",
        {"a_1_901_hw-1.py": RIGHT, "a_1_902_util.py": b"", "b_LATE_2_903_hw.py": WRONG},
        {"a_1": ["hw.py", "util.py"], "b_2": ["hw.py"]},
    ),
    "Moodle": (
        "CS1-Homework-7",
        {
            "Student A_1_assignsubmission_file_/hw.py": RIGHT,
            "Student A_1_assignsubmission_onlinetext_/onlinetext.html": b"",
            "Student B_2_assignsubmission_file/hw.py": WRONG,
            "Student C_3_assignsubmission_file_hw.py": WRONG,
        },
        {"Student A_1": ["hw.py", "onlinetext.html"], "Student B_2": ["hw.py"], "Student C_3": ["hw.py"]},
    ),
    "Gradescope": (
        "assignment_5_export",
        {"submission_11/hw.py": RIGHT, "submission_12/hw.py": WRONG, "submission_metadata.yml": METADATA},
        {"Student A & Student B_11": ["hw.py"], "Student É_12": ["hw.py"]},
    ),
    "GitHub Classroom": (
        "hw1-submissions",
        {"hw1-a/hw.py": RIGHT, "hw1-a/.git/HEAD": b"", "hw1-b-c/src/hw.py": WRONG},
        {"a": ["hw.py"], "b-c": ["src/hw.py"]},
    ),
}


@pytest.mark.parametrize("form", ["zip", "zip from macOS", "zip from Windows", "folder", "its content"])
@pytest.mark.parametrize("platform", DOWNLOADS)
def test_each_student_is_one_submission(tmp_path, platform, form):
    name, files, expected = DOWNLOADS[platform]
    junk = {"Thumbs.db": b"", ".DS_Store": b"", "desktop.ini": b""}
    write(tmp_path / name, files | junk)
    archives = {
        "zip": files,
        "zip from macOS": {f"{top}{name}/{it}": files[it] for it in files for top in ("", "__MACOSX/")},
        "zip from Windows": {f"{name}/{path}".replace("/", "\\"): it for path, it in (files | junk).items()},
    }
    (tmp_path / f"{name}.zip").write_bytes(zipped(archives.get(form, {})))
    paths = [tmp_path / (f"{name}.zip" if form in archives else name)]
    if form == "its content":
        paths = [it for it in paths[0].iterdir() if it.name not in junk]
    found = {it.label or it.path.rpartition("/hw1-")[2]: it for it in find_handins(map(str, paths), "")}
    assert {label: sorted(it.read()) for label, it in found.items()} == expected


@pytest.mark.parametrize(
    "files",
    [
        ["lab_1_2027_a.py", "lab_1_2027_b.py"],
        ["hw.py", "run_1_2_log.txt"],
        ["submission_1/hw.py"],
        ["ex_1_2_a.py"],
    ],
)
def test_names_that_only_look_like_a_downloads(tmp_path, files):
    write(tmp_path, dict.fromkeys(files, b""))
    assert [it.path for it in find_handins([str(tmp_path)], "", ["ex_1_2_a.py"])] == [str(tmp_path)]


@pytest.mark.parametrize(
    "files",
    [
        *({it: RIGHT, "notes.py": b""} for it in ("HW.PY", "hw (1).py", "hw - Copy.py", "hw copy 2.py")),
        *({it: RIGHT, "notes.py": b""} for it in ("hw.py.txt", "hw.py.py", "Copy of hw.py", "hw/hw.py")),
        {"hw (1).py": RIGHT, "hw (2).py": RIGHT},
        {"hw.py": RIGHT, "hw (1).py": WRONG},
        {"my_homework.py": RIGHT, "test_mine.py": b""},
        {"outer.zip": zipped({"inner.tar.gz": tarred({"./a/hw.py": RIGHT, "a/._hw.py": b""})})},
    ],
    ids=lambda it: " ".join(it),
)
def test_a_guess_is_told(files):
    arranged = arrange(files, ["hw.py"])
    assert arranged.files["hw.py"] == RIGHT and arranged.guesses


def test_nothing_is_guessed_where_no_audit_would_tell():
    for name in ("HW.py", "other.py", "hw" + " copy 1" * 35 + "!.py"):
        assert arrange({name: RIGHT}, ["hw.py"], may_guess=False).files == {name: RIGHT}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"hw (1).py": RIGHT, "hw (2).py": WRONG}, "unclear which is meant"),
        ({"a.zip": zipped({"hw.py": RIGHT}), "b.zip": zipped({"hw.py": WRONG})}, "unclear which is meant"),
        ({"a.zip": zipped({f"{it}.zip": zipped({"x": bytes(20 << 20)}) for it in "ab"})}, "more than"),
        ({"a.tgz": b"\x1f\x8bno"}, "a.tgz is damaged"),
    ],
)
def test_what_is_not_guessed(files, cause):
    with pytest.raises(Unreadable, match=cause):
        arrange(files, ["hw.py"])


def test_grading_a_download(tmp_path):
    download = {
        "a_1_901_HW.py": RIGHT,
        "b_2_902_hw.py": b"from util import sq",
        "b_2_903_util-1.py": RIGHT,
        "c_3_904_all.zip": zipped({"all/hw (1).py": WRONG}),
        "d_4_905_hw (1).py": RIGHT,
        "d_4_906_hw (2).py": WRONG,
    }
    tests = {"tests/test_hw.py": "import hw\ndef test_it(): assert hw.sq(3) == 9", "reference/hw.py": RIGHT}
    grade(write(tmp_path, {**tests, "class/submissions.zip": zipped(download)}))
    out = tmp_path / "out"
    assert scores(out) == {"a_1": 1, "b_2": 1, "c_3": 0, "d_4": 0}
    audit = (out / "audit.txt").read_text()
    assert "HW.py was taken as hw.py" in audit and "util-1.py was taken as util.py" in audit
    assert "unclear which is meant" in for_the_author(out, "d_4")
    assert "4 unchanged" in grade(tmp_path, "--resume").stdout
