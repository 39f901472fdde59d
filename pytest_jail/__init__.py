"""Run tests, commands and untrusted code in Linux namespaces and cgroups.

Every pytest run imports this package, so its names are loaded on first use. PYTEST_DONT_REWRITE
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_jail.errors import CpuTimeExceeded as CpuTimeExceeded
    from pytest_jail.errors import Crashed as Crashed
    from pytest_jail.errors import HostError as HostError
    from pytest_jail.errors import JailError as JailError
    from pytest_jail.errors import Killed as Killed
    from pytest_jail.errors import OutOfMemory as OutOfMemory
    from pytest_jail.errors import OutputExceeded as OutputExceeded
    from pytest_jail.errors import SettingError as SettingError
    from pytest_jail.errors import Throttled as Throttled
    from pytest_jail.errors import TimedOut as TimedOut
    from pytest_jail.library import Jail as Jail
    from pytest_jail.remote.errors import CannotCross as CannotCross
    from pytest_jail.remote.errors import Misbehaved as Misbehaved
    from pytest_jail.verdicts import Usage as Usage
    from pytest_jail.verdicts import Verdict as Verdict

_EXPORTS = {
    "errors": "CpuTimeExceeded Crashed HostError JailError Killed OutOfMemory OutputExceeded SettingError "
    "Throttled TimedOut",
    "library": "Jail",
    "remote.errors": "CannotCross Misbehaved",
    "verdicts": "Usage Verdict",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *globals()]
