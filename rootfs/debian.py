"""A minimal Debian with apt, built by mmdebstrap."""

import shutil
import subprocess

from pytest_jail.errors import ImageError
from pytest_jail.sandbox.images import blaming
from pytest_jail.sandbox.images.unpack import unpack


def build(work: str, release: str = "stable", mirror: str | None = None) -> str:
    if not (program := shutil.which("mmdebstrap")):
        raise ImageError("mmdebstrap is not installed; on Debian or Ubuntu, run: apt-get install mmdebstrap")
    # Not straight into a directory: without root, its files would belong to the caller's subordinate ids.
    tarball = f"{work}/debian.tar"
    command = [program, "--variant=apt", "--format=tar", "--", release, "-", *([mirror] if mirror else [])]
    with open(tarball, "wb") as file:
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file).returncode
    if status:
        raise ImageError(f"mmdebstrap failed with status {status}; its own messages are above")
    with blaming("mmdebstrap's archive"):
        return unpack(tarball, work)
