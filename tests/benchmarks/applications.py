"""Tests and queries that need a real PostgreSQL server, beside the same without a jail."""

import re
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from harness import Race, command

from pytest_jail import Jail

sys.path.append(str(Path(__file__).parent.parent))

from support.services import postgresql

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "django"]
SETTINGS = """
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "x", "urls", ["*"]
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "django.contrib.sessions"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "app"}}
"""
URLS = """
from django.http import JsonResponse
from django.urls import path

def groups(request): return JsonResponse({"names": [it.name for it in request.user.groups.all()]})
urlpatterns = [path("groups", groups)]
"""
TESTS = {
    "that each log in and make a request": """
def test_{n}(client, django_user_model):
    user = django_user_model.objects.create(username="user {n}")
    user.groups.create(name="staff")
    client.force_login(user)
    assert client.get("/groups").json() == {{"names": ["staff"]}}
""",
    "of two queries": """
def test_{n}(django_user_model):
    django_user_model.objects.create(username="user {n}")
    assert django_user_model.objects.count() == 1
""",
}
QUERIES = """
import sys, time, psycopg
with psycopg.connect(f"postgresql://app@127.0.0.1:{sys.argv[1]}/postgres", autocommit=True) as db:
    start = time.perf_counter()
    for n in range(10_000):
        assert db.execute("select %s::int", [n]).fetchone() == (n,)
    print(time.perf_counter() - start)
"""


def django(folder):
    with postgresql() as (port, sockets):
        (folder / "pytest.ini").write_text("[pytest]\nDJANGO_SETTINGS_MODULE = settings\npythonpath = .")
        (folder / "urls.py").write_text(URLS)

        def plain_and_a_set_up():
            """The first test's setup is that of the database."""
            start = time.perf_counter()
            output = subprocess.check_output([*PYTEST, "--durations=1"], cwd=folder, text=True)
            assert "500 passed" in output
            return time.perf_counter() - start + float(re.search(r"([\d.]+)s setup", output)[1])

        for (name, test), (way, host) in product(
            TESTS.items(), {"TCP": "127.0.0.1", "a socket": sockets}.items()
        ):
            (folder / "settings.py").write_text(
                f"{SETTINGS}DATABASES['default'] |= dict(HOST={host!r}, PORT={port})"
            )
            (folder / "test_it.py").write_text("".join(test.format(n=n) for n in range(500)))
            ours = command([*PYTEST, "--jail"], "500 passed", cwd=folder)
            peers = {"plain, and one more set-up": plain_and_a_set_up}
            yield Race(f"500 Django tests {name}, by {way}", ours, peers, 1 / 1.3, 500, 3)


def queries(folder):
    with postgresql() as (port, _), Jail(connect=port) as jail:
        argv = [sys.executable, "-c", QUERIES, str(port)]

        def side(run):
            return lambda: float(run(argv, capture_output=True, check=True).stdout)

        yield Race(
            "10,000 queries through connect", side(jail.run), {"directly": side(subprocess.run)}, 0.5, 10_000
        )


BENCHMARKS = [django, queries]
