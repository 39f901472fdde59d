"""The pytest plugin in each xdist worker of a batch, where an item is one submission.

Everything comes from the controller over a channel, so a remote worker needs none of its files.
"""

import gc
import os
import queue
import resource
import signal
import sys
from typing import Any

import psutil
import pytest

from pytest_jail.errors import JailError, SettingError
from pytest_jail.grading.assignment import Assignment
from pytest_jail.grading.grader import Grader
from pytest_jail.sandbox.host.cleanup import scratch_parent

#: What the tests may allocate. ``list(range(n))`` takes its size from the submission.
_TEST_MEMORY = 2 << 30


class _Desk:
    def __init__(self, given: dict[str, Any], *, local: bool) -> None:
        self._assignment = Assignment(*given["assignment"])
        self._channel = given["channel"]
        self._local = local
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._channel.setcallback(self._deliver, endmarker=None)
        self._grader: Grader | None = None
        self._busy = False

    def _deliver(self, message: object) -> None:
        if message is None and self._busy and self._local:  # the controller was killed
            os.kill(os.getpid(), signal.SIGKILL)
        self._inbox.put(message)

    def mark(self, index: int) -> dict[str, Any]:
        self._busy = True
        try:
            self._channel.send(index)
            if (files := self._inbox.get()) is None:
                raise KeyboardInterrupt
            grader = self._grader = self._grader or self._prepare()
            sheet = grader.unreadable(files) if isinstance(files, str) else grader.grade(files)
            return {"sheet": sheet.to_json(), "remarks": grader.remarks}
        except SettingError as error:
            return {"refused": str(error)}
        except JailError as error:
            return {"broken": str(error)}
        except OSError as error:
            return {"broken": f"{error.strerror}: {error.filename or scratch_parent(in_memory=False)}"}
        finally:
            self._busy = False

    def _prepare(self) -> Grader:
        grader = Grader(self._assignment)
        gc.freeze()
        # Set the limit only now, so that the processes which start jails do not inherit it.
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(
                resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _TEST_MEMORY, hard)
            )
        return grader


class _Submission(pytest.Item):
    desk: _Desk

    def runtest(self) -> None:
        self.user_properties.append(("graded", self.desk.mark(int(self.name))))


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> bool | None:
    given = getattr(session.config, "workerinput", {}).get("jail-grade")
    if given is None:
        return None
    # Each submission's session imports the tests again, from a folder of ours: rewrite them only once.
    sys.dont_write_bytecode = False
    desk = _Desk(given, local=given["local"])
    session.items = []
    for index in given["indexes"]:
        item = _Submission.from_parent(session, name=str(index), nodeid=str(index))
        item.desk = desk
        session.items.append(item)
    session.testscollected = len(session.items)
    session.config.hook.pytest_collection_finish(session=session)
    return True
