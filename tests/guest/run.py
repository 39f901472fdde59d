"""Run a command in a QEMU guest that has pure cgroup v2.

The guest sees the host's files at their own paths, and what it writes is thrown away. It has no network.
The command gets the working directory, PATH and CI, and no input. The tests stretch their time limits there.

    (no flag)          root, in a cgroup that it shares with another process, as in a privileged container
    --user             an ordinary user, in a cgroup delegated to that user
    --systemd          root, in a login session under the host's own systemd
    --systemd --user   an ordinary user, in a login session with a user manager; nothing is delegated yet

Exits with the command's status, 124 if the time ran out, or 125 if the guest failed.
"""

import argparse
import contextlib
import json
import os
import selectors
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernel import GuestError, boot_files, require

PORTS = ("stdout", "stderr", "status")
#: The least that NumPy runs on. Given more, the kernel and glibc use instructions that are slow to emulate.
PROCESSOR = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--user", action="store_true")
    parser.add_argument("--systemd", action="store_true")
    parser.add_argument("--timeout", type=float, default=600, help="seconds (default: %(default)s)")
    parser.add_argument("--memory", type=int, default=2048, help="MiB (default: %(default)s)")
    parser.add_argument("--cpus", type=int, default=1, help="(default: %(default)s)")
    parser.add_argument("--kernel", default="linux-image-amd64", help="Debian package (default: %(default)s)")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.command[:1] == ["--"]:
        del arguments.command[0]
    if not arguments.command:
        parser.error("no command")
    return arguments


def write_job(arguments, job):
    """The guest reads these as it reads any other file of the host."""
    start = [sys.executable, "-I", "-S", str(Path(__file__).resolve().with_name("inside.py")), str(job)]
    (job / "start").write_text(f'exec {shlex.join(start)} "$@"\n')
    description = {
        "command": arguments.command,
        "user": arguments.user,
        "systemd": arguments.systemd,
        "cwd": os.getcwd(),
        "env": {name: os.environ[name] for name in ("PATH", "CI") if name in os.environ}
        | {"PYTEST_JAIL_SLOWNESS": "3", "PYTEST_JAIL_DISPOSABLE": "1"},
        "busybox": require("busybox", "busybox-static"),
    }
    (job / "job.json").write_text(json.dumps(description))


def qemu_command(arguments, job, ports):
    qemu = require("qemu-system-x86_64", "qemu-system-x86")
    kernel, initramfs = boot_files(arguments.kernel)
    command = [
        *(qemu, "-accel", "tcg", "-cpu", PROCESSOR, "-smp", str(arguments.cpus), "-m", str(arguments.memory)),
        *("-nodefaults", "-no-reboot", "-display", "none", "-serial", f"file:{job}/console"),
        *("-kernel", kernel, "-initrd", initramfs),
        *("-append", f"console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable cgroup_no_v1=all job={job}"),
        *("-virtfs", "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap"),
        *("-device", "virtio-serial-pci"),
    ]
    for number, (name, port) in enumerate(ports.items(), 1):
        command += ["-chardev", f"socket,id={name},fd={port.fileno()}"]
        command += ["-device", f"virtserialport,chardev={name},nr={number}"]
    return command


def relay(ports, seconds):
    """Pass the guest's output on until QEMU ends, and return the status that it reported, if any."""
    deadline, status = time.monotonic() + seconds, b""
    with selectors.DefaultSelector() as selector:
        for name, port in ports.items():
            selector.register(port, selectors.EVENT_READ, name)
        while selector.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            for key, _ in selector.select(left):
                if not (data := key.fileobj.recv(1 << 16)):
                    selector.unregister(key.fileobj)
                elif key.data == "status":
                    status += data
                else:
                    stream = getattr(sys, key.data).buffer
                    stream.write(data)
                    stream.flush()
    return int(status) if status else None


def run(arguments):
    if os.uname().machine != "x86_64":
        raise GuestError("the guest runs the host's programs, so the host must be x86-64")
    if arguments.systemd and not os.path.exists("/lib/systemd/systemd"):
        raise GuestError("systemd is missing; run: apt-get install systemd libpam-systemd dbus-user-session")
    with contextlib.ExitStack() as stack:
        job = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guest-")))
        write_job(arguments, job)
        ours, theirs = {}, {}
        for name in PORTS:
            ours[name], theirs[name] = map(stack.enter_context, socket.socketpair())
        log = stack.enter_context(open(job / "qemu", "wb"))
        qemu = subprocess.Popen(
            qemu_command(arguments, job, theirs),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[port.fileno() for port in theirs.values()],
        )
        stack.enter_context(qemu)
        stack.callback(qemu.kill)
        for port in theirs.values():
            port.close()
        try:
            if (status := relay(ours, arguments.timeout)) is not None:
                return status
            status, problem = 125, "it stopped before the command finished"
        except TimeoutError:
            status, problem = 124, f"it timed out after {arguments.timeout:g} s"
        for path in (job / "qemu", job / "console"):
            if path.exists():
                sys.stderr.write(path.read_text(errors="replace").partition("Call Trace:")[0][-8000:])
        print(f"\nguest: {problem}", file=sys.stderr)
        return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(run(parse_arguments()))
    except GuestError as error:
        print(f"guest: {error}", file=sys.stderr)
        sys.exit(125)
