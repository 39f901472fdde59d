"""The soak, which takes too long for CI: python tests/soak/soak.py [--rootless] [long] [kills] [together]

Run it as root on cgroup v1, or as anyone with a delegated cgroup v2 that nothing else is using.
"""

import argparse
import collections
import contextlib
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import workload

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.callers import Caller
from support.filters import system_call
from support.runs import PYTEST, is_alive, quiet_environment, wait_until

PR_SET_CHILD_SUBREAPER = 36
TEARDOWN_SECONDS = 2
PATIENCE = 20
#: How many descriptors come and go with the jails that are being prepared or removed.
DESCRIPTOR_PLAY = 16
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)


class Soak:
    def __init__(self, caller, folder):
        self.caller, self.folder, self.failed = caller, folder, False
        (folder / "tmp").mkdir()
        for name in ("conftest.py", "test_soak.py"):
            shutil.copy(workload.__file__, folder / name)
        caller.own(folder)

    def check(self, holds, text):
        self.failed |= not holds
        print("ok    " if holds else "FAILED", text, flush=True)

    def start(self, *arguments, **variables):
        env = quiet_environment(TMPDIR=self.folder / "tmp", **variables)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return self.caller.popen(
            [*PYTEST, "-q", *arguments], cwd=self.folder, env=env, start_new_session=True, **streams
        )

    def start_counted(self, name, count, *arguments, **variables):
        test = "test_soak.py::test_one_in_ten_is_killed"
        return self.start(test, *arguments, SOAK_TESTS=count, SOAK_VERDICTS=f"{name}.verdicts", **variables)

    def left(self):
        """This process adopts every orphan, so all that a run left is among its descendants."""
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        processes = psutil.Process().children(recursive=True)
        return [
            *filter(is_alive, processes),
            *self.caller.leftovers(),
            *self.folder.glob("tmp/pytest_jail_*"),
        ]

    def check_nothing_is_left(self):
        wait_until(lambda: not self.left(), TEARDOWN_SECONDS)
        self.check(not self.left(), f"left behind: {self.left() or 'nothing'}")

    def check_verdicts(self, name, count):
        tests = [line.split() for line in (self.folder / f"{name}.verdicts").read_text().splitlines()]
        found = {int(number): (verdict, outcome == "passed") for number, verdict, outcome in tests}
        verdicts = (workload.kill_for(it)[0] for it in range(count))
        expected = [(it, it == "ok") for it in verdicts]
        wrong = {number: found.get(number) for number, it in enumerate(expected) if found.get(number) != it}
        counts = dict(collections.Counter(verdict for _, verdict, _ in tests))
        self.check(
            not wrong and len(tests) == count, f"{counts}; {len(wrong)} wrong {list(wrong.items())[:5]}"
        )

    def samples(self, log):
        rows = collections.defaultdict(list)
        for name, *numbers in map(str.split, (self.folder / log).read_text().splitlines()):
            rows[name].append([int(it) for it in numbers])
        return {name: found[2:] for name, found in sorted(rows.items())}  # the first ones fill caches

    def long(self, arguments):
        """Many tests with -n 2, one in ten killed, beside plain pytest with one in ten failing."""
        count = arguments.tests
        self.start_counted("plain", count, "-n2", "-omarkers=free", SOAK_LOG="plain.log", SOAK_PLAIN=1).wait()
        self.start_counted("long", count, "-n2", SOAK_LOG="jailed.log").wait()
        self.check_verdicts("long", count)
        self.check_nothing_is_left()
        jailed, plain = self.samples("jailed.log"), self.samples("plain.log")
        for name, rows in jailed.items():
            counts = [own + helpers for _, own, helpers, _ in rows]
            self.check(
                max(counts) - min(counts) <= DESCRIPTOR_PLAY,
                f"{name}: {min(counts)} to {max(counts)} descriptors",
            )
        ours, theirs = (growth(it) for it in (jailed, plain))
        self.check(
            sum(ours) <= sum(theirs), f"bytes a test (controller, workers): jailed {ours}, plain {theirs}"
        )

    def kills(self, arguments):
        """Runs that get a signal at a random moment: pytest alone, its process group, or one worker."""
        chance, delays = random.Random(arguments.seed), collections.defaultdict(list)
        for number in range(arguments.runs):
            target = chance.choice(["pytest", "pytest", "group", "controller", "worker"])
            with_workers = target in ("controller", "worker")
            process = self.start(
                "test_soak.py::test_busy", *(["-n2", "--max-worker-restart=0"] * with_workers)
            )
            # Most of a start is imports, so most moments are counted from the first cgroup.
            if chance.random() < 0.8 or target == "worker":
                wait_until(self.caller.leftovers)
            time.sleep(chance.choice([0.01, 0.1, 0.6]) * chance.random())
            delays[target].append(self.interrupt(process, target, chance.choice(SIGNALS)))
            if not wait_until(lambda: not self.left()):
                self.check(False, f"run {number} ({target}) left {self.left()}")
                return
        for target, found in sorted(delays.items()):
            summary = f"median {statistics.median(found):.2f} s, at most {max(found):.2f} s"
            self.check(max(found) <= TEARDOWN_SECONDS, f"{len(found)} signals to {target}: gone in {summary}")
        self.check_nothing_is_left()

    def interrupt(self, process, target, number):
        """How long the signal's target takes to have no jail and no cgroup."""
        if target == "worker":
            worker = next(filter(None, map(self.with_cgroups, psutil.Process(process.pid).children())), None)
            victim, cgroups = worker or (process, None)
        else:
            victim, cgroups = process, None
        sent = time.monotonic()
        (os.killpg if target == "group" else os.kill)(victim.pid, number)
        # A cgroup can be removed only when its processes are gone.
        wait_until(lambda: not any(map(os.path.exists, cgroups or self.caller.leftovers())), PATIENCE)
        delay = time.monotonic() - sent
        if target != "worker" and not wait_until(lambda: process.poll() is not None, PATIENCE):
            delay = PATIENCE  # the signal was lost
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if delay > TEARDOWN_SECONDS:
            print(f"       {number.name} to {target}: {delay:.1f} s", flush=True)
        return delay

    def with_cgroups(self, process):
        runs = set(self.caller.leftovers())
        held = {it.resolve() for it in Path(f"/proc/{process.pid}/fd").iterdir()} & runs
        return (process, held) if held else None

    def together(self, arguments):
        """Four runs in one cgroup and one project, while `pytest-jail clean` runs again and again."""
        count = arguments.tests // 40
        runs = [self.start_counted(f"together-{it}", count) for it in range(4)]
        while any(it.poll() is None for it in runs):
            env = quiet_environment(TMPDIR=self.folder / "tmp")
            self.caller.run([sys.executable, "-m", "pytest_jail", "clean"], env=env, check=True)
        for number in range(4):
            self.check_verdicts(f"together-{number}", count)
        self.check_nothing_is_left()


def growth(samples):
    """Bytes a test, in the controller and in a worker."""
    slopes = {
        name: statistics.linear_regression([it[0] for it in rows], [it[-1] for it in rows]).slope
        for name, rows in samples.items()
    }
    return round(slopes.pop("controller")), round(statistics.mean(slopes.values()))


def main():
    parts = ("long", "kills", "together")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rootless", action="store_true", help="as root on v1, stand in for a user")
    parser.add_argument("--tests", type=int, default=20_000)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(parts):
        parser.error(f"unknown part {unknown.pop()}")
    system_call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A shell starts a background job with these ignored, and the runs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        home, folder = Path(name, "home"), Path(name, "project")
        home.mkdir()
        folder.mkdir()
        kind = "rootless" if arguments.rootless or os.geteuid() else "root"
        with contextlib.closing(Caller(kind, Path(name), home)) as caller:
            soak = Soak(caller, folder)
            for part in arguments.parts or parts:
                print(f"{part}, {kind}: {getattr(soak, part).__doc__}", flush=True)
                getattr(soak, part)(arguments)
    return int(soak.failed)


if __name__ == "__main__":
    sys.exit(main())
