"""What runs in a zygote. Requests come on descriptor 0, from its owner and never from a jail."""

import gc
import marshal
import os
import sys
from typing import NoReturn

from pytest_jail.sandbox.mounts.host_libraries import load_host_libraries
from pytest_jail.sandbox.processes import forking


def serve(entry: str, own_paths: int) -> NoReturn:
    """``sys.path`` past ``own_paths`` is there only to find this package."""
    name, function, *arguments = entry.split(":")
    os.dup2(0, 3)
    payload = getattr(__import__(name, fromlist=[function]), function)(*arguments)
    del sys.path[own_paths:], sys.argv[1:]
    os.chdir("/")
    gc.freeze()
    try:
        env, foreign = marshal.loads(forking.serve(0, {}, hooks=False))
        os.environ.update(env)
        if foreign:
            load_host_libraries()
        payload()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
