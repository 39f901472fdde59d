"""Docker and OCI profiles, judged by what the kernel does once their BPF is loaded."""

import errno
import json
import os
import signal

import pytest
from support.filters import call_under

from pytest_jail.errors import SettingError
from pytest_jail.sandbox.processes.seccomp import compile_filter

#: A call that changes nothing and that Python does not make by itself.
PROBE = "getpgid"


def denying(**fields):
    rule = {"names": [PROBE], "action": "SCMP_ACT_ERRNO", **fields}
    return {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}


def compiled(profile, capabilities=()):
    return compile_filter(json.dumps(profile), capabilities)


def argument(index, op, value, **more):
    return {"index": index, "op": f"SCMP_CMP_{op}", "value": value, **more}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, errno.EPERM),
        ({"errnoRet": 28}, errno.ENOSPC),
        ({"errno": "EROFS", "errnoRet": 1}, errno.EROFS),
        ({"names": None, "name": PROBE}, errno.EPERM),
        ({"args": None, "includes": {}, "excludes": {}, "comment": "why"}, errno.EPERM),
        ({"names": ["_llseek", PROBE]}, errno.EPERM),
        ({"action": "SCMP_ACT_ALLOW"}, 0),
        ({"action": "SCMP_ACT_TRACE"}, errno.ENOSYS),
        ({"action": "SCMP_ACT_KILL_PROCESS"}, -signal.SIGSYS),
        ({"action": "SCMP_ACT_KILL"}, -signal.SIGSYS),
        ({"action": "SCMP_ACT_TRAP"}, -signal.SIGSYS),
        ({"args": [argument(1, "EQ", 6)]}, errno.EPERM),
        ({"args": [argument(1, "NE", 6)]}, 0),
        ({"args": [argument(1, "LT", 6)]}, 0),
        ({"args": [argument(1, "LE", 6)]}, errno.EPERM),
        ({"args": [argument(1, "GT", 6)]}, 0),
        ({"args": [argument(1, "GE", 6)]}, errno.EPERM),
        ({"args": [argument(1, "MASKED_EQ", 3, valueTwo=2)]}, errno.EPERM),
        ({"args": [argument(1, "MASKED_EQ", 3)]}, 0),
        ({"args": [argument(1, "EQ", 6), argument(2, "EQ", 1)]}, 0),
        ({"args": [argument(1, "EQ", 5), argument(1, "EQ", 6)]}, errno.EPERM),
        ({"includes": {"arches": ["amd64", "arm64"]}}, errno.EPERM),
        ({"includes": {"arches": ["s390x"]}}, 0),
        ({"excludes": {"arches": ["amd64", "arm64"]}}, 0),
        ({"includes": {"minKernel": "4.8"}}, errno.EPERM),
        ({"includes": {"minKernel": "99.0"}}, 0),
        ({"includes": {"caps": ["CAP_KILL"]}}, errno.EPERM),
        ({"includes": {"caps": ["CAP_KILL", "CAP_CHOWN"]}}, 0),
        ({"excludes": {"caps": ["CAP_KILL", "CAP_CHOWN"]}}, 0),
    ],
    ids=str,
)
def test_rule(fields, expected):
    assert call_under(compiled(denying(**fields), ("KILL",)), PROBE, 0, 6, 0) == expected


def test_allow_list_denies_older_calls_and_hides_newer_ones():
    needed = "exit_group mmap munmap brk futex rt_sigaction rt_sigprocmask getrandom".split()  # noqa: SIM905
    program = compiled(
        {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": needed, "action": "SCMP_ACT_ALLOW"}]}
    )
    assert call_under(program, PROBE, 0) == errno.EPERM
    assert call_under(program, "clone3", 0, 0) == errno.ENOSYS
    assert call_under(b"", "clone3", 0, 0) == errno.EINVAL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(denying(), indent="\t") + "\n\n", encoding=encoding, newline="\r\n")
    assert compile_filter(str(path), ()) == compiled(denying())


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("", "not valid JSON"),
        ('{"defaultAction": "SCMP_ACT_ALLOW",}', "not valid JSON: .* line 1 column 3"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 2**21, "larger than 1 MiB"),
        ('{"syscalls": [], "syscalls": [1]}', "two values for 'syscalls'"),
        ([], "the top level: expected an object"),
        ({}, "defaultAction: is missing"),
        ({"ociVersion": "1.0.2"}, "linux.seccomp"),
        ({"defaultAction": "SCMP_ACT_ALOW"}, "did you mean 'SCMP_ACT_ALLOW'"),
        ({"defaultAction": "SCMP_ACT_ALLOW", "syscall": []}, "did you mean 'syscalls'"),
        ({**denying(), "listenerPath": "/run/agent"}, "'listenerPath' is not supported"),
        ({**denying(), "flags": ["SECCOMP_FILTER_FLAG_LOG"]}, "SECCOMP_FILTER_FLAG_LOG"),
        ({**denying(), "architectures": ["amd64"]}, "'amd64' is not an architecture"),
        (denying(action="SCMP_ACT_NOTIFY"), r"syscalls\[0\].action: 'SCMP_ACT_NOTIFY' is not supported"),
        (denying(names="mkdir"), r"syscalls\[0\].names: expected a list"),
        (denying(names=[]), r"syscalls\[0\].names is missing or empty"),
        (denying(names=["mkdri"]), "cannot deny 'mkdri'"),
        (denying(names=["mkdir\0at"]), "holds a NUL character"),
        (denying(names=["Read "], action="SCMP_ACT_ALLOW"), "'Read ' is not a system call's name"),
        (denying(names=[PROBE] * 5000), "more than 4096 rules"),
        (denying(action="SCMP_ACT_ALLOW", errnoRet=1), "returns no errno"),
        (denying(errnoRet=True), "errnoRet: expected a whole number"),
        (denying(errno="EPREM"), "did you mean 'EPERM'"),
        (denying(args=[argument(6, "EQ", 0)]), r"args\[0\].index: must be from 0 to 5"),
        (denying(args=[argument(0, "EQ", -1)]), r"args\[0\].value: must be from 0"),
        (denying(includes={"minKernel": "new"}), "minKernel must be a version"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_bad_profile_names_the_file_and_the_cause(tmp_path, profile, message):
    path = tmp_path / "profile.json"
    path.write_text(profile if isinstance(profile, str) else json.dumps(profile))
    with pytest.raises(SettingError, match=f"^seccomp profile {path}: .*{message}"):
        compile_filter(str(path), ())


def test_directory_is_no_profile(tmp_path):
    with pytest.raises(SettingError, match=os.strerror(errno.EISDIR)):
        compile_filter(str(tmp_path), ())
