"""Every timeout is measured with this clock."""

import time
from functools import partial

# Wrapped, because freezegun replaces each module attribute that is the clock itself.
monotonic = partial(time.monotonic)


class Deadline:
    """So many seconds from now, or never. While it is held, as by ``with``, its clock stands still."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = seconds
        self.is_held = 0
        self._started = self._held_since = monotonic()

    def hold(self) -> None:
        if not self.is_held:
            self._held_since = monotonic()
        self.is_held += 1

    def release(self, *_: object) -> None:
        self.is_held -= 1
        if not self.is_held:
            self._started += monotonic() - self._held_since

    __enter__, __exit__ = hold, release

    def spent(self) -> float:
        return (self._held_since if self.is_held else monotonic()) - self._started

    def excuse(self, seconds: float) -> None:
        """Do not count that much of the time so far."""
        self._started += min(max(seconds, 0.0), self.spent())

    def left(self) -> float | None:
        """How long to wait at most. None is for ever."""
        return None if self.seconds is None or self.is_held else max(self.seconds - self.spent(), 0.0)

    def has_passed(self) -> bool:
        return self.left() == 0
