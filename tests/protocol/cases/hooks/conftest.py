"""The recipes of pytest's own manual, and their like."""

import pytest

FAILED = {}
SEEN = []


def pytest_configure(config):
    config.addinivalue_line("markers", "incremental: stop a class at its first failure")


def pytest_runtest_setup(item):
    print("setup hook")
    if "incremental" in item.keywords and item.cls in FAILED:
        pytest.xfail(f"after {FAILED[item.cls]}")


def pytest_runtest_teardown(item):
    print("teardown hook")


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_wrap_setup(item):
    print("before setup")
    try:
        return (yield)
    finally:
        print("after setup")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.function.wrapped = True
    return (yield)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    setattr(item, f"report_{call.when}", report)
    SEEN.append((item.name, call.when, report.outcome, call.excinfo and call.excinfo.typename))
    if "incremental" in item.keywords and call.excinfo and call.when == "call":
        FAILED[item.cls] = item.name
    if report.failed and "browser" in item.fixturenames:
        report.custom = {"screenshot": item.funcargs["browser"], "printed": report.capstdout}
        report.sections.append(("screenshot", item.funcargs["browser"]))


def pytest_exception_interact(node, call):
    SEEN.append((node.name, str(call.excinfo.value), isinstance(call.excinfo.value, LookupError)))


def pytest_terminal_summary(terminalreporter):
    for line in SEEN:
        terminalreporter.line(str(line))


@pytest.fixture
def browser(request):
    yield "a picture"
    print("the call", request.node.report_call.outcome)
