"""allure-pytest fills in a result during each test, and writes it afterwards, which is outside the jail.

Attachments and fixtures' containers are files that it writes at once, so they come out as files.
"""

import json
import sys
from typing import Any

from pytest_jail.plugin.compat.adapters import Adapter
from pytest_jail.plugin.plain.shapes import Names, conform

_GOOD = (None, "passed", "skipped")


class Allure(Adapter):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._listener = config.pluginmanager.get_plugin("allure_listener")
        self._carried: dict[str, Any] = {}

    def start(self) -> None:
        # The output is attached outside, where that of wide fixtures is known too.
        self.config.option.attach_capture = False

    def take(self, item: Any, report: Any) -> list[Any] | None:
        if self._listener is None or report.when != "teardown":
            return None
        results, uuid = self._listener.allure_logger, self._listener._cache.pop(item.nodeid)
        fields = sys.modules["attr"].asdict(results.get_test(uuid), filter=lambda _, it: it or it is False)
        results.drop_test(uuid)
        return [json.loads(json.dumps(fields))]

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        [self._carried] = conform(data, (Names(object),))
        json.dumps(self._carried)

    def end_test(self, item: Any, is_whole: bool) -> None:
        carried, self._carried = self._carried, {}
        if not carried:
            return
        result = self._listener.allure_logger.get_test(self._listener._cache.get(item.nodeid))
        kept = {"uuid"}
        if carried.get("status") in _GOOD and result.status not in _GOOD:  # by a verdict, or a wide fixture
            kept |= {"status", "statusDetails"}
        if type(attachments := carried.get("attachments", [])) is list:
            carried["attachments"] = attachments + result.attachments
        for name in sys.modules["attr"].fields_dict(type(result)).keys() - kept:
            setattr(result, name, carried.get(name))
