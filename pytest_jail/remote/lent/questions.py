"""What the inside may ask of the caller's side during a request, all of which is hostile.

A question uses something that the caller lent. A notice is a warning, a log record or the like: it holds only
scalars and changes no state, so a replay may have more or fewer than the first time.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.lent import instances, mocks, open_files
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.mirrors import standard_exception
from pytest_jail.text import printable

__builtins__ = UNPATCHED
__tracebackhide__ = True


def _call(function: Any, keywords: Any, *args: object) -> object:
    return function(*args, **dict(keywords or ()))


#: For each question, by the role of what was lent, the function that answers it.
_ANSWERS: dict[tuple[str, str], Callable[..., object]] = {
    ("call", "call"): _call,
    ("use", "call"): instances.use_class,
    ("use", "object"): instances.use,
    ("use", "file"): open_files.use,
    ("use", "mock"): mocks.use,
    ("use", "input"): lambda stream, *request: stream.use(*request),
    ("next", "iterator"): next,
}
QUESTIONS = frozenset(verb for verb, _ in _ANSWERS)


def answerer(verb: str, lent: object, role: str, details: list[Any]) -> Callable[[], object]:
    if (verb, role) not in _ANSWERS or (verb == "next" and details):
        raise TypeError("that was not lent for this")
    return partial(_ANSWERS[verb, role], lent, *details)


def hear_notice(session: Peer, subject: str, *details: Any) -> bool:
    """Returns whether the caller's filters make a warning an error."""
    if subject == "warn":
        return _warn(*details)
    if subject == "log":
        _log(*details)
    elif subject in ("files", "lacks"):
        session.shared_files.hear(session, subject, *details)
    elif session.conduct is not None and session.conduct.learning:
        session.conduct.opened.add(str(details[0]))
    return False


def _warn(message: str, classes: list[list[str]], filename: str, line: int) -> bool:
    # xdist's controller imports and calls the class that a warning names, so that is never a mirror.
    real = next(it for named in classes if (it := standard_exception(*named)) and issubclass(it, Warning))
    try:
        place = f"<{printable(filename[:200])}>"
        warnings.warn_explicit(printable(message[:2000]), real, place, int(line), "untrusted")
    except Warning:
        return True
    return False


def _log(name: str, level: int, message: str, filename: str, line: int) -> None:
    logging = sys.modules["logging"]
    name = nearest = printable(name[:200])
    while nearest and not isinstance(logging.root.manager.loggerDict.get(nearest), logging.Logger):
        nearest = nearest.rpartition(".")[0]
    place, text = f"<{printable(filename[:200])}>", printable(message[:20_000])
    logging.getLogger(nearest).handle(logging.LogRecord(name, int(level), place, int(line), text, None, None))
