import importlib.metadata
import os
import shlex
import shutil
import subprocess

import pytest
from support import differential


def need(name):
    if not any(importlib.metadata.distributions(name=name)):
        (pytest.fail if os.environ.get("EVERY_PLUGIN") else pytest.skip)(f"{name} is not installed")


def run(project, plugins, arguments, runner=subprocess.run):
    names = dict.fromkeys(["xdist", differential.__name__, *plugins.split()])
    argv = differential.command(f"--basetemp={project.parent}/tmp", *shlex.split(arguments), plugins=names)
    env = differential.environment()
    env.pop("CI", None)  # some plugins write no snapshots there
    done = runner(argv, cwd=project, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    # A test file may be edited within a second, and keep its size.
    shutil.rmtree(project / "__pycache__", ignore_errors=True)
    return done
