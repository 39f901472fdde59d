"""Jailed tests beside pytest-forked, which isolates nothing, and beside plain pytest."""

import os
import subprocess
import sys
import tarfile

from harness import Race, command, in_bubblewrap

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SUITES = {"click": "click==8.5.1", "jinja2": "jinja2==3.1.6"}
TRIVIAL = "def test_{n}():\n    assert {n} + 1 > {n}\n"
HEAVY = """
import numpy, pandas
FRAME = pandas.DataFrame(numpy.ones((6_000_000, 8)))
WORDS = [str(n) * 2 for n in range(1_600_000)]
"""
FIXTURES = """
import pytest

@pytest.fixture(scope="session")
def table():
    return dict.fromkeys(range(1000), "x")

@pytest.fixture
def row(table, tmp_path, monkeypatch):
    monkeypatch.setenv("ROW", "1")
    yield tmp_path / table[1]
"""
USING_FIXTURES = """
def test_{n}(row, capsys):
    row.write_text("{n}")
    print(row.read_text())
    assert capsys.readouterr().out == "{n}\\n"
"""
FAILING = "def test_{n}():\n    assert [{n}, 1] == [{n}, 2]\n"


def write_suite(folder, count, test=TRIVIAL, conftest=""):
    folder.mkdir()
    (folder / "pytest.ini").touch()
    (folder / "conftest.py").write_text(conftest)
    for first in range(0, count, 50):
        (folder / f"test_{first}.py").write_text("".join(test.format(n=n) for n in range(first, first + 50)))
    return folder


def beside_forked(name, folder, count, target, *flags, outcome="passed", env=None, **options):
    def side(*extra):
        status = 0 if outcome == "passed" else 1
        return command([*PYTEST, *flags, *extra], f"{count} {outcome}", status, cwd=folder, env=env)

    peers = {"pytest-forked": side("--forked", "-p", "no:jail"), "plain": side("-p", "no:jail")}
    warm_up = peers["plain"] if count > 800 else None
    return Race(name, side("--jail"), peers, target, count, warm_up=warm_up, **options)


def trivial(folder):
    yield beside_forked("500 trivial tests", write_suite(folder / "small", 500), 500, 2)


def isolating_peers(folder):
    suite = write_suite(folder / "suite", 500)
    packages = "pytest-isolate", "dill", "filelock"
    install = ["install", "-q", "--no-deps", "--target", folder / "peer", *packages]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    env = {**os.environ, "PYTHONPATH": str(folder / "peer")}
    peer = command([*PYTEST, "--isolate", "-p", "no:jail"], "500 passed", cwd=suite, env=env)
    ours = command([*PYTEST, "--jail"], "500 passed", cwd=suite)
    yield Race("500 trivial tests", ours, {"pytest-isolate": peer}, 2, 500, rounds=3)
    each = [in_bubblewrap([*PYTEST, f"test_0.py::test_{n}"], "1 passed", suite) for n in range(50)]
    ours = command([*PYTEST, "--jail", "test_0.py"], "50 passed", cwd=suite)
    peers = {"bwrap and pytest for each": lambda: [it() for it in each]}
    yield Race("50 trivial tests", ours, peers, 2, 50, rounds=2, warm_up=each[0])


def many(folder):
    yield beside_forked("5,000 trivial tests", write_suite(folder / "large", 5000), 5000, 2, rounds=2)


def parallel(folder):
    suite = write_suite(folder / "suite", 2000)
    yield beside_forked("2,000 trivial tests, -n 2", suite, 2000, 1.3, "-n2", rounds=3)


def realistic(folder):
    heavy = write_suite(folder / "heavy", 200, conftest=HEAVY)
    yield beside_forked("200 tests, NumPy, pandas and 500 MB live", heavy, 200, 1.5, rounds=3)
    fixtures = write_suite(folder / "fixtures", 300, USING_FIXTURES, FIXTURES)
    yield beside_forked("300 tests with fixtures", fixtures, 300, 1.5, rounds=3)
    hooked = write_suite(folder / "hooked", 500, conftest="def pytest_runtest_setup(item): pass")
    yield beside_forked("500 trivial tests beside a conftest hook", hooked, 500, 1.3, rounds=3)
    failing = write_suite(folder / "failing", 200, FAILING)
    yield beside_forked("200 failing tests", failing, 200, 1.5, outcome="failed", rounds=3)


def source_of(name, folder):
    """The project's source, with the package installed in its folder ``.installed``."""
    download = ["download", "-q", "--no-deps", "--no-binary", name, "-d", folder / name, SUITES[name]]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True, capture_output=True)
    with tarfile.open(next((folder / name).iterdir())) as archive:
        archive.extractall(folder / name, filter="data")
    [source] = (it for it in (folder / name).iterdir() if it.is_dir())
    install = ["install", "-q", "--no-deps", "--target", source / ".installed", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return source


def another_python(folder):
    source, python = source_of("click", folder), folder / "venv/bin/python"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", folder / "venv"], check=True)
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "pytest", source]
    subprocess.run(install, check=True, capture_output=True)
    env = {**os.environ, "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options, alone = {"cwd": source, "env": env}, [python, *PYTEST[1:]]
    printed = subprocess.run(alone, capture_output=True, text=True, check=True, **options).stdout
    passed = f"{printed.rpartition(' passed')[0].split()[-1]} passed"
    ours = command([*PYTEST, "-p", "jail", "-p", "xdist", f"--jail-python={python}"], passed, **options)
    yield Race("click's suite in another Python", ours, {"plain": command(alone, passed, **options)}, 1 / 1.2)


def projects(folder):
    for name in SUITES:
        source = source_of(name, folder)
        # pytest-forked leaves files open, which these suites would take for errors.
        flags = ["-W", "default"]
        env = {**os.environ, "PYTHONPATH": str(source / ".installed")}
        plain = subprocess.run(
            [*PYTEST, *flags], cwd=source, env=env, capture_output=True, text=True, check=True
        )
        passed = int(plain.stdout.rpartition(" passed")[0].split()[-1])
        yield beside_forked(f"{name}'s suite", source, passed, 2, *flags, env=env, rounds=2)


def workers(folder):
    suite = write_suite(folder / "suite", 5000)
    ours, plain = (
        command([*PYTEST, "-n2", *it], "5000 passed", cwd=suite) for it in (["--jail-scope=worker"], [])
    )
    yield Race("5,000 tests, --jail-scope=worker -n 2", ours, {"plain -n 2": plain}, 1 / 1.15, 5000, 3)


def unused(folder):
    for count, rounds in ((50, 20), (5000, 5)):
        suite = write_suite(folder / str(count), count)
        ours, plain = (
            command([*PYTEST, *it], f"{count} passed", cwd=suite) for it in ([], ["-p", "no:jail"])
        )
        yield Race(f"installed but unused, a run of {count} tests", ours, {"without": plain}, rounds=rounds)


def scale(folder):
    small = command([*PYTEST, "--jail"], "500 passed", cwd=write_suite(folder / "small", 500))
    crowded = write_suite(folder / "crowded", 500)
    for number in range(100_000):
        if not number % 1000:
            (directory := crowded / ".data" / str(number)).mkdir(parents=True)
        (directory / str(number)).touch()
    ours = command([*PYTEST, "--jail"], "500 passed", cwd=crowded)
    yield Race("500 tests among 100,000 files", ours, {"among none": small}, count=500, rounds=3)
    mounting = 'for n in $(seq 1000); do mkdir -p "$0/$n"; mount -t tmpfs none "$0/$n"; done; exec "$@"'
    timed = "import os, sys, time; t = time.time(); assert not os.spawnv(0, sys.argv[1], sys.argv[1:]); "
    timed += "print(time.time() - t)"
    argv = [
        "unshare",
        "-m",
        "sh",
        "-ec",
        mounting,
        folder / "mounts",
        sys.executable,
        "-c",
        timed,
        *PYTEST,
        "--jail",
    ]

    def among_mounts():
        return float(subprocess.check_output(argv, cwd=folder / "small").split()[-1])

    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0:
        yield Race("500 tests among 1,000 mounts", among_mounts, {"among none": small}, count=500, rounds=2)


def huge(folder):
    suite = write_suite(folder / "suite", 50_000)
    ours, plain = (command([*PYTEST, *it], "50000 passed", cwd=suite) for it in (["--jail"], []))
    yield Race("50,000 trivial tests", ours, {"plain": plain}, count=50_000, rounds=1, warm_up=plain)


BENCHMARKS = [
    trivial,
    isolating_peers,
    many,
    parallel,
    realistic,
    projects,
    another_python,
    workers,
    unused,
    scale,
    huge,
]
