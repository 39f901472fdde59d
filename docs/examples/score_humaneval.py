"""Score HumanEval-format samples, each in a fresh jail, and print pass@k.

    python score_humaneval.py PROBLEMS SAMPLES [-k 1,10,100] [--workers N]

Both files hold a JSON object on each line, and may be gzipped. A problem has task_id, prompt,
entry_point and test. A sample has task_id and completion.
"""

import argparse
import collections
import contextlib
import functools
import gzip
import io
import json
import math
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from pytest_jail import Jail, JailError
from pytest_jail.remote import require_plain


def read_lines(path, *fields):
    opener = gzip.open if path.endswith(".gz") else open
    records = []
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    try:
                        record = json.loads(line)
                        records.append({field: record[field] for field in fields})
                    except ValueError, KeyError, TypeError:
                        sys.exit(f"{path}, line {number}: expected one JSON object with {', '.join(fields)}")
    except (OSError, EOFError, UnicodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    return records


@functools.cache
def compiled(prompt, test):
    # Some tests use helpers from the prompt. They get the problem's own, never the sample's.
    try:
        return compile(f"{prompt}\n{test}", "<problem>", "exec")
    except SyntaxError:  # the prompt's last function has no docstring to serve as its body
        return compile(f"{prompt}    pass\n{test}", "<problem>", "exec")


def passes(problem, completion):
    """Whether the completion passes. Only the problem's own code runs outside the jail."""
    names = {}
    exec(compiled(problem["prompt"], problem["test"]), names)
    printed = io.StringIO()
    with Jail() as jail, contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            solution = jail.load("solution", source=problem["prompt"] + completion)
            function = getattr(solution, problem["entry_point"])

            def candidate(*args, **kwargs):
                # The sample could define the entry point as a class, whose operators would then be trusted.
                return require_plain(function(*args, **kwargs))

            names[problem["entry_point"]] = candidate
            names["check"](candidate)
        except JailError:
            raise  # the jail failed, which says nothing about the sample
        except Exception:
            return False
    return True


def pass_at(k, samples, correct):
    """The chance that k of these samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def score(problems, samples, workers=None):
    """For each task, whether each of its samples passed."""
    tasks = [problems[sample["task_id"]] for sample in samples]
    completions = [sample["completion"] for sample in samples]
    results = collections.defaultdict(list)
    with ProcessPoolExecutor(workers or len(os.sched_getaffinity(0))) as pool:
        for task, passed in zip(tasks, pool.map(passes, tasks, completions, chunksize=4), strict=True):
            results[task["task_id"]].append(passed)
    return results


def numbers(text):
    values = [int(word) for word in text.split(",")]
    if min(values) < 1:
        raise ValueError(text)
    return values


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("problems")
    parser.add_argument("samples")
    parser.add_argument("-k", type=numbers, default=[1, 10, 100], help="default: 1,10,100")
    parser.add_argument("--workers", type=int, help="default: one a core")
    arguments = parser.parse_args()
    fields = ("task_id", "prompt", "entry_point", "test")
    problems = {it["task_id"]: it for it in read_lines(arguments.problems, *fields)}
    samples = read_lines(arguments.samples, "task_id", "completion")
    if not samples:
        sys.exit(f"{arguments.samples} holds no samples")
    for sample in samples:
        if sample["task_id"] not in problems:
            sys.exit(f"{arguments.problems} has no task {sample['task_id']!r}")
        if not isinstance(sample["completion"], str):
            sys.exit(f"a completion for {sample['task_id']!r} is not text")

    results = score(problems, samples, arguments.workers).values()
    passed = sum(map(sum, results))
    print(f"{passed} of {len(samples)} samples passed, on {len(results)} of {len(problems)} tasks")
    for k in arguments.k:
        if k <= min(map(len, results)):
            print(f"pass@{k}: {math.fsum(pass_at(k, len(it), sum(it)) for it in results) / len(results):.4f}")


if __name__ == "__main__":
    main()
