"""Small archives and images, well formed or not, and a way to compare trees."""

import gzip
import hashlib
import io
import json
import os
import stat
import subprocess
import tarfile

from support.host import program

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def member(name, data=b"", **fields):
    """A file, or with a final slash a directory."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=str(target))


def hardlink(name, target):
    return member(name, type=tarfile.LNKTYPE, linkname=str(target))


def tar(*members):
    """A bare name stands for an empty file or a directory."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for item in members:
            info, data = member(item) if isinstance(item, str) else item
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Layout:
    """An OCI image layout, put together piece by piece."""

    def __init__(self, path):
        self.path = path
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def file(self, descriptor):
        return self.path / "blobs" / descriptor["digest"].replace(":", "/")

    def blob(self, media_type, content, **fields):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        descriptor = {"mediaType": media_type, "digest": digest(data), "size": len(data), **fields}
        self.file(descriptor).write_bytes(data)
        return descriptor

    def image(self, *layers, layer_type="application/vnd.oci.image.layer.v1.tar+gzip", **configuration):
        self.layers = [self.blob(layer_type, gzip.compress(layer)) for layer in layers]
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
        configuration = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs} | configuration
        self.config = self.blob("application/vnd.oci.image.config.v1+json", configuration)
        return self.blob(MANIFEST, {"schemaVersion": 2, "config": self.config, "layers": self.layers})

    def index(self, *descriptors):
        (self.path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": descriptors}))
        return self.path


def umoci(*arguments):
    subprocess.run([program("umoci"), "--log=error", *map(str, arguments)], check=True)


def names(root):
    return sorted(describe(root))


def describe(root, owners=False):
    """For each path below a root: its mode, link count, and content or target."""
    found = {}
    for folder, directories, files in os.walk(root):
        for name in directories + files:
            path = os.path.join(folder, name)
            status = os.lstat(path)
            facts = [stat.filemode(status.st_mode)]
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    facts += [status.st_nlink, int(status.st_mtime), digest(file.read())]
            elif stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))
            if owners:
                facts.append((status.st_uid, status.st_gid))
            found[os.path.relpath(path, root)] = facts
    return found
