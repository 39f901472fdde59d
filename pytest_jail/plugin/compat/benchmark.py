"""pytest-benchmark keeps every benchmark's timings, and at the end shows, saves and compares them."""

import json
import math
import sys
from array import array
from types import SimpleNamespace
from typing import Any

from pytest_jail.plugin.compat.adapters import Adapter
from pytest_jail.plugin.plain.shapes import Either, Names, conform
from pytest_jail.sandbox.channel import Garbled

#: A function's file, line and name, its two counts of calls, and its own and cumulative time.
_PROFILED = (str, int, str, int, int, float, float)
#: The group, extra information, options, iterations, timings, profile, and whether the function raised.
_BENCHMARK = (Either(None, str, int), Names(object), Names(object), int, bytes, [_PROFILED], bool)


class Benchmark(Adapter):
    def start(self) -> None:
        self._taken = len(self.config._benchmarksession.benchmarks)

    def take(self, item: Any, report: Any) -> list[Any] | None:
        benchmarks = self.config._benchmarksession.benchmarks
        if report.when != "teardown":
            return None
        new, self._taken = benchmarks[self._taken :], len(benchmarks)
        return list(map(_describe, new))

    def give(self, item: Any, report: Any, data: list[Any]) -> None:
        callspec = getattr(item, "callspec", None)
        for group, extra_info, options, iterations, packed, profile, has_error in conform(data, [_BENCHMARK]):
            timings = array("d", packed[: len(packed) // 8 * 8])
            if not all(math.isfinite(it) and abs(it) < 1e9 for it in timings):
                raise Garbled("a benchmark's timing that is no number")
            json.dumps([extra_info, options])
            rows: dict[object, object] = {
                (file, line, name): (*figures, {}) for file, line, name, *figures in profile
            }
            fixture = SimpleNamespace(
                name=item.name,
                fullname=item.nodeid,
                param=callspec and callspec.id,
                params=callspec and callspec.params,
                group=group,
                extra_info=extra_info,
                cprofile_stats=SimpleNamespace(stats=rows) if rows else None,
                has_error=has_error,
            )
            benchmark = sys.modules["pytest_benchmark.stats"].Metadata(fixture, iterations, options)
            benchmark.stats.data.extend(timings)
            self.config._benchmarksession.benchmarks.append(benchmark)


def _describe(benchmark: Any) -> list[object]:
    encoder = sys.modules["pytest_benchmark.utils"].SafeJSONEncoder
    saved = json.loads(json.dumps(benchmark.as_dict(stats=False), cls=encoder))
    profile = getattr(benchmark.cprofile_stats, "stats", {})
    return [
        *(saved["group"], saved["extra_info"], saved["options"], benchmark.iterations),
        array("d", benchmark.stats.data).tobytes(),
        [[*function, *figures[:4]] for function, figures in profile.items()],
        benchmark.has_error,
    ]
