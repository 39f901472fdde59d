"""The script that another interpreter runs in a worker's jail. Its argument is a descriptor with a Start."""

import importlib
import sys
from types import ModuleType


def load() -> ModuleType:
    """Import the session's code with its own copy of msgpack, which tests do not see."""
    sys.path.insert(0, f"{__file__.rsplit('/', 4)[0]}/.private")
    importlib.import_module("pytest_jail.plugin.plain.encoding")
    del sys.path[0]
    for name in [it for it in sys.modules if it.partition(".")[0] == "msgpack"]:
        del sys.modules[name]
    return importlib.import_module("pytest_jail.plugin.worker.lent_session")


if __name__ == "__main__":
    if sys.path[0] == __file__.rpartition("/")[0]:
        del sys.path[0]
    load().main(int(sys.argv[1]))
