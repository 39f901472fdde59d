"""Pulling from Docker's own registry on the loopback, directly or through a server that misbehaves."""

import base64
import concurrent.futures
import contextlib
import http.client
import http.server
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pexpect
import pytest
from support import services
from support.differential import command, environment
from support.host import program
from support.tarballs import ARCHITECTURE, INDEX, Layout, digest, member, tar

from pytest_jail.image_names import parse_name

PASSWORD = "pä:ss"
HTPASSWD = "reader:$2y$04$W.PrP.IuVz6EWMJ9V8UulurzBfgnOr6CQAzVAFJhAv0wNm368ip9S\n"
LOGIN = base64.b64encode(f"reader:{PASSWORD}".encode()).decode()
SHOW = ("sh", "-c", "cat /marker; echo $GREETING")
SHOWN = "mine\nhello there\n"


@pytest.fixture(scope="module")
def storage(tmp_path_factory, busybox_root):
    """A registry's files, with team/box:1 for two platforms, the other one first."""
    folder = tmp_path_factory.mktemp("registry")
    base = subprocess.check_output(["tar", "-C", busybox_root, "-c", "."])
    layout, config = Layout(folder / "layout"), {"Env": ["GREETING=hello there", "PATH=/bin"]}
    images = [
        layout.image(base, tar(member("marker", text)), architecture=it, config=config)
        | {"platform": {"os": "linux", "architecture": it}}
        for it, text in (("s390x", b"other\n"), (ARCHITECTURE, b"mine\n"))
    ]
    layout.index(layout.blob(INDEX, {"schemaVersion": 2, "mediaType": INDEX, "manifests": images}))
    with services.registry(folder / "data") as port:
        copy = [program("skopeo"), "--insecure-policy", "copy", "--all", "--dest-tls-verify=false", "-q"]
        subprocess.run([*copy, f"oci:{layout.path}", f"docker://127.0.0.1:{port}/team/box:1"], check=True)
    return folder / "data"


@pytest.fixture(scope="module")
def port(storage):
    with services.registry(storage) as it:
        yield it


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificate")
    make = "req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test -days 2 -addext"
    argv = [program("openssl"), *make.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    return {name: str(folder / name) for name in ("certificate", "key")}


def image(port, reference=":1"):
    return f"docker://127.0.0.1:{port}/team/box{reference}"


def ask(port, request):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with contextlib.closing(connection):
        connection.request("GET", request.path, headers=dict(request.headers))
        response = connection.getresponse()
        return response.status, dict(response.headers), response.read()


@contextlib.contextmanager
def serving(answer):
    """Gives a port, and the requests so far. ``answer`` turns a request into a status, headers and a body."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self)
            status, headers, body = answer(self)
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


def assert_whole(tmp_path, pulled):
    """The cache has that many images, no work in progress, and no blob that belies its name."""
    [cache] = tmp_path.glob("cache/*/images/v2")
    assert len([it for it in cache.glob("pulled-*") if it.is_dir()]) == pulled
    assert not [*cache.glob("*.partial")]
    assert all(digest(it.read_bytes()) == it.name.replace("-", ":") for it in cache.glob("blobs/*"))


def log_in(tmp_path, port, **entry):
    (tmp_path / "config.json").write_text(json.dumps({"auths": {f"127.0.0.1:{port}": entry}}))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("python:3.13-alpine", "docker.io/library/python:3.13-alpine"),
        ("index.docker.io/a/b", "docker.io/a/b:latest"),
        ("team/box", "docker.io/team/box:latest"),
        ("localhost/box:1", "localhost/box:1"),
        ("[::1]:5000/a/b.c__d", "[::1]:5000/a/b.c__d:latest"),
        (f"Example.org/box:1@sha256:{'0' * 64}", f"example.org/box@sha256:{'0' * 64}"),
    ],
)
def test_names_have_dockers_defaults(written, meant):
    assert str(parse_name(f"docker://{written}")) == f"docker://{meant}"


@pytest.mark.parametrize("written", ["", "Box", "a.b/../c", "a.b/c?d", "u:p@a.b/c", "box@sha256:12", "box:"])
def test_a_bad_name_is_refused(written):
    with pytest.raises(ValueError, match="expected docker://"):
        parse_name(f"docker://{written}")


def test_a_pull_then_offline_and_after_emptying_the_cache(storage, cli, tmp_path):
    with services.registry(storage) as port:
        assert cli("run", image(port), *SHOW) == SHOWN
    assert cli("run", "--env=GREETING=own", image(port), *SHOW) == "mine\nown\n"
    library = (
        f"from pytest_jail import Jail; print(Jail(rootfs={image(port)!r}).run({SHOW}, text=True).stdout)"
    )
    assert subprocess.check_output([sys.executable, "-c", library], env=cli.env, text=True) == SHOWN + "\n"
    cli("rootfs", image(port), "made")
    assert cli("run", "made", *SHOW) == SHOWN
    assert_whole(tmp_path, 1)

    (tmp_path / "test_it.py").write_text("def test_it(): assert open('/marker').read() == 'mine\\n'")
    env = environment(XDG_CACHE_HOME=cli.env["XDG_CACHE_HOME"])
    argv = command(f"--jail-rootfs={image(port)}", "test_it.py")
    printed = subprocess.check_output(argv, cwd=tmp_path, env=env, text=True)
    tagged = next(storage.rglob("tags/1/current/link")).read_text()
    assert f"rootfs {image(port)}@{tagged}\n" in printed

    assert "removed" in cli("clean", "--images")
    assert [it.name for it in tmp_path.glob("cache/*/*")] == ["images.lock"]
    assert "4 tries failed" in cli("run", image(port), "true", status=125)
    assert_whole(tmp_path, 0)


def test_the_cache_is_not_emptied_below_a_running_jail(port, cli):
    argv = [
        sys.executable,
        "-m",
        "pytest_jail",
        "run",
        image(port),
        "sh",
        "-c",
        "echo ready; cat; cat /marker",
    ]
    with subprocess.Popen(argv, env=cli.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"ready\n"
        assert "a running process uses" in cli("clean", "--images", status=1)
        assert running.communicate()[0] == b"mine\n"


def test_two_pulls_at_once_fetch_everything_once_and_a_digest_shares_the_blobs(storage, port, cli, tmp_path):
    with serving(lambda it: time.sleep(0.1) or ask(port, it)) as (front, seen):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert [*pool.map(lambda _: cli("run", image(front), *SHOW), "ab")] == [SHOWN] * 2
        # The index, a manifest, its configuration and two layers.
        assert len(seen) == len({it.path for it in seen}) == 5
        tagged = next(storage.rglob("tags/1/current/link")).read_text()
        assert cli("run", image(front, f"@{tagged}"), *SHOW) == SHOWN
        assert len(seen) == 6
    assert_whole(tmp_path, 2)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_cut_connection_is_taken_up_again(port, cli, tmp_path, has_ranges):
    cuts = []

    def answer(request):
        if not has_ranges:
            del request.headers["Range"]
        status, headers, body = ask(port, request)
        if len(body) > 100_000 and len(cuts) < 2:
            cuts.append(body := body[:50_000])
        return status, headers, body

    with serving(answer) as (front, seen):
        assert cli("run", image(front), *SHOW) == SHOWN
    ranges = [it.headers["Range"] for it in seen if "Range" in it.headers]
    assert (len(cuts), ranges) == (2, ["bytes=50000-", "bytes=100000-"] * has_ranges)
    assert_whole(tmp_path, 1)


def flip(body):
    return body[:-20] + bytes([body[-20] ^ 1]) + body[-19:]


@pytest.mark.parametrize(
    ("number", "spoil", "said"),
    [
        (1, lambda body: body.replace(b"s390x", b"s390y"), "manifest does not match its digest"),
        (2, flip, "does not match its digest"),
        (3, flip, "does not match its digest"),
        (5, flip, "does not match its digest"),
        (4, lambda body: body + bytes(100), "sent more than"),
        (4, lambda body: body[:1000], "ended after 1000 of"),
        (1, lambda body: b"<html>Sign in</html>", "not valid JSON"),
    ],
)
def test_wrong_content_is_refused_and_spoils_nothing(port, cli, tmp_path, number, spoil, said):
    is_spoiling = True

    def answer(request):
        del request.headers["Range"]
        status, _, body = found = ask(port, request)
        body = spoil(body) if is_spoiling and len({it.path for it in seen}) == number else body
        return status, found[1] | {"Content-Length": len(body)}, body

    with serving(answer) as (front, seen):
        assert said in cli("run", image(front), "true", status=125)
        assert_whole(tmp_path, 0)
        is_spoiling = False
        assert cli("run", image(front), *SHOW) == SHOWN


def test_a_terminal_shows_the_progress(port, cli):
    argv = ["-m", "pytest_jail", "run", image(port), "true"]
    terminal = pexpect.spawn(sys.executable, argv, env=cli.env, timeout=120)
    assert b"pulling " in terminal.read() and terminal.wait() == 0


def test_a_missing_tag_or_digest_is_named(port, cli):
    for reference in (":2", f"@sha256:{'0' * 64}"):
        said = cli("run", image(port, reference), "true", status=125)
        assert f"cannot pull {image(port, reference)}: the registry answered 404" in said


def test_a_busy_registry_is_given_the_time_that_it_asks_for(port, cli):
    refusals, times = [(503, {}, b""), (429, {"Retry-After": "2"}, b"")], []

    def answer(request):
        times.append(time.monotonic())
        return refusals.pop() if refusals else ask(port, request)

    with serving(answer) as (front, _):
        assert cli("run", image(front), *SHOW) == SHOWN
    assert times[1] - times[0] >= 2 and times[2] - times[1] >= 1
    with serving(
        lambda _: (429, {"Retry-After": "3600"}, b'{"errors": [{"message": "\\u001b[2J"}]}')
    ) as busy:
        said = cli("run", image(busy[0]), "true", status=125)
    assert "it asks to wait for 3600 s" in said and "\x1b" not in said and len(busy[1]) == 1


def test_a_password_from_dockers_config_or_its_helper(storage, cli, tmp_path):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    with services.registry(storage, {"htpasswd": {"realm": "r", "path": str(tmp_path / "htpasswd")}}) as port:
        assert f"run `docker login 127.0.0.1:{port}`" in cli("run", image(port), "true", status=125)
        log_in(tmp_path, port, username="reader", password="wrong")
        assert "has its credentials" in (said := cli("run", image(port), "true", status=125))
        assert "wrong" not in said
        (tmp_path / "config.json").write_text('{"auths": ')
        assert "config.json: it is not valid JSON" in cli("run", image(port), "true", status=125)
        assert_whole(tmp_path, 0)

        log_in(tmp_path, port, auth=LOGIN)
        assert cli("run", image(port), *SHOW) == SHOWN
        cli("clean", "--images")
        (tmp_path / "config.json").write_text('{"credsStore": "test"}', encoding="utf-8-sig")
        stored = json.dumps({"Username": "reader", "Secret": PASSWORD})
        helper = tmp_path / "docker-credential-test"
        helper.write_text(f"#!/bin/sh\ngrep -qx 127.0.0.1:{port} && printf %s '{stored}'")
        helper.chmod(0o755)
        assert cli("run", image(port), *SHOW, PATH=f"{tmp_path}:{cli.env['PATH']}") == SHOWN
    assert cli("run", image(port), *SHOW) == SHOWN


def signed_token(certificate, scope):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    chain = ["".join(Path(certificate["certificate"]).read_text().splitlines()[1:-1])]
    kind, name, action = scope.split(":")
    claims = {"iss": "issuer", "sub": "", "aud": "box", "nbf": 0, "iat": 0, "exp": int(time.time()) + 600}
    claims["access"] = [{"type": kind, "name": name, "actions": [action]}]
    parts = ({"typ": "JWT", "alg": "RS256", "x5c": chain}, claims)
    text = b".".join(encode(json.dumps(it).encode()) for it in parts)
    signature = subprocess.check_output(
        ["openssl", "dgst", "-sha256", "-sign", certificate["key"]], input=text
    )
    return (text + b"." + encode(signature)).decode()


@pytest.mark.parametrize("entry", [None, {"auth": LOGIN}, {"identitytoken": "refresh"}])
def test_a_token_over_tls(storage, certificate, cli, tmp_path, entry):
    def answer(request):
        form = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        query = parse_qs(form or urlsplit(request.path).query)
        given = {"identitytoken": query["refresh_token"][0]} if form else None
        given = {"auth": it[6:]} if (it := request.headers["Authorization"]) else given
        if given != entry or query["service"] != ["box"]:
            return 401, {}, b""
        token = signed_token(certificate, query["scope"][0])
        return 200, {}, json.dumps({"access_token" if form else "token": token}).encode()

    with serving(answer) as (issuer, seen):
        auth = {"realm": f"http://127.0.0.1:{issuer}/token", "service": "box", "issuer": "issuer"}
        auth["rootcertbundle"] = certificate["certificate"]
        with services.registry(storage, {"token": auth}, certificate) as port:
            if entry:
                log_in(tmp_path, port, **entry)
            assert "set SSL_CERT_FILE" in cli("run", image(port), "true", status=125)
            assert cli("run", image(port), *SHOW, SSL_CERT_FILE=certificate["certificate"]) == SHOWN
    assert len(seen) == 1


def test_credentials_do_not_follow_a_redirect_to_another_origin(port, cli, tmp_path):
    def answer(request):
        if request.headers["Authorization"] != f"Basic {LOGIN}":
            return 401, {"WWW-Authenticate": 'Basic realm="r"'}, b""
        if "moved" not in request.path:
            return 307, {"Location": "?moved"}, b""
        return 307, {"Location": f"{target}{request.path}"}, b""

    with serving(lambda it: ask(port, it)) as (store, at_store), serving(answer) as (front, _):
        log_in(tmp_path, front, auth=LOGIN)
        # This address leads to our own server too, but it is not the loopback's.
        target = f"http://0.0.0.0:{store}"
        assert "plain HTTP is for loopback only" in cli("run", image(front), "true", status=125)
        assert not at_store
        target = f"http://127.0.0.1:{store}"
        assert cli("run", image(front), *SHOW) == SHOWN
    assert [it.headers["Authorization"] for it in at_store] == [None] * 5
