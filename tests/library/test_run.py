"""``Jail.run`` has subprocess's habits, and gives a command nothing of the caller's."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import pytest
from support.command import eventually
from support.runs import descendants_with

import pytest_jail
from pytest_jail import Jail, JailError, SettingError

BOTH = ["sh", "-c", "echo out; echo err >&2; exit 3"]
CALLS = {
    "plain": (BOTH, {}),
    "text": (["printf", r"a\r\nb\rc\303\251"], {"text": True, "encoding": "utf-8"}),
    "latin-1": (["cat"], {"encoding": "latin-1", "input": "caf\xe9"}),
    "input": (["cat"], {"input": bytes(range(256)) * 4000}),
    "empty-input": (["wc", "-c"], {"input": b""}),
    "unread-input": (["true"], {"input": bytes(1 << 20)}),
    "merged": (BOTH, {"stderr": STDOUT}),
    "discarded": (BOTH, {"stdout": DEVNULL, "stderr": STDOUT}),
    "shell": ("echo $0 | tr a-z A-Z", {"shell": True}),
    "shell-arguments": (["echo $0 $1", "a", "b"], {"shell": True}),
    "one-word": ("true", {}),
    "paths": ([Path("/bin/echo"), b"\xff", Path("a b")], {}),
    "cwd": (["pwd"], {"cwd": Path("/usr/bin")}),
    "relative-program": (["./true"], {"cwd": "/bin"}),
    "env": (["env"], {"env": {"A": "1", b"B": b"2"}}),
    "umask": ("umask", {"shell": True, "umask": 0o027}),
    "signal": ("kill -USR1 $$", {"shell": True}),
    "check": (BOTH, {"check": True}),
    "timeout": ("exec sleep 100", {"shell": True, "timeout": 0.05}),
    "missing": (["nope"], {}),
    "not-executable": (["/etc/passwd"], {}),
    "missing-cwd": (["true"], {"cwd": "/nope"}),
    "null-byte": (["echo", "a\0"], {}),
    "bad-name": (["true"], {"env": {"A=": ""}}),
    "bad-value": (["true"], {"env": {"A": 1}}),
    "both-inputs": (["cat"], {"input": b"", "stdin": PIPE}),
    "str-as-bytes": (["cat"], {"input": "text"}),
    "bad-encoding": (["true"], {"encoding": "nope"}),
    "too-long": (["true", "x" * (1 << 20)], {}),
}
ERRORS = (
    subprocess.CalledProcessError,
    subprocess.TimeoutExpired,
    OSError,
    ValueError,
    TypeError,
    LookupError,
)


def observe(run, args, keywords):
    try:
        done = run(args, **{"stdout": PIPE, "stderr": PIPE} | keywords)
    except ERRORS as error:
        kind = next(it for it in ERRORS if isinstance(error, it))
        names = ("errno", "filename", "cmd", "timeout", "returncode")
        return kind, [getattr(error, name, None) for name in names], getattr(error, "stdout", None) or None
    return done.args, done.returncode, done.stdout, done.stderr


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_call_ends_as_it_does_with_subprocess(name):
    with Jail() as jail:
        assert observe(jail.run, *CALLS[name]) == observe(subprocess.run, *CALLS[name])


def test_output_is_captured_and_the_result_has_a_verdict_and_usage(box):
    done = box.run(BOTH)
    assert isinstance(done, subprocess.CompletedProcess)
    assert (done.returncode, done.stdout, done.stderr, done.verdict) == (3, b"out\n", b"err\n", "ok")
    assert min(done.usage.peak_memory_bytes, done.usage.cpu_seconds, done.usage.wall_seconds) > 0


def test_output_that_is_not_utf_8_still_gives_a_result(box):
    assert box.run(["printf", r"a\377"], text=True).stdout == "a\ufffd"


def test_files_are_relayed_and_never_handed_over(box, tmp_path):
    (tmp_path / "in").write_text("input\n")
    script = "cat; readlink /proc/self/fd/0; readlink /proc/self/fd/1; echo changed >/proc/self/fd/0"
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        assert box.run(script, shell=True, stdin=source, stdout=sink).stdout is None
    assert [line[:5] for line in (tmp_path / "out").read_text().split()] == ["input", "pipe:", "pipe:"]
    assert (tmp_path / "in").read_text() == "input\n"


def test_output_that_cannot_be_written_is_an_error(box):
    with open("/dev/full", "w") as full, pytest.raises(OSError, match="No space left"):
        box.run(["echo", "lost"], stdout=full)


def test_a_command_has_none_of_the_callers_descriptors_variables_or_memory(make, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    ballast = b"x" * (100 << 20)
    with open(__file__) as file:
        os.set_inheritable(file.fileno(), True)
        done = make(env={"A": "1"}).run(
            "ls /proc/$$/fd; env; grep VmHWM /proc/1/status", shell=True, text=True
        )
    *words, _, kibibytes, _ = done.stdout.split()
    assert [word for word in words if "=" not in word] == ["0", "1", "2"]
    assert "A=1" in words and "SECRET=1" not in words
    assert int(kibibytes) << 10 < len(ballast) // 10


def test_the_host_root_shows_python_and_not_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir("/usr/share")
    with Jail() as jail:
        probe = "import os; print(os.listdir('/usr/share'))"
        assert jail.run([sys.executable, "-S", "-c", probe], text=True, check=True).stdout == "[]\n"


def test_a_calls_timeout_kills_its_children_and_spares_other_commands(box):
    server = box.spawn(["sleep", "1000"])
    with pytest.raises(subprocess.TimeoutExpired) as caught:
        box.run("sleep 1001 & sleep 1002", shell=True, timeout=0.2)
    assert isinstance(caught.value, pytest_jail.TimedOut)
    eventually(lambda: box.stats().processes == 1)
    assert server.poll() is None


def test_a_background_child_does_not_hold_up_the_result_and_can_go_on_printing(box):
    script = "(until [ -e /go ]; do sleep 0.01; done; echo late && touch /survived) & echo early"
    assert box.run(script, shell=True).stdout == b"early\n"
    box.run("touch /go; until [ -e /survived ]; do sleep 0.01; done", shell=True, timeout=120)


def test_an_interrupted_call_kills_its_command(box):
    def interrupt():
        eventually(lambda: box.stats().processes == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            box.run("sleep 1000; true", shell=True)
    finally:
        signal.signal(signal.SIGINT, previous)
    eventually(lambda: box.stats().processes == 0)


def test_threads_share_one_jail_and_make_their_own(box, busybox_root):
    def work(number):
        with Jail(rootfs=busybox_root) as own:
            jail = box if number % 2 else own
            return jail.run(["sh", "-c", f"cat; exit {number}"], input=str(number) * 9999, text=True)

    with ThreadPoolExecutor(8) as pool:
        results = [(it.returncode, it.stdout, it.verdict) for it in pool.map(work, range(120))]
    assert results == [(number, str(number) * 9999, "ok") for number in range(120)]


def test_closing_ends_another_threads_command_and_refuses_new_ones(box):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, ["sleep", "1000"])
        eventually(lambda: box.stats().processes)
        box.close()
        assert running.result().returncode == -signal.SIGKILL
    with pytest.raises(JailError, match="the jail is closed"):
        box.run(["true"])


def test_no_descriptor_or_thread_is_left_even_without_close(busybox_root):
    def use():
        with Jail(rootfs=busybox_root) as jail:
            jail.run("sleep 1000 &", shell=True, input=b"")
            jail.spawn(["cat"], stdin=PIPE, stdout=PIPE).communicate(b"a")
            jail.spawn(["sleep", "1000"])
            for start in (jail.run, jail.spawn):
                with pytest.raises(FileNotFoundError):
                    start(["nope"], stdout=PIPE)
        Jail(rootfs=busybox_root).run(["true"])
        eventually(lambda: all(it.name != "pytest-jail" for it in threading.enumerate()))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    counts = [use() for _ in range(5)]
    assert counts[4] <= counts[2]


def test_a_jail_whose_init_dies_is_broken_and_can_be_reset(box):
    command = box.spawn(["sleep", "1000.25"])
    [sleeper] = descendants_with("sleep 1000.25")
    sleeper.parent().kill()
    for use in (command.wait, lambda: box.run(["true"])):
        with pytest.raises(JailError, match="init has died"):
            use()
    box.reset()
    box.run(["true"], check=True)


def test_an_interpreter_can_exit_with_commands_running(caller):
    script = "from pytest_jail import Jail; jail = Jail(); [jail.spawn(['sleep', '1000']) for _ in range(5)]"
    done = caller.run([sys.executable, "-c", script])
    assert (done.returncode, done.stderr) == (0, "")


def test_bad_settings_are_named_at_once():
    with pytest.raises(SettingError, match="unknown setting 'memroy'; did you mean 'memory'"):
        Jail(memroy="1g")
    with pytest.raises(SettingError, match=r"/nope\.tar does not exist"):
        Jail(layers="/nope.tar")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_cannot_use_or_close_its_parents_jail(box):
    box.run(["touch", "/kept"])
    if not (pid := os.fork()):
        try:
            box.close()
            box.run(["true"])
        except JailError as error:
            os._exit(7 * ("belongs to another process" in str(error)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    box.run(["cat", "/kept"], check=True)
