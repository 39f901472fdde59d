"""With each well-known plugin, a jailed run has plain pytest's exit code, output and files.

`tox -e plugins` installs them all. Elsewhere, those that are not installed are skipped.
"""

import re
import shutil
from pathlib import Path

import pytest
from plugins.cases import CASES, PASS_AND_FAIL, REFUSED
from plugins.running import need, run
from support import differential
from support.differential import assert_same, write

from pytest_jail.plugin.compat.known import TABLE

NOT_COMPARED = {"__pycache__", ".pytest_cache", ".coverage", "constants", "unicode_data", "tmp"}
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
MANUAL = Path(__file__).parents[2] / "docs/plugins.md"


def transcript(case, folder, mode):
    """All that the case's runs print and leave."""
    shutil.rmtree(folder, ignore_errors=True)
    (project := folder / "project").mkdir(parents=True)
    for name, text in (("pytest.ini", "[pytest]"), *case.files):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    tests, lines = write(project, test_it=case.source) / "test_it.py", []

    def steady(text):
        for pattern in (UUID, *case.varying):
            text = re.sub(pattern, "", text)
        return differential.steady(text)

    def in_order(text):
        """xdist's workers finish in any order."""
        if "-n" not in mode:
            return text
        text = re.sub(r"(?m)^[.FEsxRM]+ +\[100%\]$|gw\d|,$", "", text)
        return "\n".join(sorted(filter(None, re.split(r"\n|, ", text))))

    for arguments in case.runs:
        if isinstance(arguments, tuple):
            tests.write_text(tests.read_text().replace(*arguments))
            continue
        done = run(project, case.plugin, f"{arguments} {mode}")
        assert not re.search("(?m)^(DISCARDED|LOST|WITHHELD)", done.stdout), done.stdout
        assert ("jail: " in done.stdout) == ("jail" in mode or "mark" in mode), done.stdout
        paths = (
            it for it in folder.rglob("*") if not NOT_COMPARED.intersection(it.relative_to(folder).parts)
        )
        files = [(it.relative_to(folder), it.read_bytes()) for it in paths if it.is_file()]
        texts = (steady(f"{name}\n{data.decode(errors='replace')}") for name, data in files)
        lines += [f"{arguments}: exit {done.returncode}", in_order(steady(done.stdout))]
        lines += sorted(map(in_order, texts))
    return "\n".join(lines)


@pytest.mark.parametrize("case", CASES, ids=lambda it: it.name)
def test_it_agrees(case, tmp_path):
    need(case.name)
    plain = transcript(case, tmp_path / "it", "")
    assert case.shows in plain, plain
    is_carried = any(row.name == case.name and (row.adapter or row.files) for row in TABLE)
    for mode in ("--mark-alternate", "--jail", *["--jail-scope=module"] * is_carried):
        assert_same(plain, transcript(case, tmp_path / "it", mode), mode)
    if case.parallel:
        plain = transcript(case, tmp_path / "it", "-n 2")
        assert_same(plain, transcript(case, tmp_path / "it", "--jail -n 2"), "--jail -n 2")


@pytest.mark.parametrize(("name", "plugin", "option"), REFUSED, ids=[it[0] for it in REFUSED])
@pytest.mark.parametrize("mode", ["--mark-alternate", "--jail", "--mark-alternate -n 2"])
def test_an_option_is_refused_and_the_fix_works(tmp_path, name, plugin, option, mode):
    need(name)
    (project := tmp_path / "project").mkdir()
    write(project, test_it=PASS_AND_FAIL + "\n    import pytest; pytestmark = pytest.mark.benchmark")
    done = run(project, plugin, f"{option} {mode}")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR, done.stdout
    assert f"{name} needs what tests leave" in done.stdout and "Fix: add --jail-off" in done.stdout
    assert not re.search(r"\d (passed|failed)", done.stdout)
    assert re.search("1 failed, 2 passed", run(project, plugin, f"{option} {mode} --jail-off").stdout)


def test_the_manual_and_the_cases_cover_the_table():
    listed = set(re.findall(r"[\w-]+", MANUAL.read_text().lower()))
    tested = {it[0] for it in (*CASES, *REFUSED)}
    known = {row.name for row in TABLE} - {"pytest", "pytest-jail"}
    assert (known | tested) - listed == set()
    assert known - tested == {"anyio", "pytest-forked"}
