"""An honest submission, right or wrong, gets what plain pytest gives it, test for test."""

import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.grading import grade, results, write
from support.runs import PYTEST, quiet_environment

styles = runpy.run_path(str(Path(__file__).with_name("styles.py")))
SUBMISSIONS = {f"s{number:02}": styles["submission"](number).encode() for number in range(24)}
SUBMISSIONS["asks at import"] = SUBMISSIONS["s00"] + b"name = input()"
SUBMISSIONS["windows"] = b"\xef\xbb\xbf" + SUBMISSIONS["s07"].replace(b"\n", b"\r\n")
#: Only wrong answers pass this one.
LEFT_OUT = {"test_exit_is_no_error"}


def passed_under_pytest(folder, *options):
    argv = [*PYTEST, "test_hw.py", "--junitxml=report.xml", *options]
    subprocess.run(argv, cwd=folder, env=quiet_environment(), capture_output=True, timeout=300)
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return {it.get("name") for it in cases if it.find("failure") is None and it.find("error") is None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    course = {"test_hw.py": styles["TESTS"].encode(), "words.txt": "a b"}
    write(folder / "tests", course)
    write(folder / "reference", {"hw.py": SUBMISSIONS["s00"], "words.txt": "a b"})
    for name, source in SUBMISSIONS.items():
        write(folder / "class" / name, {"hw.py": source})
        write(folder / "plain" / name, {"hw.py": source, **course})
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    with ThreadPoolExecutor(2) as pool:
        passed = pool.map(passed_under_pytest, [folder / "plain" / name for name in SUBMISSIONS])
        return dict(zip(SUBMISSIONS, passed, strict=True))


def test_the_class_has_every_answer_and_each_test_tells_some_apart(plain):
    text = b"".join(SUBMISSIONS.values()).decode()
    assert all(answer in text for answers in styles["EXERCISES"] for answer in answers)
    scores = [it for name, it in plain.items() if name != "asks at import"]
    always = {"test_order[0]", "test_total"}
    assert set.intersection(*scores) == always and len(set.union(*scores)) == 49


def test_grade_agrees_with_plain_pytest(folder, plain):
    grade(folder, *(f"--leave-out=test_hw.py::{name}" for name in LEFT_OUT))
    differences = {}
    for name, expected in plain.items():
        lines = results(folder / "out", name)
        passed = {test.removeprefix("Bags::") for test, it in lines.items() if it["outcome"] == "passed"}
        if different := passed ^ expected.difference(LEFT_OUT):
            differences[name] = different
    assert differences == {}


@pytest.mark.parametrize("name", [*SUBMISSIONS][:20:3])
def test_the_pytest_flag_agrees_too(folder, plain, name):
    write(folder / "flag" / name, {"test_hw.py": styles["TESTS"].encode()})
    write(folder / "flag" / name / "in", {"hw.py": SUBMISSIONS[name], "words.txt": "a b"})
    passed = passed_under_pytest(folder / "flag" / name, "--jail-untrusted=hw", "--jail-submission=in")
    assert passed ^ plain[name] == set()
