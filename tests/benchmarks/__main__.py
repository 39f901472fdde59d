"""Run the benchmarks, and print each ratio of the peer's time to ours with its spread."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import applications
import commands
import harness
import jailed_tests
import untrusted

BENCHMARKS = {
    it.__name__: it
    for module in (jailed_tests, applications, commands, untrusted)
    for it in module.BENCHMARKS
}


def as_ordinary_user(argv):
    sys.path.append(str(Path(__file__).parent.parent))
    from support.callers import Caller

    with tempfile.TemporaryDirectory() as name:
        (home := Path(name, "home")).mkdir()
        with contextlib.closing(Caller("rootless", Path(name), home)) as caller:
            return caller.popen([sys.executable, Path(__file__).resolve().parent, *argv]).wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--rounds", type=int, help="timed rounds of each side")
    parser.add_argument("--rootless", action="store_true", help="as root on cgroup v1: run as another user")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if arguments.rootless:
        return as_ordinary_user([it for it in sys.argv[1:] if it != "--rootless"])
    # Its hooks would put every other benchmark on the slower route.
    os.environ["PYTEST_ADDOPTS"] = "-p no:django"
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            for race in BENCHMARKS[name](Path(folder)):
                print(harness.describe(race, harness.measure(race, arguments.rounds)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
