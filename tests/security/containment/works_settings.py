"""Who a jailed test is, by default and under the settings of the OCI runtime specification."""

import errno
import json
import os
import resource
import socket
import subprocess
from pathlib import Path

import pytest

import pytest_jail

CALLER = os.getuid(), os.getgid()
PROFILE = Path(__file__).with_name("profile.json")
RULES = [
    {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EMLINK},
    {"names": ["getpgid"], "action": "SCMP_ACT_KILL_PROCESS"},
]
PROFILE.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": RULES}))
PORT_START = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")


def capabilities_after_exec():
    words = subprocess.check_output(["grep", "^Cap", "/proc/self/status"], text=True).split()
    return {name: int(value, 16) for name, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.jail
def test_the_caller_and_the_owner_of_the_project():
    assert (os.getuid(), os.getgid()) == CALLER
    assert os.stat(__file__)[4:6] == CALLER


@pytest.mark.jail(user="1234:5678")
def test_user(tmp_path):
    assert (os.getresuid(), os.getresgid()) == ((1234,) * 3, (5678,) * 3)
    assert not any(capabilities_after_exec().values())
    for folder in (tmp_path, Path.home(), Path("/tmp")):
        (folder / "mine").touch()
        assert (folder / "mine").stat()[4:6] == (1234, 5678)
    with pytest.raises(OSError, check=lambda error: error.errno in (errno.EPERM, errno.EINVAL)):
        os.setuid(0)


@pytest.mark.jail(capabilities=["CAP_NET_BIND_SERVICE"])
def test_capabilities_are_exactly_those_named():
    socket.create_server(("127.0.0.1", 80)).close()
    found = capabilities_after_exec()
    assert found["CapEff:"] == found["CapPrm:"] == found["CapBnd:"] == 1 << 10


@pytest.mark.jail(user=1234, capabilities=["CAP_NET_BIND_SERVICE"])
def test_another_user_keeps_capabilities_across_exec():
    assert capabilities_after_exec()["CapEff:"] == 1 << 10


@pytest.mark.jail(rlimits={"nofile": "100:200", "fsize": 4096})
def test_rlimits():
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (100, 200)
    with pytest.raises(ValueError, match="not allowed to raise"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 201))
    with pytest.raises(OSError, match="File too large"):
        Path("/tmp/big").write_bytes(bytes(5000))


@pytest.mark.jail
def test_no_core_dump_reaches_the_hosts_handler():
    assert resource.getrlimit(resource.RLIMIT_CORE)[0] <= 1


@pytest.mark.jail(sysctl={"net.ipv4.ip_unprivileged_port_start": 81, "kernel.domainname": "example"})
def test_sysctl():
    assert PORT_START.read_text() == "81\n"
    assert Path("/proc/sys/kernel/domainname").read_text() == "example\n"
    socket.create_server(("127.0.0.1", 81)).close()
    with pytest.raises(PermissionError):
        socket.create_server(("127.0.0.1", 80))


@pytest.mark.jail
def test_sysctl_is_gone_in_the_next_jail():
    assert PORT_START.read_text() != "81\n"


@pytest.mark.jail(oom_score_adj=987)
def test_oom_score_adj():
    assert subprocess.check_output(["cat", "/proc/self/oom_score_adj"]) == b"987\n"


@pytest.mark.jail(seccomp=PROFILE)
def test_seccomp_profile():
    with pytest.raises(OSError, match=os.strerror(errno.EMLINK)):
        os.mkdir("/tmp/new")


@pytest.mark.jail(seccomp=PROFILE)
@pytest.mark.xfail(raises=pytest_jail.Crashed, strict=True)
def test_seccomp_profile_that_kills():
    os.getpgid(0)
