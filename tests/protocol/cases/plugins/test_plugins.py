import asyncio
import os
import random

import anyio
import pytest
import pytest_asyncio
import pytest_html
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def wide_loop():
    print("loop up")
    yield asyncio.get_running_loop()
    await asyncio.sleep(0)
    print("loop down")


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("turn", range(3))
async def test_wide_loop(wide_loop, turn):
    assert asyncio.get_running_loop() is wide_loop
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    assert await reader.read() == b""
    writer.close()
    server.close()
    await server.wait_closed()


@pytest.mark.asyncio
@pytest.mark.parametrize("turn", range(2))
async def test_asyncio(turn):
    assert await asyncio.sleep(0, turn)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
@pytest.mark.parametrize("turn", range(2))
async def test_anyio(turn):
    await anyio.sleep(0)


@pytest.mark.parametrize("limit", [3, 1000])
@settings(database=None, derandomize=True, deadline=None, max_examples=20, phases=["generate", "shrink"])
@given(st.integers(0, 100))
def test_hypothesis(limit, number):
    assert number < limit


@pytest.mark.parametrize("turn", range(2))
def test_mock(mocker, turn):
    mocker.patch("os.getcwd", return_value="mocked")
    assert os.getcwd() == "mocked"


@pytest.mark.parametrize("turn", range(2))
def test_randomly(turn, extras):
    print(random.random())
    extras.append(pytest_html.extras.url(f"https://example.org/{turn}"))
