"""Naming submissions, so that each name says whose it is and stays with it from one run to the next."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile

from pytest_jail.text import printable

_OUR_FILES = frozenset({"scores.csv", "results.jsonl", "index.html", "audit.txt", ".graded"})


def name_submissions(
    paths: Iterable[str],
    earlier: Mapping[str, str],
    modules: Collection[str],
    labels: Mapping[str, str] = frozendict(),
) -> dict[str, str]:
    """Each path by its folder's name or its file's stem. Where those clash, by the part that differs.

    ``earlier`` has the names in the output folder with their paths, which are empty if they are not known.
    ``labels`` has the names that a learning platform's download gives.
    """

    def stem_of(path: str) -> str:
        return _safe(labels[path]) if path in labels else _stem(path)

    new = set(paths)
    named = {name: path for name, path in earlier.items() if path in new}
    by_tail = {_tail(path): path for path in sorted(new.difference(named.values()))}
    for name, old in earlier.items():  # the class's folder may have moved
        if old and name not in named and not os.path.lexists(old) and _tail(old) in by_tail:
            named[name] = by_tail.pop(_tail(old))
    alike: dict[str, list[str]] = defaultdict(list)
    for path in sorted(new.difference(named.values())):
        alike[stem_of(path).casefold()].append(path)
    others: dict[str, list[str]] = defaultdict(list)
    for path in filter(None, earlier.values()):
        others[stem_of(path).casefold()].append(path)
    taken = {name.casefold(): name for name in earlier}
    used = {*_OUR_FILES, *map(str.casefold, named)}
    for stem, group in alike.items():
        # A file that has the module's name says nothing of its author, unless it is the only one.
        rivals = [it for it in others[stem] if stem in modules or it in new or os.path.lexists(it)]
        is_shared = len(group) > 1 or rivals or (stem in modules and f"{stem} (2)" in taken)
        distinct = _distinct_parts([*group, *rivals]) if is_shared else {}
        for path in group:
            wanted = name = distinct.get(path) or stem_of(path)
            count = 1
            while name.casefold() in used or not _may_take(earlier.get(taken.get(name.casefold(), ""))):
                count += 1
                name = f"{wanted} ({count})"
            used.add(name.casefold())
            named[taken.get(name.casefold(), name)] = path
    return dict(sorted(named.items()))


def _tail(path: str) -> tuple[str, ...]:
    return tuple(path.split("/")[-2:])


def _may_take(earlier_path: str | None) -> bool:
    return not earlier_path or not os.path.lexists(earlier_path)


def _stem(path: str) -> str:
    leaf = os.path.basename(path)
    is_file = os.path.isfile(path) or (not os.path.exists(path) and leaf.lower().endswith((".py", ".zip")))
    return _safe(os.path.splitext(leaf)[0].removesuffix(".tar") if is_file else leaf)


def _safe(text: str) -> str:
    text = printable(unicodedata.normalize("NFC", text)).replace("\n", "\\n").replace("\t", "\\t")
    return text.encode()[:240].decode(errors="ignore") if text.strip(".") else "_"


def _distinct_parts(paths: list[str]) -> dict[str, str]:
    """Each path without the folders that all begin with, and without what all end with."""
    if len(paths) == 1:
        return {paths[0]: _safe(os.path.basename(os.path.dirname(paths[0])))}
    split = [it.split("/") for it in paths]
    start = _common_length(split)
    end = _common_length([it[start:][::-1] for it in split])
    middles = [it[start : len(it) - end] for it in split]
    return {path: _safe("-".join(it)) for path, it in zip(paths, middles, strict=True) if it}


def _common_length(lists: list[list[str]]) -> int:
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*lists, strict=False)))
