"""``vars()`` of a module or class in the jail."""

import builtins
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from types import FrameType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED, module_of, runs_callers_code
from pytest_jail.remote.codec import specials

__builtins__ = UNPATCHED
__tracebackhide__ = True


def wants_namespace(asker: FrameType) -> bool:
    """Python's own machinery, such as ``isinstance``, gets the ``__dict__`` of the stand-in itself."""
    module = module_of(asker)
    patches = module in ("unittest.mock", "mock.mock", "_pytest.monkeypatch")
    return patches or (module, asker.f_code.co_name) == ("inspect", "findsource") or runs_callers_code(asker)


class Namespace(dict[str, Any]):
    """A dict, so that ``exec`` takes it, which fetches each value when it is asked for."""

    def __init__(self, owner: Any, *, is_copy: bool = False) -> None:
        self._owner, self._is_copy = owner, is_copy
        super().__init__({} if isinstance(owner, type) else {"__name__": owner.__name__})

    def __missing__(self, name: str) -> Any:
        if not self._is_visible(name):
            raise KeyError(name)
        value = self._owner._jail_session.request("own", self._owner, name)
        if name == "__doc__" and type(value) is str:
            self._owner._jail_session.guard.show(value)
        return value if isinstance(self._owner, type) else self._owner._jail_took(name, value)

    def _is_visible(self, name: object) -> bool:
        """As globals, it must not let the module choose what ``abs`` or ``__builtins__`` means."""
        if type(name) is not str or isinstance(self._owner, type):
            return type(name) is str
        if name.startswith("__") and name.endswith("__"):
            return name in specials.ATTRIBUTES
        if not hasattr(builtins, name):
            return True
        conduct = self._owner._jail_session.conduct
        return conduct is not None and name in self._names() and bool(conduct.permits(f"export {name}"))

    def _names(self) -> list[str]:
        return [it for it in self._owner._jail_session.request("names", self._owner) if type(it) is str]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*super().__iter__(), *filter(self._is_visible, self._names())]))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._names()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, value: object) -> None:
        if self._is_copy:
            super().__setitem__(name, value)
        else:
            setattr(self._owner, name, value)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return KeysView(self)

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return ItemsView(self)

    def copy(self) -> Namespace:
        copy = Namespace(self._owner, is_copy=True)
        copy.update(dict.items(self))
        return copy
