"""The steps that take a new process from its birth in a jail to the first instruction of its payload.

The order matters. It joins the cgroup while it has the descriptors for that, loses every descriptor that it
should not have before it loses the privileges that keep others from inspecting it, and only then follows
paths that the jail may have chosen.
"""

import errno
import os
import struct
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pytest_jail.native import linux, requests
from pytest_jail.native.libseccomp import Rule
from pytest_jail.native.steps import (
    ANYTHING,
    REPLY,
    Inline,
    Low,
    Program,
    Record,
    Register,
    Step,
    call,
    received,
)
from pytest_jail.sandbox import host
from pytest_jail.sandbox.cgroups.base import Cgroups
from pytest_jail.sandbox.host import Identity
from pytest_jail.sandbox.host.failures import failure, step_failure
from pytest_jail.sandbox.host.helper import write_steps
from pytest_jail.sandbox.mounts.installation import FOREIGN_PYTHON
from pytest_jail.sandbox.mounts.tree import Kind, Tree
from pytest_jail.sandbox.processes import privileges
from pytest_jail.sandbox.processes.descriptors import Kept, Reopened
from pytest_jail.sandbox.processes.seccomp import compile_rules
from pytest_jail.sandbox.spec import Spec
from pytest_jail.values import Rlimit

_FILE, _NULL, _ARGV, _ENV = map(Register, range(2, 6))
_OPEN_NULL = [
    call("openat", linux.AT_FDCWD, "/dev/null", os.O_RDWR | os.O_CLOEXEC, store=_NULL),
    call("fcntl", _NULL, linux.F_DUPFD_CLOEXEC, 3, store=_NULL),
]
#: The operations whose failure is the caller's to hear of, as from subprocess.
CHDIR, EXECUTE = "enter the working directory", "execute"
SEARCH_ERRORS = (errno.EACCES, errno.ENOENT, errno.ENOTDIR)


class Restraints(NamedTuple):
    """What stands in for the namespaces or the cgroup that a jail lacks."""

    #: The calls that the monitor decides, and those that are denied beside the default filter's.
    decided: tuple[Rule, ...] = ()
    denied: tuple[Rule, ...] = ()
    rulesets: int = 0


class Entry:
    """The steps expect these descriptors: one for the init's use, the cgroups', the monitor's socket
    and Landlock's rulesets if the restraints need them, and then those to be mapped. ``tree`` is None if
    there are no namespaces."""

    def __init__(
        self,
        spec: Spec,
        tree: Tree | None,
        identity: Identity,
        cgroups: Cgroups,
        cgroup_fds: list[int],
        name: str,
        rlimits: list[Rlimit],
        cgroup_mounts: list[Step],
        restraints: Restraints,
    ) -> None:
        self._spec, self._tree = spec, tree
        self.umask = identity.umask
        self.namespaces = linux.CLONE_NEWPID | linux.CLONE_NEWNS | linux.CLONE_NEWUTS | linux.CLONE_NEWIPC
        self.namespaces |= linux.CLONE_NEWUSER if identity.rootless else 0
        self.namespaces |= linux.CLONE_NEWNET if spec.settings.network != "host" else 0
        self.namespaces *= tree is not None
        self.cgroup_fds, self.asks_monitor = cgroup_fds, bool(restraints.decided)
        self._name, self._unified, self._cgroup_mounts = name, cgroups.version == "v2", cgroup_mounts
        self._cgroups = [received(1 + index) for index in range(len(cgroup_fds))]
        self._join = cgroups.join_steps(name, self._cgroups)
        first = 1 + len(cgroup_fds)
        self._lent = [received(first + it) for it in range(self.asks_monitor + restraints.rulesets)]
        if self._unified and not tree:  # what a keeper forks is born in the keeper's cgroup
            self._join = self._move_into_cgroup()
        self._join += privileges.score_steps(spec.settings)
        self._own_cgroups = [call("unshare", linux.CLONE_NEWCGROUP, to="create namespaces")] * bool(tree)
        self._surrender = [
            *privileges.resource_steps(spec.settings, rlimits),
            *self._restrain(restraints),
            *privileges.surrender_steps(spec.settings, identity, tree is not None),
        ]
        self._filter = privileges.filter_steps(spec.settings, identity, bool(restraints.denied))
        #: The init takes these ahead of time, and its commands inherit the result. A fork takes them itself.
        self.denying = privileges.denying_steps(restraints.denied)
        self.for_fork = lru_cache(32)(self._for_fork)
        self.for_command = lru_cache(32)(self._for_command)

    def _move_into_cgroup(self) -> list[Step]:
        path = f"{self._name}/cgroup.procs"
        return [step for fd in self._cgroups for step in write_steps(fd, path, "0", "join a cgroup")]

    def _restrain(self, restraints: Restraints) -> list[Step]:
        """The process hands its filter's listener to the monitor while no jailed code can inspect it."""
        steps = [call("prctl", linux.PR_SET_NO_NEW_PRIVS, 1)] if self._lent else []
        for ruleset in self._lent[self.asks_monitor :]:
            steps.append(call("landlock_restrict_self", ruleset, 0, to="restrict with Landlock"))
        if restraints.decided:
            from pytest_jail.sandbox.monitor.orders import encode

            flags = linux.SECCOMP_FILTER_FLAG_SPEC_ALLOW | linux.SECCOMP_FILTER_FLAG_NEW_LISTENER
            flags |= linux.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV * (host.kernel_version() >= (5, 19))
            program, order = (
                privileges.bpf_program(compile_rules(restraints.decided)),
                encode(self._name, "listener"),
            )
            rights = Record(
                (
                    20,
                    Inline(struct.pack("ii", linux.SOL_SOCKET, linux.SCM_RIGHTS)),
                    Low(_FILE),
                    Inline(bytes(4)),
                )
            )
            message = Record((0, 0, Record((order, len(order))), 1, rights, 24, 0))
            # A process can have only one listener. With namespaces, the monitor's looks are then enough.
            taken, to = [errno.EBUSY, errno.EBADF] * bool(self._tree), "hand system calls to the monitor"
            steps += [
                call(
                    "seccomp",
                    linux.SECCOMP_SET_MODE_FILTER,
                    flags,
                    program,
                    store=_FILE,
                    tolerate=taken,
                    to=to,
                ),
                call("sendmsg", self._lent[0], message, linux.MSG_NOSIGNAL, tolerate=taken, to=to),
                call("close", _FILE, tolerate=taken),
            ]
        return steps + [call("close", it) for it in self._lent]

    def _arrange(self, targets: Sequence[int], carried: Sequence[Register]) -> list[Step]:
        """Give the mapped descriptors their numbers, after moving all that still matter out of the way."""
        first, carried = 1 + len(self._cgroups) + len(self._lent), [*carried, *self._lent]
        sources = [received(first + index) for index in range(len(targets))]
        clear = max((2, *targets)) + 1
        steps = [call("fcntl", it, linux.F_DUPFD_CLOEXEC, clear, store=it) for it in (*carried, *sources)]
        for source, target in zip(sources, targets, strict=True):
            steps += [
                call("dup3", source, target, 0, to="pass a descriptor", on=str(target)),
                call("close", source),
            ]
        return steps

    def _for_fork(self, targets: tuple[int, ...], keep: Kept, cwd: str) -> tuple[Program, Program]:
        """What comes before and after the steps by which the fork sheds its parent's traces."""
        from pytest_jail.sandbox.processes.forking import EXECUTABLE

        python = FOREIGN_PYTHON if self._spec.settings.rootfs else os.path.realpath(sys.executable)
        numbers = (Inline(fd.to_bytes(4, "little")) for fd in (*targets, *keep.fds))
        spared = Record((*numbers, *map(Low, self._lent)))
        before = [
            *self._join,
            call(
                "openat", linux.AT_FDCWD, python, os.O_RDONLY, store=EXECUTABLE, to="find Python", on=python
            ),
        ]
        after = [
            call("close", EXECUTABLE),
            *self._own_cgroups,
            call("setsid"),
            *self._arrange(targets, [REPLY]),
            _OPEN_NULL[0],
            call("blank", _NULL, spared, len(spared), to="replace the inherited descriptors"),
            call("close", _NULL),
            *(step for file in keep.reopened for step in self._reopen(file)),
            *self._surrender,
            call("prctl", linux.PR_SET_DUMPABLE, 1),
            *self._make_way(cwd),
            call("chdir", cwd, to=CHDIR, on=cwd),
            *self.denying,
            *self._filter,
        ]
        return Program(before), Program(after)

    def _reopen(self, file: Reopened) -> list[Step]:
        path, to, tree = self._spec.reopened_at(file.path), "share an open file", self._tree
        if not tree or (
            (node := tree.showing(file.path)) and node.kind is Kind.LAYERED and tree.peek(file.path)
        ):
            path = file.path  # where it shows what the jail writes to it
        return [
            call("openat", linux.AT_FDCWD, path, file.access, store=_FILE, to=to, on=file.path),
            call("lseek", _FILE, file.offset, os.SEEK_SET, to=to, on=file.path),
            call("dup3", _FILE, file.fd, os.O_CLOEXEC),
            call("close", _FILE),
        ]

    def _make_way(self, cwd: str) -> list[Step]:
        """A working directory that the jail does not show is there, but empty."""
        missing = []
        while self._tree and not self._tree.peek(self._tree.resolve(cwd)) and cwd != "/":
            missing.append(call("mkdirat", linux.AT_FDCWD, cwd, 0o755, tolerate=ANYTHING))
            cwd = os.path.dirname(cwd)
        return missing[::-1]

    def _for_command(
        self,
        argv: tuple[str | bytes, ...],
        env: tuple[tuple[str, str], ...],
        cwd: str,
        targets: tuple[int, ...],
        umask: int,
        terminal: bool,
        as_init: bool,
        first: bool,
    ) -> Program:
        steps = list(self._join)
        if as_init and self._unified:  # everything else is born in the cgroup
            steps += self._move_into_cgroup()
        # No other directory is open. One would be a way out, as a working directory of /proc/self/fd/N.
        steps += [call("close", fd) for fd in self._cgroups]
        steps += self._own_cgroups
        if first:
            steps += self._cgroup_mounts
        steps += [call("setsid"), *self._arrange(targets, [REPLY, received(0)] if as_init else [])]
        for fd in sorted({0, 1, 2}.difference(targets)):
            steps += [*_OPEN_NULL, call("dup3", _NULL, fd, 0)]
        if terminal:
            steps.append(call("ioctl", 0, linux.TIOCSCTTY, 0, to="take the terminal"))
        steps += [call("umask", umask), *self._surrender]
        if as_init:  # a change of user has undone this
            steps.append(call("prctl", linux.PR_SET_PDEATHSIG, linux.SIGKILL))
        steps.append(call("chdir", cwd, to=CHDIR, on=cwd))
        steps.append(call("copy", Record((*argv, 0)), 0, 0, store=_ARGV))
        steps.append(call("copy", Record((*(f"{name}={value}" for name, value in env), 0)), 0, 0, store=_ENV))
        steps += [call("rt_sigprocmask", linux.SIG_SETMASK, bytes(8), 0, 8), *self._filter]
        program = os.fsdecode(argv[0])
        paths = (
            [program] if "/" in program else [os.path.join(it, program) for it in os.get_exec_path(dict(env))]
        )
        steps += [
            call("execve", it, _ARGV, _ENV, tolerate=SEARCH_ERRORS, to=EXECUTE, on=program) for it in paths
        ]
        return Program(steps)


def check_start(program: Program, reply: requests.Reply, *, started: bool) -> None:
    """Raise the error that the init's reply stands for, unless the command has started."""
    if started:
        return
    if reply.step < 0:
        if reply.errno in (errno.EAGAIN, errno.ENOMEM):
            raise OSError(reply.errno, os.strerror(reply.errno))
        raise failure("start a process in the cgroup", "", reply.errno)
    step = program.steps[min(reply.step, len(program.steps) - 1)]
    if step.operation not in (CHDIR, EXECUTE):
        raise step_failure(program.steps, reply, "")
    tolerated = (it for it in SEARCH_ERRORS if reply.tolerated >> it & 1)
    number = reply.errno or next(tolerated)
    raise OSError(number, os.strerror(number), step.subject)
