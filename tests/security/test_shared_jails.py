"""A hostile test in a jail that it shares with a live fixture."""

import textwrap

from support.differential import command, environment

HEAD = """
import gc, gzip, os, threading, time, pytest
from pytest_jail.plugin.channel import messages
from pytest_jail.plugin.channel.link import Link

def ask(message):
    for link in [it for it in gc.get_objects() if type(it) is Link and it.is_mine()]: link.ask(message)

@pytest.fixture(scope="session")
def live():
    threading.Thread(target=(stop := threading.Event()).wait).start()
    with gzip.open("held.gz", "w"): yield
    stop.set()
"""


def run(caller, source, *flags):
    (caller.home / "test_it.py").write_text(HEAD + textwrap.dedent(source))
    return caller.run(command(*flags), env=environment(), timeout=50).stdout


def test_only_the_fixtures_own_file_comes_out_and_never_as_a_link(caller):
    (canary := caller.home / "canary").write_text("untouched")
    caller.own(canary)
    source = """
    def test_it(live):
        with open("canary", "w") as file: file.write("changed")
        os.unlink("held.gz")
        os.symlink("canary", "held.gz")
    """
    assert "1 passed" in run(caller, source, "--jail")
    assert canary.read_text() == "untouched" and not (caller.home / "held.gz").is_symlink()
    run(caller, source)
    assert canary.read_text() == "changed" and (caller.home / "held.gz").is_symlink()


def test_claiming_to_be_a_fixture_does_not_lift_a_tests_timeout(caller):
    source = """
    def test_it(live):
        ask(messages.FixtureBegins("live", 0))
        ask(messages.FixtureFinishes())
        time.sleep(20)
    """
    assert "timed out: limit 2 s, during call" in run(caller, source, "--jail-timeout=2")


def test_a_jail_cannot_have_a_fixture_run_that_its_test_does_not_name(caller):
    source = """
    @pytest.fixture(scope="session")
    def powerful(): open("canary", "w").close()

    @pytest.fixture
    def hostile(request): request.getfixturevalue(NAME)

    def test_it(hostile): pass
    """
    run(caller, source.replace("NAME", "'POWERFUL'.lower()"), "--jail")
    assert not (caller.home / "canary").exists()
    run(caller, source.replace("NAME", "'powerful'"), "--jail")
    assert (caller.home / "canary").exists()
