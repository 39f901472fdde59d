"""Hosts that cannot give a jail everything: the error, the doctor's report, and that the named fix works."""

import json
import os
import subprocess
import sys
from errno import EACCES, EPERM
from pathlib import Path

import pytest
from support import filters
from support.callers import mount
from support.host import program, require
from support.runs import PYTEST, quiet_environment

from pytest_jail.native.linux import MS_BIND
from pytest_jail.sandbox import host
from pytest_jail.sandbox.host import diagnosis
from pytest_jail.sandbox.processes.seccomp import compile_filter

DOCTOR = [sys.executable, "-m", "pytest_jail", "doctor"]
HERE = Path(__file__).parent
NEED_A_CGROUP = {"cpus", "io"}
ordinary = pytest.mark.parametrize("caller", ["rootless"], indirect=True)


@pytest.fixture
def user(caller):
    """An ordinary user, on a host that the test can spoil in a mount namespace of its own."""
    require(os.geteuid() == 0, "only root can make such a host")
    return caller


def failures(done):
    return {it["name"]: it for it in json.loads(done.stdout)["checks"] if not it["holds"]}


@pytest.mark.guest
def test_doctor_finds_a_good_host_good(caller):
    done = caller.run([*DOCTOR, "--json", "--require", "memory, cpus", "--require=cpu-time"])
    report = json.loads(done.stdout)
    assert list(failures(done)) == ([] if os.listdir("/sys/block") else ["io"])
    assert (done.returncode, report["version"], report["ok"]) == (0, 1, True)
    assert report["host"]["rootless"] is (caller.uid != 0)
    assert len(report["checks"]) == 16


def test_doctor_notices_guards_that_are_off(caller):
    script = (
        "import sys; from pytest_jail.cli import main; from pytest_jail.sandbox.processes import privileges;"
        "from pytest_jail.sandbox.cgroups import base, v1, v2;"
        "privileges.filter_steps = privileges.surrender_steps = lambda *_: [];"
        "v1.V1.writes = v2.V2.writes = base.Cgroups.writes;"
        "sys.exit(main(['doctor', '--json']))"
    )
    done = caller.run([sys.executable, "-c", script])
    # On a busy machine, the probes of rates can be slow enough without a limit.
    assert set(failures(done)) - {"cpus", "io"} == {"seccomp", "privileges", "memory", "pids"}
    assert done.returncode == 1


def test_doctor_refuses_an_unknown_requirement():
    done = subprocess.run([*DOCTOR, "--require", "memroy"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot require 'memroy'; did you mean 'memory'?" in done.stderr


@ordinary
def test_doctor_without_a_cgroup(user):
    done = user.run([*DOCTOR, "--require=timeout,disk,memory,pids,cpu-time"], cgroups=False)
    assert done.returncode == 0
    failed = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILS")}
    assert failed == NEED_A_CGROUP
    assert (
        done.stdout.count(f"Cause: no cgroup is delegated to uid {user.uid}")
        == done.stdout.count("Fix:")
        == 1
    )
    assert user.run([*DOCTOR, "--require=cpus"], cgroups=False).returncode == 1


@ordinary
@pytest.mark.parametrize("scope", ["test", "module", "worker"])
def test_usage_without_a_cgroup(user, tmp_path, scope):
    (tmp_path / "test_it.py").write_text(
        """
import subprocess, sys, pytest

BALLAST = b"x" * (200 << 20)

@pytest.mark.parametrize("mebibytes", [0, 300, 40, 0, 120, 0])
def test_own(mebibytes): b"x" * (mebibytes << 20)

@pytest.mark.parametrize("mebibytes", [150])
def test_subprocesses(mebibytes):
    holding = [sys.executable, "-c", f"it = b'x' * ({mebibytes} << 19); print(flush=True); input()"]
    pair = [subprocess.Popen(holding, stdin=-1, stdout=-1) for _ in range(2)]
    for it in pair: it.stdout.readline()
    subprocess.run(["sleep", "0.5"])
    for it in pair: it.communicate(b"\\n")
"""
    )
    argv = [*PYTEST, f"--jail-scope={scope}", "--jail-report=report.json"]
    done = user.run(argv, cwd=user.own(tmp_path), env=quiet_environment(), cgroups=False)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["host"]["cgroup"]) == (0, None), done.stdout
    held = 200 * (scope == "worker")
    for test, expected in zip(report["tests"], [0, 300, 40, 0, 120, 0, 150], strict=True):
        assert expected < (test["usage"]["peak_memory_bytes"] >> 20) + 3 - held < expected + 60, test


@ordinary
def test_without_a_cgroup_only_a_quota_is_an_error_that_is_explained_once(user, tmp_path):
    (tmp_path / "test_it.py").write_text(
        """
import os, resource, pytest

@pytest.mark.jail(memory="64m", pids=10, cpu_time=5)
def test_supervised():
    assert os.getppid() == 1
    assert resource.getrlimit(resource.RLIMIT_NPROC)[1] > 0 < resource.getrlimit(resource.RLIMIT_DATA)[1]

@pytest.mark.jail(cpus=0.5)
@pytest.mark.parametrize("number", range(10))
def test_limited(number):
    pass
"""
    )
    options = {"cwd": user.own(tmp_path), "env": quiet_environment(), "cgroups": False}
    done = user.run([*PYTEST, "-k", "supervised"], **options)
    assert "1 passed" in done.stdout.splitlines()[-1], done.stdout
    assert "no cgroup (the supervisor enforces memory, cpu_time, pids)" in done.stdout
    done = user.run([*PYTEST, "-k", "limited"], **options)
    output = done.stdout + done.stderr
    assert done.returncode != 0 and "passed" not in output
    assert "needed for the cpus limit" in output
    # The first test's error, and its lines in the two summaries.
    assert 1 <= output.count("Fix: run as root") <= 3, output


@ordinary
@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda: filters.load(compile_filter(None, ())), "the container's seccomp profile forbids"),
        (lambda: mount("/dev/null", "/proc/keys", flags=MS_BIND), "/proc/keys is masked"),
    ],
    ids=["seccomp", "masked proc"],
)
def test_unprivileged_container(user, prepare, cause):
    done = user.run([*DOCTOR, "--json"], prepare=prepare, env=quiet_environment(container="docker"))
    host = json.loads(done.stdout)["host"]
    assert (done.returncode, host["isolation"]) == (0, "landlock")
    assert f"Cause: {cause}" in host["obstacle"] and "--privileged" in host["obstacle"]
    done = user.run([*DOCTOR, "--json", "--isolation=namespaces"], prepare=prepare)
    assert done.returncode == 1 and len(failures(done)) == 16


def refusing_a_memfd_that_could_run():
    """As under vm.memfd_noexec=1, where one that was not made with MFD_EXEC cannot be executed."""
    from pytest_jail.native import libseccomp

    unasked = libseccomp.Comparison(1, libseccomp.MASKED_EQ, 0x10, 0)
    name = libseccomp.system_call("memfd_create")
    return libseccomp.export(libseccomp.ALLOW, [libseccomp.Rule(name, libseccomp.ERRNO | EACCES, (unasked,))])


def test_the_helper_asks_for_a_memfd_that_can_run(caller):
    require(host.kernel_version() >= (6, 3), "this kernel has no such flag")
    script = "from pytest_jail.sandbox.host.helper import *; it = Helper(); it.run(Program()); it.close()"
    program = refusing_a_memfd_that_could_run()
    done = caller.run([sys.executable, "-c", script], prepare=lambda: filters.load(program))
    assert (done.returncode, done.stderr) == (0, "")


def test_gvisor_gets_a_diagnosis():
    require(os.geteuid() == 0, "runsc needs root")
    runsc = [program("runsc"), "--network=none", "--ignore-cgroups", "--platform=ptrace", "do"]
    done = subprocess.run([*runsc, *DOCTOR], capture_output=True, text=True)
    assert done.returncode == 1 and "as gVisor" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("most", [20, 50])
def test_a_low_limit_on_open_files_is_named(tmp_path, most):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")

    def run(limit):
        argv = ["sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh", *PYTEST, "--jail"]
        return subprocess.run(argv, cwd=tmp_path, env=quiet_environment(), capture_output=True, text=True)

    done = run(most)
    assert done.returncode == 1 and f"only {most} files may be open. Fix: `ulimit -n 1024`" in done.stdout
    assert run(1024).returncode == 0


def test_ubuntus_apparmor_rule_is_named(monkeypatch):
    """Only Ubuntu's kernels have the rule, so its switch and our lack of capabilities are made up."""
    switch = "kernel.apparmor_restrict_unprivileged_userns"
    monkeypatch.setattr(diagnosis, "_sysctl", {switch: "1"}.get)
    monkeypatch.setattr(host, "fields", lambda _: {"CapEff": "0", "Seccomp": "0"})
    for operation, number in [("create a user namespace", EPERM), ("mount tmpfs", EACCES)]:
        assert f"Fix: `sudo sysctl -w {switch}=0`" in diagnosis.explain(operation, number)
    monkeypatch.setattr(diagnosis, "_sysctl", {switch: "0"}.get)
    assert diagnosis.explain("mount tmpfs", EACCES) == ""


def test_each_fix_mends_its_host_under_real_systemd():
    for name in ("qemu-system-x86_64", "busybox", "cpio", "systemctl", "dbus-daemon", "useradd"):
        program(name)
    guest = [sys.executable, HERE.parent / "guest/run.py", "--systemd", sys.executable, HERE / "bad_hosts.py"]
    hosts = json.loads(subprocess.run(guest, stdout=subprocess.PIPE, check=True).stdout)
    system_scope, user_scope = "0::/system.slice/pytest-jail-", "/user@1500.service/app.slice/pytest-jail-"
    assert hosts.pop("root")[0].startswith(system_scope)
    assert hosts.pop("unmarked delegation")[0].startswith("0::/system.slice/old.service/pytest-jail-")
    expected = {
        "no session": ("whose own systemd is not running", user_scope),
        # The controller arrives, but the guest has no disk to use it on.
        "controller not delegated": ("systemd does not delegate io to users", "shows no disk"),
        "no user namespaces": ("user.max_user_namespaces is 0", user_scope),
        "user namespaces for root": ("kernel.unprivileged_userns_clone is 0", user_scope),
        "read-only": ("the cgroup file system is read-only", "0::/alone/pytest-jail-"),
        "no systemd": ("there is no systemd to ask", "0::/jails/pytest-jail-"),
        "controller not handed down": (
            "does not hand down cpu, io, memory, pids",
            "0::/outer/inner/pytest-jail-",
        ),
    }
    assert hosts.keys() == expected.keys()
    for name, (cause, cgroup) in expected.items():
        error, mended = hosts[name]
        assert cause in error, name
        assert cgroup in mended, name
