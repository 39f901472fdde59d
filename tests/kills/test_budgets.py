"""Peak memory, --jail-compare, strict, and the limits that a jail sees."""

import contextlib
import json
import os
import socket

import pytest
from support.suites import NO_CGROUP

from pytest_jail import Jail


def peaks(done):
    return [it["usage"]["peak_memory_bytes"] >> 20 for it in json.loads(done.files["report.json"])["tests"]]


def test_page_cache_is_left_out_of_the_peak(run_suite, caller):
    source = """
    import os, pytest

    @pytest.fixture(scope="module", params=["cold", "warm"])
    def data(request):
        for name in "abc":
            with open(name, "wb") as file:
                file.write(os.urandom(40 << 20)), file.flush(), os.fsync(file.fileno())
                if request.param == "cold": os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def stream(name):
        with open(name, "rb", 0) as file:
            while file.read(65536): pass

    def test_streams(data): stream("a")
    def test_then_allocates(data): stream("b"), len(b"x" * (30 << 20))
    def test_allocates_first(data): len(b"x" * (30 << 20)), stream("c")
    """
    found = peaks(run_suite(source, "--jail", "--jail-report=report.json"))
    assert found[0] < 10 and 30 <= found[1] < 40 and 30 <= found[2] < 40, found
    assert all(abs(cold - warm) <= 2 for cold, warm in zip(found[:3], found[3:], strict=True)), found


GROWING = """
import pytest
@pytest.mark.parametrize("size", {}, ids=["same", "a little", "within a quarter", "grown"])
def test_it(size): b"x" * (size << 20)
"""


@pytest.mark.parametrize("mode", ["--jail", "--jail -n2"])
def test_a_test_that_has_grown_fails(run_suite, mode):
    before = run_suite(GROWING.format([20, 2, 60, 20]), *mode.split(), "--jail-report=report.json")
    files = {"test_it.py": GROWING.format([20, 7, 71, 40]), "report.json": before.files["report.json"]}
    done = run_suite(files, *mode.split(), "--jail-compare=report.json", "--jail-report=report.json")
    assert [name for name, word in done.outcomes if word == "FAILED"] == ["test_it[grown]"], done.output
    assert done.status == 1 and "peak memory has grown from 2" in done.output
    assert run_suite(files, *mode.split(), "--jail-compare=report.json", "--jail-growth=150%").status == 0


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "cannot read"),
        ("[1", [], "is no report"),
        ('{"version": 1, "tests": [3]}', [], "is no report"),
        ('{"version": 2}', [], "a later release"),
        ('{"version": 1, "tests": []}', ["--jail-growth=lots"], "expected a percentage"),
    ],
)
def test_a_bad_report_is_a_usage_error(pytester, content, flags, cause):
    if content:
        (pytester.path / "old.json").write_text(content)
    done = pytester.runpytest_subprocess("--jail", "--jail-compare=old.json", *flags)
    assert done.ret == 4 and cause in done.stderr.str()


UNTIDY = """
import contextlib, pathlib, socket, subprocess, threading, time
def attempt(address):
    with contextlib.suppress(OSError): socket.create_connection(address, 1).close()
def test_fails_for_a_file():
    with contextlib.suppress(PermissionError): pathlib.Path("junk").touch()
def test_fails_for_the_hosts_service(): attempt(("127.0.0.1", {port}))
def test_fails_for_a_usual_port(): attempt(("127.0.0.1", {closed}))
def test_tidy(tmp_path):
    (tmp_path / "file").touch(), (pathlib.Path.home() / "file").touch(), subprocess.run(["true"])
def test_waits_for_its_own_server():
    attempt(address := ("127.0.0.1", {closed}))
    with socket.create_server(address) as server: attempt(address), server.accept()[0].close()
def test_fails_for_a_process(): subprocess.Popen(["sleep", "20"])
"""


@pytest.fixture
def closed_port():
    """One of our own that nothing listens on, below those that the kernel hands out."""
    with socket.socket() as held:
        for port in range(20_000, 21_000):
            with contextlib.suppress(OSError):
                held.bind(("127.0.0.1", port))
                break
        yield held.getsockname()[1]


@pytest.mark.parametrize("mode", ["--jail-scope=test", "--jail-scope=module", "--jail-scope=worker"])
def test_strict(run_suite, mode, closed_port):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = UNTIDY.format(port=server.getsockname()[1], closed=closed_port)
        assert run_suite(source, mode).status == 0
        done = run_suite(source, mode, "--jail-strict")
    wrong = [name for name, word in done.outcomes if (word == "FAILED") != name.startswith("test_fails")]
    # A worker's processes are found only as its jail ends.
    assert wrong == ["test_fails_for_a_process"] * ("worker" in mode), done.output
    assert "left processes running: sleep 20" in done.output and "changed project files: junk" in done.output


@pytest.mark.parametrize("way", [{"pytest.ini": "[pytest]\njail_strict = true"}, {}])
@pytest.mark.parametrize("scope", ["test", "worker"])
def test_strict_by_an_ini_key_or_a_marker(run_suite, way, scope):
    source = f"""
    import pytest
    @pytest.mark.jail({"" if way else "strict=True"})
    def test_it(): open("junk", "w").close()
    """
    assert run_suite({"test_it.py": source, **way}, f"--jail-scope={scope}").words() == ["FAILED"]


READ_LIMITS = """cd /sys/fs/cgroup; cat memory.max cpu.max pids.max 2>/dev/null ||
    cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us pids/pids.max"""
LIMITS = ["268435456", "50000", "100000", "77"]


@pytest.mark.guest
def test_a_jail_sees_its_own_limits(run_suite):
    source = f"""
    import subprocess, pytest
    @pytest.mark.jail(memory="256m", cpus=0.5, pids=77)
    def test_it():
        assert subprocess.check_output({READ_LIMITS!r}, shell=True, text=True).split() == {LIMITS}
        rows = [it.split() for it in open("/proc/self/mountinfo") if " - cgroup" in it]
        assert rows and all(it[5].startswith("ro,") for it in rows) and "/" in [it[3] for it in rows]
    """
    done = run_suite(source)
    assert done.words() in (["PASSED"], ["THROTTLED"]), done.output


def test_a_command_sees_a_limit_change():
    with Jail(memory="100m", cpus=0.5, pids=77) as jail:
        jail.update(memory="256m")
        assert jail.run(READ_LIMITS, shell=True, text=True).stdout.split() == LIMITS
        assert os.strerror(30) in jail.run("mkdir /sys/fs/cgroup/made", shell=True, text=True).stderr


BRIEF = """
import os, subprocess, pytest
def dd(size): subprocess.run(f"dd if=/dev/zero of=/dev/null bs={size}M count=1".split())
@pytest.mark.parametrize("turn", range(5))
def test_a_subprocess(turn): dd(110)
def test_itself(): b"x" * (104 << 20)
def test_passes_with_many_subprocesses():
    for _ in range(4): dd(70)
def test_passes_with_many_forks():
    for _ in range(10):
        if not (pid := os.fork()): b"x" * (60 << 20); os._exit(0)
        os.waitpid(pid, 0)
"""


def test_without_a_cgroup_a_brief_peak_is_a_kill_too(run_suite):
    files = {"test_it.py": BRIEF, "conftest.py": NO_CGROUP}
    done = run_suite(files, "--jail", "--jail-memory=100m")
    assert done.words() == ["PASSED" if "passes" in name else "FAILED" for name, _ in done.outcomes]
    assert "verdicts: 6 oom, 2 ok" in done.output
