import pytest


def test_some_fail(subtests):
    print("before")
    for number in range(4):
        with subtests.test("odd", number=number):
            print("in", number)
            if number == 2:
                pytest.skip("two")
            assert number % 2 == 0
    print("after")


def test_all_pass(subtests):
    with subtests.test():
        pass
