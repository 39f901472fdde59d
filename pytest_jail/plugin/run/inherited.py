"""Process state that ``fork`` resets or a jail invalidates, carried across so that a test sees no change."""

import os
import random
import sys
import tempfile
from typing import Any

from pytest_jail.plugin.compat.timers import SpareWatchdog, Timers

#: A jailed test has up to this many more frames below it than a plain one, and in a shared jail a few more.
_EXTRA_FRAMES, _MORE_IF_SHARED = 30, 8


class Inherited:
    """Make it just before the fork, and call ``restore_inside`` in the child."""

    def __init__(self, timers: Timers) -> None:
        self._has_lost_watchdog = timers.may_leave_a_watchdog()
        self._random = random.getstate()
        # A fork forgets the current event loop, which a wide fixture may have set.
        self._policy: Any = getattr(sys.modules.get("asyncio.events"), "_event_loop_policy", None)
        self._loops = getattr(self._policy, "_local", None)

    def undo_fork_hooks(self) -> None:
        random.setstate(self._random)
        if self._loops is not None:
            self._policy._local = self._loops

    def restore_inside(self, *, is_shared: bool = False) -> None:
        self.undo_fork_hooks()
        if tempfile.tempdir not in (None, "/tmp") and not os.access(tempfile.gettempdir(), os.W_OK):
            tempfile.tempdir = None
        if self._has_lost_watchdog:
            SpareWatchdog().install()
        _keep_room_to_recurse(_EXTRA_FRAMES + _MORE_IF_SHARED * is_shared)


def _keep_room_to_recurse(extra_frames: int) -> None:
    """Leave the extra frames out of the recursion limit, until the test sets one of its own."""
    real_limit = sys.getrecursionlimit
    usual = real_limit()
    raised = min(usual + extra_frames, 2**31 - 1)
    sys.setrecursionlimit(raised)

    def getrecursionlimit() -> int:
        return usual if (limit := real_limit()) == raised else limit

    sys.getrecursionlimit = getrecursionlimit
