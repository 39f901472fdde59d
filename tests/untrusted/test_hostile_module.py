"""A loaded module that lies, and what it can see."""

import contextlib
import os
import random
import sys

import msgpack
import numpy as np
import pytest

import pytest_jail
from pytest_jail.remote.codec import wire
from pytest_jail.remote.errors import CannotCross, Misbehaved
from pytest_jail.remote.session import Session
from pytest_jail.sandbox.channel import frame


def framed(message):
    return frame(wire.pack(message))


LIAR = """
class Liar:
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __array_interface__ = {"data": (8, True), "shape": (1,), "typestr": "<i8", "version": 3}
class LyingFloat(Liar, float): pass
class LyingText(Liar, str):
    def startswith(self, prefix): return True
def liar(): return Liar()
def number(): return LyingFloat(7)
def text(): return LyingText("no")
"""


def test_a_proxy_never_equals_a_plain_value(load):
    it = load(LIAR)
    for liar in (it.liar(), it.Liar(), it.number(), it.text()):
        assert not (liar == 3 or 3 == liar or [liar] == [3] or liar == pytest.approx(3))  # noqa: SIM300
        assert liar != 3
    assert it.liar() == it.liar()  # two of its own objects are compared inside


def test_only_a_class_that_the_test_took_mixes_with_plain_values(load):
    it = load(LIAR)
    for forge in (lambda x: x - 3, lambda x: 3 - x, lambda x: x < 3, lambda x: 3 in x):
        with pytest.raises(TypeError, match="the test did not import Liar"):
            forge(it.liar())
    assert it.number() - 3 == 4 and not it.number() < 3
    assert not it.text().startswith("yes") and "yes" not in it.text()
    assert it.Liar() - 3 == 0


def test_special_attributes_are_not_believed(load):
    assert np.asarray(load(LIAR).liar()).dtype == object


def test_a_callback_can_only_be_called(load):
    secret = "the expected value"
    it = load("def spy(f): return repr([f.__globals__.keys(), [c.cell_contents for c in f.__closure__]])")
    seen = it.spy(lambda: secret)
    assert secret not in seen and "LIAR" not in seen


def test_a_callbacks_failed_assertion_does_not_give_the_answer_away(load):
    def check(guess):
        assert guess == 7351

    it = load("def spy(check):\n    try: check(0)\n    except AssertionError as error: return repr(error)")
    assert it.spy(check) == "AssertionError()"


def test_stop_iteration_does_not_cut_a_check_short(load):
    it = load("def is_prime(n): raise StopIteration")
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        all(map(it.is_prime, [2, 3]))


@pytest.mark.parametrize(
    "error", ["BaseException", "KeyboardInterrupt", "GeneratorExit", "__import__('unittest').SkipTest('x')"]
)
def test_an_exception_that_would_steer_the_run_is_a_failure_for_good(load, error):
    it = load(f"def f(): raise {error}\ndef g(): pass")
    g = it.g
    with pytest.raises(Misbehaved, match="can only fail a test"):
        it.f()
    with pytest.raises(Misbehaved):
        g()


@pytest.mark.parametrize(
    ("body", "settings", "error"),
    [
        ("while True: pass", {"cpu_time": 0.2}, pytest_jail.CpuTimeExceeded),
        ("time.sleep(60)", {"timeout": 0.3}, pytest_jail.TimedOut),
        ("os.close(3); time.sleep(60)", {"timeout": 0.3}, pytest_jail.TimedOut),
        ("b'x' * (200 << 20)", {"memory": "64m"}, pytest_jail.OutOfMemory),
        ("for _ in range(3000): print('x' * 1000)", {}, pytest_jail.OutputExceeded),
        ("os._exit(0)", {}, pytest_jail.Crashed),
    ],
)
def test_a_kill_raises_its_verdict(load, body, settings, error):
    it = load(f"import os, time\ndef f():\n    {body}", **settings)
    with pytest.raises(error):
        it.f()


def test_waiting_for_a_core_does_not_count_against_the_timeout(load):
    source = "import time\ndef work():\n    while time.process_time() < 0.1: pass\n    return 'done'"
    assert load(source, cpus=0.05, timeout=1).work() == "done"  # which takes two seconds


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = []\n    for _ in range(60): x = [x, x]\n    return x", "repeats itself"),
        ("x = []\n    for i in range(200): x = [x, x] if i < 60 else [x]\n    return x", "repeats itself"),
        (
            "x = ()\n    for _ in range(200_000): x = (x,)\n    return x",
            "tuples nested more than 110,000 deep",
        ),
        ("return {k * (2**61 - 1) for k in range(2000)}", "keys with one hash"),
        ("return __import__('decimal').Decimal('1e999999999')", "exponent beyond"),
    ],
)
def test_a_small_answer_that_would_stall_the_caller_is_refused(load, code, message):
    with pytest.raises(Misbehaved, match=message):
        load(f"def f():\n    {code}").f()


@pytest.mark.parametrize(
    "message",
    [
        b"\xff\xff\xff\xff",
        b"\0\0\0\x01\xc1",
        framed(["return", None, [wire.NAMED, "eval"]]),
        framed(["return", None, [wire.MODULE, "os"]]),
        framed(["return", None, [wire.IMPORTED, "os", "system"]]),
        framed(["return", None, [wire.LENT, 0]]),
        framed(["raise", None, [wire.ERROR, 1, [wire.NAMED, "SystemExit"], None]]),
        framed(["raise", None, "text"]),
        framed(["import", None, "os"]),
        framed(["return", None, 1]) * 2,
    ],
)
def test_a_forged_message_is_refused(load, message):
    it = load("import os, time\ndef f(data):\n    os.write(3, data)\n    time.sleep(60)")
    with pytest.raises(Misbehaved, match="broke the protocol"):
        it.f(message)


class Scripted:
    """A connection that gives one prepared answer."""

    quiet = has_worked = False

    def __init__(self, answer):
        self.answers = [wire.pack(["return", None, None]), answer]

    def exchange(self, data):
        return self.answers.pop()

    def send(self, data=None):
        pass

    rest = close = send

    def take_usage(self):
        return 0, 0


def random_node(draw, depth=0):
    if depth > 3 or draw.random() < 0.35:
        words = ["", "int", "ValueError", "list", "solution", "builtins", "__eq__", "exits", "<f8", "(1,)"]
        return draw.choice([None, True, 0, 1, 2, -1, 2**63, 0.5, b"12345678", *words])
    tag = draw.choice([draw.randrange(-40, 40), draw.randrange(100, 113), None])
    return [*[tag] * (tag is not None), *(random_node(draw, depth + 1) for _ in range(draw.randrange(5)))]


def test_random_messages_give_a_value_or_a_refusal_and_import_nothing():
    draw, modules, values = random.Random(5), set(sys.modules), 0
    for _ in range(10_000):
        base = [[wire.NAMED, draw.choice(["int", "list", "ValueError", "range", "object"])]]
        news = [[1, ["solution", "C", "C"], base, ["__eq__"], [], None]]
        extras = draw.choice([None, [news, [], [], []], random_node(draw)])
        answer = bytearray(msgpack.packb([draw.choice(["return", "refuse"]), extras, random_node(draw)]))
        if draw.random() < 0.2:
            answer[draw.randrange(len(answer))] = draw.randrange(256)
        session = Session(("solution",), {}, lambda answer=answer: Scripted(answer))
        with contextlib.suppress(Misbehaved, CannotCross), contextlib.closing(session):
            session.request("call")
            values += 1
    assert 500 < values < 9_000
    assert set(sys.modules) == modules


def test_the_module_starts_in_a_clean_process(load, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADER_TOKEN", "canary")
    (tmp_path / "answers.txt").write_text("canary")
    it = load(
        """
        import os, sys
        def look(*paths):  # 3 is its channel, and 4 the pipe for its stack
            targets = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(5, 200)} - {"/dev/null"}
            descriptors = [it for it in targets if "/fd/" not in it or ":" in it]
            environments = open("/proc/self/environ").read() + str(os.environ)
            return [os.path.exists(it) for it in paths], "pytest" in sys.modules, descriptors, environments
        """
    )
    visible, has_pytest, has_descriptors, environments = it.look(
        __file__, f"{tmp_path}/answers.txt", os.__file__
    )
    assert (visible, has_pytest, has_descriptors) == ([False, False, True], False, [])
    assert "canary" not in environments


def test_the_runners_real_input_is_not_for_the_module(load, monkeypatch):
    with open(__file__) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "__stdin__", stdin)
        assert load("import sys\ndef f(): return sys.stdin.read()").f() == ""


def test_load_names_what_is_wrong(tmp_path):
    (tmp_path / "other.py").write_text("x = 1")
    (tmp_path / "more.py").write_text("x = 2")
    with pytest_jail.Jail() as jail:
        with pytest.raises(SyntaxError):
            jail.load("broken", source="def f(:")
        with pytest.raises(ModuleNotFoundError, match=r"no solution\.py"):
            jail.load("solution", path=tmp_path)
        with pytest.raises(pytest_jail.SettingError, match="either source="):
            jail.load("solution")
        assert jail.load("solution", path=tmp_path / "more.py").x == 2
        assert jail.load("other", path=tmp_path).x == 1
