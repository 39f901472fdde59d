"""syrupy keeps every assertion, and at the end writes snapshots and deletes those that no assertion used."""

import importlib
import inspect
import json
import os
import sys
import zlib
from typing import Any

import pytest

from pytest_jail.plugin.compat.adapters import Adapter, CannotCarry
from pytest_jail.plugin.plain.shapes import Either, Names, Raw, conform, harmless
from pytest_jail.sandbox.channel import Garbled
from pytest_jail.sandbox.host import within

#: An extension class and its bases, each by module and name.
_LINEAGE = [(Raw, Raw)]
#: The snapshot's file and name, and whether it was created, updated or matched.
_RESULT = (Raw, Raw, bool, bool, bool)
#: The extension, the snapshot's file, its index and its content.
_WRITE = (_LINEAGE, Raw, Either(int, Raw), Either(Raw, bytes))
_WORKER_REPORT = {
    "collections": {
        it: Names([str]) for it in ("discovered", "created", "failed", "matched", "updated", "used")
    },
    "num_xfails": int,
    "selected": Names(Either(frozenset(("passed", "failed", "skipped")), bool)),
    "collected": [dict.fromkeys(("nodeid", "name", "path", "modulename", "methodname"), str)],
    "collected_modules": [str],
}
_LARGEST_REPORT = 64 << 20


def _lineage(extension: object) -> list[list[str]]:
    return [[base.__module__, base.__qualname__] for base in type(extension).__mro__]


class Syrupy(Adapter):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._writes: list[object] = []
        self._incomplete: list[str] = []

    def start(self) -> None:
        session = self.config._syrupy
        self._taken = len(session._assertions)
        queue = session.queue_snapshot_write

        def queue_snapshot_write(extension: Any, test_location: Any, data: object, index: object) -> None:
            location = extension.get_location(test_location=test_location, index=index)
            self._writes.append([_lineage(extension), location, index, data])
            extension.write_immediately = False
            queue(extension=extension, test_location=test_location, data=data, index=index)

        session.queue_snapshot_write = queue_snapshot_write

    def take(self, item: Any, report: Any) -> list[Any] | None:
        assertions = self.config._syrupy._assertions
        if report.when != "teardown" or len(assertions) == self._taken:
            return None
        new, writes, self._taken, self._writes = assertions[self._taken :], self._writes, len(assertions), []
        return [
            [[_lineage(it.extension), list(map(_describe, it.executions.values()))] for it in new],
            writes,
        ]

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        assertions, writes = conform(data, ([(_LINEAGE, [_RESULT])], [_WRITE]))
        session, option, module = self.config._syrupy, self.config.option, sys.modules["syrupy.assertion"]
        place = sys.modules["syrupy.location"].PyTestLocation(item)
        for lineage, results in assertions:
            assertion = module.SnapshotAssertion(
                session, _extension_class(lineage), place, option.update_snapshots
            )
            for number, (location, name, created, updated, success) in enumerate(results):
                if harmless(location) != location or harmless(name) != name:
                    raise CannotCarry(f"the snapshot's name {harmless(name)} has control characters")
                result = module.AssertionResult(
                    location, name, None, None, created, updated, success, None, place
                )
                assertion.executions[number] = result
        for lineage, location, index, content in writes:
            self._write(_extension_class(lineage)(), place, location, index, content)

    def _write(self, extension: Any, place: Any, location: str, index: object, content: object) -> None:
        """The jail chose the index, which may be part of the file's name, so that must stay in its folder."""
        session, option = self.config._syrupy, self.config.option
        if extension.get_location(test_location=place, index=index) != location:
            raise CannotCarry(
                "the snapshot's extension is not defined at the top of a module that pytest loaded"
            )
        if not within(os.path.normpath(location), os.path.normpath(extension.dirname(test_location=place))):
            raise CannotCarry(f"the snapshot {harmless(location)} lies outside its folder")
        may_create = getattr(option, "update_new_snapshots_only", False)
        if not option.update_snapshots and not may_create:
            raise Garbled("a snapshot to write, where no update was asked for")
        if option.update_snapshots or _is_missing(session, extension, place, index):
            # Writing happens at the end of the run, when an error would take all other snapshots with it.
            if isinstance(content, str):
                content.encode()
            elif hasattr(extension, "serializer_class"):
                raise Garbled("bytes for a snapshot of text")
            session.queue_snapshot_write(extension=extension, test_location=place, data=content, index=index)

    def end_test(self, item: Any, is_whole: bool) -> None:
        if not is_whole:
            self._incomplete.append(item.nodeid)

    def end_session(self, session: pytest.Session) -> None:
        """syrupy spares the snapshots of skipped tests. So it must those of a test that was killed."""
        for nodeid in self._incomplete:
            self.config._syrupy.ran_item(nodeid, "skipped")

    def checked_output(self, output: dict[str, Any]) -> dict[str, object]:
        """``extensions`` is left out: the controller would import and call whatever it names."""
        if "syrupy_report" not in output:
            return {}
        report = conform(output["syrupy_report"], Names(object))
        try:
            checked = {name: _unpacked(report[name], shape) for name, shape in _WORKER_REPORT.items()}
        except KeyError, ValueError, zlib.error, RecursionError:
            raise Garbled("a report of syrupy's in a form that pytest-jail does not know") from None
        return {"syrupy_report": checked}


def _unpacked(value: object, shape: object) -> object:
    if isinstance(value, bytes):
        value = json.loads(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(value, _LARGEST_REPORT))
    return conform(value, shape)


def _is_missing(session: Any, extension: Any, place: Any, index: object) -> bool:
    try:
        return session.recall_snapshot(extension, place, index) is None
    except sys.modules["syrupy.exceptions"].SnapshotDoesNotExist:
        return True


def _describe(result: Any) -> list[object]:
    return [
        result.snapshot_location,
        result.snapshot_name,
        result.created,
        result.updated,
        bool(result.success),
    ]


def _extension_class(lineage: list[tuple[str, str]]) -> Any:
    """The nearest of these classes that pytest has loaded. Only syrupy's own modules are imported for it."""
    base = sys.modules["syrupy.extensions.base"].AbstractSyrupyExtension
    for module, name in lineage:
        if module.startswith("syrupy.extensions."):
            importlib.import_module(module)
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(found, type) and issubclass(found, base) and not inspect.isabstract(found):
            return found
    raise CannotCarry("the snapshot's extension is not defined at the top of a module that pytest loaded")
