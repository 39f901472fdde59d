"""Commands in a jail, beside the tools that isolate as much or less."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
from harness import Race, command

from pytest_jail import Jail

TOOL = str(Path(sys.executable).with_name("pytest-jail"))


def _root(folder):
    subprocess.run([TOOL, "rootfs", "busybox", folder / "rootfs"], check=True, capture_output=True)
    return folder / "rootfs"


def _repeated(argv, count):
    argv = [shutil.which(argv[0], path=f"{os.environ['PATH']}:/usr/sbin"), *map(str, argv[1:])]

    def side():
        for _ in range(count):
            subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)

    return side


def _runc(folder):
    rootless = ["--rootless"] if os.geteuid() else []
    _repeated(["runc", "spec", "--bundle", folder, *rootless], 1)()
    config = json.loads((folder / "config.json").read_text())
    config["process"] |= {"args": ["/bin/true"], "terminal": False}
    (folder / "config.json").write_text(json.dumps(config))
    return ["runc", "--root", folder / "state", "run", "--bundle", folder, f"bench-{os.getpid()}"]


def library(folder):
    root, count = _root(folder), 500

    def ours():
        for _ in range(count):
            with Jail(rootfs=root) as jail:
                jail.run(["/bin/true"], check=True)

    bubblewrap = ["bwrap", "--unshare-all", "--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev"]
    unshare = ["unshare", *(["-r"] if os.geteuid() else [])]
    peers = {
        "bubblewrap": _repeated([*bubblewrap, "/bin/true"], count),
        "bare exec": _repeated([str(root / "bin/busybox"), "true"], count),
        "chroot": _repeated([*unshare, f"--root={root}", "/bin/true"], count),
        "namespaces": _repeated([*unshare, "-mpuinCf", f"--root={root}", "/bin/true"], count),
    }
    yield Race("a new Jail, /bin/true, closed", ours, peers, 2, count, 3)


def landlock(folder):
    import sandlock

    count, shown = 300, ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"]

    def ours():
        for _ in range(count):
            with Jail(isolation="landlock") as jail:
                jail.run(["/bin/true"], check=True)

    def peer(**limits):
        def side():
            for _ in range(count):
                with sandlock.Sandbox(fs_readable=shown, fs_writable=[str(folder)], **limits) as box:
                    assert box.run(["/bin/true"]).success

        return side

    peers = {"sandlock": peer(), "sandlock with limits": peer(max_memory="512M", max_processes=1024)}
    yield Race("a new Jail under Landlock, /bin/true, closed", ours, peers, 2, count)


def run(folder):
    ours = _repeated([TOOL, "run", _root(folder), "/bin/true"], 20)
    peers = {"runc": _repeated(_runc(folder), 20), "python": _repeated([sys.executable, "-c", "pass"], 20)}
    yield Race("pytest-jail run ROOTFS /bin/true", ours, peers, 1 / 1.5, 20)


def output(folder):
    argv = ["head", "-c", "50000000", "/dev/zero"]

    def ours():
        with Jail() as jail:
            assert len(jail.run(argv).stdout) == 50_000_000

    def plain():
        assert len(subprocess.run(argv, capture_output=True).stdout) == 50_000_000

    yield Race("50 MB of output from Jail.run", ours, {"subprocess": plain})
    (folder / "test_loud.py").write_text("def test_loud():\n    for _ in range(500_000): print('x' * 99)\n")
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    ours, plain = (command([*pytest, *it], "1 passed", cwd=folder) for it in (["--jail"], []))
    yield Race("50 MB of output from a test", ours, {"plain": plain}, rounds=3)


OVERSHOOT = """
import statistics, sys
from pytest_jail import Jail
from pytest_jail.sandbox.cgroups import discovery
discovery.locate = lambda *_, **__: discovery.Location(None, {})
growing = "import os\\nheld = []\\nfor _ in range(1000): held.append(b'x' * 2**20); os.write(1, b'.')"
spinning = "import os, time\\nwhile (t := time.process_time()) < 5: print(t, flush=True); sum(range(10**5))"

def worst(name, unit, measure):
    found = [measure() for _ in range(20)]
    print(f"{name}: median {statistics.median(found):.0f}, most {max(found):.0f} {unit} past the limit")

def memory(count):
    with Jail(memory="256m") as jail:
        script = f'for n in $(seq {count}); do "$0" -S -c "$1" & done; wait'
        done = jail.run(["sh", "-c", script, sys.executable, growing])
        assert done.verdict == "oom"
        return len(done.stdout) - 256

def cpu():
    with Jail(cpu_time=0.3) as jail:
        done = jail.run([sys.executable, "-S", "-c", spinning])
        assert done.verdict == "cpu-time"
        return (float(done.stdout.split()[-1]) - 0.3) * 1000

worst("memory, one process", "MiB", lambda: memory(1))
worst("memory, four processes", "MiB", lambda: memory(4))
worst("cpu_time", "ms", cpu)
"""


def overshoot(folder):
    """How far a jail gets past its limits without a cgroup, by its own count."""
    subprocess.run([sys.executable, "-c", OVERSHOOT], cwd=folder, check=True)
    yield from ()


def doctor(folder):
    yield Race("pytest-jail doctor", command([TOOL, "doctor"]), rounds=3)


HELPERS = """
import psutil

def pytest_runtest_logfinish(nodeid):
    if nodeid.endswith("[40]"):
        own = psutil.Process().memory_full_info()
        sizes = [own.pss - own.rss]
        for it in psutil.Process().children(recursive=True):
            try:
                sizes.append(it.memory_full_info().pss)
            except psutil.Error:
                pass
        print(f"\\nhelpers and waiting jails, beyond what they share: {sum(sizes) / 2**20:.1f} MiB")

pytest_jail_stateless = True
"""


def memory(folder):
    """Not a race: it prints sizes."""
    (folder / "conftest.py").write_text(HELPERS)
    (folder / "test_it.py").write_text(
        "import pytest\n@pytest.mark.parametrize('n', range(50))\ndef test(n): ..."
    )
    printed = subprocess.check_output([sys.executable, "-m", "pytest", "-q", "--jail"], cwd=folder, text=True)
    print(*(line for line in printed.splitlines() if line.startswith("helpers")))
    with ExitStack() as stack:
        before = psutil.virtual_memory().available
        for _ in range(200):
            stack.enter_context(Jail()).run(["true"], check=True)
        each = (before - psutil.virtual_memory().available) / 200
        print(f"an idle jail, kernel memory included: {each / 2**20:.2f} MiB")
    return ()


BENCHMARKS = [library, landlock, overshoot, run, output, doctor, memory]
