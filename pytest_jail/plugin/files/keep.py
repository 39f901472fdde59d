"""``--jail-keep``: a folder for each failed test, with what it wrote under ``files``."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable

from pytest_jail.plugin.config.uncollected import KEPT_MARK
from pytest_jail.sandbox.layers.changes import Mark
from pytest_jail.sandbox.layers.export import copy_changes
from pytest_jail.sandbox.open_jail import OpenJail


def keep_files(
    jail: OpenJail, nodeid: str, directory: str, since: Mark | None, skip: Callable[[str], bool]
) -> str | None:
    """Replace what an earlier run kept of this test. Return where the files are, if it wrote any."""
    folder = os.path.join(directory, _folder_name(nodeid))
    mark, files = os.path.join(folder, KEPT_MARK), os.path.join(folder, "files")
    if os.path.isfile(mark):
        shutil.rmtree(folder)
    os.makedirs(folder)
    with open(mark, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(nodeid + "\n")
    copy_changes(jail, files, since=since, skip=skip)
    if os.path.exists(files):
        return files
    shutil.rmtree(folder)
    return None


def _folder_name(nodeid: str) -> str:
    digest = hashlib.sha256(nodeid.encode(errors="backslashreplace")).hexdigest()
    readable = re.sub(r"[^\w.]+", "-", nodeid, flags=re.ASCII)[-100:].strip(".-")
    return f"{readable}-{digest[:8]}"
