"""Run a command in a container with the rights that `docker run` gives by default. Needs root and runc.

The container sees the host's root under a layer that is thrown away. It has no network, no init and a
read-only cgroup file system. The command keeps the working directory and PATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

USER = 1000
_CAPABILITIES = """AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP
    SETGID SETPCAP SETUID SYS_CHROOT"""
_NEVER = """add_key bpf io_uring_setup kcmp keyctl perf_event_open pidfd_getfd pivot_root request_key
    userfaultfd"""
_WITH_SYS_ADMIN = """fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree setdomainname
    sethostname setns umount2 unshare"""
_LANDLOCK = "landlock_create_ruleset landlock_add_rule landlock_restrict_self"
_NEW_NAMESPACES = [1 << bit for bit in (17, *range(25, 31))]


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--user", action="store_true", help=f"as uid {USER}, with no capabilities")
    parser.add_argument("--no-landlock", action="store_true", help="as on Linux before 5.13")
    parser.add_argument("--sys-admin", action="store_true", help="as with --cap-add SYS_ADMIN")
    parser.add_argument("--pod", action="store_true", help="with no seccomp profile, as in Kubernetes")
    parser.add_argument("--whole-proc", action="store_true", help="mask nothing in /proc")
    parser.add_argument("--share", action="append", default=[], metavar="HOST[:INSIDE]", help="a real folder")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def _seccomp(options):
    def refuse(names, error, *conditions):
        return {"names": names.split(), "action": "SCMP_ACT_ERRNO", "errnoRet": error, "args": conditions}

    rules = [] if options.pod else [refuse(_NEVER, 1)]
    if not (options.pod or options.sys_admin):
        rules += [refuse(_WITH_SYS_ADMIN, 1), refuse("clone3", 38)]
        for flag in _NEW_NAMESPACES:
            rules.append(
                refuse("clone", 1, {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": flag, "valueTwo": flag})
            )
    rules += [refuse(_LANDLOCK, 38)] * options.no_landlock
    return {"seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}} if rules else {}


def _describe(bundle, options, name):
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    with open(f"{bundle}/config.json") as file:
        config = json.load(file)
    uid, home = (USER, "/home/user") if options.user else (0, "/root")
    allowed = [f"CAP_{it}" for it in [*_CAPABILITIES.split(), *["SYS_ADMIN"] * options.sys_admin]]
    held = [] if options.user else allowed
    config["root"] = {"path": "root"}
    config["process"] = {
        "args": options.command,
        "cwd": os.getcwd(),
        "env": [f"PATH={os.environ['PATH']}", f"HOME={home}", "container=docker", "PYTEST_JAIL_DISPOSABLE=1"],
        "user": {"uid": uid, "gid": uid},
        "capabilities": {"bounding": allowed, "permitted": held, "effective": held},
    }
    for source, _, target in (it.partition(":") for it in options.share):
        config["mounts"].append({"source": source, "destination": target or source, "options": ["rbind"]})
    # A relative path lies below the caller's own cgroup.
    config["linux"] |= {"cgroupsPath": name, **_seccomp(options)}
    for kind in ("maskedPaths", "readonlyPaths") if options.whole_proc else ():
        config["linux"][kind] = [it for it in config["linux"][kind] if not it.startswith("/proc")]
    with open(f"{bundle}/config.json", "w") as file:
        json.dump(config, file)


def command(*words):
    """The command line that runs this file."""
    return [sys.executable, __file__, *map(str, words)]


def main():
    options, name = _parser().parse_args(), f"container-{os.urandom(4).hex()}"
    with tempfile.TemporaryDirectory(prefix="container-") as bundle:
        _describe(bundle, options, name)
        script = f"""set -e; mkdir top root; mount -t tmpfs tmpfs top; mkdir top/upper top/work
            mount -t overlay overlay -o lowerdir=/,upperdir=top/upper,workdir=top/work root
            chmod o+x root/root; install -d -o {USER} -g {USER} root/home/user
            exec runc --root state run {name}"""
        return subprocess.run(["unshare", "--mount", "sh", "-c", script], cwd=bundle).returncode


if __name__ == "__main__":
    sys.exit(main())
