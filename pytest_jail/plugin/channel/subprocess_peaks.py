"""In a jail without a cgroup: the peak of a subprocess that ends between two of the monitor's looks."""

import os
import resource

_ROUGHNESS = 1 << 20
_getrusage = resource.getrusage


class SubprocessPeaks:
    def __init__(self) -> None:
        self._told, self._has_forked = 0, False
        os.register_at_fork(before=self._note_fork)

    def _note_fork(self) -> None:
        self._has_forked = True

    def take(self) -> int:
        """The highest peak if it is new, or 0. A subprocess's figure starts from this process's own size."""
        own = _getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        told, self._told = self._told, _getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
        if self._told <= max(told, own + _ROUGHNESS):
            return 0
        return self._told - own if self._has_forked else self._told  # a fork shares those pages
