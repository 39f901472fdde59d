"""``connect`` and ``publish`` open what they name and nothing else. Every server here is the test's own."""

import contextlib
import ctypes
import os
import socket
import socketserver
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
from support.callers import mount
from support.differential import command, environment
from support.services import free_port

from pytest_jail import Jail, JailError, SettingError
from pytest_jail.native import linux
from pytest_jail.sandbox.network.forwarder import MOST_CONNECTIONS

REACH = """
import socket, sys

def reaches(address):
    try:
        with socket.socket(socket.AF_UNIX) if type(address) is str else socket.socket() as it:
            it.settimeout(120)
            it.connect(address)
            it.shutdown(socket.SHUT_WR)
            return it.recv(99) == b"0"
    except OSError:
        return False
"""


class Counting(socketserver.BaseRequestHandler):
    """Answers with the number of bytes, once the client has closed its half."""

    def handle(self):
        with contextlib.suppress(OSError):
            self.request.sendall(b"%d" % sum(map(len, iter(lambda: self.request.recv(1 << 16), b""))))


@pytest.fixture
def serve(tmp_path_factory, caller):
    with contextlib.ExitStack() as stack:

        def start(address=("127.0.0.1", 0), handler=Counting):
            if type(address) is str:
                address = str(caller.own(tmp_path_factory.mktemp("s")) / address)
            kind = (
                socketserver.ThreadingUnixStreamServer
                if type(address) is str
                else socketserver.ThreadingTCPServer
            )
            server = stack.enter_context(type("Server", (kind,), {"daemon_threads": True})(address, handler))
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            if type(address) is str:
                os.chmod(address, 0o777)
            return server.server_address

        yield start


def reached(caller, addresses, **settings):
    inside = f"{REACH}\nprint(*(int(reaches(it)) for it in {addresses!r}))"
    script = f"from pytest_jail import Jail\nwith Jail(**{settings!r}) as it: "
    script += f"print(it.run([{sys.executable!r}, '-c', {inside!r}], text=True, check=True).stdout)"
    done = caller.run([sys.executable, "-c", script])
    assert not done.stderr
    return done.stdout.split()


@pytest.mark.guest
def test_exactly_the_named_services_open(caller, serve):
    first, second, named, neighbour = serve(), serve(), serve("a.sock"), serve("b.sock")
    same_port = serve(("127.0.0.2", first[1]))
    addresses = [first, second, same_port, named, neighbour]
    assert reached(caller, addresses) == ["0"] * 5
    assert reached(caller, addresses, connect=[first[1], named]) == ["1", "0", "0", "1", "0"]
    assert reached(caller, addresses, connect=[f"127.0.0.2:{first[1]}"]) == ["0", "0", "1", "0", "0"]
    assert reached(caller, addresses, network="host", connect=[named, neighbour]) == ["1"] * 5


def beside_db(caller):
    """Enter a network of the test's own, where a second address of the loopback stands for the host db."""
    assert ctypes.CDLL(None).unshare(linux.CLONE_NEWNET) == 0
    for words in ("link set lo up", "addr add 10.99.0.7/24 dev lo"):
        subprocess.run(["busybox", "ip", *words.split()], check=True)
    (caller.home / "hosts").write_text("10.99.0.7 db\n")
    mount(caller.home / "hosts", "/etc/hosts", flags=linux.MS_BIND)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_test_and_a_fixture_that_name_another_host(caller):
    (caller.home / "conftest.py").write_text("import socket\nserver = socket.create_server(('', 5432))\n")
    (caller.home / "test_it.py").write_text(
        textwrap.dedent("""
        import socket, pytest
        @pytest.fixture(scope="session")
        def line():
            with socket.create_connection(("db", 5432)) as it: yield it
        def test_fixture(line): assert line.getpeername() == ("10.99.0.7", 5432)
        def test_address(): socket.create_connection(("10.99.0.7", 5432)).close()
        def test_further(): socket.create_connection(("10.99.0.8", 5432)).close()
        """)
    )

    def run(*flags):
        return caller.run(command(*flags), env=environment(), prepare=lambda: beside_db(caller)).stdout

    output = run("--jail")
    assert "2 failed, 1 passed" in output, output
    assert "(--jail-connect=10.99.0.7:5432)" in output and 'connect=["HOST:PORT"]' in output
    assert "1 failed, 2 passed" in run("--jail-connect=10.99.0.7:5432")
    assert "3 passed" in run("--jail-connect=db:5432,10.99.0.8:5432")
    assert "3 passed" in run("--jail-network=host")
    (caller.home / "test_it.py").write_text(
        "import socket\ndef test_swallowed(): socket.socket().connect_ex(('10.99.0.7', 5432))"
    )
    assert "1 passed" in run("--jail") and "was refused the network" in run("--jail", "--jail-strict")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_hosts_name_and_address(caller):
    script = f"""{REACH}
import fcntl, threading
from pytest_jail import Jail

def serve(server):
    while True:
        with server.accept()[0] as it: it.recv(1); it.send(b"0")

for port in (5432, 5433):
    threading.Thread(target=serve, args=[socket.create_server(("10.99.0.7", port))], daemon=True).start()
addresses = [("db", 5432), ("10.99.0.7", 5432), ("db", 5433), ("127.0.0.1", 5432)]
with Jail(connect="db:5432") as jail:
    code = {REACH!r} + f"print(*(int(reaches(it)) for it in {{addresses}}))"
    print(jail.run([sys.executable, "-c", code], text=True).stdout, int(reaches(("db", 5433))))
"""

    done = caller.run([sys.executable, "-c", script], prepare=lambda: beside_db(caller))
    assert (done.stdout.split(), done.stderr) == (["1", "1", "0", "0", "1"], "")


def python(jail, source, **options):
    return jail.run([sys.executable, "-c", textwrap.dedent(source)], text=True, check=True, **options).stdout


class TestTheRelay:
    def test_a_half_closed_connection_loses_no_bytes(self, serve):
        class Late(socketserver.BaseRequestHandler):
            def handle(self):
                time.sleep(0.3)
                self.request.sendall(b"".join(iter(lambda: self.request.recv(1 << 16), b""))[::-1])

        address = serve(handler=Late)
        source = f"""
            import random, socket, time
            data, it = random.randbytes(20_000_003), socket.create_connection({address})
            it.sendall(data)
            it.shutdown(socket.SHUT_WR)
            time.sleep(0.3)
            print(it.makefile("rb").read() == data[::-1])
        """
        with Jail(connect=address[1]) as jail:
            assert python(jail, source) == "True\n"

    def test_what_was_sent_just_before_the_jail_ended_arrives(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            with Jail(connect=server.getsockname()[1]) as jail:
                python(
                    jail,
                    f"import socket; socket.create_connection({server.getsockname()}).sendall(bytes(9999))",
                )
            with server.accept()[0] as it, it.makefile("rb") as file:
                assert len(file.read()) == 9999

    def test_a_service_that_is_down_refuses_until_it_is_up(self, serve):
        address = ("127.0.0.1", free_port())
        with Jail(connect=address[1]) as jail:
            assert python(jail, f"import socket; print(socket.socket().connect_ex({address}))") == "111\n"
            serve(address)
            assert python(jail, f"{REACH}\nwhile not reaches({address}): pass", timeout=20) == ""

    def test_a_flood_costs_the_relay_a_bounded_amount(self):
        flood = """
            import resource, socket, sys
            resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
            held = []
            for _ in range(900):
                held.append(it := socket.create_connection(ADDRESS))
                it.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
                it.setblocking(False)
            for it in held * 40:
                try: it.send(bytes(1 << 15))
                except BlockingIOError: pass
            print(flush=True)
            input()
        """
        with socket.create_server(("127.0.0.1", 0), backlog=1000) as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            source = textwrap.dedent(flood).replace("ADDRESS", str(deaf.getsockname()))
            with Jail(connect=deaf.getsockname()[1]) as jail:
                flooding = jail.spawn([sys.executable, "-c", source], stdin=-1, stdout=-1)
                assert flooding.stdout.readline() == b"\n"
                alive = [it for it in psutil.Process().children() if it.status() != psutil.STATUS_ZOMBIE]
                [relay] = [it for it in alive if it.cmdline()[-1].endswith("forwarder.py")]
                assert MOST_CONNECTIONS < relay.num_fds() <= 2 * MOST_CONNECTIONS + 10
                assert relay.memory_info().rss < 100 << 20


@pytest.mark.guest
def test_publish_leads_one_port_in_and_nothing_out(caller, serve):
    port, canary = free_port(), serve()
    server = f"""{REACH}
with socket.create_server(("127.0.0.1", 8000)) as server, socket.create_server(("127.0.0.1", {port})):
    print(reaches({canary}), flush=True)
    with server.accept()[0] as it: it.sendall(it.makefile("rb").read().upper())
"""
    script = f"""from pytest_jail import Jail
with Jail(publish="{port}:8000") as jail:
    jail.run([{sys.executable!r}, "-c", {server!r}], stdout=1, check=True)"""
    argv = [sys.executable, "-c", script]
    with caller.popen(argv, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"False\n"
        listeners = {it.laddr.ip for it in psutil.net_connections("tcp") if it.laddr.port == port}
        with socket.create_connection(("127.0.0.1", port)) as it, it.makefile("rb") as answer:
            it.sendall(b"hello")
            it.shutdown(socket.SHUT_WR)
            assert (answer.read(), listeners) == (b"HELLO", {"127.0.0.1"})
    socket.create_server(("127.0.0.1", port)).close()


def test_the_run_command_takes_both(caller, serve, busybox_root):
    port, service = free_port(), serve()
    script = f"echo 12 | nc 127.0.0.1 {service[1]}; echo; echo answer | nc -l -p 80"
    argv = ["pytest-jail", "run", f"--connect={service[1]}", f"--publish={port}:80", busybox_root, "sh", "-c"]
    with caller.popen([*argv, script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"3\n"
        answer, deadline = b"", time.monotonic() + 20
        while not answer and time.monotonic() < deadline:
            with (
                socket.create_connection(("127.0.0.1", port)) as it,
                contextlib.suppress(ConnectionResetError),
            ):
                answer = it.recv(99)
        assert answer == b"answer\n"


def test_bad_values_and_a_taken_port_are_refused():
    for settings in ({"connect": "db"}, {"connect": 70000}, {"connect": "tcp://db:1"}, {"publish": "1:2:3"}):
        with pytest.raises(SettingError, match="expected"):
            Jail(**settings)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(JailError, match="already in use"):
        Jail(publish=f"{taken.getsockname()[1]}:80").run(["true"])
    with pytest.raises(JailError, match="no socket"):
        Jail(connect=__file__).run(["true"])


def test_what_a_fixture_merely_contacted_stays_closed(caller, serve):
    port, other, unix, engine = serve(), serve(), serve("a.sock"), serve("docker.sock")
    source = f"""{REACH}
import pytest

@pytest.fixture(scope="session")
def contacted(): assert reaches({port}) and reaches({unix!r})

@pytest.fixture(scope="session")
def container():
    with socket.socket(socket.AF_UNIX) as line:
        line.connect({engine!r})
        yield line

@pytest.fixture(scope="session")
def unnamed(): assert reaches({other})

@pytest.fixture
def hostile(request): request.getfixturevalue("".join(["un", "named"]))

def test_it(contacted, container):
    print("REACHED", *(int(reaches(it)) for it in {[port, other, unix, engine]}))
def test_uses_the_engines_line(container): container.send(b"GET /containers")
def test_asks_for_a_fixture_that_it_does_not_name(hostile): pass
"""
    (caller.home / "test_it.py").write_text(source)

    def run(*flags):
        output = caller.run(command("-rA", *flags), env=environment()).stdout
        return output.partition("REACHED")[2].split()[:4], output

    assert run()[0] == ["1"] * 4
    found, output = run("--jail")
    assert found == ["1", "0", "0", "0"]
    assert "1 passed, 2 errors" in output and "the session fixture container holds outside" in output
    assert run(f"--jail-withhold={port[1]}")[0] == ["0"] * 4
    assert run(f"--jail-connect={other[1]}", f"--jail-connect={unix}")[0] == ["1", "1", "1", "0"]


def test_both_ways_of_listing_listeners_agree():
    from pytest_jail.sandbox.network import forwarder

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as it,
    ):
        ours = {server.getsockname(), it.getsockname()}
        from_proc = {(row.host, row.port) for row in forwarder.tcp_table() if row.listens}
        assert ours & forwarder.listeners() == ours & from_proc == {server.getsockname()}
