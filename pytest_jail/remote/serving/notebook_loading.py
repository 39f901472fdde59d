"""Inside the jail: importing a notebook. A cell that raises does not stop those after it."""

import builtins
import os
import re
import textwrap
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from pytest_jail.remote import notebooks
from pytest_jail.remote.callers import UNPATCHED

__builtins__ = UNPATCHED
_PLACE = re.compile(r'File "([^"\n]+)\.py", line (\d+)')


class Notebooks:
    def __init__(self, describe: Callable[[BaseException], str]) -> None:
        self._describe = describe
        self._sources: dict[str, bytes] = {}
        #: For each cell that has raised, the traceback.
        self.errors: list[str] = []

    def start(self, folder: str, files: dict[str, bytes]) -> None:
        self._sources = {f"{folder}/{name}": it for name, it in files.items() if notebooks.is_notebook(it)}
        if not self._sources:
            return
        run_whole = SourceFileLoader.exec_module

        def exec_module(loader: Any, module: ModuleType) -> None:
            if loader.path in self._sources:
                self._run(loader.path, module)
            else:
                run_whole(loader, module)

        SourceFileLoader.exec_module = exec_module  # type: ignore[assignment,method-assign]
        vars(builtins).setdefault("display", print)

    def _run(self, path: str, module: ModuleType) -> None:
        name, failed = f"{os.path.basename(path)[:-3]}.ipynb", []
        for number, before, code in notebooks.cells_of(self._sources[path]):
            try:
                # Jupyter takes a cell that is indented as a whole.
                text = textwrap.dedent(code) if code[:1] in " \t" else code
                exec(compile("\n" * before + text, path, "exec", dont_inherit=True), vars(module))
            except BaseException as error:
                self.errors.append(f"Cell {number} of {name} raised:\n{self._describe(error)}")
                failed.append(f"cell {number} raised {type(error).__name__}")

        def explain(attribute: str) -> object:
            raise AttributeError(f"{name} does not define {attribute!r}; {', '.join(failed[:10])}")

        if failed:
            vars(module).setdefault("__getattr__", explain)

    def by_cell(self, traceback: str) -> str:
        def place(found: re.Match[str]) -> str:
            source = self._sources.get(f"{found[1]}.py")
            if cell := source and notebooks.place_in(source, int(found[2])):
                return f"{os.path.basename(found[1])}.ipynb, cell {cell[0]}, line {cell[1]}"
            return found[0]

        return _PLACE.sub(place, traceback) if self._sources else traceback
