"""changes, marks and diffs."""

import os

import pytest
from support.cells import sh

from pytest_jail.sandbox.changes import changes, diff, mark

SIGNS = {"added": "+", "modified": "~", "deleted": "-"}


def brief(cell, since=None):
    return [SIGNS[kind] + path.removeprefix("/data/") for path, kind in changes(cell, since)]


def test_a_jail_that_only_reads_has_no_changes(cell, project):
    sh(cell, f"cat /data/kept {project}/notes; echo >/dev/null; : >>/data/kept; touch /tmp/x; rm /tmp/x")
    assert changes(cell) == []


def test_every_kind_of_change(busy_cell, project):
    assert brief(busy_cell) == [
        *("-again/old", "+again/sub/new", "-again/sub/old", "~edited", "+empty", "+fifo", "+holes", "~kept"),
        *("+link", "+moved", "+moved/sub", "+moved/sub/b", "+" + "n" * 200, "+one", "-removed", "-tree"),
        *("+two", "+é and a space", f"-{project}/notes", f"~{project}/src/module.py"),
    ]
    assert changes(busy_cell, limit=2) == changes(busy_cell)[:2]


def test_a_change_of_type(cell, removable_directories):
    sh(cell, "cd /data; rm -r tree kept; echo >tree; mkdir kept; touch kept/a; chmod 700 again")
    assert brief(cell) == ["~again", "~kept", "+kept/a", "~tree"]


def test_content_counts_when_size_and_time_are_put_back(cell):
    disguised = "touch -r {0} /tmp/t; echo {1} >{0}; touch -r /tmp/t {0}; rm /tmp/t"
    sh(cell, "echo aaaa >/data/new")
    before = mark(cell)
    sh(cell, disguised.format("/data/kept", "KEPT") + ";" + disguised.format("/data/new", "bbbb"))
    assert brief(cell, before) == ["~kept", "~new"]


def test_since_a_mark(cell, project, removable_directories):
    sh(cell, f"cd /data; mkdir -p d/e; touch same gone d/e/f {project}/brief; rm -r removed tree")
    first = mark(cell)
    assert changes(cell, first) == []
    sh(cell, f"cd /data; rm -r gone d {project}/brief; echo removed >removed; mkdir tree; echo >>edited")
    assert brief(cell, first) == ["-d", "~edited", "-gone", "+removed", "+tree", f"-{project}/brief"]
    second = mark(cell)
    sh(cell, "cd /data; touch tree/a")
    assert brief(cell, second) == ["+tree/a"]


def test_what_is_skipped_is_not_taken_for_deleted(cell, project):
    sh(cell, f"cd /data; touch tree/new again/new other {project}/new")
    before = mark(cell)
    sh(cell, "cd /data; touch tree/newer again/newer")
    skipped = {"/data/tree", "/data/other", str(project.parent)}
    assert changes(cell, before, skip=skipped.__contains__) == [("/data/again/newer", "added")]


def test_a_mark_belongs_to_one_jail(cells):
    with pytest.raises(ValueError, match="belongs to another jail"):
        changes(cells(), mark(cells()))


def test_diff(cell):
    sh(cell, r"cd /data; printf more >>edited; rm removed; printf '\377' >binary; seq 200000 >large; mkdir d")
    found = {os.path.basename(difference.path): difference for difference in diff(cell)}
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

    before = mark(cell)
    sh(cell, "echo last >/data/edited")
    assert diff(cell, before) == [("/data/edited", "modified", 11, 5, "edited\nmore", "last\n")]
