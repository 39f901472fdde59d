"""What the reference solution did at each place in the tests, which bounds what a submission may do there."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_jail.remote.callers import UNPATCHED

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: These give Python's own machinery an answer, which differs with a class's design.
_UNCHECKED = frozenset(
    "import public dir vars names signature code exit cancel compiled take original docstrings example "  # noqa: SIM905
    "example_scope popen process".split()
)
#: In place of a depth: the object came in a changed container, or with an exception.
INDIRECT = -1
#: An object of the module's in a message, and how deep it lay.
Arrival = tuple[int, Any]


class Strays(NamedTuple):
    """The objects in a result that stand where the reference's had plain data."""

    #: How deep each lies, by its identity.
    depths: dict[int, int]
    #: The reference had objects further down, so these may be containers of such.
    hold_objects: bool


@lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> object:
    """An instruction's place in the source. Its offset would do, but that shifts as code warms up."""
    return next(islice(code.co_positions(), offset // 2, None))


class Conduct:
    def __init__(self, tests: str) -> None:
        #: The folder whose files count as the tests.
        self._tests = tests.rstrip("/") + "/"
        self.learning = True
        #: The running test's id. Empty during collection and wider fixtures, which any test may trigger.
        self.test = ""
        #: The tests whose seed the reference drew random numbers from, each with the generator.
        self.drew: set[tuple[str, str]] = set()
        #: Its files that the reference opened.
        self.opened: set[str] = set()
        #: The reference's docstrings for each search of doctest's, and the texts that the tests ran.
        self.docstrings: dict[object, list[Any]] = {}
        self.trusted: set[str] = set()
        #: The large libraries that it imports.
        self.libraries: list[str] = []
        self._acts: set[object] = set()
        #: For each place, how deep in its results the reference had objects.
        self._depths: dict[object, set[int]] = {}
        #: The tests in which the reference's objects came by an indirect way.
        self._indirect: set[str] = set()

    def place(self) -> object:
        """Where the tests' code is now."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not frame.f_code.co_filename.startswith((self._tests, "<doctest ")):
            frame = frame.f_back
        if frame is None:
            return None
        return self.test, frame.f_code.co_filename, _position(frame.f_code, frame.f_lasti)

    def permits(self, act: str) -> bool:
        """Whether the reference did this here too, such as mixing an object with a plain value."""
        key = self.place(), act
        if self.learning:
            self._acts.add(key)
        return key in self._acts

    def permits_anywhere(self, act: str) -> bool:
        """Whether the reference did this in the same test, or in what any test may trigger."""
        if self.learning:
            self._acts.add((self.test, act))
        return not self._acts.isdisjoint([(self.test, act), ("", act)])

    def find_strays(self, request: Sequence[Any], answer: str, arrivals: list[Arrival]) -> Strays | None:
        """Compare the objects in one message with the reference's, or learn from them."""
        verb = request[0]
        if not (arrivals or self.learning) or verb in _UNCHECKED or (place := self.place()) is None:
            return None
        key = place, verb, request[1] if verb == "special" else None, answer
        if self.learning:
            self._depths.setdefault(key, set()).update(depth for depth, _ in arrivals)
            if any(depth == INDIRECT for depth, _ in arrivals):
                self._indirect.add(self.test)
            return None
        allowed, strays = self._depths.get(key), {}
        for depth, value in arrivals:
            if depth == INDIRECT:
                expected = self.test in self._indirect
            elif not (expected := allowed is None or depth in allowed) and answer == "return":
                strays[id(value)] = depth
                continue
            if expected or getattr(value, _mark(value), None) is None:
                setattr(value, _mark(value), expected)
        return Strays(strays, max(allowed or [INDIRECT]) > min(strays.values())) if strays else None

    def refuse_stray(self, value: Any) -> None:
        """An object that came in place of plain data, as in a changed argument, gets no questions."""
        if getattr(value, _mark(value), None) is False:
            ruling = "the submission gave an object here, and the reference solution plain data"
            value._jail_session.rulings.add(ruling)
            raise AttributeError(ruling)


def _mark(value: object) -> str:
    """The attribute that says whether the reference had an object where this one came."""
    return "_jail_class_expected" if isinstance(value, type) else "_jail_expected"
