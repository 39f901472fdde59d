"""In a worker's supervisor: starting a session in another interpreter, in place of a fork."""

import os
import pickle
import sys
from typing import Any

from pytest_jail.internals import hooks
from pytest_jail.native import portable
from pytest_jail.own_jail import LENT
from pytest_jail.plugin.config import options
from pytest_jail.plugin.interpreter import finding
from pytest_jail.plugin.run.child import Child, working_directory
from pytest_jail.plugin.run.state import Run
from pytest_jail.plugin.worker.lent_session import Start

_SCRIPT = f"{LENT}/pytest_jail/plugin/worker/lent_start.py"


def launch(run: Run, child: Child) -> None:
    config: Any = run.config
    interpreter, jail = finding.interpreter_of(config), child.jail
    is_implied = options.is_one_worker_implied(config)
    inherited = run.environment(jail)
    if is_implied:
        inherited = {name: it for name, it in inherited.items() if not name.startswith("PYTEST_XDIST_")}
    env = finding.environment(jail.settings, inherited, finding.project_paths(config, jail.spec))
    if "coverage" in interpreter.borrowed and int(interpreter.version.split(".")[1]) < 14:
        env.setdefault("COVERAGE_CORE", "pytrace")  # or it warns that its compiled part is missing
    here = working_directory()
    start = Start(
        args=[*map(str, config.invocation_params.args)],
        first_paths=[here] if sys.path[0] in (here, "") else [],
        settings=options.run_settings(config),
        workerinput=None if is_implied else config.workerinput,
        basetemp=config.option.basetemp,
        outside=frozenset(str(it.function.__module__) for _, it in hooks.all_implementations(config)),
        withheld=run.withheld,
        is_monitored=bool(jail.address),
        colours=run.colours,
        channel=child.inner_channel,
        pipes=child.streams.pipes,
    )
    with open(portable.memfd_create("start"), "w+b") as file:
        pickle.dump(start, file, protocol=5)
        file.seek(0)
        with open(os.devnull, "rb") as nothing:
            fds = {0: nothing.fileno(), file.fileno(): file.fileno()}
            child.spawn([interpreter.executable, _SCRIPT, str(file.fileno())], env, here, fds)
