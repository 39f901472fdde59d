import decimal
import logging
import os
import sys
import threading
import warnings

import pytest


class NeedsTwo(UserWarning):
    def __init__(self, one, two="?"):
        self.parts = one, two

    def __str__(self):
        return " and ".join(self.parts)


def test_passes():
    print("out")
    print("err", file=sys.stderr)
    logging.getLogger("case").error("one\ntwo")


def test_detail():
    local = {"a": [1, 2, 3], "b": "é" * 3}
    assert local == {"a": [1, 2, 4], "c": None}


def test_chained():
    try:
        {}["key"]
    except KeyError as error:
        raise ValueError("outer") from error


def test_fails_plainly():
    pytest.fail("no traceback", pytrace=False)


def test_system_exit():
    sys.exit(3)


def test_recursion():
    def down():
        down()

    down()


def test_skip():
    pytest.skip("imperative")


@pytest.mark.skipif("sys.platform == 'linux'")
def test_skip_condition(): ...


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("error", [None, KeyError, ValueError])
def test_xfail(request, strict, error):
    request.applymarker(pytest.mark.xfail(raises=KeyError, strict=strict, reason="added late"))
    if error:
        raise error


@pytest.mark.xfail(True, reason="known", strict=True)
def test_xfail_condition():
    raise AssertionError


@pytest.mark.xfail(run=False)
def test_xfail_not_run(): ...


def test_xfail_imperative():
    pytest.xfail("from the body")


def test_warnings():
    class Local(UserWarning): ...

    warnings.warn("deprecated", DeprecationWarning, stacklevel=1)
    warnings.warn(NeedsTwo("this", "that"), stacklevel=1)
    if "PYTEST_XDIST_WORKER" not in os.environ:
        warnings.warn("local", Local, stacklevel=1)
    with pytest.warns(RuntimeWarning):
        warnings.warn("caught", RuntimeWarning, stacklevel=1)


@pytest.mark.filterwarnings("error")
def test_warning_as_error():
    warnings.warn("raised", stacklevel=1)


def test_returns_a_value():
    return 1


def test_unraisable():
    class Broken:
        def __del__(self):
            raise OSError("in a finalizer")

    Broken()


def test_thread_exception():
    thread = threading.Thread(target=lambda: 1 / 0, name="worker")
    thread.start()
    thread.join()


def test_properties(record_property, record_testsuite_property, record_xml_attribute):
    values = [1, "<&>", None, float("nan"), (1, [2]), b"bytes", {"a": 1}, {1: 2}, {3}]
    if "PYTEST_XDIST_WORKER" not in os.environ:
        values += [decimal.Decimal("1.5"), [object], 10**30]
    for value in values:
        record_property("value", value)
    record_testsuite_property("suite", 1)
    record_xml_attribute("assertions", 2)


def test_not_utf8():
    os.write(1, b"\xff\xfe caf\xc3\xa9\n")
    raise AssertionError


def test_long_output():
    print("0123456789" * 20_000)
