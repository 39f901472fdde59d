"""Debian's kernel, and an initramfs that gives the guest the host's files. Both are cached."""

import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")
#: Where those and what they depend on are, in the package.
MODULE_PATH = r"/kernel/(drivers/(virtio/|char/virtio)|net/9p/|fs/(9p|netfs|fscache|overlayfs)/).*\.ko"

# The kernel hands $job over from its command line. The host's root has to become the
# real root: in a chroot, neither pivot_root nor a new user namespace works.
INIT = """#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir /host /writes /merged
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs writes /writes
/busybox mkdir /writes/upper /writes/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/writes/upper,workdir=/writes/work guest /merged
exec /busybox switch_root /merged /bin/sh "$job/start"
"""


class GuestError(Exception):
    pass


def require(program, package):
    if not (path := shutil.which(program)):
        raise GuestError(f"{program} is missing; run: apt-get install {package}")
    return path


def boot_files(package):
    """The paths of the kernel and the initramfs. The package is downloaded, never installed."""
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-jail-guest"
    entry = home / f"{package}-{recipe}"
    if not entry.exists():
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as work:
            built = build(download(package, Path(work)), Path(work))
            if not entry.exists():
                built.rename(entry)
    return entry / "kernel", entry / "initramfs"


def download(package, work):
    listing = subprocess.run(
        [require("apt-cache", "apt"), "depends", package], capture_output=True, text=True
    )
    if concrete := re.search(r"Depends: (linux-image-\S+)", listing.stdout):
        package = concrete[1]
    done = subprocess.run(["apt-get", "download", package], cwd=work, capture_output=True, text=True)
    if done.returncode:
        raise GuestError(f"cannot download {package}; try apt-get update\n{done.stderr}")
    return next(work.glob("*.deb"))


def read_package(deb):
    """The kernel image, and by name the modules that may be needed."""
    image, modules = b"", {}
    with (
        subprocess.Popen(["dpkg-deb", "--fsys-tarfile", deb], stdout=subprocess.PIPE) as unpacker,
        tarfile.open(fileobj=unpacker.stdout, mode="r|") as archive,
    ):
        for member in archive:
            if member.isreg() and "/vmlinuz" in member.name:
                image = archive.extractfile(member).read()
            elif member.isreg() and re.search(MODULE_PATH, member.name):
                name, _, suffix = os.path.basename(member.name).partition(".")
                data = archive.extractfile(member).read()
                modules[name] = lzma.decompress(data) if suffix == "ko.xz" else data
        unpacker.stdout.read()
    if "9p" not in modules:
        raise GuestError(f"{deb.name} has no 9p module, so it cannot see the host's files")
    return image, modules


def load_order(names, modules):
    """Dependencies first. A name that is not among ``modules`` is built in."""
    order = {}
    for name in filter(modules.__contains__, names):
        needs = re.search(rb"depends=([\w,-]*)\0", modules[name])[1].decode().split(",")
        order |= dict.fromkeys([*load_order(needs, modules), name])
    return list(order)


def uncompressed(image):
    """The ELF kernel inside a boot image, which spares an emulated processor seconds of work."""
    start = image.find(b"\xfd7zXZ\0\0")
    return image if start < 0 else lzma.LZMADecompressor().decompress(image[start:])


def build(deb, work):
    busybox = require("busybox", "busybox-static")
    if subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        raise GuestError(f"{busybox} is not static; run: apt-get install busybox-static")
    image, modules = read_package(deb)
    files, built = work / "files", work / "built"
    (files / "modules").mkdir(parents=True)
    for number, name in enumerate(load_order(MODULES, modules)):
        (files / "modules" / f"{number:02}-{name}.ko").write_bytes(modules[name])
    shutil.copy(busybox, files / "busybox")
    (files / "init").write_text(INIT)
    (files / "init").chmod(0o755)

    built.mkdir()
    (built / "kernel").write_bytes(uncompressed(image))
    subprocess.run(
        [
            require("cpio", "cpio"),
            "--create",
            "--quiet",
            "--format=newc",
            "--owner=0:0",
            "-O",
            built / "initramfs",
        ],
        input="".join(f"{path.relative_to(files)}\n" for path in sorted(files.rglob("*"))),
        cwd=files,
        text=True,
        check=True,
    )
    return built
