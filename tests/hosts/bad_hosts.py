"""Breaks a systemd guest in one way after another, and runs the fix that each error names.

For test_hosts.py, which reads the JSON that this prints. It changes the whole machine.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.callers import enter_private_mounts, mount

from pytest_jail.errors import HostError
from pytest_jail.native.linux import MS_BIND, MS_RDONLY, MS_REMOUNT
from pytest_jail.sandbox import runtime
from pytest_jail.sandbox.cgroups import systemd, v2  # noqa: F401 (imported once, not in each fork)
from pytest_jail.sandbox.host import diagnosis  # noqa: F401 (imported once, not in each fork)
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings

USER = 1500
CGROUPS = Path("/sys/fs/cgroup")


def in_child(function, *arguments):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(function(*arguments)).encode())
        except BaseException:
            os.write(writer, json.dumps(traceback.format_exc()).encode())
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    return json.loads(os.read(reader, 65536))


def start_jail(uid, settings):
    """The cgroup that the jail's command ran in, or the error."""
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as after an exec
    try:
        with runtime.open_jail(Spec(settings, python=False)) as jail:
            jail.spawn(["/bin/sleep", "60"], env={}, cwd="/", fds={})
            [pid] = jail.cgroups.members(jail.name)
            return Path(f"/proc/{pid}/cgroup").read_text().strip()
    except HostError as error:
        return str(error)
    finally:
        runtime.close_all()


def shell(command):
    command = 'sudo() { "$@"; }; ' + command.replace("$$", str(os.getpid()))
    subprocess.run(command, shell=True, check=True, stdout=sys.stderr)


def try_fix_retry(uid, prepare, settings, log_in_again):
    prepare()
    before = in_child(start_jail, uid, settings)
    if fix := re.search(r"Fix: [^`]*`([^`]+)`", before):
        shell(fix[1] + (f" && systemctl restart user@{uid}" if log_in_again else ""))
    return before, fix and in_child(start_jail, uid, settings)


def hide_systemd():
    enter_private_mounts()
    mount("tmpfs", "/run/systemd", "tmpfs")


def make_cgroups_read_only():
    hide_systemd()
    (CGROUPS / "alone").mkdir()
    (CGROUPS / "alone/cgroup.procs").write_text("0")
    mount(None, CGROUPS, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)


def delegate_without_controllers():
    hide_systemd()
    shell(f"d={CGROUPS}/outer/inner; mkdir -p $d; chown -R {USER} $d; echo $$ > $d/cgroup.procs")


def enter_an_unmarked_unit():
    """As under systemd before 251, which sets no attribute on a delegated cgroup."""
    shell("systemd-run --unit=old --property=Delegate=yes sleep 600")
    unit = CGROUPS / "system.slice/old.service"
    for name in os.listxattr(unit):
        if name.endswith(".delegate"):
            os.removexattr(unit, name)
    (unit / "cgroup.procs").write_text("0")


def sysctl(assignment):
    return lambda: shell(f"sysctl -w {assignment}")


def main():
    assert Path("/etc/systemd/system/guest.service").exists(), "this is for the guest alone"
    subprocess.run(["/usr/sbin/useradd", f"--uid={USER}", "--no-log-init", "ordinary"], check=True)
    os.environ["PATH"] += ":/usr/sbin"
    # Only these need a cgroup, and only this isolation does not give way to another.
    quota, io = Settings(cpus=0.5, isolation="namespaces"), Settings(io=1 << 20)
    hosts = {
        "root": (0, lambda: None, quota, False),
        "unmarked delegation": (0, enter_an_unmarked_unit, quota, False),
        "no session": (USER, lambda: None, quota, False),
        "controller not delegated": (USER, lambda: None, io, True),
        "no user namespaces": (USER, sysctl("user.max_user_namespaces=0"), quota, False),
        "user namespaces for root": (USER, sysctl("kernel.unprivileged_userns_clone=0"), quota, False),
        "read-only": (0, make_cgroups_read_only, quota, False),
        "no systemd": (USER, hide_systemd, quota, False),
        "controller not handed down": (USER, delegate_without_controllers, quota, False),
    }
    print(json.dumps({name: in_child(try_fix_retry, *host) for name, host in hosts.items()}, indent=1))


if __name__ == "__main__":
    main()
