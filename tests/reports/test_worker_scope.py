"""``--jail-scope=worker``: whole xdist workers in jails."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.differential import compare

WORKER = "--jail-scope=worker"


def test_protocol_suites_give_plain_results(project):
    for name in ("fixtures", "hooks", "kinds", "results"):
        folder = Path(
            shutil.copytree(Path(__file__).parents[1] / "protocol/cases" / name, project.path / name)
        )
        compare(folder, "-n", "1", "--doctest-modules", modes=[WORKER], plugins=["xdist.plugin"])


def test_collection_and_fixtures_are_inside_and_each_worker_has_one_jail(project, caller):
    project.write(
        conftest="""
        import os
        os.environ["FROM_CONFTEST"] = "1"
        def pytest_sessionfinish(session):
            if hasattr(session.config, "workerinput"):
                session.config.workeroutput["host"] = (os.uname().nodename, os.getpid())
        def pytest_testnodedown(node):
            print("\\nworker in", *node.workeroutput["host"])
        """,
        test_it="""
        import http.server, os, threading, urllib.request, pytest
        open("at_import", "w").close()
        HOST = os.uname().nodename
        @pytest.fixture(scope="session")
        def url():
            with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
                threading.Thread(target=server.serve_forever, daemon=True).start()
                yield f"http://127.0.0.1:{server.server_port}/at_import"
                server.shutdown()
        @pytest.mark.parametrize("n", range(6))
        def test_it(n, url, tmp_path):
            assert HOST.startswith("jail-")
            assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status == 200
            assert (os.environ.get("FROM_CONFTEST"), os.environ.get("A_SECRET")) == ("1", None)
        """,
    )
    caller.own(project.path)
    done = project.run(WORKER, "-n2", "--jail-withhold=A_SECRET", env={"A_SECRET": "1"}, runner=caller.run)
    done.has("*= 6 passed in *", "DISCARDED worker gw1 - *: at_import")
    assert len({line for line in done.output.splitlines() if line.startswith("worker in jail-")}) == 2
    assert not (project.path / "at_import").exists()


def test_a_kill_during_collection_is_that_files_verdict(project):
    project.write(
        test_a="def test_a(): pass",
        test_bomb="print('importing')\nb'x' * (400 << 20)",
        test_exit="import os\nos._exit(0)",
        test_spin="while True: pass",
        test_syntax="def (",
        test_z="import os\ndef test_crash(): os.abort()\ndef test_z(): pass",
    )
    done = project.run(WORKER, "--jail-memory=150m", "--jail-cpu-time=2", "--junit-xml=junit.xml")
    assert done.results() == {
        "test_bomb.py": ("error", "oom"),
        "test_exit.py": ("error", "crashed"),
        "test_spin.py": ("error", "cpu-time"),
        "test_a": ("passed", "ok"),
        "test_crash": ("failed", "crashed"),
        "test_z": ("passed", "ok"),
    }
    done.has(
        "out of memory: limit 150 MiB, peak * MiB, during collection",
        "importing",
        "*= 1 failed, 2 passed, 4 errors in *",
    )


@pytest.mark.parametrize("dist", ["load", "loadgroup", "worksteal"])
def test_workers_are_replaced_as_often_as_it_takes(project, dist):
    project.write(
        conftest="""
        import os, random
        def pytest_collection_modifyitems(items):
            if os.path.exists("replaced"): random.shuffle(items)
        def pytest_jail_finished(outcome):
            if outcome.verdict != "ok": open("replaced", "w").close()
        """,
        test_it="""
        import os, pytest
        @pytest.mark.xdist_group("all")
        @pytest.mark.parametrize("n", range(20))
        def test_it(n):
            if n % 2: os._exit(0)
        """,
    )
    done = project.run(WORKER, "-n2", f"--dist={dist}")
    verdicts = {name.partition("@")[0]: test["verdict"] for name, test in done.tests.items()}
    assert verdicts == {f"test_it[{n}]": "crashed" if n % 2 else "ok" for n in range(20)}


@pytest.mark.guest
def test_a_lower_memory_limit_is_not_spent_on_what_earlier_tests_left(project):
    project.write(
        test_it="""
        import subprocess, sys, pytest
        held = []
        def test_hoard(): held.append(b"x" * (200 << 20))
        @pytest.mark.jail(memory="128m")
        def test_small(): pass
        @pytest.mark.jail(memory="128m")
        def test_child(): subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"])
        def test_large_again(): b"x" * (200 << 20)
        """
    )
    assert [verdict for _, verdict in project.run(WORKER).results().values()] == ["ok", "ok", "oom", "ok"]


def test_coverage_cache_and_logs_come_out(project):
    project.write(
        measured="""\
        def sign(x):
            if x < 0:
                return -1
            if x:
                return 1
            return 0
        """,
        test_it="""
        import logging, os, pytest, measured
        attempts = []
        def test_one(cache):
            cache.set("mine/runs", cache.get("mine/runs", 0) + 1)
            logging.warning("for the file")
            assert measured.sign(1) == 1
        @pytest.mark.flaky(reruns=1)
        def test_flaky():
            attempts.append(1)
            assert len(attempts) == 2
        def test_fails():
            if os.uname().nodename.startswith("jail-"): os.abort()
            assert False
        def test_two(): assert measured.sign(-1) == -1
        """,
    )
    plugins = ["pytest_cov.plugin", "pytest_rerunfailures"]
    options = ["--cov=measured", "--cov-branch", "--cov-report=json", "--log-file=log"]
    covered = []
    for mode in ([], [WORKER]):
        project.run(*options, *mode, plugins=plugins).has("*1 failed, 3 passed, 1 rerun*")
        covered.append(json.loads((project.path / "coverage.json").read_text())["files"]["measured.py"])
        assert (project.path / "log").read_text().count("for the file") == 1
    assert covered[0] == covered[1]
    assert covered[0]["missing_lines"] == [6]
    assert (project.path / ".pytest_cache/v/mine/runs").read_text() == "2"
    assert list(project.run(WORKER, "--lf", plugins=plugins).tests) == ["test_fails"]


def test_what_a_worker_says_is_checked(project):
    project.write(
        conftest="def pytest_testnodedown(node): print(f'\\n{sorted(node.workeroutput)}')",
        canary="open('imported_outside', 'w').close()\nclass Trap(Warning): pass",
        test_it=r"""
        import collections, gc, warnings, pytest
        from pytest_jail.plugin.channel import messages as m
        from pytest_jail.plugin.channel.link import Link
        gc.unfreeze()
        [link] = [it for it in gc.get_objects() if isinstance(it, Link)]
        PASS = {"outcome": "passed", "when": "call", "longrepr": None}
        deep = []
        for _ in range(200): deep = [deep]
        MESSAGES = {
            "unknown": collections.namedtuple("Judge", "outcome")(True),
            "another scope's": m.ReadLine(1),
            "early": m.Finished(),
            "collection": m.Items([["other", None, {"network": "host"}]]),
            "outcome": m.Report(PASS | {"outcome": "great"}),
            "nan": m.Report(PASS | {"duration": float("nan")}),
            "deep": m.Report(PASS | {"mine": deep}),
            "subtest": m.Report(PASS | {"_report_type": "SubTestReport"}),
            "location": m.Started(7, []),
        }
        @pytest.mark.parametrize("name", MESSAGES)
        def test_bad(name): link.send(MESSAGES[name])
        def test_junk(): link.channel.socket.sendall(b"\xff" * 64)
        def test_forged():
            link.send(m.Report(PASS | {"nodeid": "test_other", "jail": {"verdict": "ok"}}))
            link.channel.send(b"\xc1")
        def test_warning():
            warnings.warn(type("Trap", (Warning,), {"__module__": "canary"})("look \x1b[2J"))
        def test_output(request):
            request.config.workeroutput.update(cov_worker_data="x", jail={"discarded": 7}, mine=(1, 2))
        """,
    )
    done = project.run(WORKER, "-p", "no:cacheprovider", env={"PYTHONPATH": str(project.path)})
    results = done.results()
    assert [results.pop("test_warning"), results.pop("test_output")] == [("passed", "ok")] * 2
    assert (len(results), {verdict for _, verdict in results.values()}) == (11, {"crashed"})
    assert "passed" not in {outcome for outcome, _ in results.values()}
    assert "['exitstatus', 'jail', 'mine', 'shouldfail', 'shouldstop']" in done.output
    done.has(r"*Trap: *look \x1b?2J")
    assert done.code == pytest.ExitCode.TESTS_FAILED
    assert not (project.path / "imported_outside").exists()


@pytest.mark.parametrize(
    ("options", "code", "line"),
    [
        ("--collect-only", 0, "test_it.py::test_b"),
        ("-n0 -k test_b", 0, "*= 1 passed in *"),
        ("-x", 2, "*= 1 failed in *"),
        ("--fixtures", 4, "ERROR: these options would import the tests outside*"),
        ("--pdb", 4, "ERROR: a jailed worker has no terminal*"),
        ("test_it.py::test_missing", 4, "ERROR: not found: *test_missing"),
    ],
)
def test_no_option_imports_the_tests_outside(project, options, code, line):
    project.write(test_it="open('outside', 'w').close()\ndef test_a(): assert False\ndef test_b(): pass")
    done = project.run(WORKER, *options.split(), report=False)
    done.has(line)
    assert done.code == code
    assert not (project.path / "outside").exists()


ASKS_FOR_ITS_OUTPUT = """
def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["mine"] = "ended"
def pytest_testnodedown(node):
    print("\\nthe worker", node.workeroutput["mine"] if hasattr(node, "workeroutput") else "crashed")
"""


@pytest.mark.parametrize(
    ("test", "options", "told", "result"),
    [
        ("def test_a(): pass\ndef test_b(): os._exit(1)", [], "ended", "1 failed, 1 passed"),
        ("def test_a(): os._exit(1)", ["-x"], "ended", "1 failed"),
        ("def test_a(): os._exit(1)", ["-n2"], "ended", "1 failed"),
        ("def test_a(pytestconfig): pytestconfig.add_cleanup(os.abort)", [], "crashed", "1 passed, 1 error"),
        ("def test_a(): pass", ["--jail-memory=1m"], "crashed", "1 error"),
    ],
)
def test_plugins_get_a_workers_whole_output_or_none(project, test, options, told, result):
    project.write(conftest=ASKS_FOR_ITS_OUTPUT, test_it=f"import os\n{test}")
    done = project.run(WORKER, *options, plugins=["pytest_metadata.plugin"])
    done.has(f"the worker {told}", f"*= {result} in *")
    assert "INTERNALERROR" not in done.output
    assert ("OOM-KILLED" in done.output) is ("--jail-memory=1m" in options)


def test_a_kill_has_its_phase_though_a_plugin_holds_the_reports_back(project):
    project.write(
        test_it="""
        import os, subprocess, sys, time, pytest
        pytestmark = pytest.mark.flaky(reruns=1)
        attempts = []
        @pytest.fixture
        def dies_early(): os._exit(1)
        @pytest.fixture
        def dies_late():
            yield
            os._exit(1)
        @pytest.fixture
        def dies_again():
            attempts.append(print("set up"))
            if len(attempts) == 2: os._exit(1)
        @pytest.fixture
        def lingers():
            yield
            time.sleep(0.3)
        def test_setup(dies_early): pass
        def test_call(): os._exit(1)
        def test_teardown(dies_late): pass
        def test_second_setup(dies_again): assert False
        def test_second_call():
            attempts.append(1)
            assert len(attempts) == 2
            os._exit(1)
        def test_child(lingers): subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"])
        def test_prints():
            print("said once")
            assert False
        """
    )
    done = project.run(WORKER, "--jail-memory=200m", "-vv", "-rfE", plugins=["pytest_rerunfailures"])
    phases = dict(re.findall(r"::test_(\w+) - .*, during (\w+)", done.output))
    assert phases == {
        **dict.fromkeys(["setup", "second_setup"], "setup"),
        **dict.fromkeys(["call", "second_call", "child"], "call"),
        "teardown": "teardown",
    }
    done.has("*- Captured stdout call -*", "said once", "*= 4 failed, 1 passed, 3 errors, 3 rerun in *")
