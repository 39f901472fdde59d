"""Work that pytest does lazily on a first failure. Every jail would do it anew, unless it is done outside."""

import contextlib
import importlib
import inspect
import os

import pytest

#: What explaining a failed comparison imports.
_MODULES = ("difflib", "_pytest._io.pprint", "pygments.lexers.python", "pygments.lexers.diff")


class Warmer:
    def __init__(self) -> None:
        self._files: set[os.PathLike[str]] = set()
        self._has_warmed = False

    def has_warmed(self) -> bool:
        """Whether there has been work since the last call, which an older copy of pytest lacks."""
        answer, self._has_warmed = self._has_warmed, False
        return answer

    def after_failure(self, item: pytest.Item) -> None:
        """One failure suggests more. This is for speed alone, so its own errors do not matter."""
        if item.path in self._files:
            return
        is_first = not self._files
        self._files.add(item.path)
        self._has_warmed = True
        with contextlib.suppress(Exception):
            if isinstance(item, pytest.Function):
                inspect.findsource(item.function.__code__)
        with contextlib.suppress(Exception):
            if is_first:
                for module in _MODULES:
                    importlib.import_module(module)
                if failure := pytest.CallInfo.from_call(lambda: 1 / 0, "call").excinfo:
                    str(failure.getrepr(funcargs=True))
