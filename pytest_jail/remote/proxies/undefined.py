"""What ``from notebook import name`` gives if a cell has failed, so that only the tests which need it do."""

import opcode
from types import FrameType
from typing import Any, NoReturn

from pytest_jail.remote.callers import UNPATCHED, names_used
from pytest_jail.remote.codec import specials

__builtins__ = UNPATCHED
__tracebackhide__ = True
_IMPORT_FROM = opcode.opmap["IMPORT_FROM"]


class Undefined:
    def __init__(self, reason: str) -> None:
        self._jail_reason = reason

    def fail(self, *_: object, **__: object) -> NoReturn:
        raise NameError(self._jail_reason)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        self.fail()

    def __repr__(self) -> str:
        return "<undefined>"


for _name in specials.METHODS - specials.TEXT - {"__hash__"} | {"__str__"}:
    setattr(Undefined, _name, Undefined.fail)


def is_importing(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_code.co_code[frame.f_lasti] == _IMPORT_FROM


def refuse_undefined(test: Any, arguments: dict[str, object]) -> None:
    """``assert answer is not None`` would ask it nothing, and pass."""
    named = map(test.__globals__.get, names_used(test.__code__)) if hasattr(test, "__code__") else ()
    for value in (*named, *arguments.values()):
        if type(value) is Undefined:
            value.fail()
