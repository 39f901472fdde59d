"""Pulling an image from a registry into an OCI image layout. Nothing is kept before its digest is checked."""

import contextlib
import hashlib
import json
import os
import re

from pytest_jail.errors import ImageError, SettingError
from pytest_jail.image_names import DIGEST, ImageName
from pytest_jail.sandbox import json_fields
from pytest_jail.sandbox.images.archive import CHUNK, Budget
from pytest_jail.sandbox.images.manifests import INDEXES, LARGEST_DOCUMENT, MANIFESTS, find_image, verify
from pytest_jail.sandbox.images.registry import Passing, Registry, with_retries
from pytest_jail.sandbox.images.unpack import progress
from pytest_jail.sandbox.json_fields import Fields

_ACCEPT = {"Accept": ", ".join((*INDEXES, *MANIFESTS))}


def pull(name: ImageName, layout: str, shared: str) -> None:
    """Make the directory ``layout``. ``shared`` holds every blob that was ever pulled whole."""
    for algorithm in ("sha256", "sha512"):
        os.makedirs(f"{layout}/blobs/{algorithm}")
    os.makedirs(shared, exist_ok=True)
    with Registry(name) as registry:
        puller = _Puller(registry, layout, shared)
        top = with_retries(lambda: puller.top_manifest(name))
        documents = {"oci-layout": {"imageLayoutVersion": "1.0.0"}, "index.json": {"manifests": [top]}}
        for file_name, document in documents.items():
            with open(f"{layout}/{file_name}", "w") as file:
                json.dump(document, file)
        find_image(layout, fetch=puller.fetch)


class _Puller:
    def __init__(self, registry: Registry, layout: str, shared: str) -> None:
        self._registry, self._layout, self._shared = registry, layout, shared
        self._budget = Budget()

    def _path(self, digest: str) -> str:
        return f"{self._layout}/blobs/{digest.replace(':', '/')}"

    def top_manifest(self, name: ImageName) -> dict[str, object]:
        """Store what the name stands for, and return its descriptor."""
        with self._registry.get(f"manifests/{name.reference}", _ACCEPT) as response:
            body = b""
            while len(body) <= LARGEST_DOCUMENT and (more := response.read(CHUNK)):
                body += more
        try:
            kind = Fields(json_fields.load(body, LARGEST_DOCUMENT)).get("mediaType", str)
        except SettingError as error:
            raise ImageError(f"its manifest is malformed: {error}") from None
        stated = name.reference if name.is_pinned else response.headers.get("Docker-Content-Digest", "")
        algorithm = stated.partition(":")[0] if re.fullmatch(DIGEST, stated) else "sha256"
        digest = f"{algorithm}:{hashlib.new(algorithm, body).hexdigest()}"
        kind = kind or response.headers.get("Content-Type", "").partition(";")[0].strip()
        if kind not in (*INDEXES, *MANIFESTS):
            raise ImageError(f"its manifest has the unsupported media type {kind[:100]!r}")
        if re.fullmatch(DIGEST, stated) and digest != stated:
            raise ImageError(f"the registry's manifest does not match its digest {stated}")
        with open(self._path(digest), "wb") as file:
            file.write(body)
        return {"mediaType": kind, "digest": digest, "size": len(body)}

    def fetch(self, digest: str, size: int, is_manifest: bool) -> None:
        path, kept = self._path(digest), f"{self._shared}/{digest.replace(':', '-')}"
        if os.path.exists(path):
            return
        self._budget.spend(size)
        with contextlib.suppress(FileNotFoundError, ImageError), open(kept, "rb") as old:
            verify(old, digest)
            os.link(kept, path)
            return
        self._download(f"{'manifests' if is_manifest else 'blobs'}/{digest}", size, path)
        with open(path, "rb") as file:
            try:
                verify(file, digest)
            except ImageError:
                raise ImageError(f"what the registry sent does not match its digest {digest}") from None
        os.link(path, f"{path}.kept")
        os.replace(f"{path}.kept", kept)

    def _download(self, source: str, size: int, path: str) -> None:
        """After a cut connection, go on from where it stopped if the server can."""
        with open(path, "wb") as file, progress(f"pulling {os.path.basename(path)[:12]}", size) as show:

            def attempt() -> None:
                rest = {"Range": f"bytes={file.tell()}-"} if 0 < file.tell() < size else {}
                with self._registry.get(source, _ACCEPT | rest) as response:
                    if response.status != 206:
                        file.truncate(file.seek(0))
                    while data := response.read1(CHUNK):
                        if file.tell() + len(data) > size:
                            raise ImageError(f"the registry sent more than the {size} bytes of {source}")
                        file.write(data)
                        show(file.tell())
                if file.tell() < size:
                    raise Passing(f"{source} ended after {file.tell()} of {size} bytes")

            with_retries(attempt, file.tell)
