"""A test's mocks, which stay outside and are lent.

The module uses one as the thing that it stands for. It cannot read or change the mock's record of calls or
prepared answers.
"""

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec import specials
from pytest_jail.remote.codec.plain import SCALARS
from pytest_jail.remote.errors import CannotCross

__builtins__ = UNPATCHED
_SPECIALS = specials.METHODS - {"__await__", "__aiter__", "__anext__", "__hash__", "__eq__", "__ne__"}
_SPECIALS |= {"__fspath__"}
_ITS_OWN = frozenset(
    "return_value side_effect called call_count call_args call_args_list mock_calls method_calls await_count "  # noqa: SIM905
    "await_args await_args_list reset_mock configure_mock attach_mock mock_add_spec".split()
)


def specials_of(mock: object) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Its special methods, and those of them that are awaited."""
    classes = type.mro(type(mock))[:-1]
    names = {name for cls in classes for name in vars(cls) if name in _SPECIALS}
    is_async = any(it.__name__ == "AsyncMockMixin" for it in classes)
    return tuple(sorted(names)), ("__aenter__", "__aexit__", *["__call__"] * is_async)


def _awaited(result: Any) -> object:
    if type(result) is not CoroutineType:
        return result
    try:
        result.send(None)
    except StopIteration as stop:
        return stop.value
    result.close()
    raise CannotCross("a mock's coroutine cannot wait for anything at an untrusted module's request")


def use(mock: Any, act: str, name: str, keywords: Any, *arguments: Any) -> object:
    """Outside: do what the stand-in asks for, which is hostile."""
    if act == "call" and name in _SPECIALS:
        return _awaited(getattr(mock, name)(*arguments, **dict(keywords or ())))
    if name.startswith(("_", "assert")) or name in _ITS_OWN:
        raise AttributeError(f"{name!r} is the mock's own, and was not lent")
    if act == "get":
        return getattr(mock, name)
    # An object of the module's could answer the test's assert_called() in the place of a child mock.
    if act != "set" or type(arguments[0]) not in (*SCALARS, list, tuple, dict, set):
        raise AttributeError("only plain data can be stored in the test's mock")
    setattr(mock, name, arguments[0])
    return None


def stand_in(
    name: str, special_names: tuple[str, ...], awaited: tuple[str, ...], ask: Callable[..., Any]
) -> object:
    """Inside. ``ask`` takes the arguments of ``use``, without the mock."""

    def method(name: str) -> Callable[..., Any]:
        def call(self: object, /, *args: object, **kwargs: object) -> object:
            return ask("call", name, tuple(kwargs.items()) or None, *args)

        async def call_later(self: object, /, *args: object, **kwargs: object) -> object:
            return call(self, *args, **kwargs)

        return call_later if name in awaited else call

    def get(self: object, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return ask("get", name, None)

    def put(self: object, name: str, value: object) -> None:
        """A library may set a private attribute of whatever it finds, as pyplot does."""
        object.__setattr__(self, name, value) if name.startswith("_") else ask("set", name, None, value)

    namespace = {it: method(it) for it in special_names}
    namespace |= {"__getattr__": get, "__setattr__": put}
    return type(name, (), namespace | {"__module__": "caller"})()
