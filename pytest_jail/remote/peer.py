"""What the parts of a session know of it. session.py puts them together, and documents each name."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any, NoReturn, Protocol

from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import Reasons


class Synchronizer(Protocol):
    """Keeps something of the caller's process in step with the jail, around each outermost request."""

    def before(self, session: Peer, values: tuple[object, ...]) -> None: ...
    def after(self, session: Peer, result: object) -> None: ...
    def save(self) -> object: ...
    def restore(self, saved: Any) -> None: ...


class Observer(Protocol):
    def used(self) -> None:
        """The caller has asked something of the module, or read its source."""

    def told(self) -> None:
        """The module is about to be handed a value."""


class Peer(Protocol):
    """The untrusted modules, as something to send requests to."""

    names: tuple[str, ...]
    conduct: Conduct | None
    connection: Connection | None
    observer: Observer | None
    failure: Exception | None
    refusals: Reasons
    rulings: Reasons
    is_for_tests: bool
    in_test: bool
    is_in_wide_fixture: bool
    has_undefined: bool
    exit_class: type[BaseException]
    recursion_limit: int
    undo: ExitStack
    #: The other parts, whose own modules depend on this one.
    codec: Any
    source: Any
    guard: Any
    doctests: Any
    surroundings: Any
    shared_files: Any

    @property
    def imported(self) -> set[str]: ...
    def module(self, name: str) -> ModuleType: ...
    def permits(self, act: str) -> bool: ...
    def note_use(self) -> None: ...
    def connected(self) -> Connection: ...
    def count_output(self, size: int) -> None: ...
    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def request(self, verb: str, *values: Any) -> Any: ...
    def exchange(self, verb: str, *values: Any, is_trial: bool = False) -> Any: ...
    def raisable(self, error: object) -> BaseException: ...
    def refuse(self, reason: str) -> NoReturn: ...
    def fail(self, error: Exception) -> NoReturn: ...
