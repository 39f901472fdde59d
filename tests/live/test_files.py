"""Wide fixtures and imports that hold files open."""

import gzip
import io
import sqlite3
import zipfile
from contextlib import closing

import pytest


def database(rows):
    with closing(sqlite3.connect(":memory:")) as it:
        it.execute("create table t(v)")
        it.executemany("insert into t values (?)", [("x" * 100,)] * rows)
        it.commit()
        return it.serialize()


def rows(files):
    with closing(sqlite3.connect(":memory:")) as it:
        it.deserialize(files["data.db"])
        assert it.execute("pragma integrity_check").fetchall() == [("ok",)]
        return sorted(files), it.execute("select v, count(*) from t group by v").fetchall()


CONNECTED = """
    import os, sqlite3, pytest

    @pytest.fixture(scope="session")
    def db():
        it = sqlite3.connect("data.db")
        yield it
        it.close()
"""


def test_what_is_committed_reaches_the_database_and_nothing_else(agree):
    source = f"""{CONNECTED}
    def test_commits(db):
        with db: db.execute("insert into t values ('kept')")
    def test_does_not(db): db.execute("update t set v = 'changed' || v")
    """
    done = agree({"test_it.py": source, "data.db": database(50_000)}, read=rows)
    assert rows(done.files)[1] == [("kept", 1), ("x" * 100, 50_000)]


def test_a_kill_in_a_transaction_leaves_the_database_whole(run_suite):
    source = f"""{CONNECTED}
    def test_killed(db): db.execute("update t set v = v || v"); os.abort()
    def test_after(db): assert db.execute("select max(length(v)) from t").fetchone() == (100,)
    """
    done = run_suite({"test_it.py": source, "data.db": (before := database(50_000))}, "--jail")
    assert done.outcomes == [("test_after", "PASSED"), ("test_killed", "FAILED")]
    assert done.files["data.db"] == before


@pytest.mark.parametrize(
    "place", ["'data.db'", "folder / 'data.db'", "tmp_path_factory.mktemp('a') / 'data.db'"]
)
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_second_connection_sees_the_same_world(agree, place, journal):
    source = f"""
    import sqlite3, pytest
    from contextlib import closing

    @pytest.fixture(scope="session")
    def folder(tmp_path_factory): return tmp_path_factory.mktemp("outer")

    @pytest.fixture(scope="session")
    def db(folder, tmp_path_factory):
        (folder / "made once").mkdir()
        with closing(sqlite3.connect(path := {place})) as it:
            it.executescript("pragma journal_mode={journal}; create table t(v)")
            yield it, path

    def test_ought_to_fail(db):
        with closing(sqlite3.connect(db[1], autocommit=True)) as other:
            other.execute("insert into t values (1)")
        assert db[0].execute("select * from t").fetchall() == []
    """
    assert agree(source, modes=["--jail"], read=sorted).words() == ["FAILED"]


ARCHIVES = """
    import gzip, zipfile, pytest

    @pytest.fixture(scope="session")
    def out():
        with gzip.open("log.gz", "at") as log, zipfile.ZipFile("a.zip", "w") as archive:
            yield log, archive

    @pytest.mark.parametrize("i", [0, pytest.param(1, marks=pytest.mark.jail), 2])
    def test_row(out, i):
        out[0].write(f"row {i};")
        out[1].writestr(f"f{i}", "x")
"""


def contents(files):
    return gzip.decompress(files["log.gz"]), zipfile.ZipFile(io.BytesIO(files["a.zip"])).namelist()


def test_archives_are_whole(agree):
    assert contents(agree(ARCHIVES, read=contents).files) == (b"row 0;row 1;row 2;", ["f0", "f1", "f2"])


def names(archive):
    return zipfile.ZipFile(io.BytesIO(archive)).namelist()


@pytest.mark.parametrize("arguments", [[], ["--jail", "--jail-scope=test"]])
def test_a_file_that_a_second_set_up_empties_is_kept_and_is_an_error(run_suite, arguments):
    done = run_suite(ARCHIVES, *arguments)
    assert done.status == 1 and "Fix: use --jail --jail-scope=auto " in done.output
    assert contents(done.files) == (b"row 0;row 1;row 2;", ["f2"])
    assert [names(done.files[it]) for it in ("a.zip.part1", "a.zip.part2")] == [["f0"], ["f1"]]
    for fixed in (
        run_suite(ARCHIVES, *arguments, "--jail", "--jail-scope=auto"),
        run_suite(ARCHIVES.replace('"w"', '"a"'), *arguments),
    ):
        assert fixed.status == 0 and contents(fixed.files) == (b"row 0;row 1;row 2;", ["f0", "f1", "f2"])


def test_a_file_that_the_teardown_removes_may_be_emptied(agree):
    source = ARCHIVES.replace("yield log, archive\n", "yield log, archive\n        os.remove('a.zip')\n")
    done = agree(f"    import os{source}", modes=["-v", "--jail --jail-scope=test"], read=sorted)
    assert done.status == 0


KILLED = """
    @pytest.mark.xfail(raises=pytest_jail.Crashed)
    def test_killed({}): {}; os.abort()
"""


def test_rows_that_an_expected_kill_takes_from_an_archive_are_an_error(run_suite, caller):
    source = f"    import os, pytest_jail{ARCHIVES}{KILLED.format('out', 'pass')}"
    done = run_suite(source, "--jail")
    assert done.status == 1 and "a.zip lacks what earlier tests wrote" in done.output
    source = source.replace('scope="session"', "").replace('"w"', '"a"')
    fixed = run_suite(source, "--jail", f"--jail-mounts={caller.home}/project:rw", "-k", "row")
    assert fixed.status == 0 and contents(fixed.files) == (b"row 0;row 1;row 2;", ["f0", "f1", "f2"])


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_what_was_committed_before_a_kill_stays(run_suite, journal, caller):
    source = f"""    import pytest_jail{CONNECTED}
    def test_before(db):
        db.execute("pragma journal_mode={journal}")
        with db: db.execute("insert into t values ('before')")
    {KILLED.format("db", "db.execute('update t set v = v || v')")}
    def test_after(db):
        with db: db.execute("insert into t values ('after')")
    """
    done = run_suite({"test_it.py": source, "data.db": database(30_000)}, "--jail")
    assert done.status == 0, done.output
    with closing(sqlite3.connect(caller.home / "project/data.db")) as db:
        found = db.execute("select v, count(*) from t group by v").fetchall()
    assert found == [("after", 1), ("before", 1), ("x" * 100, 30_000)]


def test_two_workers_that_change_one_database_lose_nothing(run_suite):
    source = f"""    import time{CONNECTED}
    @pytest.mark.parametrize("i", range(2))
    def test_it(db, i):
        with db: db.execute("insert into t values (?)", [str(i)])
        time.sleep(2 + i)
    """
    files = {"test_it.py": source, "data.db": database(0)}
    done = run_suite(files, "--jail", "-n2")
    assert done.status == 1 and "Fix: use -n0" in done.output
    parts = [rows({"data.db": done.files[it]})[1] for it in ("data.db", "data.db.part1")]
    assert sorted(parts) == [[("0", 1)], [("1", 1)]]
    fixed = run_suite(files, "--jail", "-n2", "-n0")
    assert fixed.status == 0 and rows(fixed.files)[1] == [("0", 1), ("1", 1)]


def test_a_trial_does_not_undo_what_another_worker_commits_meanwhile(run_suite):
    source = """
    import sqlite3, time, pytest

    @pytest.fixture(scope="session")
    def db(worker_id):
        it = sqlite3.connect("data.db")
        time.sleep(2.5 if worker_id == "gw0" else 1)
        yield it
        it.close()

    @pytest.mark.jail
    def test_reads(db): db.execute("select * from t")
    def test_writes(db):
        with db: db.execute("insert into t values ('kept')")
        time.sleep(3)
    """
    done = run_suite({"test_it.py": source, "data.db": database(0)}, "-n2")
    assert done.status == 0 and rows(done.files)[1] == [("kept", 1)]


@pytest.mark.parametrize("who", ["another worker", "its teardown"])
def test_a_trial_is_undone_unless_another_worker_has_come_and_gone(run_suite, who):
    source = f"""
    import contextlib, os, sqlite3, time, pytest

    def add(word):
        with contextlib.closing(sqlite3.connect("data.db")) as it, it:
            it.execute("insert into t values (?)", [word])

    def wait_for(path):
        for _ in range(600):
            if not os.path.exists(path): time.sleep(0.05)

    @pytest.fixture(scope="session")
    def db():
        it = sqlite3.connect("data.db")
        if {who == "another worker"}: os.makedirs("began", exist_ok=True); wait_for("ended")
        yield it
        it.close()
        if {who == "its teardown"}: add("kept")

    @pytest.mark.jail
    def test_reads(db): db.execute("select * from t")
    def test_writes():
        if {who == "another worker"}: wait_for("began"); add("kept"); os.mkdir("ended")
    """
    done = run_suite({"test_it.py": source, "data.db": database(0)}, "-n2")
    assert done.status == 0 and rows(done.files)[1] == [("kept", 1)], done.output


def test_a_writer_with_state_of_its_own(agree):
    source = """
    import pytest

    class Rows:
        def __init__(self, file): self.file, self.comma = file, "["
        def add(self, row): self.file.write(f"{self.comma}{row}"); self.comma = ","

    @pytest.fixture(scope="module")
    def rows():
        with open("rows.json", "w") as file:
            yield Rows(file)
            file.write("]")

    @pytest.mark.parametrize("i", range(3))
    def test_it(rows, i): rows.add(i)
    """
    assert agree(source).files["rows.json"] == b"[0,1,2]"


def test_logs_stay_real_and_their_tests_keep_fresh_jails(agree):
    source = """
    import logging, os, pytest

    logging.getLogger("app").addHandler(logging.FileHandler("import.log", "w"))

    @pytest.fixture(scope="session")
    def log():
        with open("fixture.log", "a") as appended, open("plain.txt", "w") as written:
            yield appended, written

    @pytest.mark.parametrize("i", [0, pytest.param(1, marks=pytest.mark.jail), 2])
    def test_it(log, i):
        logging.getLogger("app").error(i)
        for file in log: print(i, file=file)
    """
    done = agree(source, modes=["--jail", "-v"])
    assert {done.files[it] for it in ("import.log", "fixture.log", "plain.txt")} == {b"0\n1\n2\n"}
    assert not done.lines("SHARED")


IMPORTED = {
    "gzip": ("gzip.open('out.gz', 'wt')", "it.write('row')"),
    "lzma": ("lzma.open('out.xz', 'wb')", "it.write(b'row')"),
    "sqlite": ("sqlite3.connect('data.db', autocommit=True)", "it.execute('insert into t values (1)')"),
    "pipe": ("subprocess.Popen(['cat'], stdin=-1, stdout=-1, bufsize=0)", "it.stdin.write(b'row')"),
}


@pytest.mark.parametrize("kind", IMPORTED)
def test_writing_to_what_an_import_opened_is_an_error_with_a_fix(run_suite, kind):
    opening, use = IMPORTED[kind]
    source = f"""
    import gzip, lzma, sqlite3, subprocess
    it = {opening}
    def test_other(): pass
    def test_uses(): {use}
    """
    files = {"test_it.py": source, "data.db": database(1)}
    done = run_suite(files, "--jail")
    assert done.words() in (["PASSED", "ERROR"], ["PASSED", "FAILED"]), done.output
    assert (
        "which an import holds outside the jail" in done.output and done.files["data.db"] == files["data.db"]
    )
    assert run_suite(files, *done.fix()).words() == ["PASSED"] * 2


def test_what_an_import_opened_can_be_read(agree):
    source = """
    import sqlite3, tempfile, pytest
    db, spool = sqlite3.connect("data.db"), tempfile.TemporaryFile()
    spool.write(b"imported")

    @pytest.mark.parametrize("turn", range(2))
    def test_it(turn):
        assert db.execute("select count(*) from t").fetchone() == (3,)
        spool.seek(0)
        assert spool.read() == b"imported"
    """
    assert agree({"test_it.py": source, "data.db": database(3)}).words() == ["PASSED"] * 2


def test_a_set_up_that_meets_its_trials_leftovers_says_so(run_suite):
    source = """
    import os, sqlite3, pytest
    @pytest.fixture(scope="session")
    def db():
        os.makedirs("data")
        return sqlite3.connect("data/data.db")
    def test_it(db): db.execute("create table t(v)")
    """
    done = run_suite(source, "--jail")
    assert done.words() == ["ERROR"] and "or allow for it" in done.output
    assert run_suite(source.replace('"data")', '"data", exist_ok=True)'), "--jail").words() == ["PASSED"]
