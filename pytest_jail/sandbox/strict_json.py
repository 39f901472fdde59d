"""JSON in which no field has two values, since readers disagree on which one counts."""

import json
from collections.abc import Collection


def loads(text: str | bytes, may_repeat: Collection[str] = ()) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields: dict[str, object] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value and key not in may_repeat:
                raise ValueError(f"one object has two values for {key!r}")
            fields[key] = value
        return fields

    return json.loads(text, object_pairs_hook=without_repeats)
