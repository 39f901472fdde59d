"""Whatever a jail sends, it can fail only its own test, and its text stays text."""

import copy
import io
import random
import sys
import warnings
from types import SimpleNamespace
from typing import get_type_hints

import msgpack
import pytest
from support.differential import run, write

from pytest_jail.plugin.channel import messages, report_checks, standins
from pytest_jail.plugin.channel.output import LiveText
from pytest_jail.plugin.plain import shapes
from pytest_jail.plugin.plain.encoding import MAX_CONTAINERS, MAX_MESSAGE_BYTES, decode, encode
from pytest_jail.sandbox.channel import Channel, Garbled, frame

ESCAPE = "\x1b]0;title\x07\x1b[2J\x9b1m"
ODD = [
    None,
    True,
    -1,
    2**63,
    1e300,
    float("nan"),
    "",
    "skipped",
    ESCAPE,
    "\ud800",
    b"",
    [],
    (),
    {},
    [[]],
    {"": 1},
]


def framed(message):
    return frame(encode(message))


def channel_with(data):
    """The supervisor's end of a channel through which these bytes will come."""
    stream = io.BytesIO(data)
    chance = random.Random(1)
    return Channel(SimpleNamespace(recv=lambda size: stream.read(chance.randrange(1, 40))), MAX_MESSAGE_BYTES)


def any_value(chance, depth=3):
    kind = chance.choice([list, tuple, dict, None, None] if depth else [None])
    if kind is None:
        return chance.choice([it for it in ODD if it == it])
    items = [any_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return {str(key): item for key, item in enumerate(items)} if kind is dict else kind(items)


def mutated(chance, value):
    """The value with one part, at any depth, replaced or removed."""
    if not isinstance(value, list | tuple | dict) or not value or chance.random() < 0.1:
        return copy.deepcopy(chance.choice(ODD))
    changed = dict(value) if isinstance(value, dict) else list(value)
    key = chance.choice(list(changed) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del changed[key]
    else:
        changed[key] = mutated(chance, changed[key])
    return changed


def test_messages_survive_any_cutting_into_pieces():
    chance = random.Random(1)
    sent = [[any_value(chance)] for _ in range(500)]
    channel, received = channel_with(b"".join(map(framed, sent))), []
    while channel.read():
        received += map(decode, iter(channel.next, None))
    assert received == sent


def test_a_length_past_the_limit_is_refused_at_once():
    channel = channel_with(b"\xff" * 400)
    with pytest.raises(Garbled, match="where the limit is"):
        while channel.read():
            channel.next()


def test_a_message_of_any_kind_is_checked_or_refused():
    chance, kept = random.Random(5), 0
    kinds = [name for name, it in vars(messages).items() if hasattr(it, "_fields")]
    for _ in range(20_000):
        kind = chance.choice([*kinds, "Sequence", "parse", None])
        try:
            _, message = messages.parse(
                [kind, 0, *(any_value(chance, 1) for _ in range(chance.randrange(4)))], False
            )
        except Garbled:
            continue
        kept += 1
        hints = get_type_hints(type(message), include_extras=True).values()
        checked = [it for it, hint in zip(message, hints, strict=True) if hint is str]
        assert type(message) is not messages.RunTest and "\x1b" not in "".join(checked)
    assert 500 < kept < 10_000


def test_damaged_bytes_are_decoded_or_refused():
    chance, refused = random.Random(2), 0
    for _ in range(5000):
        body = bytearray(encode([any_value(chance), "x" * chance.choice([1, 2000])]))
        for _ in range(chance.randrange(1, 4)):
            body[chance.randrange(min(len(body), 40))] = chance.randrange(256)
        try:
            assert type(decode(body)) is list
        except Garbled:
            refused += 1
    assert 0 < refused < 5000


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\x91" * 100_000 + b"\x00", "malformed"),
        (b"\xdd\x00\x0f\x00\x00" * 1000 + bytes(1 << 20), "malformed"),
        (msgpack.packb([[]] * (MAX_CONTAINERS + 1)), "lists and maps"),
        (msgpack.packb([msgpack.ExtType(1, b"")]), "extension"),
        (msgpack.packb({}), "not a list"),
    ],
    ids=["deep", "false lengths", "many lists", "extension", "map"],
)
def test_costly_messages_are_refused(data, complaint):
    with pytest.raises(Garbled, match=complaint):
        decode(data)


def test_an_honest_message_that_is_too_large_loses_its_middle():
    [text] = decode(encode(["head" + "x" * MAX_MESSAGE_BYTES + "tail"]))
    assert text.startswith("head") and text.endswith("tail") and "characters left out" in text


def test_a_damaged_report_is_refused_or_safe_to_show(request):
    config, chance, kept = request.config, random.Random(3), 0
    originals = []
    for act in (lambda: [][0], lambda: pytest.skip("reason"), int):
        report = pytest.TestReport.from_item_and_call(request.node, pytest.CallInfo.from_call(act, "call"))
        originals.append(config.hook.pytest_report_to_serializable(config=config, report=report))
    for _ in range(3000):
        original = chance.choice(originals)
        in_traceback = {**original, "longrepr": mutated(chance, original["longrepr"])}
        try:
            data = report_checks.checked_report(chance.choice([in_traceback, mutated(chance, original)]))
        except Garbled:
            continue
        data |= {"nodeid": "a", "location": ("a", 0, "a"), "$report_type": "TestReport"}
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        shown = f"{report.longreprtext}{report.longrepr}{report.capstdout}{report.duration:.2f}"
        assert not set(shown) & set("\x1b\x07\x9b\ud800")
        kept += 1
    assert 300 < kept < 2700


def test_a_report_cannot_name_its_test_or_shadow_pytests_attributes():
    forged = {"nodeid": "other", "location": 1, "jail": {}, "node": 1, "passed": 1, "__class__": 1, "own": 1}
    data = report_checks.checked_report({"outcome": "passed", "when": "call", "longrepr": None, **forged})
    assert set(data) & set(forged) == {"own"}


def test_stand_ins_import_nothing_and_never_end_the_run():
    names = [["builtins", "KeyboardInterrupt"], ["_pytest.outcomes", "Exit"], ["os", "system"], ["this", "s"]]
    for name in names:
        error = standins.rebuild_exception([[[name], "text"]])
        assert type(error).__mro__[1] is Exception and str(error) == "text"
        assert standins.rebuild_warning([[name], "text", "/etc/passwd", 1, None, False]).line == ""
    assert "this" not in sys.modules


def test_a_damaged_warning_is_refused_or_safe_to_show():
    chance, kept = random.Random(4), 0
    original = standins.describe_warning(warnings.WarningMessage(UserWarning("a"), UserWarning, "file", 1))
    for _ in range(2000):
        try:
            it = standins.rebuild_warning(mutated(chance, original))
        except Garbled:
            continue
        assert "\x1b" not in warnings.formatwarning(it.message, it.category, it.filename, it.lineno, it.line)
        kept += 1
    assert kept


def test_live_output_keeps_only_colours_wherever_it_is_cut(capsysbinary):
    data = f"\x1b[1;31mred\x1b[0m\x1b[8m{ESCAPE}é\r\n".encode() + b"\xff"
    for cut in range(1, len(data)):
        live = LiveText("stdout", shapes.COLOUR)
        for piece in (data[:cut], data[cut:], b""):
            live.write(piece)
        spelled = r"\x1b[8m\x1b]0;title\x07\x1b[2J\x9b1m"
        assert capsysbinary.readouterr().out == f"\x1b[1;31mred\x1b[0m{spelled}é\r\n".encode() + b"\xff"


FORGER = """
    import logging, socket, time, warnings
    import pytest
    from pytest_jail.plugin.plain import encoding
    from pytest_jail.sandbox.channel import frame

    def encode(message):
        return frame(encoding.encode(message))

    PASSED = {"outcome": "passed", "when": "call", "longrepr": None}

    def report(**fields):
        return encode(["Report", 0, PASSED | fields, [], False, [], [], None])

    deep = []
    for _ in range(100):
        deep = [deep]

    MESSAGES = {
        "junk": b"\\0\\0\\0\\4\\xc1\\xc1\\xc1\\xc1",
        "huge": b"\\x7f\\xff\\xff\\xff",
        "deep": report(custom=deep),
        "unknown": encode(["shell", 0, "true"]),
        "early teardown": report(when="teardown"),
        "second setup": report(when="setup"),
        "two calls": report() * 2,
        "two reports": encode(["Subtest", 0, PASSED | {"when": "teardown"}, 0, False]),
        "no outcome": report(outcome="splendid"),
        "not a number": report(duration=float("nan")),
        "skip with no reason": report(outcome="skipped"),
        "half a subtest": report(_report_type="SubTestReport"),
        "extra half": report(extras=[1]),
    }

    @pytest.fixture
    def connection(request):
        return request.config.pluginmanager.get_plugin("jail-tests")._run.jailed_stdin.link.channel.socket

    @pytest.mark.parametrize("name", MESSAGES)
    def test_sends(connection, name):
        connection.sendall(MESSAGES[name])
        time.sleep(60)

    def test_shuts_down(connection):
        connection.shutdown(socket.SHUT_RDWR)
        time.sleep(60)

    @pytest.mark.jail(timeout=0.5)
    def test_never_reads_answers(connection):
        for _ in range(1_000_000):
            connection.sendall(encode(["Captured", 1]))

    def test_renames_itself(connection):
        connection.sendall(report(nodeid="other", jail={"verdict": "oom"}) + report(when="teardown"))
        time.sleep(60)

    @pytest.mark.parametrize("key", ["../../escaped", "/tmp/escaped", "cache/lastfailed"])
    def test_cache(cache, key):
        with pytest.raises(ValueError):
            cache.set(key, 1)

    def test_cache_flood(cache):
        with pytest.raises(ValueError):
            for number in range(8):
                cache.set(f"flood/{number}", "x" * (10 << 20))

    def test_escapes(capsys, record_property, record_testsuite_property):
        text = %r
        print(text)
        with capsys.disabled():
            print(text)
        logging.error(text)
        warnings.warn(text)
        record_property(text, text)
        record_testsuite_property(text, text)
        raise ValueError(text)
"""


def test_bad_messages_fail_one_test_each(project):
    write(project, test_it=FORGER % ESCAPE)
    result = run(project, "--jail", "--log-cli-level=INFO", "-o", "junit_logging=all")
    verdicts, outcomes = result.verdicts(), result.outcomes()
    for name in [name for name in outcomes if name.startswith(("test_sends", "test_shuts"))]:
        assert (verdicts.pop(name), outcomes.pop(name) != "passed") == ("crashed", True), name
    assert (
        "the test sent pytest a report out of order" in result.report("test_sends[second setup]")["longrepr"]
    )
    assert verdicts.pop("test_never_reads_answers") == "timeout"
    assert set(verdicts.values()) == {"ok"}
    assert [name for name, word in outcomes.items() if word != "passed"] == [
        "test_never_reads_answers",
        "test_escapes",
    ]
    assert not set(result.output + str(result.junit)) & set("\x1b\x07\x9b")
    assert result.output.count(r"\x1b]0;title\x07") >= 6
