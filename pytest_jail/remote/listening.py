"""Hearing what the caller's process does: audit events, imports and calls of chosen functions.

The hooks are set once and stay for the life of the process. They do nothing while no module is loaded.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from pytest_jail.errors import JailError
from pytest_jail.native._native import lib
from pytest_jail.remote.callers import UNPATCHED

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: It is given the event's name, its arguments and the frame that caused it. It may raise to stop the act.
Listener = Callable[[str, tuple[Any, ...], FrameType], None]

#: Each listener with the starts of the names of its events.
_listeners: list[tuple[tuple[str, ...], Listener]] = []
_lock = threading.Lock()


def _dispatch(event: str, arguments: tuple[Any, ...]) -> None:
    caller = sys._getframe().f_back
    for prefixes, listener in _listeners[:] if caller else ():
        if event.startswith(prefixes):
            listener(event, arguments, caller)  # type: ignore[arg-type]


@cache
def _native_filter() -> list[Any]:
    both = [b"", _dispatch]
    if lib.call_on_audit_events(id(both)):
        raise JailError("cannot add an audit hook, which keeps an untrusted module's code inside its jail")
    return both


@contextmanager
def listening(prefixes: tuple[str, ...], listener: Listener) -> Iterator[None]:
    def update(change: Callable[[Any], None]) -> None:
        with _lock:
            change((prefixes, listener))
            wanted = {f"{it}\0" for starts, _ in _listeners for it in starts}
            _native_filter()[0] = "".join(wanted).encode()

    update(_listeners.append)
    try:
        yield
    finally:
        update(_listeners.remove)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with one that calls ``wrapper(function, *its_arguments)``."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: object, **kwargs: object) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def is_wrapper(value: object) -> bool:
    code = value.__code__ if type(value) is type(wrap) else None
    return code is not None and code.co_filename == wrap.__code__.co_filename


class _AfterImport:
    """A finder that lets the usual ones find a module, and acts on it once it has run."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.actions else None
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._run)
        return spec

    def _run(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        for action in self.actions.pop(module.__name__, ()):
            action(module)


_after_import = _AfterImport()


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Act on a module that is written in Python, now or once somebody imports it."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _after_import.actions.setdefault(name, []).append(action)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
