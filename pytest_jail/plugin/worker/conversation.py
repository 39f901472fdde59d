"""Following what a jailed worker says during one piece of work. All of it is hostile until checked."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin import distribution, relays, standins
from pytest_jail.plugin.channel import Garbled
from pytest_jail.plugin.compat.known import TRUSTED_OUTPUT
from pytest_jail.plugin.losses.endings import ENDING
from pytest_jail.plugin.losses.notes import Notes
from pytest_jail.plugin.protocol.run import Run
from pytest_jail.plugin.protocol.tenant import Tenant
from pytest_jail.plugin.shapes import Either, Names, conform
from pytest_jail.verdicts import Outcome

Sections = list[tuple[str, str]]
_WARNING_PLACE = (frozenset(("config", "collect", "runtest")), str, Either(None, (str, int, str)))
_STOP = (int, Either(None, str), Names(object))
#: The supervisor writes these entries of ``workeroutput`` itself, or the controller would act on a forgery.
_NOT_THE_JAILS = (distribution.KEY, "exitstatus", "shouldfail", "shouldstop", "usage_error", *TRUSTED_OUTPUT)


class Stop(NamedTuple):
    """The end of a jail's session."""

    status: int
    usage_error: str | None
    output: dict[str, object]


class Conversation:
    """A message ``[kind, number, *fields]`` is taken by the method ``on_KIND``."""

    def __init__(self, run: Run, tenant: Tenant) -> None:
        self.run = run
        self.tenant = tenant
        self.is_complete = False
        self.stop: Stop | None = None
        #: Arguments for ``pytest_warning_recorded``.
        self.warnings: list[dict[str, object]] = []
        #: The log records of the phase that has not yet been reported.
        self.logged: list[str] = []
        self.notes = Notes(run, tenant.cell, tenant.settings)
        #: What plugins' last hooks did in the jail: see losses/endings.py.
        self.ending: object = None

    def follow(self, last: bool = False) -> Outcome:
        """Take messages until the work or the session is complete, or the jail is dead."""
        tenant, fault = self.tenant, None
        try:
            while not self.is_complete and (message := tenant.receive()) is not None:
                kind, number, *fields = message
                handler: Callable[..., object] | None = getattr(self, f"on_{kind}", None)
                if handler is None or handler.__code__.co_argcount != len(fields) + 1:
                    raise Garbled("a message of no known kind, or one out of order")
                answer = handler(*fields)
                if number:
                    tenant.answer(number, answer)
        except (Garbled, JailError) as error:
            fault = error
        return tenant.finish(self.is_complete, last or bool(self.stop), self.notes.no_space, fault)

    def unreported_output(self, suffix: str = "") -> Sections:
        return [(f"Captured {kind}{suffix}", it) for kind, it in self.tenant.streams.unreported(self.logged)]

    def expanded(self, sections: Sections) -> Sections:
        return [(title, self.tenant.streams.expand(text)) for title, text in sections]

    def on_captured(self) -> list[str]:
        return list(self.tenant.streams.take_captured())

    def on_notes(self, notes: object) -> None:
        self.notes.take(notes)

    def on_ending(self, ending: object) -> None:
        self.ending = conform(ending, ENDING, self.run.colours)

    def on_cache(self, request: object) -> object:
        return relays.use_cache(self.run.config, request)

    def on_coverage(self, data: object) -> None:
        self.run.coverage.receive(data)

    def on_warning(self, data: object, when: object, nodeid: object, location: object) -> None:
        when, nodeid, location = conform([when, nodeid, location], _WARNING_PLACE)
        message = standins.rebuild_warning(data)
        self.warnings.append(
            {"warning_message": message, "when": when, "nodeid": nodeid, "location": location}
        )

    def on_log(self, name: object, raw: object) -> None:
        text = conform(raw, str, self.run.colours)
        if name == "report":
            self.logged.append(text)
        elif path := _log_file(self.run.config):
            self.tenant.watch.count(len(text))
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "a", encoding="utf-8") as file:
                    file.write(text + "\n")
            except OSError as error:
                raise JailError(f"cannot write the log file {path}: {error.strerror}") from None

    def on_broken(self, text: object) -> None:
        raise JailError(f"pytest or a plugin failed in the jail:\n{conform(text, str).rstrip()}")

    def on_stop(self, status: object, usage_error: object, output: object) -> None:
        code, text, entries = conform([status, usage_error, output], _STOP)
        theirs = {name: value for name, value in entries.items() if not name.startswith(_NOT_THE_JAILS)}
        for adapter in self.run.adapters:
            theirs |= adapter.checked_output(entries)
        self.stop, self.is_complete = Stop(code, text, theirs), True


def failure_text(outcome: Outcome, during: str) -> str:
    return outcome.message if "\n" in outcome.message else f"{outcome.message}, during {during}"


def _log_file(config: pytest.Config) -> str | None:
    if not config.pluginmanager.has_plugin("logging"):
        return None
    name: Any = config.getoption("log_file") or config.getini("log_file")
    return os.path.abspath(name) if name else None
