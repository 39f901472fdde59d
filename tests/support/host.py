"""What tests need from the machine."""

import os
import shutil

import pytest


def require(condition, reason):
    """Skip for a missing capability. CI must have them all, so there it fails."""
    if not condition:
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI lacks something that this test needs: {reason}", pytrace=False)
        pytest.skip(reason, allow_module_level=True)


def program(name):
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"]))
    require(path, f"{name} is not installed")
    return path
