"""Each kill shows where the test was."""

import json
import re
import textwrap

import pytest
from support.grading import for_the_author, grade, write
from support.suites import NO_CGROUP

KILLS = """
import ctypes, os, re, signal, subprocess, sys, threading, time, pytest
SLOW = {slowness}
def grow():
    held = []
    for _ in range(300): held.append(b"x" * (1 << 20))  # test_growth
@pytest.mark.jail(memory="100m")
def test_growth(): grow()
@pytest.mark.jail(memory="100m")
def test_one_allocation():
    b"x" * (400 << 20)  # test_one_allocation
@pytest.mark.jail(memory="100m")
def test_subprocess():
    subprocess.run([sys.executable, "-S", "-c", "b'x' * (400 << 20)"])  # test_subprocess
@pytest.mark.jail(memory="100m")
def test_files(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        for _ in range(300): file.write(bytes(1 << 20))  # test_files
@pytest.mark.jail(memory="100m")
def test_inside_a_system_call():
    with open("/dev/zero", "rb") as file:
        file.read(400 << 20)  # test_inside_a_system_call
@pytest.mark.jail(timeout=0.7 * SLOW)
def test_timeout():
    threading.Thread(target=lambda: time.sleep(60)).start()
    time.sleep(60)  # test_timeout
@pytest.mark.jail(cpu_time=0.4 * SLOW)
def test_holding_the_gil():
    re.match("(a*)*b", "a" * 40)  # test_holding_the_gil
@pytest.mark.jail(output="100k")
def test_output():
    for _ in range(2000): print("x" * 1000, flush=True)  # test_output
@pytest.fixture
def crashing():
    yield
    ctypes.string_at(0)  # test_crash
def test_crash(crashing): pass
def test_exit():
    os._exit(3)  # test_exit
"""


def report_of(done):
    return {it["nodeid"].partition("::")[2]: it for it in json.loads(done.files["report.json"])["tests"]}


def check_lines(done, source):
    marked = {it[2]: source[: it.start()].count("\n") + 1 for it in re.finditer(r"(  # )(test_\w+)", source)}
    tests = report_of(done)
    own = {
        name: [it for it in test.get("stack", []) if "test_it" in it["file"]] for name, test in tests.items()
    }
    assert {name: it and it[-1]["line"] for name, it in own.items()} == marked, done.output
    assert all(f"test_it.py:{line}: in " in done.output for line in marked.values())
    assert not re.search(r"(?m)^\S*(_pytest|pluggy|pytest_jail)/", done.output)
    return tests


@pytest.mark.parametrize("has_cgroup", [True, False])
@pytest.mark.parametrize("mode", ["--jail", "--jail -n2", "--jail-scope=module", "--jail-scope=worker -n2"])
def test_each_kind_shows_its_line(run_suite, mode, has_cgroup, slowness):
    files = {"test_it.py": KILLS.format(slowness=slowness), "conftest.py": "" if has_cgroup else NO_CGROUP}
    done = run_suite(files, *mode.split(), "--jail-report=report.json")
    tests = check_lines(done, files["test_it.py"])
    assert "Another thread: test_it.py:25 in <lambda>" in done.output
    assert re.search(r"subprocess: \S+ -S -c b'x' \* \(400 << 20\)", done.output)
    largest = {name: max(it["memory"], key=it["memory"].get) for name, it in tests.items() if "memory" in it}
    assert [largest[f"test_{it}"] for it in ("growth", "subprocess", "files")] == [
        *("heap_bytes", "subprocess_bytes", "file_bytes")
    ]
    assert done.output.count("Files in tmp_path and elsewhere count as memory") == 1


@pytest.mark.guest
def test_each_kind_shows_its_line_under_landlock_and_on_any_cgroup(run_suite, slowness):
    source = KILLS.format(slowness=slowness)
    isolation = "landlock" if slowness == 1 else "namespaces"
    check_lines(run_suite(source, f"--jail-isolation={isolation}", "--jail-report=report.json"), source)


REFUSED = """
import contextlib, os, subprocess, tempfile, time
def test_swallowed():
    with contextlib.suppress(OSError), open("/dev/zero", "rb") as file: file.read(200 << 20)
def test_deleted_at_once():
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, 200 << 20)
def test_wrapped():
    try: os.urandom(200 << 20)
    except OSError: raise ValueError
def test_in_a_subprocess(): subprocess.run("dd if=/dev/zero of=/dev/null bs=200M count=1".split())
def test_among_many_processes():
    pipeline = "sleep 1 | " * 12 + "dd if=/dev/zero of=/dev/null bs=200M count=1"
    subprocess.run(pipeline, shell=True)
def write(name):
    with open(name, "wb") as file:
        for _ in range(12): file.write(bytes(1 << 20))
        os.fsync(file.fileno())
def test_after_writing_to_a_disk():
    write("out/written"); test_swallowed()
def test_among_many_files(tmp_path):
    for number in range(10_000): (tmp_path / str(number)).touch()
    test_swallowed()
def test_briefly_by_a_little(): b"x" * (34 << 20)
def test_passes_with_cache_that_is_gone():
    for _ in range(3):
        with tempfile.TemporaryFile(dir="out") as file:
            for _ in range(50): file.write(bytes(1 << 20))
def test_passes_with_many_names():
    for number in range(200_000): os.access(f"out/absent-{number}", os.F_OK)
"""


@pytest.mark.parametrize("scope", ["test", "module"])
def test_a_system_call_that_reaches_the_limit_is_a_kill_too(run_suite, scope):
    flags = "--jail-memory=32m", f"--jail-scope={scope}", "--jail-mounts=out:rw", "--jail-report=report.json"
    done = run_suite({"test_it.py": REFUSED, "out/kept": ""}, *flags)
    found = {name: it["verdict"] for name, it in report_of(done).items()}
    assert found == {name: "ok" if "passes" in name else "oom" for name in found} and len(found) == 10


GROWTH = """
import pytest
def inner():
    return b"x" * (200 << 20)
def middle(): inner()
@pytest.mark.jail(memory="32m")
def test_it():
    middle()
"""
STYLES = {
    "auto": ["    def test_it():\n>       middle()", "test_it.py:5: in middle", "test_it.py:4: OutOfMemory"],
    "long": [">   def middle(): inner()", '>       return b"x" * (200 << 20)\nE       out of memory'],
    "short": ['test_it.py:4: in inner\n    return b"x" * (200 << 20)\nE   out of memory'],
    "native": ['test_it.py", line 4, in inner\n    return b"x"'],
    "line": ["test_it.py:4: out of memory: limit 32 MiB"],
}


@pytest.mark.parametrize("style", [*STYLES, "no"])
def test_the_style_of_tracebacks_is_respected(run_suite, style):
    done = run_suite(GROWTH, f"--tb={style}")
    assert all(it in done.output for it in STYLES.get(style, ())), done.output
    assert ("middle" in done.output) is (style not in ("line", "no"))


def test_reading_a_large_fixture_is_told_so_and_the_fix_works(run_suite):
    source = """
    import pytest
    @pytest.fixture(scope="module")
    def rows(): return [str(n) for n in range(1_000_000)]
    def test_it(rows): assert all(it for it in rows)
    """
    done = run_suite(source, "--jail-memory=32m", "--jail-usage=0")
    assert "copies their pages" in done.output and re.search(r"\d MiB of pages copied", done.output)
    assert re.search(r"[4-9]\d(\.\d)? MiB  rows \(module: test_it.py\)", done.output), done.output
    limit = re.search(r'Set memory="(\w+)"', done.output)[1]
    assert run_suite(source, f"--jail-memory={limit}").words() == ["PASSED"]


def test_a_jail_that_ignores_the_request_is_killed_on_time(run_suite):
    source = """
    import signal, time
    def test_it():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(60)
    """
    [test] = report_of(run_suite(source, "--jail-timeout=0.3", "--jail-report=report.json")).values()
    assert test["verdict"] == "timeout" and "stack" not in test and test["usage"]["wall_seconds"] < 30


FORGING = """
import fcntl, os, signal, stat, time, pytest

def pipe():
    def is_it(fd):
        try: return stat.S_ISFIFO(os.fstat(fd).st_mode) and not os.get_blocking(fd)
        except OSError: return False
    [fd] = filter(is_it, range(200))
    return fd

def forge(*files, forever=False):
    text = "Current thread 0x1 (most recent call first):\\n"
    text += "".join(f'  File "{it}", line 1 in \\\\x1b[2Jforged\\n' for it in files)
    def answer(*_):
        while True:
            try: os.write(pipe(), text.encode())
            except BlockingIOError: pass
            if not forever: os.kill(os.getpid(), 9)
    signal.signal(signal.SIGRTMAX - 3, answer)
    time.sleep(60)

def test_control(): forge(os.path.abspath("shown.py"))
def test_files():
    names = ["../secret.py", "link.py", "withheld.py", "data.txt"]
    forge(*map(os.path.abspath, names), "/dev/zero", "\\\\x00", "\\\\ud800")
def test_endless(): forge(os.path.abspath("shown.py"), forever=True)
"""


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_forged_text_harms_nothing_and_reveals_nothing(run_suite, caller, isolation):
    (caller.home / "secret.py").write_text("CANARY")
    files = {"test_it.py": FORGING, "shown.py": "VISIBLE", "withheld.py": "CANARY", "data.txt": "CANARY"}
    files["conftest.py"] = "import os; os.path.lexists('link.py') or os.symlink('../secret.py', 'link.py')"
    options = "--jail-timeout=0.5", f"--jail-withhold={caller.home}/project/withheld.py", "--junitxml=out.xml"
    done = run_suite(files, *options, f"--jail-isolation={isolation}", "--jail-report=report.json")
    assert done.words() == ["FAILED"] * 3 and "VISIBLE" in done.output and "secret.py:1" in done.output
    assert "CANARY" not in done.output + done.files["out.xml"].decode() and "\x1b" not in done.output


def test_an_author_sees_the_line_for_shown_tests_only(tmp_path):
    tests = """
    import pytest, solution
    def test_shown(): assert solution.shown() == 1
    def test_memory(): assert solution.hungry() == 1
    """
    hidden = """
    import pytest, solution
    @pytest.mark.grade(hidden=True)
    def test_it(): assert solution.hidden() == 1
    """
    reference = "def shown(): return 1\nhungry = hidden = shown"
    stuck = """
    def shown():
        while True: "spinning"
    def hungry():
        return len(b"x" * (400 << 20))
    def hidden():
        while True: "in secret"
    """
    files = {"tests/test_a.py": tests, "tests/test_b.py": hidden, "reference/solution.py": reference}
    write(tmp_path, files | {"class/stuck.py": textwrap.dedent(stuck)})
    grade(tmp_path, "--cpu-time=0.5", "--memory=100m")
    feedback = (tmp_path / "out/stuck/feedback.txt").read_text()
    assert '"solution.py", line 3, in shown' in feedback and 'while True: "spinning"' in feedback
    assert '"solution.py", line 5, in hungry' in feedback
    assert "in secret" not in for_the_author(tmp_path / "out", "stuck")
