"""What a test leaves with pytest's built-in plugins: log records, cache values and JUnit properties.

Each ``divert`` function runs in a jail. The function after it takes that data in outside.
"""

import json
import logging
import re
import warnings
from collections.abc import Callable
from typing import Any

import pytest

from pytest_jail.internals import reports
from pytest_jail.own_jail import IS_LENT
from pytest_jail.plugin.channel import standins
from pytest_jail.plugin.plain.shapes import Names, conform, is_plain
from pytest_jail.sandbox.channel import Garbled

#: What jails may keep in pytest's cache in one run, which is on the host's disk.
MAX_CACHE_BYTES = 64 << 20
_BLOCK = 4096
_CACHED = pytest.StashKey[dict[str, int]]()
_XML_NAME = re.compile(r"(?!xml)[A-Za-z_][\w.-]*", re.ASCII | re.IGNORECASE)
_JUNIT = ([(str, str)], Names(str))
_PREFORMATTED = logging.Formatter()


def divert_warnings(config: pytest.Config, send: Callable[[warnings.WarningMessage], None]) -> None:
    if config.pluginmanager.has_plugin("warnings"):
        warnings._showwarnmsg_impl = send  # type: ignore[attr-defined]


def record_warning(data: object) -> None:
    """Add a jail's warning to those that pytest is recording, with no second pass through the filters."""
    warnings._showwarnmsg_impl(standins.rebuild_warning(data))  # type: ignore[attr-defined]


def divert_logs(handlers: dict[str, Any], send: Callable[[str, str], None]) -> None:
    """Send the live log and the log file out, and a copy of the captured log in case of a kill."""
    for name, handler in handlers.items():
        _divert_log(name, handler, send)


def _divert_log(name: str, handler: Any, send: Callable[[str, str], None]) -> None:
    def copy(record: logging.LogRecord) -> str:
        text: str = type(handler).format(handler, record)
        send(name, text)
        return text

    def emit(record: logging.LogRecord) -> None:
        try:
            copy(record)
        except Exception:
            handler.handleError(record)

    if name == "report":
        handler.format = copy
    else:
        handler.emit = emit


def emit_log(handler: Any, text: str) -> None:
    formatter, handler.formatter = handler.formatter, _PREFORMATTED
    try:
        handler.emit(logging.makeLogRecord({"msg": text}))
    finally:
        handler.formatter = formatter


def divert_cache(config: pytest.Config, ask: Callable[[str, list[object]], Any]) -> None:
    cache: Any = getattr(config, "cache", None)
    if cache is None:
        return

    def get(key: str, default: object) -> object:
        found = ask(key, [])
        return json.loads(found[0]) if found else default

    def set_(key: str, value: object) -> None:
        if IS_LENT and key.startswith("cache/"):  # the controller keeps pytest's own from the reports
            return
        if ask(key, [json.loads(json.dumps(value))]) is False:
            raise ValueError(
                f"a jailed test cannot set {key!r}: a reserved key, or too large or deep a value"
            )

    cache.get, cache.set = get, set_


def use_cache(config: pytest.Config, key: str, values: list[object]) -> object:
    """Get a value, as a list of its JSON or an empty one, or set it and say whether that was allowed."""
    parts = key.split("/")
    cache = getattr(config, "cache", None)
    if cache is None:
        raise Garbled("a use of a cache that is not kept")
    is_safe = key.isprintable() and len(key) < 256 and not {"", ".", ".."}.intersection(parts)
    if not values:
        found = cache.get(key, cache) if is_safe else cache
        return [] if found is cache else [json.dumps(found)]
    # pytest trusts the keys under "cache/", so a jail may not write to them.
    if not is_safe or parts[0] == "cache" or not is_plain(values):
        return False
    sizes = config.stash.setdefault(_CACHED, {})
    try:
        size = len(json.dumps(values[0], indent=2))
    except TypeError:
        raise Garbled("a cache value that is not JSON") from None
    if size + sum(sizes.values()) - sizes.get(key, 0) > MAX_CACHE_BYTES:
        return False
    sizes[key] = max(size, _BLOCK * len(parts))
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        cache.set(key, values[0])
    return True


def take_junit(item: pytest.Item) -> list[object] | None:
    """In a jail: the suite's new properties, and the item's attributes. None if there are neither."""
    writer = reports.junit(item.config)
    if writer is None:
        return None
    properties, writer.global_properties = writer.global_properties, []
    records = "record_xml_attribute" in getattr(item, "fixturenames", ())
    attributes = dict(reports.junit_case(item).attrs) if records else {}
    return [properties, attributes] if properties or attributes else None


def add_junit(item: pytest.Item, data: object) -> None:
    properties, attributes = conform(data, _JUNIT)
    if writer := reports.junit(item.config):
        writer.global_properties += properties
        for name, value in attributes.items():
            if _XML_NAME.fullmatch(name):
                reports.junit_case(item).add_attribute(name, value)
