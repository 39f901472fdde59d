"""Every use of pytest's and pluggy's private API that jailed tests need.

``verify`` looks for all of it before any test runs, so that a pytest in which something has moved
gives one error and no wrong results.
"""

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pluggy
import pytest

Methods = Sequence[pluggy.HookImpl]
HookCall = Callable[[str, Methods, Any, bool], Any]
Section = tuple[str, str, str]

#: A test may replace ``sys.modules``, and its report is sent before that is undone.
_MODULES = sys.modules
_OWN_FRAMES = (__name__, "pytest_jail.plugin.protocol", "pytest_jail.plugin.losses")
#: For each module, the names that must be in it. ``Class.name`` may also be an instance's attribute.
_NEEDED = {
    "_pytest.config": "create_terminal_writer",
    "_pytest.runner": "call_and_report _update_current_test_var SetupState.stack SetupState.teardown_exact",
    "_pytest.fixtures": "TopRequest._fillfixtures FixtureRequest._fixture_defs FixtureDef._finalizers "
    "FixtureDef._scope FixtureDef.cached_result FixtureDef.finish FuncFixtureInfo.name2fixturedefs "
    "_teardown_yield_fixture",
    "_pytest.python": "Function._request Function._fixtureinfo Function._initrequest "
    "get_direct_param_fixture_func",
    "_pytest.unittest": "TestCaseFunction._excinfo",
    "_pytest.nodes": "Item._report_sections",
    "_pytest.capture": "CaptureManager._global_capturing CaptureManager.read_global_capture "
    "CaptureResult MultiCapture.readouterr FDCaptureBase.syscapture "
    "FDCaptureBase.targetfd_save FDCaptureBase.tmpfile FDCaptureBase._state SysCaptureBase._old",
    "_pytest.logging": "LoggingPlugin.log_cli_handler LoggingPlugin.log_file_handler "
    "LoggingPlugin.report_handler _LiveLoggingStreamHandler._when",
    "_pytest.faulthandler": "fault_handler_stderr_fd_key",
    "_pytest.junitxml": "xml_key LogXML.global_properties LogXML.node_reporter",
    "_pytest.skipping": "evaluate_skip_marks evaluate_xfail_marks xfailed_key Xfail",
    "_pytest.unraisableexception": "unraisable_exceptions collect_unraisable",
    "_pytest.threadexception": "thread_exceptions",
    "_pytest.tmpdir": "TempPathFactory._basetemp",
    "_pytest._io.terminalwriter": "TerminalWriter._file",
    "pluggy": "PluginManager._inner_hookexec",
}


def verify() -> None:
    """Raise UsageError unless this pytest has all the private names that are used here."""
    missing = [
        f"{module}.{name}"
        for module, names in _NEEDED.items()
        for name in names.split()
        if not _has(module, name)
    ]
    if pytest.version_tuple >= (9,) and not _has("_pytest.subtests", "failed_subtests_key"):
        missing.append("_pytest.subtests.failed_subtests_key")
    if missing:
        raise pytest.UsageError(
            f"pytest-jail cannot jail tests on pytest {pytest.__version__}, which has no "
            f"{', '.join(missing)}. Upgrade pytest-jail, or install an older pytest."
        )


def _has(module: str, name: str) -> bool:
    owner_name, _, attribute = name.partition(".")
    try:
        owner = getattr(importlib.import_module(module), owner_name)
    except (ImportError, AttributeError):
        return False
    if not attribute or hasattr(owner, attribute):
        return True
    functions = [member for member in vars(owner).values() if inspect.isfunction(member)]
    return any(attribute in function.__code__.co_names for function in functions)


def _private(module: str) -> Any:
    return _MODULES[f"_pytest.{module}"]


# Hooks


def hook_caller(config: pytest.Config) -> HookCall:
    """What calls a list of a hook's implementations."""
    return config.pluginmanager._inner_hookexec


def intercept_hooks(config: pytest.Config, route: HookCall) -> None:
    """Send every hook call to ``route``, outside all plugins' wrappers."""
    manager: Any = config.pluginmanager
    manager._inner_hookexec = route


def all_implementations(config: pytest.Config) -> Iterator[tuple[str, pluggy.HookImpl]]:
    """Each implementation of any hook, with the hook's name."""
    for name, hook in vars(config.pluginmanager.hook).items():
        if isinstance(hook, pluggy.HookCaller):
            yield from ((name, method) for method in hook.get_hookimpls())


def call_alone(config: pytest.Config, name: str, methods: Methods, arguments: dict[str, object]) -> None:
    """Call only these implementations of a hook."""
    hook_caller(config)(name, methods, arguments, False)


def implementation(function: Callable[..., object], *, wrapper: bool = False) -> pluggy.HookImpl:
    options: Any = dict.fromkeys(("hookwrapper", "optionalhook", "tryfirst", "trylast", "specname"))
    return pluggy.HookImpl(None, "jail", function, options | {"wrapper": wrapper})


def with_function(method: pluggy.HookImpl, function: Callable[..., object]) -> pluggy.HookImpl:
    changed: Any = copy.copy(method)
    changed.function = function
    return changed  # type: ignore[no-any-return]


def disable(method: Any) -> None:
    method.function, method.wrapper, method.hookwrapper = lambda *_: None, False, False


def run_phase(item: pytest.Item, when: str, **arguments: object) -> pytest.TestReport:
    """Call a phase's hook, make its report and offer its exception to debuggers. Log nothing."""
    return _private("runner").call_and_report(item, when, False, **arguments)  # type: ignore[no-any-return]


def announce_call(item: pytest.Item) -> None:
    """Set PYTEST_CURRENT_TEST."""
    _private("runner")._update_current_test_var(item, "call")


def stray_exceptions(config: pytest.Config) -> Callable[[], bool]:
    """A function that tells whether pytest holds unraisable or threads' exceptions to report."""
    keys = (
        _private("unraisableexception").unraisable_exceptions,
        _private("threadexception").thread_exceptions,
    )
    return functools.partial(any, [config.stash[key] for key in keys if key in config.stash])


def unraisable_exceptions(config: pytest.Config) -> Any:
    """pytest's queue of them, or an empty list if its plugin is off."""
    return config.stash.get(_private("unraisableexception").unraisable_exceptions, [])


def report_unraisable(config: pytest.Config) -> None:
    """Warn of each one in the queue. Raises those that the filters make errors."""
    __tracebackhide__ = True
    _private("unraisableexception").collect_unraisable(config)


def take_identity(item: Any, other: Any) -> None:
    """Make an item whose hooks are under way into another, keeping what those hooks have stored on it."""
    kept = {name: getattr(item, name) for name in ("stash", "_store", "_report_sections", "_request")}
    slots = {name for kind in type(other).__mro__ for name in vars(kind).get("__slots__", ())}
    entry = item.session._setupstate.stack.pop(item)
    item.__dict__ = dict(vars(other))
    for name in slots - {"__dict__"}:
        setattr(item, name, getattr(other, name))
    for name, value in kept.items():
        setattr(item, name, value)
    item.session._setupstate.stack[item] = entry


def exception_of(item: Any, call: pytest.CallInfo[None]) -> BaseException | None:
    """What ended a phase, before its report is made. A unittest case keeps that to itself until then."""
    info = call.excinfo or next(iter(getattr(item, "_excinfo", None) or ()), None)
    return info.value if info else None


def drop_own_frames(call: pytest.CallInfo[None]) -> None:
    """Unlink this package's frames from a traceback. Merely hidden, they would change how pytest cuts it."""
    entry = call.excinfo.tb if call.excinfo else None
    while entry is not None and (following := entry.tb_next) is not None:
        if str(following.tb_frame.f_globals.get("__name__")).startswith(_OWN_FRAMES):
            entry.tb_next = following.tb_next
        else:
            entry = following


# Fixtures


class Fixture(NamedTuple):
    name: str
    definition: pytest.FixtureDef[Any]
    #: How many fixtures of the same name override it.
    depth: int


def request_of(item: pytest.Item) -> Any:
    """The item's fixture request, or None for an item that takes no fixtures."""
    if getattr(item, "_request", None) is False:
        item._initrequest()  # type: ignore[attr-defined]
    return getattr(item, "_request", None)


def end_request(item: Any) -> None:
    if hasattr(item, "_request"):
        item._request, item.funcargs = False, None


def before_fixtures(item: Any, enter: Callable[[], None], scopes: frozenset[str]) -> Callable[[], None]:
    """Call ``enter`` once in the item's setup, before anything that is not a fixture of those scopes.

    Returns a function that undoes this.
    """
    request = request_of(item)
    owner, names = (item, ["setup"]) if request is None else (request, ["_fillfixtures", "getfixturevalue"])
    originals = {name: getattr(owner, name) for name in names}

    def undo() -> None:
        for name in names:
            vars(owner).pop(name, None)

    def shadow(name: str, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if name != "getfixturevalue" or _scope_of(item, *arguments, **keywords) not in scopes:
            undo()
            enter()
        return originals[name](*arguments, **keywords)

    for name in names:
        setattr(owner, name, functools.partial(shadow, name))
    return undo


def _scope_of(item: Any, argname: str, depth: int = 0) -> str:
    """The scope that a fixture has for this item, which a parametrization can change."""
    definitions = _definitions(item, argname)
    if len(definitions) <= depth:
        return "function"
    callspec = getattr(item, "callspec", None)
    if callspec is not None and argname in callspec.params:
        scope: str = callspec._arg2scope[argname].value
    else:
        scope = definitions[-1 - depth].scope
    return "function" if scope == "class" and item.getparent(pytest.Class) is None else scope


def _definitions(item: Any, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    known = item._fixtureinfo.name2fixturedefs.get(name)
    return known or item.session._fixturemanager.getfixturedefs(name, item) or ()


def wide_fixtures(item: Any, scopes: frozenset[str]) -> Iterator[Fixture]:
    """The fixtures of those scopes that the item needs, also through a narrower one that overrides them."""
    if not hasattr(item, "_fixtureinfo"):
        return
    for name in item.fixturenames:
        if name != "request":
            for depth, definition in enumerate(reversed(_definitions(item, name))):
                if _scope_of(item, name, depth) in scopes:
                    yield Fixture(name, definition, depth)
                    break
                if name not in definition.argnames:
                    break


def set_up(item: Any, fixture: Fixture) -> None:
    __tracebackhide__ = True
    request = request_of(item)
    if not fixture.depth:
        item.funcargs[fixture.name] = request.getfixturevalue(fixture.name)
        return
    # pytest reaches an overridden fixture only through the one that overrides it, so hide those.
    definitions = request._arg2fixturedefs
    request._arg2fixturedefs = {
        **definitions,
        fixture.name: _definitions(item, fixture.name)[: -fixture.depth],
    }
    try:
        request.getfixturevalue(fixture.name)
    finally:
        request._arg2fixturedefs = definitions
        request._fixture_defs.pop(fixture.name, None)


def set_up_early(item: pytest.Item, fixture: Fixture) -> None:
    """Set up a session fixture for an item whose turn has not come."""
    stack = item.session._setupstate.stack
    stack[item] = ([], None)
    try:
        set_up(item, fixture)
    finally:
        del stack[item]


def parameter(item: Any, fixture: Fixture) -> object:
    return getattr(getattr(item, "callspec", None), "params", {}).get(fixture.name)


def is_ready(item: pytest.Item, fixture: Fixture) -> bool:
    """Whether the fixture is set up, or has failed, with the parameter that this item wants."""
    cached, wanted = fixture.definition.cached_result, parameter(item, fixture)
    try:
        return cached is not None and (cached[1] is wanted or bool(cached[1] == wanted))
    except (ValueError, RuntimeError):
        return False


def ready_arguments(item: Any) -> dict[str, object] | None:
    """The values of all the item's fixtures, or None if getting one would run any code."""
    values = {}
    for name in item.fixturenames:
        if name == "request" or not (definitions := _definitions(item, name)):
            return None
        fixture = Fixture(name, definitions[-1], 0)
        if _scope_of(item, name) != "function":
            cached: Any = fixture.definition.cached_result
            if not is_ready(item, fixture) or cached[2] is not None:
                return None
            values[name] = cached[0]
        elif fixture.definition.func is _private("python").get_direct_param_fixture_func:
            values[name] = parameter(item, fixture)
        else:
            return None
    return values


def is_skipped(item: pytest.Item) -> bool:
    return _private("skipping").evaluate_skip_marks(item) is not None


def disown_finalizers(item: pytest.Item) -> list[object]:
    """In a jail: leave what was set up outside to be torn down outside.

    The caller must keep the result, since a generator that is dropped runs its ``finally``.
    """
    disowned: list[object] = []
    for node, (finalizers, _) in item.session._setupstate.stack.items():
        first = 1 if node is item else 0
        for finalizer in finalizers[first:]:
            disowned.append(finalizer)
            definition = getattr(getattr(finalizer, "func", None), "__self__", None)
            if isinstance(definition, pytest.FixtureDef):
                disowned += definition._finalizers
                definition._finalizers.clear()
        del finalizers[first:]
    return disowned


def finalizers(fixture: pytest.FixtureDef[Any]) -> list[Any]:
    return list(fixture._finalizers)


def finalizer_code(finalizer: Any) -> object:
    """What a finalizer will run: for a fixture that yields, the rest of its generator."""
    is_yield = getattr(finalizer, "func", None) is _private("fixtures")._teardown_yield_fixture
    return finalizer.args[1] if is_yield else finalizer


def disown_item(item: pytest.Item) -> None:
    """Outside: the item's own ``setup`` ran in the jail, and so must its ``teardown``."""
    if item in item.session._setupstate.stack:
        del item.session._setupstate.stack[item][0][:1]


def tear_down_towards(
    session: pytest.Session,
    following: pytest.Item | None,
    around: Callable[[], AbstractContextManager[object]],
) -> None:
    """Make the teardown hook keep only what ``following`` needs, whichever item it is told is next."""
    state: Any = session._setupstate

    def teardown_exact(nextitem: object) -> None:
        with around():
            type(state).teardown_exact(state, following)

    state.teardown_exact = teardown_exact


def is_set_up(node: Any) -> bool:
    return node in node.session._setupstate.stack


def leave_for(item: pytest.Item) -> None:
    """Tear down the collectors that are set up, but are not the item's."""
    state = item.session._setupstate
    type(state).teardown_exact(state, item)


def tear_down_all(session: pytest.Session) -> None:
    state = session._setupstate
    type(state).teardown_exact(state, None)


def expected_failure(item: pytest.Item) -> Any:
    """What the item's xfail marks come to, or None."""
    return _private("skipping").evaluate_xfail_marks(item)


def expect_failure(item: pytest.Item, reason: str, strict: bool, raises: tuple[type, ...]) -> None:
    skipping = _private("skipping")
    item.stash[skipping.xfailed_key] = skipping.Xfail(reason, True, strict, raises)


def base_temp(config: Any, create: bool = False) -> str | None:
    """The parent of every ``tmp_path``, if it exists. A jail that made ``--basetemp`` would not find it."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is None or not (factory._basetemp or create or config.option.basetemp):
        return None
    return str(factory.getbasetemp())


# Reports


def sections(item: pytest.Item) -> list[Section]:
    """The item's own list of (phase, kind, text), from which its reports' sections are made."""
    return item._report_sections


def failed_subtests(item: Any, more: int = 0) -> int:
    """How many of the item's subtests have failed, after adding ``more``."""
    if "_pytest.subtests" not in _MODULES:
        return 0
    counts = item.config.stash.get(_private("subtests").failed_subtests_key, None)
    if counts is None:
        return 0
    key = node_id(item)
    counts[key] += more
    return int(counts[key])


def keep_subtest_parameters(report: Any, parameters: dict[str, object]) -> None:
    """Undo the second ``repr`` that they get when a report is rebuilt from data."""
    object.__setattr__(report.context, "kwargs", parameters)


def node_id(item: Any) -> Any:
    """What reports and plugins know the item by: a string until pytest 9.2."""
    return item.id if hasattr(pytest.Item, "id") else item.nodeid


def junit(config: pytest.Config) -> Any:
    """The JUnit writer, or None."""
    return config.stash.get(_private("junitxml").xml_key, None)


def junit_case(item: pytest.Item) -> Any:
    return junit(item.config).node_reporter(node_id(item))


# Output


class Capture(NamedTuple):
    """How pytest captures stdout or stderr."""

    #: The stream that ``sys`` has while nothing is captured.
    real_stream: Any
    #: The descriptors that lead to the real destination.
    real: tuple[int, ...]
    #: The descriptors that lead to the captured text.
    captured: tuple[int, ...] = ()
    #: The stream that ``sys`` has while capturing. It is in memory if no descriptor leads there.
    captured_stream: Any = None


def capture_manager(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("capturemanager")


def _capturing(config: pytest.Config, name: str) -> Any:
    return getattr(getattr(capture_manager(config), "_global_capturing", None), name, None)


def capture_layout(config: pytest.Config, fd: int) -> Capture:
    """How descriptor 1 or 2 is being captured at this moment."""
    capture = _capturing(config, "out" if fd == 1 else "err")
    if capture is None:
        return Capture(sys.stdout if fd == 1 else sys.stderr, (fd,))
    if not hasattr(capture, "targetfd_save"):
        return Capture(capture._old, (fd,), (), capture.tmpfile)
    real, captured = capture.targetfd_save, capture.tmpfile.fileno()
    if capture._state == "started":
        return Capture(capture.syscapture._old, (real,), (fd, captured), capture.tmpfile)
    return Capture(capture.syscapture._old, (fd, real), (captured,), capture.tmpfile)


def divert_captured(config: pytest.Config, read: Callable[[], tuple[str, str]]) -> None:
    """Make ``read`` the source of the stdout and stderr that pytest has captured."""
    result = _private("capture").CaptureResult
    capture_manager(config)._global_capturing.readouterr = lambda: result(*read())


def is_terminal_captured(config: pytest.Config) -> bool:
    """Whether even what pytest itself prints now would land in the captured stdout."""
    capture = _capturing(config, "out")
    return hasattr(capture, "targetfd_save") and capture._state == "started"


def real_stdin(config: pytest.Config) -> int:
    return int(getattr(_capturing(config, "in_"), "targetfd_save", 0))


def replace_real_stdin(config: pytest.Config, stream: Any) -> None:
    """Replace the stream that ``sys.stdin`` is whenever it is not captured."""
    capture = _capturing(config, "in_")
    if capture is None:
        sys.stdin = stream
    else:
        getattr(capture, "syscapture", capture)._old = stream


def fault_descriptor(config: pytest.Config) -> int | None:
    return config.stash.get(_private("faulthandler").fault_handler_stderr_fd_key, None)


def move_fault_timeouts(config: pytest.Config, fd: int) -> None:
    """Send the dumps of ``faulthandler_timeout`` there. Those of a crash go where they did."""
    config.stash[_private("faulthandler").fault_handler_stderr_fd_key] = fd


def uses_colour(config: pytest.Config) -> bool:
    return hasattr(config.option, "color") and bool(
        _private("config").create_terminal_writer(config).hasmarkup
    )


def swap_terminal_file(config: pytest.Config, file: Any) -> Any:
    """Make the terminal reporter, if there is one, write to ``file``. Returns its previous file."""
    if config.pluginmanager.get_plugin("terminalreporter") is None:
        return None
    writer = config.get_terminal_writer()
    previous, writer._file = writer._file, file
    return previous


def log_handlers(config: pytest.Config) -> dict[str, Any]:
    """The handlers for live logs, the log file and reports' sections, where each is in use."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        return {}
    handlers = {"report": plugin.report_handler}
    if hasattr(plugin.log_cli_handler, "_when"):
        handlers["live"] = plugin.log_cli_handler
    if plugin.log_file_handler.baseFilename != "/dev/null":
        handlers["file"] = plugin.log_file_handler
    return handlers


def begin_live_log_phase(handler: Any, when: str) -> None:
    if handler._when != when:
        handler.set_when(when)


def continue_live_log_phase(handler: Any, when: str) -> None:
    """A jail's records began this phase, so do not head it again when it is announced outside."""
    if handler._when == when:
        handler.set_when = lambda when: delattr(handler, "set_when")
