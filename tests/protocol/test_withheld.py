"""A test whose result depends on what its jail withheld is an error, and both fixes that it names work."""

import re
import shlex
import socket
import subprocess
from typing import NamedTuple

import pytest
from support import differential
from support.differential import run, write

XDIST = ["xdist.plugin"]
MODES = ["--jail", "--jail -n1", "--jail-scope=module", "--jail-scope=worker"]
HEAD = """
import glob, os, pathlib, shutil, socket, subprocess, sys, unittest, pytest
from unittest import mock
import library
"""
LIBRARY = """
import os

def setting(): return os.environ.get("BACKEND")

def load(path):
    try:
        with open(path) as file:
            return file.read()
    except FileNotFoundError:
        return None
"""
#: Each is true on the host, and false in a jail.
CONDITIONS = {
    "getenv": "os.getenv('BACKEND')",
    "library_reads": "library.setting()",
    "expandvars": "os.path.expandvars('$BACKEND') == 'pg'",
    "exists": "os.path.exists(HOST + '/data/one.csv')",
    "pathlib": "pathlib.Path(HOST, 'data').is_dir()",
    "access": "os.access(HOST + '/data/one.csv', os.R_OK)",
    "swallowed": "library.load(HOST + '/data/one.csv')",
    "glob": "glob.glob(HOST + '/data/*.csv')",
    "which": "shutil.which('canary-tool')",
    "port": "not socket.socket().connect_ex(('127.0.0.1', PORT))",
    "subprocess": "not subprocess.call([sys.executable, '-c', CONNECT], stderr=subprocess.DEVNULL)",
    "unix": "not socket.socket(socket.AF_UNIX).connect_ex(SOCKET)",
}


class Host(NamedTuple):
    constants: str
    env: dict


@pytest.fixture
def host(tmp_path_factory, project):
    folder = tmp_path_factory.mktemp("host")
    for path in (folder / "data/one.csv", folder / "bin/canary-tool"):
        path.parent.mkdir()
        path.write_text("#!/bin/sh\n")
        path.chmod(0o755)
    write(project, library=LIBRARY)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(folder / "s"))
        unix.listen(100)
        port = server.getsockname()[1]
        connect = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
        constants = f"HOST, PORT, SOCKET, CONNECT = {(str(folder), port, str(folder / 's'), connect)!r}\n"
        path = differential.environment()["PATH"]
        yield Host(HEAD + constants, {"BACKEND": "pg", "PATH": f"{path}:{folder}/bin"})


def flags(text, kind):
    """The flags that a message gives to let something in, or to withhold it."""
    groups = re.findall(r"\((--jail-[^()]*)\)", text)
    return [word for it in groups if ("withhold" in it) == (kind == "withhold") for word in shlex.split(it)]


@pytest.mark.parametrize("mode", MODES)
def test_skips_are_errors_and_the_fixes_work(project, host, mode):
    tests = (
        f"def test_{name}():\n    if not ({it}): pytest.skip()\n    assert 0\n"
        for name, it in CONDITIONS.items()
    )
    write(project, test_it=host.constants + "".join(tests))
    assert set(run(project, env=host.env).outcomes().values()) == {"failed"}
    result = run(project, *mode.split(), env=host.env, plugins=XDIST)
    assert (result.outcomes(), result.exit_code) == ({f"test_{it}": "error" for it in CONDITIONS}, 1)
    assert "pg" not in re.findall(r"\w+", result.output)
    for kind, outcome in (("let in", "failed"), ("withhold", "skipped")):
        fixes = dict.fromkeys(flags(result.whole_output, kind))
        fixed = run(project, *mode.split(), *fixes, env=host.env, plugins=XDIST)
        assert fixed.outcomes() == {f"test_{it}": outcome for it in CONDITIONS}, fixed.output


@pytest.mark.parametrize("mode", ["--jail", "--jail-scope=worker"])
def test_other_ways_of_giving_up(project, host, mode, caller):
    source = """
@pytest.fixture
def url(): return os.environ.get("BACKEND") or pytest.skip("no database")
def test_fixture(url): pass

@pytest.mark.xfail(reason="known")
def test_xfail_mark(): assert library.setting()

def test_xfail_call(): library.setting() or pytest.xfail("later")

def test_exception():
    try: subprocess.run(["canary-tool"])
    except FileNotFoundError: pytest.skip("no tool")

def test_reason(): "BACKEND" in dict(os.environ) or pytest.skip("BACKEND is not set")

class TestCase(unittest.TestCase):
    def test_unittest(self): os.path.isfile(HOST + "/data/one.csv") or self.skipTest("no data")
"""
    write(project, test_it=host.constants + source)
    caller.own(project.parent.parent)
    argv, env = differential.command(mode, plugins=XDIST), differential.environment(**host.env)
    output = caller.run(argv, cwd=project, env=env).stdout
    assert " 6 errors in " in output, output


@pytest.mark.parametrize("mode", MODES)
def test_asking_by_name(project, host, mode):
    conftest = "import os, pytest\n@pytest.fixture\ndef backend(): return os.environ.get('BACKEND', 'sqlite')"
    source = """
@pytest.mark.parametrize("turn", range(14))
def test_own(turn): assert turn < 13 or "BACKEND" not in os.environ

def test_conftest(backend): pass
def test_library(): library.setting()
def test_unset(): os.environ.get("NOT_SET_ANYWHERE")
def test_fails(): assert os.environ.get("BACKEND")

def test_deleted(monkeypatch):
    monkeypatch.delenv("BACKEND", raising=False)
    assert "BACKEND" not in os.environ

def test_replaced(monkeypatch):
    monkeypatch.setenv("BACKEND", "own")
    assert os.environ["BACKEND"] == "own"

@mock.patch.dict(os.environ, clear=True)
def test_cleared(): assert os.getenv("BACKEND") is None

def test_after_a_patch():
    with mock.patch.dict(os.environ, {"OTHER": "1"}): pass
    os.getenv("BACKEND")
"""
    write(project, conftest=conftest, test_it=host.constants + source)
    result = run(project, *mode.split(), env=host.env, plugins=XDIST)
    unusual = {name: word for name, word in result.outcomes().items() if word != "passed"}
    errors = dict.fromkeys(("test_own[13]", "test_conftest", "test_after_a_patch"), "error")
    assert unusual == errors | {"test_fails": "failed"}
    assert "BACKEND at conftest.py:3" in result.output
    assert 'pass_env=["BACKEND"]' in result.report("test_fails")["longrepr"]
    assert [name for name, it in result.jails.items() if it.get("withheld")] == ["test_it.py::test_library"]


@pytest.mark.parametrize("mode", ["--jail", "--jail-scope=worker"])
def test_skips_that_are_not_the_jails_doing_stand(project, host, mode):
    source = """
def test_plain(): pytest.skip("not today")
def test_nowhere(): os.path.exists("/no/such/file") or pytest.skip()
def test_module(): pytest.importorskip("no_such_module")

def test_closed_port():
    with socket.socket() as it:
        it.bind(("127.0.0.1", 0))
        socket.socket().connect_ex(it.getsockname()) and pytest.skip()

def test_deleted_file():
    os.remove("library.py")
    os.path.exists("library.py") or pytest.skip()

@pytest.mark.xfail
def test_expected(): assert "/home/page" == "/tmp"

def test_internet():
    # The jail has no route, so no packet leaves. The address is reserved for examples.
    assert socket.if_nameindex() == [(1, "lo")]
    socket.socket().connect_ex(("192.0.2.1", 80)) and pytest.skip("offline")

def test_library(): library.setting()
def test_library_again(): library.setting()
"""
    write(project, test_it=host.constants + source)
    argv, env = differential.command(mode, plugins=XDIST), differential.environment(**host.env)
    output = subprocess.run(argv, cwd=project, env=env, capture_output=True, text=True).stdout
    assert "2 passed, 6 skipped, 1 xfailed" in output
    offline, withheld = sorted(re.findall("(?m)^(?:OFFLINE|WITHHELD).*", output))
    assert offline.startswith("OFFLINE test_it.py::test_internet - ") and 'network="host"' in offline
    assert withheld.startswith("WITHHELD test_it.py::test_library and 1 more") and "BACKEND" in withheld


def test_conditions_at_import_in_a_jailed_worker(project, host):
    write(
        project,
        test_variable=host.constants + "BACKEND = os.getenv('BACKEND')\ndef test_a(): pass",
        test_mark=host.constants
        + "@pytest.mark.skipif(not shutil.which('canary-tool'), reason='')\ndef test_b(): 0",
        test_whole=host.constants + f"{CONDITIONS['port']} or pytest.skip(allow_module_level=True)",
    )
    result = run(project, "--jail-scope=worker", env=host.env, plugins=XDIST)
    assert sorted(re.findall(r"(?m)^ERROR (\S+)", result.output)) == [
        "test_mark.py::test_b",
        "test_variable.py",
        "test_whole.py",
    ]


def test_a_module_beside_the_project_that_is_imported_by_a_computed_name(project):
    (project / "mine").mkdir()
    write(
        project,
        helper="",
        **{"mine/test_it": "import pytest\ndef test_it(): pytest.importorskip('hel' 'per')"},
    )
    options = {"cwd": project, "env": differential.environment(), "capture_output": True, "text": True}
    output = subprocess.run(differential.command("--jail", "mine"), **options).stdout
    assert "1 error" in output
    fixed = subprocess.run(differential.command("mine", *flags(output, "let in")), **options)
    assert "1 passed" in fixed.stdout


@pytest.mark.parametrize(
    "copying", ["copy.deepcopy(os.environ)", "copy.copy(os.environ)", "os.environ.copy()"]
)
def test_the_environment_can_be_copied(project, copying):
    write(project, test_it=f"import copy, os\ndef test_it(): assert {copying} == os.environ")
    assert run(project, "--jail", env={"WITHHELD": "1"}).outcomes() == {"test_it": "passed"}
