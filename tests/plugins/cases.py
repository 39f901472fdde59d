"""A small suite for each plugin, as its users would write it. Most have a test that ought to fail."""

from typing import NamedTuple


class Case(NamedTuple):
    #: The distribution, and the name by which ``-p`` loads it.
    name: str
    plugin: str
    source: str
    #: The arguments of each run in turn. A pair of texts edits the tests instead.
    runs: tuple = ("",)
    #: Text that plain pytest's last run must print or write, which shows that the plugin did its work.
    shows: str = "1 failed"
    files: tuple = ()
    #: Patterns for what differs from run to run, in the output and in files.
    varying: tuple = ()
    #: False if plain xdist gives results that depend on the scheduling.
    parallel: bool = True


PASS_AND_FAIL = """
    def test_passes(): pass
    def test_fails(): assert 1 == 2
    def test_passes_too(): pass
"""
NUMBERS = r"[\d,]*\d(\.\d+)?(e-?\d+)?"
TIMES = r"\d+\.\d+(e-?\d+)?|\d{9,}"
SERVER = """
    import http.server, threading, urllib.request, pytest

    @pytest.fixture
    def url(request):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response_only(200); self.end_headers(); self.wfile.write(b"recorded")

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            yield f"http://127.0.0.1:{server.server_port}/"
            server.shutdown()

    @pytest.fixture(scope="module")
    def vcr_config(): return {"match_on": ["method", "path"]}

    @pytest.mark.vcr
    def test_one(url): assert urllib.request.urlopen(url).read() == b"recorded"

    @pytest.mark.vcr
    def test_two(url): assert urllib.request.urlopen(url).read() == b"recorded"
"""
OFFLINE = ('write(b"recorded")', 'write(b"changed")')
PORTS = (r"(?<=127\.0\.0\.1:)\d+",)
CHANGE = ("OLD", "NEW")


def simple(name, plugin, arguments, shows="1 failed", **more):
    return Case(name, plugin, PASS_AND_FAIL, (arguments,), shows, **more)


CASES = [
    simple("pytest-cov", "pytest_cov", "--cov=. --cov-report=term-missing --cov-fail-under=100", "TOTAL"),
    Case(
        "pytest-asyncio",
        "asyncio",
        """
        import asyncio, pytest, pytest_asyncio

        @pytest_asyncio.fixture
        async def value(): yield await asyncio.sleep(0, 1)

        @pytest.mark.asyncio
        @pytest.mark.parametrize("expected", [1, 1, 2])
        async def test_it(value, expected): assert value == expected
        """,
        ("-o asyncio_default_fixture_loop_scope=function",),
    ),
    Case(
        "pytest-json-ctrf",
        "ctrf",
        """
        import pytest

        @pytest.mark.filterwarnings("default")
        @pytest.mark.parametrize("number", [1, 2])
        def test_it(number): assert number == 1
        """,
        ("--ctrf=report.json",),
        '"filterwarnings::default"',
        varying=(r'"(duration|start|stop)": \d+', r'"timestamp": "[^"]*"', r',\s*"jail"'),
    ),
    simple("pytest-xdist", "xdist", "-n 2 --dist=loadfile", parallel=False),
    Case(
        "pytest-mock",
        "pytest_mock",
        """
        import os, pytest

        @pytest.mark.parametrize("expected", ["/a", "/b", "/a"])
        def test_it(mocker, expected):
            remove = mocker.patch("os.remove")
            os.remove("/a")
            remove.assert_called_once_with(expected)
        """,
        ("--tb=line",),
    ),
    Case(
        "typeguard",
        "typeguard",
        """
        import library

        def test_right(): library.double(1)
        def test_right_too(): library.double(2)
        def test_wrong(): library.double("1")
        """,
        ("--typeguard-packages=library --tb=short",),
        "TypeCheckError",
        files=(("library.py", "def double(number: int) -> int: return number * 2"),),
    ),
    Case(
        "pytest-timeout",
        "timeout",
        "import time\ndef test_slow(): time.sleep(60)\ndef test_quick(): pass",
        ("--timeout=1 --tb=line --show-capture=no",),
        "Timeout",
    ),
    simple("pytest-rerunfailures", "rerunfailures", "--reruns=2", "2 rerun"),
    simple("pytest-metadata", "metadata", "--metadata key value --verbose", "'key': 'value'", parallel=False),
    Case(
        "time-machine",
        "time_machine",
        """
        import datetime, pytest

        @pytest.mark.parametrize("year", [1999, 2000, 1999])
        def test_it(time_machine, year):
            time_machine.move_to(datetime.datetime(1999, 6, 1), tick=False)
            assert datetime.date.today().year == year
        """,
    ),
    Case(
        "pytest-html",
        "metadata html html_fixtures",
        """
        import pytest_html

        def test_one(extras): extras.append(pytest_html.extras.text("attached"))
        def test_two(): assert 0
        """,
        ("--html=report.html --self-contained-html",),
        "YXR0YWNoZWQ=",
        varying=(r"\d\d:\d\d:\d\d|\d+ ms", r"\[gw\d\] linux -- Python [^\\]*\\n(\\n)?"),
        parallel=False,
    ),
    Case(
        "pytest-env",
        "env",
        """
        import os
        def test_one(): assert os.environ['MODE'] == 'x'
        def test_two(): assert not os.getenv('MODE')
        """,
        ("-o env=MODE=x",),
    ),
    Case(
        "pytest-django",
        "django",
        """
        import pytest
        from django.contrib.auth.models import User

        @pytest.mark.django_db
        @pytest.mark.parametrize("expected", [1, 2, 1])
        def test_it(expected):
            User.objects.create(username="one")
            count = User.objects.count()
            assert count == expected
        """,
        ("--ds=settings",),
        files=(
            (
                "settings.py",
                "INSTALLED_APPS = ['django.contrib.auth', 'django.contrib.contenttypes']\n"
                "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': ':memory:'}}",
            ),
        ),
    ),
    Case(
        "respx",
        "respx",
        """
        import httpx, pytest

        @pytest.mark.parametrize("expected", [204, 200])
        def test_it(respx_mock, expected):
            respx_mock.get("http://localhost/").respond(204)
            assert httpx.get("http://localhost/").status_code == expected
        """,
    ),
    Case(
        "pytest-split",
        "pytest-split",
        PASS_AND_FAIL,
        ("--splits=1 --group=1", "--store-durations"),
        "test_it.py::test_fails",
        varying=(TIMES,),
    ),
    Case(
        "pytest-benchmark",
        "benchmark",
        """
        import time, pytest

        @pytest.mark.parametrize("pause", [0.001], ids=["it"])
        def test_one(benchmark, pause):
            benchmark.extra_info["size"] = 3
            benchmark.pedantic(time.sleep, args=[pause], rounds=3)

        @pytest.mark.benchmark(group="other", cprofile=True)
        def test_two(benchmark): benchmark.pedantic(time.sleep, args=[0.001], rounds=2)
        """,
        (
            "--benchmark-save=base --benchmark-time-unit=s --benchmark-columns=rounds",
            ("0.001", "0.2"),
            "--benchmark-compare --benchmark-compare-fail=min:0.1 --benchmark-json=out.json "
            "--benchmark-time-unit=s --benchmark-columns=rounds",
        ),
        "Performance has regressed",
        varying=(NUMBERS, r'"outliers": "[^"]*"', r"(?s)Traceback \(most.*(?=\npytest_benchmark)"),
        parallel=False,  # it turns itself off
    ),
    Case(
        "pytest-json-report",
        "metadata pytest_jsonreport",
        """
        import logging

        def test_one(json_metadata):
            json_metadata["key"] = "value"
            print("printed"); logging.warning("logged")

        def test_two(): assert 0
        """,
        ("--json-report --json-report-indent=1 --json-report-omit=keywords",),
        '"key": "value"',
        varying=(TIMES, r'"(process|thread)": \d+'),
    ),
    simple("pytest-repeat", "repeat", "--count=3", "3 failed"),
    Case(
        "pytest-socket",
        "socket",
        """
        import socket, pytest

        def test_blocked(): socket.socket()

        @pytest.mark.enable_socket
        def test_allowed(): socket.socket().close()

        def test_none(): pass
        """,
        ("--disable-socket --tb=line",),
        "SocketBlockedError",
    ),
    Case(
        "syrupy",
        "syrupy",
        """
        import pytest
        from syrupy.extensions.single_file import SingleFileSnapshotExtension

        def test_amber(snapshot):
            assert snapshot == {"a": "OLD"}
            assert snapshot(name="named") == [1, "\\r"]

        def test_unchanged(snapshot): assert snapshot == "same"
        def test_bytes(snapshot): assert snapshot(extension_class=SingleFileSnapshotExtension) == b"\\0OLD"
        def test_OLD_name(snapshot): assert snapshot == 1

        def test_late_import(snapshot):
            from syrupy.extensions.json import JSONSnapshotExtension
            assert snapshot.use_extension(JSONSnapshotExtension) == {"b": "OLD"}
        """,
        ("", "--snapshot-update", "", CHANGE, "", "--snapshot-update-new-only", "--snapshot-update"),
        "3 snapshots updated. 1 unused snapshot deleted",
    ),
    Case(
        "pytest-playwright",
        "playwright",
        """
        import os

        def test_artifact(output_path):
            os.makedirs(output_path)
            with open(f"{output_path}/trace.txt", "w") as file: file.write("traced")
        """,
        shows="traced",
    ),
    simple("pytest-custom-exit-code", "custom_exit_code", "--suppress-tests-failed-exit-code"),
    Case(
        "pytest-order",
        "pytest_order",
        """
        import pytest
        @pytest.mark.order(2)
        def test_a(): pass
        @pytest.mark.order(1)
        def test_b(): assert 0
        """,
        shows="test_it.py F.",
    ),
    Case(
        "pytest-httpx",
        "pytest_httpx",
        """
        import httpx

        def test_unused(httpx_mock): httpx_mock.add_response()

        def test_used(httpx_mock):
            httpx_mock.add_response()
            httpx.get("http://localhost/")
        """,
        ("--tb=line",),
        "1 error",
    ),
    simple("pytest-instafail", "instafail", "--instafail"),
    Case(
        "allure-pytest",
        "allure_pytest",
        """
        import allure, pytest

        @pytest.fixture
        def narrow(): yield

        @allure.feature("a feature")
        def test_steps(narrow):
            with allure.step("first"):
                allure.attach("attached", name="note")
            print("printed")
            assert 1 == 2

        def test_passes(): allure.dynamic.title("a title")
        """,
        ("--alluredir=../results",),
        '"name": "first"',
        varying=(
            TIMES,
            r'"name": "(host|thread)", "value": "[^"]*"',
            r'\{"name": "tag", "value": "jail"\}, ',
        ),
    ),
    Case(
        "pytest-randomly",
        "randomly",
        """
        import random, pytest
        @pytest.mark.parametrize('n', range(8))
        def test_it(n): assert random.random() > 1
        """,
        ("-p no:cacheprovider --randomly-seed=3",),
        "8 failed",
    ),
    simple("pytest-sugar", "sugar", "--force-sugar", varying=(TIMES,), parallel=False),
    Case(
        "pytest-recording",
        "recording",
        SERVER,
        ("--record-mode=once", OFFLINE, "", "--record-mode=rewrite --tb=line --show-capture=no"),
        "2 failed",
        varying=PORTS,
    ),
    Case(
        "pytest-aiohttp",
        "asyncio aiohttp",
        """
        import pytest
        from aiohttp import web

        @pytest.mark.parametrize("expected", [404, 200])
        async def test_it(aiohttp_client, expected):
            status = (await (await aiohttp_client(web.Application())).get("/")).status
            assert status == expected
        """,
        ("--asyncio-mode=auto -o asyncio_default_fixture_loop_scope=function",),
    ),
    Case(
        "pytest-dotenv",
        "dotenv",
        """
        import os
        def test_one(): assert os.environ['MODE'] == 'x'
        def test_two(): assert not os.getenv('MODE')
        """,
        files=((".env", "MODE=x"),),
    ),
    Case(
        "pytest-subtests",
        "",
        """
        def test_it(subtests):
            for number in range(3):
                with subtests.test(number=number): assert number != 1
        """,
        shows="SUBFAIL",
    ),
    Case(
        "flaky",
        "flaky",
        """
        from flaky import flaky

        @flaky(max_runs=3)
        def test_fails(): assert 0

        @flaky(max_runs=3, min_passes=2)
        def test_passes(): pass
        """,
        shows="it passed 0 out of the required 1 times",
        varying=(r"(?m)^\t(<class|\[<Traceback).*",),
    ),
    Case(
        "pytest-check",
        "check",
        """
        def test_soft(check):
            check.equal(1, 2)
            check.is_in("a", "b")

        def test_passes(check): check.equal(1, 1)
        """,
        shows="Failed Checks: 2",
    ),
    Case(
        "pytest-github-actions-annotate-failures",
        "pytest_github_actions_annotate_failures",
        """
        import os
        os.environ['GITHUB_ACTIONS'] = 'true'
        def test_fails(): assert 0
        def test_passes(): pass
        """,
        shows="::error file=",
        parallel=False,
    ),
    Case(
        "pytest-bdd",
        "pytest-bdd",
        """
        from pytest_bdd import given, parsers, scenarios, then

        scenarios("sums.feature")

        @given(parsers.parse("the number {number:d}"), target_fixture="number")
        def _(number): return number

        @then("it is odd")
        def _(number): assert number % 2
        """,
        ("--cucumberjson=report.json --tb=line",),
        '"name": "it is odd"',
        files=(
            (
                "sums.feature",
                "@tag\nFeature: Sums\n"
                + "".join(
                    f"  Scenario: {it}\n    Given the number {it}\n    Then it is odd\n" for it in "231"
                ),
            ),
        ),
        varying=(r'"duration": \d+',),
    ),
    simple("pytest-test-groups", "test-groups", "--test-group-count=2 --test-group=1", "2 passed"),
    Case(
        "pytest-memray",
        "memray",
        """
        import pytest

        def test_large(): assert bytearray(30 << 20)

        def test_medium(): assert bytearray(20 << 20)

        @pytest.mark.limit_memory("1 MB")
        def test_limited(): assert bytearray(10 << 20)
        """,
        ("--memray",),
        "Allocation results for test_it.py::test_large",
        # A plain worker's other threads allocate too.
        varying=(r"(?m)^(\t\t- (?!test_)|\t 📏|\t 📊| +(- |\.\.\.|\w+:/)).*\n",),
    ),
    simple("pytest-random-order", "random_order", "--random-order-seed=5"),
    Case(
        "pytest-retry",
        "pytest-retry",
        """
        import pytest

        attempts = []

        @pytest.mark.flaky(retries=2)
        def test_third_time():
            attempts.append(1)
            assert len(attempts) == 3

        def test_passes(): pass

        @pytest.mark.flaky(retries=1)
        def test_never(): assert 0
        """,
        shows="test_third_time passed on attempt 3",
        varying=(r"(?m)^\t +(File |.*\^|[a-z]).*\n",),
    ),
    Case(
        "pytest-factoryboy",
        "pytest-factoryboy",
        """
        import dataclasses, factory, pytest
        from pytest_factoryboy import register

        @dataclasses.dataclass
        class Book:
            title: str

        @register
        class BookFactory(factory.Factory):
            class Meta: model = Book
            title = "usual"

        @pytest.mark.parametrize("book__title", ["other", "usual"])
        def test_it(book): assert book.title == "usual"
        """,
    ),
    Case(
        "pytest-snapshot",
        "snapshot",
        """
        def test_one(snapshot): snapshot.assert_match("OLD", "one.txt")

        def test_two(snapshot): snapshot.assert_match("same", "two.txt")

        def test_folder(snapshot):
            snapshot.snapshot_dir = "expected"
            snapshot.assert_match_dir({"OLD.txt": "text"}, "tree")
        """,
        ("--snapshot-update", "", CHANGE, "", "--snapshot-update --allow-snapshot-deletion", ""),
        "3 passed",
    ),
    Case("pytest-vcr", "vcr", SERVER, ("", OFFLINE, ""), "2 passed", varying=PORTS),
    Case(
        "pytest-dependency",
        "dependency",
        """
        import pytest

        @pytest.mark.dependency()
        def test_a(): assert 0

        @pytest.mark.dependency()
        def test_b(): pass

        @pytest.mark.dependency(depends=["test_a"])
        def test_c(): pass

        @pytest.mark.dependency(depends=["test_b"])
        def test_d(): pass
        """,
        ("--dist=loadfile",),
        "1 failed, 2 passed, 1 skipped",
        parallel=False,
    ),
    Case(
        "pytest-lazy-fixtures",
        "pytest_lazyfixture",
        """
        import pytest
        from pytest_lazy_fixtures import lf

        @pytest.fixture
        def nothing(): return None

        @pytest.mark.parametrize("value", [*range(15), lf("nothing")])
        def test_it(value): assert value is not None
        """,
    ),
    Case(
        "pytest-freezegun",
        "freezegun",
        """
        import datetime, pytest

        @pytest.mark.freeze_time("1999-06-01")
        @pytest.mark.parametrize("year", [1999, 2000])
        def test_it(year): assert datetime.date.today().year == year
        """,
        ("-W ignore",),
    ),
    Case(
        "pytest-datadir",
        "pytest-datadir",
        """
        def test_one(datadir): assert (datadir / "one.txt").read_text() == "data"
        def test_two(datadir): assert (datadir / "one.txt").read_text() == "other"
        """,
        ("--tb=line",),
        files=(("test_it/one.txt", "data"),),
    ),
    Case(
        "pytest-flask",
        "flask",
        """
        import flask, pytest

        @pytest.fixture
        def app(): return flask.Flask(__name__)

        @pytest.mark.parametrize("expected", [404, 200])
        def test_it(client, expected): assert client.get("/").status_code == expected
        """,
    ),
    simple("pytest-shard", "pytest-shard", "--shard-id=0 --num-shards=1"),
    Case(
        "pytest-assume",
        "assume",
        """
        import pytest
        def test_soft(): pytest.assume(1 == 2); pytest.assume(0)
        def test_passes(): pytest.assume(1)
        """,
        ("--tb=line -W ignore",),
        "2 Failed Assumptions",
    ),
    simple("pytest-flakefinder", "flakefinder", "--flake-finder --flake-runs=4", "4 failed"),
    Case(
        "inline-snapshot",
        "inline_snapshot",
        """
        import datetime, pytest
        from inline_snapshot import snapshot

        def test_missing(): assert [1, "OLD"] == snapshot()

        def test_wrong(): assert {"a": 1, "b": [2, 3]} == snapshot({"a": 0, "b": [2], "c": 4})

        def test_object(): assert datetime.date(1999, 6, 1) == snapshot()

        @pytest.mark.parametrize("key", "abc")
        def test_shared(key):
            assert key.upper() == snapshot()[key]
            assert key in snapshot(["a", "unused"])
            assert 1 == snapshot()

        @pytest.mark.parametrize("value", [snapshot(), snapshot(1)], ids=["one", "two"])
        def test_parameter(value): assert 2 == value
        """,
        (
            "--inline-snapshot=report --tb=line",
            "--inline-snapshot=create,fix --tb=line",
            CHANGE,
            "--inline-snapshot=trim",
        ),
        "'c': 'C'",
        parallel=False,
    ),
    Case(
        "hypothesis",
        "hypothesispytest",
        """
        from hypothesis import given, seed, settings, strategies

        @settings(print_blob=False, phases=["generate", "reuse", "shrink"])
        @given(strategies.booleans())
        def test_it(value): assert not value
        """,
        ("--tb=no", ('"generate", ', ""), "--tb=no"),
        varying=(r"patches/[\w.-]+", r"(?m)^(Date|From).*"),
    ),
    Case(
        "pytest-regressions",
        "pytest-datadir regressions",
        """
        def test_data(data_regression): data_regression.check({"a": "OLD"})
        def test_same(data_regression): data_regression.check({"a": 1})
        def test_text(file_regression): file_regression.check("OLD", basename="text")
        """,
        ("--tb=no", "", CHANGE, "--tb=no", "--force-regen --tb=no", ""),
        "3 passed",
    ),
    Case(
        "pytest-regtest",
        "regtest",
        """
        def test_text(regtest): print("OLD", file=regtest)
        def test_same(regtest): print("same", file=regtest)
        def test_value(snapshot): snapshot.check({"a": "OLD"})
        """,
        ("--regtest-reset", CHANGE, "", "--regtest-reset", ""),
        "3 passed",
        varying=(r"(?m)^\n",),
    ),
    Case(
        "pytest-insta",
        "insta",
        """
        def test_text(snapshot): assert snapshot() == "OLD"
        def test_same(snapshot): assert snapshot() == "same"
        def test_json(snapshot): assert snapshot("OLD.json") == {"a": 1}
        """,
        ("--insta=update-new", CHANGE, "--insta=update-none --tb=no", "--insta=update"),
        "DELETE",
    ),
    Case(
        "pytest-golden",
        "pytest-golden",
        """
        import pytest

        @pytest.mark.golden_test("cases/*.yml")
        def test_it(golden): assert golden["input"].upper() == golden.out["output"]
        """,
        ("--tb=no", "--update-goldens", ""),
        "output: B",
        files=(
            ("pytest.ini", "[pytest]\nenable_assertion_pass_hook = true"),
            *((f"cases/{it}.yml", f"input: {it}\noutput: wrong\n") for it in "ab"),
        ),
    ),
    Case(
        "pytest-mpl",
        "pytest_mpl",
        """
        import pytest
        from matplotlib.figure import Figure

        @pytest.mark.mpl_image_compare(deterministic=True)
        def test_it():
            figure = Figure(figsize=(1, 1))
            figure.text(0, 0, "OLD")
            return figure
        """,
        ("--mpl-generate-path=baseline", CHANGE, "--mpl --mpl-results-path=../results --tb=no"),
        "result-failed-diff.png",
    ),
    Case(
        "pytest-csv",
        "pytest_csv",
        "def test_one(record_property): record_property('a', 1); assert 0\ndef test_two(): pass",
        ("--csv=report.csv --csv-columns=id,status,message,properties -W ignore",),
        "a=1",
    ),
    simple(
        "pytest-reportlog",
        "pytest_reportlog",
        "--report-log=log.jsonl",
        varying=(TIMES, r'(, )?"jail": (1|\{[^}]*\})', r'"keywords": \{[^}]*\}'),
        parallel=False,
    ),
]

#: A plugin, and an option that is refused beside a jailed test.
REFUSED = [
    ("pytest-codspeed", "codspeed", "--codspeed"),
    ("pytest-profiling", "profiling", "--profile"),
    ("pytest-testmon", "pytest-testmon", "--testmon"),
    ("snapshottest", "snapshottest", "--snapshot-update"),
    ("pytest-insta", "insta", "--insta=record"),
    ("pytest-mpl", "pytest_mpl", "--mpl-generate-summary=json"),
    ("pytest-benchmark", "benchmark", "--benchmark-cprofile-dump=profile"),
]
