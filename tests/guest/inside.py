"""The guest's side of run.py: PID 1, which sets the machine up, runs the command and powers off.

With --systemd it hands PID 1 over instead, and runs again as a service to do the rest.
"""

import contextlib
import glob
import json
import os
import select
import shlex
import subprocess
import sys
from pathlib import Path

UID, NAME, HOME = 1500, "guest", "/home/guest"
CGROUPS = Path("/sys/fs/cgroup")
STDOUT, STDERR, STATUS = 1, 2, 3

MOUNTS = """
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs -o mode=755,nosuid,nodev run /run
mkdir /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o nosuid,nodev shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ip link set lo up
"""
SERVICE = """
[Unit]
Wants=dbus.service systemd-logind.service systemd-user-sessions.service
After=dbus.service systemd-logind.service systemd-user-sessions.service
FailureAction=poweroff-immediate
[Service]
ExecStart=/bin/sh {job}/start service
StandardOutput=tty
TTYPath=/dev/console
"""
#: These are slow and not needed, or would empty /tmp.
MASKED = """
systemd-tmpfiles-setup.service systemd-tmpfiles-setup-dev.service systemd-tmpfiles-clean.timer tmp.mount
systemd-udevd.service systemd-udev-trigger.service systemd-hwdb-update.service systemd-firstboot.service
ldconfig.service systemd-sysusers.service systemd-journal-catalog-update.service systemd-binfmt.service
systemd-journal-flush.service systemd-modules-load.service systemd-random-seed.service
systemd-sysctl.service systemd-update-utmp.service systemd-machine-id-commit.service modprobe@.service
"""


def busybox(job, script):
    for line in script.strip().splitlines():
        subprocess.run([job["busybox"], *line.split()], check=True)


def add_user(job):
    for file, line in [
        ("passwd", f"{NAME}:x:{UID}:{UID}::{HOME}:/bin/sh"),
        ("group", f"{NAME}:x:{UID}:"),
        ("shadow", f"{NAME}:*:20000::::::"),
    ]:
        # Replaced, not appended to: the host's user may be unable to read /etc/shadow.
        path = Path("/etc", file)
        others = "root:*:20000::::::\n" if file == "shadow" else path.read_text()
        path.unlink(missing_ok=True)
        path.write_text(f"{line}\n{others}")
    Path("/etc/shadow").chmod(0o640)
    os.makedirs(HOME, exist_ok=True)
    for directory in (HOME, job["cwd"]):
        os.chown(directory, UID, UID)


def let_users_reach_python(job):
    # A virtual environment leads to its Python by a path that may hold symlinks, as pyenv's do.
    for needed in (job["cwd"], sys.executable, f"{sys.base_prefix}/bin", os.path.realpath(sys.executable)):
        for directory in Path(needed).parents:
            if not (mode := directory.stat().st_mode) & 0o001:
                directory.chmod(mode | 0o001)


def make_cgroup(job):
    """The command's cgroup, as a container runtime or systemd's Delegate= would leave it."""
    cgroup = CGROUPS / "guest" / "command"
    cgroup.mkdir(parents=True)
    for parent in (CGROUPS, cgroup.parent):
        (parent / "cgroup.subtree_control").write_text("+cpu +io +memory +pids")
    if job["user"]:
        for name in ("", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"):
            os.chown(cgroup / name, UID, UID)
    else:
        neighbour = subprocess.Popen([job["busybox"], "sleep", "1000000"])
        (cgroup / "cgroup.procs").write_text(str(neighbour.pid))
    return cgroup


def boot_systemd(job, directory):
    """Start systemd with none of the host's own services or mounts."""
    os.makedirs("/etc/systemd/system", exist_ok=True)
    for folder in ("/etc/systemd/system", *glob.glob("/lib/systemd/*-generators")):
        busybox(job, f"mount -t tmpfs -o mode=755 empty {folder}")
    for path in ("/etc/fstab", "/etc/machine-id", "/.dockerenv"):
        Path(path).unlink(missing_ok=True)
    Path("/etc/machine-id").write_text(os.urandom(16).hex() + "\n")
    Path("/etc/systemd/system/guest.service").write_text(SERVICE.format(job=directory))
    for unit in MASKED.split():
        os.symlink("/dev/null", f"/etc/systemd/system/{unit}")
    os.execve("/lib/systemd/systemd", ["systemd", "--unit=guest.service"], {})


def open_port(number):
    return open(next(Path("/dev").glob(f"vport*p{number}")), "wb")


def run_command(job, cgroup):
    """Without a ``cgroup``, log in, so that systemd chooses one."""
    uid, name, home = (UID, NAME, HOME) if job["user"] else (0, "root", "/root")
    variables = {"HOME": home, "USER": name, "LANG": "C.UTF-8", **job["env"]}
    command = ["/usr/bin/env", "-C", job["cwd"], *(f"{key}={value}" for key, value in variables.items())]
    command += job["command"]

    def enter():
        if cgroup:
            (cgroup / "cgroup.procs").write_text("0")
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)

    if not cgroup:
        command = ["/sbin/runuser", "--login", name, "--command", f"exec {shlex.join(command)}"]
    # A port can be open only once, so a command that was given one could not open /dev/stdout.
    pipes = [os.pipe(), os.pipe()]
    for reader, _ in pipes:
        os.fchown(reader, uid, uid)
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=pipes[0][1],
        stderr=pipes[1][1],
        env={},
        start_new_session=True,
        preexec_fn=enter,
    )
    with open_port(STDOUT) as stdout, open_port(STDERR) as stderr:
        return relay(process.pid, {pipes[0][0]: stdout, pipes[1][0]: stderr})


def relay(pid, ports):
    """Copy output until the command has ended and its pipes are empty. Reap orphans too, as PID 1 must."""
    status = None
    while True:
        ready = select.select([*ports], [], [], 0.05)[0]
        for pipe in ready:
            ports[pipe].write(os.read(pipe, 1 << 16))
            ports[pipe].flush()
        if status is not None and not ready:
            return status if status >= 0 else 128 - status
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == pid:
                    status = os.waitstatus_to_exitcode(child[1])


def main(directory, stage="init"):
    job = json.loads(Path(directory, "job.json").read_text())
    if stage == "init":
        busybox(job, MOUNTS)
        let_users_reach_python(job)
        # As on Ubuntu, only a process's ancestors may read its memory.
        Path("/proc/sys/kernel/yama/ptrace_scope").write_text("1")
        if job["user"]:
            add_user(job)
        if job["systemd"]:
            boot_systemd(job, directory)
    status = run_command(job, None if job["systemd"] else make_cgroup(job))
    with open_port(STATUS) as port:
        port.write(b"%d" % status)
    busybox(job, "poweroff -f")


if __name__ == "__main__":
    main(*sys.argv[1:])
