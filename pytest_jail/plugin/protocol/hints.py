"""Where a failure may be the jail's doing, a line that says why and names the setting that helps."""

import errno
import os
import re
from collections.abc import Iterator, Sequence

from pytest_jail.sandbox.environment import withheld
from pytest_jail.settings import Settings

_MOST_PATHS = 8
_PATH = re.compile(r"(?<![\w/.])(?:/[\w.+@=-]+)+")
_QUOTED_PATH = re.compile(r"""['"](/[^'"\n]{1,4000})['"]""")
_VARIABLE = re.compile(r"""(?:['"]|\$\{?)([A-Za-z_]\w+)""")
_NO_NETWORK = re.compile(
    rf"\[Errno (?:{errno.ENETUNREACH}|-[235])\]|Network is unreachable|failure in name resolution"
)
_REFUSED = re.compile(rf"\[Errno {errno.ECONNREFUSED}\]|Connection refused|ConnectionRefusedError")
_WAITED = re.compile(r"Timeout|timed out|\bEmpty\b")
_LONG_ENOUGH_TO_WAIT = 0.5
_SHOWN_ANYWAY = ("/proc/", "/sys/", "/dev/")


def missing_paths(error: BaseException | None) -> list[str]:
    """In a jail: the paths that an exception mentions, and that are not there."""
    try:
        return _missing_paths(error)
    except Exception:  # the test may have patched os.path, or the exception's __str__ may fail
        return []


def _missing_paths(error: BaseException | None) -> list[str]:
    paths: list[str] = []
    for _ in range(_MOST_PATHS):
        if error is None:
            break
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, str):
            paths.append(os.path.dirname(path := os.path.abspath(error.filename)))
            paths.append(path)
        text = str(error)[:10_000]
        paths += _QUOTED_PATH.findall(text) + _PATH.findall(text)
        error = error.__cause__ or error.__context__
    return [str(it) for it in dict.fromkeys(paths[:100]) if not os.path.lexists(it)][:_MOST_PATHS]


def hints(
    evidence: str, missing: Sequence[str], settings: Settings, fixture_threads: bool, seconds: float = 0.0
) -> Iterator[str]:
    """Outside: hints for a failure whose traceback and messages are ``evidence``, after so many seconds."""
    if settings.network != "host" and _REFUSED.search(evidence):
        yield (
            "The jail has its own loopback, so a server outside it, such as a wide fixture's, refuses "
            'connections. Set network="host", or scope="module" to put module fixtures in the jail.'
        )
    elif settings.network != "host" and _NO_NETWORK.search(evidence):
        yield 'The jail has no network. Set network="host" to give it the host\'s.'
    elif fixture_threads and (seconds >= _LONG_ENOUGH_TO_WAIT or _WAITED.search(evidence)):
        yield (
            'A wide fixture\'s threads do not run in the jail. Set scope="module" to start them inside it, '
            "or for a session fixture use --jail-scope=worker."
        )
    if names := sorted(set(_VARIABLE.findall(evidence)).intersection(withheld(settings))):
        listed = ", ".join(f'"{name}"' for name in names)
        yield f"{', '.join(names)}: set outside the jail, but not passed in. Set pass_env=[{listed}]."
    on_host = [path for path in missing[:_MOST_PATHS] if os.path.exists(path)]
    if on_host and not on_host[0].startswith(_SHOWN_ANYWAY):
        path = max(on_host, key=len)
        yield f'{path} is on the host, but not in the jail. Set mounts=["{path}:{path}"].'
    if f"[Errno {errno.EROFS}]" in evidence:
        yield 'That path is read-only in the jail. To write to the host, set mounts=["SOURCE:TARGET:rw"].'
