"""The system-call filter: the default deny list, and compiling it or a profile to BPF."""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from functools import lru_cache

from pytest_jail.errors import HostError, SettingError
from pytest_jail.native import libseccomp
from pytest_jail.native.libseccomp import ALLOW, EQ, ERRNO, GT, MASKED_EQ, NE, Comparison, Rule

#: The calls that fail with EPERM, under the capability that allows them again.
DENIED = {
    None: "add_key keyctl request_key io_uring_setup io_uring_enter io_uring_register userfaultfd "
    "kexec_load kexec_file_load swapon swapoff modify_ldt uselib",
    "SYS_ADMIN": "mount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree "
    "mount_setattr setns fanotify_init quotactl quotactl_fd",
    "SYS_MODULE": "init_module finit_module delete_module",
    "BPF": "bpf",
    "PERFMON": "perf_event_open",
    "DAC_READ_SEARCH": "open_by_handle_at",
    "SYSLOG": "syslog",
}
#: The last call of Linux 6.13. Nobody has judged later ones, so they look as if the kernel lacked them.
NEWEST_CALL = 466

# libseccomp 2.5.0 cannot name these. Calls this recent have one number on every architecture.
_RECENT = {"openat2": 437, "mount_setattr": 442, "quotactl_fd": 443, "fchmodat2": 452}
_RECENT |= {"setxattrat": 463, "removexattrat": 466}
#: The calls that set a file's mode, with the mode's position among their arguments.
_MODE_ARGUMENTS = {
    **dict.fromkeys(("chmod", "fchmod", "creat", "mknod"), 1),
    **dict.fromkeys(("fchmodat", "fchmodat2", "mknodat", "open"), 2),
    "openat": 3,
}
_OTHER_ABIS = {"x86_64": ("x86", "x32"), "aarch64": ("arm",)}
_CLONE_NEWUSER = 0x10000000
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK, _AF_PACKET = 1, 2, 10, 16, 17
_X32_BIT = 0x40000000
_INSTRUCTION = struct.Struct("HBBI")
_MOST_INSTRUCTIONS = 4096


def profile_text(setting: str | None) -> bytes | None:
    """The profile that the ``seccomp`` setting names now, if any: an absolute path, or the JSON itself."""
    if setting is None or setting in ("default", "none"):
        return None
    if not setting.startswith("/"):
        return setting.encode(errors="surrogatepass")
    from pytest_jail.sandbox.oci.seccomp_profile import LARGEST_PROFILE

    try:
        with open(setting, "rb") as file:
            return file.read(LARGEST_PROFILE + 1)
    except OSError as error:
        raise SettingError(f"seccomp profile {setting}: {error.strerror}") from None


def compile_filter(setting: str | None, capabilities: tuple[str, ...]) -> bytes:
    """BPF for the ``seccomp`` setting, or nothing for ``"none"``.

    Raises SettingError for a bad profile, and HostError when libseccomp is missing.
    """
    if setting == "none":
        return b""
    if (text := profile_text(setting)) is None:
        return compile_default(capabilities)
    return _compile_profile(text, str(setting), capabilities)


@lru_cache(maxsize=32)
def compile_default(capabilities: tuple[str, ...], more: tuple[Rule, ...] = ()) -> bytes:
    return _absent_above(NEWEST_CALL) + libseccomp.export(
        ALLOW, (*_default_rules(capabilities), *more), tree=bool(more)
    )


@lru_cache(maxsize=1)
def set_id_filter() -> bytes:
    """BPF that keeps a jail from making a file setuid or setgid. It is loaded beside any other filter."""
    rules = [
        _deny(name, errno.EPERM, Comparison(position, MASKED_EQ, bit, bit))
        for name, position in _MODE_ARGUMENTS.items()
        for bit in (stat.S_ISUID, stat.S_ISGID)
    ]
    # These take the mode from behind a pointer, which a filter cannot follow.
    rules += [_deny("openat2", errno.ENOSYS), _deny("io_uring_setup", errno.EPERM)]
    tokens = map(libseccomp.architecture, _OTHER_ABIS[os.uname().machine])
    # A library that cannot name a call cannot translate it either, so then the other ABIs are killed.
    translates = all(map(libseccomp.system_call, _MODE_ARGUMENTS))
    return libseccomp.export(ALLOW, rules, other_abis=filter(None, tokens) if translates else ())


def rule(name: str, action: int, *comparisons: Comparison) -> Rule:
    number = _RECENT.get(name) or libseccomp.system_call(name)
    if number is None:
        raise HostError(f"cannot filter {name}: libseccomp is too old. Fix: install version 2.5 or later")
    return Rule(number, action, comparisons)


def _deny(name: str, error: int, *comparisons: Comparison) -> Rule:
    return rule(name, ERRNO | error, *comparisons)


@lru_cache(maxsize=32)
def compile_rules(rules: tuple[Rule, ...]) -> bytes:
    return libseccomp.export(ALLOW, rules, tree=True) if rules else b""


def _default_rules(capabilities: tuple[str, ...]) -> Iterator[Rule]:
    for capability, names in DENIED.items():
        if capability not in capabilities:
            yield from (_deny(name, errno.EPERM) for name in names.split())
    if "SYS_ADMIN" not in capabilities:
        # Without that capability, a new user namespace is the only way to any other new namespace.
        new_user = Comparison(0, MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER)
        yield _deny("clone", errno.EPERM, new_user)
        yield _deny("unshare", errno.EPERM, new_user)
        # Its flags lie behind a pointer, which a filter cannot follow. On ENOSYS, libc calls clone.
        yield _deny("clone3", errno.ENOSYS)
    for request in (_TIOCSTI, _TIOCLINUX):
        # The kernel ignores the upper half of the request, so comparing all 64 bits would be a way round.
        yield _deny("ioctl", errno.EPERM, Comparison(1, MASKED_EQ, 0xFFFFFFFF, request))
    # The init has the jail's uid, which is all that the kernel asks of whoever lowers its limits.
    yield _deny("prlimit64", errno.EPERM, Comparison(0, MASKED_EQ, 0xFFFFFFFF, 1), Comparison(2, NE, 0))
    # The other families load modules on demand, and AF_VSOCK crosses network namespaces.
    for family in range(_AF_PACKET):
        if family not in (0, _AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK):
            yield _deny("socket", errno.EAFNOSUPPORT, Comparison(0, EQ, family))
    yield _deny("socket", errno.EAFNOSUPPORT, Comparison(0, GT, _AF_PACKET))
    yield _deny("socketpair", errno.EOPNOTSUPP, Comparison(0, NE, _AF_UNIX))


@lru_cache(maxsize=32)
def _compile_profile(text: bytes, setting: str, capabilities: tuple[str, ...]) -> bytes:
    from pytest_jail.sandbox.oci.seccomp_profile import read_profile

    try:
        default, rules, other_abis = read_profile(text, capabilities)
        # libseccomp refuses a rule that repeats the default.
        needed = [rule for rule in rules if rule.action != default]
        program = libseccomp.export(default, needed, other_abis=other_abis, tree=len(needed) > 64)
        if rules and default not in (ALLOW, libseccomp.LOG) and default & ~0xFFFF != libseccomp.TRACE:
            # As in runc: libc falls back from a call that is newer than the profile only on ENOSYS.
            program = _absent_above(max(0, *(rule.number for rule in rules))) + program
        if len(program) > _MOST_INSTRUCTIONS * _INSTRUCTION.size:
            raise ValueError(f"it needs more than the kernel's limit of {_MOST_INSTRUCTIONS} instructions")
    except ValueError as error:
        problem = str(error)
    except OSError as error:
        clash = error.errno == errno.EEXIST
        problem = "two rules give one call different actions" if clash else str(error.strerror)
    else:
        return program
    raise SettingError(f"seccomp profile{f' {setting}' if setting.startswith('/') else ''}: {problem}")


def _absent_above(number: int) -> bytes:
    """A preamble that fails later native calls with ENOSYS. libseccomp has no rule for a range of calls."""
    load, if_equal, if_above, if_at_least, finish = 0x20, 0x15, 0x25, 0x35, 0x06
    instructions = (
        (load, 0, 0, 4),  # the architecture
        (if_equal, 0, 4, libseccomp.native_architecture()),
        (load, 0, 0, 0),  # the call's number
        (if_at_least, 2, 0, _X32_BIT),
        (if_above, 0, 1, number),
        (finish, 0, 0, ERRNO | errno.ENOSYS),
    )
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in instructions)
