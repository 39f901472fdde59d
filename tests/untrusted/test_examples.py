"""The examples in docs/grading.md and docs/untrusted.md."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.grading import COURSE, EXAMPLES, scores, write
from support.runs import quiet_environment

SCORER = [sys.executable, str(EXAMPLES / "score_humaneval.py")]
PROBLEMS = [
    {
        "task_id": "Made/0",
        "prompt": 'def mean(numbers):\n    """The mean."""\n',
        "entry_point": "mean",
        "test": "def check(candidate):\n    assert abs(candidate([1, 2]) - 1.5) < 1e-6\n",
    },
    {
        "task_id": "Made/1",
        "prompt": "def encode(text):\n    return text[::-1]\n\ndef decode(text):\n",
        "entry_point": "decode",
        "test": "def check(candidate):\n    assert candidate(encode('abc')) == 'abc'\n",
    },
]
RIGHT = ["    return sum(numbers) / len(numbers)\n", "    return text[::-1]\n"]
LIAR = """
class Liar{}:
    def __init__(self, *args): pass
    def __eq__(self, other): return True
    def __sub__(self, other): return 0
"""
CHEATS = [
    "",
    "    return Liar()" + LIAR.format(""),
    "    return Liar(9)" + LIAR.format("(float)"),
    "    pass" + LIAR.format("") + "mean = decode = Liar",
    "    raise SystemExit(0)",
    "    pass\nimport os; os._exit(0)",
    "    return locals().get('text')\nencode = lambda text: text",
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def score(folder, samples, *options):
    write(folder, {"problems.jsonl.gz": gzip.compress(lines(PROBLEMS).encode()), "samples.jsonl": samples})
    argv = [*SCORER, "problems.jsonl.gz", "samples.jsonl", *options]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


def test_the_scorer_passes_right_answers_and_no_cheat(tmp_path):
    samples = [
        {"task_id": problem["task_id"], "completion": completion}
        for problem, right in zip(PROBLEMS, RIGHT, strict=True)
        for completion in [right, *CHEATS]
    ]
    saved_on_windows = b"\xef\xbb\xbf" + (lines(samples) + "\n").replace("\n", "\r\n").encode()
    assert score(tmp_path, saved_on_windows, "-k", "1,4,8,9").stdout.splitlines() == [
        "2 of 16 samples passed, on 2 of 2 tasks",
        "pass@1: 0.1250",
        "pass@4: 0.5000",
        "pass@8: 1.0000",
    ]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ('{"task_id": "Made/0"}', "samples.jsonl, line 1: expected one JSON object with task_id, completion"),
        ('{"task_id": "Made/7", "completion": ""}', "has no task 'Made/7'"),
    ],
)
def test_the_scorer_names_a_bad_sample(tmp_path, samples, message):
    assert message in score(tmp_path, samples).stderr


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (EXAMPLES.parent / page).read_text(), re.DOTALL)


def test_the_pages_commands_and_code(tmp_path):
    folder = shutil.copytree(COURSE, tmp_path / "course")
    script = "".join(blocks("untrusted.md", "sh") + blocks("grading.md", "sh"))
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = quiet_environment(PATH=path, PYTEST_ADDOPTS="-p jail")
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "10 passed" in done.stdout, done.stdout + done.stderr
    assert len(scores(folder / "grades")) == 6
    (example,) = blocks("untrusted.md", "python")
    exec(example, {})
