"""The ``jail`` fixture."""

import pytest

TESTS = """
import pytest

def test_takes_the_runs_settings(jail):
    assert jail.run(["cat", "/etc/os-release"]).stdout == b"ID=busybox\\n"
    assert jail.limits.memory_bytes == 48 << 20
    jail.run(["touch", "/seen"])

@pytest.mark.parametrize("jail", [{"pids": 7, "mounts": "data:/data"}], indirect=True)
def test_is_fresh_and_takes_a_parameter(jail):
    assert jail.run(["ls", "/seen"]).returncode
    assert jail.run(["ls", "/data"]).stdout == b"file\\n"
    assert (jail.limits.memory_bytes, jail.limits.pids) == (48 << 20, 7)
"""


def test_it_takes_the_runs_settings_and_a_parameter(pytester, busybox_root):
    pytester.makeini(f"[pytest]\njail_rootfs = {busybox_root}\njail_memory = 48m\nfilterwarnings = error")
    pytester.mkdir("data").joinpath("file").touch()
    pytester.makepyfile(TESTS)
    pytester.runpytest_subprocess("-p", "no:asyncio").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    "flags", [["--jail"], ["--jail-scope=module"], ["--jail-scope=worker"]], ids=" ".join
)
def test_in_a_jailed_test_it_says_why_not(pytester, flags):
    pytester.makepyfile("def test_it(jail): pass")
    result = pytester.runpytest_subprocess(*flags)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*the jail fixture cannot work in a test that is itself jailed*nojail*"])


def test_the_fix_that_it_names_works_and_a_wide_fixtures_jail_is_out_of_reach(pytester):
    pytester.makepyfile(
        """
        import pytest
        from pytest_jail import Jail, JailError

        @pytest.fixture(scope="module")
        def shared():
            with Jail() as jail:
                jail.run(["touch", "/tmp/kept"])
                yield jail

        def test_jailed(shared):
            with pytest.raises(JailError, match="belongs to another process"):
                shared.run(["true"])
            with pytest.raises(JailError, match="inside a jail"):
                Jail().run(["true"])

        @pytest.mark.nojail
        def test_exempt(jail, shared):
            assert jail.limits.pids == 77
            shared.run(["cat", "/tmp/kept"], check=True)
        """
    )
    pytester.runpytest_subprocess("--jail-pids=77").assert_outcomes(passed=2)
