"""The sandbox by itself. test_sandbox.py runs these as root and as an ordinary user."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import psutil
import pytest
from support.scripts import sh

from pytest_jail import JailError
from pytest_jail.sandbox import runtime
from pytest_jail.sandbox.environment import inherited_environment
from pytest_jail.sandbox.processes.descriptors import examine
from pytest_jail.sandbox.spec import Spec
from pytest_jail.sandbox.watch import Watch
from pytest_jail.settings import parse_settings

MOUNTED = os.environ.get("MOUNTED")


def new_jail(writable=(), readable=(), hidden=(), adjustable=False, **settings):
    paths = (tuple(map(str, it)) for it in (writable, readable, hidden))
    return runtime.open_jail(Spec(parse_settings(settings), *paths, adjustable=adjustable))


def forked(jail, function, keep=()):
    """The repr of what a function returns in the jail, and the outcome."""
    reader, writer = os.pipe()
    watch = Watch(jail)
    process = jail.fork(env=inherited_environment(jail), cwd="/", fds={1: writer}, keep=examine(keep))
    if process is None:
        try:
            os.write(1, repr(function()).encode())
        except BaseException:
            os.write(1, traceback.format_exc().encode())
        os._exit(0)
    os.close(writer)
    output = bytearray()
    watch.capture(reader, output.extend)
    watch.wait(process)
    outcome = watch.finish(process, completed=process.returncode == 0)
    os.close(reader)
    return output.decode(), outcome


def test_fresh_namespaces_and_an_init():
    kinds = ("pid", "mnt", "uts", "ipc", "net", "cgroup")
    ours = {os.readlink(f"/proc/self/ns/{kind}") for kind in kinds}
    with new_jail() as jail:
        seen, _ = forked(
            jail, lambda: (os.getppid(), ours & {os.readlink(f"/proc/self/ns/{it}") for it in kinds})
        )
    assert seen == "(1, set())"


def test_a_fork_from_a_process_with_a_library_s_threads():
    import numpy

    matrix = numpy.ones((200, 200))
    for _ in range(2):
        assert (matrix @ matrix)[0, 0] == 200
        with new_jail(timeout=120) as jail:
            assert forked(jail, lambda: int((matrix @ matrix)[0, 0]))[0] == "200"


def test_names_resolve():
    with new_jail() as jail:
        seen, _ = forked(
            jail, lambda: [socket.gethostbyname(it) for it in ("localhost", socket.gethostname())]
        )
        assert seen == "['127.0.0.1', '127.0.1.1']"
        assert sh(jail, "hostname; cat /etc/hostname") == f"{jail.hostname}\n" * 2


def test_each_jail_gets_its_own_limits_though_it_was_prepared_ahead():
    for memory, disk in (
        ("64m", "2m"),
        ("64m", "2m"),
        ("64m", "2m"),
        ("300m", "9m"),
        ("32m", None),
        (None, "1m"),
    ):
        with new_jail(memory=memory, disk=disk) as jail:
            fits = sh(jail, "head -c 4000000 /dev/zero 2>&1 >/tmp/x || rm /tmp/x") == ""
            assert fits == (disk in ("9m", None))
            verdict = forked(jail, lambda: len(b"x" * (80 << 20)))[1].verdict
            assert verdict == ("oom" if memory in ("64m", "32m") else "ok")


def test_a_read_only_file_cannot_be_reopened_for_writing(tmp_path):
    (tmp_path / "data").write_text("abcdef")

    def vandalize():
        Path(f"/proc/self/fd/{file.fileno()}").write_text("gone")

    with open(tmp_path / "data", "rb", buffering=0) as file:
        file.read(2)
        for function, expected in ((file.read, "b'cdef'"), (vandalize, "None"), (file.read, "b'cdef'")):
            spec = Spec(writable=(str(tmp_path),), reopened=examine([file.fileno()]).paths())
            with runtime.open_jail(spec) as jail:
                assert forked(jail, function, [file.fileno()])[0] == expected
        assert (tmp_path / "data").read_text() == "abcdef"
        vandalize()
    assert (tmp_path / "data").read_text() == "gone"


def test_the_sandbox_s_own_sockets_never_go_in():
    runtime.close_idle()
    before = set(map(int, os.listdir("/proc/self/fd")))
    with new_jail() as jail, socket.socket() as other:
        new = set(map(int, os.listdir("/proc/self/fd"))) - before

        def kept():
            return [fd for fd in new if "socket" in os.path.realpath(f"/proc/self/fd/{fd}")]

        assert len(kept()) > 2
        assert forked(jail, kept, new)[0] == str([other.fileno()])


def test_paths_through_symlinks_and_hidden_ones(tmp_path):
    for name in ("real/secret/venv", "real/plain"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("real/secret/answers", "real/secret/venv/python", "real/plain/key"):
        (tmp_path / name).write_text(name)
    link = tmp_path / "link"
    link.symlink_to("real")
    with new_jail(
        readable=[link, link / "secret/venv"], hidden=[link / "secret", link / "plain/key"]
    ) as jail:
        assert (
            sh(jail, f"cd {link}; ls secret; cat plain/key secret/venv/python")
            == "venv\nreal/secret/venv/python"
        )


def test_a_directory_that_was_replaced_is_seen_anew(tmp_path):
    for word in ("one", "two", "three"):
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "data").rename(tmp_path / word)
        (tmp_path / "data").mkdir()
        (tmp_path / "data/word").write_text(word)
        with new_jail(mounts=[f"{tmp_path}/data:/data"]) as jail:
            assert sh(jail, "cat /data/word") == word


def test_only_a_writable_mount_reaches_the_host(tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    with new_jail(mounts=[f"{tmp_path}/in:/a,b c/in", f"{tmp_path}/out:/usr/out:rw"]) as jail:
        assert "Read-only" in sh(jail, "touch /usr/out/x; touch '/a,b c/in/x' 2>&1 || true")
    assert [it.parent.name for it in tmp_path.glob("*/x")] == ["out"]


if MOUNTED:

    def test_mounts_below_the_project_and_etc_are_seen_whole():
        with new_jail(writable=[MOUNTED]) as jail:
            script = f"cd {MOUNTED}; cat top beside/file deep/inner/file /etc/ssl/file /etc/debian_version"
            assert sh(jail, script) == "top beside inner etc bound"
            assert sh(jail, f"cd {MOUNTED}; echo x | tee top new deep/inner/file") == "x\n"
        assert Path(MOUNTED, "deep/inner/file").read_text() == "inner "
        assert not Path(MOUNTED, "new").exists()


def test_a_foreign_root():
    root = Path(os.environ["BUSYBOX_ROOT"])
    before = {it: it.lstat().st_mtime_ns for it in root.rglob("*")}
    assert "_sqlite3" not in sys.modules

    def inside():
        import sqlite3
        import ssl

        child = [sys.executable, "-c", "import sqlite3, ssl, sys; print(sys.prefix)"]
        shell = [
            "/bin/sh",
            "-c",
            "cat /etc/os-release; touch /tmp/x /var/run/y ~/z 2>/dev/null; ls /tmp/x ~/z | wc -l",
        ]
        return [
            bool(sqlite3.sqlite_version and ssl.OPENSSL_VERSION),
            *map(subprocess.check_output, (child, shell)),
        ]

    with new_jail(rootfs=root, env={"PATH": "/bin"}) as jail:
        assert forked(jail, inside)[0] == str([True, f"{sys.prefix}\n".encode(), b"ID=busybox\n2\n"])
    assert {it: it.lstat().st_mtime_ns for it in root.rglob("*")} == before


def test_mount_points_follow_the_root_s_symlinks_inside_it(tmp_path):
    (tmp_path / "file").write_text("here")
    with new_jail(rootfs=os.environ["BUSYBOX_ROOT"], mounts=[f"{tmp_path}:/var/run/data"]) as jail:
        assert sh(jail, "cat /run/data/file") == "here"


@pytest.mark.parametrize(
    ("argv", "cwd", "error", "filename"),
    [
        (["no-such-program"], "/", FileNotFoundError, "no-such-program"),
        (["/etc/passwd"], "/", PermissionError, "/etc/passwd"),
        (["true"], "/nowhere", FileNotFoundError, "/nowhere"),
    ],
)
@pytest.mark.parametrize("as_init", [False, True])
def test_a_command_that_cannot_start(argv, cwd, error, filename, as_init):
    with new_jail() as jail, pytest.raises(error) as caught:
        jail.spawn(argv, env={"PATH": "/x:/bin"}, cwd=cwd, fds={}, as_init=as_init)
    assert caught.value.filename == filename


def test_the_init_forwards_signals():
    with new_jail() as jail:
        process = jail.spawn(["/bin/sleep", "100"], env={}, cwd="/", fds={})
        os.kill(jail.pid, signal.SIGTERM)
        assert process.wait() == -signal.SIGTERM


def test_a_paused_jail_is_removed():
    with new_jail(adjustable=True) as jail:
        jail.spawn(["/bin/sleep", "100"], env={}, cwd="/", fds={})
        jail.pause()
        init = psutil.Process(jail.pid)
    runtime.close_idle()
    assert not init.is_running()


def test_a_killed_helper_breaks_its_jails_and_is_replaced():
    with new_jail() as jail:
        process = jail.spawn(["/bin/sleep", "100"], env={}, cwd="/", fds={})
        watch = Watch(jail)
        psutil.Process(jail.pid).parent().kill()
        watch.wait(process)
        assert watch.finish(process, completed=False).verdict == "broken"
    with pytest.raises(JailError, match="helper process"):
        new_jail()
    with new_jail() as jail:
        assert sh(jail, "echo again") == "again\n"


def test_threads_and_descriptors():
    def work():
        for _ in range(3):
            with new_jail() as jail:
                names.add(sh(jail, "hostname"))

    runtime.close_idle()
    names, before = set(), len(os.listdir("/proc/self/fd"))
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    runtime.close_idle()
    assert len(names) == 12
    assert len(os.listdir("/proc/self/fd")) == before
    assert not psutil.Process().children()
