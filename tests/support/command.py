"""The installed ``pytest-jail run``, as a user starts it."""

import os
import subprocess
import sys
import time
from pathlib import Path

from pytest_jail.sandbox.host import cleanup

RUN = [os.path.join(os.path.dirname(sys.executable), "pytest-jail"), "run"]
PATIENCE = 360


def run(caller, *words, **options):
    return caller.run([*RUN, *map(str, words)], **{"stdin": subprocess.DEVNULL} | options)


def start(caller, *words, **options):
    """Start a command that prints "ready", and wait for that."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = caller.popen([*RUN, *map(str, words)], text=True, **pipes | options)
    assert process.stdout.readline() == "ready\n", process.communicate()
    return process


def jail_cgroups(caller, hostname):
    """A jail's cgroup in each hierarchy. It is named as the jail's host is by default."""
    runs = [it for parent in caller.cgroups for it in parent.iterdir() if cleanup.is_run_name(it.name)]
    return [Path(it, hostname) for it in runs if Path(it, hostname).is_dir()]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
