from support.suites import agree, run_suite  # noqa: F401
