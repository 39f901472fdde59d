"""What the reference solution did at each place in the tests, which bounds what a submission may do there."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from pytest_jail.remote.errors import Misbehaved
from pytest_jail.remote.plain import CODES, KINDS, SCALARS, numpy_code
from pytest_jail.remote.proxies import Mirror

__tracebackhide__ = True
#: These give Python's own machinery an answer, which differs with a class's design.
_UNCHECKED = frozenset(
    {"import", "public", "dir", "vars", "signature", "flags", "exit", "printer", "cancel", "compiled"}
)
#: In place of a depth: the object came in a changed container, or with an exception.
INDIRECT = -1
#: An object of the module's in a message, and how deep it lay.
Arrival = tuple[int, Any]


class Ignored:
    """Takes the place of an object where the reference returned None, as in a method that chains."""

    def __repr__(self) -> str:
        return "<an object, where the reference solution returns None>"

    def __bool__(self) -> bool:
        raise Misbehaved("the submission returned an object where the reference solution returns None")


@lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int, line: int) -> object:
    """An instruction's place in the source. Its offset would do, but that shifts as code warms up."""
    if sys.version_info >= (3, 11):
        return next(islice(code.co_positions(), offset // 2, None))
    return line, offset


class Conduct:
    def __init__(self, tests: str) -> None:
        #: The folder whose files count as the tests.
        self._tests = tests.rstrip("/") + "/"
        self.learning = True
        #: The running test's id. Empty during collection and wider fixtures, which any test may trigger.
        self.test = ""
        #: The tests whose seed the reference drew random numbers from.
        self.drew: set[str] = set()
        self._acts: set[object] = set()
        #: For each place, how deep in its results the reference had objects.
        self._depths: dict[object, set[int]] = {}
        self._gave_values: set[object] = set()
        #: The tests in which the reference's objects came by an indirect way.
        self._indirect: set[str] = set()

    def _place(self) -> object:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and not frame.f_code.co_filename.startswith(self._tests):
            frame = frame.f_back
        if frame is None:
            return None
        return self.test, frame.f_code.co_filename, _position(frame.f_code, frame.f_lasti, frame.f_lineno)

    def permits(self, act: str) -> bool:
        """Whether the reference did this here too, such as mixing an object with a plain value."""
        key = self._place(), act
        if self.learning:
            self._acts.add(key)
        return key in self._acts

    def check(self, request: Sequence[Any], answer: str, result: Any, arrivals: list[Arrival]) -> Any:
        """The result of one message, unless it has an object where the reference's had plain data."""
        verb = request[0]
        if not (arrivals or self.learning) or verb in _UNCHECKED or (place := self._place()) is None:
            return result
        key = place, verb, request[1] if verb == "special" else None, answer
        if self.learning:
            self._depths.setdefault(key, set()).update(depth for depth, _ in arrivals)
            if any(depth == INDIRECT for depth, _ in arrivals):
                self._indirect.add(self.test)
            if result is not None and result is not NotImplemented:
                self._gave_values.add(key)
            return result
        allowed, strays = self._depths.get(key), []
        for depth, value in arrivals:
            expected = (
                self.test in self._indirect if depth == INDIRECT else allowed is None or depth in allowed
            )
            if expected or getattr(value, _mark(value), None) is None:
                setattr(value, _mark(value), expected)
            if not expected and depth != INDIRECT:
                strays.append(value)
        if not strays or answer != "return":
            return result
        if key not in self._gave_values:
            return Ignored()
        for value in strays:
            if isinstance(value, type) or getattr(value, "_jail_base", None) not in CODES:
                name = "class" if isinstance(value, type) else f"{type(value).__name__} object"
                raise Misbehaved(
                    f"the submission gave a {name} where the reference solution gives plain data, such as a "
                    "number, string or list"
                )
        return result if allowed and allowed != {INDIRECT} else as_plain(result, {})

    def refuse_stray(self, value: Any) -> None:
        """An object that came in place of plain data, as in a changed argument, gets no questions."""
        if getattr(value, _mark(value), None) is False:
            raise AttributeError("the submission gave an object here, and the reference solution plain data")


def _mark(value: object) -> str:
    """The attribute that says whether the reference had an object where this one came."""
    return "_jail_class_expected" if isinstance(value, type) else "_jail_expected"


def as_plain(value: Any, seen: dict[int, Any]) -> Any:
    cls = type(value)
    if cls in SCALARS or id(value) in seen:
        return seen.get(id(value), value)
    code = CODES.get(value._jail_base if isinstance(cls, Mirror) else cls, numpy_code(cls))
    if code is None:
        raise Misbehaved(f"the untrusted module gave a {cls.__name__} object where plain data is required")
    kind = KINDS[code]
    parts = kind.parts(value)
    if kind.type is defaultdict:
        kind, parts = KINDS[CODES[dict]], parts[1:]
    if kind.build:
        return kind.build(kind.type, [as_plain(part, seen) for part in parts])
    assert kind.fill
    plain = seen[id(value)] = kind.type()
    kind.fill(plain, [as_plain(part, seen) for part in parts])
    seen[id(parts)] = parts  # so that no other object gets the identity of one of these
    return plain
