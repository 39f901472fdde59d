"""A Python that was built for an old C library, as conda's is."""

import os
import signal
import subprocess
import sys

import pytest

from pytest_jail.native import portable

SCRIPT = """
import _signal, fcntl, os, signal

del os.memfd_create, os.pidfd_open, signal.pidfd_send_signal, _signal.pidfd_send_signal, fcntl.F_ADD_SEALS

def posix_spawn(*arguments, real=os.posix_spawn, setsid=False, **keywords):
    if setsid:
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
    return real(*arguments, **keywords)

os.posix_spawn = posix_spawn

from pytest_jail import Jail

with Jail() as jail:
    print(jail.run(["echo", "hello"], text=True).stdout.strip(), jail.load("it", source="x = 1").x)
"""


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="every other test runs on such a Python here")
def test_commands_and_untrusted_modules_run(caller):
    done = caller.run([sys.executable, "-c", SCRIPT])
    assert (done.stdout, done.stderr) == ("hello 1\n", "")


def test_a_process_is_killed_through_its_descriptor(monkeypatch):
    monkeypatch.delattr("os.pidfd_open", raising=False)
    monkeypatch.delattr("_signal.pidfd_send_signal", raising=False)
    with subprocess.Popen(["sleep", "20"]) as process, open(portable.pidfd_open(process.pid)) as pidfd:
        portable.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            portable.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
