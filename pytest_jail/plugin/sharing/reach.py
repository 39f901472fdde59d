"""What a jail needs of the host for the sake of its tests' wide fixtures."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from pytest_jail.plugin.holdings.observer import Trace
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import Settings
from pytest_jail.values import Service


class Reach(NamedTuple):
    services: frozenset[Service] = frozenset()
    variables: frozenset[str] = frozenset()
    #: Those that a live fixture keeps open, and those that it appends to. Both are carried out afterwards.
    files: frozenset[str] = frozenset()
    logs: frozenset[str] = frozenset()
    #: Some of the first kind, as ``Trace`` explains them.
    emptied: frozenset[str] = frozenset()
    databases: frozenset[str] = frozenset()
    lasting: frozenset[str] = frozenset()

    def __or__(self, other: Reach) -> Reach:
        return Reach._make(ours | theirs for ours, theirs in zip(self, other, strict=True))

    def can_grow_to(self, other: Reach) -> bool:
        """A running jail can be given more ports of the loopback, but no names, paths or variables."""
        return other.variables <= self.variables and not any(it.host for it in other.services - self.services)

    def added_to(self, settings: Settings) -> Settings:
        if not (self.services or self.variables):
            return settings
        connect = tuple(dict.fromkeys([*(settings.connect or ()), *sorted(self.services)]))
        pass_env = (*(settings.pass_env or ()), *sorted(self.variables))
        return settings._replace(connect=connect or settings.connect, pass_env=pass_env or None)

    def shown_by(self, spec: Spec) -> Spec:
        """A file that the jail lacked would be made anew there, and be taken for an empty database."""
        return spec._replace(readable=(*spec.readable, *sorted(filter(os.path.isfile, self.files))))


NOTHING = Reach()


def reach_of(outside: Iterable[Trace], inside: Iterable[Trace], settings: Settings) -> Reach:
    """For fixtures that stay outside, and for those that the jail will set up again."""
    services, variables, inside = set[Service](), set[str](), list(inside)
    for trace in outside:
        if trace.silent_processes:
            trace.find_servers()
        services |= trace.services | trace.serves
        variables |= trace.client_variables
    for trace in inside:
        # It will listen on these itself, in the jail.
        own = {it.port or it.host for it in trace.serves}
        services |= {it for it in trace.services if (it.port or it.host) not in own or (it.host and it.port)}
        variables |= trace.variables | trace.client_variables
    if settings.connect == ():
        services.clear()
    services = {it for it in services if str(it.port or it.host) not in (settings.withhold or ())}
    paths = (frozenset[str]().union(*(getattr(it, kind) for it in inside)) for kind in Reach._fields[2:])
    return Reach(frozenset(services), frozenset(variables), *paths)
