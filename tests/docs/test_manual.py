import re
import shutil
import sys
from pathlib import Path

import pytest
from docs.settings_table import PAGE, current_page

PROJECT = Path(__file__).parents[2]


def test_the_settings_page_follows_the_definitions():
    assert PAGE.read_text() == current_page(), "run tests/docs/settings_table.py"


@pytest.mark.parametrize("page", [PROJECT / "README.md", *PROJECT.glob("docs/*.md")], ids=lambda it: it.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [it for it in targets if not (page.parent / it).exists()] == []


def test_the_readme_lists_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [it.name for it in PROJECT.glob("docs/*.md") if f"(docs/{it.name})" not in readme] == []


@pytest.mark.parametrize("foreign", [False, True], ids=["host", "rootfs"])
def test_the_first_example(caller, tmp_path, busybox_root, foreign):
    shutil.copy(PROJECT / "docs/examples/test_limits.py", tmp_path)
    flags = [f"--jail-rootfs={busybox_root}"] * foreign
    done = caller.run(
        [sys.executable, "-m", "pytest", "-v", "--xfail-tb", "-p", "no:randomly", *flags],
        cwd=caller.own(tmp_path),
    )
    assert re.findall(r"::test_\w+ ([A-Z]+)", done.stdout) == ["PASSED", "XFAIL", "THROTTLED"], done.stdout
    assert re.search(r"OOM-KILLED \S+ - out of memory: limit 64 MiB, peak 64 MiB", done.stdout)
    [place] = re.findall(r"test_limits.py:\d+: OutOfMemory", (PROJECT / "README.md").read_text())
    assert place in done.stdout
    assert done.returncode == 0
