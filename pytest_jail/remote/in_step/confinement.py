"""Running a test's fake, such as the one in ``patch("builtins.open", wraps=open)``, at a module's request.

The module chooses the arguments, and the fake runs outside. So while it runs, its references to what it
replaced lead into the jail, and it cannot touch this machine's files, processes, network or variables.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any, NoReturn

from pytest_jail.remote import listening
from pytest_jail.remote.callers import UNPATCHED, is_callers, is_mock, names_used

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: The audit events of whatever reaches beyond the interpreter, or loads code.
_FORBIDDEN = (
    *(
        "open",
        "os.",
        "subprocess.",
        "_posixsubprocess.",
        "socket.",
        "shutil.",
        "tempfile.",
        "glob.",
        "pathlib.",
    ),
    *(
        "sqlite3.",
        "webbrowser.",
        "signal.",
        "resource.",
        "fcntl.",
        "mmap.",
        "pty.",
        "syslog.",
        "builtins.input",
    ),
    *("exec", "import", "marshal.", "pickle.", "ctypes.", "function.__new__", "gc.", "builtins.breakpoint"),
)
_DEEPEST = 4
#: The real one, which a test may replace with a dict.
ENVIRONMENT: Any = os.environ
#: Each thing that is patched, and what to call in its place.
Redirects = Sequence[tuple[object, object]]
_Place = tuple[object, Callable[[Any], object]]


class _State(threading.local):
    #: False again while the fake waits for a request of its own.
    is_confined = False


state = _State()


@contextmanager
def confined(
    fake: object, redirects: Redirects, variables: dict[str, str | None], refuse: Callable[[str], NoReturn]
) -> Iterator[None]:
    def forbid(event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if state.is_confined:
            refuse(
                f"a mock or fake of the test's tried to act outside the jail ({event}) at the untrusted "
                "module's request. Fix: let it answer from data that the test has prepared"
            )

    with ExitStack() as undo:
        for value, put in [*_places(fake, _DEEPEST, set())]:
            for original, redirect in redirects:
                if value is original or (
                    type(value) in (MethodType, BuiltinMethodType) and value == original
                ):
                    put(redirect)
                    undo.callback(put, value)
        undo.callback(setattr, ENVIRONMENT, "_data", ENVIRONMENT._data)
        ENVIRONMENT._data = {os.fsencode(name): os.fsencode(it) for name, it in variables.items() if it}
        undo.enter_context(listening.listening(_FORBIDDEN, forbid))
        undo.callback(setattr, state, "is_confined", state.is_confined)
        state.is_confined = True
        yield


def _places(holder: Any, depth: int, seen: set[int]) -> Iterator[_Place]:
    """What a fake refers to, each with a function that puts something else there."""
    if depth and id(holder) not in seen:
        seen.add(id(holder))
        if type(holder) is MethodType:
            yield from _places(holder.__func__, depth, seen)
            holder = holder.__self__
        for value, put in _own_places(holder):
            yield value, put
            yield from _places(value, depth - 1, seen)


def _own_places(holder: Any) -> Iterator[_Place]:
    tables: list[tuple[dict[Any, Any], Any]] = []
    if type(holder) is FunctionType:
        for cell in holder.__closure__ or ():
            try:
                yield cell.cell_contents, partial(setattr, cell, "cell_contents")
            except ValueError:  # it is empty
                continue
        for index, value in enumerate(holder.__defaults__ or ()):
            yield value, partial(_put_default, holder, index)
        tables += [(it, it) for it in (holder.__kwdefaults__ or {}, vars(holder))]
        if is_callers(holder.__globals__.get("__name__")):
            tables.append((holder.__globals__, names_used(holder.__code__)))
    elif is_mock(holder):
        tables.append((vars(holder), ("_mock_wraps", "_mock_side_effect", "_mock_delegate")))
    elif is_callers(type(holder).__module__) and type(getattr(holder, "__dict__", None)) is dict:
        tables.append((vars(holder), vars(holder)))
    for table, names in tables:
        yield from [(table[it], partial(table.__setitem__, it)) for it in names if it in table]


def _put_default(function: Any, index: int, value: object) -> None:
    function.__defaults__ = (*function.__defaults__[:index], value, *function.__defaults__[index + 1 :])
