"""The default filter alone, in a process that keeps its privileges. Every call has invalid arguments."""

import errno
import os
import signal
import socket
import subprocess
import sys

import pytest
from support.filters import call_under
from support.host import require

from pytest_jail.native import libseccomp
from pytest_jail.sandbox.processes.seccomp import DENIED, NEWEST_CALL, compile_filter

INVALID = (-1,) * 6
CLONE_NEWUSER, CLONE_FS = 0x10000000, 0x200
CALLS = [
    (name, capability)
    for capability, names in DENIED.items()
    for name in names.split()
    if libseccomp.system_call(name) >= 0
]


@pytest.fixture
def default():
    return compile_filter(None, ())


@pytest.mark.parametrize(("name", "capability"), CALLS)
def test_denied_unless_its_capability_is_granted(default, name, capability):
    require(os.geteuid() == 0, "the kernel itself gives other users EPERM")
    unfiltered = call_under(b"", name, *INVALID)
    assert unfiltered != errno.EPERM
    assert call_under(default, name, *INVALID) == errno.EPERM
    granted = compile_filter(None, (capability or "SYS_ADMIN",))
    assert call_under(granted, name, *INVALID) == (unfiltered if capability else errno.EPERM)


def test_clone_is_judged_by_its_flags(default):
    assert call_under(b"", "clone", CLONE_NEWUSER | CLONE_FS, 0) == errno.EINVAL
    assert call_under(default, "clone", CLONE_NEWUSER | CLONE_FS, 0) == errno.EPERM
    assert call_under(default, "unshare", CLONE_FS) == 0


@pytest.mark.parametrize("upper_half", [0, 1 << 32])
def test_only_five_socket_families_reach_the_kernel(default, upper_half):
    # The kernel rejects the type before it looks up the family, so no module is loaded.
    reached = {
        it for it in range(1, 48) if call_under(default, "socket", upper_half | it, -1) == errno.EINVAL
    }
    allowed = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, socket.AF_PACKET}
    assert reached == (set() if upper_half else allowed)


def test_calls_newer_than_the_list_look_absent(default):
    assert call_under(default, NEWEST_CALL + 1, *INVALID) == errno.ENOSYS
    assert call_under(default, "pidfd_open", *INVALID) == errno.EINVAL


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="x32 belongs to x86-64")
def test_x32_calls_kill(default):
    getpid = 0x40000000 | 39
    assert call_under(b"", getpid) in (0, errno.ENOSYS)
    assert call_under(default, getpid) == -signal.SIGSYS


def test_none_is_empty_and_default_has_two_spellings(default):
    assert compile_filter("none", ()) == b""
    assert compile_filter("default", ()) == default


def test_missing_library_names_the_package():
    script = (
        "from pytest_jail.native import libseccomp; libseccomp._SONAME = 'libabsent.so.2';"
        "from pytest_jail.sandbox.processes.seccomp import compile_filter; compile_filter(None, ())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "HostError: cannot filter system calls: libabsent.so.2 is not installed" in done.stderr
    assert "apt-get install libseccomp2" in done.stderr
