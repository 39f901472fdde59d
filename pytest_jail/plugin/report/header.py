"""The header's line, which says what this host enforces, and the same facts for the JSON report."""

from collections.abc import Callable

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin.config import options
from pytest_jail.plugin.report import pythons
from pytest_jail.sandbox.spec import Spec
from pytest_jail.settings import UNTRUSTED, Settings
from pytest_jail.text import format_size, printable
from pytest_jail.verdicts import Limits

_SECONDS = "{:g} s".format
#: Each limit's setting and format, in the order of ``Limits``.
_LIMITS: tuple[tuple[str, Callable[[float], str]], ...] = (
    *(("memory", format_size), ("cpus", "{:g}".format), ("pids", str), ("timeout", _SECONDS)),
    *(("cpu_time", _SECONDS), ("disk", format_size), ("output", format_size)),
    ("io", lambda rate: f"{format_size(rate)}/s"),
)


def _spec(config: pytest.Config) -> Spec:
    from pytest_jail.sandbox.runtime import for_untrusted_code

    settings, cgroup = options.run_settings(config), options.flag_path(config, "cgroup")
    if config.option.jail_untrusted:
        return Spec(for_untrusted_code(settings, cgroup), cgroup=cgroup)
    return Spec(settings, sharers=len(options.worker_specs(config)) or 1, holds_pytest=True, cgroup=cgroup)


def host_facts(config: pytest.Config) -> dict[str, object]:
    try:
        from pytest_jail.sandbox.runtime import describe_host

        return describe_host(_spec(config)).facts()
    except JailError:
        return dict.fromkeys(("cgroup", "rootless", "isolation", "memory_enforced_by"))


def describe(config: pytest.Config) -> str:
    settings = options.run_settings(config)
    if config.option.jail_untrusted:
        subject, settings = f"untrusted {', '.join(config.option.jail_untrusted)}", settings.over(UNTRUSTED)
    elif options.jails_every_test(config):
        subject = f"each {'test' if settings.scope in (None, 'auto') else settings.scope}"
    else:
        subject = "marked tests"
    if not all(spec.startswith("popen") and "via=" not in spec for spec in options.worker_specs(config)):
        return f"jail: {subject}, on the workers' hosts; {_enforced(settings, None)}"
    try:
        from pytest_jail.sandbox.runtime import describe_host, describe_limits

        host, limits = describe_host(spec := _spec(config)), describe_limits(spec)
    except JailError as error:
        return printable(f"jail: {subject}; unavailable: {str(error).splitlines()[0]}")
    lines = [f"jail: {subject}; {host.summary()}; {_enforced(settings, limits)}"]
    if host.obstacle:
        lines.append(f"jail: no namespaces, since this host {host.obstacle}")
    if not config.option.jail_untrusted:
        lines += [f"jail: {it}" for it in pythons.describe(config, settings)]
    return printable("\n".join(lines))


def _enforced(settings: Settings, limits: Limits | None) -> str:
    """With no ``limits``, the defaults are another host's, so only what was asked for is known."""
    values = limits or [getattr(settings, name) for name, _ in _LIMITS]
    parts = [f"{name} {show(value)}" for (name, show), value in zip(_LIMITS, values, strict=True) if value]
    parts += [f"network {settings.network or 'none'}", f"seccomp {settings.seccomp or 'default'}"]
    if settings.connect:
        parts.append(f"connect {' '.join(map(str, settings.connect))}")
    if settings.rootfs:
        parts.append(f"rootfs {pythons.describe_root(settings.rootfs) if limits else settings.rootfs}")
    return ", ".join(parts)
