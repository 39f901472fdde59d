"""The examples in docs/tests.md and docs/services.md."""

import re
from pathlib import Path

from support.differential import run, write


def test_the_examples(project):
    page = (Path(__file__).parents[2] / "docs/tests.md").read_text()
    first, second, conftest = re.findall(r"(?s)```python\n(.*?)```", page)
    result = run(write(project, test_first=first, test_second=second, conftest=conftest))
    assert list(result.outcomes().values()) == ["passed", "passed", "xfailed", "passed"]
    assert list(result.verdicts().values()) == ["ok", "ok", "oom", "ok"]


def test_the_example_of_a_live_fixture(project):
    page = (Path(__file__).parents[2] / "docs/services.md").read_text()
    source, summary = re.findall(r"(?s)```(?:python|console)\n(.*?)```", page)
    result = run(write(project, test_it=source))
    assert result.outcomes() == {"test_serves": "passed"} and summary in result.whole_output
