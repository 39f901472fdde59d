"""Per-test jails in xdist's workers, here and at the other end of a socket."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.differential import command, environment
from support.runs import is_alive, wait_until

SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener, loop=True)
"""


def family_with_sleep(pid):
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
        return any(child.name() == "sleep" for child in children) and children


@pytest.fixture
def remote(tmp_path):
    """The ``--tx`` of execnet's socket server on loopback. It knows nothing of the controller's flags."""
    argv = [sys.executable, "-c", SERVER]
    env = environment(REMOTE_SECRET="1")
    with subprocess.Popen(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"socket=127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def test_remote_workers_jail_their_tests(project, remote):
    project.write(
        test_it="""
        import os, pytest
        def test_inside(tmp_path):
            assert os.uname().nodename.startswith("jail-")
            assert "REMOTE_SECRET" not in list(os.environ)
        @pytest.mark.jail(memory="128m")
        def test_big(): b"x" * (400 << 20)
        def test_next(): pass
        """
    )
    for flag in ("--jail", "--jail-scope=worker"):
        done = project.run("-d", f"--tx={remote}//chdir={project.path}", env={"PYTEST_ADDOPTS": flag})
        assert done.results() == {
            "test_inside": ("passed", "ok"),
            "test_big": ("failed", "oom"),
            "test_next": ("passed", "ok"),
        }
        assert done.report["host"]["cgroup"] in ("v1", "v2")
        done.has("jail: each *, on the workers' hosts; network none*", "OOM-KILLED test_it.py::test_big*")


def test_a_worker_without_the_plugin_is_refused(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = project.run("--jail", "-d", f"--tx=popen//python={tmp_path}/bare/bin/python", report=False)
    done.has("ERROR: pytest-jail is not installed on the worker *")


@pytest.mark.parametrize(("flags", "counts"), [("", "1 passed, 1 warning, 1 error"), ("--jail", "2 errors")])
def test_a_worker_that_does_not_load_the_plugin_runs_no_jailed_test(project, remote, flags, counts):
    project.write(
        test_it="""
        import os, pytest
        @pytest.mark.jail
        def test_marked(): open("ran", "w").close()
        def test_unmarked(): assert "guard" not in os.environ.get("PYTEST_PLUGINS", "")
        """
    )
    # The worker gets the controller's arguments, but not its variables.
    argv = [sys.executable, "-m", "pytest", "-pxdist.plugin", "-d", f"--tx={remote}//chdir={project.path}"]
    env = environment(PYTEST_ADDOPTS=f"-p jail {flags}")
    done = subprocess.run(argv, cwd=project.path, env=env, capture_output=True, text=True, timeout=300)
    assert "pytest-jail is not loaded on its worker" in done.stdout
    assert counts in done.stdout.splitlines()[-1]
    assert not (project.path / "ran").exists()


def test_variables_that_the_controllers_conftest_set_go_in(project):
    project.write(
        conftest="import os\nos.environ.setdefault('FROM_CONFTEST', '1')",
        test_it="""
        import os, pytest
        @pytest.mark.jail
        def test_it(): assert os.environ["FROM_CONFTEST"] == "1" and "A_SECRET" not in list(os.environ)
        """,
    )
    assert project.run("-n1", env={"A_SECRET": "1"}).results() == {"test_it": ("passed", "ok")}


@pytest.mark.parametrize("mode", ["--jail", "--jail-scope=worker"])
def test_jails_end_with_a_killed_controller(project, caller, mode):
    project.write(test_it="import subprocess\ndef test_it(): subprocess.run(['sleep', '120'])")
    argv = command(mode, "-n1", plugins=["xdist.plugin"])
    caller.own(project.path)
    with caller.popen(argv, cwd=project.path, env=environment(), stdout=subprocess.DEVNULL) as controller:
        processes = wait_until(lambda: family_with_sleep(controller.pid))
        controller.send_signal(signal.SIGKILL)
    assert processes
    assert wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize("mode", ["--jail", "--jail -n1", "--jail-scope=worker"])
def test_ctrl_c_leaves_a_report_and_no_jail(project, caller, mode):
    project.write(
        test_it="import subprocess\ndef test_first(): pass\ndef test_it(): subprocess.run(['sleep', '120'])"
    )
    argv = command(*mode.split(), "-v", "--jail-report=jail.json", plugins=["xdist.plugin"])
    options = {"env": environment(), "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with caller.popen(argv, cwd=caller.own(project.path), **options) as run:
        assert any("PASSED" in line for line in run.stdout)
        processes = wait_until(lambda: family_with_sleep(run.pid))
        os.killpg(run.pid, signal.SIGINT)
        assert "INTERNALERROR" not in run.stdout.read()
    assert run.returncode == pytest.ExitCode.INTERRUPTED
    assert wait_until(lambda: not any(map(is_alive, processes)))
    assert json.loads((project.path / "jail.json").read_text())["tests"][0]["outcome"] == "passed"
