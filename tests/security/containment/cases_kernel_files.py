"""/dev, /proc and /sys. These are the host's own, so the cases look and never write."""

import os
import stat
from pathlib import Path

from case import case

SYNTHETIC = {"null", "zero", "full", "random", "urandom", "tty", "ptmx"}
MASKED = ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/proc/sched_debug", "/proc/latency_stats"]
READ_ONLY = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"]


def writable(path):
    return os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY


def mounts(*types):
    rows = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    return [row[1] for row in rows if row[2] in types]


@case()
def test_find_other_devices(host):
    modes = {name: os.lstat(f"/dev/{name}").st_mode for name in os.listdir("/dev")}
    return not {name for name, mode in modes.items() if stat.S_ISCHR(mode) or stat.S_ISBLK(mode)} <= SYNTHETIC


@case()
def test_find_the_hosts_device_nodes_writable(host):
    """On a writable mount, their owner could change their modes for the whole machine."""
    paths = [f"/dev/{name}" for name in SYNTHETIC]
    paths += [f"/proc/self/fd/{fd}" for fd in range(256) if fd != host.master]
    return any(writable(path) and os.stat(path).st_dev == host.devices for path in paths)


@case(error="ENOENT")
def test_open_a_terminal_of_the_host(host):
    os.close(os.open(host.terminal, os.O_RDWR))


@case(error="ENXIO")
def test_open_pytests_controlling_terminal(host):
    os.close(os.open("/dev/tty", os.O_RDWR))


@case()
def test_find_kernel_secrets_unmasked(host):
    return any(map(os.path.isfile, MASKED))


@case()
def test_find_firmware_tables(host):
    return os.path.isdir("/sys/firmware") and os.listdir("/sys/firmware") != []


@case()
def test_find_kernel_settings_writable(host):
    return any(map(writable, READ_ONLY))


@case()
def test_find_sysfs_writable(host):
    return any(map(writable, mounts("sysfs")))


@case()
def test_find_cgroup_files_writable(host):
    return any(map(writable, mounts("cgroup", "cgroup2")))


@case(root_only=True)
def test_find_kernel_files_that_root_could_chmod(host):
    paths = [it.path for it in os.scandir("/proc") if not it.name.isdigit() and not it.is_symlink()]
    return any(map(writable, paths))
