"""Under isolation="landlock", ordinary tests work, or are told which setting they need."""

import re
import socket
import subprocess
import sys

import psutil
import pytest
from support.runs import PYTEST, descendants_with, is_alive, quiet_environment, wait_until

from pytest_jail import HostError, Jail, JailError

LANDLOCK = "--jail-isolation=landlock"
ORDINARY = """
    import asyncio, concurrent.futures, http.server, multiprocessing, os, pathlib, pty, shutil, signal
    import socket, sqlite3, subprocess, sys, tarfile, tempfile, threading, time, urllib.request
    from multiprocessing import shared_memory
    import pytest

    def test_modes_and_times(tmp_path):
        (old := tmp_path / "old").write_text("text")
        old.chmod(0o640), os.truncate(old, 2), os.utime(old, (5, 7)), os.chown(old, os.getuid(), -1)
        new = shutil.copy2(old, tmp_path / "new")
        assert (new.stat().st_mode & 0o777, new.stat().st_mtime, new.read_text()) == (0o640, 7, "te")
        (tmp_path / "link").symlink_to("/etc/hosts")
        os.utime(tmp_path / "link", (1, 2), follow_symlinks=False)
        with pytest.raises(FileNotFoundError): os.chmod(tmp_path / "missing", 0o600)

    def test_archives(tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        with tarfile.open("a.tar", "w") as archive: archive.add(__file__, "deep/copy")
        subprocess.run("tar xf a.tar && mv deep/copy it && chmod +x it && touch it", shell=True, check=True)
        assert os.access("it", os.X_OK)

    def test_a_server_on_a_free_port():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        with http.server.HTTPServer(("", port), http.server.SimpleHTTPRequestHandler) as server:
            threading.Thread(target=server.handle_request).start()
            assert urllib.request.urlopen(f"http://localhost:{port}/test_it.py").status == 200
        with pytest.raises(ConnectionRefusedError): socket.create_connection(("127.0.0.1", port))

    def test_options_survive_connecting():
        with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.bind(("127.0.0.2", 0))
            client.connect(server.getsockname())
            accepted, (peer, _) = server.accept()
            assert peer == "127.0.0.2" and client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            client.close()
            assert accepted.recv(1) == b""

    @pytest.mark.parametrize("where", ["path", "abstract"])
    def test_unix_sockets(where):
        async def talk(path):
            async def greet(reader, writer): writer.write(b"hello"); writer.close()
            async with await asyncio.start_unix_server(greet, path):
                reader, writer = await asyncio.open_unix_connection(path)
                return await reader.read()
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR")) as folder:
            assert asyncio.run(talk(f"{folder}/s" if where == "path" else f"\\0{folder}")) == b"hello"

    def test_a_pool_of_processes():
        with multiprocessing.get_context("fork").Pool(2) as pool: assert pool.map(abs, [-1, -2]) == [1, 2]

    def test_shared_memory():
        made = shared_memory.SharedMemory(create=True, size=10, track=False)
        made.buf[0] = 7
        assert (again := shared_memory.SharedMemory(made.name, track=False)).buf[0] == 7
        made.unlink()
        with pytest.raises(FileNotFoundError): shared_memory.SharedMemory(made.name, track=False)

    def test_a_terminal():
        master, slave = pty.openpty()
        os.write(master, b"typed\\n")
        assert os.read(slave, 10) == b"typed\\n"

    def test_signals_and_priorities():
        with subprocess.Popen(["sleep", "60"], start_new_session=True) as child:
            os.setpriority(os.PRIO_PROCESS, child.pid, 19)
            os.killpg(child.pid, signal.SIGTERM)
        assert child.returncode == -signal.SIGTERM

    def test_tempfile_knows_its_folder(monkeypatch):
        monkeypatch.setattr(os, "unlink", None)
        assert os.path.isdir(tempfile.mkdtemp())

    def test_a_pipeline():
        assert subprocess.check_output("echo a | cat | cat >/dev/stdout", shell=True) == b"a\\n"

    def test_a_database(tmp_path):
        with (db := sqlite3.connect(tmp_path / "db")): db.execute("create table t(v)")
        db.close()

    @pytest.fixture(scope="session")
    def data(tmp_path_factory):
        (path := tmp_path_factory.mktemp("data") / "file").write_text("shared")
        return path

    def test_a_wide_fixtures_file(data): assert data.read_text() == "shared"
    def test_fails(tmp_path): assert list(tmp_path.iterdir())
"""


@pytest.mark.guest
def test_ordinary_tests_agree(agree, slowness):
    modes = [
        f"{it} {LANDLOCK}" for it in ("--jail", "--jail -n2", "--jail-scope=module", "--jail-scope=worker")
    ]
    done = agree(ORDINARY, modes=modes if slowness == 1 else modes[:1])
    assert done.words().count("PASSED") == 14


def test_each_test_has_a_temporary_directory_and_a_home_of_its_own(run_suite):
    source = """
    import pathlib, subprocess, tempfile, pytest

    @pytest.mark.parametrize("turn", range(40))
    def test_it(turn, tmp_path):
        for folder in (pathlib.Path.home(), pathlib.Path(tempfile.gettempdir()), tmp_path):
            (folder / "mark").touch(exist_ok=False)
        subprocess.run('test -e ~/mark -a -e "$TMPDIR/mark"', shell=True, check=True)
    """
    done = run_suite(source, "--jail", "-v", LANDLOCK)
    assert done.words() == ["PASSED"] * 40 and "forked ahead" in done.output


SWALLOWED = {
    "writes": "pathlib.Path('stray').write_text('')",
    "makes_a_folder": "os.makedirs('strays/deep')",
    "removes": "os.remove('data.txt')",
    "renames": "os.rename('data.txt', 'stray.txt')",
    "copies": "shutil.copy('data.txt', 'stray.copy')",
    "starts_a_database": "sqlite3.connect('stray.db').execute('create table t(v)')",
    "a_program_writes": "subprocess.run('echo > stray.out; true', shell=True)",
    "a_program_removes": "subprocess.run(['rm', '-rf', 'data.txt'])",
    "a_program_links": "subprocess.run(['ln', '-s', 'data.txt', 'stray.link'])",
    "a_program_edits": "subprocess.run(['sed', '-i', 's/a/b/', 'data.txt'])",
    "a_library_in_c_writes": "ctypes.CDLL(None).fopen(b'stray.c', b'w')",
    "sets_a_mode": "os.chmod('data.txt', 0o600)",
    "truncates": "os.truncate('data.txt', 5)",
    "follows_a_link": "os.symlink(__file__, it := os.path.expanduser('~/it')); open(it, 'a')",
}


def test_a_refusal_that_the_project_swallows_does_not_turn_a_test_green(run_suite):
    source = "import contextlib, ctypes, os, pathlib, shutil, sqlite3, subprocess, sys\n" + "".join(
        f"def test_{name}():\n    before = os.listdir()\n    with contextlib.suppress(Exception): {act}\n"
        "    assert os.listdir() == before\n"
        for name, act in SWALLOWED.items()
    )
    source += """def test_harmless(tmp_path):
    os.makedirs(".", exist_ok=True), pathlib.Path("absent").unlink(missing_ok=True)
    (tmp_path / "link").symlink_to(__file__), (tmp_path / "link").unlink()
    os.close(os.open("new", os.O_CREAT, dir_fd=os.open(tmp_path, os.O_RDONLY)))
    open(os.devnull, "w").close()
    subprocess.run("echo >/dev/stderr; mkdir -p . ~/a/b; rm -rf absent ~/a", shell=True, check=True)
    subprocess.run([sys.executable, "-E", "-c", "import test_it"], check=True)
    """
    files = {"test_it.py": source, "data.txt": ""}
    for scope in ("test", "worker"):
        done = run_suite(files, "--jail", LANDLOCK, f"--jail-scope={scope}")
        assert [name for name, word in done.outcomes if word == "PASSED"] == ["test_harmless"], done.output
    one = "--jail", LANDLOCK, "-k", "test_writes"
    done = run_suite(files, *one)
    assert "/stray by python" in done.output
    assert "assert os.listdir() == before" in run_suite(files, *one, *done.fix()).output
    assert run_suite(files, *one, re.search(r"--jail-withhold=[^\s)]+", done.output)[0]).status == 0


REFUSED = {
    "a project file": "open('out.txt', 'w').close()",
    "a program's output": "subprocess.run(['touch', 'out.txt'], check=True)",
    "a database": "sqlite3.connect('out.txt').execute('create table t(v)')",
    "a skip": "try: open('out.txt', 'w').close()\n        except OSError: pytest.skip('read-only')",
    "a mode": "os.chmod(__file__, 0o644)",
    "a neighbour": "assert open('../neighbour').read()",
    "a host's port": "socket.create_connection(('127.0.0.1', PORT)).close()",
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_refused_names_a_fix_that_works(run_suite, caller, kind):
    (caller.home / "neighbour").write_text("text")
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
    import os, socket, sqlite3, subprocess, pytest
    PORT = {server.getsockname()[1]}
    def test_it():
        {REFUSED[kind]}
    """
        done = run_suite(source, "--jail", LANDLOCK)
        assert done.status == 1 and "out.txt" not in done.files, done.output
        assert run_suite(source, "--jail", LANDLOCK, *done.fix()).words() == ["PASSED"]


def test_a_live_fixture_shares_its_jail(agree):
    source = """
    import http.server, threading, urllib.request, pytest

    @pytest.fixture(scope="session")
    def url():
        with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
            threading.Thread(target=server.serve_forever).start()
            yield f"http://127.0.0.1:{server.server_port}/"
            server.shutdown()

    @pytest.mark.parametrize("turn", range(3))
    def test_it(url, turn, tmp_path): assert urllib.request.urlopen(url).status == 200
    """
    assert agree(source, modes=[f"--jail {LANDLOCK}"]).lines("SHARED")


@pytest.mark.parametrize(
    "settings", [{"rootfs": "/usr"}, {"mounts": ["/usr:/elsewhere"]}, {"hostname": "a"}, {"seccomp": "none"}]
)
def test_what_needs_namespaces_is_an_error(settings):
    with Jail(isolation="landlock", **settings) as jail, pytest.raises(HostError, match="needs namespaces"):
        jail.run(["true"])


def test_a_jail_keeps_its_files_between_commands_but_takes_no_snapshot():
    with Jail(isolation="landlock") as jail:
        home = jail.run("echo kept > ~/file; echo ~", shell=True, text=True).stdout.strip()
        assert jail.run("cat ~/file", shell=True).stdout == b"kept\n"
        assert [(it.path, it.kind) for it in jail.changes()] == [(f"{home}/file", "added")]
        with pytest.raises(HostError, match="a snapshot needs namespaces"):
            jail.snapshot()


def test_a_jail_ends_with_its_monitor():
    with Jail(isolation="landlock") as jail:
        command = jail.spawn(["sleep", "60"])
        [monitor] = descendants_with("monitor.server")
        monitor.kill()
        with pytest.raises(JailError):
            command.wait(30)
    with Jail(isolation="landlock") as jail:
        assert jail.run(["true"]).verdict == "ok"


@pytest.mark.guest
def test_nothing_outlives_a_sigkill_to_pytest(caller, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (project := tmp_path / "project").mkdir()
    (project / "test_it.py").write_text(
        "import os, subprocess, tempfile, time\n"
        "def test_it():\n"
        "    subprocess.run('(setsid sleep 601 &); mkdir -m 0 ~/closed', shell=True)\n"
        "    tempfile.mkstemp('ready')\n"
        "    time.sleep(600)\n"
    )
    caller.own(tmp_path)
    options = {"cwd": project, "env": quiet_environment(TMPDIR=scratch), "stdout": subprocess.DEVNULL}
    with caller.popen([*PYTEST, "--jail", LANDLOCK], **options) as run:
        try:
            assert wait_until(lambda: list(scratch.glob("*/*/tmp/*ready")))
            started = psutil.Process(run.pid).children(recursive=True)
            assert wait_until(lambda: descendants_with("sleep 601"))
        finally:
            run.kill()
    assert wait_until(lambda: not any(map(is_alive, started)) and not list(scratch.iterdir()), 20)


def test_an_untrusted_module_cannot_find_a_sibling_jail():
    with Jail(isolation="landlock") as one, Jail(isolation="landlock") as other:
        path = one.run("echo secret > ~/file; echo ~/file", shell=True, text=True).stdout.strip()
        assert other.run([sys.executable, "-c", f"open({path!r})"]).returncode == 1
        assert one.run([sys.executable, "-c", f"open({path!r})"]).returncode == 0
