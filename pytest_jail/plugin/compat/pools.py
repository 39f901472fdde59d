"""Libraries' pools of connections, threads and processes, as far as a fork can start them afresh.

Nothing here imports a library: one that is not loaded has no pool.
"""

import contextlib
import gc
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any

#: Statements whose effect stays with the connection, so that a new one would not be the same.
_STAYS_WITH_CONNECTION = re.compile(
    r"(^|;)\s*(set|use|prepare|listen|declare|lock|load|create\s+(\w+\s+)?temp)|advisory|set_config|get_lock",
    re.IGNORECASE,
)
_HELPER_COMMANDS = ("multiprocessing.forkserver import main", "multiprocessing.resource_tracker import main")
_IDLE_THREADS = ("tqdm", "execnet", "pytest_jail", "pytest_timeout")


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def changes_connection(statement: object) -> bool:
    return bool(_STAYS_WITH_CONNECTION.search(str(statement)))


def drop_idle_connections(*, with_django: bool) -> None:
    """The pools connect again when they are next used."""
    sql, redis = _class("sqlalchemy.pool", "QueuePool"), _class("redis", "ConnectionPool")
    for it in [it for it in gc.get_objects() if type(it) in (sql, redis)] if sql or redis else ():
        with contextlib.suppress(Exception):  # a connection that stays is found afterwards
            if type(it) is redis:
                it.disconnect(inuse_connections=False)
            elif not it.checkedout():
                it.dispose()
    if with_django and (connections := _class("django.db", "connections")):
        with contextlib.suppress(Exception):
            for it in connections.all(initialized_only=True):
                if not it.in_atomic_block:
                    it.close()


def is_dispensable(thread: threading.Thread | None, name: str) -> bool:
    """Whether a thread only keeps house, so that no test can miss it."""
    if thread is None:
        return name.startswith("jemalloc")
    code = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(code, "__module__", "")).startswith(_IDLE_THREADS)


def _helpers() -> list[tuple[Any, str]]:
    """multiprocessing's two helper processes, each with the attribute that holds the pipe to it."""
    server = _class("multiprocessing.forkserver", "_forkserver")
    tracker = _class("multiprocessing.resource_tracker", "_resource_tracker")
    return [it for it in ((server, "_forkserver_alive_fd"), (tracker, "_fd")) if it[0]]


def helper_descriptors() -> set[int]:
    return {getattr(helper, name, None) or -1 for helper, name in _helpers()}


def is_helper(command_line: str) -> bool:
    """Such a process ends by itself when the test's does."""
    return any(it in command_line for it in _HELPER_COMMANDS)


def executors() -> list[Any]:
    """Before a fork: the thread pools that have started a thread."""
    threads = _class("concurrent.futures.thread", "_threads_queues") or ()
    return [pool for thread in list(threads) for it in getattr(thread, "_args", ())[:1] if (pool := it())]


def start_afresh(thread_pools: Iterable[Any]) -> None:
    """In a jail: make each pool forget the threads and processes that stayed outside."""
    for pool in thread_pools:
        pool._threads, pool._idle_semaphore = set(), threading.Semaphore(0)
        if pool._work_queue.empty():
            pool._work_queue = type(pool._work_queue)()
    for helper, name in _helpers():
        if getattr(helper, name, None) is not None:
            preload = vars(helper).get("_preload_modules")
            type(helper).__init__(helper)
            if preload:
                helper._preload_modules = preload
    if current := _class("multiprocessing.process", "_current_process"):
        current._config.pop("tempdir", None)
