"""What a jailed test sees of the host, and the hints for where that differs from a plain run."""

import os
import subprocess

from support import callers, differential
from support.differential import compare, run, write
from support.host import require


def test_hints_name_the_fix_and_the_fix_works(project, tmp_path):
    (outside := tmp_path / "out side.txt").write_text("data")
    source = f"""
        import os

        def test_variable(): assert os.environ.get("DATABASE_URL")
        def test_path(): open({str(outside)!r}).close()
        def test_nothing_to_do_with_jails(): open("/no/such/" + os.environ["NO_SUCH_VARIABLE"])
    """
    write(project, test_it=source)
    env = {"DATABASE_URL": "secret value"}
    result = run(project, "--jail", env=env)
    assert 'pass_env=["DATABASE_URL"]' in result.report("test_variable")["longrepr"]
    assert differential.steady(f'mounts=["{outside}"]') in result.report("test_path")["longrepr"]
    assert "--- jail" not in result.report("test_nothing_to_do_with_jails")["longrepr"]
    assert "secret value" not in result.output

    fixes = ["--jail-pass-env=DATABASE_URL", f"--jail-mounts={outside}:{outside}"]
    fixed = run(project, *fixes, "-k", "variable or path", env=env)
    assert list(fixed.outcomes().values()) == ["passed"] * 2


def test_none_of_pytests_own_descriptors_go_in(project):
    conftest = """
        import os, pytest

        TERMINAL_AGAIN = os.dup(1)

        def pytest_configure(config):
            config.own = open(config.rootpath / "plugin.log", "w")

        @pytest.fixture(scope="session")
        def opened(request):
            with open(request.config.rootpath / "shared.txt", "a"):
                yield os.open(request.config.rootpath, os.O_RDONLY), os.dup(request.config.own.fileno())
    """
    source = """
        import contextlib, os, stat

        def test_it(opened, record_property):
            for fd in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError):
                    if not stat.S_ISCHR(mode := os.fstat(fd).st_mode) and not stat.S_ISSOCK(mode):
                        record_property(str(os.fstat(fd).st_ino), os.readlink(f"/proc/self/fd/{fd}"))
    """
    write(project, conftest=conftest, test_it=source)
    seen = {}
    for mode in ("", "--jail"):
        properties = run(project, "--log-file=pytest.log", *mode.split()).report("test_it")["properties"]
        seen[mode] = {os.path.basename(target) for _, target in properties if not target.startswith("pipe:")}
    assert seen[""] > {"shared.txt", "plugin.log", "pytest.log", "project"}
    assert seen["--jail"] == {"shared.txt"}


def test_reading_a_shared_file_leaves_it_where_it_was(project):
    source = """
        import pytest

        @pytest.fixture(scope="module")
        def lines():
            with open(__file__) as file:
                yield file

        @pytest.mark.parametrize("turn", range(2))
        def test_it(lines, turn):
            assert lines.readline() + lines.readline() == "\\nimport pytest\\n"
    """
    assert list(run(write(project, test_it=source), "--jail").outcomes().values()) == ["passed"] * 2


def test_files_opened_for_reading_work_wherever_they_lie(project, tmp_path, caller):
    (tmp_path / "elsewhere.txt").write_text("one\ntwo\n")
    source = f"""
        import os, pytest

        PATHS = [{str(tmp_path / "elsewhere.txt")!r}, "/etc/passwd", "/proc/self/status"]

        @pytest.fixture(scope="module", params=PATHS)
        def begun(request):
            with open(request.param, "rb", buffering=0) as file:
                yield file, file.read(3)

        def test_goes_on(begun):
            file, start = begun
            rest = file.read(2)
            assert len(rest) == 2 and start + rest == os.pread(file.fileno(), 5, 0)

        @pytest.fixture(scope="module")
        def followed():
            with open("followed.log") as file:
                yield file

        def test_sees_its_own_writes(followed):
            with open("followed.log", "a") as log:
                log.write("more")
            assert followed.read() == "more"
    """
    (write(project, test_it=source) / "followed.log").touch()
    argv, env = differential.command("--jail"), differential.environment()
    caller.own(tmp_path)
    assert "4 passed" in caller.run(argv, cwd=project, env=env).stdout


def test_a_rootdir_of_home_or_the_root_is_not_shown_whole(project):
    source = """
        import os

        def test_it():
            import neighbour
            assert not os.path.exists(os.path.expanduser("~/.private"))
            assert not os.path.exists(os.path.expanduser("~/notes/diary"))
    """
    write(project, test_it=source, neighbour="")
    (project / "notes").mkdir()
    for name in (".private", "notes/diary"):
        (project / name).touch()
    for rootdir in (project, "/"):
        arguments = [f"--rootdir={rootdir}", f"--confcutdir={project}", "-pno:cacheprovider", "test_it.py"]
        assert run(project, *arguments, "--jail", env={"HOME": str(project)}).exit_code == 0
    assert run(project, env={"HOME": str(project)}).exit_code == 1


def test_mounts_below_the_project_and_etc_are_seen_whole(project, caller):
    require(os.geteuid() == 0, "only root can make the mounts")
    source = """
        def test_it():
            assert open("inner/file").read() == open("/etc/default/file").read() == "mounted"
    """
    (write(project, test_it=source) / "inner").mkdir()
    caller.own(project)

    def prepare():
        for folder in (project / "inner", "/etc/default"):
            callers.mount("tmpfs", folder, "tmpfs", options="mode=755")
            with open(f"{folder}/file", "w") as file:
                file.write("mounted")

    argv, env = differential.command("--jail"), differential.environment()
    done = caller.popen(argv, cwd=project, env=env, prepare=prepare, stdout=subprocess.PIPE, text=True)
    assert "1 passed" in done.communicate()[0]


def test_unseeded_random_numbers_differ_from_test_to_test(project):
    source = """
        import random, pytest

        @pytest.mark.parametrize("turn", range(3))
        def test_it(turn, record_property): record_property("drawn", random.random())
    """
    reports = run(write(project, test_it=source), "--jail").reports
    assert len({it["properties"][0][1] for it in reports if it["when"] == "call"}) == 3


def test_a_fork_that_runs_past_the_test_gives_no_second_report(project):
    source = """
        import os, sys, pytest

        @pytest.mark.parametrize("ending, status", [(int, 0), (lambda: sys.exit(5), 5), (lambda: 1 / 0, 1)])
        def test_it(ending, status):
            if pid := os.fork():
                assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
            else:
                ending()
    """
    reports = run(write(project, test_it=source), "--jail").reports
    assert [it["outcome"] for it in reports] == ["passed"] * 9


def test_a_wide_fixture_first_asked_for_in_the_jail_lives_there(project):
    source = """
        import pytest

        @pytest.fixture(scope="session")
        def wide():
            print("[up]")
            yield
            print("[down]")

        def test_it(request): request.getfixturevalue("wide")
    """
    assert "[down]" in compare(write(project, test_it=source), "-rA", modes=["--jail"]).output


def test_the_hint_for_a_read_only_path_works(project, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write(project, test_it=f"def test_it(): open({str(folder / 'new')!r}, 'w').close()")
    assert 'mounts=["FOLDER:rw"]' in run(project, f"--jail-mounts={folder}").report("test_it")["longrepr"]
    assert run(project, f"--jail-mounts={folder}:rw").outcomes() == {"test_it": "passed"}
