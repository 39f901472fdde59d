"""Flags and ini keys, as people write them."""

import re
import subprocess
import sys

import pytest

from pytest_jail.plugin.config.options import jails_every_test, jails_workers, run_settings
from pytest_jail.settings import FOR_TESTS, Settings
from pytest_jail.values import Mount

FILES = {
    "clean": (
        "pytest.ini",
        "[pytest]\njail_memory = 256m\njail_timeout = 10\njail_env =\n  A=1\n  B=x y\n"
        "jail_mounts = data:/data\n",
    ),
    "windows": (
        "tox.ini",
        "[pytest]\r\njail_memory=256 MB\r\njail_timeout=10s\r\njail_env=\r\n\tA=1\r\n\tB=x y\r\n"
        "jail_mounts=./data/:/data\r\njail_cpus=\r\n",
    ),
    "comments": (
        "setup.cfg",
        "[tool:pytest]\njail_memory = 256m  # plenty\njail_timeout = 10 ; seconds\n"
        "jail_env =\n  A = 1  # one\n  # C=3\n  B = x y\njail_mounts =\n  data:/data  # read-only\n",
    ),
    "quoted": (
        "pytest.ini",
        '[pytest]\njail_memory = "256m"\njail_timeout = \'10\'\njail_env = {"A": "1", "B": "x y"}\n'
        'jail_mounts = ["data:/data"]\n',
    ),
    "ini_options": (
        "pyproject.toml",
        "[tool.pytest.ini_options]\njail_memory = 268435456\njail_timeout = 10.0\n"
        'jail_env = {A = 1, B = "x y"}\n'
        'jail_mounts = ["data:/data"]\n',
    ),
    "native": (
        "pyproject.toml",
        '[tool.pytest]\njail_memory = "256m"\njail_timeout = 10\njail_mounts = "data:/data"\n'
        '[tool.pytest.jail_env]\nA = "1"\nB = "x y"\n',
    ),
}


@pytest.mark.parametrize("form", FILES)
def test_every_form_of_file_gives_the_same_settings(pytester, monkeypatch, form):
    name, text = FILES[form]
    (pytester.path / name).write_bytes(text.encode())
    data = pytester.mkdir("data")
    monkeypatch.chdir(pytester.mkdir("below"))
    config = pytester.parseconfig()
    assert run_settings(config) == Settings(
        memory=256 << 20, timeout=10, env=(("A", "1"), ("B", "x y")), mounts=(Mount(str(data), "/data"),)
    )
    assert not jails_every_test(config)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A=1 B=2", {"A": "1", "B": "2"}),
        ('A="x y" B=', {"A": "x y", "B": ""}),
        ("OPTIONS=-Xmx1g -Dname=value", {"OPTIONS": "-Xmx1g -Dname=value"}),
        ('DSN="host=db port=5432"', {"DSN": "host=db port=5432"}),
        ("A = it's", {"A": "it's"}),
        ("DSN=host=db port=5432", None),
        ("A=1, B=2", None),
        ("A=x y B=2", None),
    ],
)
def test_several_variables_on_one_line(pytester, line, expected):
    pytester.makeini(f"[pytest]\njail_env = {line}\njail_sysctl = kernel.msgmax=1 kernel.msgmni=2")
    if expected is None:
        with pytest.raises(pytest.UsageError, match="one NAME=VALUE on each line"):
            run_settings(pytester.parseconfig())
    else:
        settings = run_settings(pytester.parseconfig())
        assert (dict(settings.env), len(settings.sysctl)) == (expected, 2)


@pytest.mark.parametrize(
    ("name", "section"),
    [
        *(("pyproject.toml", it) for it in ("tool.pytest-jail", "tool.pytest_jail.env", "tool.jail")),
        ("pyproject.toml", 'tool."pytest-jail"'),
        ("setup.cfg", "tool:pytest-jail"),
        ("tox.ini", "pytest-jail"),
        ("pytest.ini", "jail"),
    ],
)
def test_a_section_of_our_own_is_refused(pytester, name, section):
    (pytester.path / "pytest.ini").touch()
    (pytester.path / name).write_text(f'[{section}]\nmemory = "64m"\n')
    with pytest.raises(pytest.UsageError, match=r"is not read.*jail_memory = "):
        pytester.parseconfigure()
    (pytester.path / name).write_text('[tool.jailer]\nmemory = "64m"\n')
    assert run_settings(pytester.parseconfigure()) == Settings()


def test_flags_outrank_overrides_which_outrank_the_file(pytester, monkeypatch):
    pytester.makeini("[pytest]\njail_memory=1g\njail_pids=5\njail_cpus=2\njail_rootfs=gone")
    monkeypatch.chdir(pytester.mkdir("below"))
    root = pytester.mkdir("below/root")
    config = pytester.parseconfig(
        *("--jail-memory=64m", "--jail-env=A=1", "--jail-env=B=2"),
        *("-o", "jail_memory=2g", "-o", "jail_pids=7", "-o", "jail_rootfs=root"),
    )
    assert run_settings(config) == Settings(
        memory=64 << 20, pids=7, cpus=2, rootfs=str(root), env=(("A", "1"), ("B", "2"))
    )


@pytest.mark.parametrize(
    ("args", "tests", "workers"),
    [
        ([], False, False),
        (["--jail"], True, False),
        (["--jail-cpu-time=3"], True, False),
        (["--jail-report=x.json", "--jail-usage=3", "--jail-keep=kept"], False, False),
        (["-o", "jail_scope=worker"], False, False),
        (["-o", "jail_scope=worker", "--jail"], True, True),
        (["--jail-scope=worker"], True, True),
    ],
)
def test_what_implies_jail(pytester, args, tests, workers):
    config = pytester.parseconfig(*args)
    assert (jails_every_test(config), jails_workers(config)) == (tests, workers)


@pytest.mark.parametrize(
    ("args", "ini", "message"),
    [
        (["--jail-memory=lots"], "", "--jail-memory: memory='lots': expected a size*"),
        (["--jail-timeout=0"], "", "--jail-timeout: timeout='0': must be above zero"),
        (["--jail-rootfs=nowhere"], "", "--jail-rootfs: rootfs='nowhere': */nowhere does not exist"),
        (["--jail-memroy=1g"], "", "unknown flag --jail-memroy; did you mean '--jail-memory'?"),
        (["--jail-usage=all"], "", "--jail-usage=all: expected how many*"),
        (["--jail-report=."], "", "--jail-report: * is a directory*"),
        (["--jail-report=tox.ini/x"], "", "--jail-report: cannot write *"),
        (["--jail-keep=tox.ini"], "", "--jail-keep: * is not a directory"),
        (["-o", "jail_pids=-1"], "", "-o: pids='-1': expected a whole number*"),
        ([], "jail_memory = lots", "*tox.ini: memory='lots': expected a size*"),
        ([], "jail_memroy = 1g", "*tox.ini: unknown key 'jail_memroy'; did you mean 'jail_memory'?"),
        ([], "jail-cpu-time = 1", "*tox.ini: unknown key 'jail-cpu-time'; did you mean 'jail_cpu_time'?"),
        ([], "jail_report = x", "*tox.ini: unknown key 'jail_report'; put --jail-report in addopts"),
        ([], "jail = true", "*tox.ini: unknown key 'jail'; put --jail in addopts"),
    ],
)
def test_bad_input_is_a_usage_error(pytester, args, ini, message):
    pytester.makeini(f"[pytest]\n{ini}")
    pytester.makepyfile("def test_never(): open('ran', 'w').close()")
    result = pytester.runpytest_inprocess(*args)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])
    assert not (pytester.path / "ran").exists()


def test_another_plugin_may_own_a_name_that_starts_with_jail(pytester):
    pytester.makeini("[pytest]\njail_warden = 1")
    pytester.makeconftest("""
        def pytest_addoption(parser):
            parser.addini("jail_warden", "")
            parser.addoption("--jail-warden")
    """)
    assert pytester.runpytest_inprocess("--jail-warden=1").ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_help_lists_a_flag_and_a_key_for_each_setting(pytester):
    text = pytester.runpytest_inprocess("--help").stdout.str()
    assert [name for name in FOR_TESTS if not re.search(f"--jail-{name.replace('_', '-')}[= ]", text)] == []
    assert [name for name in FOR_TESTS if f"jail_{name} (" not in text] == []


def test_an_unused_plugin_loads_no_sandbox_and_prints_nothing(pytester):
    pytester.makepyfile("""
        import sys
        def test_modules():
            heavy = ("pytest_jail.sandbox", "pytest_jail.native", "pytest_jail.plugin.report", "cffi")
            assert [name for name in sys.modules if name.startswith(heavy)] == []
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("jail*")


def test_without_linux_a_jailed_test_is_an_error_and_the_rest_run(pytester):
    pytester.makeconftest("""
        import sys, pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_collection():
            sys.platform = "darwin"
            return (yield)
        def pytest_unconfigure():
            assert "pytest_jail.native" not in sys.modules
    """)
    pytester.makepyfile("""
        import pytest
        @pytest.fixture
        def act(): open("ran", "w").close()
        def test_plain(): pass
        @pytest.mark.jail
        @pytest.mark.xfail
        def test_jailed(act): pass
        @pytest.mark.jail
        @pytest.mark.skip
        def test_skipped(): pass
    """)
    # Hypothesis would look for the build settings of the platform that this pretends to be.
    argv = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert "1 passed, 1 skipped, 1 error" in done.stdout
    assert "pytest-jail needs Linux, and this is darwin" in done.stdout
    assert "AssertionError" not in done.stderr
    assert not (pytester.path / "ran").exists()
