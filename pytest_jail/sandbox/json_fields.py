"""Reading JSON that people or other tools wrote: bundles, seccomp profiles and image manifests."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

from pytest_jail.errors import SettingError
from pytest_jail.values import suggest

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}


def load(content: bytes, largest: int, may_repeat: Collection[str] = ()) -> Any:
    """No field may have two values, since readers disagree on which one counts. Raises SettingError."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields: dict[str, object] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value and key not in may_repeat:
                raise ValueError(f"one object has two values for {key!r}")
            fields[key] = value
        return fields

    if len(content) > largest:
        raise SettingError(f"it is larger than {largest >> 20} MiB")
    try:
        return json.loads(content, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"it is not valid JSON: {error}") from None


class Fields:
    """A JSON object that knows its place in the file, and which of its fields were read."""

    def __init__(self, fields: object, name: str = "") -> None:
        if type(fields) is not dict:
            raise SettingError(f"{name or 'the top level'}: expected an object")
        self.name = name
        self.fields: dict[str, Any] = fields
        self.read: set[str] = set()
        self._sections: list[Fields] = []

    def path(self, key: str) -> str:
        return f"{self.name}.{key}".strip(".")

    def error(self, key: str, problem: str) -> SettingError:
        return SettingError(f"{self.path(key)}: {problem}")

    def get(self, key: str, kind: type, default: Any = None, *, required: bool = False) -> Any:
        self.read.add(key)
        value = self.fields.get(key)
        if value is None:
            if required:
                raise self.error(key, "is missing")
            return default
        if type(value) is not kind:
            raise self.error(key, f"expected {_KINDS[kind]}, not {json.dumps(value)[:60]}")
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise self.error(key, "holds a NUL character or half a surrogate pair")
        return value

    def text(self, key: str) -> str:
        return str(self.get(key, str, required=True))

    def number(self, key: str, largest: int, default: int | None = None) -> int:
        value: int = self.get(key, int, default, required=default is None)
        if not 0 <= value <= largest:
            raise self.error(key, f"must be from 0 to {largest}")
        return value

    def choice(self, key: str, meanings: Mapping[str, int]) -> int:
        if (word := self.text(key)) not in meanings:
            raise self.error(key, f"{word!r} is not supported; {suggest(word, meanings)}")
        return meanings[word]

    def items(self, key: str, kind: type) -> list[Any]:
        listed = Fields({f"{key}[{at}]": it for at, it in enumerate(self.get(key, list, []))}, self.name)
        return [listed.get(name, kind, required=True) for name in listed.fields]

    def section(self, key: str, *, required: bool = False) -> Self:
        self._sections.append(found := type(self)(self.get(key, dict, {}, required=required), self.path(key)))
        return found

    def sections(self, key: str) -> list[Self]:
        found = [type(self)(it, self.path(f"{key}[{at}]")) for at, it in enumerate(self.items(key, dict))]
        self._sections += found
        return found

    def only(self, known: Collection[str], ignored: Collection[str] = ()) -> Self:
        """Refuse any other field."""
        for key in self.fields:
            if key not in known and key not in ignored:
                raise SettingError(f"{self.path(key)!r} is not supported; {suggest(key, known)}")
        return self

    def unread(self) -> Iterator[str]:
        yield from (self.path(key) for key in self.fields if key not in self.read)
        for section in self._sections:
            yield from section.unread()
