"""Run tests, commands and untrusted code in Linux namespaces and cgroups."""

from pytest_jail.errors import (
    CpuTimeExceeded,
    Crashed,
    JailError,
    Killed,
    OutOfMemory,
    OutputExceeded,
    SettingError,
    Throttled,
    TimedOut,
)
from pytest_jail.verdicts import Usage, Verdict

__all__ = [
    "CpuTimeExceeded",
    "Crashed",
    "JailError",
    "Killed",
    "OutOfMemory",
    "OutputExceeded",
    "SettingError",
    "Throttled",
    "TimedOut",
    "Usage",
    "Verdict",
]
