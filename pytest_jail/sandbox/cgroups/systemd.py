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


def _run(command: list[str]) -> bytes | None:
    import subprocess

    # The caller's variables may be missing, as under cron, or name another user's bus, as after su.
    environment = {"PATH": f"/usr/bin:/bin:{os.environ.get('PATH', '')}".rstrip(":")}
    environment["XDG_RUNTIME_DIR"] = f"/run/user/{os.geteuid()}"
    quiet = subprocess.DEVNULL
    try:
        return subprocess.check_output(
            command, env=environment, stdin=quiet, stderr=quiet, timeout=_PATIENCE_SECONDS
        )
    except OSError, subprocess.SubprocessError:
        return None


def says_delegated(directory: str) -> bool:
    """Whether this is the cgroup of a unit with Delegate=yes."""
    above, _, unit = directory.rpartition("/")
    manager = "--user" if "/user@" in above else "--system"
    is_unit = unit.endswith((".service", ".scope")) and not unit.startswith("session-")
    return (
        is_unit
        and _run(["systemctl", manager, "show", "--property=Delegate", "--", unit]) == b"Delegate=yes\n"
    )


def enter_transient_scope() -> bool:
    """Move this process into a fresh delegated scope: the system's for root, else the user's own systemd's.

    True once the process is there. systemd removes the scope when its last process has ended.
    """
    if not is_init():
        return False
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
    if _run(request) is not None:  # where the process is afterwards is all that counts
        _run(wait)
    with open("/proc/self/cgroup", "rb") as file:
        return f"/{unit}\n".encode() in file.read()
