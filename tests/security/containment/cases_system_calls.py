"""The default filter, in a real jail. An invalid argument shows whether a call reached the kernel."""

import errno
import os
import signal
import socket
import subprocess
import sys
import termios

from case import case, jail
from filters import system_call

UNFILTERED = jail(seccomp="none")
CLONE_NEWUSER, CLONE_FS = 0x10000000, 0x200
INVALID = (-1,) * 6


def filtered(call, *arguments, error=errno.EPERM):
    @case(UNFILTERED)
    def test(host):
        try:
            system_call(call, *arguments)
        except OSError as caught:
            return caught.errno != error

    return test


test_mount = filtered("mount", *INVALID)
test_unmount = filtered("umount2", *INVALID)
test_open_a_mount_tree = filtered("open_tree", *INVALID)
test_join_a_namespace = filtered("setns", *INVALID)
test_clone_a_user_namespace = filtered("clone", CLONE_NEWUSER | CLONE_FS, 0)
test_clone3 = filtered("clone3", 0, 0, error=errno.ENOSYS)
test_add_a_key = filtered("add_key", *INVALID)
test_control_keyrings = filtered("keyctl", *INVALID)
test_set_up_io_uring = filtered("io_uring_setup", *INVALID)
test_open_a_perf_event = filtered("perf_event_open", *INVALID)
test_type_into_a_terminal = filtered("ioctl", -1, termios.TIOCSTI, 0)
test_type_into_a_terminal_with_high_bits = filtered("ioctl", -1, 1 << 32 | termios.TIOCSTI, 0)
test_paste_into_a_console = filtered("ioctl", -1, termios.TIOCLINUX, 0)
test_open_a_vsock = filtered("socket", socket.AF_VSOCK, -1, 0, error=errno.EAFNOSUPPORT)
test_open_a_crypto_socket = filtered("socket", socket.AF_ALG, -1, 0, error=errno.EAFNOSUPPORT)


@case(UNFILTERED, error="EPERM")
def test_create_a_user_namespace(host):
    system_call("unshare", CLONE_NEWUSER)


if os.uname().machine == "x86_64":

    @case(UNFILTERED)
    def test_use_the_i386_abi(host):
        getpid = "b814000000 cd80 c3"  # mov eax, 20; int 0x80; ret
        script = (
            f"import ctypes, mmap; page = mmap.mmap(-1, 4096, prot=7); page.write(bytes.fromhex({getpid!r}));"
            "ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()"
        )
        return subprocess.run([sys.executable, "-IS", "-c", script]).returncode != -signal.SIGSYS
