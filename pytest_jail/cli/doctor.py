"""``pytest-jail doctor``: try each protection and limit in a real jail, and say how to fix what fails."""

import json
import os
import textwrap
from typing import TYPE_CHECKING

from pytest_jail.cli.arguments import Parser
from pytest_jail.errors import JailError
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import DEFINITIONS, Settings
from pytest_jail.text import printable
from pytest_jail.values import suggest

if TYPE_CHECKING:
    from pytest_jail.cli.probes import Finding

FORMAT_VERSION = 1
_DESCRIPTION = """\
Start real jails, try each protection and limit, and print what holds and the fix for what does not.
Exits with 1 if a protection fails, or a limit named in --require."""


def main(argv: list[str]) -> int:
    parser = Parser("doctor", _DESCRIPTION)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--require",
        metavar="NAMES",
        action="append",
        default=[],
        help="limits that must hold, such as memory,cpus",
    )
    parser.add_argument("--cgroup", metavar="PATH", help="a delegated cgroup to create jails under")
    kinds = DEFINITIONS["isolation"].metavar.split("|")
    parser.add_argument("--isolation", choices=kinds, help="the kind of jail to try (default: auto)")
    arguments = parser.parse(argv)

    from pytest_jail.sandbox import runtime  # first, because it refuses other systems than Linux

    from pytest_jail.cli import probes  # isort: skip

    required = {word.replace("-", "_") for word in " ".join(arguments.require).replace(",", " ").split()}
    names = [*probes.PROTECTIONS, *probes.LIMITS]
    for name in sorted(required.difference(names)):
        parser.error(f"cannot require {name!r}; {suggest(name, names)}")

    findings = probes.examine(arguments.cgroup, arguments.isolation)
    try:
        found = runtime.describe_host(Spec(Settings(isolation=arguments.isolation), cgroup=arguments.cgroup))
    except JailError:  # the findings explain it
        found = runtime.Host(None, os.geteuid() != 0, frozenset(), "", None)
    needed = required.union(probes.PROTECTIONS)
    healthy = all(it.holds for it in findings if it.name in needed)
    kernel = os.uname().release
    if arguments.json:
        host = {
            "kernel": kernel,
            **found.facts(),
            "isolation": found.isolation or None,
            "obstacle": found.obstacle,
        }
        checks = [it._asdict() for it in findings]
        print(
            json.dumps({"version": FORMAT_VERSION, "ok": healthy, "host": host, "checks": checks}, indent=2)
        )
    else:
        print(f"Linux {kernel}, {found.summary() if found.isolation else 'no isolation'}\n")
        print(printable(_table(findings) + _advice(findings)))
        if found.obstacle:
            print(printable(f"\nThere are no namespaces, since this host {found.obstacle}"))
        if found.isolation == "user":
            print("Tests cannot be jailed here; only untrusted modules and commands can.")
    return 0 if healthy else 1


def _table(findings: list[Finding]) -> str:
    return "\n".join(f"{'holds' if it.holds else 'FAILS'}  {it.name:<12}{it.claim}" for it in findings)


def _advice(findings: list[Finding]) -> str:
    """Each cause once, however many checks it fails. A fix is not wrapped, so that it can be pasted."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        if not finding.holds:
            groups.setdefault((finding.cause or finding.error, finding.fix), []).append(finding)
    text = ""
    for (cause, fix), failed in groups.items():
        text += "\n\n" + textwrap.fill(", ".join(it.name for it in failed) + ":", 100)
        text += f"\n  Cause: {cause}" + (f"\n  Fix: {fix}" if fix else "")
    return text
