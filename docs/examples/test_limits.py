"""Run with: pytest -v --xfail-tb docs/examples/test_limits.py"""

import os
import time

import pytest

import pytest_jail

PYTEST = os.getpid()


@pytest.mark.jail
def test_is_alone():
    with pytest.raises((ProcessLookupError, PermissionError)):
        os.kill(PYTEST, 0)


@pytest.mark.jail(memory="64m")
@pytest.mark.xfail(raises=pytest_jail.OutOfMemory, strict=True)
def test_takes_too_much_memory():
    """Without the xfail mark, this test fails as OOM-KILLED."""
    assert len(b"x" * (300 << 20)) == 300 << 20


@pytest.mark.jail(cpus=0.2)
def test_is_held_to_a_fifth_of_a_core():
    start = time.monotonic()
    while time.process_time() < 0.2:
        pass
    assert time.monotonic() - start > 0.5
