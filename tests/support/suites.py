"""Fixtures that run a small suite as root or as a user, with and without jails."""

import re
import shutil
import textwrap
from typing import NamedTuple

import pytest

from support import services
from support.differential import command, environment
from support.runs import SLOWNESS

#: As a conftest file, this makes a host that gives no cgroup.
NO_CGROUP = """
from pytest_jail.sandbox.cgroups import discovery
discovery.locate = lambda *_, **__: discovery.Location(None, {})
"""


class Done(NamedTuple):
    status: int
    #: Each test's name and the word in pytest's short summary, with any kill as FAILED.
    outcomes: list
    #: The content of each file that the run left in the project.
    files: dict
    output: str

    def words(self):
        return [word for _, word in self.outcomes]

    def lines(self, label):
        return re.findall(rf"(?m)^{label} (.*)", self.output)

    def fix(self):
        """The flags of the first fix that the output names."""
        return re.search(r"(?:Fix: use |Set \S+=.*? \()((?:--jail-[\w-]+=[^\s,)]+ ?)+)", self.output)[
            1
        ].split()


@pytest.fixture
def run_suite(caller):
    """Runs pytest on these files, in a folder that is new but always has the same path."""

    def run(files, *arguments, plugins=(), env=()):
        folder = caller.home / "project"
        shutil.rmtree(folder, ignore_errors=True)
        files = {"pytest.ini": "", **({"test_it.py": files} if isinstance(files, str) else files)}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(
                content if type(content) is bytes else textwrap.dedent(content).encode()
            )
        caller.own(folder)
        argv = command(
            "-rA", "--tb=short", "-p", "no:cacheprovider", *arguments, plugins=["xdist.plugin", *plugins]
        )
        done = caller.run(
            argv, cwd=folder, env=environment(COLUMNS="400", **dict(env)), timeout=120 * SLOWNESS
        )
        assert "INTERNALERROR" not in done.stdout and not done.stderr, done.stdout + done.stderr
        found = re.findall(r"(?m)^([A-Z-]+) \S+?::(\S+)", done.stdout.partition("short test summary")[2])
        kills = ("TIMED-OUT", "CRASHED", "OOM-KILLED")
        left = {it.name: it.read_bytes() for it in folder.iterdir() if it.is_file() and it.suffix != ".py"}
        outcomes = sorted((name, "FAILED" if word in kills else word) for word, name in found)
        return Done(done.returncode, outcomes, left, done.stdout)

    return run


@pytest.fixture
def agree(run_suite):
    """Asserts that each mode gives plain pytest's outcomes, status and files. Returns the first's run."""

    def check(files, *arguments, modes=("--jail", "--jail -n2 --dist=loadfile"), read=dict, **options):
        plain, runs = run_suite(files, "--jail-off", *arguments, **options), []
        assert plain.outcomes, plain.output
        for mode in modes:
            runs.append(it := run_suite(files, *mode.split(), *arguments, **options))
            assert (it.outcomes, it.status) == (plain.outcomes, plain.status), it.output
            assert read(it.files) == read(plain.files), it.output
            assert not (it.lines("LEAKED") or it.lines("DISCARDED")), it.output
        return runs[0]

    return check


@pytest.fixture(scope="session")
def postgresql():
    with services.postgresql() as found:
        yield found


@pytest.fixture(scope="session")
def redis_port():
    with services.redis() as port:
        yield port
