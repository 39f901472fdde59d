"""An object of the module's where plain data is due, such as a generator in place of a list.

It can be asked what tells it nothing: its truth, its items, its text. It has no say in a comparison, and
none of its methods can be called, since either would hand it the expected value or let it answer a check.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from itertools import chain
from typing import Any

from pytest_jail.remote.callers import UNPATCHED
from pytest_jail.remote.codec.plain import CODES, KINDS, SCALARS, Kind, Parts, innermost_first, library_code
from pytest_jail.remote.codec.wire import MAX_ITEMS
from pytest_jail.remote.errors import Misbehaved
from pytest_jail.remote.proxies.modules import RemoteModule
from pytest_jail.remote.proxies.objects import Mirror, as_collection, is_remote

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: An iterator is read one item at a time at first, in case its laziness matters, and then in batches.
_SINGLY, _BATCH = 64, 256
_Convert = Callable[[Any], Any]


class Mute:
    def __init__(self, proxy: Any, convert: _Convert) -> None:
        self._jail_proxy, self._jail_convert = proxy, convert

    def _jail_refuse(self, what: str) -> str:
        proxy = self._jail_proxy
        kind = "class" if isinstance(proxy, type) else f"{type(proxy).__name__} object"
        ruling = f"the submission gave a {kind} where the reference solution gives plain data, so {what}"
        proxy._jail_session.rulings.add(ruling)
        return ruling

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(self._jail_refuse(f"its {name} cannot be used"))

    def __eq__(self, other: object) -> bool:
        if (items := as_collection(self._jail_proxy, self._jail_convert)) is not None:
            return bool(items == other)
        if any("__eq__" in vars(it) for it in type.mro(type(self._jail_proxy))[:-1]):
            self._jail_refuse("it has no say in a comparison")
        return isinstance(other, Mute) and self._jail_proxy is other._jail_proxy

    def jail_crossing(self) -> object:
        """What stands for it if the test passes it back in."""
        return self._jail_proxy

    def __hash__(self) -> int:
        return id(self._jail_proxy)

    def __bool__(self) -> bool:
        return bool(self._jail_proxy)

    def __repr__(self) -> str:
        return repr(self._jail_proxy)

    def __str__(self) -> str:
        return str(self._jail_proxy)

    def __float__(self) -> float:
        return float(self._jail_proxy)

    def __int__(self) -> int:
        return int(self._jail_proxy)

    def _jail_operator(self, other: object) -> Any:
        self._jail_refuse("its operators cannot be used")
        return NotImplemented

    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _jail_operator
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _jail_operator


class MuteIterator(Mute):
    def __init__(self, proxy: Any, convert: _Convert) -> None:
        super().__init__(proxy, convert)
        self._jail_ahead: deque[object] = deque()
        self._jail_end: BaseException | None = None
        self._jail_taken = 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``isinstance(result, GeneratorType)`` asks this."""
        looks: type = self._jail_proxy.__class__
        return MuteIterator if isinstance(looks, Mirror) else looks

    def jail_crossing(self) -> object:
        return chain(self) if self._jail_ahead or self._jail_end else self._jail_proxy

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        if not self._jail_ahead and self._jail_end is None:
            proxy = self._jail_proxy
            items, end = proxy._jail_session.request(
                "take", proxy, 1 if self._jail_taken < _SINGLY else _BATCH
            )
            self._jail_ahead += self._jail_convert(tuple(items))
            self._jail_end = proxy._jail_session.raisable(end) if end is not None else None
        if not self._jail_ahead:
            end, self._jail_end = self._jail_end, None
            raise end or StopIteration
        self._jail_taken += 1
        return self._jail_ahead.popleft()


class MuteIterable(Mute):
    _jail_items: Any = None

    def __iter__(self) -> Iterator[Any]:
        iterator, convert = iter(self._jail_proxy), self._jail_convert
        return MuteIterator(iterator, convert) if is_remote(iterator) else map(convert, iterator)

    def __len__(self) -> int:
        return len(self._jail_proxy)

    def __getitem__(self, index: Any) -> Any:
        return self._jail_content()[index]

    def _jail_content(self) -> Any:
        if self._jail_items is None:
            self._jail_items = [*iter(self)]
        return self._jail_items


class MuteSet(MuteIterable, Set[Any]):
    def __contains__(self, item: object) -> bool:
        return item in self._jail_content()


class MuteMapping(MuteIterable, Mapping[Any, Any]):
    def _jail_content(self) -> Any:
        if self._jail_items is None:
            proxy = self._jail_proxy
            self._jail_items = self._jail_convert({key: proxy[key] for key in proxy})
        return self._jail_items


def _is_its(value: object) -> bool:
    return is_remote(value) or type(value) is RemoteModule


def _mute(proxy: Any, convert: _Convert) -> Mute:
    """``convert`` is applied to whatever comes out of it."""
    kinds = {Iterator: MuteIterator, Mapping: MuteMapping, Set: MuteSet, Iterable: MuteIterable}
    kind = next((it for base, it in kinds.items() if issubclass(type(proxy), base)), Mute)
    return Mute(proxy, convert) if isinstance(proxy, type) else kind(proxy, convert)


def muted(value: Any, strays: Collection[int] | None = None, *, has_objects: bool = False) -> Any:
    """A value in which the module's objects, or those with these identities, are plain or mute.

    ``has_objects``: the items that come out of a mute object later may stay as they are.
    """

    def is_kept(it: object) -> bool:
        return _is_its(it) and strays is not None and id(it) not in strays

    def replace(it: object) -> object:
        return _mute(it, (lambda item: item) if has_objects else muted) if _is_its(it) else it

    return _copy(value, is_kept, replace)


def as_plain(value: Any) -> Any:
    """Python's own iterators and matches become mute. Any other object raises Misbehaved."""

    def replace(it: object) -> object:
        cls = type(it)
        is_pythons = cls.__module__ in ("builtins", "itertools", "re")
        if is_remote(it) and is_pythons and (issubclass(cls, Iterator) or cls.__name__ == "Match"):
            return _mute(it, as_plain)
        raise Misbehaved(f"the untrusted module gave a {cls.__name__} object where plain data is required")

    return _copy(value, lambda it: isinstance(it, Mute), replace)


def _copy(value: Any, is_kept: Callable[[Any], bool], replace: _Convert) -> Any:
    """Copy plain data of any depth. A subclass of a plain type becomes that type. The rest is replaced."""
    #: With each copy its original, so that no other object gets that identity.
    copies: dict[int, tuple[object, object]] = {}
    unfilled: list[tuple[Any, Kind, Parts]] = []

    def copy(it: Any) -> Any:
        if type(it) in SCALARS:
            return it
        if id(it) not in copies:
            for inner in innermost_first(it, MAX_ITEMS) if issubclass(type(it), tuple) else (it,):
                if id(inner) not in copies:
                    copies[id(inner)] = inner if is_kept(inner) else make(inner), inner
        return copies[id(it)][0]

    def make(it: Any) -> Any:
        cls = type(it)
        code = CODES.get(it._jail_base if isinstance(cls, Mirror) else cls, library_code(cls))
        if code is None:
            return replace(it)
        kind, parts = KINDS[code], KINDS[code].parts(it)
        if kind.type is defaultdict:
            kind, parts = KINDS[CODES[dict]], parts[1:]
        if kind.build:
            return kind.build(kind.type, [*map(copy, parts)])
        unfilled.append((empty := kind.type(), kind, parts))
        return empty

    result = copy(value)
    while unfilled:
        container, kind, parts = unfilled.pop()
        assert kind.fill
        kind.fill(container, [*map(copy, parts)])
    return result
