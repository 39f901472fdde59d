"""Verdicts in the terminal, JUnit XML and JSON, whichever way the tests are run."""

import os
import re
from xml.etree import ElementTree

import pytest

EVERY_VERDICT = """
    import os, subprocess, time, pytest
    jail = pytest.mark.jail

    def spin(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end: pass

    def test_ok(): pass
    @jail(memory="128m")
    def test_oom():
        print("so far")
        b"x" * (400 << 20)
    @jail(timeout=1)
    def test_timeout(): time.sleep(600)
    @jail(cpu_time=0.5)
    def test_cpu_time(): spin(60)
    @jail(output="100k")
    def test_output():
        for _ in range(10_000): print("x" * 1000)
    def test_crashed(): os._exit(0)
    @jail(cpus=0.05)
    def test_throttled(): spin(0.05)
    @jail(cpus=0.05)
    def test_slow_failure():
        spin(0.05)
        pytest.fail("wrong", pytrace=False)
    @jail(cpus=0.05, on_throttle="fail")
    def test_must_not_be_throttled(): spin(0.05)
    @jail(pids=8)
    def test_pids():
        children = []
        try:
            for _ in range(20): children.append(subprocess.Popen(["sleep", "60"]))
        finally:
            for child in children: child.kill(), child.wait()
    @jail(disk="2m")
    def test_disk():
        with open("/tmp/big", "wb") as file: file.write(bytes(8 << 20))
    @jail(memory="128m")
    @pytest.mark.xfail(raises=__import__("pytest_jail").OutOfMemory, strict=True)
    def test_expected(): b"x" * (400 << 20)
    @pytest.mark.xfail(raises=KeyError)
    def test_unexpected(): os.abort()
    @pytest.fixture
    def fatal_teardown():
        yield
        os._exit(3)
    def test_teardown(fatal_teardown): pass
    def test_last(): pass
"""
RESULTS = {
    "test_ok": ("passed", "ok", "."),
    "test_oom": ("failed", "oom", "M"),
    "test_timeout": ("failed", "timeout", "T"),
    "test_cpu_time": ("failed", "cpu-time", "C"),
    "test_output": ("failed", "output", "O"),
    "test_crashed": ("failed", "crashed", "K"),
    "test_throttled": ("passed", "throttled", "t"),
    "test_slow_failure": ("failed", "throttled", "F"),
    "test_must_not_be_throttled": ("failed", "throttled", "t"),
    "test_pids": ("failed", "pids", "p"),
    "test_disk": ("failed", "disk", "d"),
    "test_expected": ("xfailed", "oom", "x"),
    "test_unexpected": ("failed", "crashed", "K"),
    "test_teardown": ("error", "crashed", ".K"),
    "test_last": ("passed", "ok", "."),
}
MODES = ["--jail", "--jail -n1", "--jail-scope=module", "--jail-scope=worker"]


@pytest.mark.parametrize("mode", ["--jail", "--jail -n1", "--jail-scope=worker"])
def test_every_verdict_reaches_every_report(project, mode):
    junit = ("--junit-xml=junit.xml", "-o", "junit_family=legacy")
    done = project.write(test_it=EVERY_VERDICT).run(*mode.split(), *junit, "--jail-usage=2")
    assert done.results() == {name: result[:2] for name, result in RESULTS.items()}
    assert done.code == pytest.ExitCode.TESTS_FAILED
    done.has(
        "jail: each *; cgroup v[12], root*; memory * ?iB, pids 1024, output 64 MiB, network none, seccomp *",
        "*" + "".join(letter for _, _, letter in RESULTS.values()) + " *",
        "E * out of memory: limit 128 MiB, peak 128 MiB, during call",
        "so far",
        "E * crashed: exited with status 3 and no result, during teardown",
        "OOM-KILLED test_it.py::test_oom - out of memory: limit 128 MiB, peak * MiB",
        "THROTTLED test_it.py::test_throttled - throttled: limit 0.05 cpus, held back *",
        "E * timed out: limit 1 s, during call",
        "FAILED test_it.py::test_slow_failure*",
        "verdicts: 3 crashed, 3 throttled, 2 ok, 2 oom, *",
        "*= 10 failed, 4 passed, 1 xfailed, 1 error in *",
    )
    by_memory, by_cpu = re.findall(r"hungriest 2 jailed tests by .*\n(.*)\n(.*)\n(?=[=-])", done.output)
    assert {line.split("::")[1] for line in by_memory} == {"test_oom", "test_expected"}
    busiest = max(done.tests.values(), key=lambda test: test["usage"]["cpu_seconds"])
    assert by_cpu[0].split() == [f"{busiest['usage']['cpu_seconds']:.2f}s", busiest["nodeid"]]

    assert done.report["version"] == 1
    assert done.report["host"]["rootless"] is (os.geteuid() != 0)
    oom = done.tests["test_oom"]
    assert oom["limits"]["memory_bytes"] == 128 << 20
    assert oom["usage"]["peak_memory_bytes"] > 100 << 20
    assert done.tests["test_throttled"]["usage"]["throttled_periods"] >= 2
    assert "cpus" not in done.tests["test_last"]["limits"]

    cases = {it.get("name"): it for it in ElementTree.parse(project.path / "junit.xml").iter("testcase")}
    for name, test in done.tests.items():
        assert [(it.get("name"), it.get("value")) for it in cases[name].iter("property")] == [
            ("jail.verdict", test["verdict"]),
            ("jail.peak_memory_bytes", str(test["usage"]["peak_memory_bytes"])),
            ("jail.cpu_seconds", str(round(test["usage"]["cpu_seconds"], 6))),
        ]


@pytest.mark.parametrize("mode", ["--jail", "--jail -n1", "--jail-scope=worker"])
def test_the_default_junit_family_has_no_properties_on_a_test(project, mode):
    project.write(test_it="import os\ndef test_passes(): pass\ndef test_crashes(): os.abort()")
    project.run(*mode.split(), "--junit-xml=junit.xml", report=False)
    cases = ElementTree.parse(project.path / "junit.xml").iter("testcase")
    assert [[child.tag for child in case] for case in cases] == [[], ["failure"]]


@pytest.mark.parametrize("mode", ["", "-n1"])
def test_markers_alone_bring_the_words_the_header_and_the_summary(project, mode):
    project.write(
        test_it="""
        import os, pytest
        @pytest.mark.jail
        def test_first(): os.abort()
        def test_plain(): pass
        """
    )
    done = project.run("-v", *mode.split(), report=False)
    done.has("jail: marked tests; cgroup v*", "verdicts: 1 crashed")
    assert re.search(r"test_first CRASHED|%\] CRASHED test_it.py::test_first", done.output)


FILES = r"""
    import os, subprocess, pytest
    def test_passes(tmp_path):
        (tmp_path / "first").write_text("1")
    def test_fails(tmp_path):
        (tmp_path / "test_planted.py").write_text("def test_planted(): pass")
        open("data.txt", "w").write("changed")
        os.unlink("doomed.txt")
        open(b"odd\x1b[2J\n\xff", "w").close()
        subprocess.Popen(["sleep", "100"])
        assert False
    def test_idle(): pass
"""


@pytest.mark.parametrize("mode", MODES)
def test_what_a_test_wrote_is_listed_named_and_kept(project, mode):
    for name in ("data.txt", "doomed.txt"):
        (project.path / name).write_text("original")
    done = project.write(test_it=FILES).run(*mode.split(), "--jail-keep=kept", "--tb=no")
    changes = {
        name: {os.path.basename(change["path"]): change["kind"] for change in test["changes"]}
        for name, test in done.tests.items()
    }
    assert changes["test_passes"]["first"] == "added"
    assert changes["test_fails"] == {
        **dict.fromkeys(
            ("test_fails0", "test_failscurrent", "test_planted.py", "odd\x1b[2J\n\\xff"), "added"
        ),
        "data.txt": "modified",
        "doomed.txt": "deleted",
    } | {name: "added" for name in changes["test_fails"] if name.startswith(("pytest-", "popen-"))}
    assert changes["test_idle"] == {}
    assert "\x1b" not in done.output
    done.has(
        r"DISCARDED * - changes to project files were thrown away: data.txt, doomed.txt, odd\x1b?2J\n\xff",
        "LEAKED * - left running, and killed: sleep 100",
        "KEPT test_it.py::test_fails - */kept/*",
    )
    assert (project.path / "data.txt").read_text() == "original"
    [folder] = (project.path / "kept").iterdir()
    assert done.tests["test_fails"]["kept"] == str(folder / "files")
    assert [path.read_text() for path in folder.rglob("data.txt")] == ["changed"]
    assert len(list(folder.rglob("test_planted.py"))) == 1
    assert list(folder.rglob("first")) == []


def test_kept_files_are_replaced_and_never_collected(project):
    (project.path / "doomed.txt").touch()
    project.write(test_it=FILES)
    for _ in range(2):
        project.run("--jail", "--jail-keep=.", "-k", "fails")
    assert len(list(project.path.rglob("test_planted.py"))) == 1
    project.run("--collect-only", "-q", report=False).has("3 tests collected*")


def test_an_uneventful_run_has_no_summary_and_an_unjailed_one_an_empty_report(project):
    project.write(helper="", test_it="def test_it(): import helper")
    done = project.run("--jail", env={"PYTHONDONTWRITEBYTECODE": ""})
    assert "jail summary" not in done.output
    assert done.tests["test_it"]["changes"] == []
    assert project.run().report["tests"] == []
    assert os.listdir(project.path / "reports") == ["jail.json"]


def test_only_a_rerun_tests_last_attempt_is_listed(project):
    project.write(test_it="import os\ndef test_it(): os.abort()")
    done = project.run("--jail", "--reruns=2", plugins=["pytest_rerunfailures"])
    assert [(test["outcome"], test["verdict"]) for test in done.report["tests"]] == [("failed", "crashed")]


@pytest.mark.parametrize("mode", ["--jail", "--jail-scope=worker"])
def test_hooks_follow_each_test_from_outside(project, mode):
    project.write(
        conftest="""
        import os
        def note(*words):
            with open("notes", "a") as file: print(*words, file=file)
        def pytest_jail_settings(item):
            return {"pids": 50}
        def pytest_jail_started(nodeid, limits, pid):
            note(nodeid, limits.pids, os.readlink(f"/proc/{pid}/ns/pid") != os.readlink("/proc/self/ns/pid"))
        def pytest_jail_finished(nodeid, outcome):
            note(nodeid, outcome.verdict, outcome.usage.wall_seconds > 0)
        """,
        test_it="import os\ndef test_a(): os.abort()\ndef test_b(): pass",
    ).run(mode)
    assert (project.path / "notes").read_text().replace("test_it.py::", "").splitlines() == [
        *("test_a 50 True", "test_a crashed True", "test_b 50 True", "test_b ok True")
    ]
