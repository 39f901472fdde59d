"""changes, marks and diffs."""

import os

import pytest
from support.scripts import sh

from pytest_jail.sandbox.layers.changes import changes, diff, mark

SIGNS = {"added": "+", "modified": "~", "deleted": "-"}


def brief(jail, since=None):
    return [SIGNS[kind] + path.removeprefix("/data/") for path, kind in changes(jail, since)]


def test_a_jail_that_only_reads_has_no_changes(jail, project):
    sh(jail, f"cat /data/kept {project}/notes; echo >/dev/null; : >>/data/kept; touch /tmp/x; rm /tmp/x")
    assert changes(jail) == []


def test_every_kind_of_change(busy_jail, project):
    assert brief(busy_jail) == [
        *("-again/old", "+again/sub/new", "-again/sub/old", "~edited", "+empty", "+fifo", "+holes", "~kept"),
        *("+link", "+moved", "+moved/sub", "+moved/sub/b", "+" + "n" * 200, "+one", "-removed", "-tree"),
        *("+two", "+é and a space", f"-{project}/notes", f"~{project}/src/module.py"),
    ]
    assert changes(busy_jail, limit=2) == changes(busy_jail)[:2]


def test_a_change_of_type(jail, removable_directories):
    sh(jail, "cd /data; rm -r tree kept; echo >tree; mkdir kept; touch kept/a; chmod 700 again")
    assert brief(jail) == ["~again", "~kept", "+kept/a", "~tree"]


def test_content_counts_when_size_and_time_are_put_back(jail):
    disguised = "touch -r {0} /tmp/t; echo {1} >{0}; touch -r /tmp/t {0}; rm /tmp/t"
    sh(jail, "echo aaaa >/data/new")
    before = mark(jail)
    sh(jail, disguised.format("/data/kept", "KEPT") + ";" + disguised.format("/data/new", "bbbb"))
    assert brief(jail, before) == ["~kept", "~new"]


def test_since_a_mark(jail, project, removable_directories):
    sh(jail, f"cd /data; mkdir -p d/e; touch same gone d/e/f {project}/brief; rm -r removed tree")
    first = mark(jail)
    assert changes(jail, first) == []
    sh(jail, f"cd /data; rm -r gone d {project}/brief; echo removed >removed; mkdir tree; echo >>edited")
    assert brief(jail, first) == ["-d", "~edited", "-gone", "+removed", "+tree", f"-{project}/brief"]
    second = mark(jail)
    sh(jail, "cd /data; touch tree/a")
    assert brief(jail, second) == ["+tree/a"]


def test_what_is_skipped_is_not_taken_for_deleted(jail, project):
    sh(jail, f"cd /data; touch tree/new again/new other {project}/new")
    before = mark(jail)
    sh(jail, "cd /data; touch tree/newer again/newer")
    skipped = {"/data/tree", "/data/other", str(project.parent)}
    assert changes(jail, before, skip=skipped.__contains__) == [("/data/again/newer", "added")]


def test_a_mark_belongs_to_one_jail(jails):
    with pytest.raises(ValueError, match="belongs to another jail"):
        changes(jails(), mark(jails()))


def test_diff(jail):
    sh(jail, r"cd /data; printf more >>edited; rm removed; printf '\377' >binary; seq 200000 >large; mkdir d")
    found = {os.path.basename(difference.path): difference for difference in diff(jail)}
    assert {name: difference[1:] for name, difference in found.items()} == {
        "binary": ("added", None, 1, None, None),
        "d": ("added", None, None, None, None),
        "edited": ("modified", 7, 11, "edited\n", "edited\nmore"),
        "large": ("added", None, 1288895, None, None),
        "removed": ("deleted", 8, None, "removed\n", None),
    }
    assert found["edited"].patch == (
        "--- a/data/edited\n+++ b/data/edited\n@@ -1 +1,2 @@\n edited\n+more\n\\ No newline at end of file\n"
    )
    assert found["removed"].patch == "--- a/data/removed\n+++ /dev/null\n@@ -1 +0,0 @@\n-removed\n"
    assert found["binary"].patch == ""

    before = mark(jail)
    sh(jail, "echo last >/data/edited")
    assert diff(jail, before) == [("/data/edited", "modified", 11, 5, "edited\nmore", "last\n")]
