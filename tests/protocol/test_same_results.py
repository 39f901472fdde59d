"""Suites that have never heard of jails give plain pytest's results, jailed whole or in part."""

import pytest
from support import differential
from support.differential import compare, run, write

XDIST = ["xdist.plugin"]
ALL = ("-rA", "-o", "junit_logging=all", "-o", "junit_family=legacy")


def test_fixtures(case):
    plain = compare(case("fixtures"), *ALL)
    outcomes = plain.outcomes()
    assert {word for name, word in outcomes.items() if "TestWideResources" in name} == {"passed"}
    assert "fixture\ntest 0\ntest 1\ntest 2\n" in plain.output


@pytest.mark.parametrize(
    "options", ["--setup-show -s", "--setup-only", "--capture=sys -v", "--log-cli-level=INFO"]
)
def test_fixtures_under_options(case, options):
    # Output that is shown at once includes that of a live fixture's trial.
    compare(case("fixtures"), *options.split(), "--ignore=test_live.py", modes=["--jail"])


def test_fixtures_in_a_module_jail(case):
    compare(case("fixtures"), *ALL, "--ignore=package", modes=["--jail-scope=module"])


def test_kinds_of_test(case):
    plain = compare(
        case("kinds"), *ALL, "--doctest-modules", modes=["--jail", "--mark-alternate", "--jail-scope=module"]
    )
    assert plain.outcomes()["TestCase::test_subtests"] == "failed"


def test_results(case):
    plain = compare(case("results"), *ALL, modes=["--jail", "--mark-alternate", "--jail-scope=module"])
    assert {"passed", "failed", "skipped", "xfailed"} == set(plain.outcomes().values())
    assert len(plain.warnings) >= 6


@pytest.mark.parametrize(
    "options",
    [
        "-W error --tb=short",
        "--color=yes -vv",
        "--capture=tee-sys --tb=line",
        "--maxfail=2 --showlocals",
        "-p no:logging -s",
    ],
)
def test_results_under_options(case, options):
    # A jail writes each line at once, so that a kill loses none. Plain pytest must too, to keep that order.
    compare(case("results"), *options.split(), modes=["--jail"], env={"PYTHONUNBUFFERED": "1"})


def test_what_a_test_has_patched_does_not_spoil_its_report(project):
    source = """
        import os, sys, pytest
        from unittest import mock

        PATCHES = [(sys, "modules", {}), *((os.path, it, mock.Mock()) for it in ("abspath", "lexists"))]

        @pytest.mark.parametrize("patch", PATCHES)
        def test_passes(monkeypatch, patch):
            monkeypatch.setattr(*patch)

        @pytest.mark.parametrize("name", ["dirname", "lexists"])
        def test_fails(monkeypatch, name):
            monkeypatch.setattr(os.path, name, None)
            open("/no/such/file")
    """
    plain = compare(write(project, test_it=source), modes=["--jail"])
    assert list(plain.outcomes().values()) == ["passed"] * 3 + ["failed"] * 2


@pytest.mark.parametrize("mode", ["--jail", "--jail -n1", "--jail-scope=module", "--jail-scope=worker"])
def test_a_test_can_recurse_as_deep_as_ever(project, mode):
    source = """
        import sys, pytest

        def room(depth=1):
            try:
                return room(depth + 1)
            except RecursionError:
                return depth

        @pytest.mark.parametrize("turn", range(14))
        def test_it(turn):
            print(sys.getrecursionlimit(), room(), end=" ")
            sys.setrecursionlimit(500)
            print(sys.getrecursionlimit())
            sys.setrecursionlimit(1000)
    """

    def measure(*arguments):
        reports = run(write(project, test_it=source), *arguments, plugins=XDIST).reports
        return [list(map(int, it["sections"][0][1].split())) for it in reports if it["when"] == "call"]

    [_, usual, _], *_ = measure()
    found = measure(*mode.split())
    for limit, room, own_limit in found[: 1 if "scope" in mode else None]:  # a limit that is set stays set
        assert (limit, own_limit) == (1000, 500)
        assert usual <= room < 1000


def test_what_a_wide_fixture_prints_into_a_pipe_appears_once(project):
    fixture = "import pytest\n@pytest.fixture(scope='module')\ndef wide(): print('once')\n"
    write(project, test_it=fixture + "def test_it(wide): pass")
    assert compare(project, "-s", modes=["--jail"]).output.count("once") == 1


def test_conftest_hooks(case):
    plain = compare(case("hooks"), *ALL)
    assert plain.outcomes()["TestSteps::test_second"] == "xfailed"


def test_two_workers(case):
    case("results")
    compare(case("kinds"), "-n", "2", "--dist=loadfile", "--doctest-modules", plugins=XDIST)


def test_plugins(case):
    plugins = ["pytest_asyncio.plugin", "anyio.pytest_plugin", "_hypothesis_pytestplugin", "pytest_mock"]
    plugins += ["pytest_randomly", "pytest_metadata.plugin", "pytest_html.plugin", "pytest_html.fixtures"]
    project = case("plugins")
    options = ["--randomly-seed=1", "--html=report.html", "-o", "asyncio_default_fixture_loop_scope=function"]
    plain = compare(project, *options, "-rA", plugins=plugins, modes=["--jail"])
    assert sorted(name for name, word in plain.outcomes().items() if word != "passed") == [
        "test_asyncio[0]",
        "test_hypothesis[3]",
    ]
    assert (project / "report.html").read_text().count("https://example.org/1") == 2  # the data and its link


@pytest.mark.parametrize(
    "ending",
    [
        "pytest.exit('enough', returncode=7)",
        "raise KeyboardInterrupt",
        "request.session.shouldstop = 'no more'",
    ],
)
def test_ending_the_run(project, ending):
    source = f"""
        import pytest

        def test_first(): pass
        def test_ends(request): {ending}
        def test_never(): pass
    """
    plain = compare(write(project, test_it=source), modes=["--jail"], output="Keyboard" not in ending)
    assert "test_never" not in plain.outcomes()


def test_exit_first_within_subtests(case):
    compare(case("kinds"), "-x", "test_subtests.py", modes=["--jail"])


def test_last_failed_stepwise_and_durations(project):
    source = """
        import time

        def test_slow(): time.sleep(0.2)
        def test_bad(): assert 0
        def test_good(): pass
    """
    write(project, test_it=source)
    first = run(project, "--jail", "--sw", "--durations=0", "--durations-min=0.2")
    assert first.outcomes() == {"test_slow": "passed", "test_bad": "failed"}
    assert "call     test_it.py::test_slow" in first.output
    assert run(project, "--jail", "--sw").outcomes() == {"test_bad": "failed"}
    assert run(project, "--jail", "--lf").outcomes() == {"test_bad": "failed"}


def test_log_file(case):
    project = case("fixtures")
    logs = []
    for mode in ([], ["--jail"]):
        run(project, "package", "--log-file=log.txt", *mode)
        logs.append((project / "log.txt").read_text())
    assert "down function" in logs[0]
    assert logs[1] == logs[0]


def test_builtin_fixtures_and_processes_for_each_caller(case, caller):
    case("kinds")
    project = caller.own(case("fixtures"))
    argv = differential.command("--jail", "-q", "test_builtin.py", "test_processes.py")
    done = caller.run(argv, cwd=project, env=differential.environment())
    assert done.returncode == 0, done.stdout


def test_subinterpreters(project):
    source = """
        import pytest
        from concurrent import interpreters

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            other = interpreters.create()
            other.exec("import json, pathlib; open(json.__file__).close()")
            other.close()
    """
    compare(write(project, test_it=source), modes=["--jail", "--jail-scope=module"])
