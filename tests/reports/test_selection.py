"""Which tests are jailed, with what settings, and what is never collected."""

import pytest

from pytest_jail.plugin.config.selection import settings_for


def chosen(pytester, source, *args):
    pytester.makepyfile(test_it="import pytest\nfrom pytest import mark\n" + source)
    items, _ = pytester.inline_genitems("-p", "no:randomly", *args)
    return {
        item.nodeid.partition("::")[2]: (settings := settings_for(item))
        and {name: value for name, value in settings._asdict().items() if value is not None}
        for item in items
    }


def test_the_closest_marker_wins_keyword_by_keyword(pytester):
    pytester.makeini("[pytest]\njail_pids = 1\njail_cpus = 1\njail_timeout = 1")
    source = """
pytestmark = mark.jail(pids=3)
def test_module(): pass
@mark.jail(pids=4)
class TestBase:
    def test_class(self): pass
@mark.jail(pids=5)
class TestSub(TestBase): pass
@mark.jail(pids=6, cpus=6)
@mark.parametrize("x", [0, pytest.param(1, marks=mark.jail(pids=7)), pytest.param(2, marks=mark.nojail)])
def test_function(x): pass
"""
    assert chosen(pytester, source, "--jail-pids=2", "--jail-cpus=2") == {
        "test_module": {"pids": 3, "cpus": 2, "timeout": 1},
        "TestBase::test_class": {"pids": 4, "cpus": 2, "timeout": 1},
        "TestSub::test_class": {"pids": 5, "cpus": 2, "timeout": 1},
        "test_function[0]": {"pids": 6, "cpus": 6, "timeout": 1},
        "test_function[1]": {"pids": 7, "cpus": 6, "timeout": 1},
        "test_function[2]": None,
    }


def test_ini_keys_reach_marked_tests_alone(pytester):
    source = """
def test_plain(): pass
@mark.nojail
class TestExempt:
    def test_exempt(self): pass
    @mark.jail
    def test_marked(self): pass
"""
    assert chosen(pytester, source, "-o", "jail_pids=9", "-o", "jail_scope=worker") == {
        "test_plain": None,
        "TestExempt::test_exempt": None,
        "TestExempt::test_marked": {"pids": 9},
    }


def test_hooks_add_markers_and_adjust_settings(pytester):
    pytester.makeconftest("""
        import pytest
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(items):
            items[0].add_marker(pytest.mark.jail(pids=4, cpus=1))
        def pytest_jail_settings(item, settings):
            return {"pids": settings.pids * 2, "memory": "1g"}
    """)
    assert chosen(pytester, "def test_a(): pass\ndef test_b(): pass") == {
        "test_a": {"pids": 8, "cpus": 1, "memory": 1 << 30},
        "test_b": None,
    }


def test_a_module_jail_takes_other_limits_and_spelled_out_defaults(pytester):
    source = "def test_a(): pass\n@mark.jail(pids=4, network='none')\ndef test_b(): pass"
    assert chosen(pytester, source, "--jail-scope=module")["test_b"]["pids"] == 4


@pytest.mark.parametrize(
    ("marker", "args", "message"),
    [
        ("jail(memroy='1g')", [], "pytest.mark.jail: unknown setting 'memroy'; did you mean 'memory'?"),
        ("jail(memroy='1g')", ["-n2"], "pytest.mark.jail: unknown setting 'memroy'; did you mean 'memory'?"),
        ("jail(memory='lots')", [], "pytest.mark.jail: memory='lots': expected a size*"),
        ("jail(memory='lots')", ["--jail-scope=worker"], "pytest.mark.jail: memory='lots': expected a size*"),
        ("jail(cpus=-1)", [], "pytest.mark.jail: cpus=-1: must be above zero"),
        ("jail(mounts=['gone:/x'])", [], "pytest.mark.jail: mounts=*/gone does not exist"),
        ("jail('256m')", [], "pytest.mark.jail takes only keywords*not '256m'"),
        ("jail(scope='worker')", [], 'scope="worker" is for a whole run*'),
        (
            "jail(network='host')",
            ["--jail-scope=module"],
            "network='host' needs a different jail*its module*",
        ),
        ("nojail", ["--jail-scope=module"], "nojail needs a different jail*its module*"),
        (
            "jail(network='host')",
            ["--jail-scope=worker"],
            "network='host' needs a different jail*its worker*",
        ),
        ("nojail", ["--jail-scope=worker"], "nojail needs a different jail*its worker*"),
    ],
)
def test_a_bad_marker_stops_the_run_before_any_test(pytester, marker, args, message):
    pytester.makepyfile(
        test_it=f"import pytest\ndef test_a(): pass\n@pytest.mark.{marker}\ndef test_b(): pass"
    )
    result = pytester.runpytest_subprocess(*args) if args else pytester.runpytest_inprocess()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: test_it.py::test_b: {message}"])
    result.stdout.fnmatch_lines(["*no tests ran*"])


def test_a_skipped_test_may_name_a_rootfs_that_is_missing(pytester):
    pytester.makepyfile("""
        import os, pytest
        @pytest.mark.skipif(not os.path.exists("alpine"), reason="no alpine here")
        @pytest.mark.jail(rootfs="alpine")
        def test_a(): pass
    """)
    pytester.runpytest_inprocess().assert_outcomes(skipped=1)


@pytest.mark.parametrize("args", [[], ["-k", "late"]])
def test_a_marker_that_comes_too_late_does_not_run_the_test_unjailed(pytester, args):
    pytester.makepyfile("""
        import pytest
        @pytest.fixture
        def mark(request): request.applymarker(pytest.mark.jail)
        def test_late(mark): open("ran", "w").close()
        @pytest.mark.jail
        @pytest.mark.skip
        def test_marked(): pass
    """)
    result = pytester.runpytest_subprocess(*args)
    assert result.parseoutcomes()["failed"] == 1
    result.stdout.fnmatch_lines(["*added after collection*"])
    assert not (pytester.path / "ran").exists()


@pytest.mark.parametrize(
    ("signs", "args", "collected"),
    [
        ([], [], True),
        (["bin/sh"], [], True),
        (["bin/sh", "etc/passwd"], [], False),
        ([".jail-keep"], [], False),
        ([], ["-o", "jail_rootfs=foreign"], False),
        ([], ["--jail-keep=foreign"], False),
        ([], ["--jail-submission=foreign"], False),
    ],
)
def test_foreign_folders_are_not_collected(pytester, signs, args, collected):
    pytester.makepyfile(
        **{"foreign/lib/test_foreign": "def test_a(): pass", "test_ours": "def test_a(): pass"}
    )
    for sign in signs:
        path = pytester.path / "foreign" / sign
        path.parent.mkdir(exist_ok=True)
        path.symlink_to("/no/such/file")
    items, _ = pytester.inline_genitems(*args)
    assert {item.path.stem for item in items} == {"test_ours", *["test_foreign"] * collected}


@pytest.mark.parametrize(("args", "imported"), [([], True), (["--jail-submission=test_handed_in"], False)])
def test_a_submission_named_like_tests_has_no_conftest_imported(pytester, args, imported):
    pytester.makepyfile(**{"test_handed_in/conftest": "open('ran', 'w').close()"})
    assert pytester.runpytest_inprocess(*args).ret == pytest.ExitCode.NO_TESTS_COLLECTED
    assert (pytester.path / "ran").exists() == imported
