"""``--jail-python``: the tests run in Debian's Python, in a root that has nothing else."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import differential
from support.differential import command, environment, write

#: Python 3.14 and later refuse this.
OLD_SYNTAX = "annotated: (walrus := 1) = 2"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n")
    return folder


@pytest.fixture
def run(project, python_root, cache):
    def run(*words, status=0, root=python_root, python="python3", **variables):
        flags = [*[f"--jail-rootfs={root}"] * bool(root), *[f"--jail-python={python}"] * bool(python)]
        argv = command(*flags, *words, plugins=["xdist"])
        env = environment(XDG_CACHE_HOME=cache, **variables)
        done = subprocess.run(argv, cwd=project, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_suite_runs_there_and_goes_on_after_each_kill(caller, python_root, project, workers):
    with pytest.raises(SyntaxError):
        compile(OLD_SYNTAX, "", "exec")
    write(
        project,
        conftest=f"""
        {OLD_SYNTAX}
        def pytest_addoption(parser):
            parser.addoption("--flavour")
            parser.addini("mine", "")
        """,
        test_it=f"""
        import ctypes, importlib.util, os, subprocess, sys, time, pytest
        {OLD_SYNTAX}
        @pytest.mark.jail(memory="100m")
        def test_oom():
            print("last words")
            held = [b"x" * 2**20 for _ in range(500)]
        @pytest.mark.jail(timeout=0.3)
        def test_timeout(): time.sleep(60)
        def test_crash(): ctypes.string_at(0)
        def test_wrong(): assert [1, 2] == [1, 3]
        def test_where(pytestconfig):
            assert sys.version_info < {sys.version_info[:2]} and sys.executable == "/usr/bin/python3"
            assert open("/etc/os-release").read() == "ID=busybox\\n"
            assert (pytestconfig.getoption("flavour"), pytestconfig.getini("mine")) == ("sweet", "1")
            assert subprocess.check_output(["python3", "-m", "pytest", "--version"]).startswith(b"pytest 9")
        def test_nothing_compiled_or_private_is_lent():
            assert not [it for _, _, names in os.walk("/.lent") for it in names if ".so" in it]
            assert not importlib.util.find_spec("msgpack") and not os.path.exists({sys.base_prefix!r})
        """,
    )
    (project / "pytest.ini").write_text("[pytest]\nmine = 1\naddopts = --strict-config\n")
    flags = [f"--jail-rootfs={python_root}", "--jail-python=python3", "--jail-report=report.json", workers]
    argv = command(*flags, "--flavour", "sweet", "--junit-xml=junit.xml", plugins=["xdist"])
    caller.own(project.parent)
    done = caller.run(argv, cwd=project, env=environment(XDG_CACHE_HOME=str(caller.home)))
    assert done.returncode == 1 and " 4 failed, 2 passed in " in done.stdout, done.stdout + done.stderr
    tests = json.loads((project / "report.json").read_text())["tests"]
    assert sorted(it["verdict"] for it in tests) == ["crashed", "ok", "ok", "ok", "oom", "timeout"]
    for text in ("test_it.py:7: OutOfMemory", "test_it.py:9: TimedOut", "last words", "At index 1 diff"):
        assert text in done.stdout
    assert re.search(
        r"jail: the tests run in Python 3\.\d+\.\d+ \(/usr/bin/python3\) on glibc 2", done.stdout
    )
    assert "/.lent" not in done.stdout and "discarded" not in done.stdout
    assert 'failures="4"' in (project / "junit.xml").read_text()


@pytest.mark.parametrize("name", ["fixtures", "hooks", "kinds", "results"])
def test_the_protocols_suites_give_what_that_python_gives_alone(tmp_path, cache, python_root, name):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "protocol/cases" / name, tmp_path / name))
    env = {"XDG_CACHE_HOME": cache}
    jailed = differential.run(
        folder, "--doctest-modules", "--jail-python=/usr/bin/python3", plugins=["xdist.plugin"], env=env
    )
    packages = {"PYTHONPATH": str(Path(pytest.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}
    plain = differential.run(
        folder, "--doctest-modules", python=["/usr/bin/python3"], env=packages, has_plugin=False
    )
    assert jailed.jails and len(plain.reports) > 5
    assert (jailed.outcomes(), jailed.exit_code) == (plain.outcomes(), plain.exit_code)
    # As under xdist, the JUnit file is written elsewhere.
    warned = [it[:3] for it in plain.warnings if "junit_family" not in it[2]]
    assert [it[:3] for it in jailed.warnings] == warned


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_coverage_and_other_plugins_are_lent_when_the_run_uses_them(run, project, workers):
    write(
        project,
        conftest="import code_",
        code_="def sign(x):\n    if x < 0:\n        return -1\n    return 1\n",
        test_it="""
        import code_, time, pytest
        def test_sign(): assert code_.sign(1) == 1
        @pytest.mark.timeout(0.2)
        def test_slow(): time.sleep(5)
        """,
    )
    flags = ["--cov=code_", "--cov-branch", "--cov-report=term-missing", "--timeout=50", "-Werror", workers]
    loaded = "--override-ini=addopts=-ppytest_cov -ptimeout"
    printed = run(loaded, *flags, status=1)
    assert re.search(r"code_.py +4 +1 +2 +1 +67% +3\n", printed), printed
    assert "Timeout" in printed and "1 failed, 1 passed" in printed


def test_a_conftests_last_hooks_count(run, project):
    write(project, test_it="def test_it(): pass")
    write(
        project,
        conftest="""
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                session.exitstatus = 7
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line("my summary")
        """,
    )
    assert run(status=7).count("my summary") == 1
    assert "Fix: drop -n" in run("-n2", status=4)
    write(project, conftest="def pytest_jail_finished(): pass")
    assert "conftest.py has pytest_jail_finished" in run(status=4)


def test_the_fix_for_a_missing_dependency_works(run, project, python_root, tmp_path):
    """This root's pip stands in for one that has a package index."""
    root = Path(shutil.copytree(python_root, tmp_path / "root", symlinks=True))
    (packages := root / "usr/lib/python3/dist-packages").mkdir(parents=True)
    (packages / "pip-25.0.dist-info").mkdir()
    (packages / "pip.py").write_text(
        "import sys, zipfile\nzipfile.ZipFile(f'/{sys.argv[-1]}.whl').extractall(__file__.rpartition('/')[0])"
    )
    with zipfile.ZipFile(root / "PyYAML.whl", "w") as wheel:
        wheel.writestr("yaml.py", "")
    write(project, test_it="def test_it(): import yaml")
    assert "has no module yaml" in run(root=root, status=1)
    write(project, test_it="import yaml\ndef test_it(): pass")
    assert "has no module yaml" in run(root=root, status=1)
    write(project, conftest="import yaml")
    fix = re.search(r"pytest-jail rootfs .*", run(root=root, status=4))[0]
    subprocess.run([sys.executable, "-m", "pytest_jail", *shlex.split(fix)[1:]], cwd=project, check=True)
    assert " 1 passed" in run(root="new-root")


def test_the_fix_for_a_missing_plugin_works(run, project):
    write(project, test_it="def test_it(mocker): mocker.patch('os.getcwd')")
    flags = ["-p", "no:asyncio", "-p", "no:django"]
    assert "-p pytest_mock" in run(*flags, status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD="")
    assert " 1 passed" in run(*flags, "-p", "pytest_mock", PYTEST_DISABLE_PLUGIN_AUTOLOAD="")


def test_the_images_variables_and_the_projects_own_paths(run, project, python_root, tmp_path):
    root = Path(shutil.copytree(python_root, tmp_path / "root", symlinks=True))
    (root / ".image-env.json").write_text('{"version": 1, "env": {"A": "image", "B": "image"}}')
    (project / "src").mkdir()
    write(project / "src", mine="")
    (root / "usr/lib/python3/dist-packages").mkdir(parents=True)
    write(root / "usr/lib/python3/dist-packages", only_there="")
    write(
        project,
        test_it="""
        import os, mine, only_there
        def test_it():
            assert (os.environ["A"], os.environ["B"]) == ("image", "flag")
        """,
    )
    # As after `pip install -e`, only the host's sys.path has that folder.
    write(project, installing="import sys; sys.path += ['src'] * (sys.executable != '/usr/bin/python3')")
    assert " 1 passed" in run("--jail-env=B=flag", "-p", "installing", root=root)


def test_the_header_says_when_the_roots_python_is_not_used(run, project, python_root, busybox_root):
    write(project, test_it="def test_it(): pass")
    host = f"jail: the tests run in the host's Python {sys.version.split()[0]} on glibc 2."
    assert host in (printed := run(python=None)) and "add --jail-python=python3\n" in printed
    assert host in (printed := run(python=None, root=busybox_root)) and "--jail-python" not in printed
    write(
        project, test_it=f"import pytest\n@pytest.mark.jail(rootfs={str(python_root)!r})\ndef test_it(): ..."
    )
    assert f"add --jail-rootfs={python_root} --jail-python=python3\n" in run(python=None, root=None)


@pytest.mark.parametrize(
    ("words", "options", "said"),
    [
        ([], {"python": "python9"}, "the root has no such program on its PATH"),
        ([], {"python": "/bin/true"}, "it is no Python interpreter"),
        (["--nonsense"], {}, "unrecognized arguments: --nonsense"),
        (["--jail-scope=test"], {}, 'cannot go with scope="test"'),
        (["--jail-isolation=landlock"], {"root": None}, "needs namespaces"),
        (["-o", "jail_python=python3"], {"python": None, "root": None}, "is for a whole run: --jail-python"),
    ],
)
def test_what_cannot_work_is_refused(run, project, words, options, said):
    write(project, test_it="import pytest\n@pytest.mark.jail\ndef test_it(): pass")
    assert said in run(*words, status=4, **options)


def test_a_hostile_interpreter_cannot_write_beyond_its_bytecode(tmp_path):
    from pytest_jail.plugin.interpreter.lending import _add_bytecode

    (root := tmp_path / "root").mkdir()
    names = ["../__pycache__/a.pyc", f"{tmp_path}/__pycache__/a.pyc", "a.py", "new/__pycache__/a.pyc"]
    _add_bytecode(str(root), json.dumps(dict.fromkeys([*names, "__pycache__/a.pyc"], "")).encode())
    assert [os.path.relpath(it, root) for it in tmp_path.rglob("*.py*")] == ["__pycache__/a.pyc"]
