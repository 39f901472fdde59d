"""Threads, loops and helper processes that an import, a fixture or an unjailed test has left in pytest."""

import pytest

WORKING = {
    "a thread pool": (
        "pool = futures.ThreadPoolExecutor(2); pool.submit(int).result()",
        "pool.submit(int).result()",
    ),
    "an event loop": (
        "loop = asyncio.new_event_loop(); loop.run_until_complete(asyncio.to_thread(int))",
        "loop.run_until_complete(asyncio.to_thread(time.sleep, 0.01))",
    ),
    "a socket pair": ("a, b = socket.socketpair()", "a.send(b'x'); assert b.recv(9) == b'x'"),
    "a pipe": ("r, w = os.pipe()", "os.write(w, b'x'); assert os.read(r, 9) == b'x'"),
    "NumPy's threads": ("import numpy; m = numpy.ones((400, 400)); m @ m", "assert (m @ m)[0, 0] == 400"),
}
HEAD = "import asyncio, os, queue, socket, threading, time, pytest\nfrom concurrent import futures\n"


@pytest.mark.parametrize("kind", WORKING)
def test_what_an_import_left_works_in_each_fresh_jail(agree, kind):
    start, use = WORKING[kind]
    source = f"{HEAD}{start}\n@pytest.mark.parametrize('turn', range(3))\ndef test_it(turn): {use}"
    done = agree(source)
    assert done.words() == ["PASSED"] * 3 and not done.lines("SHARED")


def test_a_fixture_that_only_imports_numpy_is_not_live(agree):
    source = """
    import pytest
    @pytest.fixture(scope="session")
    def matrix():
        import numpy
        return numpy.ones((400, 400)) @ numpy.ones((400, 400))
    def test_it(matrix): assert (matrix @ matrix)[0, 0] == 400 ** 3
    """
    assert not agree(source).lines("SHARED")


def test_multiprocessing_after_a_fixture_has_used_it(agree):
    source = """
    import multiprocessing, pytest

    def absolutes():
        with multiprocessing.Pool(2) as pool: return pool.map(abs, [-3, 4])

    @pytest.fixture(scope="session")
    def table(): return absolutes()

    @pytest.mark.parametrize("turn", range(2))
    def test_it(table, turn): assert absolutes() == table
    """
    assert agree(source).words() == ["PASSED"] * 2


def test_a_sessions_event_loop(agree):
    source = """
    import asyncio, pytest, pytest_asyncio
    pytestmark = pytest.mark.asyncio(loop_scope="session")

    @pytest_asyncio.fixture(scope="session", loop_scope="session")
    async def echo():
        async def serve(reader, writer):
            writer.write(await reader.read())
            writer.close()
        async with await asyncio.start_server(serve, "localhost", 0, family=2) as server:
            yield server.sockets[0].getsockname()

    @pytest.mark.parametrize("turn", range(2))
    async def test_echo(echo, turn):
        reader, writer = await asyncio.open_connection(*echo)
        writer.write(b"%d" % turn)
        writer.write_eof()
        assert await reader.read() == b"%d" % turn
        writer.close()

    @pytest.mark.parametrize("turn", range(2))
    async def test_other(turn):
        assert await asyncio.to_thread(int, "1")
        assert not await (await asyncio.create_subprocess_exec("true")).wait()
    """
    files = {"test_it.py": source, "pytest.ini": "[pytest]\nasyncio_default_fixture_loop_scope = function"}
    done = agree(files, plugins=["pytest_asyncio.plugin"])
    assert done.words() == ["PASSED"] * 4 and "its 2 tests ran in one jail" in done.lines("SHARED")[0]


WORKER = """
import queue, threading, pytest
jobs, results = queue.Queue(), queue.Queue()
def echo(): [results.put(it) for it in iter(jobs.get, None)]
def start(): threading.Thread(target=echo, daemon=True).start()
def work(): jobs.put(1); assert results.get() == 1
"""


@pytest.mark.parametrize("starter", ["start()", "def test_unmarked(): start()"])
def test_waiting_for_a_lost_thread_ends_with_the_cause_and_a_fix(run_suite, starter):
    source = f"{WORKER}{starter}\n@pytest.mark.jail\ndef test_waits(): work()"
    done = run_suite(source)
    assert done.words()[-1] == "ERROR" and "waits for ever, and its jail lacks 1 of" in done.output
    assert set(run_suite(source, *done.fix()).words()) == {"PASSED"}


def test_a_conftest_files_thread_belongs_in_a_fixture(run_suite):
    test = "from conftest import work\ndef test_waits(): work()"
    done = run_suite({"conftest.py": f"{WORKER}start()", "test_it.py": test}, "--jail")
    assert done.words() == ["ERROR"] and "Fix: start them in a session fixture" in done.output
    fixed = f"{WORKER}@pytest.fixture(scope='session', autouse=True)\ndef worker(): start()"
    assert run_suite({"conftest.py": fixed, "test_it.py": test}, "--jail").words() == ["PASSED"]


def test_a_long_wait_beside_a_lost_thread_is_left_alone(agree):
    source = f"{WORKER}start()\ndef test_it(): assert not threading.Event().wait(3.5)"
    assert agree(source, modes=["--jail"]).words() == ["PASSED"]


def test_a_timed_wait_for_a_lost_thread_fails_with_a_hint(run_suite):
    source = f"{WORKER}start()\ndef test_it(): jobs.put(1); results.get(timeout=0.2)"
    done = run_suite(source, "--jail")
    assert done.words() == ["FAILED"] and run_suite(source, *done.fix()).words() == ["PASSED"]


HANDLES = {
    "Popen": ("with subprocess.Popen(['sleep', '60']) as it: yield it; it.kill()", "it.poll() is None"),
    "a process pool": (
        "with futures.ProcessPoolExecutor(1) as it: it.submit(int).result(); yield it",
        "it.submit(abs, -1).result() == 1",
    ),
    "a manager": ("with multiprocessing.Manager() as it: yield it.dict(a=1)", "it['a'] == 1"),
}


def test_fixtures_that_hand_out_processes(agree):
    source = f"{HEAD}import multiprocessing, subprocess\n"
    for number, (body, check) in enumerate(HANDLES.values()):
        source += f"""
class Test{number}:
    @pytest.fixture(scope="class")
    @staticmethod
    def it():
        {body}
    def test_holds(self, it): assert {check}
    def test_ought_to_fail(self, it): assert not ({check})
"""
    assert agree(source).words() == ["PASSED", "FAILED"] * len(HANDLES)


def test_a_fake_file_system_that_an_unjailed_test_has_left(run_suite):
    source = """
    import pytest
    def test_unmarked(fs_module): pass
    @pytest.mark.jail
    def test_marked(): pass
    """
    done = run_suite(source, plugins=["pyfakefs.pytest_plugin"])
    assert done.words() == ["ERROR", "PASSED"] and "as with --jail." in done.output
    assert run_suite(source, "--jail", plugins=["pyfakefs.pytest_plugin"]).words() == ["PASSED"] * 2


def test_a_user_without_a_home_sees_the_whole_project(run_suite):
    files = {"test_it.py": "def test_it(): assert open('data.txt').read()", "data.txt": "data"}
    assert run_suite(files, "--jail", env={"HOME": "~"}).words() == ["PASSED"]
