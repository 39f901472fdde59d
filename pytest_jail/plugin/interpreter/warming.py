"""A script that compiles the lent packages, and prints their bytecode as JSON."""

import base64
import compileall
import contextlib
import json
import os
import re
import sys
import tempfile

lent = sys.argv[1]
sys.dont_write_bytecode, sys.pycache_prefix = False, None
with os.fdopen(os.dup(1), "w") as out:
    os.dup2(2, 1)
    compileall.compile_dir(lent, quiet=2, rx=re.compile(r"/pytest_jail/|/pygments/\w+/"))
    __import__("pytest_jail.plugin.worker.lent_start", fromlist=["load"]).load()
    # pytest has bytecode of its own for plugins, whose assertions it rewrites.
    with contextlib.suppress(Exception):
        sys.modules["pytest"].main(["--collect-only", "-p", "no:cacheprovider", tempfile.mkdtemp()])
    found = {}
    for folder, _, names in os.walk(lent):
        for name in names if folder.endswith("/__pycache__") else ():
            with open(f"{folder}/{name}", "rb") as file:
                found[os.path.relpath(file.name, lent)] = base64.b64encode(file.read()).decode()
    json.dump(found, out)
