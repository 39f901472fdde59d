"""Answering an untrusted module that uses something which the caller lent it."""

from contextlib import nullcontext
from typing import Any

from pytest_jail.remote.callers import UNPATCHED, is_callers
from pytest_jail.remote.errors import CannotCross
from pytest_jail.remote.in_step import confinement, patches
from pytest_jail.remote.lent import questions
from pytest_jail.remote.peer import Peer

__builtins__ = UNPATCHED
__tracebackhide__ = True


def answer(peer: Peer, verb: str, values: list[Any]) -> bytes:
    """The message that answers a question. The caller's patches hold while its own code runs."""
    is_confined = False
    try:
        lent, role = peer.codec.lent[values[0]]
        answerer = questions.answerer(verb, lent, role, values[1:])
        is_call = values[1:3] == ["call", "__call__"] if role == "mock" else True
        is_confined = values[0] in peer.codec.confined or not is_call
        with _confining(peer, lent) if is_confined else nullcontext():
            patches.lower()
            try:
                value = answerer()
            finally:
                patches.lift()
        if peer.observer is not None:
            peer.observer.told()
        with peer.codec.confining(is_confined):
            return peer.codec.dumps("return", [value])  # type: ignore[no-any-return]
    except BaseException as error:
        if peer.failure is not None:
            raise peer.failure from None
        if not (isinstance(error, Exception | SystemExit) or is_callers(type(error).__module__)):
            raise
        if isinstance(error, CannotCross):
            peer.refusals.add(str(error))
        with peer.codec.confining(is_confined):
            return peer.codec.dumps("raise", [error])  # type: ignore[no-any-return]


def _confining(peer: Peer, fake: object) -> Any:
    around = peer.surroundings
    return confinement.confined(fake, around.redirects(peer), around.variables(), peer.refuse)
