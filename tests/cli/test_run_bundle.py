"""``pytest-jail run --bundle``, with bundles that runc and umoci wrote."""

import json
import os
import shutil
import subprocess

import pytest
from support.command import RUN, run
from support.host import program, require

from pytest_jail import SettingError
from pytest_jail.sandbox.oci.bundle import read_bundle

OBSERVE = """
    echo pid $$; id; hostname; pwd; umask; env | sort; ulimit -Sn; ulimit -Hn
    grep -E '^(Cap(Prm|Eff|Bnd)|NoNewPrivs|Seccomp):' /proc/self/status
    cat /proc/self/oom_score_adj /proc/sys/kernel/msgmax
    ls /; ls /dev | grep -v core; ls /sys/class/net; ls /sys/firmware; wc -c /proc/timer_list
    for path in /proc /dev /dev/pts /dev/shm /dev/mqueue /sys /scratch; do stat -f -c "%n %T" $path; done
    df -k /scratch /dev/shm | awk '{print $2}'
    for path in /new /scratch/new /dev/shm/new /in/new /out/new /proc/sys/kernel/msgmax /sys/new; do
        (echo 9000 >$path) 2>/dev/null && echo wrote $path || echo cannot write $path
    done
    cat /in/greeting /etc/greeting
    mkdir /scratch/folder
    exit 3
"""
LIMITS = """
    cd /sys/fs/cgroup
    cat memory/memory.limit_in_bytes pids/pids.max cpu/cpu.cfs_quota_us 2>/dev/null
    cat memory.max pids.max cpu.max 2>/dev/null
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    subprocess.run([program("runc"), "spec"], cwd=folder, check=True)
    return (folder / "config.json").read_text()


def make_bundle(caller, busybox_root, *flags):
    shutil.copytree(busybox_root, caller.home / "rootfs", symlinks=True)
    caller.own(caller.home)
    caller.run([program("runc"), "spec", *flags], check=True)
    return json.loads((caller.home / "config.json").read_text())


def save(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def test_one_bundle_gives_the_same_observations_under_runc(caller, busybox_root):
    rootless = caller.kind == "rootless"
    (caller.home / "data").mkdir()
    (caller.home / "data/greeting").write_text("hello\n")
    config = make_bundle(caller, busybox_root, *["--rootless"] * rootless)
    config["process"] |= {"terminal": False, "cwd": "/etc", "oomScoreAdj": 1000}
    config["process"]["args"] = ["sh", "-c", OBSERVE if rootless else LIMITS + "cd /etc" + OBSERVE]
    config["process"]["env"].append("GREETING=a = b")
    config["process"]["user"]["umask"] = 0o027
    config["mounts"] += [
        {"destination": "/scratch", "type": "tmpfs", "source": "tmpfs", "options": ["size=2m", "nosuid"]},
        {"destination": "/in", "source": "data", "options": ["rbind", "ro"]},
        {"destination": "/out", "type": "bind", "source": str(caller.home / "data"), "options": ["bind"]},
        {"destination": "/etc/greeting", "source": "data/greeting", "options": ["bind", "ro"]},
    ]
    deny_mkdir = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 31}
    config["linux"]["seccomp"] = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [deny_mkdir]}
    if not rootless:
        config["linux"]["sysctl"] = {"kernel.msgmax": "4321"}
        config["linux"]["resources"] |= {
            "memory": {"limit": 64 << 20, "swap": 64 << 20},
            "pids": {"limit": 20},
            "cpu": {"quota": 150_000, "period": 100_000},
        }
    save(caller.home, config)

    ours = run(caller, "--bundle", caller.home)
    (caller.home / "data/new").unlink()
    state, name = caller.home / "state", f"compared-{os.urandom(4).hex()}"
    theirs = caller.run([program("runc"), "--root", state, "run", name], stdin=subprocess.DEVNULL)
    require("runc run failed" not in theirs.stderr, f"runc cannot run a container here: {theirs.stderr}")
    assert ours.stdout.splitlines() == theirs.stdout.splitlines()
    assert (ours.stderr, ours.returncode) == (theirs.stderr, theirs.returncode)
    assert "pid 1\n" in ours.stdout and "Too many links" in ours.stderr and ours.returncode == 3


@pytest.mark.guest
def test_runcs_own_bundle_runs_unchanged_and_flags_add_to_it(caller, busybox_root):
    make_bundle(caller, busybox_root)
    script = "echo $$ $(hostname) $(id -u) $TERM $A; touch /new"
    done = caller.run([*RUN, "--bundle", ".", "--env", "A=1"], input=script)
    assert done.stdout == "1 runc 0 xterm 1\n" and "Read-only file system" in done.stderr


def test_umocis_bundle_runs_unchanged_and_keeps_what_is_written(caller, busybox_root):
    rootless = ["--rootless"] * (caller.kind == "rootless")
    make_bundle(caller, busybox_root)
    for words in (
        ["init", "--layout", "image"],
        ["new", "--image", "image:it"],
        ["insert", *rootless, "--image", "image:it", "rootfs", "/"],
        ["config", "--image", "image:it", "--config.workingdir=/etc", "--config.env=A=1", "--config.cmd=sh"],
        ["unpack", *rootless, "--image", "image:it", "bundle"],
    ):
        caller.run([program("umoci"), *words], check=True)
    done = caller.run([*RUN, "--bundle", "bundle"], input="echo $$ $(hostname) $PWD $A; echo kept >/new")
    assert (done.stdout, done.stderr) == ("1 umoci-default /etc 1\n", "")
    assert (caller.home / "bundle/rootfs/new").read_text() == "kept\n"


def changed(template, folder, path, value):
    """runc's bundle with one field replaced. A path that ends in ``+`` appends."""
    config = section = json.loads(template)
    *parents, last = path.split(".")
    for key in parents:
        section = section.setdefault(key, {})
    if last.endswith("+"):
        section[last[:-1]].append(value)
    else:
        section[last] = value
    (folder / "rootfs").mkdir()
    save(folder, config)
    return str(folder)


REFUSED = [
    ("hooks.prestart", [{"path": "/bin/true"}], "hooks.prestart cannot be honoured"),
    ("process.apparmorProfile", "strict", "process.apparmorProfile cannot be honoured"),
    ("process.noNewPrivileges", False, "process.noNewPrivileges cannot be honoured"),
    ("linux.cgroupsPath", "/mine", "linux.cgroupsPath cannot be honoured"),
    ("linux.devices", [{"path": "/dev/kvm"}], "linux.devices cannot be honoured"),
    ("linux.rootfsPropagation", "shared", "linux.rootfsPropagation cannot be honoured"),
    ("linux.namespaces", [{"type": "mount"}], "linux.namespaces cannot be honoured: a jail never shares"),
    ("linux.namespaces+", {"type": "time"}, "linux.namespaces[5].type cannot be honoured"),
    ("linux.namespaces+", {"type": "user", "path": "/x"}, "linux.namespaces[5].path cannot be honoured"),
    ("linux.uidMappings", [{"containerID": 0, "hostID": 9, "size": 9}], "linux.uidMappings cannot be"),
    ("linux.resources.cpu.cpus", "0", "linux.resources.cpu.cpus cannot be honoured"),
    ("linux.resources.memory", {"limit": 1 << 26, "swap": -1}, "linux.resources.memory.swap cannot be"),
    ("linux.resources.blockIO.weight", 10, "linux.resources.blockIO.weight cannot be honoured"),
    ("linux.resources.devices+", {"allow": True}, "linux.resources.devices[1] cannot be honoured"),
    ("mounts+", {"destination": "/x", "type": "nfs"}, "mounts[7].type cannot be honoured"),
    ("mounts+", {"destination": "/x", "source": ".", "options": ["bind", "shared"]}, "mounts[7].options"),
    ("ociVersion", "2.0.0", "ociVersion cannot be honoured"),
]
WRONG = [
    ("mounts+", {"destination": "/x", "source": "gone", "options": ["bind"]}, "gone does not exist"),
    ("mounts+", {"destination": "/x", "type": "tmpfs", "options": ["NOSUID "]}, "'NOSUID ' is not a mount"),
    ("process.args+", "\ud800", "process.args[1]: holds a NUL character or half a surrogate pair"),
    ("mounts+", None, "mounts[7]: is missing"),
    ("linux.namespaces+", {"type": "pid"}, "linux.namespaces[5].type: pid is listed twice"),
    ("linux.maskedPaths+", "proc", "linux.maskedPaths: 'proc' is not an absolute path"),
    ("linux.sysctl", {"vm.swappiness": "1"}, "linux.sysctl: vm.swappiness is not private to a jail"),
    ("linux.resources.memory.limit", "64m", 'memory.limit: expected a whole number, not "64m"'),
    ("process.rlimits+", {"type": "RLIMIT_NOFILE", "soft": 1, "hard": 1}, "rlimits: lists a type twice"),
    ("process.consoleSize", {"height": 1, "width": 1 << 16}, "consoleSize: expected a height and a width"),
    ("process.args", "sh", 'process.args: expected a list, not "sh"'),
    ("process.args", [], "process.args: needs at least the program"),
    ("process.args+", "a\0b", "process.args[1]: holds a NUL character"),
    ("process.cwd", None, "process.cwd: is missing"),
    ("root.path", "config.json", "is not a directory"),
]


@pytest.mark.parametrize(("path", "value", "said"), REFUSED + WRONG)
def test_a_field_is_refused_by_name(template, tmp_path, path, value, said):
    with pytest.raises(SettingError) as caught:
        read_bundle(changed(template, tmp_path, path, value))
    assert str(caught.value).startswith(f"{tmp_path}/config.json: ") and said in str(caught.value)


def test_fields_that_the_specification_lacks_are_listed_and_ignored(template, tmp_path):
    bundle = read_bundle(changed(template, tmp_path, "linux.resources.memroy", {"limit": 1}))
    assert bundle.ignored == ("linux.resources.memroy",)


def test_an_unknown_capability_is_listed_and_left_out(template, tmp_path):
    bundle = read_bundle(changed(template, tmp_path, "process.capabilities.bounding+", "CAP_FUTURE"))
    assert bundle.ignored == ("CAP_FUTURE in process.capabilities.bounding",)
    assert bundle.spec.settings.capabilities == ("AUDIT_WRITE", "KILL", "NET_BIND_SERVICE")


@pytest.mark.parametrize(("limit", "pids"), [(0, 1), (5, 5), (-1, 1 << 22), (None, None)])
def test_a_pids_limit_of_zero_is_a_limit(template, tmp_path, limit, pids):
    bundle = read_bundle(changed(template, tmp_path, "linux.resources.pids.limit", limit))
    assert bundle.spec.settings.pids == pids


def test_the_console_size_is_ignored_without_a_terminal(template, tmp_path):
    piped = template.replace('"terminal": true', '"terminal": false')
    bundle = read_bundle(changed(piped, tmp_path, "process.consoleSize", {"height": -1, "width": 80}))
    assert (bundle.console_size, bundle.ignored) == (None, ())


def test_a_field_with_two_values_is_refused(template, tmp_path):
    changed(template, tmp_path, "hostname", "runc")
    twice = template.replace('"readonly": true', '"readonly": true, "readonly": false')
    (tmp_path / "config.json").write_text(twice)
    with pytest.raises(SettingError, match="two values for 'readonly'"):
        read_bundle(str(tmp_path))


def test_another_user_keeps_only_ambient_capabilities_that_are_inheritable(template, tmp_path):
    assert read_bundle(changed(template, tmp_path, "process.user.uid", 7)).spec.settings.capabilities == ()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(template, tmp_path, encoding):
    clean = read_bundle(changed(template, tmp_path, "hostname", "runc"))
    (tmp_path / "config.json").write_text(template, encoding, newline="\r\n")
    assert read_bundle(str(tmp_path)) == clean


@pytest.mark.parametrize(
    "text", ["", '{"a": 1,}', "[" * 100_000, "[]"], ids=["empty", "comma", "deep", "list"]
)
def test_a_config_that_is_no_json_object(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SettingError, match=r"is not valid JSON|expected an object"):
        read_bundle(str(tmp_path))
