"""Which tests share a jail, how often a live fixture is set up, and what each test keeps for itself."""

import json

import pytest

SERVER = """
    import http.server, os, socket, threading, time, urllib.request, pytest

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append(self.path)
            self.send_response(200)
            self.end_headers()
        def log_message(self, *_): pass

    def note(text):
        with open("events.log", "a") as log: log.write(f"{text};")

    def serving(name):
        note(f"+{name}")
        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as it:
            it.seen, it.get = [], lambda: urllib.request.urlopen(f"http://127.0.0.1:{it.server_port}/a").status
            threading.Thread(target=it.serve_forever, args=[0.01]).start()
            yield it
            it.shutdown()
        note(f"-{name}")

    @pytest.fixture(scope="session")
    def server(): yield from serving("server")

    @pytest.fixture(scope="session")
    def other(): yield from serving("other")

    @pytest.fixture(autouse=True)
    def where(request):
        print("WHERE", request.session.items.index(request.node), request.node.name, socket.gethostname())
"""


def jails(done):
    """For each test in order, the number of the jail that it ran in."""
    names = [line.split()[2] for line in sorted(done.lines("WHERE"), key=lambda it: int(it.split()[0]))]
    return [list(dict.fromkeys(names)).index(it) for it in names]


def without_log(files):
    return files.keys() - {"events.log"}


def test_only_the_fixtures_tests_share_its_jail(agree):
    source = f"""{SERVER}
    def test_a(server): assert server.get() == 200 and server.seen == ["/a"]
    def test_b(): pass
    def test_c(other): assert other.get() == 200
    def test_d(): pass
    def test_e(server, tmp_path): assert server.seen == ["/a"]
    def test_ought_to_fail(server): assert server.seen == []
    """
    done = agree(source, read=without_log)
    assert done.words() == ["PASSED"] * 5 + ["FAILED"]
    assert jails(done) == [0, 1, 2, 3, 0, 0]
    assert done.lines("SHARED") == [
        "server holds a thread and a listening socket, so its 3 tests ran in one jail",
        "other holds a thread and a listening socket, so its 1 test ran in one jail",
    ]
    assert done.files["events.log"].count(b"+server") == done.files["events.log"].count(b"-server") == 2


def test_the_rest_cannot_see_each_others_side_effects(run_suite):
    source = f"""{SERVER}
    @pytest.mark.parametrize("turn", range(8))
    def test_it(turn, request):
        if turn in (1, 5): request.getfixturevalue("server").get()
        else: assert not os.path.exists("left") and not hasattr(os, "left")
        os.left = open("left", "w").close()

    def test_shares(server): os.left = open("left", "w").close()
    def test_fresh(): assert not os.path.exists("left") and not hasattr(os, "left")
    """
    assert set(run_suite(source, "--jail").words()) == {"PASSED"}


def test_two_fixtures_that_one_test_needs_share_from_the_start(agree):
    source = f"""{SERVER}
    def test_a(server): server.get()
    def test_b(other): other.get()
    def test_c(server, other): assert server.seen == other.seen == ["/a"]
    """
    assert jails(agree(source, read=without_log)) == [0, 0, 0]


@pytest.mark.guest
def test_a_kill_ends_a_shared_jail_and_the_next_test_gets_another(run_suite):
    source = f"""{SERVER}
    def test_a(server): server.get()
    @pytest.mark.jail(memory="100m")
    def test_b(server): assert server.seen; b"x" * (200 << 20)
    def test_c(server): assert server.seen == [] and server.get() == 200
    """
    done = run_suite(source, "--jail", "--jail-report=report.json")
    tests = json.loads(done.files["report.json"])["tests"]
    assert [(it["verdict"], it["shared"]) for it in tests] == [(it, "server") for it in ("ok", "oom", "ok")]
    assert done.words() == ["PASSED", "FAILED", "PASSED"]


def test_each_test_has_its_own_limits_usage_and_verdict(run_suite):
    source = f"""{SERVER}
    @pytest.fixture(scope="session")
    def slow(server):
        time.sleep(1.5)
        yield
        time.sleep(1.5)

    @pytest.mark.jail(timeout=1)
    def test_a(slow): pass
    @pytest.mark.jail(memory="400m")
    def test_b(server): b"x" * (200 << 20)
    def test_c(server): pass
    @pytest.mark.jail(memory="100m")
    def test_d(server): b"x" * (200 << 20)
    @pytest.mark.jail(timeout=1)
    def test_e(server): server.get(); time.sleep(30)
    @pytest.mark.jail(timeout=1)
    def test_f(server, slow): assert server.seen == [] and server.get() == 200
    """
    done = run_suite(source, "--jail", "--jail-report=report.json")
    tests = json.loads(done.files["report.json"])["tests"]
    assert [it["verdict"] for it in tests] == ["ok", "ok", "ok", "oom", "timeout", "ok"], done.output
    assert {it["shared"] for it in tests} == {"server"}
    assert tests[2]["usage"]["peak_memory_bytes"] < 100 << 20 < tests[1]["usage"]["peak_memory_bytes"]
    assert done.lines("SHARED")[0].endswith("6 tests ran in 3 jails, each with a set-up of its own")


def test_marked_and_unmarked_tests_take_turns_with_one_copy(agree):
    source = f"""{SERVER}
    TURNS = [pytest.param(n, marks=[pytest.mark.jail] * (n in (0, 2, 3))) for n in range(5)]
    @pytest.mark.parametrize("turn", TURNS)
    def test_it(server, turn): assert server.get() == 200 and server.seen
    """
    done = agree(source, modes=["-v"], read=without_log)
    assert jails(done) == [0, 1, 2, 2, 1]
    assert done.files["events.log"] == b"+server;-server;" * 5


def test_the_test_scope_gives_each_a_fresh_jail(run_suite):
    source = f"""{SERVER}
    @pytest.mark.parametrize("turn", range(3))
    def test_it(server, turn): assert server.get() == 200 and server.seen == ["/a"]
    """
    done = run_suite(source, "--jail-scope=test")
    assert (done.words(), jails(done), done.lines("SHARED")) == (["PASSED"] * 3, [0, 1, 2], [])
    assert done.files["events.log"] == b"+server;-server;" * 4


def test_each_module_has_the_live_fixture_in_its_jail(agree):
    tests = "def test_a(): pass\ndef test_b(server): assert server.get() == 200 and server.seen"
    files = {"conftest.py": SERVER, "test_one.py": tests, "test_two.py": tests}
    assert jails(agree(files, modes=["--jail-scope=module"], read=without_log)) == [0, 0, 1, 1]


TEARDOWNS = {
    "last": "def test_b(checked): pass",
    "in a fresh jail": "def test_b(): pass",
    "skipped": "@pytest.mark.skip\n    def test_b(checked): pass",
    "unjailed": "@pytest.mark.nojail\n    def test_b(): pass",
}


@pytest.mark.parametrize("last", TEARDOWNS)
def test_a_check_at_teardown_sees_what_tests_did(agree, last):
    source = f"""{SERVER}
    @pytest.fixture(scope="module")
    def checked(server):
        yield server
        print("checking")
        assert not server.seen, "a request was sent"

    def test_a(checked): checked.get()
    {TEARDOWNS[last]}
    """
    done = agree(source, modes=["--jail"], read=without_log)
    assert ("test_b", "ERROR") in done.outcomes
    assert "a request was sent" in done.output and "\nchecking\n" in done.output


def test_a_fixture_that_a_process_can_set_up_only_once(agree):
    source = """
    import threading, pytest
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)

    @pytest.fixture(scope="session")
    def worker():
        print("starting")
        thread.start()
        yield
        stop.set()

    @pytest.mark.parametrize("turn", range(2))
    def test_it(worker, turn): assert thread.is_alive()
    """
    assert agree(source).output.count("\nstarting\n") == 1


@pytest.mark.parametrize("asking", ["by a fixture", "by a parameter", "by a class"])
def test_a_fixture_that_is_asked_for_while_the_test_is_set_up(agree, asking):
    source = {
        "by a fixture": "@pytest.fixture\n    def it(request): return request.getfixturevalue('server')",
        "by a parameter": "@pytest.fixture(params=['server'])\n"
        "    def it(request): return request.getfixturevalue(request.param)",
        "by a class": "@pytest.fixture(scope='class')\n"
        "    def it(request): return request.getfixturevalue('server')",
    }[asking]
    tests = """
    class TestIt:
        def test_a(self, it): it.get()
        def test_b(self, it): assert it.seen == ["/a"]
    def test_c(): pass
    """
    done = agree(f"{SERVER}\n    {source}\n{tests}", read=without_log)
    assert jails(done) == [0, 0, 1] and done.files["events.log"].count(b"+") == 2


def test_parameters_and_narrower_fixtures_come_and_go_in_the_jail(agree):
    conftest = f"""{SERVER}
    @pytest.fixture(scope="module", params="ab")
    def letter(request, server):
        server.seen.append(request.param)
        yield request.param
        server.seen.remove(request.param)

    @pytest.fixture(scope="module", autouse=True)
    def name(request): return request.module.__name__
    """
    tests = """
    def test_fresh(name): assert name == __name__
    def test_it(server, letter, name): assert (server.seen, name) == ([letter], __name__)
    """
    done = agree({"conftest.py": conftest, "test_one.py": tests, "test_two.py": tests}, read=without_log)
    assert set(done.words()) == {"PASSED"} and done.files["events.log"].count(b"+") == 2


def test_a_variable_that_the_fixture_reads_goes_in_and_no_other(agree, run_suite):
    source = f"""{SERVER}
    @pytest.fixture(scope="session")
    def configured():
        assert os.environ["SERVICE_URL"] == "here" and dict(os.environ)
        yield from serving("configured")

    def test_it(configured): print("HAS", "UNRELATED" in list(os.environ))
    """
    done = agree(source, env={"SERVICE_URL": "here", "UNRELATED": "canary"}, read=without_log)
    assert done.lines("HAS") == ["False"]


def test_a_set_up_that_meets_a_killed_ones_leftovers_says_so(run_suite, tmp_path, caller):
    source = """
    import os, shutil, threading, pytest

    @pytest.fixture(scope="session")
    def it():
        CLEAR
        os.mkdir(f"{os.environ['STATE']}/table")
        threading.Thread(target=(stop := threading.Event()).wait).start()
        yield
        stop.set()
        os.rmdir(f"{os.environ['STATE']}/table")

    def test_a(it): os._exit(1)
    def test_b(it): pass
    """
    options = {"env": {"STATE": str(caller.own(tmp_path))}}
    done = run_suite(source.replace("CLEAR", ""), f"--jail-mounts={tmp_path}:rw", **options)
    assert done.words() == ["FAILED", "ERROR"] and "Fix: let the fixture clear that first" in done.output
    fixed = source.replace("CLEAR", "shutil.rmtree(f\"{os.environ['STATE']}/table\", ignore_errors=True)")
    assert run_suite(fixed, f"--jail-mounts={tmp_path}:rw", **options).words() == ["FAILED", "PASSED"]


@pytest.mark.parametrize("ending", ["assert 0", "pytest.exit('enough')", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("arguments", ["server", ""], ids=["in its jail", "in another"])
def test_a_run_that_stops_early_tears_the_fixture_down(agree, ending, arguments):
    source = f"""{SERVER}
    def test_a(server): pass
    def test_b({arguments}): {ending}
    def test_never(server): pass
    """
    done = agree(source, "-x", modes=["--jail"], read=without_log)
    assert done.files["events.log"] == b"+server;-server;" * 2


def test_a_rerun_after_a_kill_gets_the_fixture_anew(run_suite):
    source = f"""{SERVER}
    def test_it(server, request):
        assert server.get() == 200 and server.seen == ["/a"]
        if request.node.execution_count == 1: os._exit(1)
    """
    done = run_suite(source, "--jail", "--reruns=1", plugins=["pytest_rerunfailures"])
    assert "1 passed, 1 rerun" in done.output


def test_a_plugin_that_runs_the_protocol_itself(agree):
    """As flaky does, with a patch of pytest's runner that knows only the present test."""
    conftest = f"""{SERVER}
    from _pytest import runner

    def pytest_runtest_protocol(item, nextitem):
        real = runner.call_and_report
        runner.call_and_report = lambda it, *args, **options: {{item: real}}[it](it, *args, **options)
        try: return runner.runtestprotocol(item, nextitem=nextitem)
        finally: runner.call_and_report = real
    """
    tests = "def test_a(server): server.get()\ndef test_b(server): assert server.seen"
    assert agree({"conftest.py": conftest, "test_it.py": tests}, read=without_log).words() == ["PASSED"] * 2
