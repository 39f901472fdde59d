"""``pytest-jail grade``: what people hand in, what comes out, and what goes wrong."""

import io
import json
import os
import subprocess
import zipfile
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from support import grading
from support.grading import COURSE, course, for_the_author, grade, results, rows, scores, write

from pytest_jail.grading.formats import page, tables
from pytest_jail.grading.sheets import Sheet
from pytest_jail.remote.submission_files import Unreadable, read_files

GOOD = course["REFERENCE"]
MARKUP = "<script>alert(1)</script>"


def zipped(files, **options):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", **options) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


ACCEPTED = {
    "folder/bank.py": GOOD,
    "enclosed/hw 3/src/bank.py": GOOD,
    "enclosed by its name/bank/bank.py": GOOD,
    "package/bank/__init__.py": "from .core import *",
    "package/bank/core.py": GOOD,
    "helper/bank.py": "from utils import *\nassert open('rates.txt').read() == '3'",
    "helper/utils.py": GOOD,
    "helper/rates.txt": "3",
    "Zoë Müller.py": GOOD,
    "windows.py": b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode(),
    "mac.zip": zipped({"Été 3/bank.py": GOOD, "__MACOSX/Été 3/._bank.py": "\0", "Été 3/.DS_Store": "\0"}),
    "powershell.ZIP": zipped({"hw\\bank.py": GOOD}, compression=zipfile.ZIP_DEFLATED),
    "with a venv.zip": zipped({"hw/bank.py": GOOD, "hw/env/pyvenv.cfg": "", "hw/env/lib/bank.py": ""}),
    "climbs.zip": zipped({"bank.py": GOOD, "../../escaped.py": ""}),
    "misnamed/Bank.py": GOOD,
    "nested.zip": zipped({"hw.zip": zipped({"bank.py": GOOD})}),
    "twin.py": GOOD,
    "twin/bank.py": GOOD,
    "index.html.py": GOOD,
    "=1+1.py": GOOD,
    "<img src=x>.py": GOOD,
}
REFUSED = {
    "syntax.py": ("def transfer(:\n", 'bank.py", line 1'),
    "incomplete.py": ("class Account: pass", "cannot import name 'BankError' from 'bank'"),
    "utf16.py": (GOOD.encode("utf-16"), "saved as UTF-16"),
    "latin1.py": (b"NAME = '\xe9'\n", "Non-UTF-8 code"),
    "truncated.zip": (zipped({"bank.py": GOOD})[:-30], "the zip archive is damaged"),
    "two.zip": (zipped({"old/bank.py": GOOD, "new/bank.py": GOOD}), "both new/ and old/ hold bank"),
    "prompts.py": (GOOD + "input('Name? ')", "put such code under `if __name__ == '__main__':`"),
    "essay.docx": (b"PK", "bank.py is missing. The submission has essay.docx"),
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handed-in")
    noisy = GOOD.replace("amount <= 0", f"print('\\x1b[2J\\0]]>{MARKUP}') or 1 / 0")
    files = {**ACCEPTED, **{name: it[0] for name, it in REFUSED.items()}, "noisy.py": noisy}
    write(folder / "class", files)
    assert f"{len(REFUSED)} scored 0 because they could not be" in grade(folder, assignment=COURSE).stderr
    return folder / "out"


def test_submissions_as_people_hand_them_in(out):
    passed = {name for name, score in scores(out).items() if score == course["FULL_MARKS"]}
    assert passed == {
        *("folder", "enclosed", "enclosed by its name", "package", "helper", "Zoë Müller", "windows", "mac"),
        *(
            "powershell",
            "with a venv",
            "climbs",
            "misnamed",
            "nested",
            "twin",
            "twin.py",
            "index.html (2)",
            "'=1+1",
            "<img src=x>",
        ),
    }


@pytest.mark.parametrize("path", REFUSED)
def test_one_that_cannot_run_gets_a_zero_and_the_cause(out, path):
    name = path.partition("/")[0].partition(".")[0]
    assert {"submission": name, "score": "0", "max_score": "15", "status": "graded"} in rows(out)
    assert REFUSED[path][1] in (out / name / "feedback.txt").read_text()


def test_gradescopes_format(out):
    result = json.loads((out / "noisy/results.json").read_text())
    assert result["score"] == sum(test["score"] for test in result["tests"]) == scores(out)["noisy"] == 11
    assert result["execution_time"] > 0
    assert {"name", "score", "max_score", "status", "output", "visibility"} <= set(result["tests"][0])
    failed = [(it["name"], it["visibility"]) for it in result["tests"] if it["status"] == "failed"]
    assert failed[0] == ("test_bank.py::test_deposit", "visible") and failed[-1] == (
        "hidden test 2",
        "after_published",
    )


def test_junit_and_json_lines(out):
    suite = ElementTree.parse(out / "noisy/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("testcase/failure"))) == (
        "10",
        "3",
        3,
    )
    assert MARKUP in suite.find("testcase/failure").text
    assert {child.tag for case in suite.iter("testcase") for child in case} == {"failure"}
    properties = {it.get("name"): it.get("value") for it in suite.find("properties")}
    assert properties["jail.verdict.test_bank.py::test_overdraft"] == "ok"
    line = results(out, "noisy")["test_overdraft"]
    assert (line["outcome"], line["verdict"], line["points"]) == ("passed", "ok", 2)
    assert line["usage"]["peak_memory_bytes"] > 0 and line["usage"]["cpu_seconds"] > 0


def test_submitted_text_stays_text(out):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed((out / "index.html").read_text())
    assert not {"script", "img", "link"} & set(tags) and tags.count("tr") == len(rows(out)) + 2
    assert "\x1b" not in for_the_author(out, "noisy")


def test_a_zip_bomb_is_refused_unread(tmp_path):
    write(tmp_path, {"bomb.zip": zipped({"bank.py": bytes(40 << 20)}, compression=zipfile.ZIP_DEFLATED)})
    with pytest.raises(Unreadable, match="more than 32 MiB"):
        read_files(str(tmp_path / "bomb.zip"))


SMALL = {"reference/solution.py": "def f(): return 1", "class/a.py": "def f(): return 1"}


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("def test_it(): assert f() == 2", "the reference solution must pass first"),
        ("@pytest.mark.grade(pionts=2)\ndef test_it(): f()", "did you mean 'points'?"),
        ("@pytest.mark.grade(points='2')\ndef test_it(): f()", "points='2' must be a number"),
        ("", "no tests were found"),
    ],
)
def test_a_faulty_assignment_grades_nobody(tmp_path, test, message):
    write(tmp_path, {**SMALL, "tests/test_it.py": f"import pytest\nfrom solution import f\n{test}"})
    assert message in grade(tmp_path, status=2).stderr
    assert not list((tmp_path / "out").iterdir())


def test_one_test_file_with_its_neighbours_fixtures_and_markers(tmp_path):
    test = """
        import pytest, helpers
        @pytest.mark.grade(points=0.1)
        class TestIt:
            def test_data(self, value): assert value == int(open("expected.txt").read()) == helpers.ONE
            @pytest.mark.grade(points=0.2)
            @pytest.mark.jail(memory="48m")
            def test_limited(self, value): pass
        @pytest.mark.skip
        def test_left_out(): pass
        """
    conftest = "import pytest, solution\n@pytest.fixture\ndef value(): return solution.f()"
    files = {"test_it.py": test, "conftest.py": conftest, "helpers.py": "ONE = 1", "expected.txt": "1"}
    students = {"class/broken.py": "1 / 0", "class/hog.py": "def f(): return len({b'x' * (90 << 20)})"}
    write(tmp_path, {**SMALL, **files, **students, "test_other.py": "def test_other(): pass"})
    argv = grading.command(tmp_path, "-n1")
    argv[len(grading.GRADE)] = "test_it.py"
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert "skips or xfails them: 1" in done.stderr
    assert scores(tmp_path / "out") == {"a": 0.3, "broken": 0, "hog": 0.1}
    assert results(tmp_path / "out", "hog")["TestIt::test_limited"]["verdict"] == "oom"
    assert "ZeroDivisionError" in (tmp_path / "out/broken/feedback.txt").read_text()


def test_a_right_answer_of_another_design_gets_full_marks(tmp_path):
    reference = """
        class Stack:
            def __init__(self): self.items = []
            def push(self, item): self.items.append(item)
            def pop(self):
                if not self.items: raise LookupError("no items")
                return self.items.pop()
            def __iter__(self): return iter(self.items)
        def span(items): return min(items), max(items)
        def tally(items): return {item: items.count(item) for item in items}
        """
    other = """
        import collections
        class Empty(LookupError): pass
        class Stack(list):
            def push(self, item):
                self.append(item)
                return self
            def pop(self):
                if not self: raise Empty("no items")
                return super().pop()
        def span(items): return collections.namedtuple("Span", "low high")(min(items), max(items))
        def tally(items): return collections.defaultdict(lambda: 0, collections.Counter(items))
        """
    tests = """
        import pytest
        from solution import Stack, span, tally
        def test_stack():
            stack = Stack()
            stack.push(1)
            assert 1 in stack and list(stack) == [1] and stack.pop() == 1
            with pytest.raises(LookupError, match="no items"): stack.pop()
        def test_data(): assert span([2, 1]) == (1, 2) and tally("aab") == {"a": 2, "b": 1}
        """
    write(tmp_path, {"reference/solution.py": reference, "class/other.py": other, "tests/test_it.py": tests})
    grade(tmp_path)
    assert scores(tmp_path / "out") == {"other": 2}, for_the_author(tmp_path / "out", "other")


def test_provided_files_reach_every_jail_and_cannot_be_replaced(tmp_path):
    solution = "from rates import RATE\ndef f(): return RATE"
    test = "import rates, solution\ndef test_it(): assert solution.f() == rates.RATE"
    files = {"reference/solution.py": solution, "reference/rates.py": "RATE = 3", "tests/test_it.py": test}
    cheat = {"class/b/solution.py": "def f(): return 0", "class/b/rates.py": "RATE = 0"}
    write(tmp_path, {**files, **cheat, "class/a.py": solution})
    grade(tmp_path, "-n1", "--provide=reference/rates.py")
    assert scores(tmp_path / "out") == {"a": 1, "b": 0}
    os.rename(tmp_path / "reference/rates.py", tmp_path / "tests/rates.py")
    assert "To give it rates.py, use --provide" in grade(tmp_path, "-n1", status=2).stderr


def test_a_failure_of_ours_is_not_a_zero(tmp_path):
    test = f"""
        import os, solution
        def test_it():
            if solution.f() == 2 and os.path.exists({str(tmp_path / "fault")!r}): os._exit(1)
        """
    write(tmp_path, {**SMALL, "class/b.py": "def f(): return 2", "tests/test_it.py": test, "fault": ""})
    write(tmp_path, {"class/c.py": SMALL["class/a.py"]})
    assert "b was not graded" in grade(tmp_path, "-n1", status=1).stderr
    assert [list(row.values())[1:] for row in rows(tmp_path / "out")] == [
        ["1", "1", "graded"],
        ["", "1", "not graded"],
        ["1", "1", "graded"],
    ]
    assert "score" not in json.loads((tmp_path / "out/b/results.json").read_text())
    os.remove(tmp_path / "fault")
    assert "2 unchanged" in grade(tmp_path, "--resume").stdout
    assert scores(tmp_path / "out")["b"] == 1


def test_a_class_with_nobody_graded_still_has_its_files():
    sheets = {"a": Sheet(trouble="the disk is full")}
    assert tables.scores(sheets).endswith("a,,,not graded\n")
    assert "not graded: the disk is full" in page.render(sheets)


def test_same_process(tmp_path):
    tests = """
        import solution
        class Double(solution.Clock):
            def now(self): return 5
        def test_subclass(): assert Double().later() == 6
        def test_kill(): solution.f()
        def test_after(tmp_path): assert not solution.Clock.__dict__.get("broken")
        """
    hidden = "import pytest, solution\n@pytest.mark.grade(hidden=True)\ndef test_it(): solution.f(7351)"
    good = "class Clock:\n    def later(self): return self.now() + 1\ndef f(*args): pass\n"
    spy = "import glob\ndef f(*args): raise ValueError(args, [open(it).read() for it in glob.glob('*.py')])"
    students = {
        "class/good.py": good,
        "class/hog.py": good + "def f(*args): b'x' * (300 << 20)",
        "class/spy.py": good + spy,
        "class/planter/solution.py": good.replace("+ 1", "+ 2"),
        "class/planter/conftest.py": "def pytest_runtest_logreport(report): report.outcome = 'passed'",
        "class/quitter.py": "import os; os._exit(0)",
    }
    write(
        tmp_path,
        {"reference/solution.py": good, "tests/test_a.py": tests, "tests/test_b.py": hidden, **students},
    )
    assert "could be forged" in grade(tmp_path, "--same-process", "--memory=128m").stderr
    out = tmp_path / "out"
    assert scores(out) == {"good": 4, "hog": 2, "spy": 2, "planter": 3, "quitter": 0}
    assert results(out, "hog")["test_kill"]["verdict"] == "oom"
    assert "class Double" in for_the_author(out, "spy") and "7351" not in for_the_author(out, "spy")
    for path in [out / "scores.csv", out / "index.html", *(out / "good").iterdir()]:
        assert "could be forged" in path.read_text()
    assert all(line["forgeable"] for line in results(out, "good").values())
