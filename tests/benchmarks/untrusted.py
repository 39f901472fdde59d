"""Untrusted modules beside their peers: HumanEval, a class of submissions, and single calls.

HUMANEVAL names HumanEval.jsonl.gz, from the repository openai/human-eval. Without it, that race is left out.
"""

import csv
import gzip
import json
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import Race, command, in_bubblewrap

from pytest_jail import Jail

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
CORES = len(os.sched_getaffinity(0))
SUBMISSIONS = 200
#: In the manner of openai/human-eval: a thread pool, and a Manager and a Process for each sample.
UNJAILED_HARNESS = """
import gzip, json, multiprocessing, os, sys, tempfile
from concurrent.futures import ThreadPoolExecutor

def execute(program, result):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        exec(program, {})
        result.append("passed")

def passes(sample):
    problem = problems[sample["task_id"]]
    program = "{prompt}{completion}\\n{test}\\ncheck({entry_point})".format(**problem | sample)
    with multiprocessing.Manager() as manager:
        result = manager.list()
        process = multiprocessing.Process(target=execute, args=(program, result))
        process.start()
        process.join(30)
        return list(result) == ["passed"]

multiprocessing.set_start_method("fork")
problems = {it["task_id"]: it for it in map(json.loads, gzip.open(sys.argv[1]))}
samples = [json.loads(line) for line in open(sys.argv[2])]
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    print(sum(pool.map(passes, samples)), "of", len(samples), "samples passed")
"""


def humaneval(folder):
    problems = os.environ.get("HUMANEVAL")
    if not problems:
        print("HumanEval: left out, because HUMANEVAL does not name its problems")
        return
    with gzip.open(problems) as file:
        solved = [
            {"task_id": it["task_id"], "completion": it["canonical_solution"]} for it in map(json.loads, file)
        ]
    samples, count = folder / "samples.jsonl", 10 * len(solved)
    samples.write_text("".join(json.dumps(sample) + "\n" for sample in solved) * 10)
    expect = f"{count} of {count} samples passed"
    yield Race(
        "HumanEval, a sample",
        command([sys.executable, EXAMPLES / "score_humaneval.py", problems, samples], expect),
        {"unjailed harness": command([sys.executable, "-c", UNJAILED_HARNESS, problems, samples], expect)},
        target=2,
        count=count,
        rounds=3,
    )


def _grades_a_class(folder, course, score, *options):
    """The submissions, and a side that grades them."""
    submissions = [
        shutil.copytree(course / "reference", folder / "class" / f"s{n}") for n in range(SUBMISSIONS)
    ]
    places = ["--reference", course / "reference", "--out", folder / "out", *options]
    grade = command([sys.executable, "-m", "pytest_jail", "grade", course / "tests", *submissions, *places])

    def ours():
        shutil.rmtree(folder / "out", ignore_errors=True)
        started = time.perf_counter()
        grade()
        seconds = time.perf_counter() - started
        with open(folder / "out" / "scores.csv") as file:
            assert [row["score"] for row in csv.DictReader(file)] == [score] * SUBMISSIONS
        return seconds

    return submissions, ours


def _each_in_bubblewrap(argv, expect, submissions):
    def peer():
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(lambda it: in_bubblewrap(argv, expect, it)(), submissions))

    return peer


def grading(folder):
    course = shutil.copytree(EXAMPLES / "course", folder / "course")
    submissions, ours = _grades_a_class(folder, course, "15")

    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", course / "tests"]
    peer = _each_in_bubblewrap(pytest, "10 passed", submissions)
    name = f"grading {SUBMISSIONS} submissions of 10 tests, a submission"
    yield Race(name, ours, {"bwrap and pytest": peer}, target=3, count=SUBMISSIONS, rounds=2)


#: The ``submission`` fixture, for the peer.
UNJAILED_SUBMISSION = """
import functools, subprocess, types, pytest
@pytest.fixture
def submission(): return types.SimpleNamespace(run=functools.partial(subprocess.run, capture_output=True))
"""


def programs(folder):
    build = "cc -o stats stats.c"
    submissions, ours = _grades_a_class(folder / "c", EXAMPLES / "program", "4", "--build", build)
    tests = shutil.copytree(EXAMPLES / "program/tests", folder / "c/tests")
    (tests / "conftest.py").write_text(UNJAILED_SUBMISSION)
    script = f'cp * /dev/shm && cd /dev/shm && {build} && "$0" -m pytest -q -p no:cacheprovider "$1"'
    peer = _each_in_bubblewrap(["sh", "-c", script, sys.executable, tests], "3 passed", submissions)
    name = f"grading {SUBMISSIONS} programs in C, a submission"
    yield Race(name, ours, {"bwrap, cc and pytest": peer}, target=2, count=SUBMISSIONS, rounds=2)


SERVED = "def add(a, b): return a + b\ndef size(items): return len(items)\ndef make(n): return list(range(n))"
SERVED += """
def frame(with_text):
    import numpy, pandas
    if with_text not in FRAMES:
        rows = numpy.arange(10**6)
        texts = {"name": [f"row {it}" for it in rows]} if with_text else {}
        FRAMES[with_text] = pandas.DataFrame({"id": rows, "value": rows / 3, **texts})
    return FRAMES[with_text].copy(deep=False)
FRAMES = {}
"""


def _serve(pipe):
    functions = {}
    exec(SERVED, functions)
    while request := pipe.recv():
        pipe.send(functions[request[0]](*request[1]))


def calls(folder):
    pipe, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True)
    server.start()
    million = list(range(10**6))

    def over_the_pipe(name):
        def function(*args):
            pipe.send((name, args))
            return pipe.recv()

        return function

    def side(function, args, expected, count):
        def run():
            for _ in range(count):
                result = function(*args)
            assert result == expected

        return run

    with Jail(cpu_time=3600, timeout=3600) as jail:
        module = jail.load("served", source=SERVED)
        for title, name, *work in (
            ("a call into an untrusted module", "add", (1, 2), 3, 10_000),
            ("a million ints into an untrusted module", "size", (million,), len(million), 5),
            ("a million ints out of an untrusted module", "make", (len(million),), million, 5),
        ):
            peers = {"multiprocessing.Pipe": side(over_the_pipe(name), *work)}
            yield Race(title, side(getattr(module, name), *work), peers, target=0.5, count=work[-1])
        for with_text in (False, True):
            frame, kind = module.frame(with_text), "numbers and text" if with_text else "numbers"
            ours, theirs = ((it("size"), it("frame")) for it in (partial(getattr, module), over_the_pipe))
            peers = {"multiprocessing.Pipe": side(theirs[0], (frame,), 10**6, 3)}
            title = f"a million-row frame of {kind}"
            yield Race(f"{title}, in", side(ours[0], (frame,), 10**6, 3), peers, target=1 / 3, count=3)
            ours, theirs = (
                side(lambda it, get=get: len(get(it)), (with_text,), 10**6, 3) for _, get in (ours, theirs)
            )
            yield Race(f"{title}, out", ours, {"multiprocessing.Pipe": theirs}, target=1 / 3, count=3)
    pipe.send(None)
    server.join()


BENCHMARKS = [humaneval, grading, programs, calls]
