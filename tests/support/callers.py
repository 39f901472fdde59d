"""Starting programs as root or as an ordinary user, each in cgroups of its own where that is possible."""

import contextlib
import ctypes
import fcntl
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest_jail
from pytest_jail.native import linux
from pytest_jail.sandbox.cgroups import discovery
from pytest_jail.sandbox.host import cleanup
from support.runs import SLOWNESS

ORDINARY_UID = 54321
_libc = ctypes.CDLL(None, use_errno=True)


def kinds():
    """Root can stand in for a user on cgroup v1. On v2 the guest runs the tests once as each."""
    if os.geteuid() != 0:
        return ["rootless"]
    return ["root", "rootless"] if discovery.locate().version == "v1" else ["root"]


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, type=None, flags=0, options=None):
    source, target, type, options = (it and os.fsencode(it) for it in (source, target, type, options))
    _checked(_libc.mount(source, target, type, ctypes.c_ulong(flags), options))


def enter_private_mounts():
    _checked(_libc.unshare(linux.CLONE_NEWNS))
    mount(None, "/", flags=linux.MS_REC | linux.MS_PRIVATE)


def _open_the_way(paths):
    """In a private mount namespace, let an ordinary user reach paths below such directories as /root."""
    blocked = {}
    # A virtual environment leads to its Python by a path that may hold symlinks, as pyenv's do.
    for path in sorted({form for it in paths for form in (Path(it), Path(it).resolve())}):
        barrier = next((it for it in reversed(path.parents) if not it.stat().st_mode & stat.S_IXOTH), None)
        if barrier and not any(path.is_relative_to(other) for other in blocked):
            blocked[path] = barrier, os.open(path, os.O_PATH)
    for barrier in {barrier for barrier, _ in blocked.values()}:
        mount("tmpfs", barrier, "tmpfs", options="mode=755")
    for path, (_, fd) in blocked.items():
        path.mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{fd}", path, flags=linux.MS_BIND | linux.MS_REC)
        os.close(fd)


def open_the_way_to_python(*more):
    project, tests = Path(pytest_jail.__file__).parent.parent, Path(__file__).parent.parent
    _open_the_way([sys.prefix, sys.base_prefix, Path(sys._home or sys.prefix).parent, project, tests, *more])


class Caller:
    def __init__(self, kind, basetemp, home):
        self.kind = kind
        self.uid = ORDINARY_UID if kind == "rootless" and os.geteuid() == 0 else os.geteuid()
        self.home = home
        self.basetemp = basetemp
        location = discovery.locate()
        self.cgroups = [Path(it) for it in dict.fromkeys(location.directories.values())]
        self._has_own_cgroups = os.geteuid() == 0 and location.version == "v1"
        if self._has_own_cgroups:
            name = f"caller-{os.urandom(4).hex()}"
            self.cgroups = [it / name for it in self.cgroups]
            for cgroup in self.cgroups:
                cgroup.mkdir()
                for path in (cgroup, cgroup / "tasks", cgroup / "cgroup.procs"):
                    os.chown(path, self.uid, self.uid)
        self.own(home)

    def own(self, path):
        """Give a tree below pytest's temporary directory to this caller."""
        if self.uid != os.geteuid():
            subprocess.run(["chown", "-hR", f"{self.uid}:{self.uid}", path], check=True)
            for parent in Path(path).parents:
                if parent.is_relative_to(self.basetemp):
                    parent.chmod(parent.stat().st_mode | 0o011)
        return path

    def _become(self, prepare, cgroups):
        if self._has_own_cgroups and cgroups:
            for cgroup in self.cgroups:
                (cgroup / "tasks").write_text("0")
        if prepare or self.uid != os.geteuid():
            enter_private_mounts()
        if self.uid != os.geteuid():
            open_the_way_to_python(self.basetemp)
        if prepare:
            prepare()
        os.chdir(os.getcwd())
        if self.uid != os.geteuid():
            os.setgroups([])
            os.setresgid(self.uid, self.uid, self.uid)
            os.setresuid(self.uid, self.uid, self.uid)

    def options(self, env=None, prepare=None, cgroups=True, **options):
        """Keywords for subprocess.

        ``prepare`` runs as root in a mount namespace of the program's own. With ``cgroups`` false the program
        stays in this process's cgroups, which an ordinary user may not change.
        """
        env = dict(os.environ if env is None else env)
        env.pop("PYTEST_CURRENT_TEST", None)
        if self.uid != os.geteuid():
            if env.get("HOME") == os.environ.get("HOME"):
                env["HOME"] = str(self.home)
            env |= {"USER": "caller", "LOGNAME": "caller"}
            env.setdefault("PYTEST_DEBUG_TEMPROOT", str(self.home))
        return {"cwd": self.home, "env": env, "preexec_fn": lambda: self._become(prepare, cgroups), **options}

    def popen(self, argv, **options):
        return subprocess.Popen(argv, **self.options(**options))

    def run(self, argv, **options):
        """Output is captured as text unless the keywords say otherwise."""
        defaults = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "timeout": 600 * SLOWNESS,
        }
        if options.pop("capture_output", True) is False:
            del defaults["stdout"], defaults["stderr"]
        return subprocess.run(argv, check=options.pop("check", False), **self.options(**defaults | options))

    def leftovers(self):
        """The runs' cgroups that are still there. In a shared cgroup, only those that no live run holds."""
        runs = [it for cgroup in self.cgroups for it in cgroup.iterdir() if cleanup.is_run_name(it.name)]
        return runs if self._has_own_cgroups else list(filter(_is_unheld, runs))

    def close(self):
        deadline = time.monotonic() + 10
        while (left := self.leftovers()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._has_own_cgroups:
            for cgroup in self.cgroups:
                cleanup.remove_cgroup(str(cgroup))
        assert not left, f"cgroups were left behind: {left}"


def _is_unheld(path):
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        fd = os.open(path, os.O_RDONLY)
        stack.callback(os.close, fd)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
