"""Loading an untrusted module into a jail, and what such a jail may see."""

import glob
import os
import site
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import IO, Any

from pytest_jail.errors import SettingError
from pytest_jail.remote.arranging import arrange, is_one_file
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.lent.standard_input import Input
from pytest_jail.remote.session import FOLDER, Session
from pytest_jail.remote.submission_files import Unreadable, has_module, read_files
from pytest_jail.sandbox.mounts.view import private_paths
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.sandbox.runtime import for_untrusted_code
from pytest_jail.sandbox.spec import Spec


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise SettingError(f"{name!r} is not a top-level module's name, such as 'solution'")
    return name


@lru_cache(maxsize=64)
def _installed_copies(names: tuple[str, ...]) -> tuple[str, ...]:
    """Where the Python installation has modules of these names, with the rest of their distributions."""
    folders = [*site.getsitepackages(), *site.getsitepackages([sys.base_prefix]), site.getusersitepackages()]
    paths: set[str] = set()
    for folder in dict.fromkeys(folders):
        tops = {name for name in names if _copies(folder, name)}
        if tops:
            from importlib.metadata import distributions

            for distribution in distributions(path=[folder]):
                provided = {file.parts[0].partition(".")[0] for file in distribution.files or ()}
                if provided.intersection(names):
                    tops |= {name for name in provided if name.isidentifier() and name != "__pycache__"}
        paths.update(path for name in tops for path in _copies(folder, name))
    return tuple(sorted(paths))


def _copies(folder: str, name: str) -> list[str]:
    patterns = (name, f"{name}.*", f"__pycache__/{name}.*")
    return [path for pattern in patterns for path in glob.glob(f"{glob.escape(folder)}/{pattern}")]


def untrusted_spec(spec: Spec, names: Iterable[str], private: Iterable[str] | None = None) -> Spec:
    """``spec`` with stricter defaults, hiding ``private`` (the working directory) and installed copies."""
    folders = map(os.path.realpath, [os.getcwd()] if private is None else private)
    hidden = {path for folder in folders for path in private_paths(folder)}
    hidden.update(_installed_copies(tuple(check_name(name) for name in names)))
    return spec._replace(
        settings=for_untrusted_code(spec.settings, spec.cgroup), hidden=tuple(sorted({*spec.hidden, *hidden}))
    )


class Loaded:
    """A module in a jail that somebody else owns."""

    def __init__(self, session: Session, name: str) -> None:
        self.module: Any = session.module(name)
        self.close = session.close


def load(
    jail: OpenJail,
    name: str,
    source: str | bytes | None = None,
    path: str | os.PathLike[str] | None = None,
    stdin: str | bytes | IO[Any] | None = None,
) -> Loaded:
    """Import a module in ``jail``, from its source or from a file, folder or zip archive."""
    check_name(name)
    if path is None and isinstance(source, str | bytes):
        files = {f"{name}.py": source.encode(errors="surrogatepass") if isinstance(source, str) else source}
    elif source is None and path is not None:
        if not os.path.exists(path):
            raise SettingError(f"path={os.fspath(path)!r} does not exist")
        try:
            files = arrange(
                read_files(os.fspath(path)), [f"{name}.py"], may_guess=is_one_file(os.fspath(path))
            ).files
        except Unreadable as error:
            raise SettingError(f"path={os.fspath(path)!r}: {error}") from None
        if not has_module(files, name):
            raise ModuleNotFoundError(f"there is no {name}.py or {name}/ in {os.fspath(path)}", name=name)
    else:
        raise SettingError("load() needs either source=, as text or bytes, or path=")
    session = Session((name,), files, lambda: Connection(jail, owns_jail=False), folder=f"{FOLDER}-{name}")
    try:
        if isinstance(stdin, str | bytes):
            session.request("descriptor", stdin.encode() if isinstance(stdin, str) else stdin)
        elif stdin is not None:
            session.surroundings.stdin = Input(stdin)
        session.request("import", name)
    except BaseException:
        session.close()
        raise
    return Loaded(session, name)
