"""Every use of the private API of pytest, pluggy and xdist.

``verify`` looks for all of it before any test runs, so that a release in which something has moved gives one
error and no wrong results.
"""

import importlib
import sys
from typing import Any

import pytest

#: A test may replace ``sys.modules``, and its report is sent before that is undone.
MODULES = sys.modules
#: For each module, the names that must be in it. ``owner.name`` may be one that the owner's code uses.
_PYTEST = {
    "_pytest.config": "create_terminal_writer Config._ensure_unconfigure _prepareconfig "
    "ConftestImportFailure print_conftest_import_error",
    "_pytest.config.argparsing": "Parser._inidict Parser._ini_aliases Parser.optparser",
    "_pytest.cacheprovider": "Cache.for_config Cache._cachedir",
    "_pytest.terminal": "TerminalReporter._numcollected TerminalReporter._show_progress_info",
    "_pytest.assertion.rewrite": "_call_reprcompare",
    "_pytest.monkeypatch": "MonkeyPatch.undo",
    "_pytest.runner": "call_and_report _update_current_test_var SetupState.stack SetupState.teardown_exact "
    "pytest_runtest_setup._setupstate",
    "_pytest.fixtures": "TopRequest._fillfixtures FixtureRequest._fixture_defs FixtureDef._finalizers "
    "FixtureDef._scope FixtureDef.cached_result FixtureDef.finish FuncFixtureInfo.name2fixturedefs "
    "_teardown_yield_fixture FixtureRequest._arg2fixturedefs FixtureRequest._arg2scope "
    "FixtureManager.getfixturedefs pytest_sessionstart._fixturemanager FixtureDef._autouse "
    "FixtureRequest._pyfuncitem get_scope_package",
    "_pytest.python": "Function._request Function._fixtureinfo Function._initrequest "
    "get_direct_param_fixture_func",
    "_pytest.unittest": "TestCaseFunction._excinfo",
    "_pytest.nodes": "Item._report_sections Node._store Node._repr_failure_py",
    "_pytest.capture": "CaptureManager._global_capturing CaptureManager.read_global_capture "
    "CaptureResult DontReadFromInput MultiCapture.readouterr FDCaptureBase.syscapture "
    "FDCaptureBase.targetfd_save FDCaptureBase.tmpfile FDCaptureBase._state SysCaptureBase._old",
    "_pytest.logging": "LoggingPlugin.log_cli_handler LoggingPlugin.log_file_handler "
    "LoggingPlugin.report_handler LoggingPlugin.caplog_handler LoggingPlugin.log_level catching_logs "
    " _LiveLoggingStreamHandler._when",
    "_pytest.subtests": "failed_subtests_key",
    "_pytest.faulthandler": "fault_handler_stderr_fd_key",
    "_pytest.junitxml": "xml_key LogXML.global_properties LogXML.node_reporter",
    "_pytest.skipping": "evaluate_skip_marks evaluate_xfail_marks",
    "_pytest.unraisableexception": "unraisable_exceptions collect_unraisable",
    "_pytest.threadexception": "thread_exceptions",
    "_pytest.tmpdir": "TempPathFactory._basetemp TempPathFactory._given_basetemp "
    "pytest_configure._tmp_path_factory",
    "_pytest._io.terminalwriter": "TerminalWriter._file",
    "_pytest._code.code": "ReprEntry ReprExceptionInfo ReprFileLocation ReprTraceback ReprTracebackNative",
    "_pytest.debugging": "_enter_pdb._pdbshown",
    "pluggy": "PluginManager._inner_hookexec",
}
_XDIST = {
    "xdist.remote": " ".join(
        f"WorkerInteractor.{name}"
        for name in (
            "sendevent",
            "handle_command",
            "channel",
            "config",
            "item_index",
            "testrunuid",
            "pytest_runtestloop",
        )
    ),
    "xdist.workermanage": "WorkerController.process_from_remote WorkerController.gateway",
}


def verify(*, with_xdist: bool = False) -> None:
    """Raise UsageError unless all the private names that are used in this package exist."""
    needed = _PYTEST | (_XDIST if with_xdist else {})
    missing = [
        f"{module}.{name}" for module in needed for name in needed[module].split() if not _has(module, name)
    ]
    if missing:
        package = (
            "the installed pytest-xdist" if missing[0].startswith("xdist") else f"pytest {pytest.__version__}"
        )
        raise pytest.UsageError(
            f"pytest-jail cannot jail tests on {package}, which has no {', '.join(missing)}. "
            f"Upgrade pytest-jail, or install an older one."
        )


def _has(module: str, name: str) -> bool:
    owner_name, _, attribute = name.partition(".")
    try:
        owner = getattr(importlib.import_module(module), owner_name)
    except (ImportError, AttributeError):
        return False
    if not attribute or hasattr(owner, attribute) or attribute in getattr(owner, "__dataclass_fields__", ()):
        return True
    codes = [it.__code__ for it in (owner, *vars(owner).values()) if hasattr(it, "__code__")]
    return any(attribute in code.co_names or attribute in code.co_consts for code in codes)


def private(module: str) -> Any:
    return MODULES[f"_pytest.{module}"]


def stop_rewriting(manager: pytest.PytestPluginManager, *names: str) -> None:
    """pytest rewrites a plugin's whole package, and compiles it anew in each run that has no cache."""
    getattr(manager.rewrite_hook, "_must_rewrite", set()).difference_update(names)


def ini_table(config: pytest.Config) -> dict[str, object]:
    """The file's own values: ``getini`` would refuse ``jail_timeout = 10`` in native TOML."""
    table: dict[str, object] | None = vars(config).get("_inicfg")
    if table is None:
        raise pytest.UsageError(f"pytest-jail cannot read the settings of pytest {pytest.__version__}")
    return table
