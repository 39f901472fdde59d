"""pytest-memray leaves a dump for each test, and at the end reads them all with a native parser.

That parser must not meet a jail's file. So each test's part is drawn in the jail, and travels on
its report, which also takes it to xdist's controller.
"""

import json
import sys
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_jail.plugin.compat.adapters import Adapter
from pytest_jail.plugin.plain.shapes import conform


class Memray(Adapter):
    def _manager(self) -> Any:
        return self.config.pluginmanager.get_plugin("memray_manager")

    def start(self) -> None:
        # Under xdist the controller has made this folder, where no jail sees it.
        self._manager().result_metadata_path.mkdir(parents=True, exist_ok=True)

    def take(self, item: Any, report: Any) -> list[Any] | None:
        manager, module = self._manager(), sys.modules["pytest_memray.plugin"]
        result = manager.results.get(item.nodeid)
        if report.when != "call" or result is None or not module.value_or_ini(self.config, "memray"):
            return None
        reader, lines = module.FileReader(result.result_file), list[str]()
        if records := list(reader.get_high_watermark_allocation_records(merge_threads=True)):
            terminal = SimpleNamespace(write_line=lines.append)
            manager._report_records_for_test(records, item.nodeid, reader.metadata, terminal)
        return [reader.metadata.peak_memory, lines]

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        peak, lines = conform(data, (int, [str]))
        # The jail's own attributes cannot have this name.
        setattr(report, "jail.memray", [peak, lines])

    def before_summary(self, terminal: pytest.TerminalReporter) -> None:
        reports = (it for reports in terminal.stats.values() for it in reports)
        drawn = {it.nodeid: vars(it)["jail.memray"] for it in reports if hasattr(it, "jail.memray")}
        if not drawn:
            return
        manager, module = self._manager(), sys.modules["pytest_memray.plugin"]
        # The plugin looks for the results of xdist's workers only if it has none, and those may include ours.
        for path in () if manager.results else manager.result_metadata_path.glob("*.metadata"):
            saved = json.loads(path.read_bytes())
            if saved["test_id"] not in drawn:
                file = type(path)(saved["result_file"])
                manager.results[saved["test_id"]] = module.Result(
                    saved["test_id"], saved["peak_memory"], file
                )
        for nodeid, (peak, lines) in drawn.items():
            manager.results[nodeid] = module.Result(nodeid, peak, _Drawn(lines))
        patches, read, draw = pytest.MonkeyPatch(), module.FileReader, manager._report_records_for_test
        self.config.add_cleanup(patches.undo)
        patches.setattr(module, "FileReader", lambda it: it if isinstance(it, _Drawn) else read(it))

        def report_records(records: list[Any], test_id: str, **keywords: Any) -> None:
            if test_id not in drawn:
                draw(records, test_id=test_id, **keywords)
            for line in records if test_id in drawn else ():
                terminal.write_line(line)

        manager._report_records_for_test = report_records


class _Drawn:
    """Takes the place of a dump and of its reader. Its records are the report's lines."""

    metadata = None

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def exists(self) -> bool:
        return True

    def get_high_watermark_allocation_records(self, merge_threads: bool) -> list[str]:
        return self._lines
