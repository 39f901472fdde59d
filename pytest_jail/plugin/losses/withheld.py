"""Outside: whether a test looked for something that the host has and its jail kept from it."""

import errno
import os
import re
import shlex
import stat
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pytest_jail.plugin.plain.shapes import Either, Raw, conform, harmless
from pytest_jail.sandbox.host import within
from pytest_jail.sandbox.mounts.view import SYSTEM_DIRECTORIES
from pytest_jail.sandbox.open_jail import OpenJail
from pytest_jail.settings import Settings
from pytest_jail.values import Service
lazy from pytest_jail.sandbox.network.forwarder import listeners

_MOST_PATHS, _MOST_NAMED = 4000, 3
#: From here on a port is one that the kernel handed out, as to a test that wants a closed one.
_FIRST_FREE_PORT = 32768
_WORD = re.compile(r"[A-Za-z_]\w+")
_QUOTED_VARIABLE = re.compile(r"""(?:['"]|\$\{?)([A-Za-z_]\w+)""")
_PATH = re.compile(r"""['"](/[^'"\n]{1,4000})['"]|(?<![\w/.])((?:/[\w.+@=-]+){2,})""")
_NO_NETWORK = re.compile(
    rf"\[Errno (?:{errno.ENETUNREACH}|-[235])\]|Network is unreachable|failure in name resolution"
)
_REFUSED = re.compile(r"Permission denied|unable to open database file|readonly database")
#: No mount would make these the host's.
_NEVER_THE_HOSTS = ("/proc", "/sys", "/dev/fd", "/dev/pts")


class Withheld:
    """The evidence of one test, or one file's collection. ``names`` are the variables that the jail lacks."""

    def __init__(self, jail: OpenJail, settings: Settings, names: Collection[bytes]) -> None:
        self._jail = jail
        self._settings = settings
        self._names = names
        self._variables: dict[str, str | None] = {}
        self._paths: list[str] = []
        #: Without namespaces: the paths of its PermissionErrors.
        self._refused: list[str] = []
        #: And the files that it has tried to change, each with the program.
        self._writes: dict[str, str] = {}
        self._addresses: set[tuple[str, int]] = set()
        self._ports: set[int] = set()
        self.is_offline = False

    def take(self, notes: dict[str, Any]) -> None:
        """Take what a ``Probe`` sent. Raises Garbled."""
        for name, place in conform(notes.get("variables", []), [(str, Either(None, str))]):
            if self._is_withheld(name):
                self._variables[name] = self._variables.get(name) or place
        self._paths = [*conform(notes.get("paths", []), [Raw]), *self._paths][:_MOST_PATHS]
        self._refused = [*conform(notes.get("refused", []), [Raw]), *self._refused][:_MOST_PATHS]
        self._addresses.update(conform(notes.get("addresses", []), [(Either(str, bytes), int)]))

    def listen(self) -> None:
        """Take the refused connections and changes so far as this test's."""
        self._ports |= self._jail.refused_ports()
        self._take_changes()

    def _take_changes(self) -> None:
        for path, program in self._jail.refused_changes().items():
            if len(self._writes) < _MOST_NAMED and self._is_refused(path):
                self._writes[path] = program

    def include(self, other: Withheld) -> None:
        """Count what was looked for earlier, as by the condition of a ``skipif``."""
        self._variables = dict.fromkeys(other._variables) | self._variables
        self._paths = list(dict.fromkeys(self._paths + other._paths))[:_MOST_PATHS]
        self._addresses |= other._addresses
        self._ports |= other._ports

    def _is_withheld(self, name: str) -> bool:
        return name.encode(errors="replace") in self._names

    def _is_refused(self, path: str) -> bool:
        """Whether only the jail keeps the test from changing that file."""
        settings = self._settings
        if not self._jail.folder or "\0" in path or not path.startswith("/"):
            return False
        others = [os.path.realpath(it.source) for it in settings.mounts or () if it.writable]
        others += [self._jail.folder, "/dev", *_NEVER_THE_HOSTS, *(settings.withhold or ())]
        is_writable = os.access(path if os.path.isfile(path) else os.path.dirname(path), os.W_OK)
        return is_writable and not any(within(path, it) for it in others)

    def refusals(self) -> list[str]:
        """What it could not connect to. A server of its own that was not up yet does not count."""
        if self._settings.network == "host":
            return []
        served = self._hosts_services("")
        ports = {it for it in self._ports if it < _FIRST_FREE_PORT and not self._jail.has_served(it)}
        found = {*served, *(Service("", it) for it in ports)} - {*(self._jail.settings.connect or ())}
        abroad = [
            f"{host}:{port}" for host, port in self._addresses if host != "localhost" and host[:4] != "127."
        ]
        return [
            harmless(it)
            for it in (
                *map(_named, sorted(found)),
                *((sorted(abroad)[:_MOST_NAMED] or ["another host"]) * self._jail.went_abroad()),
            )
        ]

    def reads(self) -> list[str]:
        """The variables that only code other than the tests' own asked for."""
        return sorted(name for name, place in self._variables.items() if place is None)

    def has_surely_mattered(self) -> bool:
        """Whether the project's own code met a withheld variable, or anything met a withheld service."""
        return any(self._variables.values()) or bool(self._hosts_services(""))

    def after_pass(self) -> str | None:
        """Why a test that passed is an error all the same, if it is."""
        asked = {name: place for name, place in self._variables.items() if place}
        if not asked:
            return self._after_refused_writes()
        reads = ", ".join(f"{name} at {place}" for name, place in asked.items())
        return "\n".join(
            [f"the test asked for a variable that its jail withheld: {reads}", *self._fixes(asked)]
        )

    def _after_refused_writes(self) -> str | None:
        self._take_changes()
        if not self._writes:
            return None
        tried = harmless(", ".join(f"{path} by {program}" for path, program in self._writes.items()))
        keeping = _setting("withhold", [*(self._settings.withhold or ()), *self._writes])
        lines = f"the test went on after its jail refused a change: {tried}", self._refused_writes("")
        return "\n".join([*filter(None, lines), f"If the jail is meant to refuse that, set {keeping}."])

    def after_giving_up(self, word: str, reason: str) -> str | None:
        """Why a test that has ``word`` skipped or xfailed is an error instead, if it is."""
        variables = {*self._variables, *filter(self._is_withheld, _WORD.findall(reason))}
        paths, ports = self._hosts_paths(reason), self._hosts_services(reason)
        if not paths and (refusal := self._refused_writes(reason)):
            return "\n".join([f"the test {word} after its jail refused a change: {reason}", refusal])
        if not (variables or paths or ports):
            self.is_offline = self._settings.network != "host" and bool(
                _NO_NETWORK.search(reason) or self._jail.went_abroad()
            )
            return None
        things = [
            *sorted(variables),
            *map(harmless, paths),
            *(harmless(f"the host's {_named(it)}") for it in ports),
        ]
        headline = f"the test {word} after its jail withheld {', '.join(things)}"
        return "\n".join(
            [headline, *[f"Its reason: {reason}"] * bool(reason), *self._fixes(variables, paths, ports)]
        )

    def hints(self, evidence: str) -> list[str]:
        """For a failure with this traceback: what may have caused it, and the setting that helps."""
        variables = {*self._variables, *filter(self._is_withheld, _QUOTED_VARIABLE.findall(evidence))}
        ports = self._hosts_services(evidence)
        lines = list(self._ways_in(variables, paths := self._hosts_paths(evidence), ports))
        if not paths and (refusal := self._refused_writes(evidence)):
            lines.append(refusal)
        if self._settings.network != "host" and not ports and _NO_NETWORK.search(evidence):
            lines.append(
                'The jail has no network. Set network="host", or connect=["HOST:PORT"] for one service.'
            )
        if f"[Errno {errno.EROFS}]" in evidence:
            lines.append(
                'That path is read-only in the jail. To write to the host, set mounts=["FOLDER:rw"].'
            )
        return lines

    def _refused_writes(self, text: str) -> str | None:
        """Without namespaces nothing can throw a write away, so it is refused."""
        self._take_changes()
        own = self._jail.folder
        named = map(os.path.normpath, (*self._refused, *self._writes))
        paths = [it for it in named if "\0" not in it and it.startswith("/")]
        if own and not paths and _REFUSED.search(text):  # by a program or a library, which names no path
            paths = [it for it in self._looked_for(text) if within(it, os.getcwd())] or [f"{os.getcwd()}/-"]
        folders = set()
        for path in paths if own else ():
            while not os.path.isdir(path := os.path.dirname(path)):
                pass
            if path != "/" and not within(path, own) and os.access(path, os.W_OK):
                folders.add(path)
        if not folders:
            return None
        mounts = _setting("mounts", [*self._mounts(), *(f"{it}:rw" for it in sorted(folders)[:_MOST_NAMED])])
        return (
            f'With isolation="{self._jail.isolation}" a test can write only to tmp_path, its temporary '
            f"directory and its home. What it writes to a mount is real, and stays. Set {mounts}."
        )

    def _mounts(self) -> list[str]:
        return [f"{it.source}:{it.target}{':rw' * it.writable}" for it in self._settings.mounts or ()]

    def _hosts_paths(self, text: str) -> list[str]:
        settings, found = self._settings, list[str]()
        kept_out = [it for it in settings.withhold or () if it.startswith("/")]
        kept_out += [
            *_NEVER_THE_HOSTS,
            *[self._jail.folder] * bool(self._jail.folder),
            *(SYSTEM_DIRECTORIES if settings.rootfs else ()),
        ]
        for path in self._looked_for(text):
            is_new = path.startswith("/") and not any(within(path, it) for it in (*kept_out, *found))
            if self._jail.folder and os.path.isdir(path) and path not in self._refused:
                continue  # it can be passed through
            if is_new and os.path.exists(path) and not (self._jail.shows(path) or _is_socket(path)):
                found = [*(it for it in found if not within(it, path)), path]
                if len(found) == _MOST_NAMED:
                    break
        return found

    def _looked_for(self, text: str) -> Iterable[str]:
        mentioned = ("".join(groups) for groups in _PATH.findall(text)[:_MOST_PATHS])
        return dict.fromkeys(
            os.path.normpath(it) for it in (*self._refused, *self._paths, *mentioned) if "\0" not in it
        )

    def _hosts_services(self, text: str) -> list[Service]:
        """What the test could not connect to, though the host serves it."""
        found = {Service(it) for it in self._looked_for(text) if it.startswith("/") and _is_socket(it)}
        found |= self._hosts_ports() if self._settings.network != "host" else set()
        found -= set(self._jail.settings.connect or ())
        return sorted(it for it in found if str(it.port or it.host) not in (self._settings.withhold or ()))

    def _hosts_ports(self) -> set[Service]:
        self.listen()
        tried = {Service("", port) for port in self._ports}
        # The jail's loopback hears only IPv4, and never a connection to another address of the host's.
        if others := [it for it in self._addresses if it[0] != "localhost" and it[0][:6] != "127.0."]:
            import psutil

            own = {it.address for addresses in psutil.net_if_addrs().values() for it in addresses}
            tried.update(Service("" if host == "::1" else host, port) for host, port in others if host in own)
        served = {port for _, port in listeners()} if tried else ()
        return {it for it in tried if it.port in served}

    def _fixes(
        self, variables: Iterable[str], paths: Collection[str] = (), ports: Collection[Service] = ()
    ) -> list[str]:
        things = [*sorted(variables), *paths, *(str(it.port or it.host) for it in ports)]
        keeping = _setting("withhold", [*(self._settings.withhold or ()), *things])
        return [*self._ways_in(variables, paths, ports), f"If the jail is meant to lack that, set {keeping}."]

    def _ways_in(
        self, variables: Iterable[str], paths: Collection[str], ports: Collection[Service]
    ) -> Iterator[str]:
        """A setting is replaced whole, so each line repeats what it held."""
        settings = self._settings
        if names := sorted(variables):
            passing = _setting("pass_env", [*(settings.pass_env or ()), *names])
            yield f"{', '.join(names)}: set outside the jail, but not passed in. Set {passing}."
        if paths:
            mounts = self._mounts()
            # A device or a FIFO can only be mounted for writing.
            mounts += [it + ":rw" * (not os.path.isfile(it) and not os.path.isdir(it)) for it in paths]
            listed = harmless(", ".join(paths))
            yield f"{listed}: on the host, but not in the jail. Set {_setting('mounts', mounts)}."
        if ports:
            connect = _setting("connect", [str(it) for it in (*(settings.connect or ()), *ports)])
            named = harmless(", ".join(map(_named, ports)))
            yield f"The host listens on {named}, which the jail cannot reach. Set {connect}."


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


def _named(service: Service) -> str:
    return f"port {service}" if not service.host else str(service) if service.port else f"socket {service}"


def _setting(name: str, values: list[str]) -> str:
    """The setting as a marker takes it, and as flags."""
    import json

    flags = " ".join(f"--jail-{name.replace('_', '-')}={shlex.quote(it)}" for it in values)
    return harmless(f"{name}={json.dumps(values, ensure_ascii=False)} ({flags})")
