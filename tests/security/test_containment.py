"""Runs the cases in containment/ as a project of their own, beside the canaries that they act on."""

import json
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest
from support import filters
from support.callers import mount, open_the_way_to_python
from support.host import program, require
from support.runs import PYTEST, SLOWNESS, quiet_environment

from pytest_jail.native.linux import MS_BIND

CASES = Path(__file__).with_name("containment")
#: An emulated machine floods only with namespaces, since its cgroup is the same without.
WITHOUT_NAMESPACES = "cases_" if SLOWNESS == 1 else "cases_ and not cases_floods"


def lay_out(base, isolation):
    shutil.copytree(CASES, base / "project", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(filters.__file__, base / "project")
    (base / "project/conftest.py").write_text("from canaries import host\nfrom expectations import *\n")
    (base / "project/isolation").write_text(isolation)
    (base / "project/pytest.ini").write_text("[pytest]\npython_files = cases_*.py works_*.py\n")
    for name in ("home", "neighbour", "shown", "library", "tmp", "etc/mounted"):
        (base / name).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "nsswitch.conf", "ld.so.cache"):
        shutil.copy(f"/etc/{name}", base / "etc")
    # The interpreter is a canary too, so it is a copy.
    venv.create(base / "venv", symlinks=False)
    [packages] = base.glob("venv/lib/python*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")


def run(caller, base, *arguments, isolation="namespaces", cgroups=True):
    def replace_etc():
        mount(base / "etc", "/etc", flags=MS_BIND)
        mount("tmpfs", "/etc/mounted", "tmpfs", options="mode=755")
        if isolation == "user":
            base.chmod(0o755)
            open_the_way_to_python(base)

    lay_out(base, isolation)
    caller.own(base)
    env = quiet_environment(
        HOME=base / "home", TMPDIR=base / "tmp", PYTHONPATH=base / "library", CANARY_TOKEN="canary-secret"
    )
    options = [f"--log-file={base}/pytest.log", f"--jail-report={base}/report.json", "--tb=short"]
    options.append(f"--jail-isolation={isolation}")
    done = caller.run(
        [
            base / "venv/bin/python",
            *PYTEST[1:],
            *options,
            "--show-capture=stdout",
            "--durations=8",
            *arguments,
        ],
        cwd=base / "project",
        env=env,
        prepare=replace_etc if caller.uid == 0 else None,
        start_new_session=True,
        cgroups=cgroups,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "skipped" not in done.stdout.splitlines()[-1]
    return [test["nodeid"] for test in json.loads((base / "report.json").read_text())["tests"]]


@pytest.mark.guest
def test_each_guard_holds_and_each_control_gets_through(caller, tmp_path):
    jailed = run(caller, tmp_path, "-k", "cases_ or works_settings")
    assert sum(name.endswith("[guarded]") for name in jailed) >= 70


@pytest.mark.guest
def test_landlock_holds_too(caller, tmp_path):
    """An ordinary user goes without a cgroup, wherever one has to be given to it."""
    jailed = run(caller, tmp_path, "-k", WITHOUT_NAMESPACES, isolation="landlock", cgroups=caller.uid == 0)
    assert sum(name.endswith("[guarded]") for name in jailed) >= (90 if SLOWNESS == 1 else 70)


@pytest.mark.guest
@pytest.mark.parametrize("caller", ["root"], indirect=True)
def test_a_spare_uid_holds_too(caller, tmp_path):
    require(caller.uid == 0, "only root has spare uids")
    jailed = run(caller, tmp_path, "-k", WITHOUT_NAMESPACES, isolation="user")
    assert sum(name.endswith("[guarded]") for name in jailed) >= (90 if SLOWNESS == 1 else 70)


def test_ordinary_tools_work(caller, tmp_path):
    for name in ("gcc", "gdb", "strace"):
        program(name)
    assert len(run(caller, tmp_path, "works_tools.py")) == 8
