"""Fixtures that talk to real PostgreSQL and Redis servers, or start a server of their own."""

import pytest


@pytest.fixture
def url(postgresql):
    return f"postgresql://app@127.0.0.1:{postgresql[0]}/postgres"


def engine(url, first_statement="select 1"):
    return f"""
    import time, pytest, sqlalchemy

    @pytest.fixture(scope="session")
    def engine():
        it = sqlalchemy.create_engine({url.replace("postgresql", "postgresql+psycopg")!r})
        with it.begin() as db:
            db.exec_driver_sql({first_statement!r})
            db.exec_driver_sql("drop table if exists t; create table t(x int)")
        yield it
        it.dispose()

    @pytest.fixture
    def db(engine):
        with engine.connect() as it: yield it
    """


def test_a_pool_is_emptied_so_that_its_tests_keep_fresh_jails(agree, url):
    tests = """
    @pytest.mark.parametrize("turn", range(8))
    def test_prepared(db, turn):
        for n in range(8): db.execute(sqlalchemy.text("insert into t values (:n)"), {"n": n})
        assert db.scalar(sqlalchemy.text("select count(*) from t")) == 8
    """
    done = agree(engine(url) + tests)
    assert done.words() == ["PASSED"] * 8 and not done.lines("SHARED")


def test_a_pool_whose_connection_has_settings_is_kept(agree, url):
    tests = "def test_it(db): assert db.exec_driver_sql('show application_name').scalar() == 'mine'"
    done = agree(engine(url, "set application_name = mine") + tests)
    assert done.words() == ["PASSED"] and done.lines("SHARED")


@pytest.mark.parametrize("first_statement", ["select 1", "set application_name = shared"])
def test_a_killed_tests_row_is_not_committed_by_the_next(run_suite, url, first_statement):
    tests = """
    def test_a(db): db.exec_driver_sql("insert into t values (1)"); time.sleep(20)
    def test_b(db): db.exec_driver_sql("select 1"); db.commit()
    def test_c(db): assert db.exec_driver_sql("select count(*) from t").scalar() == 0
    """
    source = engine(url, first_statement) + tests
    plain = run_suite(source, "--timeout=1.5", plugins=["pytest_timeout"])
    assert run_suite(source, "--jail-timeout=1.5").words() == plain.words() == ["FAILED", "PASSED", "PASSED"]


def test_no_test_gets_a_killed_tests_answer(run_suite, url):
    source = f"""
    import psycopg, pytest
    @pytest.fixture(scope="session")
    def db():
        with psycopg.connect({url!r}, autocommit=True) as it: yield it
    def test_a(db): db.execute("select -1, pg_sleep(1.5)")
    @pytest.mark.parametrize("n", range(3))
    def test_b(db, n): assert db.execute("select %s", [n]).fetchone()[0] == n
    """
    assert run_suite(source, "--jail-timeout=1").words() == ["FAILED", "PASSED", "PASSED", "PASSED"]


PREPARING = {
    "psycopg": "psycopg.connect(URL).close()",
    "a socket": "socket.create_connection(('localhost', int(URL.rpartition(':')[2][:-9]))).close()",
    "a program": "subprocess.run(['psql', URL, '-c', 'select 1'], check=True)",
}


@pytest.mark.parametrize("way", PREPARING)
def test_only_its_own_tests_reach_a_port_that_a_fixture_connected_to(run_suite, url, way):
    source = f"""
    import psycopg, socket, subprocess, pytest
    URL = {url!r}
    @pytest.fixture(scope="session")
    def prepared(): {PREPARING[way]}
    @pytest.mark.parametrize("turn", range(6))
    def test_a(prepared, turn): psycopg.connect(URL).close()
    def test_b(): psycopg.connect(URL).close()
    """
    done = run_suite(source, "--jail")
    assert done.words() == ["PASSED"] * 6 + ["FAILED"], done.output
    assert run_suite(source, *done.fix()).words() == ["PASSED"] * 7


def test_a_later_fixture_that_needs_another_service(agree, url, redis_port):
    source = f"""
    import psycopg, redis, pytest
    @pytest.fixture(scope="session")
    def db():
        with psycopg.connect({url!r}) as it: yield it
    @pytest.fixture(scope="module")
    def cache(db):
        (it := redis.Redis(port={redis_port}, retry=None)).set("a", db.execute("select 7").fetchone()[0])
        return it
    def test_a(db): db.execute("select 1")
    def test_b(cache): assert cache.get("a") == b"7"
    """
    assert agree(source).words() == ["PASSED"] * 2


@pytest.mark.parametrize("place", ["test_it.py", "conftest.py"])
def test_a_connection_from_an_import_is_an_error_with_a_fix(run_suite, url, place):
    opening = f"import psycopg, pytest\ndb = psycopg.connect({url!r})\n"
    test = "def test_it(): assert db.execute('select 1').fetchone() == (1,)"
    files = {"test_it.py": f"from conftest import *\n{test}", "conftest.py": ""}
    files[place] = opening + files[place]
    done = run_suite(files, "--jail")
    assert done.words() == ["FAILED"] and "A fork cannot share that" in done.output
    if place == "conftest.py":
        assert "Fix: open it in a session fixture" in done.output
        files = f"{opening.splitlines()[0]}\n@pytest.fixture(scope='session')\n"
        files += f"def db(): return psycopg.connect({url!r})\n{test.replace('it()', 'it(db)')}"
    assert run_suite(files, *(["--jail"] if place == "conftest.py" else done.fix())).words() == ["PASSED"]


def test_a_pool_from_an_import_connects_anew(agree, redis_port):
    source = f"""
    import redis, pytest
    (it := redis.Redis(port={redis_port})).set("a", "A")
    @pytest.mark.parametrize("turn", range(3))
    def test_it(turn): assert it.get("a") == b"A"
    """
    assert agree(source, modes=[f"--jail-connect={redis_port}"]).words() == ["PASSED"] * 3


@pytest.mark.parametrize("output", ["subprocess.DEVNULL", "open(folder / 'log', 'wb')", "subprocess.PIPE"])
def test_a_fixture_that_starts_a_server_process(agree, output, redis_port):
    source = f"""
    import os, redis, socket, subprocess, time, pytest

    @pytest.fixture(scope="session")
    def server(tmp_path_factory):
        folder = tmp_path_factory.mktemp("redis")
        with socket.create_server(("127.0.0.1", 0)) as it: port = it.getsockname()[1]
        argv = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--unixsocket", "s", "--save", ""]
        argv[6] = path = str(folder / "s") if len(str(folder)) < 100 else f"/tmp/s{{port}}"
        with subprocess.Popen(argv, stdout=(log := {output}), cwd=folder) as process:
            while not os.path.exists(path): time.sleep(0.01)
            yield port, path
            process.terminate()

    @pytest.mark.parametrize("turn", range(3))
    def test_it(server, turn):
        assert redis.Redis(port=server[0]).incr("n") == turn + 1
        assert redis.Redis(unix_socket_path=server[1]).ping()
    """
    done = agree(source)
    assert done.words() == ["PASSED"] * 3 and bool(done.lines("SHARED")) == ("PIPE" in output)


DJANGO = {
    "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = settings\npythonpath = .",
    "urls.py": """
    from django.contrib.auth.models import Group
    from django.http import HttpResponse
    from django.urls import path
    urlpatterns = [path("n", lambda request: HttpResponse(str(Group.objects.count())))]
    """,
    "test_it.py": """
    import os, urllib.request, pytest
    from django.contrib.auth.models import Group
    from django.test import LiveServerTestCase, TestCase

    def add_the_first():
        assert Group.objects.create(name="a") and Group.objects.count() == 1

    @pytest.mark.django_db
    @pytest.mark.parametrize("turn", range(3))
    def test_marked(turn): add_the_first()
    def test_transactional(transactional_db): add_the_first()
    def test_ought_to_fail(db, client): assert client.get("/n").content == b"1"
    def test_without_database(): pass

    def test_live(live_server):
        add_the_first()
        assert urllib.request.urlopen(f"{live_server}/n").read() == b"1"

    class Prepared(TestCase):
        @classmethod
        def setUpTestData(cls): add_the_first()
        def test_one(self): Group.objects.get().delete()
        test_two = test_one

    class Served(LiveServerTestCase):
        def test_it(self): assert urllib.request.urlopen(f"{self.live_server_url}/n").read() == b"0"
    """,
}


@pytest.mark.parametrize("database", ["memory", "file", "tcp", "unix"])
def test_django(agree, postgresql, database):
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    server = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "app",
        "PORT": postgresql[0],
    }
    chosen = {
        "memory": sqlite,
        "file": sqlite | {"TEST": {"NAME": "test.sqlite3"}},
        "tcp": server | {"HOST": "localhost"},
        "unix": server | {"HOST": postgresql[1]},
    }[database]
    settings = f"""
    SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS, STATIC_URL = "x", "urls", ["*"], "/s/"
    INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
    DATABASES = {{"default": {chosen!r}}}
    """
    done = agree(
        DJANGO | {"settings.py": settings}, plugins=["pytest_django.plugin"], modes=["--jail", "--jail -n2"]
    )
    assert done.words().count("PASSED") == 9 and done.words().count("FAILED") == 1


def test_a_refused_socket_is_named(run_suite, postgresql):
    port, folder = postgresql
    source = f"""
    import psycopg
    def test_it(): psycopg.connect(host={folder!r}, port={port}, user="app", dbname="postgres").close()
    """
    done = run_suite(source, "--jail")
    assert done.words() == ["FAILED"] and done.fix() == [f"--jail-connect={folder}/.s.PGSQL.{port}"]
    assert run_suite(source, *done.fix()).words() == ["PASSED"]


def test_a_fixture_whose_program_cannot_run_in_a_jail_stays_outside(run_suite, url, caller):
    (tool := caller.home / "start-service").write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    source = f"""
    import psycopg, subprocess, pytest

    @pytest.fixture(scope="session")
    def service():
        subprocess.run([{str(tool)!r}], check=True)
        with psycopg.connect({url!r}) as it: yield it

    @pytest.fixture(scope="session")
    def own(service):
        with psycopg.connect({url!r}) as it: yield it

    def test_connects(service): psycopg.connect({url!r}).close()
    def test_uses_its_connection(service): service.execute("select 1")
    def test_with_the_fix(own): own.execute("select 1")
    """
    done = run_suite(source, "--jail")
    assert done.words() == ["PASSED", "FAILED", "PASSED"], done.output
    assert "Fix: open it in a fixture of its own" in done.output


def test_sockets_that_a_fixture_has_forbidden_do_not_stop_the_jails_own(agree, url):
    source = f"""
    import psycopg, socket, pytest

    @pytest.fixture(scope="session")
    def offline():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "socket", None)
            yield

    @pytest.fixture(scope="session")
    def db(offline):
        with psycopg.connect({url!r}) as it: yield it

    def test_it(db): db.execute("select 1")
    """
    assert agree(source, modes=["--jail"]).words() == ["PASSED"]
