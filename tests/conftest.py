import contextlib
import os
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
from support import callers
from support.host import program
from support.runs import SLOWNESS, restore_signals

# Or else every run of pytest that the tests start would share one cache.
os.environ.pop("TOX_ENV_DIR", None)
restore_signals()


#: In these folders, what root may do and what a user may is itself the subject.
_ALWAYS_BOTH = ("cli", "docs", "sandbox", "security")


def pytest_addoption(parser):
    text = "run most cases either as root or as an ordinary user, half of them each, and not as both"
    parser.addoption("--one-caller", action="store_true", help=text)


def pytest_collection_modifyitems(config, items):
    if not config.option.one_caller:
        return
    pairs = {}
    for item in items:
        if hasattr(item, "callspec") and item.path.parent.name not in _ALWAYS_BOTH:
            others = sorted(it for it in item.callspec.id.split("-") if it not in ("root", "rootless"))
            if "caller" in item.callspec.params:
                pairs.setdefault(f"{item.path.name} {item.originalname} {others}", []).append(item)
    spared = {it[zlib.crc32(name.encode()) % 2] for name, it in pairs.items() if len(it) == 2}
    config.hook.pytest_deselected(items=[*spared])
    items[:] = [it for it in items if it not in spared]


@pytest.fixture(params=callers.kinds())
def caller(request, tmp_path_factory):
    """Starts programs as root or as an ordinary user, and fails the test if they leave cgroups behind."""
    home = tmp_path_factory.mktemp("home")
    with contextlib.closing(callers.Caller(request.param, tmp_path_factory.getbasetemp(), home)) as it:
        yield it


@pytest.fixture(scope="session")
def slowness():
    return SLOWNESS


@pytest.fixture(scope="session")
def busybox_root(tmp_path_factory):
    """A root like Alpine's: busybox behind absolute symlinks, no Python, and musl if it is installed."""
    busybox = program("busybox")
    root = tmp_path_factory.mktemp("busybox") / "root"
    for directory in ("bin", "dev", "etc", "lib", "proc", "root", "run", "sys", "tmp", "usr/bin", "var"):
        (root / directory).mkdir(parents=True)
    shutil.copy(busybox, root / "bin/busybox")
    for loader in Path("/lib").glob("ld-musl-*.so.1"):
        shutil.copy(loader, root / "lib")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("/bin/busybox")
    (root / "var/run").symlink_to("/run")
    (root / "tmp").chmod(0o1777)
    (root / "etc/os-release").write_text("ID=busybox\n")
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    root.parent.chmod(0o755)
    tmp_path_factory.getbasetemp().chmod(0o711)
    return root
