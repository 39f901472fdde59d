"""What comes out of a jail for a plugin is checked, and a test that cannot deliver it loses nothing."""

import os

import pytest
from plugins.running import need, run
from support.differential import write


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/pytest.ini").touch()
    return tmp_path / "project"


def files(folder):
    return {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def names(project):
    return sorted(it for it in files(project) if ".pytest_cache" not in it)


def test_snapshots_are_written_for_each_caller_and_a_killed_test_keeps_its_own(project, caller):
    need("syrupy")
    source = (
        "import os\ndef test_a(snapshot): assert snapshot == 1\ndef test_b(snapshot): 0; assert snapshot == 2"
    )
    caller.own(write(project, test_it=source).parent)
    assert "2 snapshots generated" in run(project, "syrupy", "--jail --snapshot-update", caller.run).stdout
    before = files(project / "__snapshots__")
    write(project, test_it=source.replace("0;", "os.abort();"))
    assert "1 failed, 1 passed" in run(project, "syrupy", "--jail --snapshot-update", caller.run).stdout
    assert files(project / "__snapshots__") == before


def test_an_unused_snapshot_fails_a_jailed_worker_too_and_an_update_there_is_refused(project):
    need("syrupy")
    source = "def test_a(snapshot): assert snapshot == 1\ndef test_b(snapshot): assert snapshot == 2"
    run(write(project, test_it=source), "syrupy", "--snapshot-update")
    assert run(project, "syrupy", "--jail-scope=worker").returncode == 0
    done = run(write(project, test_it=source.replace("test_b", "unused")), "syrupy", "--jail-scope=worker")
    assert done.returncode == 1 and "1 snapshot passed. 1 snapshot unused" in done.stdout
    done = run(project, "syrupy", "--jail-scope=worker --snapshot-update")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "Fix: add --jail-scope=test" in done.stdout
    assert (
        "1 unused snapshot deleted"
        in run(project, "syrupy", "--jail-scope=worker --snapshot-update --jail-scope=test").stdout
    )


FORGED_SNAPSHOTS = {
    "outside its folder": (
        "assert snapshot(name='../../../planted', extension_class=Named) == b'x'",
        "--snapshot-update",
    ),
    "no update was asked for": ("snapshot.update_snapshots = True; assert snapshot == 1", ""),
    "top of a module": (
        "class Own(SingleFileSnapshotExtension): file_extension = 'py'\n"
        "    assert snapshot(extension_class=Own) == b'x'",
        "--snapshot-update",
    ),
}


@pytest.mark.parametrize("reason", FORGED_SNAPSHOTS)
def test_a_snapshot_cannot_be_put_anywhere(project, reason):
    need("syrupy")
    act, flag = FORGED_SNAPSHOTS[reason]
    head = "from syrupy.extensions.single_file import SingleFileSnapshotExtension\n"
    head += "class Named(SingleFileSnapshotExtension):\n"
    head += "    get_file_basename = staticmethod(lambda **it: it['index'])\n"
    done = run(write(project, test_it=f"{head}def test_it(snapshot):\n    {act}"), "syrupy", f"--jail {flag}")
    assert done.returncode == 1 and reason in done.stdout
    assert names(project.parent) == ["project/pytest.ini", "project/test_it.py"]


def test_a_plugin_whose_private_names_have_moved(project):
    need("syrupy")
    write(project, test_it="def test_it(snapshot): assert snapshot == 1")
    run(project, "syrupy", "--snapshot-update")
    before = files(project / "__snapshots__")
    write(project, conftest="import sys\ndel sys.modules['syrupy.location']")
    done = run(project, "syrupy", "--jail --snapshot-update")
    assert done.returncode == 1 and "pytest-jail does not know this version of it" in done.stdout, done.stdout
    assert files(project / "__snapshots__") == before
    assert run(project, "syrupy", "--jail --snapshot-update --jail-off").returncode == 0


PLANTING = """
    import os, pathlib

    def test_it({fixture}):
        folder = pathlib.Path("test_it")
        (folder / ".git").mkdir()
        for name in ("conftest.py", "a.pth", "pytest.ini", ".git/config", ".hidden", "old.yml", "new.yml"):
            (folder / name).write_text("planted")
        (folder / "test_doc.txt").write_text(">>> 1")
        (folder / "link").symlink_to("../outside")
        (folder / "new.yml").chmod(0o6777)
        os.mkfifo(folder / "fifo")
        (folder / "linked").unlink()
        (folder / "linked").mkdir()
        (folder / "linked/through.yml").write_text("planted")
        (folder / "kept.py").unlink()
        pathlib.Path("outside/data.yml").write_text("planted")
"""


@pytest.mark.parametrize(
    ("fixture", "flag", "changed"),
    [
        ("", "--force-regen", []),
        ("data_regression", "", ["test_it/new.yml"]),
        ("data_regression", "--force-regen", ["test_it/new.yml", "test_it/old.yml"]),
    ],
)
def test_only_a_plugins_data_comes_out(project, caller, fixture, flag, changed):
    need("pytest-regressions")
    for name in ("test_it/old.yml", "test_it/kept.py", "outside/data.yml"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("old")
    (project / "test_it/linked").symlink_to("../outside")
    before = files(caller.own(write(project, test_it=PLANTING.format(fixture=fixture)).parent) / "project")
    done = run(project, "pytest-datadir regressions", f"--jail -p no:cacheprovider {flag}", caller.run)
    after = files(project)
    assert sorted(name for name in before | after if before.get(name) != after.get(name)) == changed
    assert sorted(os.listdir(project / "test_it")) == sorted(
        {"kept.py", "linked", "old.yml", *map(os.path.basename, changed)}
    )
    assert not any((project / it).stat().st_mode & 0o7111 for it in changed)
    assert ("--force-regen cannot bring these files out" in done.stdout) == (len(changed) == 2)


def test_a_plugins_files_are_bounded(project):
    need("pytest-regressions")
    source = """
        import os

        def test_it(data_regression):
            os.mkdir("test_it")
            with open("test_it/large.yml", "w") as file: file.truncate(100 << 20)
    """
    done = run(write(project, test_it=source), "pytest-datadir regressions", "--jail")
    assert "come to more than 64 MiB" in done.stdout and not (project / "test_it/large.yml").exists()


FORGED_EDITS = {
    "can take only a literal": (
        "SHARED = snapshot()\ndef test_it(): assert Code() == SHARED",
        "__import__('os')",
    ),
    "different values": (
        "@pytest.mark.parametrize('it', [1, 2])\ndef test_it(it): assert it == snapshot()",
        "",
    ),
    "external": ("def test_it(): assert 'text' == external()", ""),
}


@pytest.mark.parametrize("reason", FORGED_EDITS)
def test_an_edit_that_cannot_be_made_is_an_error(project, reason):
    need("inline-snapshot")
    source, code = FORGED_EDITS[reason]
    head = "import pytest\nfrom inline_snapshot import external, snapshot\n"
    head += f"class Code:\n    def __repr__(self): return {code!r}\n"
    head += "    def __eq__(self, other): return type(other) is Code or NotImplemented\n"
    done = run(write(project, test_it=head + source), "inline_snapshot", "--jail --inline-snapshot=create")
    assert reason in done.stdout and "Fix: run with --jail-off" in done.stdout
    assert (project / "test_it.py").read_text() == head + source
    run(project, "inline_snapshot", "--jail --inline-snapshot=create --jail-off")
    assert (project / "test_it.py").read_text() != head + source


def test_a_killed_test_has_a_result_in_allure(project):
    need("allure-pytest")
    run(
        write(project, test_it="import os\ndef test_it(): os.abort()"),
        "allure_pytest",
        "--jail --alluredir=out",
    )
    [result] = (project / "out").glob("*-result.json")
    assert '"status": "broken"' in result.read_text() and "SIGABRT" in result.read_text()


def test_a_kill_beside_pytest_retry(project):
    need("pytest-retry")
    source = (
        "import os, pytest\n@pytest.mark.flaky(retries=1)\ndef test_it(): os.abort()\ndef test_next(): pass"
    )
    assert "1 failed, 1 passed" in run(write(project, test_it=source), "pytest-retry", "--jail").stdout
