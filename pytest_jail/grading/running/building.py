"""``--build``: a command that runs once for each solution, in a jail of its own."""

from typing import Any

from pytest_jail.errors import JailError, Killed
from pytest_jail.grading.running.runner import shorten
from pytest_jail.remote.connection import Connection
from pytest_jail.remote.errors import Misbehaved
from pytest_jail.remote.programs.popen import output_allowed
from pytest_jail.remote.session import Session
from pytest_jail.remote.submission_files import Files, Unreadable, checked
from pytest_jail.sandbox.runtime import open_jail
from pytest_jail.sandbox.spec import Spec
from pytest_jail.text import printable


class BuildFailed(Exception):
    """The message is for the author."""


class BuildKilled(BuildFailed):
    """It reached a limit, or another of the jail's rules."""


def build(command: str, files: Files, spec: Spec) -> Files:
    """The files as the command leaves them. Raises JailError for a failure of ours."""
    session = Session((), files, lambda: Connection(open_jail(spec)))
    try:
        status, output, changes = session.request("build", command, output_allowed(session))
        session.count_output(len(output))
        if (outcome := session.judge()) and outcome.verdict.fatal:
            raise (outcome.verdict.error or JailError)(outcome.message)
        if status != 0:
            said = shorten(printable(bytes.decode(output, errors="replace"))).rstrip()
            raise BuildFailed(f"The build failed: {command}\n{said}".rstrip())
        return _changed(files, changes)
    except JailError, BuildFailed:
        raise
    except Exception as error:
        is_ours = isinstance(error, Killed | Misbehaved | Unreadable) or "cannot cross" in str(error)
        cause = shorten(printable(str(error))) if is_ours else "it broke the protocol"
        raise BuildKilled(f"The build was stopped: {cause}") from None
    finally:
        session.close()


def _changed(files: Files, changes: Any) -> Files:
    result = files | dict(changes)
    for name in result:
        if type(name) is not str or "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise ValueError("a name that is no file's")
    return checked({name: it for name, it in result.items() if type(it) is bytes})
