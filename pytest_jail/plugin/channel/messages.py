"""Every message between a jail and pytest, in every scope.

A jail sends ``[kind, number, *fields]``. With a number above zero it is a question: pytest first reads all
output so far, and then answers ``[number, value]``. What pytest sends with the number zero is a command.
Each field is checked against its type, or against the shape in its annotation: see shapes.py.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pytest_jail import errors
from pytest_jail.plugin.plain.shapes import Either, Names, Raw, Unchecked, conform
from pytest_jail.sandbox.channel import Garbled

KILLS = {kind.__name__: kind for kind in errors.Killed.__subclasses__()}
_WHEN = frozenset(("setup", "call", "teardown"))
#: Whoever takes such a field checks it.
Data = Annotated[Any, Unchecked]


class Passed(NamedTuple):
    """Most reports say no more than this, and cost far less to send and check in short."""

    when: Annotated[str, _WHEN]
    duration: float
    start: float
    stop: float


class Report(NamedTuple):
    """A phase's report, and what the test left on its item and with plugins in that phase."""

    report: Data
    exception: Data = ()
    #: Its failure draws itself, as a doctest's does.
    is_drawn: bool = False
    sections: Annotated[Sequence[tuple[str, str, str]], [(_WHEN, str, str)]] = ()
    carried: Data = ()
    junit: Data = None


class Subtest(NamedTuple):
    """Any other report, such as of an attempt that is tried again. The answer is ``session.shouldfail``."""

    report: Data
    failed_so_far: int
    is_terminal_captured: bool


class Unlogged(NamedTuple):
    """The report of a phase that has ended, which a plugin holds back until it knows whether to try again."""

    report: Data


class Expects(NamedTuple):
    """The test's xfail mark, as far as it concerns kills."""

    reason: str
    kills: Annotated[list[str], [frozenset(KILLS)]]


class Stopping(NamedTuple):
    should_stop: str
    should_fail: str


class Interrupted(NamedTuple):
    """``pytest.exit``, or with no reason a KeyboardInterrupt."""

    reason: Annotated[str | None, Either(None, str)]
    status: Annotated[int | None, Either(None, int)]


class Warned(NamedTuple):
    warning: Data
    when: Annotated[str, frozenset(("config", "collect", "runtest"))] = "runtest"
    nodeid: str = ""
    location: Annotated[object, Either(None, (str, int, str))] = None


class Logged(NamedTuple):
    handler: Annotated[str, frozenset(("report", "live", "file"))]
    text: str


class Notes(NamedTuple):
    notes: Data


class Cache(NamedTuple):
    """With no value this gets one, and else sets it."""

    key: Annotated[str, Raw]
    values: Annotated[list[object], list]


class Coverage(NamedTuple):
    data: Data


class Captured(NamedTuple):
    """The answer is the stdout and stderr that pytest has captured since it was last asked."""


class ReadLine(NamedTuple):
    longest: int


class Debugger(NamedTuple):
    is_starting: bool


class Broken(NamedTuple):
    traceback: str


class Disconnect(NamedTuple):
    """Close the way to the host's ports, before code runs that must have no effect there."""


# These are about wide fixtures that a jail sets up. The answer to the first two is whether to go on.


class FixtureBegins(NamedTuple):
    name: Annotated[str, Raw]
    #: How many fixtures of that name override it.
    depth: int


class FixtureEnded(NamedTuple):
    name: Annotated[str, Raw]
    depth: int
    failure: Annotated[str | None, Either(None, str)]
    #: As in holdings/observer.py.
    holds: Annotated[list[str], [str]]
    is_single: bool
    ran_programs: bool
    holds_files: bool
    empties_files: bool


class FixtureFinishes(NamedTuple):
    """Its teardown is about to run."""


class Abandoned(NamedTuple):
    """The test's setup has been undone, as pytest asked."""


class Left(NamedTuple):
    """The wide fixtures are torn down, as a ``RunTest`` with no test asked."""

    failure: Annotated[str | None, Either(None, str)]


# Only a worker's jail sends these.


class Collecting(NamedTuple):
    """The answer is whether this collector got an earlier jail killed."""

    nodeid: str


class CollectorEnded(NamedTuple):
    nodeid: str
    report: Data


class Items(NamedTuple):
    """Each test's id, its ``xdist_group`` and its own limits."""

    rows: Annotated[
        list[Any], [(str, Either(None, str), Either(None, Names(Either(None, bool, float, str))))]
    ]


class Collected(NamedTuple):
    has_groups: bool


class Started(NamedTuple):
    location: Annotated[tuple[str, int | None, str], (str, Either(None, int), str)]
    keywords: Annotated[list[str], [str]]


class Finished(NamedTuple):
    """The test's whole protocol has run."""


class SessionEnded(NamedTuple):
    status: int
    usage_error: Annotated[str | None, Either(None, str)]
    output: Annotated[dict[str, object], Names(object)]
    #: The exit status that a hook set, and the summary of each plugin whose records changed in the jail.
    ending: Annotated[tuple[int | None, dict[str, str]] | None, (Either(None, int), Names(str))]


class RunTest(NamedTuple):
    """The one command with content. In its place, None ends the jail's work."""

    #: In ``session.items``, the test and the one after it. With no test, only tear down towards the next.
    position: int | None
    following: int | None
    #: The jail goes on after this test.
    stays: bool = True
    failed_so_far: int = 0
    location: Sequence[object] = ()
    seeds: dict[str, bytes] | None = None
    #: A fork that was made in the call hook need only call the function.
    only_calls: bool = False
    #: What has been logged outside in this test's setup, and whether plugins' hooks were heard there.
    logged: str = ""
    hooks_have_begun: bool = False
    #: The attributes of the item in which plugins count its attempts.
    counters: dict[str, int] | None = None


_KINDS = {
    name: (kind, tuple(getattr(it, "__metadata__", [it])[0] for it in kind.__annotations__.values()))
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, tuple) and kind is not RunTest
}


def parse(message: list[Any], colours: bool) -> tuple[int, object]:
    """A jail's message and its number. Raises Garbled."""
    if (
        len(message) < 2
        or type(message[0]) is not str
        or type(message[1]) is not int
        or message[0] not in _KINDS
    ):
        raise Garbled("a message of no known kind")
    kind, shape = _KINDS[message[0]]
    return message[1], tuple.__new__(kind, conform(message[2:], shape, colours))
