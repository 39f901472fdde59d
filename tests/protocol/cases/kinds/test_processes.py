"""
>>> 1 + 1
2
"""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest


def documented():
    """
    >>> getfixture("tmp_path").is_dir()
    True
    >>> print("one")
    two
    """


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(abs, range(10))) == 45


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]


def test_signals():
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)
    assert seen == [1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork():
    if (pid := os.fork()) == 0:
        os._exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3


def test_subprocess():
    subprocess.run([sys.executable, "-ISc", "print('from a child')"], check=True)


@pytest.fixture(scope="class", params=[1, 2])
def seeded(request):
    random.seed(request.param)


class TestSeeded:
    def test_random(self, seeded):
        print(random.random())
