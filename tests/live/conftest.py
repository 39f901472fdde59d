from support.suites import agree, postgresql, redis_port, run_suite  # noqa: F401
