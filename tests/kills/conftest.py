from support.suites import run_suite  # noqa: F401
