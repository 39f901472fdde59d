"""Which plugins a run needs, and the earliest moment at which each is known to be needed."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytest

from pytest_jail.plugin.config import options

TESTS, UNTRUSTED, REPORTER = "jail-tests", "jail-untrusted", "jail-reporter"
WORKERS, WORKER_HOST = "jail-workers", "jail-worker-host"


def before_conftests(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Only ``known_args_namespace`` has the flags yet."""
    if options.flag_value(config, "submission"):
        from pytest_jail.plugin.config.uncollected import disarm_conftests

        disarm_conftests(config)
    _add_untrusted(config)
    if options.jails_workers(config) and not _is_jailed_worker(config):
        # pytest-cov decides here whether it will have workers' data to combine.
        _imply_one_worker(config.known_args_namespace)
        if options.run_settings(config).python:
            from pytest_jail.plugin.interpreter.host_side import stand_back

            stand_back(config, parser, args)


def noting_opened_files(config: pytest.Config, owner: str | None = None) -> AbstractContextManager[object]:
    """What the first conftest files open, or another owner, matters to a fork."""
    from pytest_jail.own_jail import IS_LENT
    from pytest_jail.plugin.files.open_files import CONFTEST, shared_files

    return nullcontext() if IS_LENT else shared_files(config).opening(owner or CONFTEST)


def importing_conftests(config: pytest.Config) -> AbstractContextManager[None]:
    untrusted = config.pluginmanager.get_plugin(UNTRUSTED)
    return untrusted.importing() if untrusted else nullcontext()


def before_main(config: pytest.Config) -> None:
    if _is_jailed_worker(config):  # its supervisor did this, where the settings' paths exist
        return
    if hasattr(config, "workerinput"):
        from pytest_jail.plugin.worker.distribution import adopt_flags

        adopt_flags(config)
    options.settle(config)
    if options.jails_workers(config) and not hasattr(config, "workerinput"):
        _require_linux()
        from pytest_jail.plugin.compat.known import refuse_options
        from pytest_jail.plugin.worker.controller import JailedWorkers

        refuse_options(config, options.run_settings(config))
        is_implied = options.is_one_worker_implied(config)
        _imply_one_worker(config.option)
        config.pluginmanager.register(JailedWorkers(config, is_implied=is_implied), WORKERS)


def supervise(config: pytest.Config) -> int | None:
    """The exit status of a worker whose session ran in jails, and None in any other process."""
    if not hasattr(config, "workerinput") or _is_jailed_worker(config) or not options.jails_workers(config):
        return None
    _require_linux()
    from pytest_jail.plugin.worker.supervisor import Supervisor

    config.stash[options.SUPERVISED] = True
    return Supervisor(config, _add_worker_host(config)).run()


def configure(config: pytest.Config) -> None:
    for line in options.MARKERS:
        config.addinivalue_line("markers", line)
    if _is_jailed_worker(config):
        return
    options.settle(config)
    if options.jails_workers(config) and not config.pluginmanager.has_plugin(WORKERS):
        raise pytest.UsageError(
            'scope="worker" was set too late to jail the workers; use --jail-scope=worker'
        )
    _add_untrusted(config)
    option, is_controller = config.option, bool(options.worker_specs(config))
    if is_controller:
        from pytest_jail.plugin.worker.distribution import Controller

        config.pluginmanager.register(Controller(config, lambda: _add_reporter(config)))
    if option.jail_report or option.jail_usage or option.jail_untrusted or options.jails_every_test(config):
        _add_reporter(config)
    if options.jails_every_test(config):
        from pytest_jail.plugin.compat.known import refuse_options
        from pytest_jail.plugin.config.resources import check_resources

        refuse_options(config)
        check_resources(config, options.run_settings(config), "--jail")
        if options.run_settings(config).python:
            from pytest_jail.plugin.interpreter.finding import interpreter_of

            interpreter_of(config)
        if not is_controller:
            _add_jailed_tests(config)


def after_collection(session: pytest.Session, has_marked_tests: bool) -> None:
    config = session.config
    if not (has_marked_tests or options.jails_every_test(config) or config.option.jail_untrusted):
        return
    from pytest_jail.plugin.compat.known import refuse_options
    from pytest_jail.plugin.config import selection

    try:
        selection.check(session.items)
        if not config.option.jail_untrusted and not _is_jailed_worker(config):
            if any(map(selection.settings_for, session.items)):
                refuse_options(config)
            _add_jailed_tests(config)
    except pytest.UsageError as error:
        if hasattr(config, "workerinput"):  # older versions of xdist lose the error
            from pytest_jail.plugin.worker.distribution import tell_controller

            tell_controller(config, usage_error=str(error))
        raise
    _add_reporter(config)
    if hasattr(config, "workerinput") and not _is_jailed_worker(config) and sys.platform == "linux":
        _add_worker_host(config)


def _is_jailed_worker(config: pytest.Config) -> bool:
    return options.SUPERVISED in config.stash


def _imply_one_worker(option: Any) -> None:
    if not hasattr(option, "numprocesses"):
        raise pytest.UsageError("--jail-scope=worker needs the xdist plugin, which is turned off")
    if not option.tx:
        option.numprocesses = option.numprocesses or 1
    elif option.numprocesses == 0:
        option.numprocesses = 1
    elif option.dist == "no":
        option.dist = "load"


def _require_linux() -> None:
    if sys.platform != "linux":
        from pytest_jail.plugin.unsupported import refusal

        raise pytest.UsageError(refusal())


def _add_untrusted(config: pytest.Config) -> None:
    if options.flag_value(config, "untrusted") and not config.pluginmanager.has_plugin(UNTRUSTED):
        _require_linux()
        from pytest_jail.plugin.untrusted import UntrustedModules

        config.pluginmanager.register(UntrustedModules(config), UNTRUSTED)


def _add_jailed_tests(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(TESTS):
        return
    if sys.platform == "linux":
        from pytest_jail.plugin.dispatch import JailedTests

        config.pluginmanager.register(JailedTests(config), TESTS)
    else:
        from pytest_jail.plugin.unsupported import Unsupported

        config.pluginmanager.register(Unsupported(), TESTS)


def _add_reporter(config: pytest.Config) -> object:
    """Returns the reporter if it is new."""
    if (
        hasattr(config, "workerinput")
        or _is_jailed_worker(config)
        or config.pluginmanager.has_plugin(REPORTER)
    ):
        return None
    from pytest_jail.plugin.report.reporter import Reporter

    config.pluginmanager.register(reporter := Reporter(config), REPORTER)
    return reporter


def _add_worker_host(config: pytest.Config) -> Any:
    if not config.pluginmanager.has_plugin(WORKER_HOST):
        from pytest_jail.plugin.worker.lifeline import WorkerHost

        config.pluginmanager.register(WorkerHost(config), WORKER_HOST)
    return config.pluginmanager.get_plugin(WORKER_HOST)
