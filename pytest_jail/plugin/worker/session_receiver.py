"""The messages that a jailed worker may send at any time, since a whole session runs in its jail."""

import os

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin.channel import messages, standins
from pytest_jail.plugin.compat.known import TRUSTED_OUTPUT
from pytest_jail.plugin.run.receiver import Receiver
from pytest_jail.plugin.worker import distribution

#: The supervisor writes these entries of ``workeroutput`` itself, or the controller would act on a forgery.
_NOT_THE_JAILS = (distribution.KEY, "exitstatus", "shouldfail", "shouldstop", "usage_error", *TRUSTED_OUTPUT)


class SessionReceiver(Receiver):
    #: Set once the session has ended.
    stop: messages.SessionEnded | None = None
    #: Arguments for ``pytest_warning_recorded``.
    warnings: list[dict[str, object]] | None = None

    def on_warned(self, message: messages.Warned) -> None:
        place = {"when": message.when, "nodeid": message.nodeid, "location": message.location}
        self.warnings = self.warnings or []
        self.warnings.append({"warning_message": standins.rebuild_warning(message.warning), **place})

    def write_log(self, name: str, text: str) -> None:
        if path := _log_file(self.run.config):
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "a", encoding="utf-8") as file:
                    file.write(text + "\n")
            except OSError as error:
                raise JailError(f"cannot write the log file {path}: {error.strerror}") from None

    def on_session_ended(self, message: messages.SessionEnded) -> None:
        theirs = {name: it for name, it in message.output.items() if not name.startswith(_NOT_THE_JAILS)}
        for adapter in self.run.adapters:
            theirs |= adapter.checked_output(message.output)
        if text := message.usage_error:
            message = message._replace(usage_error="\n".join([text, *self.notes.hints_for_python(text)]))
        self.stop, self.is_complete = message._replace(output=theirs), True


def _log_file(config: pytest.Config) -> str | None:
    if not config.pluginmanager.has_plugin("logging"):
        return None
    name = config.getoption("log_file") or config.getini("log_file")
    return os.path.abspath(name) if name else None
