"""Write a made-up class of submissions to try `pytest-jail grade` on.

    python make_class.py FOLDER [COUNT]

Each is the reference solution with some usual mistakes, as a folder, a single file or a zip archive.
"""

import random
import sys
import zipfile
from pathlib import Path

REFERENCE = (Path(__file__).parent / "reference" / "bank.py").read_text()
#: What is replaced, by what, and the points that this costs.
MISTAKES = [
    ("amount <= 0", "amount < 0", 1),
    ("InsufficientFunds(amount - self._balance)", "InsufficientFunds(amount)", 2),
    ("listener(self, amount)", "listener(self, abs(amount))", 2),
    ("accounts.sort(key=key, reverse=True)", "return sorted(accounts, key=key, reverse=True)", 1),
    ("(1 + rate) ** years", "(1 + rate * years)", 3),
    ("iter(self._history)", "reversed(self._history)", 2),
]
FULL_MARKS = 15


def make_class(folder, count):
    """Return the score that each submission should get, by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    draw, scores = random.Random(0), {}
    for number in range(count):
        name, source, score = f"student{number:03}", REFERENCE, FULL_MARKS
        for right, wrong, cost in MISTAKES:
            if draw.random() < 0.2:
                source, score = source.replace(right, wrong), score - cost
        scores[name] = score
        if number % 3 == 0:
            (folder / name).mkdir(exist_ok=True)
            (folder / name / "bank.py").write_text(source)
        elif number % 3 == 1:
            (folder / f"{name}.py").write_text(source)
        else:
            with zipfile.ZipFile(folder / f"{name}.zip", "w") as archive:
                archive.writestr("homework 3/bank.py", source)
    return scores


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    make_class(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 30)
