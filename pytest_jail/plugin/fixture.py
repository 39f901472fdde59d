"""The ``jail`` fixture."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import pytest

from pytest_jail.errors import JailError
from pytest_jail.plugin.config import options

if TYPE_CHECKING:
    from pytest_jail.library import Jail


def jail_for(request: pytest.FixtureRequest) -> Iterator[Jail]:
    """A Jail with the run's settings, under those of an indirect parameter."""
    from pytest_jail.library.jail import Jail
    from pytest_jail.sandbox import host
    from pytest_jail.sandbox.mounts.view import private_paths
    from pytest_jail.sandbox.spec import Spec

    config = request.config
    if host.in_jail():
        fix = (
            "use the default scope and mark the test nojail"
            if options.jails_workers(config)
            else "mark the test nojail, which leaves the --jail-* flags to the fixture's jail"
        )
        raise JailError(
            "the jail fixture cannot work in a test that is itself jailed, because a jail has no right to "
            f"create namespaces or cgroups. Fix: {fix}."
        )
    given = getattr(request, "param", {})
    if not isinstance(given, Mapping):
        raise pytest.UsageError(f"the jail fixture's parameter must be a dict of settings, not {given!r}")
    own = options.checked(given, config.rootpath, "the jail fixture's parameter")
    spec = Spec(
        own.over(options.run_settings(config))._replace(scope=None),
        hidden=private_paths(os.path.realpath(config.rootpath)),
        sharers=int(getattr(config, "workerinput", {}).get("workercount", 1)),
        adjustable=True,
        cgroup=options.flag_path(config, "cgroup"),
    )
    with Jail.from_spec(spec) as jail:
        yield jail
