"""``pytest-jail rootfs --run``"""

import http.server
import os
import sys
import threading

import pytest
from support.tarballs import describe


def test_commands_have_the_network_and_their_result_is_kept(caller, busybox_root, tmp_path):
    (tmp_path / "package").write_text("downloaded\n")
    before = describe(busybox_root)

    def handler(*given):
        return http.server.SimpleHTTPRequestHandler(*given, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        commands = [
            f"wget -q -O /usr/package http://127.0.0.1:{server.server_port}/package",
            "rm /etc/os-release; mkdir -m 555 /new; echo $WORD $(id -u) >/var/run/said; echo progress",
        ]
        argv = [sys.executable, "-m", "pytest_jail", "rootfs", busybox_root, "made", "--env=WORD=hello"]
        done = caller.run([*argv, *(f"--run={it}" for it in commands)], cwd=caller.own(tmp_path))
    assert (done.returncode, done.stdout) == (0, "progress\nmade made\n"), done.stderr
    after = describe(made := tmp_path / "made")
    assert {*after} ^ {*before} == {"usr/package", "etc/os-release", "new", "run/said"}
    assert [it for it in before if it in after and after[it] != before[it]] == []
    assert [(made / it).read_text() for it in ("usr/package", "run/said")] == ["downloaded\n", "hello 0\n"]
    assert describe(busybox_root) == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--run=touch /a", "--run=exit 3"], "its exit status is 3"),
        (["--run=sleep 60", "--timeout=0.2"], "timed out"),
    ],
)
def test_a_failure_leaves_nothing(cli, tmp_path, words, said):
    assert said in cli("rootfs", "busybox", "made", *words, status=1)
    assert os.listdir(tmp_path) == []


def test_a_command_cannot_write_through_a_link_to_the_host(cli, tmp_path):
    (canary := tmp_path / "canary").mkdir()
    cli("rootfs", "busybox", "first", f"--run=ln -s {canary} /way")
    cli("rootfs", "first", "second", "--run=rm /way; mkdir /way; cp /bin/busybox /way/it; chmod u+s /way/it")
    assert os.listdir(canary) == []
    assert (tmp_path / "second/way/it").stat().st_mode & 0o4000 == 0


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "env": {"A": 1}}', '{"version": 2}'])
def test_a_damaged_list_of_variables_is_named(cli, tmp_path, text):
    cli("rootfs", "busybox", "root")
    (tmp_path / "root/.image-env.json").write_text(text)
    assert "root/.image-env.json " in cli("run", "root", "true", status=125)
