import random

import pytest

from pytest_jail import SettingError
from pytest_jail.settings import DEFINITIONS, Settings, parse_settings
from pytest_jail.text import format_size, printable
from pytest_jail.values import UNLIMITED, Mount, Rlimit, User


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("memory", "256m", 256 << 20),
        ("memory", "1.5G", 3 << 29),
        ("memory", " 512 MiB ", 512 << 20),
        ("memory", "512\N{NO-BREAK SPACE}Mi", 512 << 20),
        ("memory", "256MB", 256 << 20),
        ("memory", 268435456, 256 << 20),
        ("cpus", ".5", 0.5),
        ("cpus", 2, 2.0),
        ("pids", "64", 64),
        ("timeout", "500ms", 0.5),
        ("timeout", "2m", 120.0),
        ("network", "Host", "host"),
        ("env", {"A": 1}, (("A", "1"),)),
        ("env", ["A = x y", "B=a=b", "C="], (("A", "x y"), ("B", "a=b"), ("C", ""))),
        ("pass_env", "A, AWS_*", ("A", "AWS_*")),
        ("user", "10:20", User(10, 20)),
        ("user", {"uid": 1, "gid": 2, "additionalGids": [3]}, User(1, 2, (3,))),
        ("capabilities", ["cap_net_raw", "CHOWN"], ("CHOWN", "NET_RAW")),
        ("rlimits", "nofile=64:128", (Rlimit("NOFILE", 64, 128),)),
        ("rlimits", {"stack": "unlimited"}, (Rlimit("STACK", UNLIMITED, UNLIMITED),)),
        ("rlimits", [{"type": "RLIMIT_AS", "soft": 1, "hard": 2}], (Rlimit("AS", 1, 2),)),
        ("sysctl", {"net.ipv4.ip_forward": 1}, (("net.ipv4.ip_forward", "1"),)),
    ],
)
def test_value(name, written, expected):
    assert getattr(parse_settings({name: written}), name) == expected


@pytest.mark.parametrize(
    ("name", "written", "complaint"),
    [
        ("memory", "lots", "memory='lots': expected a size"),
        ("memory", "1,5g", "expected a size"),
        ("memory", 256, "a number with no unit is bytes"),
        ("memory", "-1m", "above zero"),
        ("memory", True, "expected a size"),
        ("memory", 10**400, "at most"),
        ("memroy", "1g", "unknown setting 'memroy'; did you mean 'memory'?"),
        ("scope", "module", "unknown setting 'scope'"),
        ("timeout", 0, "above zero"),
        ("timeout", float("nan"), "above zero"),
        ("timeout", "2 weeks", "unknown unit 'weeks'"),
        ("cpus", 0.001, "at least 0.01"),
        ("pids", 1.5, "a whole number"),
        ("network", "hots", "did you mean 'host'?"),
        ("rootfs", "/no/such/root", "/no/such/root does not exist"),
        ("mounts", ["/no/such:/x"], "/no/such does not exist"),
        ("mounts", ["/etc:relative"], "absolute path"),
        ("mounts", ["/etc:/x:rx"], "SOURCE:TARGET:rw"),
        ("mounts", ["/etc:/x", "/usr:/x"], "two mounts have the target /x"),
        ("hostname", "a b", "letters, digits"),
        ("env", ["A"], "NAME=VALUE"),
        ("sysctl", {"vm.swappiness": 1}, "not private to a jail"),
        ("sysctl", {"net/../vm/swappiness": 1}, "not private to a jail"),
        ("rlimits", "nofile=2:1", "SOFT at most HARD"),
    ],
)
def test_bad_value(name, written, complaint):
    with pytest.raises(SettingError) as caught:
        parse_settings({name: written})
    assert complaint in str(caught.value)


def test_mount_sources_start_at_the_base(tmp_path):
    (tmp_path / "data").mkdir()
    data = str(tmp_path / "data")
    mounts = parse_settings({"mounts": ["data:/data/", "data://out:rw", "data"]}, tmp_path).mounts
    assert mounts == (Mount(data, "/data"), Mount(data, "/out", True), Mount(data, data))


def test_precedence():
    assert Settings(memory=1, mounts=()).over(Settings(memory=2, pids=3, mounts=(1,))) == Settings(
        memory=1, pids=3, mounts=()
    )


def _junk(dice, depth=0):
    pieces = [
        "",
        "1",
        "0",
        "-",
        ".",
        "e9",
        "m",
        "GiB",
        "s",
        ":",
        "=",
        "/",
        "rw",
        " ",
        "\0",
        "\udc80",
        "٣",
        "nofile",
    ]
    makers = [
        lambda: "".join(dice.choices(pieces, k=dice.randrange(5))),
        lambda: dice.choice([0, -1, 7, 2**31, 2**70, 0.5, 1e300, float("inf"), True, b"1", object(), None]),
        lambda: [_junk(dice, depth + 1) for _ in range(dice.randrange(3))],
        lambda: {dice.choice([*pieces, "uid", "type", "soft", 1]): _junk(dice, depth + 1) for _ in range(2)},
    ]
    return dice.choice(makers[: 4 if depth < 2 else 2])()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_any_value_is_hashable_or_refused_by_name(name):
    dice = random.Random(name)
    for _ in range(2000):
        value = _junk(dice)
        try:
            settings = parse_settings({name: value}, in_pytest=DEFINITIONS[name].pytest_only)
        except SettingError as error:
            assert str(error).startswith(f"{name}={value!r}: ")
        else:
            assert {settings} == {parse_settings({name: value}, in_pytest=DEFINITIONS[name].pytest_only)}
            assert (getattr(settings, name) is None) == (value is None)


def test_a_size_reads_back_as_it_is_shown():
    dice = random.Random(1)
    for size in (int(2 ** dice.uniform(0, 45)) for _ in range(2000)):
        assert parse_settings({"disk": format_size(size)}).disk == pytest.approx(size, rel=0.051)


def test_printable():
    assert printable("\x1b[2Ja\tb\r\nc\r\x9b\udc80\u202eé") == "\\x1b[2Ja\tb\nc\\x0d\\x9b\\udc80\\u202eé"
