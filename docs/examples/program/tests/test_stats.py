import pytest


@pytest.mark.parametrize(
    ("given", "printed"), [("4", "1 numbers, mean 4.00"), ("1 2\n", "2 numbers, mean 1.50")]
)
def test_mean(submission, given, printed):
    assert submission.run(["./stats"], input=given, text=True).stdout == f"{printed}\n"


@pytest.mark.grade(points=2, hidden=True)
def test_no_numbers(submission):
    done = submission.run(["./stats"], input="", text=True)
    assert (done.returncode, done.stderr) == (1, "no numbers\n")
