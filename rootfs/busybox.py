"""A root that holds this machine's busybox, and its libraries if it has any."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from pytest_jail.errors import ImageError

_DIRECTORIES = ("bin", "dev", "etc", "home", "proc", "root", "run", "sys", "tmp", "usr", "var", "var/tmp")
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/os-release": 'NAME="BusyBox"\nID=busybox\n',
}


def build(work: str) -> str:
    if not (busybox := shutil.which("busybox", path=f"{os.environ.get('PATH', '')}:/bin:/sbin:/usr/sbin")):
        raise ImageError("busybox is not installed; on Debian or Ubuntu, run: apt-get install busybox-static")
    listing = subprocess.run([busybox, "--list-full"], capture_output=True, text=True)
    if listing.returncode:
        raise ImageError(f"{busybox} cannot list its commands: {listing.stderr.strip()}")

    root = Path(work, "root")
    for name in _DIRECTORIES:
        (root / name).mkdir(parents=True)
    for name, text in _FILES.items():
        (root / name).write_text(text)
    programs = {root / "bin/busybox": busybox} | {root / path[1:]: path for path in _libraries(busybox)}
    for copy, source in programs.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    for name in listing.stdout.split():
        if "/" in name and not os.path.lexists(link := root / name):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(root / "bin/busybox", link.parent))

    # The caller's umask must not keep the jail's user out.
    for path in [root, *root.rglob("*")]:
        if not path.is_symlink():
            path.chmod(
                0o1777 if path.name == "tmp" else 0o755 if path.is_dir() or path in programs else 0o644
            )
    return str(root)


def _libraries(program: str) -> list[str]:
    """ldd fails on a static program, which has none."""
    listing = subprocess.run(["ldd", program], capture_output=True, text=True)
    return re.findall(r"(/\S+) \(0x", listing.stdout)
