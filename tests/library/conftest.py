import contextlib

import pytest

from pytest_jail import Jail


@pytest.fixture
def make(busybox_root):
    """Makes jails on the busybox root, and closes them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Jail(**{"rootfs": busybox_root} | settings))


@pytest.fixture
def box(make):
    return make()
