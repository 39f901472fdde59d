"""Inner pytest runs for the security tests, and finding what a run left behind."""

import contextlib
import os
import signal
import sys
import time

import psutil

PYTEST = [sys.executable, "-m", "pytest", "-p", "jail", "-p", "xdist", "-p", "no:cacheprovider"]
#: By how much to stretch a time limit. An emulated machine takes many times as long.
SLOWNESS = int(os.environ.get("PYTEST_JAIL_SLOWNESS", "1"))


def quiet_environment(**more):
    """No other plugin loads, which saves most of a short run's time."""
    return {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **{k: str(v) for k, v in more.items()}}


def restore_signals():
    """A background job starts with these ignored, which the programs that tests signal would inherit."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def wait_until(condition, patience=60):
    """Return the condition's value as soon as it is true, or its last one."""
    deadline = time.monotonic() + patience * SLOWNESS
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02 * SLOWNESS)
    return value


def descendants_with(text):
    """This process's living descendants whose command line has that text."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # a zombie too
            found += [process] * (text in " ".join(process.cmdline()))
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
