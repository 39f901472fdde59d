"""Every kind of suite and every verdict, through each way in which a test can come to run in a jail."""

import re

import pytest
from support.differential import PATHS, compare, run, write

XDIST = ["xdist.plugin"]
#: The files and options of each suite. Some of the fixtures' suite shows what a jail of its own hides.
SUITES = {
    "fixtures": ["test_builtin.py", "test_failing.py"],
    "kinds": ["--doctest-modules"],
    "results": [],
    "hooks": [],
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_gives_plain_pytests_results(case, suite, path):
    project, (mode, route) = case(suite), PATHS[path]
    # A jailed worker is an xdist worker, and those report a little differently.
    options = [*SUITES[suite], "-rA", *["-n", "1"] * (path == "worker")]
    runs = []
    compare(project, *options, modes=[mode], plugins=XDIST, jailed_runs=runs)
    routes = {it["route"] for it in runs[0].jails.values()}
    if suite == "hooks" and path in ("ahead", "in-call"):  # its conftest file rules both out
        assert routes == {"forked directly"}
    elif (suite, path) == ("fixtures", "in-call"):  # each of its tests has a fixture that takes the request
        assert routes == {"forked directly", "forked ahead"}
    else:
        slower = [it for _, it in PATHS.values()][: [*PATHS].index(path)] if "scope" not in mode else []
        assert route in routes and routes <= {route, *slower}


ACTS = """
    import ctypes, os, subprocess, sys, threading, time
    import pytest, pytest_jail

    def oom(): b"x" * (300 << 20)
    def subprocess_oom(): subprocess.run([sys.executable, "-S", "-c", "b'x' * (300 << 20)"])
    def timeout(): time.sleep(60)
    def cpu_time():
        while True: pass
    def output(): print("x" * 200_000); time.sleep(60)
    def segfault(): ctypes.string_at(0)
    def exit(): os._exit(0)

    def busy():
        end = time.process_time() + 0.4
        while time.process_time() < end: pass

    def pids():
        stop = threading.Event()
        try:
            for _ in range(40): threading.Thread(target=stop.wait).start()
        finally:
            stop.set()
            for thread in threading.enumerate()[1:]: thread.join()

    def disk():
        try:
            with open("/tmp/large", "wb") as file: file.write(bytes(30 << 20))
        finally:
            os.remove("/tmp/large")

    @pytest.fixture
    def before(request): globals()[request.param]()

    @pytest.fixture
    def after(request):
        yield
        globals()[request.param]()

    @pytest.fixture
    def lingers():
        yield
        time.sleep(0.3)

    @pytest.fixture
    def expects(request): request.applymarker(pytest.mark.xfail(raises=pytest_jail.Crashed))

    def acting(fixture, act): return pytest.mark.parametrize(fixture, [act], indirect=True, ids=[""])
    def xfail(kill): return pytest.mark.xfail(raises=getattr(pytest_jail, kill), strict=True)
"""
NO_CGROUP = """
    from pytest_jail.sandbox.cgroups import discovery
    discovery.locate = lambda *_, **__: discovery.Location(None, {})
"""
KILLS = {
    "oom": "oom",
    "subprocess_oom": "oom",
    "timeout": "timeout",
    "cpu_time": "cpu-time",
    "output": "output",
    "segfault": "crashed",
    "exit": "crashed",
}
#: Each test's decorators, arguments and body, then its outcome, its verdict and the phase that has it.
CASES = {
    **{it: ("", "", f"{it}()", "failed", KILLS[it], "call") for it in KILLS},
    **{
        f"{it}_{fixture}": (f"@acting({fixture!r}, {it!r})", fixture, "pass", "error", KILLS[it], phase)
        for fixture, phase in (("before", "setup"), ("after", "teardown"))
        for it in ("oom", "subprocess_oom", "timeout", "exit")
    },
    "pass": ("", "", "pass", "passed", "ok", "call"),
    "pids": ("", "", "pids()", "failed", "pids", "call"),
    "disk": ("", "", "disk()", "failed", "disk", "call"),
    "oom_then_slow_teardown": ("", "lingers", "subprocess_oom()", "failed", "oom", "call"),
    "failure_then_oom": ("", "", "subprocess_oom(); assert 0", "failed", "oom", "call"),
    "skip_then_crash": (
        "@acting('after', 'exit')",
        "after",
        "pytest.skip()",
        "skipped",
        "crashed",
        "teardown",
    ),
    "expected": ("@xfail('OutOfMemory')", "lingers", "subprocess_oom()", "xfailed", "oom", "call"),
    "unexpected": ("@xfail('OutOfMemory')", "", "exit()", "failed", "crashed", "call"),
    "expected_by_a_fixture": ("", "expects", "exit()", "xfailed", "crashed", "call"),
    **{
        f"expected_{it}": (f"@xfail('Crashed')\n@acting({it!r}, 'exit')", it, "pass", word, "crashed", phase)
        for it, word, phase in (("before", "xfailed", "setup"), ("after", "failed", "teardown"))
    },
}


def verdicts_on(project, path, cases, *limits):
    """For each case: outcome, verdict and phase. It follows two tests that let forking ahead begin again."""
    source = "".join(
        f"def test_lead_{name}(): pass\ndef test_more_{name}(): pass\n"
        f"{marks}\ndef test_{name}({arguments}): {body}\n"
        for name, (marks, arguments, body, *_) in cases.items()
    )
    write(project, acts=ACTS, test_it=f"from acts import *\n{source}")
    mode, route = PATHS[path]
    result = run(project, *mode.split(), *limits, plugins=XDIST)
    outcomes = {name.removesuffix("[]"): word for name, word in result.outcomes().items()}
    found = {}
    for name, (marks, arguments, *_) in cases.items():
        [(nodeid, jail)] = [it for it in result.jails.items() if re.search(rf"::test_{name}(\[\])?$", it[0])]
        is_bare = not (marks or arguments)
        assert jail["route"] == (route if is_bare or path != "in-call" else "forked ahead"), name
        [carrier] = [it for it in result.reports if (it["nodeid"], it["when"]) == (nodeid, jail["when"])]
        found[name] = outcomes.pop(f"test_{name}"), jail["verdict"], carrier["when"]
        if jail["verdict"] in KILLS.values():
            assert f", during {carrier['when']}" in carrier["longrepr"], name
    assert set(outcomes.values()) == {"passed"}
    return found


@pytest.mark.guest
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", ["time", "space"])
def test_every_verdict_has_the_same_phase_and_outcome(project, path, kind, slowness):
    """The two kinds run apart, since a slow machine could run out of time before it does of memory."""
    if slowness > 1 and path == "worker":  # there the limits also apply to starting and collecting
        slowness *= 3
    limits = {
        "time": {"timeout": 2.5 * slowness, "cpu-time": 0.8 * slowness},
        "space": {"memory": "200m", "output": "100k", "pids": 24, "disk": "16m"},
    }[kind]
    cases = {name: it for name, it in CASES.items() if (it[4] in ("timeout", "cpu-time")) == (kind == "time")}
    # An emulated machine has time for each verdict, but not for each phase too.
    cases = {name: it for name, it in cases.items() if slowness == 1 or name in (*KILLS, "pids", "disk")}
    found = verdicts_on(project, path, cases, *(f"--jail-{name}={it}" for name, it in limits.items()))
    assert found == {name: it[3:] for name, it in cases.items()}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_the_verdicts_are_the_same_without_a_cgroup(project, path, isolation):
    write(project, conftest=NO_CGROUP)
    limits = "--jail-memory=200m", "--jail-pids=24", "--jail-cpu-time=0.8", f"--jail-isolation={isolation}"
    wanted = ("oom", "pids", "cpu-time", "crashed", "ok")
    cases = {name: it for name, it in CASES.items() if it[4] in wanted}
    assert verdicts_on(project, path, cases, *limits) == {name: it[3:] for name, it in cases.items()}


@pytest.mark.parametrize("path", PATHS)
def test_throttling_can_fail_the_call(project, path):
    cases = {"busy": ("", "", "busy()")}
    found = verdicts_on(project, path, cases, "--jail-cpus=0.15", "--jail-on-throttle=fail")
    assert found == {"busy": ("failed", "throttled", "call")}
