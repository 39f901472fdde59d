"""The calls that act on a process by its pid. As in a PID namespace, only the jail's own exist."""

import errno

from pytest_jail.sandbox.monitor.family import Family
from pytest_jail.sandbox.monitor.meter import Meter
from pytest_jail.sandbox.monitor.notices import CONTINUE, Handler, Notice, refusal, signed

#: The first argument of each is a pid.
SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
ADJUSTING = ("prlimit64", "sched_setaffinity", "sched_setparam", "sched_setscheduler", "sched_setattr")
#: The first argument of each says what the second is, and this value says that it is a pid.
PRIORITIES = {"setpriority": 0, "ioprio_set": 1}


class ProcessCalls:
    def __init__(self, family: Family, meter: Meter) -> None:
        self._family, self._meter = family, meter
        self.handlers: dict[str, Handler] = {
            **dict.fromkeys((*SIGNALLING, *ADJUSTING), lambda _, pid, *__: self._check(pid)),
            **dict.fromkeys(PRIORITIES, lambda _, __, pid, *___: self._check(pid)),
            "fcntl": lambda _, __, ___, owner, *____: self._check(owner),
            **dict.fromkeys(("clone", "vfork"), self._start_task),
        }

    def _check(self, register: int) -> None:
        """A group lies within one session, and no session holds both the jail's processes and others."""
        pid = signed(register)
        is_a_group = pid < -1 and any(it.group == -pid for it in self._family.members())
        if pid and not is_a_group and not (pid > 0 and self._family.root_of(pid)):
            raise refusal(errno.ESRCH)
        return CONTINUE

    def _start_task(self, notice: Notice, *_: int) -> int | None:
        return CONTINUE if self._meter.admits_a_task() else -errno.EAGAIN
