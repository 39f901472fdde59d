"""A module's tests share one jail, until a kill or another session fixture needs a new one."""

from support.differential import compare, run, write

SHARED = """
    import os, socket, pytest

    pytestmark = pytest.mark.jail(scope="module")

    @pytest.fixture(scope="session")
    def outside(): return socket.gethostname()

    @pytest.fixture(scope="module")
    def inside(): return socket.gethostname()

    @pytest.fixture(autouse=True)
    def name(inside, record_property): record_property("jail", inside)

    def test_writes(): open("/tmp/shared", "w").close()

    @pytest.mark.skip
    def test_skipped(): pass

    def test_reads(outside, inside):
        assert os.path.exists("/tmp/shared") and outside != inside

    @pytest.mark.jail(timeout=30, memory="200m")
    def test_own_limits(): pass

    def test_limits_are_lifted(): b"x" * (220 << 20)

    @pytest.mark.jail(memory="64m")
    def test_killed(): b"x" * (300 << 20)

    def test_fresh(): assert not os.path.exists("/tmp/shared")
    def test_last(): pass
"""


def test_sharing_limits_and_a_fresh_jail_after_a_kill(project):
    result = run(write(project, test_it=SHARED), "--jail-usage=1")
    assert {name: word for name, word in result.outcomes().items() if word != "passed"} == {
        "test_skipped": "skipped",
        "test_killed": "failed",
    }, result.output
    assert result.verdicts()["test_killed"] == "oom"
    assert result.jails["test_it.py::test_own_limits"]["limits"]["memory_bytes"] == 200 << 20
    names = [it["properties"][0][1] for it in result.reports if it["when"] == "setup" and it["properties"]]
    assert [names.count(name) for name in dict.fromkeys(names)] == [5, 2]


def test_stopping_early_tears_the_module_down(project):
    source = """
        import pytest

        @pytest.fixture(scope="module")
        def wide():
            yield
            print("wide", "down")

        def test_fails(wide): assert 0
        def test_never(wide): pass
    """
    assert "wide down" in run(write(project, test_it=source), "--jail-scope=module", "-xs").output


def test_parametrized_session_fixtures_and_failing_ones(project):
    source = """
        import pytest

        @pytest.fixture(scope="session", params="ab")
        def letter(request): return request.param

        @pytest.fixture(scope="session")
        def failing(): raise OSError("no")

        def test_plain(): pass
        def test_one(letter, request): assert letter == request.node.callspec.id
        def test_two(letter, request): assert letter == request.node.callspec.id
        def test_failing(failing): pass
    """
    compare(write(project, test_it=source), modes=["--jail-scope=module"])
