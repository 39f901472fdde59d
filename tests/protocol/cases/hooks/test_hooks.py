import pytest


def test_fixture_sees_the_report(browser):
    print("printed")
    raise KeyError("missing")


def test_call_wrapper_is_beside_the_test():
    assert test_call_wrapper_is_beside_the_test.wrapped


@pytest.mark.incremental
class TestSteps:
    def test_first(self):
        raise AssertionError("first")

    def test_second(self): ...
