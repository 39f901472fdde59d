"""The large libraries that a zygote imports, so that each test's jail need not."""

import re
from collections.abc import Collection, Mapping

from pytest_jail.remote.conduct import Conduct
from pytest_jail.remote.connection import SERVER

#: These are known to be as good in a fork. Importing one takes from 0.1 to 2 seconds.
_LARGE = "numpy pandas scipy sklearn matplotlib seaborn statsmodels sympy networkx"
_IMPORT = re.compile(
    rf"(?m)^(?:import|from) +((?:{'|'.join(_LARGE.split())})(?:\.(?:[a-z][a-z_]{{1,30}}))?)(?![\w])".encode()
)


def server_for(files: Mapping[str, bytes], names: Collection[str], conduct: Conduct | None) -> str:
    """A zygote's entry. Under ``grade`` the reference chooses, so that a class needs only one."""
    if conduct is None or conduct.learning:
        found = {it.decode() for name in files if name.endswith(".py") for it in _IMPORT.findall(files[name])}
        libraries = sorted(found | {"numpy.random"} if found else ())[:20]
        if conduct is not None:
            conduct.libraries = libraries
    else:
        libraries = conduct.libraries
    own = {*names, *(name.partition("/")[0].removesuffix(".py") for name in files)}
    return ":".join([SERVER, *libraries]) if own.isdisjoint(_LARGE.split()) else SERVER
