"""The import hook, and the module objects that it gives in place of the untrusted ones."""

import builtins
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from pytest_jail.remote.callers import UNPATCHED, module_of, names_used, runs_callers_code
from pytest_jail.remote.notebooks import is_notebook
from pytest_jail.remote.peer import Peer
from pytest_jail.remote.proxies.namespaces import Namespace, wants_namespace
from pytest_jail.remote.proxies.objects import get_attribute, names_in, stays_outside
from pytest_jail.remote.proxies.undefined import Undefined, is_importing
from pytest_jail.text import printable

__builtins__ = UNPATCHED
__tracebackhide__ = True
#: Globals of a test module that pytest or unittest would act on.
_RUNNER_NAMES = frozenset(
    "setup_module teardown_module setUpModule tearDownModule setup_function teardown_function load_tests "  # noqa: SIM905
    "collect_ignore collect_ignore_glob".split()
)


class RemoteModule(ModuleType):
    """A module in a jail. It is known by name, so it outlives any one jail."""

    _jail_session: Peer

    def __init__(self, name: str, session: Peer) -> None:
        super().__init__(name)
        self._jail_session = session
        del vars(self)["__doc__"]

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            if name == "__name__" or name.startswith("_jail_"):
                return super().__getattribute__(name)
            if name == "__all__":
                return _star_names(self, sys._getframe(1))
            if name == "__dict__" and wants_namespace(sys._getframe(1)):
                return Namespace(self)
            if name == "__file__" and (path := self._jail_session.source.path_of_module(self.__name__)):
                asker = sys._getframe(1)
                if runs_callers_code(asker) or module_of(asker.f_back) == "pytest_jail.remote.source.copy":
                    self._jail_session.note_use()
                return path
            if stays_outside(name):
                return super().__getattribute__(name)
        try:
            return self._jail_took(name, get_attribute(self, name))
        except AttributeError as error:
            session = self._jail_session
            is_its_notebook = is_notebook(session.source.files.get(f"{self.__name__}.py"))
            if not (is_its_notebook and session.is_for_tests and is_importing(sys._getframe(1))):
                raise
            session.has_undefined = True
            return Undefined(printable(str(error)[:1000]))

    def _jail_took(self, name: str, value: object) -> object:
        """A value that the caller took straight from this module."""
        self._jail_session.codec.note_origin(value, self.__name__, name)
        return self._jail_session.source.translate(value) if type(value) is str else value

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__name__" or stays_outside(name):
            super().__setattr__(name, value)
        # Importing a submodule binds it in its package. That has happened inside, which may have rebound it.
        elif not (type(value) is RemoteModule and value.__name__ == f"{self.__name__}.{name}"):
            self._jail_session.request("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._jail_session.request("delattr", self, name)

    def __dir__(self) -> list[str]:
        return names_in(self)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r} in a jail>"


def _star_names(module: RemoteModule, importer: FrameType) -> list[str]:
    """What ``import *`` brings. It must not let the module choose what ``abs`` or ``pytest`` means."""
    session, names = module._jail_session, []
    for name in session.request("public", module):
        if type(name) is not str or stays_outside(name) or name[:2] == "__" or name in _RUNNER_NAMES:
            continue
        if name in importer.f_globals:
            continue
        if hasattr(builtins, name):
            if session.conduct is None and name in names_used(importer.f_code):
                raise ImportError(
                    f"`from {module.__name__} import *` would let an untrusted module replace the built-in "
                    f"{name}(); if that is meant, import it by name first"
                )
            if session.conduct is None or not session.permits(f"export {name}"):
                if name in names_used(importer.f_code):
                    session.rulings.add(f"the submission's {name} was not allowed to replace the built-in")
                continue
        names.append(name)
    return names


class Importer:
    """Sends every import of the session's modules to its jail, from ``install`` until ``remove``."""

    def __init__(self, session: Peer) -> None:
        self._session = session
        self._displaced: dict[str, ModuleType] = {}

    def _take_modules(self) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in self._session.names]
        return {name: sys.modules.pop(name) for name in names}

    def install(self) -> None:
        self._displaced = self._take_modules()
        self.stay_first()

    def stay_first(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._take_modules()
            sys.modules.update(self._displaced)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._session.names:
            return None
        return ModuleSpec(name, self, origin="a jail")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._session.module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if self._session.request("import", module.__name__) is True:
            module.__path__ = []
