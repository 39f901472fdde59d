"""pyplot's current figure, which a test asks for after the module has drawn it in its jail."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pytest_jail.remote import listening
from pytest_jail.remote.callers import runs_callers_code
from pytest_jail.remote.in_step import confinement
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.objects import is_remote

__tracebackhide__ = True
_ASKED = ("gca", "gcf", "get_fignums", "fignum_exists", "xlim", "ylim", "xticks", "yticks", "close", "clf")
_sessions: list[Peer] = []


def follow_figures(session: Peer) -> None:
    _start()
    _sessions.append(session)
    session.undo.callback(_sessions.remove, session)


def _ask(
    name: str, own_numbers: Any, original: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    """A test that has figures of its own means those."""
    session = _sessions[-1] if _sessions else None
    if not (session and session.connection and runs_callers_code(sys._getframe(2))):
        return original(*args, **kwargs)
    if confinement.state.is_confined or session.failure or (own_numbers() and not any(map(is_remote, args))):
        return original(*args, **kwargs)
    return session.request("pyplot", name, tuple(kwargs.items()) or None, *args)


def _wrap(pyplot: Any) -> None:
    own_numbers = pyplot.get_fignums
    for name in _ASKED:
        listening.wrap(pyplot, name, partial(_ask, name, own_numbers))


@cache
def _start() -> None:
    listening.when_imported("matplotlib.pyplot", _wrap)
