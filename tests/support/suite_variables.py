"""A plugin that points another project's suite at its database, as that project's own conftest.py might."""

import json
import os

for name, value in json.loads(os.environ["PYTEST_SUITE_VARIABLES"]).items():
    os.environ[name] = value.replace("WORKER", os.environ.get("PYTEST_XDIST_WORKER", "gw0"))
