import json
import subprocess
from typing import NamedTuple

import pytest
from support.differential import command, environment, write


class Done(NamedTuple):
    code: int
    output: str
    #: The JSON report, and its tests by name.
    report: dict
    tests: dict

    def has(self, *patterns):
        """Assert that each pattern matches a line, in any order."""
        for pattern in patterns:
            pytest.LineMatcher(self.output.splitlines()).fnmatch_lines([pattern])

    def results(self):
        return {name: (test["outcome"], test["verdict"]) for name, test in self.tests.items()}


class Project:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        (path / "pytest.ini").write_text("[pytest]\n")

    def write(self, **files):
        write(self.path, **files)
        return self

    def run(self, *arguments, plugins=(), report=True, env=(), runner=subprocess.run):
        path = self.path / "reports" / "jail.json"
        done = runner(
            command(*[f"--jail-report={path}"] * report, *arguments, plugins=["xdist.plugin", *plugins]),
            cwd=self.path,
            env=environment(COLUMNS="200", **dict(env)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        print(done.stdout[-20_000:])
        assert "INTERNALERROR" not in done.stdout
        written = json.loads(path.read_text()) if report else {"tests": []}
        tests = {test["nodeid"].split("::")[-1]: test for test in written["tests"]}
        return Done(done.returncode, done.stdout, written, tests)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
