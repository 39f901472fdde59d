"""Interleaved timing. A benchmark is a generator function that takes a scratch folder and yields Races."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field

BUBBLEWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/dev/shm"]


@dataclass(frozen=True)
class Race:
    """Each side does the same work once and raises if its results are wrong.

    A side may return the seconds to count, where it has set-up that is not part of the work.
    """

    name: str
    ours: Callable[[], float | None]
    #: By name. The ratio is taken against the first; the others are shown for scale.
    peers: dict[str, Callable[[], float | None]] = field(default_factory=dict)
    #: The least ratio of the peer's time to ours that meets the goal.
    target: float | None = None
    #: How many tests, samples or calls one go does.
    count: int = 1
    rounds: int = 5
    #: For long races: what fills the caches, in place of a round that is not counted.
    warm_up: Callable[[], object] | None = None


def _timed(side):
    start = time.perf_counter()
    reported = side()
    return reported if isinstance(reported, float) else time.perf_counter() - start


def measure(race, rounds=None):
    """The seconds of each round, by side. Round 0 fills the caches and is not counted."""
    sides = [("ours", race.ours), *race.peers.items()]
    times = {name: [] for name, _ in sides}
    if race.warm_up:
        race.warm_up()
    for number in range(bool(race.warm_up), 1 + (rounds or race.rounds)):
        turn = number % len(sides)
        for name, side in sides[turn:] + sides[:turn]:
            seconds = _timed(side)
            if number:
                times[name].append(seconds)
    return times


def describe(race, times):
    each = ", ".join(f"{name} {statistics.median(it) / race.count * 1000:.3g}" for name, it in times.items())
    line = f"{race.name}: {each} ms"
    if race.peers:
        theirs = times[next(iter(race.peers))]
        ratios = [peer / ours for peer, ours in zip(theirs, times["ours"], strict=True)]
        ratio = statistics.median(ratios)
        line += f"; {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        if race.target:
            line += f"; target {race.target:.2f}x {'met' if ratio >= race.target else 'MISSED'}"
    return line


def command(argv, expect="", status=0, **options):
    """A side that runs a program, which must print ``expect`` and exit with ``status``."""

    def side():
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
        if done.returncode != status or expect not in done.stdout:
            raise AssertionError(
                f"{argv[:6]} gave {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
            )

    return side


def in_bubblewrap(argv, expect, cwd):
    """A side that runs a command with pytest in a bubblewrap of its own."""
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": "/dev/shm"}
    return command([*BUBBLEWRAP, *argv], expect, cwd=cwd, env=env)
