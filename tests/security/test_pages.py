import re
import sys
from pathlib import Path

from support.runs import quiet_environment

TESTS = Path(__file__).parent.parent
DOCS = TESTS.parent / "docs"


def test_each_test_that_the_threat_model_cites_exists():
    cited = set(re.findall(r"`(test_\w+)`", (DOCS / "threat-model.md").read_text()))
    source = "".join(
        it.read_text()
        for area in ("security", "untrusted", "grading", "kills")
        for it in (TESTS / area).rglob("*.py")
    )
    assert len(cited) > 20
    assert cited - set(re.findall(r"^(?: *def )?(test_\w+)", source, re.MULTILINE)) == set()


def test_the_commands_on_the_hosts_page_succeed(caller):
    commands = re.findall(r"^pytest-jail (.*)", (DOCS / "hosts.md").read_text(), re.MULTILINE)
    assert len(commands) == 2
    for command in commands:
        argv = [sys.executable, "-m", "pytest_jail", *command.split()]
        caller.run(argv, env=quiet_environment(TMPDIR=caller.home), check=True)
