"""A jail sees the project and what its tests import, and nothing that merely lies around it."""

import subprocess

import pytest
from support.differential import command, environment, write
from support.host import program

SEEING = """
    import os

    def test_it():
        import lazily, namespace.inner
        from package import VALUE
        assert open(os.path.join({data!r})).read() == "data"
        print("SEEN", [it for it in {canaries!r} if os.path.exists(it)])
"""


@pytest.mark.parametrize("scope", ["test", "worker"])
@pytest.mark.parametrize(
    ("test_file", "marker", "start"),
    [
        ("mine/test_it.py", "mine/pytest.ini", ""),
        ("mine/test_it.py", None, ""),
        ("mine/tests/unit/test_it.py", None, ""),
        ("mine/checks/test_it.py", "mine/.git", ""),
        ("mine/test_it.py", "mine/__init__.py", ""),
        ("mine/test_it.py", "mine/pyproject.toml", "mine"),
    ],
)
def test_siblings_are_not_seen(project, caller, test_file, marker, start, scope):
    canaries = [project / it for it in ("other/canary", "other_package/__init__.py", "script.py", ".env")]
    imported = ["package/__init__.py", "indirectly.py", "namespace/inner.py"]
    for path in (*canaries, *(project / it for it in (test_file, *imported, *filter(None, [marker])))):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("VALUE = 1" if path.suffix == ".py" else "")
    (data := project / "mine/data.txt").write_text("data")
    source = SEEING.format(data=str(data), canaries=list(map(str, canaries)))
    write(project, lazily="def later(): import indirectly\nlater()", **{test_file[:-3]: source})
    caller.own(project)

    def seen(*flags):
        argv = command("-rA", project / "mine", *flags, plugins=["xdist.plugin"])
        done = caller.run(argv, cwd=project / start, env=environment(PYTHONPATH=str(project)))
        assert done.returncode == 0, done.stdout
        return next(line for line in done.stdout.splitlines() if line.startswith("SEEN"))

    assert seen(f"--jail-scope={scope}") == "SEEN []"
    assert seen() == f"SEEN {list(map(str, canaries))}"


@pytest.mark.parametrize("layout", ["tests/test_it", "test_it", "checks/test_it setup"])
def test_a_project_without_an_ini_file_is_seen_whole(project, layout):
    test_file, *others = layout.split()
    (project / test_file).parent.mkdir(exist_ok=True)
    (project / "data.txt").touch()
    write(project, **{test_file: "def test_it(): open('data.txt').close()"}, **dict.fromkeys(others, ""))
    assert subprocess.run(command("--jail"), cwd=project, env=environment()).returncode == 0


def test_git_works_without_its_credentials(project, caller):
    git = [program("git"), "-C", project]
    subprocess.run([*git, "init", "-q"], check=True)
    entries = {
        "remote.origin.url": "https://gitlab-ci-token:CANARY@example.org/group/name.git",
        "remote.fork.url": "ssh://git@example.org/name.git",
        "http.https://example.org/.extraheader": "AUTHORIZATION: basic CANARY",
        "url.https://CANARY@example.org/.insteadOf": "git@example.org:",
        "credential.helper": "!f() { echo password=CANARY\n}; f",
        "github.token": "CANARY",
        "user.name": "Name",
    }
    for entry in entries.items():
        subprocess.run([*git, "config", *entry], check=True)
    source = """
        import subprocess

        def test_it():
            subprocess.run(["git", "config", "core.pager", "cat"], check=True)
            subprocess.run(["git", "config", "--local", "--list"], check=True)
    """
    caller.own(write(project, test_it=source))
    done = caller.run(command("--jail", "-s"), cwd=project, env=environment())
    assert done.returncode == 0 and "CANARY" not in done.stdout
    for line in (
        "origin.url=https://example.org/group",
        "ssh://git@",
        "user.name=Name",
        "pager=cat",
    ):
        assert line in done.stdout
