"""Inside the jail: applying what in_step/surroundings.py sends. Patches hold only for the module's code."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.lent.standard_input import descriptor_with

__builtins__ = UNPATCHED
_ABSENT = object()
_Address = tuple[str, str, str]
_set_recursion_limit = sys.setrecursionlimit


def _put(target: Any, name: str, value: Any) -> None:
    if target is sys.modules and value is _ABSENT:
        target.pop(name, None)
    elif target is sys.modules:
        target[name] = value
    elif value is not _ABSENT:
        setattr(target, name, value)
    elif name in vars(target):
        delattr(target, name)


def _without_namespaces(fake: Callable[..., object]) -> Callable[..., object]:
    """``__import__`` is handed all of a module's globals, and needs two."""

    def __import__(
        name: str, globals: Any = None, locals: Any = None, *rest: object, **more: object
    ) -> object:
        needed = globals and {it: globals.get(it) for it in ("__name__", "__package__")}
        return fake(name, needed, None, *rest, **more) if rest else fake(name, **more)

    return __import__


class SurroundingsInside:
    def __init__(self, notify: Callable[..., object]) -> None:
        self._notify = notify
        #: Each patch's target, value and original.
        self._patches: dict[_Address, tuple[Any, object, object]] = {}
        self._headroom: int | None = None
        self._recursion_limit = 0
        self._are_applied = False
        self._stdin = sys.stdin
        self._variables: dict[str, str | None] = {}
        self._levels: dict[str, int] = {}
        self._handler: Any = None
        self._frozen: Any = None
        self.operations: dict[str, Callable[..., Any]] = {
            "patch": self._patch,
            "unpatch": self._unpatch,
            "stdin": self._set_stdin,
            "descriptor": self._set_descriptor,
            "variables": self._set_variables,
            "headroom": self._set_headroom,
            "freeze": self._freeze,
            "log_levels": self._set_log_levels,
        }

    def apply(self, applied: bool) -> bool:
        """Put the patches in force, or lift them. Returns whether they were in force."""
        were, self._are_applied = self._are_applied, applied
        if were != applied:
            for (_, _, name), (target, value, original) in self._patches.items():
                _put(target, name, value if applied else original)
            if self._headroom is not None and applied:
                self._recursion_limit = sys.getrecursionlimit()
                depth, frame = 0, sys._getframe().f_back
                while frame:
                    depth, frame = depth + 1, frame.f_back
                _set_recursion_limit(depth + 1 + max(self._headroom, 2))
            elif self._headroom is not None:
                _set_recursion_limit(self._recursion_limit)
        return were

    def original(self, address: _Address) -> Any:
        target, _, original = self._patches[address]
        if original is _ABSENT:  # a class's inherited method
            return getattr(super(target, target), address[2])
        return (
            original.__get__(None, target) if isinstance(original, staticmethod | classmethod) else original
        )

    def _patch(self, address: _Address, value: Any = _ABSENT) -> None:
        module, path, name = address
        if module == "sys.modules":
            self._patches[address] = sys.modules, value, sys.modules.get(name, _ABSENT)
            return
        try:
            target = reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
        except ImportError, AttributeError:  # then the module cannot use it either
            return
        if name == "__import__" and callable(value):
            value = _without_namespaces(value)
        self._patches[address] = target, value, vars(target).get(name, _ABSENT)

    def _unpatch(self, address: _Address) -> None:
        self._patches.pop(address, None)

    def _set_stdin(self, stream: Any) -> None:
        sys.stdin = self._stdin if stream is None else stream

    def _set_descriptor(self, data: bytes | None) -> None:
        os.dup2(fd := descriptor_with(data or b""), 0)
        os.close(fd)

    def _set_variables(self, given: tuple[tuple[str, str | None], ...]) -> None:
        for name, _ in given:
            self._variables.setdefault(name, os.environ.get(name))
        for name, value in (self._variables | dict(given)).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _set_headroom(self, frames: int | None) -> None:
        self._headroom = frames

    def _freeze(self, moment: tuple[str, object] | None) -> None:
        if self._frozen is not None:
            self._frozen.stop()
            self._frozen = None
        if moment is not None:
            library: Any = importlib.import_module(moment[0])
            freeze = library.freeze_time if moment[0] == "freezegun" else library.travel
            self._frozen = freeze(moment[1], tick=False)
            self._frozen.start()

    def _set_log_levels(self, levels: tuple[tuple[str, int], ...] | None) -> None:
        import logging

        notify = self._notify

        class Forward(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                notify(
                    "log", record.name, record.levelno, record.getMessage(), record.filename, record.lineno
                )

        logging.root.removeHandler(self._handler)
        if levels is not None:
            logging.root.addHandler(handler := Forward())
            self._handler = handler
        new = dict(levels or ())
        for name in self._levels.keys() | new.keys():
            if self._levels.get(name) != new.get(name):
                logging.getLogger(name).setLevel(new.get(name, 0 if name else logging.WARNING))
        self._levels = new
