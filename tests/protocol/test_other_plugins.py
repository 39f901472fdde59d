"""Coverage, reruns and watchdogs work as ever, and no plugin gets a jailed test out of its jail."""

import sys

import pytest
from coverage import CoverageData
from support.differential import compare, run, write

MEASURED = {
    "library": """
        def sign(number):
            if number < 0:
                return -1
            if number > 0:
                return 1
            return 0

        def in_a_subprocess():
            return 1

        def never():
            return 1
    """,
    "late": "VALUE = 1",
    "test_it": """
        import subprocess, sys, threading
        import library, pytest

        @pytest.fixture(scope="module")
        def wide():
            yield library.sign(1)

        @pytest.fixture
        def narrow():
            yield
            import late

        def test_negative(wide, narrow):
            assert library.sign(-1) == 1

        def test_thread():
            thread = threading.Thread(target=library.sign, args=[0])
            thread.start()
            thread.join()

        @pytest.mark.parametrize("number", range(6))
        def test_stretch(number):
            if number == 5:
                library.sign(number)

        def test_subprocess():
            subprocess.run([sys.executable, "-c", "import library; library.in_a_subprocess()"], check=True)
    """,
}


def measured(project):
    data = CoverageData(str(project / ".coverage"))
    data.read()
    files = data.measured_files()
    lines = {name: {line: sorted(it) for line, it in data.contexts_by_lineno(name).items()} for name in files}
    return lines, {name: sorted(data.arcs(name) or ()) for name in files}


@pytest.mark.parametrize(
    ("options", "prefix", "settings"),
    [
        ("--cov=. --cov-branch --cov-context=test", "", "core = ctrace"),  # the default has no contexts
        ("--cov=. -n 2", "", "patch = subprocess"),
        ("", "-m coverage run --source=. --branch", "dynamic_context = test_function\nrelative_files = true"),
    ],
)
def test_coverage(project, options, prefix, settings):
    write(project, **MEASURED)
    (project / ".coveragerc").write_text(f"[run]\n{settings}")
    results = []
    for mode in ([], ["--jail"], ["--jail-scope=module"]):
        plugins = ["pytest_cov.plugin", "xdist.plugin"] if options else []
        run(project, *options.split(), *mode, plugins=plugins, python=[sys.executable, *prefix.split()])
        results.append(measured(project))
    [library] = [lines for name, lines in results[0][0].items() if name.endswith("library.py")]
    assert {4, 6, 7} <= set(library) and 13 not in library and (10 in library) == ("subprocess" in settings)
    assert results[1] == results[0]
    assert results[2] == results[0]


def test_each_rerun_has_a_fresh_jail(project):
    source = """
        import os, socket, pytest

        @pytest.fixture(scope="module")
        def wide():
            print("wide", "up")

        def test_it(wide, request):
            assert not os.path.exists("/tmp/earlier")
            open("/tmp/earlier", "w").close()
            print(socket.gethostname())
            if request.node.execution_count == 1:
                os.abort()
            assert request.node.execution_count == 3
    """
    result = run(write(project, test_it=source), "--jail", "--reruns=2", plugins=["pytest_rerunfailures"])
    calls = [report for report in result.reports if report["when"] == "call"]
    assert [report["outcome"] for report in calls] == ["rerun", "rerun", "passed"]
    printed = [text for title, text in calls[-1]["sections"] if "stdout" in title]
    assert printed.count("wide up\n") == 1
    assert len({text for text in printed if text.startswith("jail-")}) == 3


def test_reruns_go_by_the_exception(project):
    source = """
        import pytest

        @pytest.mark.flaky(reruns=1, only_rerun=[LookupError, "ValueError: again"])
        @pytest.mark.parametrize("error", [(KeyError, ""), (ValueError, "again"), (ValueError, "never")])
        def test_it(error):
            raise error[0](error[1])
    """
    plain = compare(write(project, test_it=source), plugins=["pytest_rerunfailures"], modes=["--jail"])
    assert "3 failed, 2 rerun" in plain.output


def test_watchdogs_fail_one_test(project):
    source = """
        import time, pytest

        @pytest.mark.timeout(0.5)
        def test_signal(): time.sleep(60)

        @pytest.mark.timeout(0.5, func_only=True)
        def test_function_only(): time.sleep(60)

        @pytest.mark.timeout(0.5, method="thread")
        def test_thread(): time.sleep(60)

        def test_slow(): time.sleep(1.5)
    """
    options = ["--jail", "-o", "faulthandler_timeout=1"]
    result = run(write(project, test_it=source), *options, plugins=["pytest_timeout"])
    assert list(result.outcomes().values()) == ["failed", "failed", "failed", "passed"]
    assert "Timeout (>0.5s)" in result.report("test_signal")["longrepr"]
    assert "Timeout (>0.5s)" in result.report("test_function_only")["longrepr"]
    assert "in test_slow" in result.output


def test_a_conftests_own_watchdog_does_not_hang_the_jail(project):
    conftest = """
        import faulthandler

        def pytest_configure(): faulthandler.dump_traceback_later(600, exit=True)
    """
    source = """
        import faulthandler, time, pytest

        # First, because pytest cancels the conftest's watchdog at the first failure.
        def test_arms_its_own(tmp_path):
            faulthandler.dump_traceback_later(0.01, file=(file := open(tmp_path / "dump", "w")))
            while "test_arms_its_own" not in (tmp_path / "dump").read_text():
                time.sleep(0.01)
            faulthandler.cancel_dump_traceback_later()
            file.close()

        @pytest.mark.parametrize("turn", range(6))
        def test_fails(turn): assert turn < 5
    """
    result = run(write(project, conftest=conftest, test_it=source), "--jail-timeout=30")
    assert set(result.verdicts().values()) == {"ok"}, result.output
    assert list(result.outcomes().values()) == [*["passed"] * 6, "failed"]


def test_pyfakefs_in_a_wide_fixture(project):
    source = """
        import os, pytest

        @pytest.fixture(scope="module")
        def files(fs_module): fs_module.create_file("/made/up", contents="text")

        @pytest.mark.parametrize("turn", range(6))
        def test_it(files, turn):
            assert open("/made/up").read() == "text" and not os.path.exists("/usr")
            print(turn)
            assert turn != 3
    """
    plugins = ["pyfakefs.pytest_plugin"]
    plain = compare(
        write(project, test_it=source), "-rA", plugins=plugins, modes=["--jail-scope=module", "--jail"]
    )
    assert list(plain.outcomes().values()).count("passed") == 5


ESCAPES = {
    "protocol": "runtestprotocol(item, nextitem=nextitem); return True",
    "no setup": "call_and_report(item, 'call'); return True",
    "runtest": "call_and_report(item, 'setup'); attempt(item); return True",
}


@pytest.mark.parametrize("way", ESCAPES)
def test_no_plugin_runs_a_jailed_test_outside(project, way):
    conftest = f"""
        import pytest
        from _pytest.runner import call_and_report, runtestprotocol

        def attempt(item):
            print(pytest.CallInfo.from_call(item.runtest, "call").excinfo.value)

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_protocol(item, nextitem):
            {ESCAPES[way]}
    """
    write(project, conftest=conftest, test_it="def test_it(): open('ran', 'w').close()")
    result = run(project, "--jail")
    assert not (project / "ran").exists()
    assert ("1 passed" if way == "protocol" else "outside its jail") in result.output
    if way == "protocol":
        run(project)
        assert (project / "ran").exists()


def test_a_pytest_whose_private_api_has_moved(project):
    conftest = """
        import _pytest.capture
        del _pytest.capture.FDCaptureBase
    """
    write(project, conftest=conftest, test_it="import pytest\n@pytest.mark.jail\ndef test_it(): pass")
    result = run(project)
    assert result.exit_code == pytest.ExitCode.USAGE_ERROR
    assert result.output.count("pytest-jail cannot jail tests on pytest") == 1
    assert "FDCaptureBase.targetfd_save" in result.output
    assert result.reports == []


def test_pytester_sees_the_reports_of_a_run_in_its_own_process(project):
    inner = """
        import os, pytest

        @pytest.mark.parametrize("turn", range(6))
        def test_it(turn): assert os.getpid() < 10 and turn
    """
    outer = """
        def test_outer(pytester, request):
            inner = request.config.rootpath / "inner.py"
            pytester.inline_run("-p", "jail", "--jail", inner).assertoutcome(passed=5, failed=1)
    """
    result = run(write(project, inner=inner, test_outer=outer), plugins=["pytester"])
    assert result.outcomes() == {"test_outer": "passed"}, result.output
