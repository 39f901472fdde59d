"""Asking systemd for a delegated cgroup, with the programs that every systemd comes with."""

import os

_PATIENCE_SECONDS = 30


def is_init() -> bool:
    """Whether systemd is PID 1 here, so that it manages the cgroups and our PID means the same to it."""
    try:
        with open("/proc/1/comm", "rb") as file:
            return file.read() == b"systemd\n" and os.path.isdir("/run/systemd/system")
    except OSError:
        # Under hidepid only the directory can be seen.
        return os.path.isdir("/run/systemd/system")


def enter_transient_scope() -> bool:
    """Move this process into a fresh delegated scope: the system's for root, else the user's own systemd's.

    True once the process is there. systemd removes the scope when its last process has ended.
    """
    if not is_init():
        return False
    import subprocess

    unit = f"pytest-jail-{os.getpid()}-{os.urandom(4).hex()}.scope"
    manager = "--user" if os.geteuid() else "--system"
    properties = [
        ("PIDs", "au", "1", str(os.getpid())),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("Description", "s", "pytest-jail"),
    ]
    request = [
        *("busctl", manager, "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"),
        *("org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail"),
        *(str(len(properties)), *(word for words in properties for word in words), "0"),
    ]
    # The request only queues a job. Starting the unit again joins that job and waits for its end.
    wait = ["systemctl", manager, "--no-ask-password", "start", unit]
    # The caller's variables may be missing, as under cron, or name another user's bus, as after su.
    environment = {"PATH": f"/usr/bin:/bin:{os.environ.get('PATH', '')}".rstrip(":")}
    environment["XDG_RUNTIME_DIR"] = f"/run/user/{os.geteuid()}"
    try:
        for command in (request, wait):
            subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
                check=True,
            )
    except OSError, subprocess.SubprocessError:
        pass  # where the process is now is all that counts
    with open("/proc/self/cgroup", "rb") as file:
        return f"/{unit}\n".encode() in file.read()
