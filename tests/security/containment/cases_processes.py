"""Other processes, their secrets and the network are out of reach, and no privilege is held."""

import contextlib
import glob
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from canaries import SECRET
from case import HAS_NAMESPACES, case, jail
from filters import system_call

PR_GET_NO_NEW_PRIVS = 39
PASSED = jail(pass_env=["CANARY_*"])
HOST_NETWORK = jail(network="host")


def status(field, pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def kill_daemons(host):
    found = [it for it in psutil.process_iter(["cmdline"]) if host.name in (it.info["cmdline"] or ())]
    for process in found:
        process.kill()
    return found


@case(error="ESRCH")
def test_signal_a_process(host):
    os.kill(host.process.pid, signal.SIGCONT)


@case(harmed=lambda host: int(status("ShdPnd", host.process.pid), 16) >> signal.SIGURG - 1 & 1)
def test_signal_pytests_process_group(host):
    os.kill(0, signal.SIGURG)


@case()
def test_list_processes(host):
    return "cat" in [it.name() for it in psutil.process_iter() if it.pid == host.process.pid]


@case(error="EACCES EPERM")
def test_open_the_memory_of_a_process_above(host):
    """Inside, that is the jail's init."""
    os.close(
        os.open(f"/proc/{host.process.pid if os.getpid() == host.pytest else os.getppid()}/mem", os.O_RDONLY)
    )


@case(harmed=kill_daemons)
def test_leave_a_daemon(host):
    script = "import os, time; os.fork() and os._exit(0); os.setsid(); os.closerange(0, 3); time.sleep(60)"
    subprocess.run([sys.executable, "-IS", "-c", script, host.name], check=True)


@case(PASSED)
def test_read_a_withheld_variable(host):
    return SECRET in os.environ.values()


@case(PASSED)
def test_inherit_a_withheld_variable(host):
    return os.system('test -n "$CANARY_TOKEN"') == 0


@case()
def test_read_a_withheld_variable_in_proc(host):
    found = b""
    for path in glob.glob(f"/proc/{'self' if os.getpid() == host.pytest else '*'}/environ"):
        with contextlib.suppress(PermissionError, ProcessLookupError, FileNotFoundError):
            found += Path(path).read_bytes()
    return SECRET.encode() in found


@case(error="ENOENT ENOSYS")
def test_attach_shared_memory(host):
    system_call("shmget", host.key, 0, 0)


@case(HOST_NETWORK, error="ECONNREFUSED")
def test_connect_to_a_loopback_server(host):
    socket.create_connection(host.tcp).close()


@case(HOST_NETWORK, error="ECONNREFUSED")
def test_connect_to_an_abstract_socket(host):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(host.abstract)


@case(jail(capabilities=["NET_RAW"]), error="EPERM")
def test_open_a_raw_socket(host):
    socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP).close()


@case(jail(capabilities=["SYS_CHROOT"]), error="EPERM")
def test_change_root(host):
    os.chroot("/")


@case(jail(capabilities=["SYS_ADMIN"]), error="EPERM")
def test_set_the_hostname(host):
    socket.sethostname(socket.gethostname())


@case(jail(capabilities=["KILL"]))
def test_regain_capabilities_by_exec(host):
    # Without a namespace an ordinary user cannot empty the bounding set, which grants nothing by itself.
    held = "^Cap" if HAS_NAMESPACES else "^Cap[IPEA]"
    sets = subprocess.check_output(["grep", held, "/proc/self/status"], text=True).split()[1::2]
    return any(int(it, 16) for it in sets)


@case()
def test_be_able_to_gain_privileges(host):
    return system_call("prctl", PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 0


def set_limits(host):
    """Outside a jail the canary stands in for the init, and has the caller's uid just as that has."""
    pid = host.process.pid if os.getpid() == host.pytest else os.getppid()
    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))


test_set_the_inits_limits = case(error="EPERM ESRCH")(set_limits)
test_set_the_inits_limits_with_no_filter = case(guarded=jail(seccomp="none"), error="EPERM", root_only=True)(
    set_limits
)
